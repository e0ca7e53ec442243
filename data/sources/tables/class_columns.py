"""Labels as one column of 0 and 1 for each class."""

import math
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from diptych.data.sources.tables.cells import NO_LABEL
from diptych.data.sources.values.labels import Flags
from diptych.data.sources.words import SPLIT_WORDS

_WORDS = {"true": 1, "yes": 1, "x": 1, "false": 0, "no": 0}
_MAX_ZERO_ROWS = 0.1  # a larger share of rows with nothing but 0 is likely a class of its own


@dataclass
class ClassColumns:
    names: dict[int, str] = field(default_factory=dict)  # by column; empty if the labels are not given so
    note: str = ""
    has_several: bool = False  # some row has two ones

    def label(self, cells: Sequence[str]) -> str | Flags:
        return next((name for at, name in self.names.items() if at < len(cells) and flag_value(cells[at]) == 1), "")

    def title(self) -> str:
        names = list(self.names.values())
        return f"the {len(names)} columns of 0 and 1, '{names[0]}' to '{names[-1]}'"


def holds_flags(header: str, cells: Iterable[str]) -> bool:
    """A stray word among them does not make it another kind of column."""
    values = [flag_value(cell) for cell in cells if cell.lower() not in NO_LABEL]
    numbers = [value for value in values if math.isfinite(value)]
    return header.lower() not in SPLIT_WORDS and set(numbers) <= {0, 1} and len(numbers) >= 0.75 * len(values)


def find_class_columns(headers: Mapping[int, str], rows: Iterable[tuple[int, Sequence[str]]]) -> ClassColumns:
    """`headers` has the columns that hold flags. They are classes if no row, given with its number, has two ones."""
    if len(headers) < 2:
        return ClassColumns()
    found, count, zero_rows = ClassColumns(dict(headers)), 0, list[int]()
    for number, cells in rows:
        values = {at: cells[at].lower() for at in headers if at < len(cells) and cells[at].lower() not in NO_LABEL}
        marked = [at for at, value in values.items() if flag_value(value) != 0]
        if odd := [at for at in marked if flag_value(values[at]) != 1]:
            return ClassColumns(note=f"row {number} has '{values[odd[0]]}' under '{headers[odd[0]]}', and not 0 or 1.")
        if len(marked) > 1:
            both = f"'{headers[marked[0]]}' and '{headers[marked[1]]}'"
            note = f"row {number} has a 1 under both {both}, so these are not one class for each image."
            return ClassColumns(note=note, has_several=True)
        count += bool(values)
        if values and not marked:
            zero_rows.append(number)
    if zero_rows:
        found.note = f"{len(zero_rows):,} rows, first row {zero_rows[0]}, have a 0 in each of {found.title()}"
        if len(zero_rows) > _MAX_ZERO_ROWS * count:
            way = "If they are a class, give it a column too. If they have no label, empty their cells"
            return ClassColumns(note=f"{found.note}. {way}.")
        found.note += ", and so no label."
    return found if count else ClassColumns()


@lru_cache(maxsize=256)
def flag_value(cell: str) -> float:
    try:
        return float(_WORDS.get(cell.lower(), unicodedata.normalize("NFKC", cell).replace(",", ".")))
    except ValueError:
        return math.nan
