"""An image that several of the data paths name counts once."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from diptych.configs.errors import UserError
from diptych.data.sources.index import Index, strings
from diptych.data.sources.source import Source
from diptych.data.sources.tables.repeated_rows import describe_crossing
from diptych.data.sources.values.table import Targets


def merge_repeats(whole: Source, sides: np.ndarray, titles: Sequence[str]) -> np.ndarray:
    """A mask of the images to keep. These get the label, group and side of their repeats, in `whole` and `sides`.
    `whole` has all rows of its stores in their order, and `titles` names each store."""
    kept, has_mask = np.ones(len(whole), bool), whole.has_mask()
    indexes = [store.index for store in whole.stores]
    store_of = np.repeat(np.arange(len(indexes)), [len(index) for index in indexes])
    states_split = np.array([bool(index.meta.get("splits_from")) for index in indexes])[store_of]
    by_folder = np.array([index.meta.get("labels_from") == "folder names" for index in indexes])[store_of]
    crossing = []
    for path, rows in _find_repeats(indexes):
        labelled = [row for row in rows if whole.labels[row] >= 0]
        labelled = [row for row in labelled if not by_folder[row]] or labelled[:1]
        masked = [row for row in rows if has_mask[row]]
        for row in labelled[1:]:
            if whole.labels[row] != whole.labels[labelled[0]]:
                one, other = (
                    f"'{whole.classes[whole.labels[n]]}' in {titles[store_of[n]]}" for n in (labelled[0], row)
                )
                raise UserError(f"{path} has the label {one} and {other}. Give each image one label.")
        if len({_mask_paths(whole, row) for row in masked}) > 1:
            lists = " and ".join(titles[store_of[row]] for row in masked)
            raise UserError(f"{path} has different masks in {lists}. To join them, put their rows into one list.")
        stated_sides = {sides[row] for row in rows if states_split[row]} or {sides[rows[0]]}
        side = min(stated_sides)  # an image that is trained on cannot be scored
        keeper = min(masked or rows, key=lambda row: sides[row] != side)
        kept[rows], kept[keeper], sides[keeper] = False, True, side
        whole.labels[keeper] = whole.labels[labelled[0]] if labelled else -1
        if whole.targets is not None:
            _merge_targets(whole.targets, rows, keeper, path, [titles[store_of[row]] for row in rows])
        if whole.groups is not None:
            whole.groups[keeper] = next((whole.groups[row] for row in rows if whole.groups[row] >= 0), -1)
        if whole.picked is not None:
            whole.picked[keeper] = whole.picked[rows].any()
        crossing += [path] * (len(stated_sides) > 1)
    if not kept.all():
        reason = "with an image that another of the data paths names too"
        indexes[0].leave_out(int((~kept).sum()), "row", reason, whole.name(int(np.argmin(kept))))
    if crossing:
        indexes[0].note(describe_crossing(len(crossing), crossing[0]))
    return kept


def _merge_targets(targets: Targets, rows: list[int], keeper: int, path: str, titles: list[str]) -> None:
    """One list may know what another leaves unknown."""
    lowest_k, highest_k = (extreme.reduce(targets.values_nk[rows]) for extreme in (np.fmin, np.fmax))
    if (differs_k := lowest_k < highest_k).any():
        name = targets.names[differs_k.argmax()]
        raise UserError(f"{' and '.join(titles)} differ on '{name}' for {path}. Keep the image in one of them.")
    targets.values_nk[keeper], targets.lists_all_n[keeper] = highest_k, targets.lists_all_n[rows].any()


def _find_repeats(indexes: Sequence[Index]) -> Iterator[tuple[str, list[int]]]:
    """Each file that is named more than once, and its rows. Only the paths of files with equal names are resolved."""
    starts = np.cumsum([0, *map(len, indexes)])
    loose = [number for number, index in enumerate(indexes) if index.meta["kind"] == "files"]
    if len(loose) < 2:
        return
    hashes = {
        n: np.array([hash(name.rpartition("/")[2]) for name in strings(indexes[n].arrays["names"])], np.int64)
        for n in loose
    }
    values, counts = np.unique(np.concatenate([np.unique(own) for own in hashes.values()]), return_counts=True)
    real_folder, rows_of = cache(os.path.realpath), defaultdict(list)
    for number, own in hashes.items():
        index, start = indexes[number], int(starts[number])
        for row in np.flatnonzero(np.isin(own, values[counts > 1])).tolist():
            folder, file = os.path.split(os.path.join(index.meta["root"], index.name(row)))
            rows_of[os.path.join(real_folder(folder), file)].append(start + row)
    yield from ((path, rows) for path, rows in rows_of.items() if len(rows) > 1)


def _mask_paths(source: Source, row: int) -> frozenset[str]:
    places = source.locate_masks(row)
    return frozenset(os.path.realpath(os.path.join(store.root, store.index.name(at))) for store, at in places)
