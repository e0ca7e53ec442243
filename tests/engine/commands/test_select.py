"""`select`: spread, copies, existing labels, and the list that it writes."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import diptych
from conftest import run_main
from diptych import UserError

KINDS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200), "pale": (220, 220, 220)}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Four kinds in one folder, of which one has most of the images."""
    folder, rng = tmp_path_factory.mktemp("pool"), np.random.default_rng(0)
    for kind, colour in KINDS.items():
        for number in range(40 if kind == "red" else 8):
            pixels = (colour + rng.normal(0, 10, (16, 16, 3))).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / f"{kind}_{number}.png")
    return folder


def kinds(paths):
    return sorted(Path(path).name.partition("_")[0] for path in paths)


def fill_in(path):
    with path.open(newline="") as file:
        names = [row["path"] for row in csv.DictReader(file)]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["path", "label"], *([name, *kinds([name])] for name in names)])


@pytest.mark.parametrize("seed", range(3))
def test_every_kind_gets_a_label_and_the_commonest_comes_first(pool, seed):
    chosen = diptych.select(data_path=pool, init_weight="pixels", count=4, seed=seed).paths
    assert kinds(chosen) == sorted(KINDS) and chosen[0].startswith("red")


def test_existing_labels_count_and_a_filled_list_is_data_that_is_never_replaced(pool, tmp_path):
    first = tmp_path / "first.csv"
    run_main("select", "--data_path", pool, "--init_weight", "pixels", "--count", 2, "--out", first, ranks=2)
    assert (tmp_path / "first_sheet.html").read_text().count("<img") == 2
    fill_in(first)
    labelled = diptych.embed(data_path=first, init_weight="pixels")
    chosen = diptych.select(data_path=pool, eval_path=first, init_weight="pixels", count=2).paths
    assert sorted(labelled.classes + kinds(chosen)) == sorted(KINDS)
    with pytest.raises(UserError, match="--overwrite"):
        diptych.select(data_path=pool, init_weight="pixels", count=2, out=first)
    with pytest.raises(UserError, match="only 64 images"):
        diptych.select(data_path=pool, init_weight="pixels", count=65)


def test_near_copies_are_chosen_once_and_images_in_an_archive_get_files(tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "data").mkdir()
    for number in range(6):
        picture = Image.fromarray(rng.integers(200, size=(10, 10, 3), dtype=np.uint8)).resize((64, 64))
        picture.save(tmp_path / f"data/{number}_a.png")
        picture.resize((48, 48)).save(tmp_path / f"data/{number}_b.jpg")
        picture.point(lambda value: value + 40).save(tmp_path / f"data/{number}_c.png")
    archive = shutil.make_archive(tmp_path / "data", "zip", tmp_path / "data")
    found = diptych.select(data_path=archive, init_weight="pixels", count=10, out=tmp_path / "next.csv")
    assert kinds(found.paths) == list("012345")
    assert len(diptych.embed(data_path=found.path, init_weight="pixels").paths) == 6
