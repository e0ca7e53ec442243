"""CSV files that people open in a spreadsheet."""

import codecs
import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from diptych.utils.files import atomic_write

FORMULA = re.compile(r"\s*[=+\-@]|[\t\r\n]")  # what a spreadsheet would run instead of showing
NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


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
