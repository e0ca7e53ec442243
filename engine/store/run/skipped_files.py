"""skipped_files.txt: the unreadable files that a run has met."""

import logging
from collections.abc import Mapping

from diptych.data.skipped import SkipList, printable
from diptych.data.sources.source import Splits
from diptych.engine.store.run.folder import RunFolder

log = logging.getLogger("diptych")

FILE_NAME = "skipped_files.txt"
NAMED_ON_CONSOLE = 10
LISTED_AT_ONCE = 100  # later ones are listed at each save


class SkippedFiles:
    """`met_in_scoring` is read whenever the list is written. `add` and `write` are collective."""

    def __init__(self, folder: RunFolder, splits: Splits, met_in_scoring: Mapping[str, str]) -> None:
        self.folder = folder
        self.unsupported = splits.unsupported
        self.met_in_scoring = met_in_scoring
        self.met_in_training = SkipList(len(splits.train))

    def not_yet_listed(self, pairs: list[tuple[str, str]]) -> list[tuple[str, str]]:
        return [(name, reason) for name, reason in pairs if name not in self.met_in_training.reasons]

    def add(self, pairs: list[tuple[str, str]]) -> None:
        """Raises UserError once too many of the training files are unreadable."""
        if not pairs:
            return
        earlier = len(self.met_in_training)
        for name, reason in self.met_in_training.add(pairs)[: max(0, NAMED_ON_CONSOLE - earlier)]:
            log.warning(printable(f"Skipping {name}: {reason}. All such files are listed in {FILE_NAME}."))
        if earlier < LISTED_AT_ONCE:
            self.write()
        self.met_in_training.check()

    def write(self) -> None:
        listed = SkipList(0)
        listed.add([*self.unsupported, *self.met_in_scoring.items(), *self.met_in_training.reasons.items()])
        self.folder.write_text(FILE_NAME, listed.text())
