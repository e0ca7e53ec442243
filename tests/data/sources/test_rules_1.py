"""A run from the first release goes on with the images that it had, also where the rules now read them otherwise."""

import shutil

import pytest
import torch
from trees import as_folder, make_tree, meaning, photo, summary, tar_bytes

from conftest import ROOT, TINY, checkpoint, losses, make_images, run_main
from diptych.data.sources import cache
from diptych.data.sources.opening import open_data

PHOTO = photo("x.png")
# name: files, the data path, and what that release gave, in its order: "name side class"
READ_OTHERWISE = {
    "masks": (
        make_tree("images/0.png", "masks/0.png"),
        "",
        ["images/0.png train images", "masks/0.png train masks"],
    ),
    "a results file": (
        make_tree("{a,b,c}/0.png") | {"a/eval_results.txt": b""},
        "",
        ["b/0.png train b", "c/0.png train c"],
    ),
    "DICOM": (make_tree("0.png") | {"1.dcm": PHOTO, "2": bytes(128) + b"DICM"}, "", ["0.png train None"]),
    "dev": (make_tree("{train,dev}/a/0.png"), "", ["train/a/0.png train None"]),
    "val/images": (
        make_tree("train/a/0.png val/images/0.png"),
        "",
        ["train/a/0.png train a", "val/images/0.png val images"],
    ),
    "a pattern": (
        make_tree("{train,val}/a/0.png"),
        "*/*/*.png",
        ["train/a/0.png train train", "val/a/0.png train val"],
    ),
    "a class called train in a tar": (
        {"x.tar": tar_bytes(make_tree("{train,ship,car}/0.png"))},
        "x.tar",
        ["train/0.png train None", "ship/0.png train ship", "car/0.png train car"],
    ),
    "a test shard": (
        {f"{split}-0.tar": tar_bytes({"0.png": PHOTO}) for split in ("train", "val", "test")},
        "",
        ["test-0.tar/0.png train None", "train-0.tar/0.png train None", "val-0.tar/0.png val None"],
    ),
    "other split words": (
        make_tree("{0,1}.png") | {"l.csv": b"path,label,split\n1.png,a,dev\n0.png,b,train\n"},
        "l.csv",
        ["1.png train a", "0.png train b"],
    ),
    "a bare list": (
        make_tree("{a,b}/0.png") | {"l.txt": b"b/0.png\na/0.png\n"},
        "l.txt",
        ["b/0.png train None", "a/0.png train None"],
    ),
}


@pytest.mark.parametrize("case", READ_OTHERWISE)
def test_rules_1_give_what_the_release_gave(case, tmp_path):
    files, path, expected = READ_OTHERWISE[case]
    paths = [as_folder(files, tmp_path) / path]
    then = meaning(open_data(paths, rules=1))
    assert [f"{name} {side} {label}" for name, (side, label, _) in then.items()] == expected
    assert meaning(open_data(paths)) != then


def test_a_run_of_the_release_resumes_on_its_own_images_and_a_new_one_stores_the_new_rules(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/run_v1", tmp_path / "run")
    expected = losses(run)  # its metrics.jsonl goes on to the end, as after a kill
    data = make_images(tmp_path / "data")
    (make_images(data, classes=["c"]) / "c/eval_results.txt").touch()  # which hid this class from the release
    assert "changed" not in run_main("--exp_dir", run, "--data_path", data, "--stop_after_steps", 3).output
    assert "Found 24 images" in run_main("--exp_dir", run).output
    torch.testing.assert_close(losses(run), expected, rtol=0, atol=1e-8)

    flags = ("--exclude", "000.png", "--include", "b", "c", "--label_pattern", r"(\d)\.png", "--max_steps", 1)
    output = run_main(*TINY, "--exp_dir", tmp_path / "new", "--data_path", data, *flags).output
    assert "Found 22 images" in output and "Classes: 10 (0, 1," in output
    assert checkpoint(tmp_path / "new")["args"]["layout_rules"] == 2


def test_the_cache_tells_rules_and_options_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CACHE_FROM", 1)
    monkeypatch.setattr(cache, "SETTLING_NS", 0)
    as_folder(make_tree("images/#.png", "masks/#.png"), tmp_path)
    for _ in range(2):
        assert summary(open_data([tmp_path])) == (3, 0, "", 3)
        assert summary(open_data([tmp_path], rules=1)) == (6, 0, "images masks", 0)
        assert summary(open_data([tmp_path], exclude=["0.png"])) == (2, 0, "", 2)
        assert summary(open_data([tmp_path], include=["0.png"])) == (1, 0, "", 1)
        assert summary(open_data([tmp_path], label_pattern=r"(\d)")) == (3, 0, "0 1 2", 3)
