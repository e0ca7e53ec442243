"""The range of deep images spans the scene, and nothing but the scene."""

import numpy as np
import pytest
import tifffile
from image_files import dicom, tiff

from diptych.configs.errors import UserError
from diptych.configs.settings import convert
from diptych.data.decoding import tiles
from diptych.data.decoding.decode import decode
from diptych.data.pixels import PixelFormat, measure
from diptych.data.sources.opening import open_data


def tagged(pixels, text, **options):
    return tiff(pixels, extratags=[(42113, "s", 0, text)], **options)


def scenes(count=8, shape=(48, 48), low=0, high=500, dtype=np.int16):
    return np.random.default_rng(0).uniform(low, high, (count, *shape)).astype(dtype)


def measured(images, folder):
    """The images' format, and each as the model gets it."""
    for number, image in enumerate(images):
        np.save(folder / f"{number:03}.npy", image)
    source = open_data([folder]).all
    stats = measure(source, 0)
    pixels = PixelFormat(stats.channels, stats.value_range)
    return pixels, [pixels.convert(source.read(index)) for index in range(len(source))]


@pytest.mark.parametrize(
    ("dtype", "fill", "text"),
    [
        ("int16", 32767, "32767"),
        ("int16", -9999, "-9999.0"),
        ("int16", -100, " -100 "),
        ("uint16", 65535, "6.5535e4"),
        ("uint8", 255, "255"),
        ("int8", -128, "-128"),
        ("int32", 2**31 - 1, "2147483647"),
        ("float32", np.finfo("f4").min, "-3.4028234663852886e+38"),
        ("float32", -99.9, "-99,9"),
        ("float64", np.finfo("f8").min, "-1.7976931348623157e+308"),
        ("float32", np.nan, "nan"),
    ],
)
def test_the_tagged_value_is_missing_and_zeros_are_not(dtype, fill, text):
    pixels = np.arange(24).reshape(4, 6).astype(dtype) % 3
    pixels[0] = fill
    image = decode(tagged(pixels, text))[..., 0]
    assert np.isnan(image[0]).all() and (image[1:] == pixels[1:]).all()


@pytest.mark.parametrize("text", ["-9999", "0.5", "nan", "none", ""])
def test_a_tag_that_no_sample_can_hold_marks_nothing(text):
    pixels = np.arange(24, dtype=np.uint16).reshape(4, 6, 1)
    np.testing.assert_array_equal(decode(tagged(pixels, text)), pixels, strict=True)


def test_the_tag_names_a_palettes_index_and_not_its_colour():
    colours = np.full((3, 256), 7 * 257, np.uint16)
    image = decode(tagged(np.uint8([[0, 7], [1, 2]]), "7", photometric="palette", colormap=colours))
    assert np.isnan(image[0, 1]).all() and np.isnan(image).sum() == 3


def test_the_tiles_that_a_sparse_file_leaves_out_are_missing(tmp_path):
    path, tags = tmp_path / "sparse.tif", [(42113, "s", 0, "32767")]
    stored = iter([np.zeros((16, 16), np.int16), None])
    tifffile.imwrite(path, stored, shape=(16, 32), dtype="int16", tile=(16, 16), compression="zlib", extratags=tags)
    for image in (decode(path.read_bytes()), np.hstack([tile for _, tile in tiles.cut_slide(str(path), 16)])):
        assert (image[:, :16] == 0).all() and np.isnan(image[:, 16:]).all()


@pytest.mark.parametrize("bands", [1, 3, 4])
def test_an_8_bit_image_with_no_data_stays_on_the_8_bit_scale(bands, tmp_path):
    pixels = scenes(1, (16, 16, bands), 40, 90, np.uint8)[0]
    pixels[:4], pixels[8, 8, 1:] = 255, 255
    (tmp_path / "a.tif").write_bytes(tagged(pixels, "255", photometric="rgb" if bands > 1 else None))
    source = open_data([tmp_path]).all
    assert measure(source, 0).value_range is None
    pixels[:4] = 0
    np.testing.assert_array_equal(PixelFormat(bands, None).convert(source.read(0)), pixels, strict=True)


@pytest.mark.parametrize(("dtype", "fill"), [(np.int16, -2000), (np.uint8, 255)])
def test_dicoms_padding_is_missing_at_any_depth(dtype, fill):
    pixels = scenes(1, high=100, dtype=dtype)[0]
    pixels[:4] = fill
    image = decode(dicom(pixels, PixelPaddingValue=fill))[..., 0]
    assert np.isnan(image[:4]).all() and (image[4:] == pixels[4:]).all()


@pytest.mark.parametrize(
    ("dtype", "fills"),
    [
        ("int16", [-9999]),
        ("int16", [-32768, -9999, 32767]),
        ("uint16", [65535]),
        ("uint16", [55537]),
        ("float32", [-999.9, 1e20]),
    ],
)
def test_a_fill_without_a_tag_does_not_set_the_range(dtype, fills, tmp_path):
    images = scenes(dtype=dtype)
    for number, fill in enumerate(fills):
        images[number, :12] = images[-1 - number] = fill
    pixels, _ = measured(images, tmp_path)
    np.testing.assert_allclose(pixels.value_range, (0, 500), atol=5)
    assert PixelFormat(1, None).convert(images[0, ..., None])[12:].std() > 0.25


@pytest.mark.parametrize("levels", [(0, 65535), (0, 1, 2, 3), (0, 1000, 2000)])
def test_an_image_of_few_levels_keeps_them_all(levels, tmp_path):
    image = np.repeat(np.uint16(levels), 8)[None].repeat(16, axis=0)
    assert measured([image], tmp_path)[0].value_range == (0, max(levels))


@pytest.mark.parametrize("width", [0.8, 2.0])
def test_a_few_stars_keep_their_brightness_beside_a_fill_and_a_hot_pixel(width, tmp_path):
    images = np.random.default_rng(0).normal(100, 10, (24, 128, 128))
    y, x = np.mgrid[:128, :128]
    for image, peak in zip(images, (2000, 4000, 8000)):
        image += peak * np.exp(-((y - 61) ** 2 + (x - 33) ** 2) / (2 * width**2))
    images[2, :, :8], images[5, 40, 40] = 65535, 50000
    _, converted = measured(images.astype(np.uint16), tmp_path)
    np.testing.assert_allclose([image[61, 33, 0] for image in converted[:3]], [0.25, 0.5, 1], atol=0.02)


def test_a_bead_of_one_exact_value_is_no_fill(tmp_path):
    images = scenes(dtype=np.uint16)
    images[0, 5:8, 5:8], images[1, 5:8, 5:8] = 5000, 9000
    assert measured(images, tmp_path)[0].value_range[1] == 9000


def test_a_hot_and_a_dead_pixel_in_every_small_image_do_not_set_the_range(tmp_path):
    images = scenes(shape=(16, 16), low=20000, high=20500, dtype=np.uint16)
    images[:, 4, 4], images[:, 12, 0] = 40000 + np.arange(8), np.arange(8)
    np.testing.assert_allclose(measured(images, tmp_path)[0].value_range, (20000, 20500), atol=5)


def test_blank_images_with_single_pixels_are_scaled_by_those(tmp_path):
    images = np.zeros((4, 32, 32), np.uint16)
    images[:, 9, 9] = 100, 200, 300, 400
    assert measured(images, tmp_path)[0].value_range == (0, 400)


def test_bands_in_other_units_get_ranges_of_their_own(tmp_path):
    images = scenes(shape=(32, 32, 5), high=1, dtype=np.float32) * [10000, 2, 30, 0, 3000] + [0, -1, 280, 5, 0]
    images[0, :4] = np.nan
    pixels, converted = measured(images, tmp_path)
    assert len(pixels.value_range) == 10 and (converted[0][:4] == 0).all()
    assert (converted[1].std(axis=(0, 1))[[0, 1, 2, 4]] > 0.25).all()


def test_similar_bands_share_a_range_and_so_keep_their_colours(tmp_path):
    pixels, _ = measured(scenes(shape=(32, 32, 3), high=1000) * np.int16([1, 2, 3]), tmp_path)
    np.testing.assert_allclose(pixels.value_range, (0, 3000), atol=10)


def test_a_range_is_one_pair_or_one_for_each_channel():
    ends = convert("pixel_range", "0 10, 0 20, 5 15")
    np.testing.assert_allclose(PixelFormat(3, ends).convert(np.full((1, 1, 1), 10, np.uint16))[0, 0], [1, 0.5, 0.5])
    with pytest.raises(UserError, match="3 pairs"):
        PixelFormat(4, ends)
    for wrong in ("0 10 20", "0 10 20 20", "5"):
        with pytest.raises(UserError, match="low then high"):
            convert("pixel_range", wrong)


def test_stars_of_one_pixel_are_told_from_hot_pixels_by_moving(tmp_path):
    images = np.random.default_rng(0).normal(100, 10, (12, 64, 64)).astype(np.uint16)
    for number in range(6):
        images[number % 3, 5 + 7 * number, 9] = 2000 + 500 * number
    images[7, 3, 3], images[:, 50, 50], images[:, 20, 30] = 60000, 30000 + np.arange(12), 9000 + np.arange(12)
    assert measured(images, tmp_path)[0].value_range[1] == 4500
