"""An image that a list names several times counts once, with all that its rows say."""

from collections.abc import Sequence

import numpy as np

from diptych.data.sources.index import Index
from diptych.data.sources.tables.several_rows import WAY_OUT, join_rows


def merge_repeated_rows(path: str, index: Index, sheets: Sequence[str], may_list_labels: bool) -> None:
    """Uses up the index's columns `lines`, `sheets` and `hashes`. A set of all names would outweigh the index.

    Without `may_list_labels`, only --target can say that an image has a row for each of its labels.
    """
    lines, sheet_numbers, hashes = (index.arrays.pop(key) for key in ("lines", "sheets", "hashes"))
    labels, groups, sides = (index.arrays[key] for key in ("labels", "groups", "is_val"))
    is_mask = index.arrays["is_mask"] > 0
    ordered = np.sort(hashes[~is_mask])
    suspects = np.flatnonzero(~is_mask & np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]])).tolist()
    if not suspects:
        return
    if _labels_name_masks(index, suspects, is_mask):
        labels[:] = np.where(is_mask, np.roll(labels, 1), -1)

    def describe(row: int) -> str:
        sheet = f" of '{sheets[sheet_numbers[row]]}'" * (len(sheets) > 1)
        return f"'{index.meta['classes'][labels[row]]}' on line {lines[row]}{sheet}"

    kept, owners = np.ones(len(index), bool), np.arange(len(index)) - is_mask
    first_rows: dict[str, int] = {}
    labelled_rows: dict[int, int] = {}
    labels_of: dict[int, list[int]] = {}
    refusal = ""
    masks: set[tuple[int, str]] = set()
    idle, crossing = [], set()
    for row in suspects:
        first = first_rows.setdefault(index.name(row), row)
        adds_label = False
        if labels[row] >= 0:
            earlier = labelled_rows.setdefault(first, row)
            if labels[earlier] != labels[row] and not refusal:
                refusal = f"{path}: {index.name(row)} has the label {describe(earlier)} and {describe(row)}. {WAY_OUT}"
            own = labels_of.setdefault(first, [])
            adds_label = bool(own) and labels[row] not in own
            own.append(int(labels[row]))
            labels[first] = own[0]
        groups[first] = groups[row] if groups[first] < 0 else groups[first]
        if sides[first] != sides[row]:
            crossing.add(first)
            sides[first] = min(sides[first], sides[row])  # an image that is trained on cannot be scored
        kept[row], adds_mask = row == first, False
        if row + 1 < len(index) and is_mask[row + 1]:
            adds_mask = kept[row + 1] = (first, index.name(row + 1)) not in masks
            masks.add((first, index.name(row + 1)))
            owners[row + 1] = first
        if row != first and not (adds_mask or adds_label):
            idle.append(row)

    join_rows(index, labels_of, refusal, may_list_labels)
    if idle:
        example = f"line {lines[idle[0]]} of {path}"
        index.leave_out(len(idle), "row", "with an image that stands in an earlier one", example)
    if crossing:
        index.note(f"{path}: {describe_crossing(len(crossing), index.name(min(crossing)))}")
    index.keep(kept)
    _reorder(index, np.argsort(owners[kept], kind="stable"))


def _labels_name_masks(index: Index, rows: list[int], is_mask: np.ndarray) -> bool:
    """Whether some image has rows of different labels, each with a mask of its own."""
    labels_of: dict[str, dict[str, int]] = {}  # by image, then by mask
    for row in rows:
        if row + 1 < len(index) and is_mask[row + 1] and (label := index.arrays["labels"][row]) >= 0:
            labels_of.setdefault(index.name(row), {})[index.name(row + 1)] = label
    return any(len(set(own.values())) > 1 for own in labels_of.values())


def describe_crossing(count: int, example: str) -> str:
    return f"{count:,} images, such as {example}, stand in two splits. They count in the first of train, val and test."


def _reorder(index: Index, order: np.ndarray) -> None:
    if (np.diff(order) > 0).all():
        return
    names = [index.name_bytes(row) + b"\0" for row in order.tolist()]
    for key in ("sizes", "labels", "groups", "is_val", "is_mask", "picked"):
        index.arrays[key] = index.arrays[key][order]
    index.arrays["names"] = np.frombuffer(b"".join(names), np.uint8)
    index.arrays["ends"] = np.cumsum([len(name) for name in names], dtype=np.int64)
