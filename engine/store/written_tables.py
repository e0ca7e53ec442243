"""Writing a table of answers so that it is known again, as long as nobody has changed it.

A table whose rows end in a decimal carries its own seal. One of words alone has no room for that, so its checksum is
noted in the user's cache. Where that note is lost, the table counts as someone else's, and is not replaced.
"""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from diptych.data.sources.cache import cache_folder, write_cached
from diptych.utils import spreadsheet


def write(path: Path, rows: Iterable[Sequence[str]], ends_in_decimal: bool) -> None:
    spreadsheet.write_csv(path, spreadsheet.sealed(rows) if ends_in_decimal else rows)
    if not ends_in_decimal:
        note_as_own(path)


def note_as_own(path: Path) -> None:
    write_cached(_note_of(path), b"")


def is_own(path: Path) -> bool:
    return _note_of(path).exists() or spreadsheet.is_sealed(path)


def _note_of(path: Path) -> Path:
    with path.open("rb") as file:
        return cache_folder() / "tables" / hashlib.file_digest(file, "sha256").hexdigest()[:32]
