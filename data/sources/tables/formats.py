"""From a file's bytes to its tables: one for text or Parquet, and one for each sheet of a workbook."""

import io
from typing import Any

import python_calamine

from diptych.configs.errors import UserError
from diptych.data.sources.tables.cells import as_text
from diptych.data.sources.tables.rows import Table
from diptych.data.sources.tables.text import TextTable


def open_tables(path: str, content: bytes, encoding: str | None) -> list[Table]:
    """`path` is for messages."""
    if content.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        return _sheets(path, content)
    if content.startswith(b"PAR1") and path.endswith(".parquet"):
        return [_parquet_table(path, content)]
    return [TextTable(path, content, encoding)]


def import_pyarrow() -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise UserError("Parquet files are read with pyarrow, which is missing: pip install pyarrow") from None
    return pyarrow


def _parquet_table(path: str, content: bytes) -> Table:
    pyarrow = import_pyarrow()
    try:
        table = pyarrow.parquet.ParquetFile(io.BytesIO(content)).read(use_threads=False)
        columns = [map(as_text, column.to_pylist()) for column in table.columns]
    except (OSError, ValueError, pyarrow.ArrowException):
        raise UserError(f"{path} is damaged or cut short. Download it again.") from None
    return Table(path, enumerate([table.column_names, *map(list, zip(*columns))]))


def _sheets(path: str, content: bytes) -> list[Table]:
    """Those that the user sees."""
    try:
        book = python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        shown = [about for about in book.sheets_metadata if about.visible == python_calamine.SheetVisibleEnum.Visible]
        names = [about.name for about in shown if about.typ == python_calamine.SheetTypeEnum.WorkSheet]
        tables = [Table(path, enumerate(_cells(book.get_sheet_by_name(name)), 1), name) for name in names]
    except python_calamine.CalamineError as error:
        raise UserError(
            f"{path} cannot be read as a workbook ({error}). Save it again, without a password or as CSV. If it is an "
            "archive of images, name it .zip."
        ) from None
    return tables or [Table(path)]


def _cells(sheet: python_calamine.CalamineSheet) -> list[list[str]]:
    """A cell that is merged down over several rows holds for each of them."""
    values = sheet.to_python(skip_empty_area=False)
    grid = [[as_text(int(v) if isinstance(v, float) and v.is_integer() else v) for v in row] for row in values]
    for (top, column), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in grid[top + 1 : bottom + 1]:
            row[column : column + 1] = grid[top][column : column + 1]
    return grid
