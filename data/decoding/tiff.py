"""TIFF: any depth, any number of bands, and scenes too large to hold whole."""

import math
import warnings
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from diptych.data.decoding.formats import MAX_PIXELS, Unreadable, check_size, composite, to_hwc, upright

_GDAL_NODATA, _ORIENTATION = 42113, 274


def check_tiff(file: BinaryIO) -> None:
    with warnings.catch_warnings(action="ignore"), tifffile.TiffFile(file, name="image.tif") as tiff:
        _check_page(tiff.pages.first, tiff.filehandle.size)


def decode_tiff(file: BinaryIO) -> np.ndarray | None:
    """None for the colour spaces that Pillow converts better."""
    with warnings.catch_warnings(action="ignore"), tifffile.TiffFile(file, name="image.tif") as tiff:
        page = tiff.pages.first
        _check_page(page, tiff.filehandle.size)
        if page.photometric == PHOTOMETRIC.CIELAB:
            return None
        series = tiff.series[0]
        # Of a stack in depth or time, or of a document, take the first plane. Q is an axis that the file does not name.
        axes = "".join(axis for axis in series.axes if axis in "YXSCEQ")
        if axes == series.axes or set(axes) - set("YXS"):
            if math.prod(series.shape) > 4 * MAX_PIXELS:
                raise Unreadable(f"too large: a stack of shape {series.shape}")
            array = series.asarray(maxworkers=1)[tuple(slice(None) if axis in axes else 0 for axis in series.axes)]
        else:
            array, axes = page.asarray(maxworkers=1), page.axes
        if "Q" not in axes or array.ndim > 3:
            array = np.moveaxis(array, (axes.index("Y"), axes.index("X")), (0, 1))
            image_hwc = to_hwc(array.reshape(*array.shape[:2], -1), bands_last=True)
        else:
            image_hwc = to_hwc(array)
        check_size(*image_hwc.shape)
        return upright(_interpret(image_hwc, page), page.tags.valueof(_ORIENTATION, 1))


def first_page_shape(path: str) -> tuple[int, int, int]:
    with warnings.catch_warnings(action="ignore"), tifffile.TiffFile(path) as tiff:
        page = tiff.pages.first
        return page.imagelength, page.imagewidth, page.samplesperpixel


def read_bands(path: str, rows: int) -> Iterator[np.ndarray]:
    """The first page, as stored, `rows` rows at a time: a slide never has to fit in memory."""
    with tifffile.TiffFile(path) as tiff:
        page: Any = tiff.pages.first
        handle = tiff.filehandle
        planes, _, height, width, samples = page.shaped
        step_y, step_x = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, width)
        down, across = math.ceil(height / step_y), math.ceil(width / step_x)
        _check_segments(page, handle.size)
        check_size(rows + (0 if page.is_memmappable else step_y), width, planes * samples)
        if page.is_memmappable:
            whole = np.memmap(path, tiff.byteorder + page.dtype.char, "r", page.dataoffsets[0], page.shaped)[:, 0]
        for top in range(0, height, rows):
            top = max(0, min(top, height - rows))  # the last band overlaps the one before, to be full
            if page.is_memmappable:
                band = whole[:, top : top + rows]
            else:
                first, last = top // step_y, math.ceil(min(top + rows, height) / step_y)
                band = np.zeros((planes, (last - first) * step_y, across * step_x, samples), page.dtype)
                for plane, y, x in np.ndindex(planes, last - first, across):
                    number = (plane * down + first + y) * across + x
                    if page.databytecounts[number]:
                        handle.seek(page.dataoffsets[number])
                        data = handle.read(page.databytecounts[number])
                        piece = page.decode(data, number, jpegtables=page.jpegtables, jpegheader=page.jpegheader)[0][0]
                        band[plane, y * step_y :, x * step_x :][: piece.shape[0], : piece.shape[1]] = piece
                band = band[:, top - first * step_y :, :width][:, : min(rows, height)]
            band = band.transpose(1, 2, 0, 3).reshape(band.shape[1], width, -1)
            yield _interpret(to_hwc(band, bands_last=True), page)


def _check_page(page: Any, file_size: int) -> None:
    check_size(page.imagelength, page.imagewidth, page.samplesperpixel * page.imagedepth)
    _check_segments(page, file_size)


def _check_segments(page: Any, file_size: int) -> None:
    if page.is_tiled:
        check_size(page.tilelength, page.tilewidth, page.samplesperpixel * page.tiledepth)
    if page.dtype is None or page.dtype.kind not in "biuf":
        raise Unreadable(f"TIFF samples of type {page.dtype} are not supported")
    segments = list(zip(page.dataoffsets, page.databytecounts))
    if len(segments) < math.prod(page.chunked) or any(start + size > file_size for start, size in segments):
        raise Unreadable("truncated TIFF")


def _interpret(image_hwc: np.ndarray, page: Any) -> np.ndarray:
    """From stored samples to what they stand for."""
    eight_bit = image_hwc.dtype == np.uint8
    if page.photometric == PHOTOMETRIC.PALETTE and image_hwc.shape[2] == 1:
        colours = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
        return colours.astype(np.uint8)[image_hwc[..., 0] // (255 if page.bitspersample == 1 else 1)]
    if page.bitspersample in (2, 4):
        image_hwc = image_hwc * np.uint8(255 // (2**page.bitspersample - 1))
    white = 255 if eight_bit else 2**page.bitspersample - 1 if page.dtype.kind == "u" else 1
    if page.photometric == PHOTOMETRIC.MINISWHITE and page.dtype.kind in "bu":
        image_hwc = white - image_hwc
    elif page.photometric == PHOTOMETRIC.SEPARATED and image_hwc.shape[2] >= 4:
        paper_hwc = white - image_hwc[..., :4].astype(np.float32)
        return to_hwc(np.rint(paper_hwc[..., :3] * paper_hwc[..., 3:] / white).astype(image_hwc.dtype), True)
    elif page.photometric == PHOTOMETRIC.YCBCR and page.compression not in (COMPRESSION.JPEG, COMPRESSION.OJPEG):
        from PIL import Image

        return np.array(Image.frombytes("YCbCr", image_hwc.shape[1::-1], image_hwc.tobytes()).convert("RGB"))
    marked = page.extrasamples in ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
    # Writers mark a fourth band as alpha by default. In deep files believe them only if it looks like a mask.
    if marked and image_hwc.shape[2] in (2, 4) and (eight_bit or _looks_like_mask(image_hwc[..., -1], white)):
        return composite(image_hwc[..., :-1], image_hwc[..., -1:], page.extrasamples[0] == EXTRASAMPLE.ASSOCALPHA)
    if _GDAL_NODATA in page.tags and not eight_bit and (missing := image_hwc == page.nodata).any():
        return np.where(missing, np.float32("nan"), image_hwc)
    return image_hwc


def _looks_like_mask(band_hw: np.ndarray, white: int) -> bool:
    opaque = np.mean(band_hw == white)
    return bool(opaque > 0 and opaque + np.mean(band_hw == 0) > 0.5)
