"""Copies are found through ordinary changes, and pictures that are merely alike are not."""

import json

import cv2
import numpy as np
import pytest
from image_files import pillow, tiff
from scipy.cluster.hierarchy import DisjointSet

import diptych
from conftest import draw_boxes
from diptych.data import look_alikes, sketches
from diptych.data.decoding.decode import decode
from diptych.data.near_copies import find_near_copies, link_near_copies
from diptych.data.sketches import sketch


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
    "cropped": lambda image: image[4:-1, 2:-6],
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
    assert pairs([*alike[:4], CHANGES["halved"](alike[9])], alike[4:]) == [(4, 5)]


def test_missing_values_do_not_hide_a_copy():
    images = [image.astype(np.float32) for image in pictures(3, 0)]
    holed = images[1].copy()
    holed[0, :2, 0] = np.nan, -3e38
    assert pairs([holed], images) == [(0, 1)]


def test_copies_are_found_among_far_more_images_than_are_compared(monkeypatch):
    for name, value in {"MOST_COMPARED": 100, "CELL_SIZE": 20, "CELLS_SEARCHED": 10, "BLOCK": 16}.items():
        monkeypatch.setattr(look_alikes, name, value)
    originals = pictures(600, 0)
    queries = [CHANGES["re-encoded"](image) for image in originals[:40]]
    assert pairs(queries, originals) == [(number, number) for number in range(40)]


def test_many_sketches_are_kept_in_a_file(monkeypatch):
    monkeypatch.setattr(sketches, "MOST_IN_MEMORY", 2)
    kept = sketches.blank_sketches(3)
    kept[0] = kept[2] = sketch(pictures(1, 0)[0])
    assert [sorted(link[:2]) for link in link_near_copies(kept)] == [[0, 2]]


def groups(images, stated=None):
    """Those of more than one image."""
    sets = DisjointSet(range(len(images)))
    for link in link_near_copies(np.array([sketch(np.atleast_3d(image)) for image in images]), stated):
        sets.merge(link.query, link.original)
    return sorted(sorted(members) for members in sets.subsets() if len(members) > 1)


def runs(count, length):
    return np.arange(count * length).reshape(count, length).tolist()


def texture(rng, height=120, width=120):
    layers = (cv2.resize(rng.normal(size=(height // step, width // step)), (width, height)) for step in (3, 6, 12))
    return 18 * sum(layers)


def noisy(rng, image, noise=3):
    return (image + rng.normal(0, noise, image.shape)).clip(0, 255).astype(np.uint8)


def photograph(rng, surface):
    """With another crop and exposure."""
    top, bottom, left, right = rng.integers(1, 8, 4)
    return noisy(rng, surface[top:-bottom, left:-right] * rng.uniform(0.6, 1.3))


def test_parts_of_one_shape_are_told_apart_by_their_faint_texture():
    rng = np.random.default_rng(0)
    shape = cv2.rectangle(np.full((120, 120), 40.0), (12, 12), (108, 108), 140, -1) + np.linspace(0, 40, 120)
    parts = [shape + texture(rng) / 4 for _ in range(20)]
    assert groups([photograph(rng, part) for part in parts for _ in range(4)]) == runs(20, 4)


def test_bursts_of_one_thing_become_one_group():
    rng = np.random.default_rng(0)
    things = [120 + texture(rng) for _ in range(3)]
    views = [photograph(rng, thing) for thing in things for _ in range(5)]
    assert groups([noisy(rng, view, 1) for view in views for _ in range(10)]) == runs(3, 50)


def test_more_copies_than_look_alikes_are_kept_still_form_a_group():
    rng = np.random.default_rng(0)
    scenes = [120 + texture(rng, 72, 72) for _ in range(3)]
    assert groups([noisy(rng, scene, 2) for scene in scenes for _ in range(70)]) == runs(3, 70)


def test_the_frames_of_a_panning_video_form_a_chain():
    rng = np.random.default_rng(0)
    scenes = [120 + texture(rng, 72, 300) for _ in range(2)]
    assert groups([noisy(rng, scene[:, x : x + 96]) for scene in scenes for x in range(0, 200, 5)]) == runs(2, 40)


def test_mirrored_and_turned_copies_are_linked():
    originals = pictures(12, 0)
    turned = [np.rot90(side, turns) for image in originals for side in (image, image[:, ::-1]) for turns in range(4)]
    assert groups([CHANGES["re-encoded"](image.copy()) for image in turned]) == runs(12, 8)


def test_a_small_thing_on_a_plain_background_is_paired_with_its_copy():
    originals = [np.pad(image, ((90, 90), (90, 90), (0, 0))) for image in pictures(20, 0)]
    assert pairs([CHANGES["brightened"](originals[3])], originals) == [(0, 3)]


def test_stated_groups_are_linked_only_by_sure_copies():
    rng = np.random.default_rng(0)
    surface, other = 120 + texture(rng), pictures(1, 0)[0]
    images = [noisy(rng, surface, 22), noisy(rng, surface, 22), other, CHANGES["brightened"](other)]
    assert groups(images) == groups(images, np.array([0, -1, 2, 3])) == [[0, 1], [2, 3]]
    assert groups(images, np.arange(4)) == [[2, 3]]


def stripes(rng, size):
    y, x = np.mgrid[:size, :size]
    angle = np.pi * rng.integers(5) / 5
    return noisy(rng, 128 + 70 * np.sin(1.2 * (x * np.cos(angle) + y * np.sin(angle)) + rng.uniform(0, 6.28)), 7)


SIMPLE = {
    "small stripes": lambda rng: stripes(rng, 16),
    "stripes": lambda rng: stripes(rng, 64),
    "boxes": lambda rng: draw_boxes(rng)[0][..., 0],
    "smooth": lambda rng: cv2.resize(rng.random((6, 6), np.float32), (48, 48)),
    "flat": lambda rng: noisy(rng, np.full((32, 32, 3), rng.uniform(40, 200, 3)), 8),
    "vignetted": lambda rng: noisy(rng, 200 - 4 * np.hypot(*np.mgrid[-24:24, -24:24]), 1),
    "tiny": lambda rng: rng.integers(0, 255, (3, 3), np.uint8),
}


@pytest.mark.parametrize("count", [6, 80])
@pytest.mark.parametrize("kind", SIMPLE)
def test_simple_pictures_that_happen_to_fit_are_no_copies(kind, count):
    rng = np.random.default_rng(0)
    assert groups([SIMPLE[kind](rng) for _ in range(count)]) == []


def test_a_fixture_that_fills_most_of_every_picture_makes_no_copies():
    rng = np.random.default_rng(0)
    images = np.tile(120 + texture(rng), (40, 1, 1))
    images[:, 36:84, 36:84] = [120 + texture(rng, 48, 48) for _ in images]
    assert groups([*noisy(rng, images), noisy(rng, images[7])]) == [[7, 40]]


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
