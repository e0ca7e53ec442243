"""Dividing images so that the classes are spread evenly and no group is parted. It depends on the data alone."""

import numpy as np

SPLIT_SEED = 0  # not --seed: runs that differ in their sample of labels must be scored on the same images
FOLDS = 5
FEW_IN_GROUPS = 0.05  # of the images. Up to here, groups change the split by images only where they must


def hold_out(labels: np.ndarray, groups: np.ndarray, fraction: float) -> np.ndarray:
    """A mask of about `fraction` of each class. Every class keeps a training image."""
    totals = np.bincount(labels)
    if (first := _first_of_rare_groups(groups)) is not None:
        wanted = np.minimum(np.maximum(np.round(totals * fraction), 1), totals - 1)
        held = (place_in_class(labels, SPLIT_SEED) < wanted[labels])[first]
        if np.isin(labels[held], labels[~held]).all():
            return held
    members = _members(groups)
    held, taken, spare = np.zeros(len(labels), dtype=bool), np.zeros_like(totals), None
    for group in np.random.default_rng(SPLIT_SEED).permutation(len(members)):
        images = members[group]
        present, counts = np.unique(labels[images], return_counts=True)
        if (taken[present] + counts >= totals[present]).any():
            continue
        before = taken[present] / totals[present] - fraction
        if np.square(before + counts / totals[present]).sum() < np.square(before).sum():
            held[images] = True
            taken[present] += counts
        elif spare is None or len(images) < len(spare):
            spare = images
    if not held.any() and spare is not None:  # every group overshoots the fraction
        held[spare] = True
    return held


def fold_masks(labels: np.ndarray, groups: np.ndarray, count: int = FOLDS) -> list[np.ndarray]:
    """The images that each of up to `count` folds scores. Empty if no class has images in two groups."""
    fold_n = np.empty(len(labels), np.int64)
    if (first := _first_of_rare_groups(groups)) is not None:
        fold_n[np.lexsort((place_in_class(labels, SPLIT_SEED), labels))] = np.arange(len(labels)) % count
        fold_n = fold_n[first]
    else:
        taken_fc = np.zeros((count, labels.max() + 1))
        for images in sorted(_members(groups), key=len, reverse=True):
            counts_c = np.bincount(labels[images], minlength=taken_fc.shape[1])
            fold = np.lexsort((taken_fc.sum(1), taken_fc @ counts_c))[0]  # the one with least of these classes
            fold_n[images] = fold
            taken_fc[fold] += counts_c
    masks = [fold_n == fold for fold in np.unique(fold_n)]
    return masks if any(np.isin(labels[mask], labels[~mask]).any() for mask in masks) else []


def stratified_sample(labels: np.ndarray, count: int) -> np.ndarray:
    """Sorted indices of `count` images, with the classes in proportion and each present if there is room."""
    place = place_in_class(labels, SPLIT_SEED) / np.bincount(labels)[labels]
    return np.sort(np.argsort(place, kind="stable")[:count])


def place_in_class(labels: np.ndarray, seed: int, first: np.ndarray | bool = False) -> np.ndarray:
    """Each image's position in a shuffle of its class. So a small sample is part of every larger one.

    The images of the mask `first` come before the others.
    """
    order = np.lexsort((np.random.default_rng(seed).permutation(len(labels)) - len(labels) * first, labels))
    place = np.empty(len(labels), dtype=np.int64)
    place[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return place


def _first_of_rare_groups(groups: np.ndarray) -> np.ndarray | None:
    """For each image, the first one of its group, which it then follows. None unless nearly all stand alone."""
    _, first_g, numbers = np.unique(groups, return_index=True, return_inverse=True)
    return first_g[numbers] if len(first_g) >= (1 - FEW_IN_GROUPS) * len(groups) else None


def _members(groups: np.ndarray) -> list[np.ndarray]:
    order = np.argsort(groups, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
