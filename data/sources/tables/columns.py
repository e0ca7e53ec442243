"""Which column of a table holds what, from the flags, the header and the rows."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from diptych.configs.errors import UserError, suggest
from diptych.data.sources.index import TRAIN
from diptych.data.sources.layout.words import is_mask_name
from diptych.data.sources.options import Options
from diptych.data.sources.tables.cells import FLAG_HEADERS, NO_LABEL, Sides, simplify
from diptych.data.sources.tables.identities import find_group_column, names_identity
from diptych.data.sources.tables.rows import Row, Table

LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "target", "labelname", "classid", "y")
SPLIT_HEADERS = ("split", "set", "subset", "partition")
SAMPLE_ROWS = 200
_MAX_SPLITS = 6
_MAX_HEADER_ROWS = 4


class NoImages(UserError):
    """No cell of the table names an image."""


class Columns:
    """Built from a table's first rows. `is_key` says whether a cell names an image."""

    def __init__(self, table: Table, is_key: Callable[[str], bool], options: Options, sides: Sides) -> None:
        self.table, self.file, self.is_key, self.sides = table, table.path, is_key, sides
        self.notes: list[str] = []
        rows, above = table.rows(is_key), []
        for first in rows:
            if any(map(is_key, first.cells)):
                break
            above.append(first)
        else:
            cause = {0: "is empty, and ", 1: "has only one row, and "}.get(len(above), "")
            raise NoImages(
                f"{self.file} {cause}names no image files. A list needs a column of paths (a/1.jpg), or of the names "
                "that images in or under its folder have without their endings."
            )
        self.first_line = first.line
        self.sample = [row for row in (first, *itertools.islice(rows, SAMPLE_ROWS)) if any(map(is_key, row.cells))]
        self.usual_width = Counter(len(row.cells) for row in self.sample).most_common(1)[0][0]
        headers = (row.cells for row in reversed(above) if sum(map(bool, row.cells)) >= min(self.usual_width, 2))
        self.header = self.choose_header(list(itertools.islice(headers, _MAX_HEADER_ROWS)))
        self.names = [simplify(name) for name in self.header]
        self.width = max(len(self.header), *(len(row.cells) for row in self.sample))
        self.values = [[row.cell(column) for row in self.sample] for column in range(self.width)]
        self.look_further()

        self.path, self.mask, self.image_columns = self.find_images()
        self.group = self.pick("--group_column", options.named_group_column)
        self.label = self.pick("--label_column", options.label_column)
        self.split = self.find_split()
        self.label_is_guessed = False
        self.label_is_open = False  # several columns might hold labels
        self.group_may_be_label = False
        wants_label = self.label is None and not options.label_pattern
        if wants_label and (named := self.named(LABEL_HEADERS)) not in (None, self.path, self.mask):
            self.label, wants_label = named, False
        if self.group is None:
            self.group = self.find_group(wants_label)
        if wants_label:
            self.label = self.guess_label()
        if options.groups_are_off:
            self.group = None

    def choose_header(self, nearest_first: list[list[str]]) -> list[str]:
        """Titles may stand above the header, and units or explanations below it."""

        def likeness(cells: list[str]) -> tuple[bool, int]:
            names = list(filter(None, map(simplify, cells)))
            return any(name in (*LABEL_HEADERS, *SPLIT_HEADERS) for name in names), min(len(names), self.usual_width)

        return max(nearest_first, key=likeness, default=[])

    def rows(self) -> Iterator[Row]:
        """Those below the header, which may come again where tables were joined."""
        return (row for row in self.table.rows(self.is_key) if row.line >= self.first_line and row.cells != self.header)

    def sampled_paths(self) -> list[str]:
        return list(filter(self.is_key, self.values[self.path]))

    def title(self, column: int) -> str:
        return f"the column '{self.header[column]}'" if column < len(self.header) else f"column {column + 1}"

    def look_further(self) -> None:
        """A column that is empty in the first rows may be filled later, as when labelling began at the end."""
        is_whole = len(self.sample) < SAMPLE_ROWS // 2
        blank = {column for column, cells in enumerate(self.values) if not any(cells)}
        if is_whole or not (blank or (self.width == 1 and self.table.separator)):
            return
        for row in self.rows():
            if len(row.cells) > 1 and any(map(self.is_key, row.cells)):
                for column in range(self.width, len(row.cells)):
                    self.values.append([])
                    blank.add(column)
                self.width = len(self.values)
                for column in blank.intersection(range(len(row.cells))):
                    if row.cells[column] and len(self.values[column]) < 3 * SAMPLE_ROWS:
                        self.values[column].append(row.cells[column])

    def find_images(self) -> tuple[int, int | None, set[int]]:
        """The column of the images, that of their masks, and all that name files."""
        counts = [len(set(filter(self.is_key, cells))) for cells in self.values]
        columns = [column for column, count in enumerate(counts) if count and self.names_files(column, counts)]
        masks = [column for column in columns if self.names_masks(column)]
        pictures = [column for column in columns if column not in masks] or columns
        # Where ids are numbers, a column that counts the rows may fit as well as the ids do.
        path = max(pictures, key=lambda column: (counts[column], self.names[column : column + 1] != [""]))
        return path, next((column for column in masks if column != path), None), set(columns)

    def names_files(self, column: int, counts: list[int]) -> bool:
        """Labels such as 0 and 1 may happen to be ids too."""
        return counts[column] == max(counts) or any("." in cell for cell in filter(self.is_key, self.values[column]))

    def names_masks(self, column: int) -> bool:
        cells = [cell for cell in self.values[column] if cell.lower() not in NO_LABEL]
        names = self.header[column : column + 1] or cells
        return all(map(is_mask_name, names)) and all(map(self.is_key, cells))

    def find_split(self) -> int | None:
        taken = (self.path, self.label, self.group)
        flags = self.named(list(FLAG_HEADERS))
        if flags is not None and flags not in taken and self.named(SPLIT_HEADERS) is None:
            self.sides.read_flags(self.names[flags])
        named = self.named([*SPLIT_HEADERS, *FLAG_HEADERS])
        if named is not None and named not in taken:
            if self.sides.understands(self.header[named], (row.cell(named).lower() for row in self.rows())):
                return named
            self.image_columns.add(named)  # and no label either
        column = self.find_column_of_split_words()
        return self.find_column_with_both_sides() if column is None else column

    def find_column_with_both_sides(self) -> int | None:
        """`train`, `val` and `query` are splits, although one word is not understood."""
        for column, cells in enumerate(self.values):
            words = {cell.lower() for cell in cells}
            is_free = column not in (self.label, self.group, self.named(LABEL_HEADERS), *self.image_columns)
            if is_free and len(words) <= _MAX_SPLITS:
                sides = {self.sides.meaning(word) for word in words if word} - {None}
                if TRAIN in sides and len(sides) > 1:
                    return column
        return None

    def find_column_of_split_words(self) -> int | None:
        """The first column that holds nothing but the words for splits."""
        for column, cells in enumerate(self.values):
            is_free = column not in (self.label, self.group, self.named(LABEL_HEADERS))
            if is_free and any(cells) and all(cell.lower() in self.sides.words for cell in cells):
                return column
        return None

    def free_columns(self) -> list[int]:
        """Those that have values and no role yet."""
        taken = (self.label, self.group, self.split, *self.image_columns)
        rest = [column for column, cells in enumerate(self.values) if column not in taken and any(cells)]
        return [n for n in rest if not _counts_rows(self.values[n], self.names[n] if n < len(self.names) else None)]

    def is_identity(self, column: int) -> bool:
        return column < len(self.header) and names_identity(self.header[column])

    def find_group(self, wants_label: bool) -> int | None:
        free = self.free_columns()
        others = [column for column in free if not self.is_identity(column)]
        taken = [self.label, self.split, self.path, self.mask, *(others if wants_label and len(others) == 1 else ())]
        headers = ["" if column in taken else name for column, name in enumerate(self.header)]
        group = find_group_column(headers, lambda column: (row.cell(column) for row in self.rows()))
        if group is not None:
            self.group_may_be_label = not self.is_identity(group) or (wants_label and free == [group])
        return group

    def guess_label(self) -> int | None:
        free = self.free_columns()
        rest = [column for column in free if not self.is_identity(column)]
        if not free and self.group is not None and self.group_may_be_label:
            rest = [self.group]  # the only candidate, unless the folders are classes
        if len(rest) == 1:
            self.label_is_guessed = True
            if rest[0] < len(self.header) and rest[0] != self.group:
                self.notes.append(f"taking {self.title(rest[0])} as labels. See --label_column.")
            return rest[0]
        if rest:
            self.label_is_open = True
            examples = (self.header[n] if n < len(self.header) else max(self.values[n])[:40] for n in rest)
            choices = ", ".join(f"{column + 1} ({example})" for column, example in zip(rest[:40], examples))
            self.notes.append(f"no column is taken as labels. To use one, give --label_column one of: {choices}.")
        return None

    def named(self, names: Sequence[str]) -> int | None:
        return next((self.names.index(name) for name in names if name in self.names), None)

    def pick(self, flag: str, choice: str | None) -> int | None:
        if choice is None:
            return None
        choice = str(choice)
        if self.names.count(simplify(choice)) > 1:
            raise UserError(f"{flag} {choice}: {self.file} has several columns of that name. Give a number from 1.")
        if choice.isdecimal() and 1 <= int(choice) <= self.width:
            column = int(choice) - 1
        elif simplify(choice) in self.names:
            column = self.names.index(simplify(choice))
        elif self.header and not choice.isdecimal():
            raise UserError(f"{flag} {choice}: {self.file} has no such column. {suggest(choice, self.header)}")
        else:
            has = f"{self.width} columns" + ("" if self.header else " and no header")
            raise UserError(f"{flag} {choice}: {self.file} has {has}. Give a number from 1 to {self.width}.")
        if column == self.path:
            raise UserError(f"{flag} {choice}: that column of {self.file} holds the paths. Columns count from 1.")
        return column


def _counts_rows(cells: list[str], name: str | None) -> bool:
    """Whether a column is a row number or an identifier, as pandas and databases add."""
    if name in ("", "id", "index", "unnamed0"):
        return True
    return len(cells) > 20 and cells in ([str(n + start) for n in range(len(cells))] for start in (0, 1))
