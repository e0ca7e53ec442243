"""Which folders are splits."""

from collections.abc import Collection

import numpy as np

from diptych.data.sources.index import DEV, HOLDOUT, NO_SIDE, TEST, TRAIN, VAL, Index
from diptych.data.sources.layout.tree import Folder, children, common_depth, count_images
from diptych.data.sources.layout.words import is_plain_name, splits_among

_SEARCH_DEPTH = 4  # levels below the top at which splits are looked for, as in bottle/train/ and bottle/test/
_NAMES = {VAL: "val", DEV: "dev", TEST: "test", HOLDOUT: "eval"}


def find_splits(folders: list[Folder], has_labels: bool) -> list[Folder]:
    """Sets each folder's side, and returns those that lie beside the splits. Where the source `has_labels` of its own,
    a train/ alone says too little to leave anything out."""
    beside = []
    # An archive that is named after a held-out split is that split throughout.
    for group in [[folder for folder in folders if folder.side == side] for side in (None, TRAIN)]:
        beside += _split_group(group, has_labels)
    for folder in folders:
        folder.side = TRAIN if folder.side is None else folder.side
    return beside


def _split_group(folders: list[Folder], has_labels: bool) -> list[Folder]:
    depth = common_depth([folder.parts for folder in folders])
    named = children(folders, depth)
    sides = splits_among(named)
    if _are_splits(named, sides, folders, depth, has_labels):
        _assign(named, sides, depth)
        has_train = TRAIN in sides.values()
        return [folder for folder in folders if folder.split_depth is None and has_train]

    places = [place for inside in named.values() for place in _search(inside, depth + 1, _SEARCH_DEPTH)]
    if len(places) == 1 and 2 * count_images(places[0]) > count_images(folders):
        return [folder for folder in folders if folder.split_depth is None]  # the data set, and samples around it
    return [folder for place in places for folder in place if folder.split_depth is None]


def _are_splits(
    named: dict[str, list[Folder]], sides: dict[str, int], folders: list[Folder], depth: int, has_labels: bool
) -> bool:
    """`train` may be a vehicle, and `valid` or `test` a class too."""
    train = [folder for name, side in sides.items() if side == TRAIN for folder in named[name]]
    held_out = [folder for name, side in sides.items() if side != TRAIN for folder in named[name]]
    only_splits = len(train) + len(held_out) == len(folders)
    if (train and held_out) or (sides and only_splits):
        return True
    if train:
        return not has_labels and bool(children(train, depth + 1))
    others = named.keys() - sides.keys()
    mirrors_others = not others.isdisjoint(children(held_out, depth + 1))  # cat/, dog/ and val/cat/
    return bool(held_out) and (mirrors_others or all(map(is_plain_name, others)))


def _search(folders: list[Folder], depth: int, levels: int) -> list[list[Folder]]:
    """Marks the splits further down, and returns the folders of each place that has some."""
    if len(folders) < 2 or not levels:
        return []
    depth = max(depth, common_depth([folder.parts for folder in folders]))
    named = children(folders, depth)
    sides = splits_among(named)
    if TRAIN in sides.values() and len(set(sides.values())) > 1:
        _assign(named, sides, depth)
        return [folders]
    return [place for inside in named.values() for place in _search(inside, depth + 1, levels - 1)]


def _assign(named: dict[str, list[Folder]], sides: dict[str, int], depth: int) -> None:
    for name, side in sides.items():
        for folder in named[name]:
            folder.side = side
            folder.split_depth = depth


def choose_held_out(sides: Collection[int]) -> int | None:
    """val if there is one, else dev, else test. A test split is otherwise never touched."""
    return min(set(sides) - {TRAIN}, default=None)


def settle_sides(index: Index, sides: np.ndarray, kept: np.ndarray) -> int | None:
    """Writes the index's `is_val`, takes the unused splits out of `kept`, and returns the held-out side."""
    kept &= sides != NO_SIDE
    present = np.unique(sides[kept]).tolist()
    held_out = choose_held_out(present)
    for side in present:
        if side not in (TRAIN, held_out):
            rows = np.flatnonzero(kept & (sides == side))
            index.leave_out(len(rows), "image", describe_unused(side), index.name(rows[0]))
            kept[rows] = False
    if TRAIN in present and held_out in (TEST, HOLDOUT):
        index.note(f"{index.meta['root']} has no val split, so the {_NAMES[held_out]} split takes its place.")
    index.arrays["is_val"] = (sides != TRAIN).astype(np.int8)
    return held_out


def describe_unused(side: int) -> str:
    return f"in the {_NAMES[side]} split, as another is held out"


def describe_splits(folders: list[Folder], held_out: int | None) -> str:
    """Where the splits come from, for the account."""
    names: dict[str, None] = {}
    for side in (TRAIN, held_out):
        for folder in folders:
            if folder.side == side and folder.split_depth is not None:
                names[f"{folder.parts[folder.split_depth]}/"] = None
    if any(folder.side == held_out and folder.split_depth is None for folder in folders):
        return "the files' names"
    return f"the folders {', '.join(list(names)[:4])}"
