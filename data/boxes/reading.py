"""From what the files state to boxes that fit their images. What cannot be right is left out, and named."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from diptych.data.boxes.finding import Described, Finder
from diptych.data.boxes.formats import StatedImage
from diptych.data.boxes.stored import STEPS, Boxes
from diptych.data.decoding.formats import Unreadable
from diptych.data.masks.orientation import Header, is_quarter_turn, read_header
from diptych.data.sources.source import Source
from diptych.data.sources.spelling import unify

OVERHANG = 0.02  # of a side. A box that overhangs by less, or by up to two pixels, is clipped without a word
SAME_PROPORTIONS = 0.02


class Problem(NamedTuple):
    file: str
    image: str
    text: str
    costs_image: bool  # the image's objects are then unknown


class Reading(NamedTuple):
    by_row: dict[int, Boxes]
    problems: list[Problem]
    notes: list[str]


def read_described(finder: Finder, source: Source) -> Reading:
    """`source` has the finder's images, in their order. One that is unreadable gets no boxes."""
    headers = {row: header for row in finder.described if (header := _header(source, row))}
    on_stored = _drawn_on_stored_pixels(finder.described, headers)
    by_row, problems, remarks = {}, [], Counter[str]()
    for row, header in sorted(headers.items()):
        _, path, stated = finder.described[row]
        file, image = finder.places.title(path or "."), finder.places.title(finder.images[row])
        try:
            corners_n4, remark = _place(stated, header, on_stored)
        except Unreadable as error:
            problems.append(Problem(file, image, f"{image} is left out, since {error}", True))
            continue
        remarks[remark] += bool(stated.boxes)
        assert header.shape
        by_row[row], faults = _sound_boxes(stated, corners_n4, header.shape)
        if stated.boxes and not by_row[row].names:  # it shows something, so it is no negative
            del by_row[row]
            faults[-1] += f", and with it {image}, which has no other box"
        problems += [Problem(file, image, fault, row not in by_row) for fault in faults]
    notes = [f"{count:,} images {remark}." for remark, count in remarks.items() if remark and count]
    counts = Counter(name for boxes in by_row.values() for name in boxes.names)
    spelled = unify((name for name, _ in counts.most_common()), [finder.category_ids])
    notes += [f"The class '{name}' is read as '{meant}'." for name, meant in spelled.items() if name != meant]
    by_row = {row: boxes._replace(names=[spelled[name] for name in boxes.names]) for row, boxes in by_row.items()}
    return Reading(by_row, problems, notes)


def _header(source: Source, index: int) -> Header | None:
    try:
        header = read_header(source, index)
        return header if header.shape else Header(source.read(index).shape[:2])
    except Unreadable:
        return None


def _drawn_on_stored_pixels(described: Mapping[int, Described], headers: Mapping[int, Header]) -> bool:
    """Some tools ignore the EXIF tag that turns a photograph. That shows in the size that they state."""
    votes = 0
    for row, header in headers.items():
        if is_quarter_turn(header.orientation) and (stated := described[row].stated.shape) and header.shape:
            votes += _are_alike(stated, header.shape[::-1]) - _are_alike(stated, header.shape)
    return votes > 0


def _place(stated: StatedImage, header: Header, on_stored: bool) -> tuple[np.ndarray, str]:
    """The corners in the upright image's pixels, and what had to be assumed. Raises Unreadable."""
    if stated.fault:
        raise Unreadable(stated.fault)
    assert header.shape
    corners_n4 = np.array([box.corners for box in stated.boxes], np.float64).reshape(-1, 4)
    shape, remark = header.shape, ""
    if is_quarter_turn(header.orientation):
        if stated.shape and not _are_alike(shape, shape[::-1]):
            on_stored = _are_alike(stated.shape, shape[::-1])
        shape = shape[::-1] if on_stored else shape
    if header.orientation != 1:
        drawn_on = "the pixels as they are stored, as the stated sizes show" if on_stored else "the upright picture"
        remark = f"are turned by an EXIF tag, and their boxes are taken to be drawn on {drawn_on}"

    sides = np.tile(shape[::-1], 2)
    if stated.in_shares:
        corners_n4 = corners_n4 * sides
    elif stated.boxes and stated.shape not in (None, shape):
        assert stated.shape
        stated_sides = np.tile(stated.shape[::-1], 2)
        if _fit(corners_n4, sides) and not _fit(corners_n4, stated_sides):
            remark = "have another size than their files state, and their boxes fit only the real one, which is used"
        elif _are_alike(stated.shape, shape):
            corners_n4 = corners_n4 * sides / stated_sides
            remark = "are larger or smaller than their files state, so their boxes are scaled with them"
        else:
            sizes = (f"{width}x{height}" for height, width in (shape, stated.shape))
            raise Unreadable("it is {} and the file states {}; correct the size or the boxes".format(*sizes))
    return _turned(corners_n4, header) if on_stored else corners_n4, remark


def _turned(corners_n4: np.ndarray, header: Header) -> np.ndarray:
    """As `upright` turns the pixels."""
    assert header.shape
    height, width = header.shape
    x1, y1, x2, y2 = corners_n4.T
    if is_quarter_turn(header.orientation):
        x1, y1, x2, y2 = y1, x1, y2, x2
    if header.orientation in (2, 3, 6, 7):
        x1, x2 = width - x2, width - x1
    if header.orientation in (3, 4, 7, 8):
        y1, y2 = height - y2, height - y1
    return np.stack([x1, y1, x2, y2], axis=1)


def _sound_boxes(stated: StatedImage, corners_n4: np.ndarray, shape: tuple[int, int]) -> tuple[Boxes, list[str]]:
    """Those that can be right, clipped to the image, and a clause for each that is not as it was stated."""
    sides = np.tile(shape[::-1], 2)
    clipped_n4 = np.rint(corners_n4.clip(0, sides) * STEPS) / STEPS
    overhangs_n = (np.abs(corners_n4 - clipped_n4) > np.maximum(2, OVERHANG * sides)).any(1)
    kept: dict[tuple, int] = {}
    faults = []
    for number, (box, corners, clipped) in enumerate(zip(stated.boxes, corners_n4.tolist(), clipped_n4.tolist())):
        if not all(map(math.isfinite, corners)):
            fault = "has a corner that is no number"
        elif corners[2] <= corners[0] or corners[3] <= corners[1]:
            fault = "has no area"
        elif clipped[2] <= clipped[0] or clipped[3] <= clipped[1]:
            fault = "lies outside its image"
        elif kept.setdefault((*clipped, box.name, box.kind), number) != number:
            fault = "repeats an earlier box"
        else:
            faults += [f"{box.place} ({box.name}) reaches beyond its image, and is clipped"] * bool(overhangs_n[number])
            continue
        faults.append(f"{box.place} ({box.name}) {fault}, and is left out")
    boxes = [stated.boxes[number] for number in kept.values()]
    kinds_n = np.array([box.kind for box in boxes], np.int64)
    return Boxes(clipped_n4[list(kept.values())], [box.name for box in boxes], kinds_n, shape), faults


def _fit(corners_n4: np.ndarray, sides: np.ndarray) -> bool:
    return bool((corners_n4 <= sides + np.maximum(2, OVERHANG * sides)).all())


def _are_alike(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """In their proportions."""
    return abs(math.log(one[0] * other[1] / (one[1] * other[0]))) <= SAME_PROPORTIONS
