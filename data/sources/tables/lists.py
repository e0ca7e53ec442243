"""A text, CSV or JSON Lines list of image paths, with optional labels, as people and spreadsheets really write it."""

import os
from array import array
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from diptych.configs.errors import UserError
from diptych.data.decoding.formats import suffix_of
from diptych.data.sources.containers.kinds import FORMATS, Formats
from diptych.data.sources.containers.listing import Listing
from diptych.data.sources.index import TRAIN, Index, IndexBuilder, stamp
from diptych.data.sources.options import Options
from diptych.data.sources.tables.cells import Labels, Sides
from diptych.data.sources.tables.columns import Columns, NoImages
from diptych.data.sources.tables.locating import Ids, find_base
from diptych.data.sources.tables.rows import Table, read_table_file


def list_table(path: str, options: Options) -> Listing:
    builder = start_list(path)
    table = Table(path, read_table_file(path))
    try:
        columns = Columns(table, FORMATS.has_ending, options, Sides())
        locate = find_base(path, columns.sampled_paths(), table.encoding)
    except NoImages:
        ids = Ids(path, options, builder)
        columns = Columns(table, ids.is_key, options, Sides())
        ids.choose_home(columns.sampled_paths())
        locate = ids.locate
    index = add_rows(builder, columns, locate, FORMATS)
    for note in table.describe_encoding():
        index.note(f"{path}: {note}")
    listing = Listing(index)
    if columns.label is not None:
        listing.labels_from = columns.title(columns.label)
    elif columns.label_is_open:
        listing.labels_from = "a column yet to be chosen"  # and so not from the folders
    if columns.group is not None:
        listing.groups_from, listing.groups_may_be_labels = columns.title(columns.group), columns.group_may_be_label
        listing.folders_come_first = columns.label == columns.group and columns.label_is_guessed
    if columns.split is not None:
        listing.splits_from = columns.title(columns.split)
    return listing


def start_list(path: str) -> IndexBuilder:
    builder = IndexBuilder("files", os.path.dirname(path), ["is_mask"])
    builder.watch(path)
    return builder


def add_rows(builder: IndexBuilder, columns: Columns, locate: Callable[[str], str], formats: Formats) -> Index:
    """Each image once, with its mask in the row after it. `is_val` holds the sides as the table states them."""
    path, root = columns.file, os.path.join(builder.meta["root"], "")
    header, labels = columns.header, Labels()
    lines, hashes = array("q"), array("q")
    left_out: dict[str, array[int]] = defaultdict(lambda: array("q"))
    for row in columns.rows():
        cell = row.cell(columns.path)
        name = locate(cell) if cell else ""
        file, suffix = os.path.join(root, name), suffix_of(name)
        if suffix not in formats.image_suffixes and suffix not in formats.foreign_suffixes and not os.path.isfile(file):
            left_out["name no image"].append(row.line)
        elif columns.usual_width <= len(header) < len(row.cells) and columns.label is not None:
            raise UserError(
                f"{path}, line {row.line}: {len(row.cells)} fields under a header of {len(header)}. "
                "Put quotes around values that contain the separator."
            )
        elif (side := columns.sides.of(row.cell(columns.split).lower())) is None:
            continue
        elif suffix in formats.foreign_suffixes:
            builder.add_foreign(name, formats.foreign_suffixes[suffix])
        else:
            size = stamp(file)[0]
            label = labels.clean(row.cell(columns.label))
            builder.add(name, size, label, side, row.cell(columns.group) or None, is_mask=0)
            lines.append(row.line)
            hashes.append(hash(name))
            if size < 0:
                builder.watch(file)  # it may yet arrive
            if columns.mask is not None and columns.is_key(row.cell(columns.mask)):
                mask = locate(row.cell(columns.mask))
                builder.add(mask, stamp(os.path.join(root, mask))[0], None, TRAIN, is_mask=1)
                lines.append(row.line)
                hashes.append(row.line)

    index, lines_n = builder.finish(), np.asarray(lines)
    repeated = _find_repeats(path, index, lines_n, np.asarray(hashes))
    left_out["repeat an earlier path"].extend(np.unique(lines_n[repeated]).tolist())
    index.keep(~repeated)
    for why, where in left_out.items():
        if len(where):
            index.note(f"{path}: leaving out {len(where):,} rows that {why}, the first on line {where[0]}.")
    for note in [*columns.notes, *columns.sides.describe(), *labels.describe()]:
        index.note(f"{path}: {note}")
    return index


def _find_repeats(path: str, index: Index, lines: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """A mask of the rows whose path stood on an earlier one. By hash, since a set of all names outweighs the index."""
    ordered, is_mask = np.sort(hashes), index.arrays["is_mask"] > 0
    repeated, labels, first = np.zeros(len(index), bool), index.arrays["labels"], dict[str, int]()
    for row in np.flatnonzero(np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]])).tolist():
        if is_mask[row]:
            continue
        earlier = first.setdefault(index.name(row), row)
        repeated[row] = earlier != row
        if labels[earlier] != labels[row]:
            classes = [*index.meta["classes"], ""]
            raise UserError(
                f"{path}: {index.name(row)} has the label '{classes[labels[earlier]]}' on line {lines[earlier]} and "
                f"'{classes[labels[row]]}' on line {lines[row]}. Give each image one label."
            )
    return repeated | (is_mask & np.roll(repeated, 1))
