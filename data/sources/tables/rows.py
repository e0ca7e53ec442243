"""Rows from a text table of unknown encoding, separator and line end, or from JSON Lines."""

import csv
import io
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import charset_normalizer

from diptych.configs.errors import UserError
from diptych.data.sources.tables.cells import as_text

MAX_TABLE = 2 << 30  # bytes
MAX_CELL = 16 << 20  # characters, also for a whole line. A run-length mask of a large slide takes a few million
MAX_COLUMNS = 50_000
_MAX_KEYS = 1000  # in JSON Lines
# In order of preference when several split the rows equally well. "" leaves lines whole.
SEPARATORS = ("", "\t", ";", "|", ",", " ")
# A table has too few words to tell the dozens of other code pages apart, and paths look like noise to the library.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 300, 1 << 20  # from which the separator is chosen
_MAX_SPACED_LINE = 1 << 16  # characters in a line whose cells are set apart by spaces
_STRAY_ZEROS = 3  # a database's export may leave some; with more, the file is not text
_INVISIBLE = " \t\r\n\x1a\xa0\u200b\ufeff"


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


def read_table_file(path: str) -> bytes:
    if not os.path.isfile(path):
        raise UserError(f"{path} is a pipe or a device, which cannot be read twice. Save the list to a file.")
    try:
        if os.path.getsize(path) > MAX_TABLE:
            raise UserError(f"{path} is no image or archive, and over the limit of {MAX_TABLE >> 30} GiB for a list.")
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


class Table:
    """`path` is for messages."""

    def __init__(self, path: str, content: bytes) -> None:
        if content.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
            raise UserError(f"{path} is a spreadsheet or an archive. Save the sheet as CSV, or name the file .zip.")
        self.path, self.content, self.encoding = path, content, _detect_encoding(content)
        if content[:4096].decode(self.encoding, "replace").rstrip("\0").count("\0") > _STRAY_ZEROS:
            raise UserError(f"{path} is not a folder, an image, an archive, a Parquet file or a text list of paths.")
        self.separator = ""
        self.separator_is_for: object = None  # the `is_key` by which it was chosen

    def describe_encoding(self) -> list[str]:
        """Unicode shows what it is. Anything else is a guess."""
        if self.encoding.startswith("utf") or self.content.isascii():
            return []
        return [f"it is not UTF-8, and is read as {self.encoding}. If names look wrong, save it as UTF-8."]

    def lines(self) -> Iterator[str]:
        file = io.TextIOWrapper(io.BytesIO(self.content), self.encoding, errors="replace")
        for number, line in enumerate(iter(lambda: file.readline(MAX_CELL + 1), ""), 1):
            if len(line) > MAX_CELL:
                raise UserError(
                    f"{self.path}, line {number}: over the limit of {MAX_CELL:,} characters for a line or a cell. "
                    "Leave that column out."
                )
            yield (line.removeprefix("\ufeff") if number == 1 else line).replace("\0", "")

    def rows(self, is_key: Callable[[str], bool]) -> Iterator[Row]:
        """Rows that are not blank, their cells stripped. The separator is the one that best sets apart a cell which
        `is_key` accepts."""
        sample = _first_lines(self.lines())
        if re.match(r'\s*(\{\s*("|$)|\[\s*[{"])', "".join(sample)):
            return self._json_rows()

        def score(separator: str) -> tuple[int, int]:
            try:
                rows = list(_split(self.path, sample, separator, is_key, strict=False))
            except UserError:
                return 0, 0
            keys = [key for row in rows if (key := next(filter(is_key, row.cells), None))]
            return len(keys), -sum(any(mark in key for mark in '\t;|,"') for key in keys)

        if is_key != self.separator_is_for:
            if not max(SEPARATORS, key=score):
                sample += self.later_lines(len(sample), is_key)
            self.separator = max(SEPARATORS, key=score)
            self.separator_is_for = is_key
        return _split(self.path, self.lines(), self.separator, is_key)

    def later_lines(self, start: int, is_key: Callable[[str], bool]) -> list[str]:
        """A list that begins with bare paths may have labels further down."""
        lines = itertools.islice(self.lines(), start, None)
        return _first_lines(line for line in lines if not is_key(_unquote(line.strip(_INVISIBLE))))

    def _json_rows(self) -> Iterator[Row]:
        """The keys come first, as a header. A key may be missing from any line."""
        keys = list(dict.fromkeys(key for _, record in self._json_records() for key in record))
        if len(keys) > _MAX_KEYS:
            raise UserError(f"{self.path} has {len(keys):,} different keys, over the limit of {_MAX_KEYS:,}.")
        yield Row(0, [as_text(key) for key in keys])
        for number, record in self._json_records():
            yield Row(number, [as_text(record.get(key)) for key in keys])

    def _json_records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(self.lines(), 1):
            if not line.strip(_INVISIBLE):
                continue
            try:
                record = json.loads(line.strip(_INVISIBLE))
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise UserError(
                    f"{self.path}, line {number}: not a JSON object. Of JSON, only JSON Lines is read, with a line "
                    'such as {"file_name": "a.png", "label": "cat"} for each image.'
                )
            yield number, record


def _detect_encoding(content: bytes) -> str:
    """The library ranks what fits by how much it looks like a language, which paths do not: it may put `Ã©` before `é`.
    So the usual two come first wherever they fit, which they do not if the text has the zeros of UTF-16."""
    matches = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=math.inf)
    usual = () if 0 in content[:256].rstrip(b"\0") else ("utf_8", "cp1252")
    return min(matches, key=lambda match: [name not in match.could_be_from_charset for name in usual]).encoding


def _first_lines(lines: Iterable[str]) -> list[str]:
    sample, characters = [], 0
    for line in itertools.islice(lines, _SAMPLE_LINES):
        sample.append(line)
        if (characters := characters + len(line)) > _SAMPLE_CHARACTERS and len(sample) > 2:
            break
    return sample


def _split(
    path: str, lines: Iterable[str], separator: str, is_key: Callable[[str], bool], strict: bool = True
) -> Iterator[Row]:
    if separator.strip(" "):
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))  # Python has it only for the whole process
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        numbered = ((reader.line_num, cells) for cells in reader)
    else:
        numbered = ((n, _split_at_spaces(line, is_key) if separator else [line]) for n, line in enumerate(lines, 1))
    line = 0
    try:
        for last_line, raw in numbered:
            if (
                strict
                and last_line > line + 1
                and any(is_key(part) for cell in raw if "\n" in cell for part in re.split(r"[\n\t;|,]", cell))
            ):
                raise UserError(f"{path}, line {line + 1}: a quotation mark is never closed.")
            if strict and len(raw) > MAX_COLUMNS:
                raise UserError(f"{path}, line {line + 1}: {len(raw):,} columns, over the limit of {MAX_COLUMNS:,}.")
            cells = [_unquote(cell.strip(_INVISIBLE)) for cell in raw[:MAX_COLUMNS]]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not (cells[0].startswith("#") and (cells[0][1:2] in " #" or not any(map(is_key, cells)))):
                yield Row(line + 1, cells)
            line = last_line
    except csv.Error as error:
        raise UserError(f"{path}, line {line + 1}: {error}. Is a quotation mark left open?") from None


def _split_at_spaces(line: str, is_key: Callable[[str], bool]) -> list[str]:
    """Words, or quoted phrases. Single spaces before the end of a path are part of it, if it starts the line."""
    if len(line) > _MAX_SPACED_LINE:
        return line.split(maxsplit=_MAX_KEYS)
    words = list(re.finditer(r""""[^"]*"|'[^']*'|\S+""", line))
    end = next((n for n, word in enumerate(words) if is_key(word[0])), 0)
    start = line[words[0].start() : words[end].end()] if words else ""
    if end and not re.search(r'\s\s|\t|"', start) and not words[0][0].isdecimal():
        return [start, *(word[0] for word in words[end + 1 :])]
    return [word[0] for word in words]


def _unquote(cell: str) -> str:
    return cell[1:-1].strip() if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "\"'" else cell
