"""CSV files that people open in a spreadsheet."""

import codecs
import csv
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from diptych.utils.files import atomic_write

FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n]")  # what a spreadsheet would run instead of showing
NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
SEAL_DIGITS = 10


def path_cell(path: str) -> str:
    return f"./{path}" if FORMULA.match(path) else path


def text_cell(text: str) -> str:
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text


def write_csv(path: Path, rows: Iterable[Sequence[str]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        csv.writer(codecs.getwriter("utf-8")(file, "surrogateescape")).writerows(rows)


def read_csv(path: Path) -> list[list[str]]:
    """Only for a file that `write_csv` may have written."""
    with path.open(newline="", encoding="utf-8", errors="surrogateescape") as file:
        return list(csv.reader(file))


def sealed(rows: Iterable[Sequence[str]]) -> Iterator[Sequence[str]]:
    """The rows with their checksum, by which `is_sealed` knows the table wherever it is moved to.

    A further column or line would disturb the programs that read the table. So the checksum's digits are appended to
    the table's last decimal, and to its repeats in that row, which changes it by less than its rounding.
    """
    remaining = iter(rows)
    checksum, last = 0, next(remaining)
    for row in remaining:
        yield last
        checksum, last = _add_to_checksum(checksum, last), row
    seal = f"{_add_to_checksum(checksum, last) % 10 ** (SEAL_DIGITS - 1):0{SEAL_DIGITS}d}"
    decimal = _last_decimal(last)
    yield [cell + seal if cell == decimal else cell for cell in last]


def is_sealed(path: Path) -> bool:
    """Whether every cell of the file is as `sealed` gave it."""
    *rows, last = read_csv(path)
    decimal = _last_decimal(last)
    unsealed = [cell[:-SEAL_DIGITS] if cell == decimal else cell for cell in last]
    return unsealed != last and _last_decimal(unsealed) is not None and list(sealed([*rows, unsealed]))[-1] == last


def _last_decimal(row: Sequence[str]) -> str | None:
    return next((cell for cell in reversed(row) if NUMBER.fullmatch(cell) and "." in cell), None)


def _add_to_checksum(checksum: int, row: Sequence[str]) -> int:
    return zlib.crc32(ascii(list(row)).encode(), checksum)
