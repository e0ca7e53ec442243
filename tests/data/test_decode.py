"""A file of each kind, and the pixels that it must give."""

import io
import struct
import time
import zlib

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from diptych.data.decoding.decode import decode
from diptych.data.decoding.formats import Unreadable
from diptych.data.pixels import PixelFormat, measure
from diptych.data.sources.opening import open_data

Y, X = np.mgrid[:24, :32]
RGB = np.dstack([X * 7, Y * 10, 230 - 3 * (X + Y)]).astype(np.uint8)
GREY, DEEP = RGB[..., :1], RGB.astype(np.uint16) * 16 + 5
BANDS = (np.arange(13) * 300 + DEEP[..., :1]).astype(np.uint16)
SIGNED, FLOAT = DEEP[..., :1].astype(np.int16) - 1000, (GREY / 100 - 1).astype(np.float32)
LEFT = (X < 16)[..., None]


def pillow(pixels, kind, mode=None, **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels.squeeze())
    (image.convert(mode) if mode else image).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def tiff(pixels, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels.squeeze(), **options)
    return file.getvalue()


def npy(pixels):
    np.save(file := io.BytesIO(), pixels)
    return file.getvalue()


def opencv(pixels, suffix):
    return cv2.imencode(suffix, pixels[..., ::-1])[1].tobytes()


def palette(**options):
    image = Image.fromarray(LEFT[..., 0].astype(np.uint8))
    image.putpalette([200, 10, 10, 0, 0, 250])
    return pillow(image, **options)


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


RGBA = np.dstack([RGB, LEFT * np.uint8(255)])
# name: (the file, its pixels, the error that lossy coding may make)
KINDS = {
    "jpeg": (pillow(RGB, "JPEG", quality=98, subsampling=0), RGB, 4),
    "progressive jpeg": (pillow(RGB, "JPEG", quality=98, subsampling=0, progressive=True), RGB, 4),
    "grey jpeg": (pillow(GREY, "JPEG", quality=98), GREY, 2),
    "cmyk jpeg": (pillow(RGB, "JPEG", "CMYK", quality=98), RGB, 4),
    "malformed exif": (pillow(RGB, "JPEG", quality=98, subsampling=0, exif=b"Exif\0\0II*\0\xff\xff\xff\x7f"), RGB, 4),
    "png": (pillow(RGB, "PNG"), RGB, 0),
    "1-bit png": (pillow(LEFT, "PNG"), LEFT * np.uint8(255), 0),
    "16-bit grey png": (pillow(DEEP[..., :1], "PNG"), DEEP[..., :1], 0),
    "16-bit colour png": (opencv(DEEP, ".png"), DEEP, 0),
    "alpha png": (pillow(RGBA, "PNG"), np.where(LEFT, RGB, 255), 0),
    "grey alpha png": (pillow(RGBA[..., [0, 3]], "PNG"), np.where(LEFT, GREY, 255), 0),
    "palette png": (palette(kind="PNG"), np.where(LEFT, [0, 0, 250], [200, 10, 10]).astype(np.uint8), 0),
    "clear palette png": (palette(kind="PNG", transparency=0), np.where(LEFT, [0, 0, 250], 255).astype(np.uint8), 0),
    "clear gif": (palette(kind="GIF", transparency=0), np.where(LEFT, [0, 0, 250], 255).astype(np.uint8), 0),
    "webp": (pillow(RGB, "WEBP", lossless=True), RGB, 0),
    "alpha webp": (pillow(RGBA, "WEBP", lossless=True, exact=True), np.where(LEFT, RGB, 255), 0),
    "bmp": (pillow(RGB, "BMP"), RGB, 0),
    "ppm": (pillow(RGB, "PPM"), RGB, 0),
    "16-bit ppm": (opencv(DEEP, ".ppm"), DEEP, 0),
    "16-bit pgm": (opencv(DEEP[..., :1], ".pgm"), DEEP[..., :1], 0),
    "lzw tiff": (pillow(RGB, "TIFF", compression="tiff_lzw"), RGB, 0),
    "cmyk tiff": (pillow(RGB, "TIFF", "CMYK"), RGB, 0),
    "alpha tiff": (pillow(RGBA, "TIFF"), np.where(LEFT, RGB, 255), 0),
    "white-is-zero tiff": (tiff(GREY, photometric="miniswhite"), 255 - GREY, 0),
    "big-endian tiff": (tiff(DEEP, byteorder=">"), DEEP, 0),
    "signed tiff": (tiff(SIGNED), SIGNED, 0),
    "float tiff": (tiff(FLOAT, compression="zlib"), FLOAT, 0),
    "13-band tiff": (tiff(BANDS, photometric="minisblack", planarconfig="contig", tile=(16, 16)), BANDS, 0),
    "planar tiff": (tiff(BANDS.transpose(2, 0, 1), photometric="minisblack", planarconfig="separate"), BANDS, 0),
    "npy": (npy(RGB), RGB, 0),
    "bands-first npy": (npy(BANDS.transpose(2, 0, 1)), BANDS, 0),
    "double npy": (npy(FLOAT[..., 0].astype(float)), FLOAT, 0),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_file_gives_its_pixels_at_their_depth(kind):
    content, expected, error = KINDS[kind]
    image = decode(content)
    assert (image.shape, image.dtype) == (expected.shape, expected.dtype)
    assert np.abs(image.astype(float) - expected).max() <= error


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_come_upright(kind, orientation):
    content = pillow(RGB, kind, exif=exif(orientation))
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    np.testing.assert_allclose(decode(content).astype(int), expected, atol=2)


@pytest.mark.parametrize("kind", ["jpeg", "progressive jpeg", "png", "webp", "bmp", "13-band tiff", "npy"])
def test_a_cut_file_is_unreadable(kind):
    content = KINDS[kind][0]
    for length in (0, 10, len(content) * 3 // 4):
        with pytest.raises(Unreadable):
            decode(content[:length])


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(list(KINDS)), st.floats(0, 2), st.lists(st.tuples(st.floats(0, 1), st.integers(0, 255)), max_size=5)
)
def test_an_altered_file_is_read_or_has_a_reason(kind, kept, edits):
    content = bytearray(KINDS[kind][0])
    for place, value in edits:
        content[int(place**3 * (len(content) - 1))] = value  # mostly in the header
    try:
        image = PixelFormat(3, None).convert(decode(bytes(content[: int(kept * len(content))]), 16))
    except Unreadable as error:
        assert str(error)
    else:
        assert image.shape[2] == 3 and image.size and np.isfinite(image).all()


def test_a_200_megapixel_photo_is_read_at_reduced_scale():
    image = decode(pillow(Image.new("L", (16320, 12240), 90), "JPEG"), 224)
    assert image.shape == (1530, 2040, 1) and (image == 90).all()


def test_an_image_past_the_limit_is_refused_from_its_header():
    header = b"IHDR" + struct.pack(">IIBBBBB", 60000, 60000, 8, 2, 0, 0, 0)
    content = KINDS["png"][0]
    started = time.process_time()
    with pytest.raises(Unreadable, match="500 megapixels"):
        decode(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    assert time.process_time() - started < 5  # decoding it would take minutes


def test_deep_images_share_one_scale_and_keep_their_depth(tmp_path):
    ramp = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    for name, pixels in (("bright", ramp), ("dark", ramp // 4)):
        tifffile.imwrite(tmp_path / f"{name}.tif", pixels)
    source = open_data([tmp_path]).all
    stats = measure(source, 0)
    bright, dark = (PixelFormat(stats.channels, stats.value_range).convert(source.read(i)) for i in (0, 1))
    np.testing.assert_allclose(bright[..., 0], ramp / 4095, atol=1e-3)
    assert dark.max() == pytest.approx(0.25, abs=1e-3) and len(np.unique(bright)) > 4000
    assert stats.grey and stats.mean[0] == pytest.approx((bright.mean() + dark.mean()) / 2, abs=1e-3)


def test_no_missing_value_reaches_the_model_or_the_scale(tmp_path):
    pixels = FLOAT.copy()
    pixels[0, :3, 0] = np.nan, np.inf, -3.4e38
    tifffile.imwrite(tmp_path / "scene.tif", pixels[..., 0])
    source = open_data([tmp_path]).all
    stats = measure(source, 0)
    image = PixelFormat(3, stats.value_range).convert(source.read(0))
    assert (image[0, :3] == 0).all()
    np.testing.assert_allclose(image[1:, :, 0], X[1:] / 31, atol=1e-5)
