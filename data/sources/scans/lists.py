"""A list of images with optional labels, as people and spreadsheets really write it."""

import os
from array import array
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from diptych.configs.errors import UserError
from diptych.data.decoding.formats import suffix_of
from diptych.data.sources.containers.kinds import FORMATS
from diptych.data.sources.containers.listing import Listing
from diptych.data.sources.index import TRAIN, IndexBuilder, stamp
from diptych.data.sources.options import Options
from diptych.data.sources.scans.locating import Ids, Respeller, find_base
from diptych.data.sources.tables.cells import Labels, Sides
from diptych.data.sources.tables.columns import Columns
from diptych.data.sources.tables.formats import open_tables
from diptych.data.sources.tables.header import NoImages
from diptych.data.sources.tables.repeated_rows import merge_repeated_rows
from diptych.data.sources.tables.rows import IsKey, Table, read_table_file
from diptych.data.sources.words import splits_among


def list_table(path: str, options: Options) -> Listing:
    reader = _Reader(path)
    tables = open_tables(path, read_table_file(path), options.encoding)
    ids = None
    try:
        sheets = _with_images(tables, FORMATS.has_ending, options)
    except NoImages:
        ids = Ids(path, options, reader.builder)
        sheets = _with_images(tables, ids.is_key, options)
    sides = splits_among([table.sheet for table in tables])
    sides = sides if TRAIN in sides.values() and len(set(sides.values())) > 1 else {}
    fullest = max(sheets, key=lambda columns: (columns.table.sheet in sides, len(columns.sample)))
    for columns in sheets:
        sheet = columns.table.sheet
        if columns is not fullest and sheet not in sides and columns.names[:2] != fullest.names[:2]:
            reader.builder.note(
                f"{columns.file} is not read, since its columns are not those of '{fullest.table.sheet}'."
            )
        elif ids is None:
            locate = find_base(path, columns.sampled_paths(), reader.respeller, options.encoding)
            reader.add_rows(columns, locate, sides.get(sheet, TRAIN))
        else:
            ids.choose_home(columns.sampled_paths(), sheet if sheet in sides else os.path.basename(path))
            reader.add_rows(columns, ids.locate, sides.get(sheet, TRAIN))

    listing = reader.finish()
    listing.labels_from = fullest.labels_from()
    if fullest.label_is_open:
        listing.labels_from = "a column yet to be chosen"  # and so not from the folders
    if fullest.group is not None:
        listing.groups_from, listing.groups_may_be_labels = fullest.title(fullest.group), fullest.group_may_be_label
        listing.folders_come_first = fullest.label == fullest.group and fullest.label_is_guessed
    if fullest.split is not None:
        listing.splits_from = fullest.title(fullest.split)
    elif sides:
        listing.splits_from = "the names of the sheets"
    return listing


def _with_images(tables: list[Table], is_key: IsKey, options: Options) -> list[Columns]:
    found, refusals = [], []
    for table in tables:
        try:
            found.append(Columns(table, is_key, options, Sides()))
        except NoImages as error:
            refusals.append(error)
    if not found:
        raise refusals[0]
    return found


class _Reader:
    """Collects the rows of a list, or of a workbook's sheets. An image's masks stand in the rows after it."""

    def __init__(self, path: str) -> None:
        self.path, self.root = path, os.path.join(os.path.dirname(path), "")
        self.builder = IndexBuilder("files", os.path.dirname(path), ["is_mask", "picked", "lines", "sheets", "hashes"])
        self.builder.watch(path)
        self.respeller = Respeller(self.root)
        self.labels = Labels()
        self.sheets: list[str] = []
        self.may_list_labels = True

    def add_rows(self, columns: Columns, locate: Callable[[str], str], usual_side: int) -> None:
        header = columns.header
        self.may_list_labels &= columns.presence is None
        left_out: dict[str, array[int]] = defaultdict(lambda: array("q"))
        for row in columns.rows(left_out["start with #"].append):
            cell = row.cell(columns.path)
            name, size = self.find(locate(cell)) if cell else ("", -1)
            suffix = suffix_of(name)
            if not FORMATS.has_ending(name) and not os.path.isfile(self.root + name if name[:1] != "/" else name):
                left_out["name no image"].append(row.line)
            elif columns.usual_width <= len(header) < len(row.cells) and (
                columns.label is not None or columns.named_labels
            ):
                raise UserError(
                    f"{columns.file}, line {row.line}: {len(row.cells)} fields under a header of {len(header)}. "
                    "Put quotes around values that contain the separator."
                )
            elif suffix in FORMATS.foreign_suffixes:
                self.builder.add_foreign(name, FORMATS.foreign_suffixes[suffix])
            else:
                side = usual_side if columns.split is None else columns.sides.of(row.cell(columns.split).lower())
                label = self.labels.clean(columns.label_of(row))
                place = {"lines": row.line, "sheets": len(self.sheets), "picked": int(columns.is_picked(row))}
                # A row with several masks is read as a row for each, and those are merged again.
                for mask_cell in [*filter(columns.is_key, map(row.cell, columns.masks))] or [""]:
                    self.builder.add(
                        name, size, label, side, row.cell(columns.group), is_mask=0, hashes=hash(name), **place
                    )
                    if mask_cell:
                        mask, mask_size = self.find(locate(mask_cell))
                        self.builder.add(mask, mask_size, None, TRAIN, is_mask=1, hashes=0, **place)
        self.sheets.append(columns.table.sheet)
        for why, lines in left_out.items():
            if len(lines):
                self.builder.note(
                    f"{columns.file}: leaving out {len(lines):,} rows that {why}, the first on line {lines[0]}."
                )
        for note in [*columns.notes, *columns.sides.describe()]:
            self.builder.note(f"{columns.file}: {note}")

    def find(self, name: str) -> tuple[str, int]:
        """The file's name as the disk spells it, and its size."""
        size = stamp(os.path.join(self.root, name))[0]
        if size < 0:
            self.builder.watch(os.path.join(self.root, name))  # it may yet arrive
            if other := self.respeller.find(name):
                return other, stamp(os.path.join(self.root, other))[0]
        return name, size

    def finish(self) -> Listing:
        index = self.builder.finish()
        self.labels.restore_zeros(index)
        index.meta |= self.labels.stated()
        merge_repeated_rows(self.path, index, self.sheets, self.may_list_labels)
        index.arrays["picked"] = index.arrays["picked"].astype(np.int8)
        for note in self.labels.describe():
            index.note(f"{self.path}: {note}")
        return Listing(index)
