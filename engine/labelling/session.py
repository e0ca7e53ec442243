"""What a person does on the page: labels, skips, classes and undoing. Each is on the disk before it is confirmed."""

import itertools
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from diptych.configs.errors import UserError
from diptych.data.sources.tables.columns import AT_RANDOM, BY_MODEL
from diptych.engine.labelling.journal import Change
from diptych.engine.labelling.label_list import SKIPPED, Entry, LabelList
from diptych.engine.labelling.list_file import Entries, ListFile
from diptych.engine.labelling.pool import Pool

MOST_CLASSES = 1000


@dataclass(frozen=True)
class Outcome:
    action: int | None  # by which to undo it; None if the list said so already
    label: str  # as the list spells it
    conflicts: list[int]  # the rows that someone else had changed meanwhile, and that were left so


class Session:
    """The list, by the rows of the pool. Any thread may call it, and reads its arrays under `lock`."""

    def __init__(self, pool: Pool, file: ListFile) -> None:
        self.pool, self.file = pool, file
        self.lock = threading.RLock()
        self.classes: list[str] = []  # in the order in which they came, also those that have no image yet
        self.labels_n = np.full(len(pool), "", object)  # as `Entry` has them
        self.chosen_n = np.full(len(pool), "", object)
        self.is_drawn_n = np.zeros(len(pool), bool)  # at random, for the page. Only these get AT_RANDOM in a new row
        self.version = 0  # grows with every change of the labels
        self.problem = ""  # why the list cannot be read at the moment
        self._files: dict[int, str] = {}  # of the rows that are in the list
        self._actions: dict[int, list[Change]] = {}
        self._numbers = itertools.count(1)
        self._readings = -1
        self._follow()

    def refresh(self) -> None:
        """Take up an edit from outside."""
        with self.lock:
            try:
                self.file.refresh()
                self.problem = ""
            except UserError as error:
                self.problem = str(error)
            self._follow()

    def label(self, seen: Mapping[int, str], typed: str | None) -> Outcome:
        """`seen` has the label that the person saw on each row. Without `typed`, the rows are skipped."""
        conflicts: list[int] = []
        name = SKIPPED

        def decide(labels: LabelList) -> Entries:
            nonlocal name
            name = SKIPPED if typed is None else self._class_name(typed)
            conflicts[:] = [row for row in seen if self.labels_n[row] not in (seen[row], name)]
            return {
                self._files.get(row) or self.pool.path_for(row, labels): Entry(name, self._chosen(row, len(seen)))
                for row in seen
                if row not in conflicts
            }

        with self.lock:
            return Outcome(self._act(decide), name, conflicts)

    def undo(self, action: int) -> int:
        """Returns the number of images that have been changed since, and are left so."""
        kept = 0

        def decide(labels: LabelList) -> Entries:
            nonlocal kept
            changes = self._actions[action]
            intact = [c for c in changes if labels.entries.get(labels.file_of(c.path), Entry()).label == c.after]
            kept = len(changes) - len(intact)
            return {c.path: None if c.before is None else Entry(c.before, c.chosen) for c in intact}

        with self.lock:
            if action not in self._actions:
                raise UserError("That has been undone already.")
            self._act(decide)
            changes = self._actions.pop(action)
            self._drop_if_empty(changes[0].after)
            return kept

    def add_class(self, typed: str) -> str:
        with self.lock:
            if (name := self._class_name(typed)) not in self.classes:
                self.classes.append(name)
            return name

    def rename(self, old: str, typed: str, may_merge: bool) -> Outcome:
        """Also in the rows whose images are not in the pool. Without `may_merge`, the new name must be free."""
        name = old

        def decide(labels: LabelList) -> Entries:
            nonlocal name
            if old not in self.classes:
                raise UserError(f"There is no class '{old}' any more.")
            name = labels.class_name(typed, [other for other in self.classes if other != old])
            if name != old and name in self.classes and not may_merge:
                raise UserError(f"There is a class '{name}' already. Merge into it, or choose another name.")
            return {file: entry._replace(label=name) for file, entry in labels.entries.items() if entry.label == old}

        with self.lock:
            earlier = list(self.classes)
            action = self._act(decide)
            if name not in earlier:  # it keeps its place, and so its key
                self.classes = list(dict.fromkeys(name if other == old else other for other in self.classes))
            self._drop_if_empty(old if name != old else None)
            return Outcome(action, name, [])

    def remove_class(self, name: str) -> str:
        with self.lock:
            if self.file.labels.counts[name]:
                raise UserError(f"'{name}' has images. Merge it into another class instead.")
            self._drop_if_empty(name)
            return name

    def _class_name(self, typed: str) -> str:
        name = typed if typed in self.classes else self.file.labels.class_name(typed, self.classes)
        if name not in self.classes and len(self.classes) >= MOST_CLASSES:
            raise UserError(f"The page takes at most {MOST_CLASSES:,} classes.")
        return name

    def _chosen(self, row: int, labelled_at_once: int) -> str:
        """An image keeps the way by which it first came, and so does a user's own label."""
        if self.chosen_n[row] or self.labels_n[row]:
            return self.chosen_n[row]
        return AT_RANDOM if self.is_drawn_n[row] and labelled_at_once == 1 else BY_MODEL

    def _act(self, decide: Callable[[LabelList], Entries]) -> int | None:
        def following(labels: LabelList) -> Entries:
            self._follow()
            return decide(labels)

        try:
            changes = self.file.update(following)
        finally:
            self._follow()
        self.problem = ""
        if not changes:
            return None
        for change in changes:
            self._take_up(self.file.labels.file_of(change.path))
        self._take_up_classes()
        self._actions[action := next(self._numbers)] = changes
        return action

    def _follow(self) -> None:
        if self._readings == self.file.readings:
            return
        self._readings = self.file.readings
        had_images = set(self.labels_n.tolist())
        self.labels_n[:], self.chosen_n[:], self._files = "", "", {}
        for file in self.file.labels.entries:
            self._take_up(file)
        for name in had_images:  # renamed from outside
            self._drop_if_empty(name)
        self._take_up_classes()

    def _take_up(self, file: str) -> None:
        if (row := self.pool.row_of(file)) is None:
            return
        entry = self.file.labels.entries.get(file)
        self.labels_n[row], self.chosen_n[row] = entry or Entry()
        self._files.pop(row, None)
        if entry:
            self._files[row] = file

    def _take_up_classes(self) -> None:
        self.classes = list(dict.fromkeys([*self.classes, *self.file.labels.classes()]))
        self.version += 1

    def _drop_if_empty(self, name: str | None) -> None:
        if name in self.classes and not self.file.labels.counts[name or ""]:
            self.classes.remove(name or "")
