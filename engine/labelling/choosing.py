"""Which images to label next: some at random, for the score, and the others by herding (Bae and others, 2024).

Herding adds the image that best stands for those which nothing labelled stands for yet, and of which the model is
unsure. The least sure images alone would be the odd ones, which teach a few labels less.
"""

import math
from typing import NamedTuple

import numpy as np

RANDOM_SHARE = 0.2  # of the list
MOST_AT_RANDOM = 500  # which give a score within 4 points
SAMPLE = 3000  # images that stand for the pool, and among which herding chooses
MOST_FROM_A_SAMPLE = 500
SHARPNESS = 2.0  # of the likeness exp(SHARPNESS * (cosine - 1))
LEAST_DOUBT = 0.05  # since the model is sure, too, of a class that it has never seen
GROUP_SLACK = 2  # a group gets at most this many times its share of the list
REFRESHED = 32  # gains that are worked out anew at once
BLOCK = 2048


class Choice(NamedTuple):
    row: int
    at_random: bool


def choose(
    directions_nk: np.ndarray,
    groups_n: np.ndarray,
    probabilities_nc: np.ndarray | None,
    is_taken_n: np.ndarray,
    is_picked_n: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> list[Choice]:
    """Up to `count` rows that are not taken, with the random ones spread evenly among them."""
    room = _Room(groups_n, is_taken_n, count)
    listed, drawn = int(is_taken_n.sum()), int((is_taken_n & ~is_picked_n).sum())
    wanted = min(round(RANDOM_SHARE * (listed + count)), MOST_AT_RANDOM) - drawn
    random_rows: list[int] = []
    for row in rng.permutation(room.free_rows()):
        if len(random_rows) < min(wanted, math.ceil(count / 2)) and room.take(row):
            random_rows.append(int(row))

    doubts_n = np.ones(len(groups_n)) if probabilities_nc is None else LEAST_DOUBT + _doubts(probabilities_nc)
    picked_rows: list[int] = []
    while (lacking := count - len(random_rows) - len(picked_rows)) and len(free := room.free_rows()):
        sample = rng.permutation(free)[:SAMPLE]
        picked_rows += _herd(directions_nk, doubts_n, sample, room, min(lacking, MOST_FROM_A_SAMPLE))
    placed = [
        ((place + 0.5) / len(rows), Choice(row, rows is random_rows))
        for rows in (picked_rows, random_rows)
        for place, row in enumerate(rows)
    ]
    return [choice for _, choice in sorted(placed)]


class _Room:
    """Which rows may still be chosen. Copies of one picture, or views of one part, teach little more than one."""

    def __init__(self, groups_n: np.ndarray, is_taken_n: np.ndarray, count: int) -> None:
        _, self.groups_n, sizes_g = np.unique(groups_n, return_inverse=True, return_counts=True)
        self.is_taken_n = is_taken_n.copy()
        allowed_g = np.ceil(GROUP_SLACK * sizes_g * (is_taken_n.sum() + count) / len(groups_n))
        self.left_g = allowed_g - np.bincount(self.groups_n[is_taken_n], minlength=len(sizes_g))

    def free_rows(self) -> np.ndarray:
        return np.flatnonzero(~self.is_taken_n & (self.left_g[self.groups_n] > 0))

    def take(self, row: int) -> bool:
        if self.left_g[self.groups_n[row]] <= 0:
            return False
        self.is_taken_n[row] = True
        self.left_g[self.groups_n[row]] -= 1
        return True


def _doubts(probabilities_nc: np.ndarray) -> np.ndarray:
    second_n, first_n = np.partition(probabilities_nc, -2, axis=1)[:, -2:].T
    return np.square(1 - (first_n - second_n))


def _herd(directions_nk: np.ndarray, doubts_n: np.ndarray, sample: np.ndarray, room: _Room, count: int) -> list[int]:
    """A gain can only fall, so only those that lead are worked out again (Minoux, 1978)."""
    points_mk, doubts_m = directions_nk[sample], doubts_n[sample].astype(np.float32)
    likeness_mm = _likeness(points_mk @ points_mk.T)
    closest_m, taken = np.full(len(sample), -1, np.float32), np.flatnonzero(room.is_taken_n)
    for start in range(0, len(taken), BLOCK):
        closest_m = np.maximum(closest_m, (directions_nk[taken[start : start + BLOCK]] @ points_mk.T).max(0))
    cover_m = _likeness(closest_m)

    gains_m, is_fresh_m = np.full(len(sample), np.inf), np.zeros(len(sample), bool)
    chosen: list[int] = []
    while len(chosen) < count and gains_m[best := int(gains_m.argmax())] >= 0:
        if is_fresh_m[best]:
            gains_m[best] = -1
            if room.take(sample[best]):
                chosen.append(int(sample[best]))
                cover_m, is_fresh_m[:] = np.maximum(cover_m, likeness_mm[best]), False
        else:
            stale = np.flatnonzero(~is_fresh_m & (gains_m >= 0))
            stale = stale[np.argpartition(-gains_m[stale], min(REFRESHED, len(stale)) - 1)[:REFRESHED]]
            gains_m[stale], is_fresh_m[stale] = np.maximum(likeness_mm[stale] - cover_m, 0) @ doubts_m, True
    return chosen


def _likeness(cosines: np.ndarray) -> np.ndarray:
    return np.exp(SHARPNESS * (cosines - 1))
