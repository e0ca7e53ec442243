"""An image's labels as one cell: names that are joined, as in `rust|miner`, or what columns of 0 and 1 said of it."""

import dataclasses
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from diptych.data.sources.spelling import spelling_key
from diptych.data.sources.values.table import Targets

Flags = Mapping[str, bool]  # for each label that is known, whether the image has it
SEPARATORS = "|;,+/& "
NO_LABELS = ("none", "[]")  # the cell of an image that is known to have none
# An index holds flags as this mark, which no cell of text has, and a letter for each of its meta["label_names"].
_FLAGS_MARK = "\t"
_LETTERS = {True: "1", False: "0", None: "?"}


def flags_cell(flags: Flags, names: Sequence[str]) -> str:
    return _FLAGS_MARK + "".join(_LETTERS[flags.get(name)] for name in names).rstrip("?")


def is_flags_cell(cell: str) -> bool:
    return cell.startswith(_FLAGS_MARK)


def flags_in(cell: str, names: Sequence[str]) -> Flags:
    return {name: letter == "1" for name, letter in zip(names, cell.removeprefix(_FLAGS_MARK)) if letter != "?"}


def names_in(cell: str, separator: str) -> list[str]:
    """Also from a list as Python prints it."""
    if cell.startswith("[") and cell.endswith("]"):
        parts = [part.strip("'\" ") for part in re.split(r"[,|;]|(?<=['\"\d]) +(?=['\"\d])", cell[1:-1])]
    else:
        parts = [part.strip() for part in cell.split(separator)]
    return [part for part in parts if part and part.casefold() not in NO_LABELS]


def find_joined(cells: Collection[str]) -> tuple[str, list[str]]:
    """The separator, and the cells that join labels by it. `tench, Tinca tinca` and `red fox` do not, since their
    parts do not recur."""
    if lists := [
        cell for cell in cells if "|" in cell or cell == "[]" or re.fullmatch(r"\[.*(,|['\"] ['\"]).*\]", cell)
    ]:
        return "|", lists
    alone = set(cells)
    for separator in filter("".join(cells).__contains__, SEPARATORS):
        if separator in ",/" and all(cell.replace(separator, "", 1).lstrip("-").isdecimal() for cell in cells):
            continue  # 0,5 and 1/3
        parts = {cell: [part.strip() for part in cell.split(separator)] for cell in cells}
        uses = Counter(part for own in parts.values() for part in set(own))
        shortest = min(map(len, parts.values()))
        joined = [
            cell
            for cell, own in parts.items()
            if len(own) > 1
            and all(own)
            and (
                alone.issuperset(own)
                or (len(cells) > len(uses) and len(own) > shortest)  # more combinations than labels
                or (separator == ";" and any(uses[part] > 1 for part in own))
            )
        ]
        if joined:
            return separator, joined
    return "", []


def separator_of(cells: Collection[str]) -> str:
    """For cells that are known to hold labels."""
    text = "".join(cells)
    return find_joined(cells)[0] or next((mark for mark in ";," if mark in text), "|")


def matched(targets: Targets, names: Sequence[str]) -> tuple[Targets, list[str]]:
    """With the labels `names`, which a model has learned. Also gives the labels that those lack."""
    column_of = {spelling_key(name): column for column, name in enumerate(names)}
    values_nk = np.full((len(targets.values_nk), len(names)), np.nan, np.float32)
    values_nk[targets.lists_all_n] = 0
    lacking = []
    for name, own_n in zip(targets.names, targets.values_nk.T):
        # A few cells may not have shown that a blank or a plus sign joins labels.
        readings = ([spelling_key(part) for part in names_in(name, mark)] for mark in SEPARATORS)
        keys = next((own for own in ([spelling_key(name)], *readings) if own and column_of.keys() >= set(own)), [])
        for key in keys:
            values_nk[:, column_of[key]] = np.fmax(values_nk[:, column_of[key]], own_n)
        lacking += [name] * (not keys)
    return dataclasses.replace(targets, names=list(names), values_nk=values_nk), lacking
