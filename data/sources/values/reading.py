"""From the cells in a data set's indexes to its kind of target and its `Targets`, and back for a packed copy."""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from diptych.configs.errors import UserError
from diptych.data.sources.index import Index
from diptych.data.sources.spelling import spelling_key
from diptych.data.sources.values import labels
from diptych.data.sources.values.kinds import MOST_LABELS, Kind, tell_kind
from diptych.data.sources.values.numbers import read_numbers
from diptych.data.sources.values.table import CLASS, LABELS, NUMBER, Targets


def find_kind(indexes: Sequence[Index], asked: str | None) -> Kind:
    """`asked` is --target. An index states its kind in meta["target"] where more than its cells shows it."""
    kind = Kind(asked) if asked else _tell(indexes)
    for index in indexes:
        if kind.target != LABELS and "several_rows" in index.meta:
            raise UserError(index.meta["several_rows"])
        if kind.target != LABELS and "label_names" in index.meta:  # columns of 0 and 1 give no class and no number
            index.drop_labels()
    return kind


def _tell(indexes: Sequence[Index]) -> Kind:
    stated = {index.meta.get("target") for index in indexes}
    if target := next((kind for kind in (LABELS, NUMBER) if kind in stated), None):
        return Kind(target)
    if any("several_rows" in index.meta for index in indexes):  # whose joined cells say nothing, since we made them
        return Kind(CLASS)
    counts: Counter[str] = Counter()
    telling = [index for index in indexes if not (index.meta.get("target") or _is_by_folder(index))]
    for index in telling:
        numbers, cells = index.arrays["labels"], index.meta["classes"]
        counts.update(dict(zip(cells, np.bincount(numbers[numbers >= 0], minlength=len(cells)).tolist())))
    return tell_kind(+counts, _header(telling)) if +counts else Kind(CLASS)


def read_targets(indexes: Sequence[Index], kind: str) -> Targets | None:
    """For all rows of the indexes, in their order. None if no cell says anything. A list comes before folders."""
    listed = [index for index in indexes if index.meta["classes"] and not _is_by_folder(index)]
    has_say = [not _is_by_folder(index) or (not listed and _folders_tell(index, kind)) for index in indexes]
    cells: list[list[str]] = [index.meta["classes"] if counts else [] for index, counts in zip(indexes, has_say)]
    starts = np.cumsum([0, *map(len, cells)])
    cell_n = np.concatenate(
        [
            np.where((index.arrays["labels"] >= 0) & counts, index.arrays["labels"] + start, -1)
            for index, counts, start in zip(indexes, has_say, starts)
        ]
    )
    of_cells = _read_labels(indexes, cells) if kind == LABELS else _read_numbers(indexes, cells)
    return of_cells.subset(cell_n) if starts[-1] and of_cells.names else None


def _read_numbers(indexes: Sequence[Index], cells: Sequence[list[str]]) -> Targets:
    """A row for each cell, and a last one for an image without any. Each list may have its own decimal mark."""
    parts, problem = [], ""
    for index, own in zip(indexes, cells):
        values_v, problems = read_numbers(own)
        parts.append(values_v)
        if problems and not problem and len(rows := np.flatnonzero(np.isin(index.arrays["labels"], list(problems)))):
            cell = index.arrays["labels"][rows[0]]
            others = f" So it is with {len(rows) - 1:,} more." * (len(rows) > 1)
            problem = (
                f"{index.name(rows[0])} has '{own[cell][:60]}', {problems[cell]}.{others} Write plain numbers such as "
                "1234.5, also for grades, and leave a cell empty where the number is unknown."
            )
    values_v1 = np.concatenate([*parts, [np.nan]])[:, None]
    return Targets(NUMBER, [_header(indexes) or "value"], values_v1, np.zeros(len(values_v1), bool), problem)


def _read_labels(indexes: Sequence[Index], cells: Sequence[list[str]]) -> Targets:
    """Likewise. Labels from columns keep their order, and the others follow by name."""
    texts = {cell for own in cells for cell in own if not labels.is_flags_cell(cell)}
    usual_separator = labels.separator_of(sorted(texts))
    said: list[tuple[labels.Flags, bool]] = []  # with whether the cell lists all of an image's labels
    for index, own in zip(indexes, cells):
        for cell in own:
            if labels.is_flags_cell(cell):
                said.append((labels.flags_in(cell, index.meta.get("label_names", [])), False))
            else:
                separator = "|" if index.meta.get("label_separator") == "|" else usual_separator
                said.append((dict.fromkeys(labels.names_in(cell, separator), True), True))
    spelled: dict[str, str] = {}
    of_columns = [name for index in indexes for name in index.meta.get("label_names", [])]
    for name in dict.fromkeys([*of_columns, *(name for flags, _ in said for name in flags)]):
        spelled.setdefault(spelling_key(name), name)
    others = sorted(set(spelled.values()) - set(of_columns), key=lambda name: (name.isdecimal() * len(name), name))
    names = [name for name in spelled.values() if name in of_columns] + others
    column_of = {spelling_key(name): column for column, name in enumerate(names)}
    lists_all_v = np.array([*(lists_all for _, lists_all in said), False])
    if len(names) > MOST_LABELS:
        problem = f"The cells name {len(names):,} labels, over the limit of {MOST_LABELS:,}. Keep the commonest."
        return Targets(LABELS, names[:1], np.full((len(lists_all_v), 1), np.nan, np.float32), lists_all_v, problem)
    values_vk = np.full((len(lists_all_v), len(names)), np.nan, np.float32)
    values_vk[lists_all_v] = 0
    for row, (flags, _) in enumerate(said):
        values_vk[row, [column_of[spelling_key(name)] for name in flags]] = list(flags.values())
    return Targets(LABELS, names, values_vk, lists_all_v)


def packed_cell(targets: Targets, index: int) -> str | None:
    """The cell from which an index with `packed_meta` gives this image's targets again."""
    known = {
        name: value for name, value in zip(targets.names, targets.values_nk[index].tolist()) if not math.isnan(value)
    }
    if not known:
        return None
    if targets.kind == NUMBER:
        return repr(known[targets.names[0]])
    if targets.lists_all_n[index]:
        return "|".join(name for name, value in known.items() if value) or labels.NO_LABELS[0]
    return labels.flags_cell({name: value == 1 for name, value in known.items()}, targets.names)


def packed_meta(indexes: Sequence[Index], targets: Targets | None, doubt: str) -> dict[str, object]:
    """What keeps the kind of target as it was when the copy was made, or as open."""
    origin = {"labels_from": f"the column '{header}'"} if (header := _header(indexes)) else {}
    if targets is None:
        return {**origin} if doubt else {"target": CLASS}
    of_labels = {"label_names": targets.names, "label_separator": "|"} if targets.kind == LABELS else {}
    return {"target": targets.kind, **origin, **of_labels}


def _folders_tell(index: Index, kind: str) -> bool:
    """One folder is no label, and `predict` may be given folders of any names."""
    names = index.meta["classes"]
    return len(names) > 1 and (kind == LABELS or bool(np.isfinite(read_numbers(names)[0]).any()))


def _is_by_folder(index: Index) -> bool:
    return index.meta.get("labels_from") == "folder names"


def _header(indexes: Sequence[Index]) -> str:
    """Of the column that the cells come from. The account's wording has it in quotes."""
    found = (re.match(r"the column '(.*)'", index.meta.get("labels_from", "")) for index in indexes)
    return next((match[1] for match in found if match), "")
