"""Images with their boxes and their own splits. Only the commands that use boxes look for them."""

import dataclasses
import logging
import os
import posixpath
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.data.boxes.finding import Finder
from diptych.data.boxes.formats import looks_like_coco
from diptych.data.boxes.places import Places, normal
from diptych.data.boxes.reading import Problem, read_described
from diptych.data.boxes.splits import stated_sides
from diptych.data.boxes.stored import all_boxes, attach_boxes, has_boxes, notes_on_boxes
from diptych.data.images import open_images
from diptych.data.skipped import MAX_SHARE, printable
from diptych.data.sources.account import log_account
from diptych.data.sources.index import BOX, TEST, TRAIN, UNUSED, VAL, Index, strings
from diptych.data.sources.layout.splits import choose_held_out
from diptych.data.sources.source import Source, Splits
from diptych.data.sources.stores import Store
from diptych.data.sources.words import is_mask_name

log = logging.getLogger("diptych")

NAMED_PROBLEMS = 10
_SHOWN_CLASSES = 8
_HEAD_BYTES = 1 << 24  # of a file, in which its first image or box must come


def open_with_boxes(data: DataSettings, paths: Sequence[str] = ()) -> Splits:
    """The images of --data_path or of other `paths`, with whatever boxes they have. Collective.

    A path may also be a COCO file, which stands for the images that it lists, or a `data.yaml`.
    """
    paths = paths or data.data_path
    files = dist.on_master(lambda: [normal(os.path.abspath(path)) for path in paths if _is_coco_file(path)])
    if files and len(files) < len(paths):
        raise UserError(f"{files[0]} lists its own images. Give only COCO files, or only the folders of the images.")
    places = _images_of(files, data) if files else [_without_yaml(path) for path in paths]
    splits = open_images(data, places, quiet=True)
    splits = _divided(splits, _attach_all(splits.all, data, files))
    if files:
        if not has_boxes(splits.all).any():
            raise UserError(printable(f"None of the images that {files[0]} lists is in {', '.join(places)}."))
        sides = np.where(has_boxes(splits.all), splits.sides(), -1)
        splits = _from_sides(splits, sides)
    log_account(splits)
    log_boxes(splits.all)
    return splits


def find_boxes(source: Source, data: DataSettings) -> None:
    """For images that are open already. Collective."""
    _attach_all(source, data, [])
    log_boxes(source)


def require_boxes(source: Source, flag: str) -> None:
    known = int(has_boxes(source).sum())
    lost = list({problem.image: problem for problem in problems_of(source) if problem.costs_image}.values())
    if len(lost) > MAX_SHARE * (known + len(lost)):
        raise UserError(
            printable(
                f"The boxes of {len(lost):,} of {known + len(lost):,} images of {flag} cannot be used, which is over "
                f"{MAX_SHARE:.0%}. For example, {lost[0].file}: {lost[0].text}. The `check` command lists them all."
            )
        )
    if not known:
        raise UserError(
            f"None of the {len(source):,} images of {flag} has boxes. Export them as COCO (a .json file), YOLO (a .txt "
            "file for each image) or Pascal VOC (an .xml file for each), beside the images or in a folder such as "
            "labels/ or annotations/."
        )


def only_with_boxes(source: Source) -> Source:
    """All get the label 0."""
    is_known = has_boxes(source)
    if len(lacking := np.flatnonzero(~is_known)):
        example = printable(source.name(int(lacking[0])))
        log.warning(
            f"{len(lacking):,} of {len(source):,} images have no known boxes and are left out, such as {example}."
        )
    source = source.subset(np.flatnonzero(is_known))
    return dataclasses.replace(source, labels=np.zeros(len(source), np.int64), classes=[])


def problems_of(source: Source) -> list[Problem]:
    return [Problem(*problem) for notes in notes_on_boxes(source) for problem in notes.get("problems", ())]


def log_boxes(source: Source) -> None:
    if not (notes := notes_on_boxes(source)):
        return
    known = all_boxes(source)
    counts = Counter(name for boxes in known for name in boxes.names)
    shown = ", ".join(f"{count:,} {name[:40]}" for name, count in counts.most_common(_SHOWN_CLASSES))
    formats = " and ".join(dict.fromkeys(format for own in notes for format in own["formats"]))
    empty = sum(not boxes.names for boxes in known)
    log.info(
        printable(
            f"Boxes: {counts.total():,} ({shown or 'none'}{', ...' * (len(counts) > _SHOWN_CLASSES)}) in "
            f"{len(known):,} images, from {formats} files. Without an object: {empty:,} of those images."
        )
    )
    problems = sorted(problems_of(source), key=lambda problem: not problem.costs_image)
    warnings = [note for own in notes for note in own.get("notes", ())]
    warnings += [f"{problem.file}: {problem.text}." for problem in problems[:NAMED_PROBLEMS]]
    if len(problems) > NAMED_PROBLEMS:
        warnings.append(f"{len(problems):,} such problems in all. The check command lists them in report.json.")
    for warning in warnings:
        log.warning(printable(warning))


def _is_coco_file(path: str) -> bool:
    if not (path.lower().endswith(".json") and os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    return looks_like_coco(head) and b'"images"' in head


def _without_yaml(path: str) -> str:
    return os.path.dirname(os.path.abspath(path)) if path.lower().endswith((".yaml", ".yml")) else path


def _images_of(files: list[str], data: DataSettings) -> list[str]:
    """Those of --labels are among the images of --data_path. Any other file lies with its images."""
    if files == [normal(os.path.abspath(path)) for path in data.labels]:
        return list(data.data_path)
    folders = (posixpath.dirname(file) for file in files)
    homes = (posixpath.dirname(path) if is_mask_name(posixpath.basename(path)) else path for path in folders)
    return list(dict.fromkeys(homes))


def _attach_all(source: Source, data: DataSettings, files: list[str]) -> list[dict[int, int]]:
    """Gives the splits that the files state: for each store, by row. Collective."""
    stated = []
    for store in source.stores:
        found, sides = dist.on_master(lambda: _read(store, data, files))  # noqa: B023 (it is called at once)
        store.index.arrays |= found.arrays
        store.index.meta |= found.meta
        stated.append(sides)
    return stated


def _read(store: Store, data: DataSettings, files: list[str]) -> tuple[Index, dict[int, int]]:
    """What the store's index gains, and the stated splits. A packed copy has its boxes already."""
    index, gained = store.index, Index({}, {})
    if index.meta["kind"] not in ("files", "shards"):
        return gained, {}
    places = Places(index, data.exclude, data.encoding)
    names = strings(index.arrays["names"])
    finder = Finder(places, [normal(os.path.join(places.root, name)) for name in names], data.encoding)
    for file in files:
        finder.add_coco(file, range(len(names)))
    if not files:
        finder.find_all()
    if not finder.described:
        return gained, {}
    rows = np.arange(len(index))
    reading = read_described(finder, Source([store], [""], [0], rows, index.arrays["labels"], [], None))
    notes: dict[str, Any] = {
        "formats": sorted({described.format for described in finder.described.values()}),
        "notes": finder.notes + reading.notes,
        "problems": reading.problems,
        "category_ids": finder.category_ids,
        "image_ids": {
            names[row]: own.stated.image_id for row, own in finder.described.items() if own.stated.image_id is not None
        },
    }
    whole = Index({}, {"ends": index.arrays["ends"]})
    attach_boxes(whole, reading.by_row, notes)
    gained = Index(whole.meta, {key: values for key, values in whole.arrays.items() if key.startswith(BOX)})
    if index.arrays["is_val"].any():  # its folders or its list have said so
        return gained, {}
    sides, gained.meta["splits_from"] = stated_sides(finder)
    return gained, sides


def _divided(splits: Splits, stated: list[dict[int, int]]) -> Splits:
    """An image that a data set's files put into no split is neither trained on nor scored."""
    if not any(stated):
        return splits
    source, sides = splits.all, splits.sides()
    for store, own in zip(source.stores, stated):
        store.index.meta["test_is_val"] = choose_held_out(own.values()) == TEST
    roles = [{TEST: TEST, choose_held_out(own.values()): VAL, TRAIN: TRAIN} for own in stated]
    for index in range(len(source)):
        store, row = source.locate(index)
        if own := stated[number := source.stores.index(store)]:
            sides[index] = roles[number].get(own.get(row, UNUSED), UNUSED)
    return _from_sides(splits, sides)


def _from_sides(splits: Splits, sides: np.ndarray) -> Splits:
    """An image whose side is negative is dropped. A held-out split that is left alone is the data."""
    parts = [np.flatnonzero(sides == side) for side in (TRAIN, VAL, TEST, UNUSED)]
    whole = splits.all.subset(np.concatenate(parts))
    if not len(parts[0]):
        return dataclasses.replace(splits, train=whole, val=None, test=None, all=whole)
    train, val, test = map(splits.all.subset, parts[:3])
    return dataclasses.replace(splits, train=train, val=val or None, test=test or None, all=whole)
