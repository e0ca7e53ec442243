"""The layout rules in their order: patterns, bands, masks, splits, labels. What a source states comes before them."""

import re
import unicodedata

import numpy as np

from diptych.data.sources.account import TAKEN_FOR_MASKS
from diptych.data.sources.containers.listing import Listing
from diptych.data.sources.index import BAND, MASK, TRAIN, Index, strings
from diptych.data.sources.layout.bands import find_band_files
from diptych.data.sources.layout.class_lists import find_class_lists
from diptych.data.sources.layout.classes import find_classes, find_spare_classes
from diptych.data.sources.layout.mask_kinds import choose_masks
from diptych.data.sources.layout.masks import find_masks, is_images_folder
from diptych.data.sources.layout.masks_beside import Pairs
from diptych.data.sources.layout.metadata import apply_metadata
from diptych.data.sources.layout.selection import label_by_pattern, leave_out_rows, matching, select
from diptych.data.sources.layout.splits import find_splits, mark_spare_folders, write_sides
from diptych.data.sources.layout.tree import Folder, count_images, make_folders
from diptych.data.sources.options import Options
from diptych.data.sources.stores import open_store

_MANY_CLASSES = 5


def arrange(listing: Listing, options: Options) -> Index:
    """The listing's index, left with the images to use, and with their labels, splits and masks."""
    index = listing.index
    names = strings(index.arrays["names"])
    kept, included = select(index, names, options)
    pairs = _stated_masks(listing, names, options)
    kept[[mask for mask, _ in pairs]] = False
    for pattern in options.exclude if pairs else ():
        is_excluded = matching(pattern, names, index.meta["root"])
        pairs = [(mask, image) for mask, image in pairs if not is_excluded[mask]]
    stated_names = {
        mask: index.meta["classes"][label] for mask, _ in pairs if (label := index.arrays["labels"][mask]) >= 0
    }
    folders = make_folders(names, np.flatnonzero(kept).tolist(), listing.containers)
    del names

    folders, pairs = _join_bands(index, folders, kept, included, pairs)
    folders, found = _set_masks_aside(index, folders, kept, included)
    _divide(listing, folders, kept, included)
    if options.label_pattern:
        label_by_pattern(index, np.flatnonzero(kept), options.label_pattern)
    stated_for = {image for _, image in pairs}
    pairs += [(mask, image) for mask, image in found if image not in stated_for]
    _attach_masks(listing, [(mask, image) for mask, image in pairs if kept[image]], stated_names)
    _label(listing, folders, options)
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


def _stated_masks(listing: Listing, names: list[str], options: Options) -> Pairs:
    """The masks that the source itself gives its images. This also applies the rest of its metadata files."""
    is_mask = listing.index.arrays.pop("is_mask", np.zeros(0)) > 0
    masks, images = np.flatnonzero(is_mask), np.flatnonzero(~is_mask)
    pairs = list(zip(masks.tolist(), images[np.searchsorted(images, masks) - 1].tolist()))
    return pairs + apply_metadata(listing, names, options)


def _join_bands(
    index: Index, folders: list[Folder], kept: np.ndarray, included: list[np.ndarray], pairs: Pairs
) -> tuple[list[Folder], Pairs]:
    """The row of an image's first band stands for the image, also among the `pairs`."""
    bands = find_band_files(folders, open_store(index))
    if bands is None or _asked_for([row for rows in bands.images for row in rows[1:]], kept, included):
        return folders, pairs
    first_of = {row: rows[0] for rows in bands.images for row in rows}
    index.attach(BAND, index.take(np.array(list(first_of))), np.array(list(first_of.values())))
    index.meta["bands"] = (
        f"Bands: {len(bands.names)} ({', '.join(bands.names)}), from a file for each, such as "
        f"{index.name(bands.images[0][0])}. To read one band alone, give --include '*{bands.names[0]}*'."
    )
    leave_out_rows(index, bands.left_over, "file", "of images that lack a band, or of bands that most images lack")
    kept[[row for row, first in first_of.items() if row != first] + bands.left_over] = False
    return bands.folders, [(mask, first_of.get(image, image)) for mask, image in pairs]


def _set_masks_aside(
    index: Index, folders: list[Folder], kept: np.ndarray, included: list[np.ndarray]
) -> tuple[list[Folder], Pairs]:
    masks = find_masks(folders, open_store(index))
    for doubt in masks.doubts.values():
        index.note(doubt)
    masks.rows -= _asked_for(list(masks.rows), kept, included)
    if not masks.rows:
        return folders, []
    rows = sorted(masks.rows)
    leave_out_rows(index, rows, "file", TAKEN_FOR_MASKS)
    kept[rows] = False
    for folder in folders:
        folder.drop(masks.rows)
    return [folder for folder in folders if folder.rows], [pair for pair in masks.pairs if pair[0] in masks.rows]


def _attach_masks(listing: Listing, pairs: Pairs, stated_names: dict[int, str]) -> None:
    """With each file goes the name that its path gives it, and the list of classes that lies nearest to it."""
    index = listing.index
    if not (chosen := choose_masks(open_store(index), pairs)):
        return
    files = index.take(np.array([mask.row for mask in chosen]))
    titles: dict[str, int] = {}
    places = [titles.setdefault(stated_names.get(mask.row, mask.title), len(titles)) for mask in chosen]
    files.arrays["titles"] = np.array(places, np.int32)
    files.arrays["numbers"] = np.array([mask.number for mask in chosen], np.int32)
    index.meta["mask_titles"] = list(titles)
    index.meta["class_lists"], files.arrays["class_lists"] = find_class_lists(listing, strings(files.arrays["names"]))
    index.attach(MASK, files, np.array([mask.image for mask in chosen]))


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
    if options.label_pattern:
        return
    by_folder = {folder: name for folder, name in find_classes(folders).items() if not is_images_folder(name)}
    doubt = _why_no_classes(index, by_folder)
    if doubt is not None:
        by_folder = {}
    if listing.folders_come_first and len(set(by_folder.values())) > 1:
        listing.labels_from = ""
        index.drop_labels()
    if listing.labels_from:
        index.meta["labels_from"] = listing.labels_from
        if index.meta["kind"] != "shards":
            return
    elif options.label_columns:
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
        if doubt:
            index.note(f"{doubt} So they are not taken for classes; --label_pattern or a list can give labels.")
        elif len(numbers) < 2 and listing.other_tables and TAKEN_FOR_MASKS not in index.meta.get("left_out", {}):
            way = "unpack the archive and give" if index.meta["kind"] == "shards" else "give"
            index.note(
                f"The images in {index.meta['root']} have no labels. If {listing.other_tables[0]} holds them, {way} "
                "that file as --data_path. If their names do, give --label_pattern."
            )


def _why_no_classes(index: Index, by_folder: dict[Folder, str]) -> str | None:
    """None if the folders are classes. Else the reason, which is empty where it goes without saying."""
    classes = set(by_folder.values())
    if len(classes) < 2:
        return None
    one_image_each = len(classes) == count_images(by_folder)
    if one_image_each and (index.attached(MASK) or index.attached(BAND)):
        return ""
    are_patches = index.attached(BAND) and all(len(folder.rows) == 1 for folder in by_folder)
    if are_patches and all(re.search(r"\d{3}", name) for name in classes):  # 000017/spring/B02.tif
        return ""
    if one_image_each and len(classes) >= _MANY_CLASSES:
        return f"Folders such as {min(classes)}/ hold a single image each, and are likely samples."
    trained = {name.casefold() for folder, name in by_folder.items() if folder.side == TRAIN}
    held_out = {name.casefold() for folder, name in by_folder.items() if folder.side != TRAIN}
    if trained and held_out and trained.isdisjoint(held_out):
        return (
            f"The folders in train ({min(trained)}, ...) and in val ({min(held_out)}, ...) have no name in common, as "
            "with places or patients."
        )
    return None
