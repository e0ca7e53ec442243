"""Real runs of `check` and of pretraining, on each kind of source and on damaged files."""

import itertools
import json
import shutil

import numpy as np
import pytest
import tifffile
import torch
import yaml
from PIL import Image
from test_decode import KINDS, RGB
from test_sources import write_shards

from conftest import TINY, assert_same_run, losses, make_images, refused, run_main, run_ranks, slow_except
from diptych.data.decoding.formats import Unreadable
from diptych.data.loader import make_loader
from diptych.data.pixels import PixelFormat
from diptych.data.sources.opening import open_data
from diptych.data.sources.source import Source
from diptych.data.views.maker import EvalTransform


def make_source(kind, images, tmp_path):
    folder = images / "train"
    if kind == "several":
        return [folder / "a", folder / "b"]
    if kind == "list":
        (tmp_path / "list.txt").write_text("".join(f"{path}\n" for path in sorted(folder.rglob("*.png"))))
        return [tmp_path / "list.txt"]
    if kind == "packed":
        run_main("pack", "--data_path", folder, "--out", tmp_path / "packed")
        return [tmp_path / "packed"]
    return [folder if kind == "folder" else write_shards(folder, tmp_path / "shards")]


def visit(paths, stream):
    options = {"batch_size": 8, "train": True, "stream": stream, "workers": 1}
    loader = make_loader(open_data(paths).train, PixelFormat(3, None), EvalTransform((8, 8)), **options)
    return [batch.indices.tolist() for batch in itertools.islice(loader, 10)]


@pytest.mark.parametrize(
    "kind", slow_except(["folder", "several", "list", "shards", "streamed", "packed"], "several", "streamed")
)
def test_two_ranks_visit_each_image_once_an_epoch_and_resume_exactly(kind, images, tmp_path):
    paths = make_source(kind, images, tmp_path)
    epochs = np.hstack(run_ranks(visit, 2, paths, kind == "streamed")).reshape(2, 40)  # of 44 images
    assert [len(set(epoch)) for epoch in epochs] == [40, 40] and set(epochs[0]) != set(epochs[1])
    flags = (*TINY, "--data_path", *paths, "--max_steps", 8, "--stream", kind == "streamed")
    run_main(*flags, "--exp_dir", tmp_path / "whole", ranks=2)
    run_main(*flags, "--exp_dir", tmp_path / "parts", "--stop_after_steps", 3, ranks=2)
    run_main(*flags, "--exp_dir", tmp_path / "parts", "--dataloader_workers", 2, ranks=2)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_streaming_a_folder_names_what_is_supported(images, tmp_path):
    assert "tar shards, streamed" in refused(*TINY, "--data_path", images, "--exp_dir", tmp_path / "run", "--stream")
    assert not (tmp_path / "run").exists()


def test_thirteen_bands_of_16_bits_go_through_training_and_later_commands(tmp_path):
    rng, data, run = np.random.default_rng(0), tmp_path / "data", tmp_path / "run"
    data.mkdir()
    for number in range(20):
        scene = rng.integers(100, 900, (16, 16, 13), np.uint16) * np.arange(1, 14, dtype=np.uint16)
        tifffile.imwrite(data / f"{number:02}.tif", scene, photometric="minisblack", planarconfig="contig")
    run_main(*TINY, "--data_path", data, "--exp_dir", run, "--max_steps", 3, ranks=2)
    config = yaml.safe_load((run / "config.yaml").read_text())
    np.testing.assert_allclose(config["pixel_range"], np.outer(np.arange(1, 14), [100, 899]).ravel(), rtol=0.01)
    np.testing.assert_allclose(config["mean"], 0.5, atol=0.02)
    assert torch.load(run / "encoder.pth")["conv1.weight"].shape[1] == 13 and np.isfinite(losses(run)).all()

    run_main("embed", "--data_path", data, "--init_weight", run, "--out", tmp_path / "all.npz")
    run_main("embed", "--data_path", data / "00.tif", "--init_weight", run, "--out", tmp_path / "one.npz")
    together, alone = (np.load(tmp_path / name)["features"] for name in ("all.npz", "one.npz"))
    np.testing.assert_allclose(alone[0], together[0], rtol=1e-4, atol=1e-5)  # the scale is the run's, not measured anew


def test_cut_and_altered_files_are_read_or_listed_and_end_no_run(tmp_path):
    total = 480  # so that the damaged ones stay under the share that stops a run
    rng, data = np.random.default_rng(0), make_images(tmp_path / "data", total - len(KINDS), classes=())
    for number, (content, *_) in enumerate(KINDS.values()):
        damaged = np.frombuffer(content, np.uint8)[: rng.integers(len(content) // 2, 2 * len(content))].copy()
        damaged[rng.integers(len(damaged), size=3)] = rng.integers(256, size=3)
        (data / f"damaged{number}.png").write_bytes(damaged.tobytes())
    run_main("check", "--data_path", data, "--out", tmp_path / "check")
    report = json.loads((tmp_path / "check/report.json").read_text())
    flags = ("--data_path", data, "--exp_dir", tmp_path / "run", "--ep", 1, "--dataloader_workers", 1)
    run_main(*TINY, *flags, ranks=2)
    listed = [line.split("\t")[0] for line in (tmp_path / "run/skipped_files.txt").read_text().splitlines()]
    assert len(listed) > 5 and report["images"] + len(listed) == total
    assert listed == sorted(entry["path"] for entry in report["skipped"])
    assert len(losses(tmp_path / "run")) == total // 8 and np.isfinite(losses(tmp_path / "run")).all()


def test_too_many_unreadable_files_stop_training_but_not_check(tmp_path):
    data = make_images(tmp_path / "data", 20, classes=())
    for path in sorted(data.iterdir())[:5]:
        path.write_bytes(b"")
    output = refused(*TINY, "--data_path", data, "--exp_dir", tmp_path / "run", ranks=2)
    assert output.count("over 20%") == 1 and "empty file" in output
    assert "Training stops" in run_main("check", "--data_path", data, "--out", tmp_path / "check").output
    for path in data.iterdir():
        path.write_bytes(b"")
    assert "None of the 20" in refused("check", "--data_path", data, "--out", tmp_path / "check")


def test_a_resumed_run_says_how_the_files_changed(tmp_path):
    data = make_images(tmp_path / "data")
    flags = (*TINY, "--data_path", data, "--exp_dir", tmp_path / "run", "--max_steps", 4)
    run_main(*flags, "--stop_after_steps", 2)
    (data / "a/003.png").unlink()
    assert "24 images then, 23 now; 1 removed (a/003.png)" in run_main(*flags).output


def test_check_counts_finds_leaks_and_dumps_what_the_decoder_gives(images, tmp_path):
    data, out = shutil.copytree(images, tmp_path / "data"), tmp_path / "out"
    Image.open(data / "train/a/000.png").save(data / "val/b/same pixels.bmp")
    Image.fromarray(RGB).save(data / "train/b/large.png")
    (data / "train/a/cut.jpg").write_bytes(KINDS["jpeg"][0][:-200])
    before = sorted(data.rglob("*"))
    assert "both train and val" in run_main("check", "--data_path", data, "--out", out, "--dump").output
    report = json.loads((out / "report.json").read_text())
    assert (report["images"], report["classes"], report["val_classes"]) == (58, {"a": 22, "b": 23}, {"a": 6, "b": 7})
    assert report["duplicates_across_splits"] == [["train/a/000.png", "val/b/same pixels.bmp"]]
    assert [entry["path"] for entry in report["skipped"]] == ["train/a/cut.jpg"]
    assert report["width"] == {"least": 16, "median": 16, "most": 32} and report["images_per_sec"] > 0
    np.testing.assert_array_equal(Image.open(out / "decoded/train/b/large.png.png"), RGB)
    assert np.asarray(Image.open(out / "preview.png")).std() > 20 and sorted(data.rglob("*")) == before


def test_dumped_copies_of_paths_above_a_list_stay_in_the_output_folder(tmp_path):
    make_images(tmp_path / "data", 1, classes=())
    (tmp_path / "lists/deep").mkdir(parents=True)
    (tmp_path / "lists/deep/list.txt").write_text("../../data/000.png\n")
    run_main("check", "--data_path", tmp_path / "lists/deep/list.txt", "--out", tmp_path / "out", "--dump")
    assert [path.is_relative_to(tmp_path / "out/decoded") for path in tmp_path.rglob("*.png.png")] == [True]


def lose_files_after_the_start():
    read = Source.read

    def flaky(self, index, min_side=None):
        if min_side != 512 and index % 2:  # 512 is the sample's, before training
            raise Unreadable("Stale file handle")
        return read(self, index, min_side)

    Source.read = flaky


def test_a_run_stopped_by_files_out_of_reach_goes_on_when_they_are_back(images, tmp_path):
    flags = (*TINY, "--data_path", images, "--exp_dir", tmp_path, "--max_steps", 9, "--save_minutes", 1e-6)
    assert "over 20%" in refused(*flags, ranks=2, before=lose_files_after_the_start)
    run_main(*flags, ranks=2)
    assert len(losses(tmp_path)) == 9 and not (tmp_path / "skipped_files.txt").read_text()
