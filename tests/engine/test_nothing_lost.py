"""What someone typed or trained survives real commands, also those that run at the same time."""

import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import diptych
from conftest import TINY, make_images, refused, run_main, start_main
from diptych.utils import files


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def pause_before_each_rename():
    """The command's file is written by then. It says so in the folder GATE, and waits there for a file `go`."""
    gate, put_in_place = Path(os.environ["GATE"]), files.put_in_place

    def paused(written, path):
        if path.parent == gate:
            (gate / f"waiting-{os.getpid()}").touch()
            wait_until((gate / "go").exists)
        put_in_place(written, path)

    files.put_in_place = paused


@pytest.fixture(scope="module")
def classifier(images, teacher, tmp_path_factory):
    out = tmp_path_factory.mktemp("classifier") / "c.pth"
    return diptych.linear(data_path=images, init_weight=teacher, out=out).path


def test_a_corrected_list_is_kept_wherever_it_is_moved_and_an_untouched_one_is_not(images, classifier, tmp_path):
    predict = ("predict", "--data_path", images / "val", "--init_weight", classifier, "--out")
    run_main(*predict, tmp_path / "first.csv")
    written = (tmp_path / "first.csv").read_text()
    (tmp_path / "corrected.csv").write_text(corrected := written.replace(",a,", ",b,", 1))
    assert corrected != written and "--overwrite" in refused(*predict, tmp_path / "corrected.csv")
    assert (tmp_path / "corrected.csv").read_text() == corrected
    run_main(*predict, shutil.move(tmp_path / "first.csv", tmp_path / "moved.csv"))


def test_labels_that_are_saved_while_select_runs_are_kept(images, teacher, tmp_path, monkeypatch):
    out = tmp_path / "next.csv"
    select = ("select", "--data_path", images / "val/a", "--init_weight", teacher, "--count", 3, "--out", out)
    run_main(*select)
    monkeypatch.setenv("GATE", str(tmp_path))
    running = start_main(*select, "--seed", 1, before=pause_before_each_rename)
    wait_until(lambda: list(tmp_path.glob("waiting-*")))
    out.write_text(typed := out.read_text().replace(",,", ",cat,"))
    (tmp_path / "go").touch()
    result = running.wait()
    assert result.code != 0 and "next-2.csv" in result.output and "Traceback" not in result.output
    assert out.read_text() == typed and typed.count("cat") == 3
    assert len((tmp_path / "next-2.csv").read_text().splitlines()) == 4


def test_two_writers_of_one_output_leave_one_whole_result(images, teacher, tmp_path, monkeypatch):
    monkeypatch.setenv("GATE", str(tmp_path))
    embed = ("embed", "--init_weight", teacher, "--out", tmp_path / "f.npz", "--data_path")
    writers = [start_main(*embed, images / side, before=pause_before_each_rename) for side in ("train", "val")]
    wait_until(lambda: len(list(tmp_path.glob("waiting-*"))) == 2)
    (tmp_path / "go").touch()
    assert [writer.wait().code for writer in writers] == [0, 0] and not list(tmp_path.glob(".*.partial"))
    with np.load(tmp_path / "f.npz") as stored:
        side = {44: "train", 12: "val"}[len(stored["paths"])]
        expected = diptych.embed(data_path=images / side, init_weight=teacher).features
        np.testing.assert_allclose(stored["features"], expected, atol=1e-5)


def test_linear_replaces_an_earlier_classifier_only_when_told(images, teacher, classifier, tmp_path):
    out = Path(shutil.copy(classifier, tmp_path))
    linear = ("linear", "--data_path", images, "--init_weight", teacher, "--labels_per_class", 2, "--out", out)
    assert "--overwrite" in refused(*linear) and out.read_bytes() == classifier.read_bytes()
    run_main(*linear, "--overwrite")
    assert out.read_bytes() != classifier.read_bytes()


def test_a_finished_run_notices_other_data_and_damaged_files(images, tmp_path):
    run = tmp_path / "run"
    run_main(*TINY, "--exp_dir", run, "--data_path", images, "--max_steps", 2)
    other = make_images(tmp_path / "other", seed=5)
    assert "it learned from other data" in refused("--exp_dir", run, "--data_path", other)

    whole = (run / "encoder.pth").read_bytes()
    (run / "encoder.pth").write_bytes(whole[: len(whole) // 2])
    assert "encoder.pth" in run_main("--exp_dir", run).output and (run / "encoder.pth").read_bytes() == whole
    for path in run.glob("checkpoint*.pth"):
        path.write_bytes(path.read_bytes()[:1000])
    assert "checkpoint.pth" in refused("--exp_dir", run)
