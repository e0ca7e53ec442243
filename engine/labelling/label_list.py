"""The list of labels that `select` and `label` share: what its text says, and that text with some cells changed.

It is understood by the readers of `data/sources/`, so every command takes it to say the same. A row that is not changed
keeps its bytes, and a changed row its other cells.
"""

import codecs
import csv
import functools
import io
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from diptych.configs.errors import UserError
from diptych.data.sources.containers.kinds import FORMATS
from diptych.data.sources.options import Options
from diptych.data.sources.scans.locating import Respeller, find_base
from diptych.data.sources.spelling import unify
from diptych.data.sources.tables.cells import Labels, Sides, simplify
from diptych.data.sources.tables.columns import AT_RANDOM, BY_MODEL, CHOSEN_HEADER, Columns
from diptych.data.sources.tables.header import IMAGE_HEADER, LABEL_HEADERS, NoImages
from diptych.data.sources.tables.rows import bare
from diptych.data.sources.tables.text import TextTable
from diptych.data.sources.values.kinds import tell_kind
from diptych.data.sources.values.table import LABELS
from diptych.utils import spreadsheet

HEADER = ["path", "label", CHOSEN_HEADER]
SKIPPED = "?"  # in the place of a label, which the readers take for none
LONGEST_NAME = 100  # characters in a class's name
_BOM = "\ufeff"
_ANOTHER = "Give it to select as --labels with another --out, or choose another --out."


class Entry(NamedTuple):
    label: str = ""  # a class, SKIPPED, or empty while the image waits
    chosen: str = ""  # AT_RANDOM, BY_MODEL, or empty in a user's own row

    @property
    def has_class(self) -> bool:
        return self.label not in ("", SKIPPED)


class LabelList:
    """`content` is that of the file at `path`, and empty for a new list. Nothing here writes to the disk."""

    def __init__(self, path: Path, content: bytes, options: Options) -> None:
        self.path, self.folder = path, os.path.abspath(path.parent)
        self.entries: dict[str, Entry] = {}  # by `file_of` the image, in the list's order
        self.counts = Counter[str]()  # of each label
        self._rows: dict[str, list[int]] = {}  # the places of an image's rows in `_records`
        self._real_folder = functools.cache(os.path.realpath)
        self._base = self.folder  # where relative paths start

        if content.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
            raise UserError(f"{path} is a workbook under the name of a CSV file. Save it as 'CSV UTF-8'.")
        table = TextTable(str(path), content, options.encoding)
        self._encoding = _codec(content, options.encoding)
        text = content.decode(self._encoding)
        self._start = _BOM if text.startswith(_BOM) or (not text and self._encoding == "utf-16-le") else ""
        text = text.removeprefix(_BOM)
        self._newline = found[0] if (found := re.search("\r\n|\r|\n", text)) else "\r\n"
        try:
            columns = Columns(table, FORMATS.has_ending, options, Sides())
        except NoImages:
            self._read_header_alone(text, options)
        else:
            self._read_rows(text, table, columns, options)

    def content(self) -> bytes:
        return (self._start + "".join(self._records)).encode(self._encoding)

    def file_of(self, path: str) -> str:
        """One spelling for all paths of an image: that of `Source.files`. A relative one starts at the list."""
        folder, name = os.path.split(os.path.join(self.folder, path))
        return os.path.join(self._real_folder(folder), name)

    def row_number(self, file: str) -> int:
        """As a spreadsheet counts."""
        return self._rows[file][0] + 1

    def can_name(self, path: str) -> bool:
        """Whether a cell can hold this absolute path so that it is read back."""
        cell = self.path_cell(path)
        is_plain = bare(cell) == cell and not re.search(r"[\\\r\n]", cell)
        return is_plain and FORMATS.has_ending(cell) and self._can_encode(cell)

    def change(self, entries: Mapping[str, Entry | None]) -> None:
        """For each absolute path, what its row is to say. A new image gets a row at the end, and None removes one."""
        for path, entry in entries.items():
            file = self.file_of(path)
            if file in self.entries:
                self.counts[self.entries[file].label] -= 1
            if entry is None:
                self.entries.pop(file, None)
                for row in self._rows.pop(file, ()):
                    self._records[row] = ""
                continue
            if file not in self._rows:
                self._rows[file] = [len(self._records)]
                self._records.append("")
                self._set_cells(-1, {self._path_column: self.path_cell(path)})
            for row in self._rows[file]:
                self._set_cells(row, {self._label_column: label_cell(entry.label), self._chosen_column: entry.chosen})
            self.entries[file] = entry
            self.counts[entry.label] += 1

    def classes(self) -> list[str]:
        """In the order in which they first occur."""
        return [label for label, count in self.counts.items() if count and Entry(label).has_class]

    def class_name(self, typed: str, known: Collection[str]) -> str:
        """The class that the readers would take `typed` for, beside the `known` ones."""
        name = Labels().clean(bare(typed))
        if name is None:
            raise UserError(f"'{typed}' stands for no label in a list. Choose another name.")
        if len(name) > LONGEST_NAME:
            raise UserError(f"A class's name may have at most {LONGEST_NAME} characters.")
        if "|" in name or (_are_single(known) and not _are_single([*known, name])):
            raise UserError(f"'{name}' would be read as several labels, and an image has one. Choose another name.")
        is_read_back = bare(label_cell(name)) == name and not re.match(r"#($|[ #])|.*[\x00-\x1f]", name)
        if not is_read_back or FORMATS.has_ending(name) or not self._can_encode(name):
            raise UserError(f"'{name}' would not be read back from {self.path.name} as a class. Choose another name.")
        spelled = unify([*known, name])
        return next((other for other in known if spelled[other] == spelled[name]), name)

    def _read_header_alone(self, text: str, options: Options) -> None:
        lines = [line for line in re.split("[\r\n]", text) if re.search(r"\w", line)]
        self._separator = max(",;\t|", key="".join(lines).count)
        header = [bare(cell) for cell in self._cells(lines[0])] if lines else HEADER[:1]
        names = [simplify(name) for name in header]
        paths = [column for column, name in enumerate(names) if IMAGE_HEADER.fullmatch(name)]
        if len(lines) > 1 or not paths:
            raise UserError(
                f"{self.path} is no list that can grow: that needs a column of paths with their endings, such as "
                f"images/1.jpg. {_ANOTHER}"
            )
        self._records, self._path_column = [self._record(header)], paths[0]
        wanted = [*map(simplify, options.label_columns)] or LABEL_HEADERS
        self._complete_header(0, header, next((names.index(name) for name in wanted if name in names), None), options)

    def _read_rows(self, text: str, table: TextTable, columns: Columns, options: Options) -> None:
        if table.separator == " " or (columns.first_line == 1 and columns.header):  # the latter is JSON Lines
            raise UserError(f"{self.path} has no commas, semicolons or tabs between its cells. {_ANOTHER}")
        if columns.class_columns.names or (any(len(row.cells) > 1 for row in columns.sample) and columns.label_is_open):
            raise UserError(
                f"{self.path} has no single column of labels, and select and label serve one class an image. Add a "
                "column 'label', or name one with --label_column."
            )
        self._separator, self._path_column = table.separator or ",", columns.path
        row_of_line = self._split_into_records(text, is_one_column=not table.separator)
        header = columns.header or [HEADER[0] if n == columns.path else "" for n in range(columns.width)]
        if not columns.header:
            if columns.label is not None:
                header[columns.label] = HEADER[1]
            self._records.insert(0, self._record(header))
            row_of_line = {line: row + 1 for line, row in row_of_line.items()}
        named = columns.named([CHOSEN_HEADER])
        if columns.chosen is None and named is not None and any(columns.values[named]):
            raise UserError(f"{self.path} has a column '{CHOSEN_HEADER}' of its own. Give it another name.")
        header_row = row_of_line[columns.first_line - 1] if columns.header else 0
        self._complete_header(header_row, header + [""] * (columns.width - len(header)), columns.label, options)
        self._read_entries(columns, row_of_line, options)

    def _split_into_records(self, text: str, is_one_column: bool) -> dict[int, int]:
        """Returns each record's place by the line on which it starts. A quoted cell may run over several."""
        lines = io.StringIO(text, newline="").readlines()
        if not lines[-1].endswith(("\r", "\n")):
            lines[-1] += self._newline
        if is_one_column:  # so that a comma in a path is quoted before other columns come
            lines = [self._record([bare(line)]) if "," in line else line for line in lines]
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True)
        ends = [reader.line_num for _ in reader]
        self._records = ["".join(lines[start:end]) for start, end in zip([0, *ends], ends)]
        return {start + 1: row for row, start in enumerate([0, *ends])}

    def _complete_header(self, row: int, header: list[str], label_column: int | None, options: Options) -> None:
        names, added = [simplify(name) for name in header], dict[int, str]()
        if label_column is None:
            label_column = len(header)
            added[label_column] = next(iter(options.label_columns), HEADER[1])
        if CHOSEN_HEADER not in names:
            added[len(header) + len(added)] = CHOSEN_HEADER
        self._label_column, self._width = label_column, len(header) + len(added)
        self._chosen_column = names.index(CHOSEN_HEADER) if CHOSEN_HEADER in names else self._width - 1
        if added:
            self._set_cells(row, added)

    def _read_entries(self, columns: Columns, row_of_line: dict[int, int], options: Options) -> None:
        respeller, labels = Respeller(os.path.join(self.folder, "")), Labels()
        locate = find_base(os.path.abspath(self.path), columns.sampled_paths(), respeller, options.encoding)
        self._base = os.path.dirname(os.path.normpath(os.path.join(self.folder, locate("image"))))
        rows = [row for row in columns.rows() if FORMATS.has_ending(row.cell(columns.path))]
        cleaned = [labels.clean(row.cell(columns.label)) for row in rows]
        spelled = unify(filter(None, cleaned))
        for row, label in zip(rows, cleaned):
            if columns.usual_width <= len(columns.header) < len(row.cells) and columns.label is not None:
                raise UserError(
                    f"{self.path}, line {row.line}: {len(row.cells)} fields under a header of {len(columns.header)}. "
                    "Put quotes around values that contain the separator."
                )
            name = locate(row.cell(columns.path))
            if not os.path.exists(os.path.join(self.folder, name)):
                name = respeller.find(name) or name
            file, chosen = self.file_of(name), row.cell(columns.chosen).lower()
            label = spelled[label] if label else SKIPPED if row.cell(columns.label) == SKIPPED else ""
            entry = Entry(label, chosen if chosen in (AT_RANDOM, BY_MODEL) else "")
            earlier = self.entries.setdefault(file, entry)
            if entry.has_class and earlier.has_class and entry.label != earlier.label:
                raise UserError(
                    f"{self.path}: {name} has the label '{earlier.label}', and '{entry.label}' on line {row.line}. "
                    "select and label serve one class an image."
                )
            if entry.has_class:
                self.entries[file] = earlier._replace(label=entry.label)
            self._rows.setdefault(file, []).append(row_of_line[row.line])
        self.counts.update(entry.label for entry in self.entries.values())

    def path_cell(self, path: str) -> str:
        """The readers take all paths of a list to start at one folder, and an absolute one for a sign of which."""
        if self._base == self.folder and not Path(path).is_relative_to(self.folder):
            return Path(path).as_posix()
        cell = Path(os.path.relpath(path, self._base)).as_posix()
        return f"./{cell}" if cell.startswith(("#", "~", " ", '"', "'")) else spreadsheet.path_cell(cell)

    def _can_encode(self, text: str) -> bool:
        return text.encode(self._encoding, "replace").decode(self._encoding) == text

    def _cells(self, record: str) -> list[str]:
        return next(csv.reader([record], delimiter=self._separator, skipinitialspace=True), [])

    def _record(self, cells: Iterable[str]) -> str:
        text = io.StringIO()
        csv.writer(text, delimiter=self._separator).writerow(cells)
        return text.getvalue().removesuffix("\r\n") + self._newline

    def _set_cells(self, row: int, changed: Mapping[int, str]) -> None:
        cells = self._cells(self._records[row])
        cells += [""] * (self._width - len(cells))
        self._records[row] = self._record(changed.get(column, cell) for column, cell in enumerate(cells))


def label_cell(label: str) -> str:
    """A spreadsheet would run =SUM(1). Between apostrophes it is text there, and the readers drop them."""
    return label if spreadsheet.text_cell(label) == label else f"'{label}'"


def _are_single(classes: Collection[str]) -> bool:
    return not classes or tell_kind(dict.fromkeys(classes, len(classes)), HEADER[1]).target != LABELS


def _codec(content: bytes, encoding: str | None) -> str:
    """One that leaves a byte order mark in the text."""
    name = codecs.lookup(encoding or "utf-8").name
    if name == "utf-8-sig" or content.startswith(codecs.BOM_UTF8):
        return "utf-8"
    if name == "utf-16":
        return "utf-16-be" if content.startswith(codecs.BOM_UTF16_BE) else "utf-16-le"
    return name
