"""Labels from a `metadata.jsonl` or `metadata.csv` among the images, whose paths start at that file's folder."""

import posixpath
import unicodedata
from collections.abc import Sequence

import numpy as np

from diptych.configs.errors import UserError
from diptych.data.sources.containers.kinds import FORMATS
from diptych.data.sources.containers.listing import Listing
from diptych.data.sources.index import NO_SIDE, TRAIN
from diptych.data.sources.layout.selection import matching
from diptych.data.sources.options import Options
from diptych.data.sources.tables.cells import Labels, Sides
from diptych.data.sources.tables.columns import Columns, NoImages
from diptych.data.sources.tables.rows import Table


def apply_metadata(listing: Listing, names: Sequence[str], options: Options) -> None:
    """Writes the labels, groups and splits that such files state into the listing. Images that they do not mention
    stay, without a label."""
    index = listing.index
    if not listing.metadata or not names:
        return
    row_of = {unicodedata.normalize("NFC", name): row for row, name in enumerate(names)}
    cleaner, classes, groups = Labels(), dict[str, int](), dict[str, int]()
    labels, group_of = np.full(len(index), -1, np.int32), np.full(len(index), -1, np.int32)
    sides = np.full(len(index), TRAIN, np.int8)
    for file in listing.metadata:
        is_excluded = any(matching(pattern, [file], index.meta["root"])[0] for pattern in options.exclude)
        columns = None if is_excluded else _read(listing, file, options)
        if columns is None:
            continue
        label_column = columns.label
        if label_column is not None and columns.label_is_guessed and _is_free_text(columns.values[label_column]):
            label_column, columns.notes = None, []
        missing = []
        for row in columns.rows():
            cell = row.cell(columns.path).replace("\\", "/")
            name = unicodedata.normalize("NFC", posixpath.normpath(posixpath.join(posixpath.dirname(file), cell)))
            if (at := row_of.get(name)) is None:
                missing.append(row)
                continue
            if label := cleaner.clean(row.cell(label_column)):
                if labels[at] >= 0 and labels[at] != classes.get(label):
                    raise UserError(
                        f"{columns.file}, line {row.line}: {cell} has the label '{label}' here and "
                        f"'{list(classes)[labels[at]]}' before. Give each image one label, or --exclude this file."
                    )
                labels[at] = classes.setdefault(label, len(classes))
            if group := row.cell(columns.group):
                group_of[at] = groups.setdefault(group, len(groups))
            side = columns.sides.of(row.cell(columns.split).lower())
            sides[at] = NO_SIDE if side is None else side
        if label_column is not None and classes and not listing.labels_from:
            listing.labels_from = f"{columns.title(label_column)} of {file}"
        if columns.split is not None:
            listing.splits_from = f"{columns.title(columns.split)} of {file}"
        if missing:
            columns.notes.append(f"{len(missing):,} rows name no image here, the first on line {missing[0].line}.")
        for note in [*columns.notes, *columns.sides.describe(), *columns.table.describe_encoding()]:
            index.note(f"{columns.file}: {note}")
    for note in cleaner.describe():
        index.note(f"{next(iter(listing.metadata))}: {note}")
    if classes:
        index.arrays["labels"] = labels
        index.meta["classes"] = list(classes)
    if groups:
        index.arrays["groups"] = group_of
        index.meta["group_count"] = len(groups)
    index.arrays["is_val"] = sides


def _read(listing: Listing, file: str, options: Options) -> Columns | None:
    path = posixpath.join(listing.index.meta["root"], file)
    try:
        return Columns(Table(path, listing.metadata[file]()), FORMATS.has_ending, options, Sides())
    except NoImages:  # many data sets have a file of this name that is about something else
        listing.other_tables.insert(0, file)
        return None
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _is_free_text(cells: list[str]) -> bool:
    """Captions, which such a file often holds, differ for nearly every image."""
    filled = [cell for cell in cells if cell]
    return 2 * len(set(filled)) > len(filled) + 1
