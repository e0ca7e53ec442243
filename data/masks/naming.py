"""Gives a legend the names that the data has for its classes: the files' titles, or lists such as class_names.txt."""

import contextlib
import string
from collections import defaultdict
from dataclasses import replace

import numpy as np

from diptych.configs.errors import UserError
from diptych.data.decoding.formats import Unreadable
from diptych.data.masks.census import Census, Entry, spread
from diptych.data.masks.class_lists import fit_names, is_void_name, names_by_code
from diptych.data.masks.legend import Legend
from diptych.data.masks.objects import Region, differ_in_colour, find_regions
from diptych.data.masks.pictures import distinct_colour
from diptych.data.masks.values import CLASSES, MOST_CLASSES, OBJECTS, Reading
from diptych.data.skipped import printable
from diptych.data.sources.layout.class_lists import is_background

BACKGROUND = "background"
_JUDGED = 40  # images, and files of each


def name_classes(census: Census, reading: Reading, void: str | None, meaning: str | None) -> tuple[Legend, str]:
    """The legend, and where its names come from."""
    files, legend, origin = census.files, reading.legend, ""
    titles = sorted({entry.title for entry in files if entry.title})
    void_name = reading.void_name
    if reading.most_in_a_file <= 1 and meaning != OBJECTS and (classes := _classes_of_files(census, titles, meaning)):
        names = [BACKGROUND, *(name for name in classes if not is_background(name))]
        legend, origin = replace(_numbered(legend, names), has_class_files=True), "the masks' file or folder names"
        void_name = BACKGROUND if 0 in legend.void else void_name
    elif listed := [entry for entry in files if entry.class_list]:
        legend = _from_lists(files, listed, legend)
        origin = listed[0].class_list["file"] if listed[0].class_list and legend.class_names else ""
    if not legend.class_names and len(legend.codes) == 2 and legend.codes[0] == 0:
        if len(titles) == 1 and len(titles[0]) > 2 and all(entry.title for entry in files):
            legend, origin = replace(legend, class_names=[BACKGROUND, *titles]), "the masks' file or folder names"
        elif reading.are_objects:
            legend = replace(legend, class_names=[BACKGROUND, "object"])
    is_renumbered = legend.codes is not reading.legend.codes
    return _without_void_names(legend, void, void_name, is_renumbered), origin


def _classes_of_files(census: Census, titles: list[str], meaning: str | None) -> list[str]:
    """Where each file marks one thing: the classes that the files' names stand for, if they do."""
    files = census.files
    if len(titles) < 2 or 2 * sum(bool(entry.title) for entry in files) < len(files):
        return _numbers_as_classes(census, meaning) if len({entry.title for entry in files}) == 1 else []
    if untitled := next((entry for entry in files if not entry.title), None):
        raise UserError(
            printable(f"Most masks are named after a class, such as {' and '.join(titles[:2])}, but {untitled.name} ")
            + "is not. Rename such files, leave them out with --exclude, or give --mask_values objects if all masks "
            "mark one class."
        )
    if meaning is None and all(map(str.isdecimal, titles)) and all(len(entries) == 1 for entries in census.images):
        raise UserError(
            f"The masks lie in numbered folders, as {files[0].name} does, and no image has one in two of them. Give "
            "--mask_values classes if each folder is a class, or --mask_values objects if all mark the same."
        )
    if meaning is None and "".join(titles) == string.ascii_lowercase[: len(titles)]:
        raise UserError(
            f"The masks' names differ in a letter, as in {files[0].name}. Give --mask_values classes if each letter "
            "is a class, or --mask_values objects if the letters only count objects."
        )
    return sorted(titles, key=lambda title: (len(title) * title.isdecimal(), title))


def _numbers_as_classes(census: Census, meaning: str | None) -> list[str]:
    """7_1.png and 7_2.png are objects, unless some are empty, the first is often missing, or their colours differ."""
    files, several = census.files, [entries for entries in census.images if len(entries) > 1]
    numbers = sorted({entry.number for entry in files})
    if not several or numbers[0] < 0 or not 1 < len(numbers) <= (MOST_CLASSES if meaning else len(files) / 3):
        return []
    lack_first = sum(min(entry.number for entry in entries) != numbers[0] for entries in census.images)
    has_empty_files = any(entry.values(False) == [0] for entries in several for entry in entries)
    are_classes = meaning == CLASSES or has_empty_files or 4 * lack_first >= len(census.images)
    are_classes = are_classes or differ_in_colour(_regions_by_number(several))
    return [f"{files[0].title}{number}" for number in numbers] if are_classes else []


def _regions_by_number(images: list[list[Entry]]) -> list[Region]:
    regions = []
    for entries in spread(images, _JUDGED):
        with contextlib.suppress(Unreadable):  # the run skips that image, and says so
            image_hwc = entries[0].source.read(entries[0].index)
            for entry in entries[:_JUDGED]:
                brightness_hw = np.atleast_3d(entry.read().shown).max(axis=2)
                if brightness_hw.shape == image_hwc.shape[:2]:
                    codes_hw = (brightness_hw > brightness_hw.max() // 2) * (entry.number + 1)
                    regions += find_regions(codes_hw, image_hwc, void=[])
    return regions


def _numbered(legend: Legend, names: list[str]) -> Legend:
    """For classes that have no one value in the files. The masks that are written get a palette, to be visible."""
    if len(names) > MOST_CLASSES:
        raise UserError(f"The masks name {len(names):,} classes, and segment takes up to {MOST_CLASSES}.")
    palette = [0, 0, 0, *(byte for number in range(1, 256) for byte in distinct_colour(number))]
    return replace(legend, codes=list(range(len(names))), class_names=names, palette=palette, is_binary=False)


def _from_lists(files: list[Entry], listed: list[Entry], legend: Legend) -> Legend:
    by_index = bool(legend.palette)
    names_of: dict[int, dict[str, str]] = defaultdict(dict)  # by code, then without capitals
    unnamed: list[Entry] = [entry for entry in files if not entry.class_list]
    lists = {id(entry.class_list): entry.class_list for entry in listed if entry.class_list}
    for class_list in lists.values():
        if class_list["problem"]:
            raise UserError(
                printable(f"Cannot read the masks' classes from {class_list['file']}: {class_list['problem']}. ")
                + "Save it again as UTF-8 text, or remove it."
            )
    are_exact = not (legend.is_soft or legend.is_blended or legend.is_binary)
    for entry in listed:
        values = [code for code in entry.values(by_index) if code not in legend.void] if are_exact else legend.codes
        names = names_by_code(entry.class_list, entry.colours(by_index), legend.is_coloured, values)
        unnamed += [entry] * (not names.keys() >= set(values))
        for code, name in names.items():
            names_of[code].setdefault(name.casefold(), name)

    all_names = [name for own in names_of.values() for name in own]
    if len(all_names) == len(set(all_names)) == len(names_of):  # each value has one name, and each name one value
        names = {code: next(iter(own.values())) for code, own in names_of.items()}
        if len(names) < len(legend.codes):
            fitted = [fit_names(class_list, legend.codes) for class_list in lists.values()]
            if any(other != fitted[0] for other in fitted):
                raise _lists_differ(listed[0])
            names = fitted[0] if fitted[0].items() >= names.items() and fitted[0] else names
        own_names = [names.get(code) or legend.name_of(code) for code in legend.codes]
        return replace(legend, class_names=own_names) if names and len(set(own_names)) == len(own_names) else legend

    if unnamed or not are_exact:
        raise _lists_differ((unnamed or listed)[0])
    spellings = {key: name for own in reversed(names_of.values()) for key, name in own.items()}
    backgrounds = [name for name in spellings.values() if is_background(name)]
    others = sorted(name for name in spellings.values() if not is_background(name))
    renumbered = _numbered(legend, backgrounds[:1] + others)
    return renumbered if by_index else replace(renumbered, palette=None)


def _lists_differ(example: Entry) -> UserError:
    return UserError(
        "The lists of classes beside the masks number the classes differently, and none says what each value of "
        f"{example.name} is. Give each mask a list that starts with the background, or one list to all."
    )


def _without_void_names(legend: Legend, void: str | None, asked_name: str, is_renumbered: bool) -> Legend:
    """A class that is called void or ignore is void, unless --void says otherwise."""
    if asked_name and asked_name.casefold() not in map(str.casefold, legend.class_names):
        raise UserError(
            f"--void cannot be '{asked_name}'. Give a value such as 255, a colour such as 224,224,192, the name of a "
            "class, or none."
        )
    chosen = [
        name
        for name in legend.class_names
        if name.casefold() == asked_name.casefold() or (void is None and is_void_name(name))
    ]
    if not chosen or (void is None and len(legend.codes) - len(chosen) < 2):
        return legend
    kept = {code: name for code, name in zip(legend.codes, legend.class_names) if name not in chosen}
    # Their values are void too, in masks without a list. Not so where each file numbers the classes in its own way.
    void_codes = legend.void + [code for code in legend.codes if code not in kept and not is_renumbered]
    return replace(legend, codes=list(kept), class_names=list(kept.values()), void=void_codes, void_names=chosen)
