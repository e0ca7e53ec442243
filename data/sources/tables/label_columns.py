"""Several labels an image, from several columns: one of 0 and 1 for each label, or columns of their names."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from diptych.configs.errors import UserError
from diptych.data.sources.options import Options
from diptych.data.sources.tables.cells import NO_LABEL
from diptych.data.sources.tables.class_columns import ClassColumns, find_class_columns, flag_value, holds_flags
from diptych.data.sources.values.labels import Flags, names_in
from diptych.data.sources.values.table import CLASS, NUMBER

Rows = Callable[[], Iterable[tuple[int, Sequence[str]]]]  # each call gives all rows, with their numbers


@dataclass
class LabelColumns(ClassColumns):
    choices: dict[int, set[str]] = field(default_factory=dict)  # for each column of names, all that it has

    def label(self, cells: Sequence[str]) -> Flags:
        """An empty cell leaves its column's labels unknown, unless another column has them too, as `label1` has
        those of `label2`."""
        filled = _filled(self.names, cells)
        flags = {name: False for at in filled.keys() & self.choices.keys() for name in sorted(self.choices[at])}
        if self._share_names() and flags:
            flags = dict.fromkeys(sorted(set().union(*self.choices.values())), False)
        for at, cell in filled.items():
            if at in self.choices:
                flags |= dict.fromkeys(names_in(cell, "|"), True)
            else:
                flags[self.names[at]] = flag_value(cell) == 1
        return flags

    def title(self) -> str:
        names = list(self.names.values())
        return (
            f"the column '{names[0]}'" if len(names) == 1 else f"the {len(names)} columns '{names[0]}' to '{names[-1]}'"
        )

    def _share_names(self) -> bool:
        return len(set().union(*self.choices.values())) < sum(map(len, self.choices.values()))


def read_named_columns(file: str, headers: Mapping[int, str], rows: Rows, options: Options) -> ClassColumns:
    """The several that --label_column names. Exactly one 1 in each row is a class, unless --target says otherwise."""
    if options.target == NUMBER:
        raise UserError("A model learns one number. Give --label_column one column, and make a model for each.")
    if not options.wants_labels:
        found = find_class_columns(headers, rows())
        if found.names and (options.target == CLASS or not found.note):
            return found
        if options.target == CLASS:
            raise UserError(f"{file}: {found.note or 'the columns are empty.'} Leave out --target class.")
    return _read_labels(file, headers, rows)


def guess_columns(file: str, flags: Mapping[int, str], others: int, rows: Rows, options: Options) -> ClassColumns:
    """`flags` are the columns of 0 and 1. Beside `others`, which have no role either, some may not be labels."""
    if options.wants_labels and flags:
        return _read_labels(file, flags, rows)
    found = find_class_columns(flags, rows())
    if found.has_several and not others:
        try:
            return _read_labels(file, flags, rows)
        except UserError:  # nobody asked for these columns, so they do not stop a run that needs no labels
            pass
    if found.note and not found.names:
        found.note += " If an image may have several labels or none, give --target labels."
    return found


def holds_one_label(cells: Iterable[str]) -> bool:
    """Whether a single column says yes or no, and so its header is the label."""
    return {flag_value(cell) for cell in cells if cell.lower() not in NO_LABEL} <= {0, 1}


def _read_labels(file: str, headers: Mapping[int, str], rows: Rows) -> LabelColumns:
    lines: dict[int, dict[str, int]] = {at: {} for at in headers}  # by column, the first row of each of its cells
    uses = {at: list[str]() for at in headers}
    for number, cells in rows():
        for at, cell in _filled(headers, cells).items():
            lines[at].setdefault(cell, number)
            if len(uses[at]) < 1000:
                uses[at].append(cell)
    found = LabelColumns(dict(headers))
    for at, header in headers.items():
        odd = [cell for cell in lines[at] if flag_value(cell) not in (0, 1)]
        if odd and (holds_flags(header, uses[at]) or any(math.isfinite(flag_value(cell)) for cell in odd)):
            raise UserError(
                f"{file}: row {lines[at][odd[0]]} has '{odd[0]}' under '{header}', and not 0 or 1. Leave a cell empty "
                "where the label is unknown. A column of grades or measurements needs a model of its own."
            )
        if odd:
            found.choices[at] = {name for cell in lines[at] for name in names_in(cell, "|")}
    return found


def _filled(headers: Mapping[int, str], cells: Sequence[str]) -> dict[int, str]:
    return {at: cells[at] for at in headers if at < len(cells) and cells[at].lower() not in NO_LABEL}
