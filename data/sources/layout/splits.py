"""Which folders are splits."""

from collections.abc import Collection

import numpy as np

from diptych.data.sources.index import TEST, TRAIN, UNUSED, Index
from diptych.data.sources.layout.tree import Folder, children, common_depth, count_images
from diptych.data.sources.words import is_plain_name, splits_among

_SEARCH_DEPTH = 4  # levels below the top at which splits are looked for, as in bottle/train/ and bottle/test/


def find_splits(folders: list[Folder], has_labels: bool) -> list[Folder]:
    """Sets each folder's side, and returns those that lie beside the splits. Where the source `has_labels` of its own,
    a train/ alone says too little to leave anything out."""
    beside = [folder for folder in folders if folder.side == UNUSED]
    # An archive that is named after a held-out split is that split throughout.
    for group in [[folder for folder in folders if folder.side == side] for side in (None, TRAIN)]:
        beside += _split_group(group, has_labels)
    for folder in folders:
        folder.side = TRAIN if folder.side in (None, UNUSED) else folder.side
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
    """The split that serves as val: val if there is one, else dev, else test, else holdout."""
    return min(set(sides) - {TRAIN, UNUSED}, default=None)


def write_sides(index: Index, folders: list[Folder], beside: list[int]) -> None:
    """For a source that states no splits. The rows `beside` them are not trained on."""
    sides = index.arrays["is_val"] = np.full(len(index), TRAIN, np.int8)
    for folder in folders:
        if folder.side is not None and folder.side != TRAIN:
            sides[folder.rows] = folder.side
    sides[beside] = UNUSED
    if beside:
        index.note(
            f"In {index.meta['root']}, {len(beside):,} images such as {index.name(beside[0])} lie beside the splits, "
            "and are not trained on. To train on them too, give --include '*' and a pattern for just them."
        )
    held_out = choose_held_out([folder.side or TRAIN for folder in folders])
    if held_out is not None:
        index.meta["splits_from"] = _describe_splits(folders, held_out)


def mark_spare_folders(folders: list[Folder], sides: np.ndarray, kept: np.ndarray) -> None:
    """Those with no image in train or val."""
    is_used = (sides == TRAIN) | (sides == choose_held_out(np.unique(sides[kept]).tolist()))
    if not is_used[kept].all() and is_used[kept].any():
        for folder in folders:
            folder.is_spare = not is_used[folder.rows].any()


def _describe_splits(folders: list[Folder], held_out: int) -> str:
    """Where the splits come from, for the account."""
    names: dict[str, None] = {}
    for side in (TRAIN, held_out, TEST):
        for folder in folders:
            if folder.side == side and folder.split_depth is not None:
                names[f"{folder.parts[folder.split_depth]}/"] = None
    if any(folder.side == held_out and folder.split_depth is None for folder in folders):
        return "the files' names"
    return f"the folders {', '.join(list(names)[:4])}"
