"""Copies are found through ordinary changes, and pictures that are merely alike are not."""

import json

import cv2
import numpy as np
import pytest
from image_files import pillow, tiff

import diptych
from diptych.data.decoding.decode import decode
from diptych.data.near_copies import SKETCH_LENGTH, find_near_copies, sketch


def pictures(count, seed):
    coarse = np.random.default_rng(seed).integers(30, 220, (count, 10, 10, 3), np.uint8)
    return [cv2.resize(image, (80, 60), interpolation=cv2.INTER_CUBIC) for image in coarse]


def pairs(queries, originals):
    found = find_near_copies(*(np.array([sketch(image) for image in images]) for images in (queries, originals)))
    return [(copy.query, copy.original) for copy in found]


CHANGES = {
    "re-encoded": lambda image: decode(pillow(image, "JPEG", quality=50)),
    "halved": lambda image: cv2.resize(image, (40, 30), interpolation=cv2.INTER_AREA),
    "enlarged and squashed": lambda image: cv2.resize(image, (128, 128)),
    "brightened": lambda image: cv2.convertScaleAbs(image, alpha=1.1, beta=10),
    "deep, with more bands": lambda image: np.dstack([image, image]) * np.uint16(16),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_copy_is_paired_with_its_original(change):
    originals = pictures(100, 0)
    queries = [CHANGES[change](image) for image in originals[40:43]] + pictures(20, 1)
    assert pairs(queries, originals) == [(0, 40), (1, 41), (2, 42)]


def test_a_single_pair_is_found():
    [image] = pictures(1, 0)
    assert pairs([CHANGES["halved"](image)], [image]) == [(0, 0)]


def test_a_shared_frame_and_blank_images_make_no_copies():
    frame = cv2.circle(np.zeros((60, 80, 3), np.uint8), (40, 30), 25, (200, 200, 200), -1)
    blanks = [np.full((60, 80, 3), value, np.uint8) for value in (0, 90, 255)]
    queries, originals = ([frame + image // 8 for image in pictures(50, seed)] + blanks for seed in (0, 1))
    assert pairs(queries, originals) == []


def test_a_crowd_of_look_alikes_makes_no_copies_and_hides_none():
    [shape] = pictures(1, 2)
    alike = [cv2.addWeighted(shape, 1, image, 0.17, -20) for image in pictures(24, 3)]
    assert pairs([*alike[:4], CHANGES["halved"](alike[9])], alike[4:] + pictures(200, 0)) == [(4, 5)]


def test_missing_values_do_not_hide_a_copy():
    images = [image.astype(np.float32) for image in pictures(3, 0)]
    holed = images[1].copy()
    holed[0, :2, 0] = np.nan, -3e38
    assert pairs([holed], images) == [(0, 1)]


def test_copies_are_found_among_far_more_images_than_are_compared():
    rng = np.random.default_rng(0)
    originals = rng.integers(-90, 90, (20_000, SKETCH_LENGTH), np.int8)
    queries = originals[:200] + rng.integers(-18, 18, (200, SKETCH_LENGTH), np.int8)
    assert [copy.original for copy in find_near_copies(queries, originals)] == list(range(200))


def test_check_reports_near_copies_apart_from_duplicates_and_says_how_it_took_the_bands(tmp_path):
    images = [np.dstack([image, image[..., 0]]) for image in pictures(6, 0)]
    files = {f"train/{number}.tif": image for number, image in enumerate(images[:5])}
    files |= {"val/same.tif": images[0], "val/small.tif": CHANGES["halved"](images[3]), "val/new.tif": images[5]}
    for name, image in files.items():
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_bytes(tiff(image, photometric="rgb"))
    diptych.check(data_path=tmp_path / "data", out=tmp_path / "out", dataloader_workers=0)
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["duplicates_across_splits"] == [["train/0.tif", "val/same.tif"]]
    [copy] = report["near_copies_across_splits"]
    assert (copy["val"], copy["train"]) == ("val/small.tif", "train/3.tif")
    assert report["channels"] == 4 and "8 of 8 images" in report["notes"][0]
