"""Masks and annotations are not pictures to learn from. They lie beside their images, or in a folder of their own."""

import itertools
import re
from collections import defaultdict

from diptych.data.sources.layout.content import look_like_masks
from diptych.data.sources.layout.masks_beside import MAX_LOOKS, Masks, find_masks_beside
from diptych.data.sources.layout.pairing import Pairing, stem_of
from diptych.data.sources.layout.tree import Folder, Parts, common_depth, count_images
from diptych.data.sources.stores import Store
from diptych.data.sources.words import is_image_name, is_mask_name, is_plain_name, split_named


def find_masks(folders: list[Folder], store: Store) -> Masks:
    masks = Masks()
    find_masks_beside(folders, store, masks)
    _find_mask_folders(folders, store, masks)
    _doubt_parallel_folders(folders, store, masks)
    masks.doubts = {row: doubt for row, doubt in masks.doubts.items() if row not in masks.rows}
    return masks


def _find_mask_folders(folders: list[Folder], store: Store, masks: Masks) -> None:
    """Folders of one name get one verdict: train/masks/ and val/masks/, and also 01_GT/ and 02_GT/."""
    top = common_depth([folder.parts for folder in folders])
    neighbours: dict[Parts, set[str]] = defaultdict(set)  # with "" for loose images
    for folder in folders:
        for depth in range(top, len(folder.parts) + 1):
            neighbours[folder.parts[:depth]].add("".join(folder.parts[depth : depth + 1]))
    with_images = {parent for parent, names in neighbours.items() if any(map(is_images_folder, names))}
    # A class may be called mask, and hold an images/ and a masks/ like the other classes.
    data_sets = {parent for parent in with_images if any(map(is_mask_name, neighbours[parent]))}

    candidates: dict[str, dict[Folder, int]] = defaultdict(dict)  # by name: the folders under it, and its depth
    for folder in folders:
        for depth, name in enumerate(folder.parts[top:], top):
            unnamed = folder.parts[:depth] in with_images and not is_image_name(name) and split_named(name) is None
            if (is_mask_name(name) or unnamed) and folder.parts[: depth + 1] not in data_sets:
                candidates[re.sub(r"\d+", "*", name) if is_mask_name(name) else name][folder] = depth
                break
    suspects = {folder for inside in candidates.values() for folder in inside}
    if not suspects or len(suspects) == len(folders):
        return

    others = [folder for folder in folders if folder not in suspects]
    places = {folder.parts[:depth] for inside in candidates.values() for folder, depth in inside.items()}
    company = {parent: frozenset(map(_role, neighbours[parent])) - {"masks"} for parent in places}
    pairing, misses = Pairing(others, masks.rows), 0
    some_pictures = [row for row in others[0].rows if row not in masks.rows]
    for name, inside in sorted(candidates.items(), key=lambda item: -count_images(item[1])):
        pairs = pairing.pairs(inside)
        namesakes = sum(pairing.has_namesake(file) for folder in inside for file in folder.files)
        paired = 2 * max(len(pairs), namesakes) >= count_images(inside)
        parents = {folder.parts[:depth] for folder, depth in inside.items()}
        rows = [row for folder in inside for row in folder.rows if row not in masks.rows]
        is_masks = is_mask_name(name) and _neighbours_settle_it([company[parent] for parent in parents], paired)
        if rows and not is_masks and misses < MAX_LOOKS:
            pictures = [image for _, image in pairs] or some_pictures
            is_masks = look_like_masks(store, rows) and not look_like_masks(store, pictures)
            misses += not is_masks
            if paired:
                masks.doubts[rows[0]] = _doubt_about_folder(name, "are named like the other images")
        if is_masks:
            masks.rows.update(rows)
            masks.pairs += pairs


def _doubt_about_folder(name: str, reason: str) -> str:
    return f"{name}/ is read as pictures, although its files {reason}. If they are masks, give --exclude '{name}/*'."


def _doubt_parallel_folders(folders: list[Folder], store: Store, masks: Masks) -> None:
    """X/ and Y/ with the same names may be images and masks, or a class of photographs and one of drawings."""
    neighbours: dict[Parts, list[Folder]] = defaultdict(list)
    for folder in folders:
        if folder.parts and folder.rows[0] not in masks.rows:
            neighbours[folder.parts[:-1]].append(folder)
    for first, second in itertools.islice((pair for pair in neighbours.values() if len(pair) == 2), MAX_LOOKS):
        if len(first.rows) == len(second.rows) and set(map(stem_of, first.files)) == set(map(stem_of, second.files)):
            flat = [folder for folder in (first, second) if look_like_masks(store, folder.rows)]
            if len(flat) == 1:
                masks.doubts[flat[0].rows[0]] = _doubt_about_folder(flat[0].parts[-1], "look like masks")
                return


def is_images_folder(name: str) -> bool:
    return is_image_name(name) and is_plain_name(name)


def _role(name: str) -> str:
    if is_mask_name(name):
        return "masks"
    if is_images_folder(name):
        return "images"
    return "no class" if not name or is_image_name(name) or split_named(name) is not None else "perhaps a class"


def _neighbours_settle_it(company: list[frozenset[str]], paired: bool) -> bool:
    """masks/ beside images/ or beside train/ and test/ holds masks. Beside cap/ and helmet/ it may be a class."""
    roles = set[str]().union(*company)
    return roles == {"images"} or (paired and ("images" in roles or roles == {"no class"}))
