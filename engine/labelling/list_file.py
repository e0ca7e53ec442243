"""A list on the disk, which several pages, `select` and a spreadsheet may all change at about the same time."""

import contextlib
import logging
import os
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import filelock

from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.data.skipped import printable
from diptych.data.sources.options import Options
from diptych.data.sources.tables.rows import read_table_file
from diptych.data.sources.values.table import CLASS
from diptych.engine.labelling import journal
from diptych.engine.labelling.journal import Change
from diptych.engine.labelling.label_list import SKIPPED, Entry, LabelList
from diptych.engine.store.outputs import Output, only_appended
from diptych.utils.files import atomic_write, write_error

log = logging.getLogger("diptych")

LOCK_SECONDS = 20.0
SETTLING_SECONDS = 0.15  # another program may still be writing a file that changed less long ago
TRIES = 5

Entries = Mapping[str, Entry | None]  # by absolute path, as `LabelList.change` takes them


class _SavedMeanwhile(Exception):
    pass


def outputs(path: Path) -> list[Output]:
    """Those of a list that grows. Whatever is in its place is read, and refused there if it is no list."""
    return [Output(path, only_appended, grows=True), Output(journal.path_beside(path), journal.is_own)]


def require_csv(path: Path) -> None:
    if path.suffix.lower() != ".csv":
        raise UserError(f"--out {path} must end in .csv, or the list could not be read as --labels.")


def reading_options(data: DataSettings) -> Options:
    if len(data.label_column) > 1 or data.target not in (None, CLASS):
        raise UserError("select and label serve one class an image, in one column. A grade is a class to them.")
    return Options(data.label_column, encoding=data.encoding)


def forget_earlier_list(path: Path) -> None:
    """A list that was deleted or replaced on purpose does not come back from its journal."""
    if kept := journal.put_aside(journal.path_beside(path)):
        log.warning(printable(f"{path} starts anew. The journal of the earlier list of that name is now {kept}."))


class ListFile:
    """Every change is made under a lock, to what the file says at that moment. Not for several threads at once."""

    def __init__(self, path: Path, options: Options) -> None:
        self.path, self.options = path, options
        self.journal = journal.path_beside(path)
        self.notices: list[str] = []  # what had to be put back
        self.readings = 0  # grows whenever `labels` is read anew
        self._target = Path(os.path.realpath(path))  # a link stays one
        self._lock = filelock.FileLock(self._target.with_name(f".{self._target.name}.lock"), timeout=LOCK_SECONDS)
        self._on_disk: bytes | None = None  # what `labels` stands for. None if it must be read again
        self._last_whole = b""
        self.labels = LabelList(path, b"", options)
        if not path.exists():
            forget_earlier_list(path)
        self.refresh()

    def refresh(self) -> None:
        """Take up what others have saved."""
        if self._read() != self._on_disk:
            self.update(lambda labels: {})

    def update(self, decide: Callable[[LabelList], Entries], is_journalled: bool = True) -> list[Change]:
        """`decide` sees the list as it is now, perhaps more than once. On return, the changes are on the disk."""
        try:
            self._target.parent.mkdir(parents=True, exist_ok=True)
            with self._lock:
                for _ in range(TRIES):
                    with contextlib.suppress(_SavedMeanwhile):
                        self._catch_up()
                        return self._write(decide(self.labels), is_journalled)
        except filelock.Timeout:
            pass
        except OSError as error:
            raise write_error(self.path, error) from None
        raise UserError(f"Another program keeps {self.path} busy, so nothing was changed. Try again.")

    def _catch_up(self) -> None:
        content = self._read()
        if content == self._on_disk:
            return
        if self.path.exists() and time.time() - self.path.stat().st_mtime < SETTLING_SECONDS:
            time.sleep(SETTLING_SECONDS)
            if self._read() != content:
                raise _SavedMeanwhile
        is_gone = not content and bool(self._last_whole)
        self.labels = LabelList(self.path, content or self._last_whole, self.options)
        self.readings += 1
        self._on_disk, self._last_whole = content, content or self._last_whole
        if (missing := journal.missing_from(self.labels, self.journal)) or is_gone:
            self.labels.change(missing)
            self._replace_file()
            self._notify(
                f"{self.path.name} was deleted or emptied, and has been written again. Stop the page to remove it."
                if is_gone
                else f"{self.path.name} lacked the last {len(missing):,} changes from the labelling page, as when a "
                "spreadsheet saves an older copy. They are back, beside your edits. Open the list anew before you "
                f"edit it further. To take a label away, write {SKIPPED} in its place."
            )

    def _write(self, entries: Entries, is_journalled: bool) -> list[Change]:
        changes = []
        for path, entry in entries.items():
            if entry != (now := self.labels.entries.get(self.labels.file_of(path))):
                chosen = entry.chosen if entry else now.chosen if now else ""
                changes.append(Change(path, now.label if now else None, entry.label if entry else None, chosen))
        if changes:
            with journal.recording(self.journal, changes) if is_journalled else contextlib.nullcontext():
                self.labels.change({change.path: entries[change.path] for change in changes})
                self._replace_file()
        return changes

    def _replace_file(self) -> None:
        """If this fails, `labels` goes back to what the file said."""
        try:
            content = self.labels.content()
            with atomic_write(self._target) as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # the slow part, so that next to no time passes between the look and the rename
                with contextlib.suppress(OSError):
                    shutil.copymode(self._target, file.name)
                if self._read() != self._on_disk:
                    raise _SavedMeanwhile
        except BaseException:
            self.labels, self._on_disk = LabelList(self.path, self._last_whole, self.options), None
            self.readings += 1
            raise
        self._on_disk = self._last_whole = content

    def _read(self) -> bytes:
        return read_table_file(str(self.path)) if self.path.exists() else b""

    def _notify(self, notice: str) -> None:
        log.warning(printable(notice))
        self.notices.append(notice)
