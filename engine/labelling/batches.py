"""What the page shows next: look-alikes of an image that the model chose, a spot check, or labels to look at again."""

import math
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from diptych.data.sources.tables.columns import AT_RANDOM, BY_MODEL
from diptych.engine.labelling.label_list import SKIPPED
from diptych.engine.labelling.learning import Learned, Learning
from diptych.engine.labelling.session import Session

MOST_SHOWN = 60
SPOT_CHECK = 6  # images
DRAWS_PER_ROOT = 4  # random labels for the root of the others' count: 40 for 100, and 400 for 10,000
RESERVED_SHARE, MOST_RESERVED = 0.1, 1000  # of the images, for spot checks
CHOICES = 4  # that the learner is asked for, since some may be reserved
NEIGHBOURS = 4  # for each place on the screen, among which the look-alikes are chosen
DOUBTFUL_RATIO = 0.5  # a label is doubtful if another class is twice as likely
WAIT_SECONDS = 0.5  # for the model to learn the last labels


@dataclass(frozen=True)
class Batch:
    kind: str  # alike, random, review or browse
    rows: list[int]
    suggestion: str | None = None  # for all of them
    hints: dict[int, str] = field(default_factory=dict)  # by row, the class that the model finds likelier
    total: int = 0  # of which these are the first

    @property
    def shows_labels(self) -> bool:
        return self.kind in ("review", "browse")


class Batches:
    """Any thread may call it."""

    def __init__(self, session: Session, learning: Learning, seed: int) -> None:
        self.session, self.learning, self.learner = session, learning, learning.learner
        count = len(session.pool)
        # Look-alikes take the easy images away, and what is left is no fair sample. So some are kept from them.
        reserved = np.random.default_rng(seed).permutation(count)[: min(int(RESERVED_SHARE * count), MOST_RESERVED)]
        self._is_reserved_n = np.isin(np.arange(count), reserved)
        self._was_shown_n = np.zeros(count, bool)  # among look-alikes. These come again when no others are left
        self._kept: dict[int, str] = {}  # doubtful labels that the person has confirmed
        self._has_just_checked = False
        self._lock = threading.Lock()

    def next(self, count: int) -> Batch:
        """Without rows when every image has a label."""
        learned = self.learning.caught_up(WAIT_SECONDS)
        with self._lock:
            with self.session.lock:
                labels_n, chosen_n = self.session.labels_n.copy(), self.session.chosen_n.copy()
            is_open_n, is_drawn_n = labels_n == "", self.session.is_drawn_n
            is_free_n = is_open_n & ~is_drawn_n & (chosen_n != AT_RANDOM)
            if not (is_open_n & is_drawn_n).any() and (self._is_check_due(labels_n, chosen_n) or not is_free_n.any()):
                is_drawn_n[self._draw(is_open_n, chosen_n, learned)] = True
            self._has_just_checked = bool((is_open_n & is_drawn_n).any())
            if self._has_just_checked:
                return Batch("random", np.flatnonzero(is_open_n & is_drawn_n)[:count].tolist())
            if not is_free_n.any():
                return Batch("alike", [])
            is_usable_n = self._usable(is_free_n, chosen_n)
            first = self._choose(is_free_n, is_usable_n, chosen_n, learned)
            return self._look_alikes(first, count, is_usable_n, labels_n, learned)

    def review(self, count: int) -> Batch:
        doubts = self.doubts()
        shown = dict(list(doubts.items())[: min(count, 12)])
        return Batch("review", list(shown), hints=shown, total=len(doubts))

    def browse(self, label: str, start: int, count: int) -> Batch:
        with self.session.lock:
            rows = np.flatnonzero(self.session.labels_n == label) if label else np.zeros(0, int)
        return Batch("browse", rows[start : start + count].tolist(), total=len(rows))

    def keep(self, seen: Mapping[int, str]) -> int:
        """These labels are not doubted again while the page runs."""
        self._kept |= seen
        return len(seen)

    def doubts(self) -> dict[int, str]:
        """The likelier class of each row whose label is doubtful, from the likeliest to be wrong on."""
        learned, doubts = self.learning.latest, {}
        classes = learned.labels.classes
        for row, likelier, ratio in ((d.row, d.likelier, d.ratio) for d in learned.progress.doubts):
            if ratio >= DOUBTFUL_RATIO:
                break
            given = classes[learned.labels.labels_n[row]]
            if self.session.labels_n[row] == given != self._kept.get(row) and classes[likelier] in self.session.classes:
                doubts[row] = classes[likelier]
        return doubts

    def _is_check_due(self, labels_n: np.ndarray, chosen_n: np.ndarray) -> bool:
        """A screen of look-alikes gives many labels for one key. So checks get rarer, and never stop."""
        if self._has_just_checked:
            return False
        if ((labels_n == "") & (chosen_n == AT_RANDOM)).any():
            return True
        has_class_n = (labels_n != "") & (labels_n != SKIPPED)
        picked = int((has_class_n & (chosen_n == BY_MODEL)).sum())
        is_worth_it = len(self.session.classes) > 1 or picked > MOST_SHOWN
        return is_worth_it and has_class_n.sum() - picked + SPOT_CHECK <= DRAWS_PER_ROOT * math.sqrt(picked)

    def _draw(self, is_open_n: np.ndarray, chosen_n: np.ndarray, learned: Learned) -> list[int]:
        """First those that `select` drew. When the reserved images are used up, no fair draw is left."""
        if len(waiting := np.flatnonzero(is_open_n & (chosen_n == AT_RANDOM))):
            return waiting[:SPOT_CHECK].tolist()
        is_taken_n = ~(self._is_reserved_n & is_open_n & (chosen_n == ""))
        rows: list[int] = []
        for _ in range(SPOT_CHECK):  # told that nothing was drawn so far, the learner draws
            rows += [c.row for c in self.learner.choose(1, learned.progress, is_taken_n, is_taken_n) if c.at_random]
            is_taken_n[rows] = True
        return rows

    def _usable(self, is_free_n: np.ndarray, chosen_n: np.ndarray) -> np.ndarray:
        """The reserved images come last."""
        is_usable_n = is_free_n & (~self._is_reserved_n | (chosen_n == BY_MODEL))
        return is_usable_n if is_usable_n.any() else is_free_n

    def _choose(self, is_free_n: np.ndarray, is_usable_n: np.ndarray, chosen_n: np.ndarray, learned: Learned) -> int:
        """The image to gather look-alikes around: first those that `select` chose."""
        if not (is_usable_n & ~self._was_shown_n).any():
            self._was_shown_n[:] = False
        is_new_n = is_usable_n & ~self._was_shown_n
        if len(waiting := np.flatnonzero(is_new_n & (chosen_n == BY_MODEL))):
            return int(waiting[0])
        is_taken_n = ~is_free_n | self._was_shown_n
        choices = self.learner.choose(CHOICES, learned.progress, is_taken_n, np.zeros(len(is_new_n), bool))
        return next((c.row for c in choices if is_new_n[c.row] and not c.at_random), int(is_new_n.argmax()))

    def _look_alikes(
        self, first: int, count: int, is_usable_n: np.ndarray, labels_n: np.ndarray, learned: Learned
    ) -> Batch:
        """Those that the model takes for the same class. Of a class that it has yet to learn, simply the nearest."""
        likeness_n = self.learner.directions_nk @ self.learner.directions_nk[first]
        likeness_n[first] = np.inf
        usable = np.flatnonzero(is_usable_n)
        rows = usable[np.argsort(-likeness_n[usable], kind="stable")[: NEIGHBOURS * count]]
        labelled = np.flatnonzero((labels_n != "") & (labels_n != SKIPPED))
        has_choice = len(labelled) > 0 and len(self.session.classes) > 1
        suggestion = labels_n[labelled[likeness_n[labelled].argmax()]] if has_choice else None
        probabilities_nc = learned.progress.probabilities_nc
        if probabilities_nc is not None and suggestion in learned.labels.classes:
            likeliest = probabilities_nc[first].argmax()
            rows = rows[probabilities_nc[rows].argmax(1) == likeliest]
            suggestion = learned.labels.classes[likeliest]
        self._was_shown_n[rows[:count]] = True
        return Batch("alike", rows[:count].tolist(), suggestion)
