"""Which column of a table holds what, from the flags, the header and the rows."""

import re
from collections.abc import Callable, Iterator, Sequence

from diptych.configs.errors import UserError, suggest
from diptych.data.sources.index import TRAIN
from diptych.data.sources.options import Options
from diptych.data.sources.tables.cells import FLAG_HEADERS, NO_LABEL, Sides, simplify
from diptych.data.sources.tables.class_columns import ClassColumns, flag_value, holds_flags
from diptych.data.sources.tables.header import (
    IMAGE_HEADER,
    LABEL_HEADERS,
    SAMPLE_ROWS,
    SPLIT_HEADERS,
    NoImages,
    is_comment,
    read_head,
)
from diptych.data.sources.tables.identities import find_group_column, names_identity
from diptych.data.sources.tables.label_columns import guess_columns, holds_one_label, read_named_columns
from diptych.data.sources.tables.rows import IsKey, Row, Table
from diptych.data.sources.values.labels import Flags
from diptych.data.sources.words import is_mask_name

CHOSEN_HEADER = "chosen"  # of the column in which `select` and `label` say how each image came to be labelled
AT_RANDOM, BY_MODEL = "random", "model"
_PRESENCE_HEADERS = ("present", "presence", "confidence", "value")  # beside a row for each label, as 0 or 1
_MAX_SPLITS = 6
_NEARLY_ALL = 0.9
_NUMBER = re.compile(r"\d+([.,]\d+)*")


class Columns:
    """Built from a table's first rows."""

    def __init__(self, table: Table, is_key: IsKey, options: Options, sides: Sides) -> None:
        self.table, self.file, self.is_key, self.sides = table, table.path, is_key, sides
        self.notes: list[str] = []
        self.header, self.first_line, self.sample, self.usual_width = read_head(table, is_key)
        self.names = [simplify(name) for name in self.header]
        self.width = max(len(self.header), *(len(row.cells) for row in self.sample))
        self.values = [[row.cell(column) for row in self.sample] for column in range(self.width)]
        self.look_further()

        self.row_numbers: set[int] = set()
        self.path, self.masks, self.image_columns = self.find_images()
        self.group = self.pick("--group_column", options.named_group_column)
        picked = (self.pick("--label_column", choice) for choice in options.label_columns)
        self.named_labels = list(dict.fromkeys(column for column in picked if column is not None))
        self.label = self.named_labels[0] if len(self.named_labels) == 1 else None
        self.chosen = self.find_chosen()
        self.split = self.find_split()
        self.label_is_guessed = False
        self.label_is_open = False  # several columns might hold labels
        self.group_may_be_label = False
        self.class_columns = ClassColumns()
        wants_label = not self.named_labels and not options.label_pattern
        if wants_label and (named := self.named(LABEL_HEADERS)) not in (None, self.path, *self.masks):
            self.label, wants_label = named, False
        if self.group is None:
            self.group = self.find_group(wants_label)
        if wants_label:
            self.label = self.guess_label(options)
        self.presence = self.find_presence()
        self.reads_presence = options.wants_labels and self.presence is not None
        self.read_several_labels(options)
        if options.groups_are_off:
            self.group = None

    def rows(self, on_comment: Callable[[int], None] = lambda line: None) -> Iterator[Row]:
        """Those below the header, which may come again where tables were joined."""
        for row in self.table.rows(self.is_key):
            if row.line < self.first_line or row.cells == self.header:
                continue
            if not is_comment(row, self.is_key):
                yield row
            elif len(row.cells) >= self.usual_width > 1 or any(map(self.is_key, row.cells)):
                on_comment(row.line)

    def rows_of_images(self) -> Iterator[Row]:
        return (row for row in self.rows() if self.is_key(row.cell(self.path)))

    def label_of(self, row: Row) -> str | Flags:
        if self.reads_presence:
            name, value = row.cell(self.label), flag_value(row.cell(self.presence))
            return {name: value == 1} if name and value in (0, 1) else {}
        return self.class_columns.label(row.cells) if self.class_columns.names else row.cell(self.label)

    def is_picked(self, row: Row) -> bool:
        return row.cell(self.chosen).lower() == BY_MODEL

    def labels_from(self) -> str:
        if self.class_columns.names:
            return self.class_columns.title()
        return "" if self.label is None else self.title(self.label)

    def sampled_paths(self) -> list[str]:
        return list(filter(self.is_key, self.values[self.path]))

    def title(self, column: int) -> str:
        return f"the column '{self.header[column]}'" if column < len(self.header) else f"column {column + 1}"

    def look_further(self) -> None:
        """A column that is empty in the first rows may be filled later, as when labelling began at the end."""
        is_whole = len(self.sample) < SAMPLE_ROWS // 2
        blank = {column for column, cells in enumerate(self.values) if not any(cells)}
        if is_whole or not (blank or (self.width == 1 and self.table.has_columns)):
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

    def find_images(self) -> tuple[int, list[int], set[int]]:
        """The column of the images, those of their masks, and all that name files."""
        counts = [len(set(filter(self.is_key, cells))) for cells in self.values]
        columns = [column for column, count in enumerate(counts) if count and self.names_files(column, counts)]
        if numbers := [column for column in columns if all(map(_NUMBER.fullmatch, filter(None, self.values[column])))]:
            others = [column for column in columns if column not in numbers]
            ids = max(numbers, key=lambda column: (*self.likeness_to_ids(column), counts[column]))
            if not others and self.name(ids) in LABEL_HEADERS and counts[ids] < len(self.sample):
                raise NoImages(f"{self.file} names no image files: only its labels happen to fit some files' names.")
            are_named = any(counts[column] >= counts[ids] and not self.names_masks(column) for column in others)
            self.row_numbers = {column for column in numbers if _counts_up(self.values[column], 4)}
            columns = others if are_named else [*others, ids]
        masks = [column for column in columns if self.names_masks(column)]
        pictures = [column for column in columns if column not in masks] or columns
        path = max(pictures, key=lambda column: (counts[column], self.name(column) != ""))
        return path, [column for column in masks if column != path], set(columns)

    def likeness_to_ids(self, column: int) -> tuple[bool, ...]:
        """Where ids are numbers, a column of labels, patients or row numbers may fit as well as the ids do."""
        name, cells = self.name(column), self.values[column]
        has_role = name in LABEL_HEADERS or self.is_identity(column)
        is_padded = any(re.fullmatch(r"0\d+", cell) for cell in cells)
        is_named = IMAGE_HEADER.fullmatch(name or "") is not None
        return not has_role, is_padded, is_named, name != "", not _counts_up(cells, 4)

    def name(self, column: int) -> str | None:
        return self.names[column] if column < len(self.names) else None

    def names_files(self, column: int, counts: list[int]) -> bool:
        """Labels such as 0 and 1 may happen to be ids too."""
        has_endings = any("." in key and not _NUMBER.fullmatch(key) for key in filter(self.is_key, self.values[column]))
        return has_endings or counts[column] >= _NEARLY_ALL * max(counts)

    def names_masks(self, column: int) -> bool:
        cells = [cell for cell in self.values[column] if cell.lower() not in NO_LABEL]
        names = self.header[column : column + 1] or cells
        return all(map(is_mask_name, names)) and all(map(self.is_key, cells))

    def find_chosen(self) -> int | None:
        column = self.named([CHOSEN_HEADER])
        is_ours = column is not None and {AT_RANDOM, BY_MODEL} & {cell.lower() for cell in self.values[column]}
        return column if is_ours and column not in (self.label, self.group) else None

    def find_split(self) -> int | None:
        taken = (self.path, self.group, *self.named_labels)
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
        taken = {self.label, self.group, self.split, self.chosen, *self.named_labels}
        taken |= self.image_columns | self.row_numbers
        rest = [column for column, cells in enumerate(self.values) if column not in taken and any(cells)]
        return [n for n in rest if not _counts_rows(self.values[n], self.name(n))]

    def is_identity(self, column: int) -> bool:
        return column < len(self.header) and names_identity(self.header[column])

    def find_group(self, wants_label: bool) -> int | None:
        free = self.free_columns()
        others = [column for column in free if not self.is_identity(column)]
        taken = [self.label, self.split, self.path, *self.masks, *self.named_labels]
        taken += others if wants_label and len(others) == 1 else []
        headers = ["" if column in taken else name for column, name in enumerate(self.header)]
        group = find_group_column(headers, lambda column: (row.cell(column) for row in self.rows()))
        if group is not None:
            self.group_may_be_label = not self.is_identity(group) or (wants_label and free == [group])
        return group

    def guess_label(self, options: Options) -> int | None:
        free = self.free_columns()
        rest = [column for column in free if not self.is_identity(column)]
        if not free and self.group is not None and self.group_may_be_label:
            rest = [self.group]  # the only candidate, unless the folders are classes
        if len(rest) == 1:
            self.label_is_guessed = True
            if rest[0] < len(self.header) and rest[0] != self.group:
                self.notes.append(f"taking {self.title(rest[0])} as labels. See --label_column.")
            return rest[0]
        flags = {n: self.header[n] for n in rest if self.name(n) and holds_flags(self.header[n], self.values[n])}
        self.class_columns = guess_columns(self.file, flags, len(rest) - len(flags), self.rows_of_images, options)
        self.notes += filter(None, [self.class_columns.note])
        if rest and not self.class_columns.names:
            self.label_is_open = True
            examples = (self.header[n] if n < len(self.header) else max(self.values[n])[:40] for n in rest)
            choices = ", ".join(f"{column + 1} ({example})" for column, example in zip(rest[:40], examples))
            self.notes.append(f"no column is taken as labels. To use one, give --label_column one of: {choices}.")
        return None

    def find_presence(self) -> int | None:
        column = self.named(_PRESENCE_HEADERS)
        if self.label is None or column is None or column == self.label:
            return None
        return column if any(self.values[column]) and holds_one_label(self.values[column]) else None

    def read_several_labels(self, options: Options) -> None:
        """From the columns that --label_column names, or from the one that says yes or no."""
        columns = self.named_labels if self.label is None else [self.label]
        is_one_label = options.wants_labels and self.label is not None and bool(self.name(self.label))
        if len(columns) > 1 or (
            is_one_label and holds_one_label(row.cell(self.label) for row in self.rows_of_images())
        ):
            headers = {at: self.header[at] if self.name(at) else f"column {at + 1}" for at in columns}
            self.class_columns = read_named_columns(self.file, headers, self.rows_of_images, options)
            self.notes += filter(None, [self.class_columns.note])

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
    return _counts_up(cells, 21)


def _counts_up(cells: list[str], least: int) -> bool:
    return len(cells) >= least and cells in ([str(n + start) for n in range(len(cells))] for start in (0, 1))
