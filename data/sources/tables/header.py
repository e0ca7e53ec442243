"""Where a table's header is, and where its rows of images begin."""

import itertools
import re
from collections import Counter
from typing import NamedTuple

from diptych.configs.errors import UserError
from diptych.data.sources.tables.cells import NO_LABEL, simplify
from diptych.data.sources.tables.rows import IsKey, Row, Table

LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "target", "labelname", "classid", "y")
SPLIT_HEADERS = ("split", "set", "subset", "partition")
IMAGE_HEADER = re.compile(r"(image|img|file|photo|picture)(id|name|path|no|number)?|id|name|path")
SAMPLE_ROWS = 200
_MAX_HEADER_ROWS = 4


class NoImages(UserError):
    """No cell of the table names an image."""


class Head(NamedTuple):
    header: list[str]  # empty if there is none
    first_line: int  # of the rows below it, whether or not their images are found
    sample: list[Row]  # the first rows that name an image
    usual_width: int


def read_head(table: Table, is_key: IsKey) -> Head:
    def names_image(row: Row) -> bool:
        keys = list(filter(is_key, row.cells))
        heads_numbers = (
            len(keys) > 1 and all(map(str.isdecimal, keys)) and IMAGE_HEADER.fullmatch(simplify(row.cells[0]))
        )
        return bool(keys) and not heads_numbers and not is_comment(row, is_key)  # not the header image,0,1,2

    rows, above = table.rows(is_key), []
    for first in rows:
        if names_image(first):
            break
        above.append(first)
    else:
        cause = {0: "is empty, and ", 1: "has only one row, and "}.get(len(above), "")
        raise NoImages(
            f"{table.path} {cause}names no image files. A list needs a column of paths (a/1.jpg), or of the names "
            "that images in or under its folder have without their endings."
        )
    sample = list(filter(names_image, (first, *itertools.islice(rows, SAMPLE_ROWS))))
    width = Counter(len(row.cells) for row in sample).most_common(1)[0][0]
    known = {
        (at, _shape(cell) if is_key(cell) else cell) for row in sample for at, cell in enumerate(row.cells) if cell
    }

    def is_like_the_rest(row: Row) -> bool:
        """A row whose image is missing is no header."""
        cells = [(at, cell) for at, cell in enumerate(row.cells) if cell]
        return not _has_known_name(row) and any((at, c) in known or (at, _shape(c)) in known for at, c in cells)

    def likeness(row: Row) -> tuple[bool, bool, int]:
        names = list(filter(None, map(simplify, row.cells)))
        is_telling = any(name in (*LABEL_HEADERS, *SPLIT_HEADERS) for name in names)
        return is_telling, _has_known_name(row) and len(names) >= width, min(len(names), width)

    # Titles may stand above the header, and units or explanations below it.
    wide = [row for row in above if sum(map(bool, row.cells)) >= min(width, 2) and not is_like_the_rest(row)]
    wide = [row for row in wide if not is_comment(row, is_key) or (width > 1 and likeness(row)[1])]
    nearest_first = wide[: -_MAX_HEADER_ROWS - 1 : -1] + list(filter(_has_known_name, wide[:_MAX_HEADER_ROWS]))
    header = max(nearest_first, key=likeness, default=None)
    if header is not None:
        return Head(header.cells, header.line + 1, sample, width)
    return Head([], next(filter(is_like_the_rest, above), first).line, sample, width)


def is_comment(row: Row, is_key: IsKey) -> bool:
    """`#7.png` is a name, and `#N/A` a formula that failed."""
    start = row.cells[0]
    if start[:1] != "#" or start.lower() in NO_LABEL:
        return False
    return start[1:2] in " #" or not any(map(is_key, row.cells))


def _has_known_name(row: Row) -> bool:
    names = map(simplify, row.cells)
    return any(name in (*LABEL_HEADERS[:-1], *SPLIT_HEADERS) or IMAGE_HEADER.fullmatch(name) for name in names)


def _shape(name: str) -> str:
    """The same for p07 and p123, and no cell's own text."""
    return "\0" + re.sub(r"\d+", "0", name)
