"""The layout rules in their order: patterns, masks, splits, labels. What a source states itself comes before them."""

import unicodedata

import numpy as np

from diptych.data.sources.account import TAKEN_FOR_MASKS
from diptych.data.sources.containers.listing import Listing
from diptych.data.sources.index import TRAIN, Index, strings
from diptych.data.sources.layout.bands import find_band_files
from diptych.data.sources.layout.classes import find_classes, find_spare_classes
from diptych.data.sources.layout.masks import find_masks
from diptych.data.sources.layout.pairing import preference
from diptych.data.sources.layout.selection import label_by_pattern, leave_out_rows, select
from diptych.data.sources.layout.splits import find_splits, mark_spare_folders, write_sides
from diptych.data.sources.layout.tree import Folder, count_images, make_folders
from diptych.data.sources.layout.words import is_plain_name
from diptych.data.sources.options import Options
from diptych.data.sources.stores import open_store
from diptych.data.sources.tables.metadata import apply_metadata

_MANY_CLASSES = 5


def arrange(listing: Listing, options: Options) -> Index:
    """The listing's index, left with the images to use, and with their labels, splits and masks."""
    index = listing.index
    names = strings(index.arrays["names"])
    kept, included = select(index, names, options)
    stated_masks = np.flatnonzero(index.arrays.pop("is_mask", np.zeros(0)))
    mask_rows = np.full(len(index), -1)
    mask_rows[stated_masks - 1] = stated_masks
    for mask, image in apply_metadata(listing, names, options):
        mask_rows[image], kept[mask] = mask, False
    kept[mask_rows[mask_rows >= 0]] = False
    folders = make_folders(names, np.flatnonzero(kept).tolist(), listing.containers)
    del names

    folders = _set_masks_aside(index, folders, kept, included, mask_rows)
    _divide(listing, folders, kept, included)
    if options.label_pattern:
        label_by_pattern(index, np.flatnonzero(kept), options.label_pattern)
    _label(listing, folders, options)

    if (mask_rows[kept] >= 0).any():
        index.attach_masks(np.where(kept, mask_rows, -1))
    index.keep(kept)
    return index


def apply_options(index: Index, options: Options) -> None:
    """For a packed copy, whose layout was settled when it was made."""
    if options.include or options.exclude:
        index.keep(select(index, strings(index.arrays["names"]), options)[0])
    if options.label_pattern:
        label_by_pattern(index, np.arange(len(index)), options.label_pattern)


def _asked_for(rows: list[int], kept: np.ndarray, included: list[np.ndarray]) -> set[int]:
    """Those of the rows about to be left out that an --include pattern names, and nothing else."""
    doomed = np.zeros(len(kept), bool)
    doomed[rows] = True
    exact = [matched & kept for matched in included if not (matched & kept & ~doomed).any()]
    return {row for matched in exact for row in np.flatnonzero(matched).tolist()}


def _set_masks_aside(
    index: Index, folders: list[Folder], kept: np.ndarray, included: list[np.ndarray], mask_rows: np.ndarray
) -> list[Folder]:
    masks = find_masks(folders, open_store(index))
    for doubt in masks.doubts.values():
        index.note(doubt)
    masks.rows -= _asked_for(list(masks.rows), kept, included)
    if not masks.rows:
        return folders
    pairs = [(mask, image) for mask, image in masks.pairs if mask in masks.rows]
    for mask, image in sorted(pairs, key=lambda pair: (preference(index.name(pair[0])), pair[0])):
        if mask_rows[image] < 0:
            mask_rows[image] = mask
    rows = sorted(masks.rows)
    leave_out_rows(index, rows, "file", TAKEN_FOR_MASKS)
    kept[rows] = False
    for folder in folders:
        folder.drop(masks.rows)
    return [folder for folder in folders if folder.rows]


def _divide(listing: Listing, folders: list[Folder], kept: np.ndarray, included: list[np.ndarray]) -> None:
    index = listing.index
    beside = find_splits(folders, has_labels=bool(listing.labels_from) and not listing.folders_come_first)
    if listing.splits_from:
        index.meta["splits_from"] = listing.splits_from
    else:
        rows = [row for folder in beside for row in folder.rows]
        write_sides(index, folders, sorted(set(rows) - _asked_for(rows, kept, included)))
    mark_spare_folders(folders, index.arrays["is_val"], kept)


def _label(listing: Listing, folders: list[Folder], options: Options) -> None:
    index = listing.index
    spare, folders = [f for f in folders if f.is_spare], [f for f in folders if not f.is_spare]
    by_folder = find_classes(folders)
    band_files = find_band_files(folders, by_folder)
    if band_files:
        index.note(band_files.describe())
        by_folder = {} if band_files.folders_are_no_classes else by_folder
    if options.label_pattern:
        return
    if listing.folders_come_first and len(set(by_folder.values())) > 1:
        listing.labels_from = ""
        index.meta["classes"] = []
        index.arrays["labels"] = np.full(len(index), -1, np.int32)
    if listing.labels_from:
        index.meta["labels_from"] = listing.labels_from
        if index.meta["kind"] != "shards":
            return
    elif options.label_column:
        index.note(f"--label_column has no effect on {index.meta['root']}, which has no such labels.")

    # Shards with label files may lie beside shards with folders for the same classes.
    numbers = {name: number for number, name in enumerate(index.meta["classes"])}
    labels = index.arrays["labels"] = index.arrays["labels"].copy()
    for folder, name in (by_folder | find_spare_classes(spare, by_folder.values())).items():
        name = unicodedata.normalize("NFC", name)
        if not listing.labels_from:
            labels[folder.rows] = numbers.setdefault(name, len(numbers))
        elif name in numbers:
            labels[[row for row in folder.rows if labels[row] < 0]] = numbers[name]
    if not listing.labels_from:
        index.meta |= {"classes": list(numbers), "labels_from": "folder names"}
        _warn_of_doubtful_classes(listing, by_folder)


def _warn_of_doubtful_classes(listing: Listing, by_folder: dict[Folder, str]) -> None:
    index, classes = listing.index, set(by_folder.values())
    trained = {name for folder, name in by_folder.items() if folder.side == TRAIN}
    held_out = {name for folder, name in by_folder.items() if folder.side != TRAIN}
    plain = sorted(filter(is_plain_name, classes))
    if len(classes) < 2 and listing.other_tables and TAKEN_FOR_MASKS not in index.meta.get("left_out", {}):
        way = "unpack the archive and give" if index.meta["kind"] == "shards" else "give"
        index.note(
            f"The images in {index.meta['root']} have no labels. If {listing.other_tables[0]} holds them, {way} "
            "that file as --data_path. If their names do, give --label_pattern."
        )
    elif len(classes) > 1 and plain:
        index.note(
            f"The folder {plain[0]}/ is read as a class, beside {min(classes - {plain[0]})}/. If these are no classes, "
            f"choose the images with --include, such as --include '{plain[0]}/*', or the labels with --label_pattern."
        )
    elif len(classes) >= _MANY_CLASSES and len(classes) == count_images(by_folder):
        index.note(
            f"Each class has a single image, so folders such as {min(classes)}/ are likely samples and no classes. "
            "Scores on them mean nothing; --label_pattern or a list can give labels."
        )
    elif trained and held_out and trained.isdisjoint(held_out):
        index.note(
            f"The folders in train ({min(trained)}, ...) and in val ({min(held_out)}, ...) have no name in common, so "
            "they may be places or patients rather than classes. --label_pattern can give other labels."
        )
