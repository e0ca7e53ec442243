"""Rows from a text table of unknown encoding, separator and line end."""

import codecs
import contextlib
import csv
import itertools
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from diptych.configs.errors import UserError

# In order of preference when several split the rows equally well. "" leaves lines whole.
SEPARATORS = ("", "\t", ";", "|", ",", " ")
_INVISIBLE = " \t\r\n\x1a\xa0\u200b\ufeff"


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


def read_rows(path: str, is_key: Callable[[str], bool]) -> Iterator[Row]:
    """Rows that are not blank, their cells stripped. The separator is the one that best sets apart a cell which
    `is_key` accepts."""
    encoding = _find_encoding(path)
    sample = list(itertools.islice(_lines(path, encoding), 300))

    def score(separator: str) -> tuple[int, int]:
        try:
            rows = list(_split(path, sample, separator, is_key, strict=False))
        except UserError:
            return 0, 0
        keys = [key for row in rows if (key := next(filter(is_key, row.cells), None))]
        return len(keys), -sum(any(mark in key for mark in '\t;|,"') for key in keys)

    return _split(path, _lines(path, encoding), max(SEPARATORS, key=score), is_key)


def _find_encoding(path: str) -> str:
    """The first likely encoding that fits the whole file."""
    try:
        if not os.path.isfile(path):
            raise UserError(f"{path} is a pipe or a device, which cannot be read twice. Save the list to a file.")
        with open(path, "rb") as file:
            head = file.read(4096)
            if head.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
                raise UserError(f"{path} is a zip archive or a spreadsheet. Unpack it, or save the sheet as CSV.")
            for encoding in _likely_encodings(head):
                file.seek(0)
                with contextlib.suppress(UnicodeError):
                    deque(codecs.iterdecode(iter(lambda: file.read(1 << 20), b""), encoding), maxlen=0)
                    return encoding
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    raise UserError(f"{path} is not a folder, an image, a tar shard or a text list of paths.")


def _likely_encodings(head: bytes) -> list[str]:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return ["utf-32"]
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return ["utf-16"]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 > min(even, odd):
        return ["utf-16-le" if odd > even else "utf-16-be"]
    return [] if 0 in head.rstrip(b"\0") else ["utf-8-sig", "cp1252", "latin-1"]


def _lines(path: str, encoding: str) -> Iterator[str]:
    with open(path, encoding=encoding) as file:
        for line in file:
            yield line.replace("\0", "")


def _split(
    path: str, lines: Iterable[str], separator: str, is_key: Callable[[str], bool], strict: bool = True
) -> Iterator[Row]:
    if separator.strip(" "):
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
            cells = [_unquote(cell.strip(_INVISIBLE)) for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            if cells and not (cells[0].startswith("#") and (cells[0][1:2] in " #" or not any(map(is_key, cells)))):
                yield Row(line + 1, cells)
            line = last_line
    except csv.Error as error:
        raise UserError(f"{path}, line {line + 1}: {error}. Is a quotation mark left open?") from None


def _split_at_spaces(line: str, is_key: Callable[[str], bool]) -> list[str]:
    """Words, or quoted phrases. Single spaces before the end of a path are part of it, if it starts the line."""
    words = list(re.finditer(r""""[^"]*"|'[^']*'|\S+""", line))
    end = next((n for n, word in enumerate(words) if is_key(word[0])), 0)
    start = line[words[0].start() : words[end].end()] if words else ""
    if end and not re.search(r'\s\s|\t|"', start) and not words[0][0].isdecimal():
        return [start, *(word[0] for word in words[end + 1 :])]
    return [word[0] for word in words]


def _unquote(cell: str) -> str:
    return cell[1:-1].strip() if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "\"'" else cell
