"""Which of a TIFF's pages make the image, and which library decodes them."""

import io
import math
import warnings
from functools import partial
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from diptych.data.decoding.formats import Unreadable, as_pixels, check_bytes, check_size, upright
from diptych.data.decoding.readings import interpreted, other_readings
from diptych.data.decoding.stacks import FIRST_FRAME, Finish, from_planes, from_unnamed_axes
from diptych.data.decoding.tiff.checks import (
    JPEG_2000_COMPRESSIONS,
    check_chain,
    check_declared_planes,
    check_page,
    check_segments,
    check_streams,
)
from diptych.data.decoding.tiff.colours import JPEG_COMPRESSIONS, interpret, no_data_value

MAX_PAGES_AS_BANDS = 16  # more pages than this, with nothing to say what they are, are a film or a volume
_ORIENTATION = 274
_IMAGE_AXES = "YXSCE"  # tifffile's letters for rows, columns, a pixel's samples, channels and wavelengths
_OTHER_FILES = "the OME metadata puts further channels in other files, and only this file's are read"
_EVERY_PLANE = "all planes are taken as bands, since their number is that of --channels"
_CUT = "the last page points past the end of the file. If pages are missing, copy the file again"
_ZEROED = "the channels that the OME metadata puts in other files are left at zero, to fill --channels"


def decode_tiff(data: bytes) -> np.ndarray:
    if check_chain(io.BytesIO(data)):
        return _decode_pages(data)
    with warnings.catch_warnings(action="ignore"), tifffile.TiffFile(io.BytesIO(data), name="image.tif") as tiff:
        if tiff.is_imagej or tiff.is_ome or tiff.is_shaped:  # their writers end the chain, so pages are lost
            raise Unreadable("truncated TIFF: it ends before its last page")
    return interpreted(_decode_pages(data), _CUT)  # some writers leave a stray pointer after the only page


def _decode_pages(data: bytes, every_plane: bool = False) -> np.ndarray:
    # From a stream, tifffile opens none of the other files that OME metadata may name.
    with warnings.catch_warnings(action="ignore"), tifffile.TiffFile(io.BytesIO(data), name="image.tif") as tiff:
        series = _choose_series(tiff)
        page = series.keyframe
        page.nodata = no_data_value(page) or 0  # tifffile fills the tiles that a sparse file leaves out with this
        orientation = page.tags.valueof(_ORIENTATION, 1)

        def finish(samples_hwc: np.ndarray) -> np.ndarray:
            return interpret(upright(samples_hwc, orientation), page)

        if _needs_libtiff(page):
            image_hwc = upright(_decode_with_libtiff(data, page), orientation)
            return interpreted(image_hwc, FIRST_FRAME) if series.size > page.size else image_hwc
        if "Y" not in series.axes or "X" not in series.axes:  # one row or one column
            return finish(_to_hwc(_read_page(page), page.axes))
        if series.kind == "ome" and any(each is None for each in series.pages):
            return _read_part_of_set(series, finish)
        if every_plane:
            return interpreted(finish(_to_hwc(_read_all(series), series.axes)), _EVERY_PLANE)
        image_hwc = _read_series(series, finish)
        # Writers often call channels slices or frames. A channel count that takes every plane overrides them.
        planes = series.size // math.prod(_sizes_along(series, "YX"))
        if planes in (3, page.samplesperpixel, image_hwc.shape[2]) or planes in other_readings(image_hwc):
            return image_hwc
        return interpreted(image_hwc, others={planes: partial(_decode_pages, data, every_plane=True)})


def _choose_series(tiff: Any) -> Any:
    """The first run of pages that is not a thumbnail."""
    check_page(tiff.pages.first)
    check_declared_planes(tiff)
    series = next((each for each in tiff.series if not each.keyframe.is_reduced), tiff.series[0])
    if series.keyframe is not tiff.pages.first:
        check_page(series.keyframe)
    return _join_pages(tiff, series)


def _join_pages(tiff: Any, series: Any) -> Any:
    """Pages that were written one at a time each count as a series. Those of one shape belong together."""
    alike = [each for each in tiff.series if each.shape == each.keyframe.shape == series.shape]
    pages = [each.keyframe for each in alike if each.keyframe.hash == series.keyframe.hash]
    if len(pages) < 2:
        return series
    # In OME and vendors' files each series is an image of its own, such as a well.
    axis = "I" if series.kind == "shaped" else "R"
    return tifffile.TiffPageSeries(pages, (len(pages), *series.shape), series.dtype, axis + series.axes)


def _read_series(series: Any, finish: Finish) -> np.ndarray:
    extra = "".join(axis for axis, size in zip(series.axes, series.shape) if axis not in _IMAGE_AXES and size > 1)
    is_grey = math.prod(_sizes_along(series, extra + "YX")) == series.size
    if is_grey and set(extra) == {"Q"}:  # an axis of an array that was saved without names
        return from_unnamed_axes(_read_all(series), finish)
    if is_grey and extra == "I" and series.shape[0] <= MAX_PAGES_AS_BANDS and _may_be_channel(series.keyframe):
        return from_planes(_to_hwc(_read_all(series), series.axes), finish)
    image_hwc = finish(_read_first_frame(series))
    return interpreted(image_hwc, FIRST_FRAME) if extra else image_hwc


def _sizes_along(series: Any, axes: str) -> list[int]:
    return [size for axis, size in zip(series.axes, series.shape) if axis in axes]


def _may_be_channel(page: Any) -> bool:
    return page.bitspersample != 1 and page.photometric != PHOTOMETRIC.PALETTE


def _read_first_frame(series: Any) -> np.ndarray:
    """Every channel, at the first step along all other axes."""
    page = series.keyframe
    kept = "".join(axis for axis in series.axes if axis in _IMAGE_AXES)
    if math.prod(_sizes_along(series, kept)) == page.size and set(page.axes) <= set(kept):
        return _to_hwc(_read_page(page), page.axes)
    return _to_hwc(_read_all(series)[tuple(slice(None) if axis in kept else 0 for axis in series.axes)], kept)


def _read_part_of_set(series: Any, finish: Finish) -> np.ndarray:
    """An OME-TIFF whose other planes lie in other files: the channels of the first frame that it holds itself."""
    page = series.keyframe
    axes, shape = series.axes[: -page.ndim], series.shape[: -page.ndim]
    held = [(np.unravel_index(number, shape), each) for number, each in enumerate(series.pages) if each is not None]
    frames: dict[tuple[int, ...], dict[int, Any]] = {}
    for place, each in held:
        frame = tuple(int(at) for axis, at in zip(axes, place) if axis != "C")
        frames.setdefault(frame, {})[int(place[axes.index("C")]) if "C" in axes else 0] = each
    channels = next(iter(frames.values()))
    check_size(page.imagelength, page.imagewidth, len(channels) * page.samplesperpixel)
    planes = {channel: _to_hwc(_read_page(each), page.axes) for channel, each in channels.items()}
    image_hwc = interpreted(finish(np.dstack(list(planes.values()))), FIRST_FRAME if len(frames) > 1 else "")
    declared = shape[axes.index("C")] if "C" in axes else 1
    if declared == len(planes):
        return image_hwc

    def with_zeros() -> np.ndarray:
        """For models that were trained on such files at their declared channel count."""
        blank_hwc = np.zeros_like(next(iter(planes.values())))
        return interpreted(finish(np.dstack([planes.get(channel, blank_hwc) for channel in range(declared)])), _ZEROED)

    count = declared * page.samplesperpixel
    return interpreted(image_hwc, _OTHER_FILES, {} if count == 3 else {count: with_zeros})


def _read_page(page: Any) -> np.ndarray:
    check_segments(page)
    check_streams(page)
    return page.asarray(maxworkers=1)


def _read_all(series: Any) -> np.ndarray:
    page = series.keyframe
    check_bytes(series.nbytes, page.parent.filehandle.size, f"a stack of shape {series.shape}")
    if series.dataoffset is None:  # else the planes lie in one block, and may have no pages of their own
        for each in series.pages:
            if each is not None:
                check_segments(each)
                check_streams(each)
    return series.asarray(maxworkers=1)


def _to_hwc(array: np.ndarray, axes: str) -> np.ndarray:
    array = np.moveaxis(array, (axes.index("Y"), axes.index("X")), (0, 1))
    check_size(array.shape[0], array.shape[1], math.prod(array.shape[2:]))
    return as_pixels(array.reshape(*array.shape[:2], -1))


def _needs_libtiff(page: Any) -> bool:
    if page.photometric in (PHOTOMETRIC.LOGL, PHOTOMETRIC.LOGLUV):
        return True
    if page.compression in (COMPRESSION.OJPEG, COMPRESSION.THUNDERSCAN, COMPRESSION.NEXT):
        return True
    is_plain = page.compression not in (*JPEG_COMPRESSIONS, *JPEG_2000_COMPRESSIONS)
    return page.photometric == PHOTOMETRIC.YCBCR and page.bitspersample == 8 and (is_plain or page.shaped[0] > 1)


def _decode_with_libtiff(data: bytes, page: Any) -> np.ndarray:
    """8-bit grey or RGB as stored, for the old codings and colour spaces that tifffile lacks."""
    check_streams(page)
    rgba_hwc = imagecodecs.tiff_decode(data, index=page.index, asrgb=True)
    # libtiff does the flips of an orientation but not its turn, so they are taken back.
    flips = {2: 2, 3: 3, 4: 4, 6: 2, 7: 3, 8: 4}.get(page.tags.valueof(_ORIENTATION, 1), 1)
    is_grey = page.samplesperpixel == 1 and page.photometric != PHOTOMETRIC.PALETTE
    return upright(rgba_hwc[..., : 1 if is_grey else 3], flips)
