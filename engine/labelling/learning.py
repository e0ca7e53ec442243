"""The page's model, which learns in the background so that no label waits for it."""

import logging
import threading
import time
from dataclasses import dataclass

import numpy as np

from diptych.data.sources.cache import release_freed_memory
from diptych.data.sources.tables.columns import BY_MODEL
from diptych.engine.labelling.label_list import SKIPPED
from diptych.engine.labelling.learner import Learner, Progress
from diptych.engine.labelling.session import Session

log = logging.getLogger("diptych")

POLL_SECONDS = 0.5  # between two looks at the list on the disk


@dataclass(frozen=True)
class Labels:
    """As the learner takes them."""

    labels_n: np.ndarray
    is_picked_n: np.ndarray
    classes: list[str]
    version: int  # the session's


@dataclass(frozen=True)
class Learned:
    labels: Labels
    progress: Progress
    seconds: float


class Learning:
    """Inside `with`, one thread follows the list and another learns from it."""

    def __init__(self, session: Session, learner: Learner, is_held_out_n: np.ndarray) -> None:
        self.session, self.learner, self.is_held_out_n = session, learner, is_held_out_n
        self.problem = ""
        self._changed = threading.Condition()
        self._stopped = threading.Event()
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._learn_on, self._follow_list)]
        self.latest = self._learn()

    def __enter__(self) -> "Learning":
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        self.wake()
        for thread in self._threads:
            thread.join()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def is_behind(self) -> bool:
        return self.latest.labels.version != self.session.version and not self.problem

    def caught_up(self, seconds: float) -> Learned:
        """It waits for the newest labels to be learned, unless that usually takes longer than `seconds`."""
        with self._changed:
            if self.latest.seconds < seconds:
                self._changed.wait_for(lambda: not self.is_behind() or self._stopped.is_set(), seconds)
            return self.latest

    def labels(self) -> Labels:
        with self.session.lock:
            names_n = np.where(self.is_held_out_n, "", self.session.labels_n).tolist()
            is_picked_n, version = self.session.chosen_n == BY_MODEL, self.session.version
        classes = sorted(set(names_n) - {"", SKIPPED})
        numbers = {name: number for number, name in enumerate(classes)}
        return Labels(np.array([numbers.get(name, -1) for name in names_n]), is_picked_n, classes, version)

    def _learn(self) -> Learned:
        labels, started = self.labels(), time.monotonic()
        progress = self.learner.learn(labels.labels_n, labels.is_picked_n, labels.classes)
        release_freed_memory()
        return Learned(labels, progress, time.monotonic() - started)

    def _learn_on(self) -> None:
        tried = self.latest.labels.version
        while not self._stopped.is_set():
            with self._changed:
                if tried == self.session.version:
                    self._changed.wait(POLL_SECONDS)
                    continue
            tried = self.session.version
            try:
                self.latest, self.problem = self._learn(), ""
            except Exception as error:  # labelling goes on, with the suggestions so far
                log.exception("The model could not learn from the newest labels. They are saved.")
                self.problem = f"The model could not learn from the newest labels ({error}). They are saved."
            self.wake()

    def _follow_list(self) -> None:
        while not self._stopped.wait(POLL_SECONDS):
            self.session.refresh()
