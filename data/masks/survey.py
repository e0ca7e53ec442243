"""Reads every mask before a run, to find out what they mean. What stays ambiguous is refused with the flag for it."""

import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from diptych.configs.errors import UserError
from diptych.configs.sections import Size
from diptych.data.decoding.formats import Unreadable
from diptych.data.masks import orientation as turns
from diptych.data.masks.census import Census, Entry, refusing_unreadable, spread, take_census
from diptych.data.masks.legend import VOID, Legend, has_own_turn
from diptych.data.masks.naming import name_classes
from diptych.data.masks.values import read_values
from diptych.data.skipped import printable
from diptych.data.sources.source import Source

log = logging.getLogger("diptych")

MASK_FLAGS = ("void", "mask_values", "mask_orientation")  # in the order in which `survey_masks` takes them
_JUDGED = 40  # images, for what is decided by a look at some
_SHARES_FROM = 300  # images
_MOST_COMPARED = 12  # files of one image


def survey_masks(
    sides: Sequence[Source], void: str | None, mask_values: str | None = None, mask_orientation: str | None = None
) -> tuple[Legend, Size]:
    """The legend, and the typical size of an image. The other arguments are the flags. It says how the masks are read.
    Images without a mask are passed over."""
    census = take_census(sides)
    reading = read_values(census, void, mask_values)
    legend, origin = name_classes(census, reading, void, mask_values)
    if len(legend.codes) < 2:
        raise UserError("Apart from void, the masks have fewer than two values, so there is nothing to tell apart.")
    legend = replace(legend, clear_is_zero=True)
    _check_joins(census, legend, is_asked_for=mask_values == "objects")
    legend = replace(legend, drawn_on=mask_orientation or _find_orientation(census, legend))
    _describe(census, legend, reading.how, origin)
    height, width = np.median([_upright_shape(entries[0]) for entries in census.images], axis=0)
    return legend, (int(height), int(width))


def _upright_shape(entry: Entry) -> tuple[int, ...]:
    return entry.image_shape or entry.shape


def _check_joins(census: Census, legend: Legend, is_asked_for: bool) -> None:
    """An image's files must be parts of one mask, and not rival versions of it, as two people's are."""
    several = [entries for entries in census.images if len(entries) > 1]
    judged = spread(several, _JUDGED) if not is_asked_for else []
    clashes = [pair for entries in judged if (pair := _find_rivals(entries[:_MOST_COMPARED], legend))]
    if 3 * len(clashes) > len(judged):
        first, second = clashes[0]
        raise UserError(
            f"{printable(first.source.name(first.index))} has several masks that are not parts of one, but differ "
            f"about the same pixels: {first.name} and {second.name}. Leave out all but one kind with --exclude, or "
            "give --mask_values objects to learn all that any of them marks as one class."
        )


def _find_rivals(entries: list[Entry], legend: Legend) -> tuple[Entry, Entry] | None:
    with refusing_unreadable(entries[0].source, entries[0].index):
        layers = [(entry, legend.classes_of(entry.read())) for entry in entries]
    for (first, first_hw), (second, second_hw) in itertools.combinations(layers, 2):
        if first_hw.shape != second_hw.shape or np.array_equal(first_hw, second_hw):
            continue
        marks = [(layer_hw != legend.unmarked) & (layer_hw != VOID) for layer_hw in (first_hw, second_hw)]
        both_hw = marks[0] & marks[1]
        shared, (smaller, larger) = int(both_hw.sum()), sorted(int(mark_hw.sum()) for mark_hw in marks)
        is_nested, overlap = shared >= 0.95 * smaller, shared / max(1, smaller + larger - shared)
        if first.title != second.title and not legend.has_class_files:  # only strokes inside their filled classes fit
            agree = int(np.count_nonzero((first_hw == second_hw) & both_hw)) >= 0.95 * shared
            are_rivals = bool(smaller) and not (is_nested and agree and len(legend.codes) > 2)
        else:
            are_rivals = overlap > (0.8 if is_nested else 0.5)
        if are_rivals:
            return first, second
    return None


def _find_orientation(census: Census, legend: Legend) -> str:
    """The size of a mask tells it for an oblong image with a quarter turn, and the image's edges do for others."""
    by_size, open_ones = list[str](), list[list[Entry]]()
    for entries in census.images:
        entry = entries[0]
        if entry.turn == 1 or has_own_turn(*entry.source.locate_masks(entry.index)[0]):
            continue
        if turns.is_quarter_turn(entry.turn) and entry.shape[0] != entry.shape[1]:
            by_size.append(turns.UPRIGHT if entry.shape == entry.image_shape else turns.STORED)
        else:
            open_ones.append(entries)
    by_edges = []
    for entry, *_ in spread(open_ones, _JUDGED):
        with contextlib.suppress(Unreadable):
            image_hwc = entry.source.read(entry.index)
            verdict = turns.judge(image_hwc, legend.read(entry.source, entry.index, image_hwc.shape), entry.turn)
            by_edges += [] if verdict is None else [verdict]
    if not by_edges:
        return Counter(by_size).most_common(1)[0][0] if by_size else turns.UPRIGHT
    found = turns.agree_on(by_edges)
    if found is None and len(set(by_size)) == 1 and by_edges.count(by_size[0]) >= 0.75 * sum(map(bool, by_edges)):
        found = by_size[0]  # one tool made them all
    if found is None:
        entry = open_ones[0][0]
        raise UserError(
            f"{len(open_ones):,} images have an EXIF tag that turns or mirrors them, such as "
            f"{printable(entry.source.name(entry.index))}, and it is not plain which way their masks lie. Give "
            "--mask_orientation upright if they were drawn on the images as a photo viewer shows them, or "
            "--mask_orientation stored if on the pixels as stored. The check command shows either."
        )
    return found


def count_pixels(classes_hw: np.ndarray) -> np.ndarray:
    """By class number, up to VOID."""
    return np.bincount(classes_hw.ravel(), minlength=VOID + 1)


def _describe(census: Census, legend: Legend, how: str, origin: str) -> None:
    counts, sample = np.zeros(VOID + 1, np.int64), spread(census.images, _SHARES_FROM)
    for entry, *_ in sample:
        with refusing_unreadable(entry.source, entry.index):
            counts += count_pixels(legend.read(entry.source, entry.index, _upright_shape(entry)))
    about = "about " * (len(sample) < len(census.images))
    shares = [f"{name} ({about}{count / counts.sum():.1%})" for name, count in zip(legend.names, counts)]
    void = [*map(legend.name_of, legend.void), *legend.void_names, *["no data"] * census.has_gaps]
    how = "with a file for each class" if legend.has_class_files else how
    named = f", named by {origin}" if origin else ""
    lines = [f"Masks: read {how}. {len(shares)} classes{named}: {', '.join(shares)}."]
    lines[0] += f" Void: {', '.join(void) or 'none'}; see --void."
    if several := [entries for entries in census.images if len(entries) > 1]:
        example = " + ".join(entry.name for entry in several[0][:3])
        lines.append(f"{len(several):,} images have several mask files, which are joined, such as {example}.")
    if turned := sum(entries[0].turn != 1 for entries in census.images):
        where = "as stored, and are turned with them" if legend.drawn_on == turns.STORED else "upright"
        lines.append(f"{turned:,} images have an EXIF rotation. Their masks fit them {where}; see --mask_orientation.")
    for line in lines:
        log.info(printable(line))
