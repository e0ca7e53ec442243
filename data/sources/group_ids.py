"""A group is known by a hash of its name, so that a patient is the same one in every list and in every copy."""

import hashlib
import re
import unicodedata

import numpy as np

NO_GROUP = -1
_NO_NAME = {"", "na", "n/a", "#n/a", "nan", "null", "none", "unknown", "-", "?"}
_WHOLE_NUMBER = re.compile(r"0*(\d+)(?:[.,]0+)?")


def group_id(name: str | None) -> int:
    """Capitals do not count, nor what a spreadsheet does to a number: 007, 7 and 7.0 are one patient."""
    if not name or (key := unicodedata.normalize("NFC", name).strip().casefold()) in _NO_NAME:
        return NO_GROUP
    if number := _WHOLE_NUMBER.fullmatch(key):
        key = number[1]
    digest = hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def ids_for_numbers(numbers: np.ndarray, place: str) -> np.ndarray:
    """For groups that were stored without their names. They are distinct from those of any other `place`."""
    used, which = np.unique(numbers, return_inverse=True)
    return np.array([NO_GROUP if number < 0 else group_id(f"{place} {number}") for number in used], np.int64)[which]


def repeat_the_labels(groups: np.ndarray, labels: np.ndarray) -> bool:
    """Whether each class is one group, and each group one class."""
    both = (groups != NO_GROUP) & (labels >= 0)
    pairs = np.unique(np.stack([groups[both], labels[both]]), axis=1)
    return bool(both.any()) and pairs.shape[1] == len(np.unique(pairs[0])) == len(np.unique(pairs[1]))
