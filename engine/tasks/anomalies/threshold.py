"""From the scores of held-out good images to the threshold of the alarm."""

import math

import numpy as np
from scipy.stats import median_abs_deviation

from diptych.configs.errors import UserError

SUSPECT_DEVIATIONS = 4.0  # of the scores' logarithms, above their median
MOST_SUSPECTS = 0.05  # of the images; more than that are a kind of good image, and no slip in sorting


def groups_needed(false_alarms: float) -> int:
    """A new good part scores above all of n others once in n + 1 times, so no threshold can promise less."""
    return max(2, math.ceil(1 / false_alarms - 1 - 1e-9))


def require_enough(groups_n: np.ndarray, false_alarms: float) -> None:
    groups, needed = len(np.unique(groups_n)), groups_needed(false_alarms)
    if groups >= needed:
        return
    message = f"--false_alarms {false_alarms:g} needs at least {needed:,} good images"
    if groups < len(groups_n):
        message += f" of different parts, and these {len(groups_n):,} form {groups:,} group{'s' * (groups > 1)}."
    else:
        message += f", and there {'are' if groups > 1 else 'is'} {groups:,}."
    message += f" Add {needed - groups:,} more"
    if groups >= 2:
        digits = 1 + math.ceil(math.log10(groups + 1))
        message += f", or give --false_alarms {math.ceil(10**digits / (groups + 1)) / 10**digits:g} or more"
    raise UserError(message + "." + " If these are no groups, give --group_column none." * (groups < len(groups_n)))


def conformal_threshold(scores_n: np.ndarray, groups_n: np.ndarray, false_alarms: float) -> float:
    """The lowest score that an image of a new good group exceeds with at most this chance.

    Each group counts once, and so does the new one, as if it scored above all (Lee, Barber and Willett, 2023).
    """
    _, numbers_n, sizes_g = np.unique(groups_n, return_inverse=True, return_counts=True)
    order_n = np.argsort(-scores_n)
    groups_above_n = np.cumsum(1 / sizes_g[numbers_n[order_n]])
    allowed = false_alarms * (len(sizes_g) + 1) - 1
    place = int(np.count_nonzero(groups_above_n <= allowed + 1e-9))
    return float(scores_n[order_n[min(place, len(order_n) - 1)]])


def find_suspects(scores_n: np.ndarray) -> np.ndarray:
    """The places of the few scores that lie far beyond all others, highest first. Those are probably not good."""
    logs_n = np.log(np.maximum(scores_n, 1e-12))
    limit = np.median(logs_n) + SUSPECT_DEVIATIONS * median_abs_deviation(logs_n, scale="normal")
    return np.argsort(-scores_n)[: min(np.count_nonzero(logs_n > limit), math.ceil(MOST_SUSPECTS * len(scores_n)))]
