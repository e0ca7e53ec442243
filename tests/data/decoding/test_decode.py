"""A file of each kind, and the pixels that it must give."""

import io
import struct
import time
import zlib

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from image_files import FLOAT, RGB, X, exif, heic, pillow, subsampled
from image_kinds import KINDS, TINTED
from PIL import Image, ImageOps

from diptych.data.decoding.decode import decode
from diptych.data.decoding.formats import Unreadable
from diptych.data.pixels import PixelFormat, measure
from diptych.data.sources.opening import open_data


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_file_gives_its_pixels_at_their_depth(kind):
    content, expected, error = KINDS[kind]
    image = decode(content)
    assert (image.shape, image.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(image.astype(float), expected, rtol=0, atol=error)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_come_upright(kind, orientation):
    content = pillow(RGB, kind, exif=exif(orientation))
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    np.testing.assert_allclose(decode(content).astype(int), expected, atol=2)


@pytest.mark.parametrize(
    "kind", ["jpeg", "progressive jpeg", "png", "webp", "bmp", "13-band tiff", "npy", "dicom", "heic"]
)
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


@pytest.mark.parametrize("orientation", range(1, 9))
def test_heic_and_the_tiffs_that_libtiff_decodes_come_upright(orientation):
    turned = decode(pillow(RGB, "PNG", exif=exif(orientation)))
    np.testing.assert_allclose(decode(heic(RGB, chroma=444, exif=exif(orientation))).astype(int), turned, atol=8)
    turned = decode(pillow(TINTED, "PNG", exif=exif(orientation)))
    np.testing.assert_allclose(decode(subsampled(2, 2, t274=[orientation])).astype(int), turned, atol=1)
