"""Reads every mask once, before a run, to find out what their values mean."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from diptych.configs.errors import UserError
from diptych.configs.sections import Size
from diptych.data.decoding.formats import Unreadable
from diptych.data.masks import legend as masks
from diptych.data.masks.legend import COLOUR, Legend
from diptych.data.skipped import printable
from diptych.data.sources.source import Source

log = logging.getLogger("diptych")

MOST_CLASSES = masks.VOID
MOST_CODES = 4096  # of a survey, which then stops
MEASURED_IMAGES = 2000  # of each side. A wrong size among the others shows in training, and that image is skipped
USUAL_VOID = 255
MANY_CLASSES = 40


@dataclass
class _Survey:
    pixels: Counter[int] = field(default_factory=Counter)  # by code
    sizes: list[tuple[int, ...]] = field(default_factory=list)
    lossy: str | None = None  # the name of a JPEG among the masks
    palette: dict[int, tuple[int, ...]] | None = None  # by index, if all masks agree on one


def survey_masks(sides: Sequence[Source], void: str | None) -> tuple[Legend, Size]:
    """The legend, and the typical size of an image. `void` is the flag. It says how the masks are read."""
    found = _survey(sides, by_index=True) or _survey(sides, by_index=False)
    assert found is not None
    legend = _choose_legend(found, void)
    _describe(legend, found)
    height, width = np.median(found.sizes, axis=0)
    return legend, (int(height), int(width))


def _survey(sides: Sequence[Source], by_index: bool) -> _Survey | None:
    """By index, None unless every mask has a palette, and no index has two colours."""
    found = _Survey(palette={} if by_index else None)
    for source, index, is_measured in _pairs(sides):
        try:
            paletted = masks.read_paletted(source, index) if by_index else None
            if by_index and paletted is None:
                return None
            codes_hw = masks.read_codes(source, index) if paletted is None else np.array(paletted)
        except Unreadable as error:
            raise UserError(
                printable(f"Cannot use {source.name(index)} with {source.mask_name(index)}: {error}. ")
                + "Save the mask again as a PNG, or leave the image out with --exclude."
            ) from None
        codes, counts = (array.tolist() for array in np.unique(codes_hw, return_counts=True))
        if paletted is not None and found.palette is not None:
            colours = paletted.getpalette() or []
            for code in codes:
                if found.palette.setdefault(code, colour := tuple(colours[3 * code : 3 * code + 3])) != colour:
                    return None
        if is_measured:
            _check_size(source, index, codes_hw.shape)
        if not found.lossy and masks.mask_format(source, index) == "JPEG":
            found.lossy = source.mask_name(index)
        found.pixels.update(dict(zip(codes, counts)))
        found.sizes.append(codes_hw.shape)
        if len(found.pixels) > MOST_CODES:
            break
    return found


def _pairs(sides: Sequence[Source]) -> Iterator[tuple[Source, int, bool]]:
    for source in sides:
        every = 1 + len(source) // MEASURED_IMAGES
        yield from ((source, index, index % every == 0) for index in range(len(source)))


def _check_size(source: Source, index: int, mask_shape: tuple[int, ...]) -> None:
    try:
        shape = source.read(index).shape
    except Unreadable:  # the run skips it, and says so
        return
    if shape[:2] != mask_shape:
        hint = " The image's EXIF tag may turn it." * (shape[:2] == mask_shape[::-1])
        raise UserError(
            printable(f"{source.name(index)}: {masks.describe_mismatch(source, index, mask_shape, shape)}.{hint} ")
            + "Save each mask at its image's size, or leave the image out with --exclude."
        )


def _choose_legend(found: _Survey, void: str | None) -> Legend:
    codes = sorted(found.pixels)
    if found.palette is None and _is_soft(found):
        return Legend([0, 255], [], is_soft=True)
    if found.lossy:
        raise UserError(
            f"{printable(found.lossy)} is a JPEG, whose compression has mixed the classes' values. Only black and "
            "white masks survive that. Export the masks again as PNG."
        )
    voids = _usual_void(codes) if void is None else _parse_void(void, codes)
    classes = [code for code in codes if code not in voids]
    if len(classes) > MOST_CLASSES or not all(0 <= code < 1 << 16 or code >= COLOUR for code in classes):
        raise UserError(
            f"The masks have {len(classes):,} or more values, and segment takes up to {MOST_CLASSES} classes, from 0 "
            "to 65,535. Give each class one value, and resize masks only by nearest neighbour."
        )
    if len(classes) < 2:
        raise UserError("Apart from void, the masks have fewer than two values, so there is nothing to tell apart.")
    palette = None
    if found.palette is not None:
        palette = [byte for index in range(256) for byte in found.palette.get(index) or (0, 0, 0)]
    return Legend(classes, voids, palette)


def _is_soft(found: _Survey) -> bool:
    """Nearly all pixels are almost black or almost white, and the other values are no classes' own."""
    if max(found.pixels) > 255 or min(found.pixels) < 0:
        return False
    extreme = sum(count for code, count in found.pixels.items() if not 32 <= code < 224)
    near_white = sum(200 <= code < 255 for code in found.pixels)
    is_blurred = max(found.pixels) >= 224 if found.lossy else near_white >= 3
    return is_blurred and extreme >= 0.9 * found.pixels.total()


def _usual_void(codes: list[int]) -> list[int]:
    """Negative values, and 255 beside classes that are numbered from the bottom. In 0, 128 and 255 it is a class."""
    others = [code for code in codes if code >= 0 and code != USUAL_VOID]
    are_numbered = len(others) >= 2 and others[-1] < max(64, 2 * len(others))
    return [code for code in codes if code < 0 or (code == USUAL_VOID and are_numbered)]


def _parse_void(text: str, codes: list[int]) -> list[int]:
    text = text.strip().lower()
    if text == "none":
        return []
    numbers = [int(number) for number in re.findall(r"-?\d+", text)]
    if re.fullmatch(r"#[0-9a-f]{6}", text):
        numbers = list(bytes.fromhex(text[1:]))
    elif not re.fullmatch(r"-?\d+|\d+([, ]+\d+){2}", text) or (len(numbers) == 3 and max(numbers) > 255):
        raise UserError(f"--void cannot be '{text}'. Give a value such as 255, a colour such as 224,224,192, or none.")
    code = numbers[0] if len(numbers) == 1 else masks.code_of(*numbers)
    if code not in codes:
        log.warning(f"No mask has the value of --void {text}.")
    return [code]


def _describe(legend: Legend, found: _Survey) -> None:
    if legend.is_soft:
        log.info("Masks: black and white with blurred edges. Values up to 127 are the class 0, the others 255.")
        return
    form = "palette indexes" if legend.palette else "colours" if legend.is_coloured else "grey values"
    shares = [f"{legend.name_of(code)} ({found.pixels[code] / found.pixels.total():.1%})" for code in legend.codes]
    void = ", ".join(map(legend.name_of, legend.void)) or "none"
    log.info(f"Masks: read by their {form}. {len(shares)} classes: {', '.join(shares)}. Void: {void}; see --void.")
    if len(shares) > MANY_CLASSES:
        log.warning("Each value is a class. If these values number objects instead, save the masks as 0 and 255.")
