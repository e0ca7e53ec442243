"""A text or CSV list of image paths, with optional labels, as people and spreadsheets really write it."""

import itertools
import os
import re
import unicodedata
import urllib.parse
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from diptych.configs.errors import UserError, suggest
from diptych.data.decoding.formats import FOREIGN_SUFFIXES, IMAGE_SUFFIXES, suffix_of
from diptych.data.sources.index import TRAIN_NAMES, VAL_NAMES, Index, IndexBuilder, stamp
from diptych.data.sources.tables import Row, read_rows

LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "target", "labelname", "classid", "y")
SPLIT_HEADERS = ("split", "set", "subset", "partition")
NO_LABEL = {"", "na", "n/a", "#n/a", "nan", "null", "-", "?"}
TRAIN, VAL, TEST = range(3)
SPLITS = dict.fromkeys(("", *TRAIN_NAMES), TRAIN) | dict.fromkeys(VAL_NAMES, VAL) | {"test": TEST}
SAMPLE_ROWS = 200
_IMAGE_ENDINGS = {*IMAGE_SUFFIXES, *FOREIGN_SUFFIXES}


def scan_list(path: str, label_column: str | None, group_column: str | None) -> Index:
    builder = IndexBuilder("files", os.path.dirname(path))
    builder.watch(path)
    rows = read_rows(path, _names_image)
    above = []
    for first in rows:
        if any(map(_names_image, first.cells)):
            break
        above.append(first)
    else:
        raise UserError(
            f"{path} names no image files. A list needs a column of paths, with their endings (.jpg, .png, ...)."
        )
    sample = [first, *itertools.islice(rows, SAMPLE_ROWS)]
    width = Counter(len(row.cells) for row in sample if any(map(_names_image, row.cells))).most_common(1)[0][0]
    header = next((row.cells for row in reversed(above) if sum(map(bool, row.cells)) >= min(width, 2)), [])
    columns = _Columns(path, header, sample, label_column, group_column)
    locate = _find_base(path, [row.cell(columns.path) for row in sample])

    root, labels = os.path.join(builder.meta["root"], ""), _Labels()
    lines, hashes = array("q"), array("q")
    left_out: dict[str, array[int]] = defaultdict(lambda: array("q"))
    for row in itertools.chain(sample, rows):
        cell, split = row.cell(columns.path), row.cell(columns.split).lower()
        if row.cells == header:
            continue
        name = locate(cell) if cell else ""
        file, suffix = os.path.join(root, name), suffix_of(name)
        size = stamp(file)[0] if name else -1
        if suffix not in _IMAGE_ENDINGS and not os.path.isfile(file):
            left_out["name no image"].append(row.line)
        elif header and len(row.cells) > len(header) and columns.label is not None and width <= len(header):
            raise UserError(
                f"{path}, line {row.line}: {len(row.cells)} fields under a header of {len(header)}. "
                "Put quotes around values that contain the separator."
            )
        elif split not in SPLITS:
            left_out[f"are in the split '{split}'"].append(row.line)
        elif suffix in FOREIGN_SUFFIXES:
            builder.add_foreign(name, FOREIGN_SUFFIXES[suffix])
        else:
            builder.add(
                name, size, labels.clean(row.cell(columns.label)), SPLITS[split], row.cell(columns.group) or None
            )
            lines.append(row.line)
            hashes.append(hash(name))
            if size < 0:
                builder.watch(file)  # it may yet arrive

    index, lines_n = builder.finish(), np.asarray(lines)
    repeated = _find_repeats(path, index, lines_n, np.asarray(hashes))
    side = index.arrays["is_val"]
    unused = (side == TEST) & (side == VAL).any()
    if (side == TEST).any() and (side == TRAIN).any() and not unused.any():
        columns.notes.append(f"{path} has no val rows, so the test rows take their place.")
    index.arrays["is_val"] = (side != TRAIN).astype(np.int8)
    if (repeated | unused).any():
        index.keep(~(repeated | unused))
    reasons = {**left_out, "repeat an earlier path": lines_n[repeated], "are in the split 'test'": lines_n[unused]}
    for why, where in reasons.items():
        if len(where):
            index.meta["notes"].append(
                f"{path}: leaving out {len(where):,} rows that {why}, the first on line {where[0]}."
            )
    index.meta["notes"] += columns.notes + [f"{path}: {note}" for note in labels.notes[:5]]
    return index


def _find_repeats(path: str, index: Index, lines: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """A mask of the rows whose path stood on an earlier one. By hash, since a set of all names outweighs the index."""
    ordered = np.sort(hashes)
    repeated, labels, first = np.zeros(len(index), bool), index.arrays["labels"], dict[str, int]()
    for row in np.flatnonzero(np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]])).tolist():
        earlier = first.setdefault(index.name(row), row)
        repeated[row] = earlier != row
        if labels[earlier] != labels[row]:
            classes = [*index.meta["classes"], ""]
            raise UserError(
                f"{path}: {index.name(row)} has the label '{classes[labels[earlier]]}' on line {lines[earlier]} and "
                f"'{classes[labels[row]]}' on line {lines[row]}. Give each image one label."
            )
    return repeated


class _Columns:
    """Which column holds what, from the flags, the header and the first rows."""

    def __init__(self, file: str, header: list[str], sample: list[Row], label: str | None, group: str | None) -> None:
        self.file, self.header, self.notes = file, header, list[str]()
        self.names = [_simplify(name) for name in header]
        sample = [row for row in sample if any(map(_names_image, row.cells))]
        self.width = max(len(header), *(len(row.cells) for row in sample))
        values = [[row.cell(column) for row in sample] for column in range(self.width)]
        images = [sum(map(_names_image, cells)) for cells in values]
        self.path = images.index(max(images))
        self.group = self.pick("--group_column", group)
        self.label = self.pick("--label_column", label)
        candidates = [n for n, cells in enumerate(values) if any(cells) and all(c.lower() in SPLITS for c in cells)]
        candidates = [n for n in candidates if n not in (self.label, self.group)]
        named = self.named(SPLIT_HEADERS)
        self.split = next((n for n in candidates if n == named or n != self.named(LABEL_HEADERS)), None)
        if label is not None:
            return
        self.label = self.named(LABEL_HEADERS)
        taken = (self.path, self.group, self.split)
        rest = [n for n in range(self.width) if n not in taken and any(values[n]) and not images[n]]
        rest = [n for n in rest if not _counts_rows(values[n], self.names[n] if n < len(self.names) else None)]
        if self.label is None and len(rest) == 1:
            self.label = rest[0]
            if self.label < len(header):
                self.notes.append(f"{file}: taking the column '{header[self.label]}' as labels. See --label_column.")
        elif self.label is None and rest:
            choices = ", ".join(f"{n + 1} ({header[n] if n < len(header) else values[n][0]})" for n in rest)
            self.notes.append(f"{file} is read without labels. To use some, give --label_column one of: {choices}.")

    def named(self, names: Sequence[str]) -> int | None:
        return next((self.names.index(name) for name in names if name in self.names), None)

    def pick(self, flag: str, choice: str | None) -> int | None:
        if choice is None:
            return None
        choice = str(choice)
        if self.names.count(_simplify(choice)) > 1:
            raise UserError(f"{flag} {choice}: {self.file} has several columns of that name. Give a number from 1.")
        if choice.isdecimal() and 1 <= int(choice) <= self.width:
            column = int(choice) - 1
        elif _simplify(choice) in self.names:
            column = self.names.index(_simplify(choice))
        elif self.header and not choice.isdecimal():
            raise UserError(f"{flag} {choice}: {self.file} has no such column. {suggest(choice, self.header)}")
        else:
            has = f"{self.width} columns" + ("" if self.header else " and no header")
            raise UserError(f"{flag} {choice}: {self.file} has {has}. Give a number from 1 to {self.width}.")
        if column == self.path:
            raise UserError(f"{flag} {choice}: that column of {self.file} holds the paths. Columns count from 1.")
        return column


def _simplify(name: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFC", name).casefold())


def _names_image(cell: str) -> bool:
    return suffix_of(cell) in _IMAGE_ENDINGS


def _counts_rows(cells: list[str], name: str | None) -> bool:
    """Whether a column is a row number or an identifier, as pandas and databases add."""
    if name in ("", "id", "index", "unnamed0"):
        return True
    return len(cells) > 20 and cells in ([str(n + start) for n in range(len(cells))] for start in (0, 1))


class _Labels:
    """`Cat` and `cat`, or `1.0` and `1`, are one class, named as it was first written. `A` and `a` are two letters."""

    def __init__(self) -> None:
        self.of_cell: dict[str, str | None] = {"": None}
        self.of_key: dict[str, str] = {}
        self.notes: list[str] = []

    def clean(self, cell: str) -> str | None:
        if cell not in self.of_cell:
            text = " ".join(unicodedata.normalize("NFC", cell).split())
            key = re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", text.casefold() if len(text) > 1 else text)
            label = self.of_cell[cell] = None if key in NO_LABEL else self.of_key.setdefault(key, text)
            if label != text:
                self.notes.append(f"'{text}' is read as " + (f"'{label}'." if label else "no label."))
        return self.of_cell[cell]


def _find_base(path: str, cells: list[str]) -> Callable[[str], str]:
    """A function from a cell to a path relative to the list's folder. Relative paths may start at that folder, the
    working directory, the folder above, or a folder beside the list."""
    root = os.path.dirname(path)
    prefix = os.path.join(root, "")

    def locate(base: str, cell: str) -> str:
        if cell.startswith("file://"):
            cell = urllib.parse.unquote(cell[7:])
        name = cell.replace("\\", "/")
        name = os.path.expanduser(name) if name.startswith("~") else name
        name = os.path.normpath(os.path.join(base, name) if base else name).removeprefix(prefix)
        if not name.isascii():  # macOS and the rest spell accents differently
            forms = (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
            return next((form for form in forms if os.path.exists(os.path.join(root, form))), name)
        return name

    def hits(base: str) -> int:
        return sum(os.path.isfile(os.path.join(root, locate(base, cell))) for cell in cells)

    cells = [cell for cell in cells if _names_image(cell)]
    base = next((base for base in ("", os.path.relpath(os.getcwd(), root), "..") if hits(base)), None)
    if base is None:
        beside = sorted(entry.name for entry in os.scandir(root) if os.path.isdir(entry))[:200]
        fitting = [name for name in beside if hits(name)]
        stem = os.path.splitext(os.path.basename(path))[0]
        fitting = [name for name in fitting if name.startswith(stem)] or fitting
        if len(fitting) != 1:
            found = f"They exist under each of {', '.join(fitting)}" if fitting else f"Looked in {root}, among others"
            raise UserError(
                f"{path}: cannot find the listed images, such as {cells[0]}. {found}. "
                "Write paths that are absolute, or relative to the list's folder."
            )
        base = fitting[0]
    return lambda cell: locate(base, cell)
