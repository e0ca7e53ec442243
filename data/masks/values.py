"""What the values in the masks stand for: classes, void, blends of classes, or the numbers of objects."""

import contextlib
import itertools
import logging
import re
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from diptych.configs.errors import UserError
from diptych.data.decoding.formats import Unreadable
from diptych.data.masks import blends
from diptych.data.masks.census import Census, Entry, spread
from diptych.data.masks.class_lists import as_listed
from diptych.data.masks.files import COLOUR, code_of
from diptych.data.masks.legend import VOID, Legend
from diptych.data.masks.objects import find_regions, number_objects

log = logging.getLogger("diptych")

CLASSES, OBJECTS = "classes", "objects"  # what --mask_values takes
MOST_CLASSES = VOID
WHITE = 255
_SUSPECTS = 12  # the files with the most values, in which blends are looked for
_LOW = 32  # values below this look black, and so are numbers rather than shades
_FIRM_AREA = 50  # pixels
_FALSE_RIMS = 0.14  # street scenes have 0.06, and 0.32 once resized
_JUDGED = 60  # files, for what is decided by a look at some


@dataclass
class Reading:
    """A legend without names, and what was learned on the way to it."""

    legend: Legend
    how: str  # completes "Masks: read ..."
    most_in_a_file: int  # classes, beside the background
    are_objects: bool = False
    void_name: str = ""  # if --void gives a name instead of a value


@dataclass(frozen=True)
class _Levels:
    codes: list[int] = field(default_factory=list)  # none if they cannot be told apart
    most_in_a_file: int = 0  # beside the background
    doubtful: int = 0  # how many of them may be only the flat tops of a few small, blurred objects


def read_values(census: Census, void: str | None, meaning: str | None) -> Reading:
    """`void` and `meaning` are the flags --void and --mask_values."""
    asked = None if void is None else _parse_void(void)
    given = None if isinstance(asked, str) else asked
    files = census.files
    suspects = sorted(files, key=lambda entry: (entry.is_lossy, len(entry.codes)), reverse=True)[:_SUSPECTS]
    suspects = [entry for entry in suspects if not entry.is_packed and (entry.is_lossy or len(entry.codes) > 4)]
    blended = next((entry for entry in suspects if blends.is_blended(entry.read())), None)
    reading = None
    if blended is None or (not blended.is_lossy and meaning is not None):
        reading = _read_crisp(census, given, meaning)
    elif not blended.is_lossy and np.ptp(blended.codes) < len(blended.codes):  # small objects fill no areas either
        with contextlib.suppress(UserError):
            reading = crisp if (crisp := _read_crisp(census, given, meaning)).are_objects else None
    if reading is None:
        assert blended is not None
        reading = _read_blended(files, blended, given, meaning)
    return replace(reading, void_name=asked if isinstance(asked, str) else "")


def _read_crisp(census: Census, given: list[int] | None, meaning: str | None) -> Reading:
    palette = census.palette()
    values = [set(entry.values(bool(palette))) for entry in census.files]
    codes = sorted(set().union(*values))
    is_packed = all(entry.is_packed for entry in census.files)
    for code in set(given or []) - set(codes) - census.no_data if not census.has_gaps else ():
        log.warning(f"No mask has the value of --void {Legend([code], []).name_of(code)}.")
    voids = given if given is not None else [] if is_packed else _usual_void(census, values, codes, meaning)
    classes = [code for code in codes if code not in voids]
    most = max(len(own - {0, *voids}) for own in values)

    are_objects = meaning == OBJECTS
    if meaning is None and not is_packed and most > 1 and 0 in classes:
        are_objects = _are_objects(census, bool(palette), voids, len(classes))
    mixes_whites = meaning is None and not is_packed and most == 1 and _mixes_whites(classes)
    if are_objects or mixes_whites:
        black_and_white = [0] * 3 + [WHITE] * 3 * 255 if palette else None
        legend = Legend([0, 1 if WHITE in voids else WHITE], voids, black_and_white, is_binary=True)
        how = "as objects, whatever their number" if are_objects else "as black and white, where white is also 1"
        return Reading(legend, how, 1, are_objects)

    if len(classes) > MOST_CLASSES or not all(0 <= code < 1 << 16 or code >= COLOUR for code in classes):
        raise UserError(
            f"The masks have {len(classes):,} or more values, and segment takes up to {MOST_CLASSES} classes, from 0 "
            "to 65,535. If the values number objects, give --mask_values objects. Else give each class one value, and "
            "resize masks only by nearest neighbour."
        )
    if meaning is None and not is_packed and not palette and len(classes) > 2:
        _refuse_two_scales(census.files, [own - {0, *voids} for own in values])
        _refuse_false_rims(census.files)
    legend = Legend(classes, voids, palette)
    form = "palette indexes" if palette else "colours" if codes and codes[-1] >= COLOUR else "grey values"
    return Reading(legend, f"by their {form}", most)


def _refuse_two_scales(files: list[Entry], marked: list[set[int]]) -> None:
    """0, 1 and 2 in some masks, and 0, 127 and 255 in the others."""
    low = [(entry, own) for entry, own in zip(files, marked) if own and max(own) < _LOW]
    high = [(entry, own) for entry, own in zip(files, marked) if own and min(own) >= _LOW]
    low_values, high_values = (set[int]().union(*(own for _, own in some)) for some in (low, high))
    if len(low) + len(high) == sum(map(bool, marked)) and 1 < len(low_values) == len(high_values) < _LOW / 2:
        raise UserError(
            f"Masks such as {low[0][0].name} have the values {sorted(low_values)}, and those such as {high[0][0].name} "
            "have as many others, so the same classes seem to be written in two ways. Save all masks in one of them, "
            "or give --mask_values classes if each value is a class of its own."
        )


def _refuse_false_rims(files: list[Entry]) -> None:
    masks = [entry.read().shown for entry in spread(files, _JUDGED)]
    if blends.share_of_false_rims([mask for mask in masks if mask.ndim == 2 and mask.dtype == np.uint8]) > _FALSE_RIMS:
        raise UserError(
            f"In masks such as {files[0].name}, classes are rimmed by those with the numbers in between, as after "
            "resizing with a smoothing filter. Resize the masks only by nearest neighbour, or give --mask_values "
            "classes if the rims are meant."
        )


def _mixes_whites(classes: list[int]) -> bool:
    """Where each file has just one of them, 1, 254, 255 and 65,535 are ways to write one class."""
    return len(classes) > 2 and set(classes) <= {0, 1, WHITE - 1, WHITE, 65535}


def _usual_void(census: Census, values: list[set[int]], codes: list[int], meaning: str | None) -> list[int]:
    """Negative values, the no-data value, and 255 beside classes that are numbered from the bottom. In 0, 128 and 255
    it is a class."""
    voids = {code for code in codes if code < 0}
    tagged = census.no_data.intersection(codes) - voids
    if len(set(codes) - voids - tagged) >= 2:  # else it is the background, or the only class
        if 0 in tagged:
            raise UserError(
                "The masks' no-data tag is 0, which GIS programs write both for the background and for unlabelled "
                "pixels. Give --void none if 0 is a class to be learned, or --void 0 if it is unlabelled."
            )
        voids |= tagged
    others = [code for code in codes if code not in voids and code != WHITE]
    are_numbered = len(others) >= 2 and others[-1] < min(WHITE - 1, max(64, 2 * len(others)))
    if WHITE in codes and are_numbered and _white_is_void(census.files, values, others, meaning):
        voids.add(WHITE)
    return sorted(voids)


def _white_is_void(files: list[Entry], values: list[set[int]], others: list[int], meaning: str | None) -> bool:
    """It is if it lies beside classes. If it never does, some masks are 0 and 255 where the others are 0 and 1."""
    marked = [own - {0} for own in values]
    beside = sum(WHITE in own and len(own) > 1 for own in marked)
    alone = [entry for entry, own in zip(files, values) if own == {0, WHITE}]
    without = [entry for entry, own in zip(files, marked) if own and WHITE not in own]
    if not alone or 4 * beside >= min(len(alone), len(without)):
        return True
    if meaning or (not beside and (others == [0, 1] or all(entry.title for entry in files))):
        return False
    raise UserError(
        f"{len(alone):,} masks have only 0 and 255, such as {alone[0].name}, and {len(without):,} number their classes "
        f"from 1, such as {without[0].name}. Give --void 255 if 255 is unlabelled, --void none if it is a class of its "
        "own, or --mask_values objects if all values but 0 are one class. Or leave out one kind with --exclude."
    )


def _are_objects(census: Census, by_index: bool, voids: list[int], value_count: int) -> bool:
    files = [entry for entry in census.files if entry.turn == 1] or census.files
    if value_count <= MOST_CLASSES and any(entry.class_list and entry.class_list["entries"] for entry in files):
        return False
    images = []
    for entry in spread(files, _JUDGED):
        with contextlib.suppress(Unreadable):  # the run skips that image, and says so
            image_hwc = entry.source.read(entry.index)
            if image_hwc.shape[:2] == entry.shape:
                images.append(find_regions(entry.read().codes(by_index), image_hwc, voids))
    if (verdict := number_objects(images, value_count)) is None:
        raise UserError(
            f"In masks such as {files[0].name}, each value covers one patch, and the patches look alike whatever their "
            "value. Give --mask_values objects if the values number objects of one kind, or --mask_values classes if "
            "each is a class."
        )
    return verdict


def _read_blended(files: list[Entry], example: Entry, given: list[int] | None, meaning: str | None) -> Reading:
    """By the values that fill areas exactly, as after resizing, unless more are found by allowing for JPEG's noise."""
    exact = _Levels() if example.is_lossy else _find_levels(files, noise=0)
    noisy = _find_levels(files, blends.NOISE)
    found = exact if exact.codes and len(exact.codes) >= len(noisy.codes) - noisy.doubtful else noisy
    levels = [] if found.doubtful else found.codes
    if (
        not levels
        and not example.is_lossy
        and all(blends.is_feathered(entry.read()) for entry in spread(files, _JUDGED))
    ):
        levels, found = [0, WHITE], _Levels(most_in_a_file=1)
    if example.class_list:
        levels = sorted({as_listed(example.class_list, code) for code in levels})

    is_white_thin = levels == [0] and any(WHITE - 2 * blends.NOISE <= max(entry.codes) <= WHITE for entry in files)
    if not given and (levels == [0, WHITE] or is_white_thin):
        legend = Legend([0, WHITE], [], is_soft=True)
        how = "as black and white with blurred edges, which are divided at half"
    else:
        voids = [
            level
            for level in levels
            if any(blends.distance(level, code) <= blends.NOISE for code in given or () if code >= 0)
        ]
        legend = Legend([code for code in levels if code not in voids], voids, is_blended=True)
        how = "by the nearest of the values that fill areas, as their edges are blurred"
    if 2 <= len(legend.codes) <= (2 if meaning == OBJECTS else MOST_CLASSES - len(legend.void)):
        seen = Counter[int]()
        for entry in [example, *spread(files, _SUSPECTS)]:
            seen.update(blends.count_codes(entry.read()))
        if blends.unexplained_share(seen, legend.codes + legend.void) <= 0.05:
            return Reading(legend, how, found.most_in_a_file)
    cause = "is a JPEG, whose compression has" if example.is_lossy else "has smooth edges, as after resizing. They have"
    raise UserError(
        f"{example.name} {cause} mixed the classes' values beyond telling them apart. Export the masks again as PNG, "
        "and resize them only by nearest neighbour."
    )


def _find_levels(files: list[Entry], noise: int) -> _Levels:
    areas, sightings, firm, most = Counter[int](), Counter[int](), set[int](), 0
    for entry in files:
        if not entry.is_lossy and entry.values(False) == [0, 1]:  # beside masks of 0 and 255
            continue
        file = entry.read()
        if file.shown.dtype != np.uint8 or (noise and blends.has_close_levels(file)):
            return _Levels()
        own = blends.find_levels(file, noise)
        areas.update(own)
        sightings.update(own.keys())
        firm.update(code for code, count in own.items() if count >= _FIRM_AREA or file.is_lossy or not noise)
        most = max(most, sum(blends.distance(code, 0) > noise for code in own))

    def is_firm(level: int) -> bool:
        near = [code for code in areas if blends.distance(code, level) <= noise]
        return not firm.isdisjoint(near) or 4 * sum(sightings[code] for code in near) >= len(files)

    levels = list(blends.merge_levels(areas, noise))
    if len(levels) > MOST_CLASSES:
        return _Levels()
    firm_levels = list(filter(is_firm, levels))
    doubtful = sum(blends.is_blend_of(code, firm_levels) for code in levels if code not in firm_levels)
    levels = sorted({blends.tidy(code) if noise else code for code in levels})
    gap = min(itertools.starmap(blends.distance, itertools.combinations(levels, 2)), default=WHITE)
    return _Levels(levels, most, doubtful) if gap >= (1.5 * noise or 8) else _Levels()


def _parse_void(text: str) -> list[int] | str:
    """Codes, or what may be the name of a class."""
    text = text.strip()
    if text.lower() == "none":
        return []
    numbers = [int(number) for number in re.findall(r"-?\d+", text)]
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        numbers = list(bytes.fromhex(text[1:]))
    elif not re.fullmatch(r"-?\d+|\d+([, ]+\d+){2}", text) or (len(numbers) == 3 and max(numbers) > 255):
        return text or " "
    return [numbers[0] if len(numbers) == 1 else code_of(*numbers)]
