"""The rows of a table, whatever its format."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from diptych.configs.errors import UserError

MAX_TABLE = 2 << 30  # bytes
INVISIBLE = " \t\r\n\x1a\xa0\u200b\ufeff"
IsKey = Callable[[str], bool]  # whether a cell names an image


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


class Table:
    """Cells that are already told apart. `path` is for messages, and `sheet` is the name of one in a workbook."""

    has_columns = True

    def __init__(self, path: str, grid: Iterable[tuple[int, list[str]]] = (), sheet: str = "") -> None:
        self.path, self.sheet = f"{path}, sheet '{sheet}'" if sheet else path, sheet
        self._rows = list(to_rows(grid))

    def rows(self, is_key: IsKey) -> Iterator[Row]:
        return iter(self._rows)


def to_rows(grid: Iterable[tuple[int, list[str]]]) -> Iterator[Row]:
    """Those that are not blank, with their cells stripped."""
    for line, raw in grid:
        cells = [bare(cell) for cell in raw]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(line, cells)


def bare(cell: str) -> str:
    """Without blanks and quotes. People write ="007" to keep a spreadsheet from dropping the zeros."""
    cell = cell.strip(INVISIBLE)
    if len(cell) < 2 or cell[-1] not in "\"'":
        return cell
    quoted = cell.removeprefix("=")
    return quoted[1:-1].strip() if len(quoted) > 1 and quoted[0] == quoted[-1] else cell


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
