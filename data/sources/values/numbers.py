"""Numbers as people and spreadsheets write them: with a decimal comma, marks for thousands, or a unit."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

LARGEST = 1e30  # a model computes in single precision
_CELL = re.compile(r"(?P<digits>[+-]?(?:\d[\d.,' ]*|[.,]\d+)(?<![' ])(?:[eE][+-]?\d+)?) ?(?P<unit>[^\d.,+|;-]\D{0,9})?")
_IN_THOUSANDS = {mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+([^\d{mark}]\d+)?") for mark in ",.' "}


def read_numbers(cells: Sequence[str]) -> tuple[np.ndarray, dict[int, str]]:
    """The values of one column's cells. One that cannot be read is NaN, and has a clause that says why."""
    matches = [_CELL.fullmatch(unicodedata.normalize("NFKC", cell).replace("\u2212", "-")) for cell in cells]
    units = Counter(match["unit"] for match in matches if match and match["unit"])
    unit = max(units, key=lambda name: units[name], default=None)
    marks = _decimal_marks([match["digits"] for match in matches if match])
    values, problems = np.full(len(cells), np.nan), {}
    for at, match in enumerate(matches):
        if match is None:
            problems[at] = "which is no number"
        elif match["unit"] not in (None, unit):
            problems[at] = f"while others are in '{unit}'"
        elif (value := _value(match["digits"], marks)) is None:
            problems[at] = "whose mark may stand for decimals or for thousands"
        elif not abs(value) <= LARGEST:
            problems[at] = "which is no number" if math.isnan(value) else f"which is over the limit of {LARGEST:g}"
        else:
            values[at] = value
    return values, problems


def _decimal_marks(numbers: Sequence[str]) -> set[str]:
    """Those that some number shows to stand for decimals, as the comma of 2,5 does and that of 2,500 does not."""
    return {mark for mark in ",." if any(mark in text and not _IN_THOUSANDS[mark].fullmatch(text) for text in numbers)}


def _value(text: str, decimal_marks: set[str]) -> float | None:
    """None if the column leaves its meaning open."""
    for mark, in_thousands in _IN_THOUSANDS.items():
        if mark not in text or not (match := in_thousands.fullmatch(text)):
            continue
        could_be_decimals = mark in ",." and text.count(mark) == 1 and not match[2]
        if not could_be_decimals or (mark == "," and decimal_marks == {"."}):
            text = text.replace(mark, "")
        elif decimal_marks != {mark} and not (mark == "." and not decimal_marks):
            return None
        break
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan
