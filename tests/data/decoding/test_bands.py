"""Files that leave open what their bands are: the channels that they give, and what the user is told."""

import numpy as np
import pytest
import tifffile
from image_files import BANDS, DEEP, GREY, LEFT, RGB, dicom, npy, ome_part, pages, pillow, tiff
from image_kinds import KINDS, MASKED, NIR, RGBA, RGBN, STACK

import diptych
from diptych.data.decoding import tiles
from diptych.data.decoding.decode import decode
from diptych.data.decoding.formats import Unreadable
from diptych.data.decoding.readings import notes_of, reading_for
from diptych.data.pixels import PixelFormat, measure
from diptych.data.sources.opening import open_data


def measure_files(folder, contents, **options):
    for number, content in enumerate(contents):
        (folder / f"{'abcdefghijkl'[number]}.tif").write_bytes(content)
    return measure(open_data([folder]).all, 0, **options)


@pytest.mark.parametrize(
    ("content", "channels", "expected"),
    [
        (KINDS["near-infrared tiff"][0], 3, RGB),
        (KINDS["alpha tiff"][0], 4, RGBA),
        (tiff(RGBN, photometric="rgb", extrasamples=["unspecified"]), 3, RGB),
        (pillow(RGBN, "PNG"), 4, RGBN),
        (KINDS["masked 16-bit tiff"][0], 4, MASKED),
        (KINDS["unnamed stack tiff"][0], 1, BANDS[..., :1]),
        (KINDS["unnamed stack tiff"][0], 3, BANDS[..., :1]),
        (KINDS["depth stack tiff"][0], 13, BANDS),
        (KINDS["channels as pages tiff"][0], 3, BANDS[..., :1]),
        (tiff(np.stack([RGB, RGB // 2]), photometric="rgb"), 6, np.dstack([RGB, RGB // 2])),
        (ome_part(1), 2, DEEP[..., :2] * np.uint16([0, 1])),
        (npy(STACK), 32, STACK),
    ],
    ids=range(12),
)
def test_the_channel_count_settles_how_a_file_is_read(content, channels, expected):
    np.testing.assert_array_equal(reading_for(decode(content), channels), expected, strict=True)
    assert PixelFormat(channels, (0, 9000)).convert(decode(content)).shape[2] == channels


def test_near_infrared_is_a_band_even_in_a_file_where_it_looks_like_a_mask(tmp_path):
    cloud = np.dstack([RGB, np.where(LEFT, 255, NIR)])
    stats = measure_files(tmp_path, [tiff(image, photometric="rgb") for image in (RGBN, RGBN, cloud)])
    assert (stats.channels, stats.unreadable) == (4, [])
    assert stats.mean[3] == pytest.approx((2 * NIR.mean() + cloud[..., 3].mean()) / 3 / 255, abs=1e-4)
    [note] = stats.notes
    assert "2 of 3" in note and "a.tif" in note and "alpha" in note and "--channels 3" in note


@pytest.mark.parametrize("channels", [None, 3])
def test_pack_stores_one_reading_for_all_files(channels, tmp_path):
    (tmp_path / "in").mkdir()
    measure_files(tmp_path / "in", [tiff(image, photometric="rgb") for image in (RGBN, RGBN, RGBA)])
    diptych.pack(data_path=tmp_path / "in", out=tmp_path / "out", channels=channels, dataloader_workers=0)
    source = open_data([tmp_path / "out"]).all
    assert [source.read(index).shape[2] for index in range(3)] == [channels or 4] * 3


def test_a_png_whose_alpha_looks_measured_names_the_flag_that_keeps_it():
    assert "--channels 4" in notes_of(decode(pillow(RGBN, "PNG")))[0]


@pytest.mark.parametrize("kind", ["jpeg", "alpha png", "alpha tiff", "masked 16-bit tiff", "ome tiff", "dicom", "npy"])
def test_a_plain_file_needs_no_note(kind):
    assert not notes_of(decode(KINDS[kind][0]))


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("part of an ome tiff", "other files"),
        ("unnamed stack tiff", "taken as bands"),
        ("channels as pages tiff", "taken as bands"),
        ("bands-first npy", "taken as bands"),
        *(
            (kind, "only the first")
            for kind in ("hyperstack tiff", "colour pages tiff", "animated png", "dicom of frames")
        ),
    ],
)
def test_what_was_assumed_is_said(kind, words, tmp_path):
    [note] = measure_files(tmp_path, [KINDS[kind][0]]).notes
    assert words in note


def test_stacks_of_differing_depths_give_their_first_planes(tmp_path):
    stats = measure_files(tmp_path, [tiff(STACK[: 9 + number % 4]) for number in range(8)])
    assert (stats.channels, stats.grey, stats.unreadable) == (3, True, [])
    assert "8 of 8" in stats.notes[0] and "first plane" in stats.notes[0]


def test_one_odd_stack_does_not_cost_the_others_their_bands(tmp_path):
    stats = measure_files(tmp_path, [tiff(STACK)] * 9 + [tiff(STACK[:9])])
    assert stats.channels == 13 and stats.unreadable == [("j.tif", "has 9 bands where 13 are expected")]


@pytest.mark.parametrize("shape", [(40, 16, 16), (16, 16, 40)])
def test_an_unnamed_axis_may_be_longer_than_the_sides_of_a_square_image(shape):
    assert decode(tiff(np.ones(shape, np.uint16))).shape == decode(npy(np.ones(shape))).shape == (16, 16, 40)


def test_a_stack_that_has_lost_its_last_pages_is_unreadable():
    content = KINDS["hyperstack tiff"][0]
    with pytest.raises(Unreadable, match="truncated"):
        decode(content[: len(content) // 2])


def test_a_long_run_of_pages_is_not_taken_as_bands():
    assert decode(pages([GREY[..., 0]] * 17, metadata=None)).shape == GREY.shape


def test_a_thumbnail_before_the_image_is_passed_over(tmp_path):

    tifffile.imwrite(tmp_path / "a.tif", RGB[:5, :7], subfiletype=1, metadata=None)
    tifffile.imwrite(tmp_path / "a.tif", RGB, append=True, metadata=None)
    np.testing.assert_array_equal(decode((tmp_path / "a.tif").read_bytes()), RGB)


def test_all_tiles_of_a_slide_agree_on_alpha(tmp_path):
    scene = RGBN.copy()
    scene[:8, :, 3] = 255
    (tmp_path / "scene.tif").write_bytes(tiff(scene, photometric="rgb"))
    assert {tile.shape for _, tile in tiles.cut_slide(str(tmp_path / "scene.tif"), 8)} == {(8, 8, 4)}


def test_a_dicom_window_is_named_and_not_applied():
    image = decode(dicom(DEEP[..., 0], WindowCenter=100, WindowWidth=50))
    assert image.max() == DEEP[..., 0].max() and "--pixel_range" in notes_of(image)[0]


def test_without_a_range_each_deep_image_takes_its_own_and_unit_floats_stay():
    convert, ramp = PixelFormat(1, None).convert, np.linspace(0, 1, 900, dtype=np.float32).reshape(30, 30, 1)
    np.testing.assert_allclose(convert(np.rint(ramp * 3000 + 500).astype(np.uint16)), ramp, atol=1e-3)
    np.testing.assert_allclose(convert(ramp * 80 - 40), ramp, atol=1e-3)
    np.testing.assert_array_equal(convert(ramp / 4 + 0.25), ramp / 4 + 0.25)
