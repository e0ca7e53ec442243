"""Whether a column holds classes, several labels or a number, where its header and its cells make that plain."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from diptych.data.sources.values.labels import find_joined
from diptych.data.sources.values.numbers import read_numbers
from diptych.data.sources.values.table import CLASS, LABELS, NUMBER
from diptych.data.sources.words import words_of

_MEASURE_WORDS = {
    "age", "boneage", "weight", "mass", "height", "width", "length", "depth", "area", "volume", "diameter", "thickness",
    "distance", "count", "counts", "price", "cost", "temperature", "percent", "percentage", "concentration", "speed",
    "yield", "biomass", "bmi", "duration", "years", "months", "days", "kg", "mm", "cm",
}  # fmt: skip
_GRADE_WORDS = {"grade", "severity", "score", "level", "stage", "rating", "quality", "size", "density"}
_CLASS_WORDS = {"class", "classid", "classname", "category", "id", "idx", "code", "species", "type", "group"}
FEW_VALUES = 10  # up to here, numbers are the ids of classes unless their header says otherwise
MOST_LABELS = 1000
NEARLY_ALL = 0.9
RARE = 0.02  # of the images. So few joined cells may be slips


class Kind(NamedTuple):
    target: str
    doubt: str = ""  # why the classes may be something else, with the flags that settle it


def tell_kind(counts: Mapping[str, int], header: str) -> Kind:
    """`counts` has the images of each cell. `header` is empty if the column has none."""
    values_v, _ = read_numbers(list(counts))
    if len(counts) > 1 and np.isfinite(values_v).mean() >= NEARLY_ALL:
        if {"labels", "tags", "classes"} & set(words_of(header)) and (
            pairs := [cell for cell in counts if "," in cell]
        ):
            return Kind(CLASS, f"'{pairs[0]}' may be two labels or a decimal. Give --target labels, number or class.")
        return _kind_of_numbers(counts, values_v, header)
    separator, joined = find_joined(counts)
    if not joined:
        return Kind(CLASS)
    parts = {part.strip() for cell in counts for part in cell.split(separator)}
    is_plain = separator in "|;," or len(counts) >= 2 * len(parts) or all(map(str.isdecimal, parts))
    if is_plain and len(parts) <= MOST_LABELS and sum(counts[cell] for cell in joined) >= RARE * sum(counts.values()):
        return Kind(LABELS)
    return Kind(
        CLASS,
        f"Cells such as '{joined[0]}' may hold several labels. If they do, give --target labels. If each cell names "
        "one class, give --target class.",
    )


def _kind_of_numbers(counts: Mapping[str, int], values_v: np.ndarray, header: str) -> Kind:
    is_number_v = np.isfinite(values_v)
    values, which = np.unique(values_v[is_number_v], return_inverse=True)
    images = np.bincount(which, np.array(list(counts.values()))[is_number_v])
    words = set(words_of(header))
    if len(values) <= 2 or words & _CLASS_WORDS:
        return Kind(CLASS)
    if words & _MEASURE_WORDS:
        return Kind(NUMBER)
    are_whole = bool((values == values.round()).all())
    if not are_whole and images.mean() < (5 if len(values) > FEW_VALUES else 1.5):
        return Kind(NUMBER)
    if not words & _GRADE_WORDS:
        if len(values) <= FEW_VALUES or any(re.fullmatch(r"0\d+", cell) for cell in counts):
            return Kind(CLASS)
        are_numbered = values[0] in (-1, 0, 1) and len(values) >= NEARLY_ALL * (values[-1] - values[0] + 1)
        are_even = images.max() <= 4 * images.min()  # a measurement is rare at its ends
        is_named_label = words <= {"label", "labels", "target", "y"}
        are_some_ids = are_even and is_named_label and images.mean() >= 10  # as in a part of a larger set
        if are_whole and ((are_numbered and (are_even or is_named_label)) or are_some_ids):
            return Kind(CLASS)
    subject = f"The column '{header}' holds" if header else "The labels are"
    return Kind(
        CLASS,
        f"{subject} {len(values):,} different numbers, from {values[0]:g} to {values[-1]:g}. If they are grades or "
        "measurements, give --target number. If they name classes that have no order, give --target class.",
    )
