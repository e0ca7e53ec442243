"""Labels from a `metadata.jsonl`, `.csv` or `.parquet` among the images, whose paths start at that file's folder."""

import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from diptych.configs.errors import UserError
from diptych.data.sources.containers.kinds import FORMATS
from diptych.data.sources.containers.listing import Listing
from diptych.data.sources.group_ids import NO_GROUP, group_id
from diptych.data.sources.index import TRAIN
from diptych.data.sources.layout.selection import matching
from diptych.data.sources.options import Options
from diptych.data.sources.tables.cells import Labels, Sides
from diptych.data.sources.tables.columns import Columns
from diptych.data.sources.tables.formats import open_tables
from diptych.data.sources.tables.header import NoImages
from diptych.data.sources.tables.several_rows import WAY_OUT, join_rows
from diptych.data.sources.values.kinds import tell_kind
from diptych.data.sources.values.table import NUMBER

_IMAGE_ENDING = re.compile(rf"(?i)\.({'|'.join(FORMATS.image_suffixes)})\b".encode())
_CAPTION_HEADERS = ("text", "caption", "captions", "prompt", "description")


def apply_metadata(listing: Listing, names: Sequence[str], options: Options) -> list[tuple[int, int]]:
    """Writes the labels, groups and splits that such files state into the listing, and returns the rows of each mask
    and its image. Images that they do not mention stay, without a label."""
    if not listing.metadata or not names:
        return []
    index, stated = listing.index, _Stated(names)
    for file, read in listing.metadata.items():
        path = posixpath.join(index.meta["root"], file)
        if any(matching(pattern, [file], index.meta["root"])[0] for pattern in options.exclude):
            continue
        try:
            content = read()
            if not file.endswith(".parquet") and not _IMAGE_ENDING.search(content.replace(b"\0", b"")):
                raise NoImages(path)  # and so its encoding does not matter
            table = open_tables(path, content, options.encoding)[0]
            stated.add_file(file, Columns(table, FORMATS.has_ending, options, Sides()))
        except NoImages:  # many data sets have a file of this name that is about something else
            listing.other_tables.insert(0, file)
        except (UserError, OSError, ValueError) as error:
            cause = str(error) if isinstance(error, UserError) else f"Cannot read {path}: {error}."
            raise UserError(f"{cause} To do without this file, give --exclude {posixpath.basename(file)}") from None
    stated.write_into(listing)
    return list(dict.fromkeys(stated.masks))


class _Stated:
    """What the files say, by the listing's rows."""

    def __init__(self, names: Sequence[str]) -> None:
        self.row_of = {unicodedata.normalize("NFC", name): row for row, name in enumerate(names)}
        self.labels = np.full(len(names), -1, np.int32)
        self.groups = np.full(len(names), NO_GROUP, np.int64)
        self.sides = np.full(len(names), TRAIN, np.int8)
        self.is_named = np.zeros(len(names), bool)
        self.masks: list[tuple[int, int]] = []
        self.labels_of: dict[int, list[int]] = {}  # of the images that have several rows
        self.refusal, self.may_list_labels = "", True  # for `join_rows`
        self.cleaner = Labels()
        self.class_numbers: dict[str, int] = {}
        self.labels_from = self.splits_from = self.groups_from = ""
        self.label_is_guessed = self.group_may_be_label = False
        self.notes: list[str] = []

    def find(self, file: str, cell: str) -> int | None:
        name = posixpath.normpath(posixpath.join(posixpath.dirname(file), cell.replace("\\", "/")))
        return self.row_of.get(unicodedata.normalize("NFC", name))

    def add_file(self, file: str, columns: Columns) -> None:
        has_labels = bool(columns.labels_from()) and not _holds_captions(columns)
        self.may_list_labels &= columns.presence is None
        missing, found = [], 0
        for row in columns.rows():
            if (at := self.find(file, row.cell(columns.path))) is None:
                missing.append(row.line)
                continue
            found += 1
            if has_labels and (label := self.cleaner.clean(columns.label_of(row))):
                number = self.class_numbers.setdefault(label, len(self.class_numbers))
                if self.labels[at] not in (-1, number) and not self.refusal:
                    self.refusal = (
                        f"{columns.file}, line {row.line}: {row.cell(columns.path)} has the label '{label}' here and "
                        f"'{list(self.class_numbers)[self.labels[at]]}' before. {WAY_OUT} To do without this file, "
                        f"give --exclude {posixpath.basename(file)}"
                    )
                if self.labels[at] >= 0:
                    self.labels_of.setdefault(at, [int(self.labels[at])]).append(number)
                self.labels[at] = number
            if group := row.cell(columns.group):
                self.groups[at] = group_id(group)
            masks = (self.find(file, row.cell(column)) for column in columns.masks)
            self.masks += [(mask, at) for mask in masks if mask is not None and mask != at]
            side = columns.sides.of(row.cell(columns.split).lower())
            self.sides[at] = min(side, self.sides[at]) if self.is_named[at] else side
            self.is_named[at] = True

        if has_labels and self.class_numbers and not self.labels_from:
            self.labels_from = f"{columns.labels_from()} of {file}"
            are_guessed = bool(columns.class_columns.names) and not columns.named_labels
            self.label_is_guessed = columns.label_is_guessed or are_guessed
        if columns.group is not None and found and not self.groups_from:
            self.groups_from = f"{columns.title(columns.group)} of {file}"
            self.group_may_be_label = columns.group_may_be_label
        if columns.split is not None and found:
            self.splits_from = f"{columns.title(columns.split)} of {file}"
        notes = columns.sides.describe()
        notes += columns.notes if columns.label_is_open or columns.class_columns.names else []
        if missing:
            notes.append(f"{len(missing):,} rows name no image here, the first on line {missing[0]}.")
        self.notes += [f"{columns.file}: {note}" for note in notes]

    def write_into(self, listing: Listing) -> None:
        index = listing.index
        if self.class_numbers and not (self.label_is_guessed and listing.labels_from):
            index.arrays["labels"] = self.labels
            index.meta["classes"] = list(self.class_numbers)
            index.meta |= self.cleaner.stated()
            join_rows(index, self.labels_of, self.refusal, self.may_list_labels)
            self.cleaner.restore_zeros(index)
            listing.labels_from = self.labels_from
            listing.folders_come_first = self.label_is_guessed
        if self.groups_from:
            index.arrays["groups"] = self.groups
            listing.groups_from, listing.groups_may_be_labels = self.groups_from, self.group_may_be_label
        if self.splits_from:
            index.arrays["is_val"] = self.sides
            listing.splits_from = self.splits_from
        for note in self.notes[:10] + [f"In {self.labels_from}, {note}" for note in self.cleaner.describe()]:
            index.note(note)


def _holds_captions(columns: Columns) -> bool:
    """Whether the only other column is free text, which differs for nearly every image, or for one image."""
    if columns.label is None or not columns.label_is_guessed:
        return False
    pairs = {(row.cell(columns.path), cell) for row in columns.rows() if (cell := row.cell(columns.label).casefold())}
    if len(pairs) > len({path for path, _ in pairs}):
        return True
    filled = [cell for cell in columns.values[columns.label] if cell]
    if columns.label == columns.named(_CAPTION_HEADERS):
        return True
    parts = [part for cell in filled for part in cell.split("|")]  # joined labels recur, if their combinations do not
    is_number = tell_kind(Counter(filled), columns.name(columns.label) or "").target == NUMBER
    return not is_number and 2 * len(set(parts)) > len(parts) + 1
