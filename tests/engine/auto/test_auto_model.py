"""auto with --labels and --min_speed. Steps and speeds are stated, so nothing is timed."""

import csv
from functools import partial

import numpy as np
import pytest
from test_auto import without_network

import diptych
from conftest import checkpoint, make_images, refused, run_main, write_list
from diptych.engine.auto import plan, speed
from diptych.engine.store.run.search_file import read_search
from diptych.engine.store.weights import read_weights

SPEEDS = {"ws_quick8": 8000, "ws_quick16": 4000, "ws_quick24": 2000, "ws_quick40": 1000}  # and 100 for any other


def with_stated_speeds(download):
    without_network(download)
    speed.PRETRAINED = "hf:nobody/nothing"
    speed.measure_speed = lambda weights, *_: 100 if weights.joined else SPEEDS[weights.settings["model"]]
    plan.SCRATCH_SHARE = 0


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    images = sorted(make_images(folder / "images", 24).glob("*/*"))
    return (
        folder / "images",
        write_list(folder / "labels.csv", images[::3]),
        write_list(folder / "new.csv", images[1::6]),
    )


def auto(data, teacher, folder, *more, run=run_main):
    words = ("auto", "--data_path", data[0], "--labels", data[1], "--budget_minutes", 9, "--exp_dir", folder)
    return run(*words, *more, before=partial(with_stated_speeds, teacher))


def test_the_labels_that_choose_the_encoder_are_not_scored_and_other_labels_are_noticed(data, teacher, tmp_path):
    auto(data, teacher, tmp_path, "--min_speed", 50)
    found = diptych.auto(exp_dir=tmp_path, labels=data[1])
    assert found.scores["val_images"] == 8 == len(read_search(tmp_path).probe["names"])
    assert found.verdict.startswith("The classifier's accuracy is") and not (tmp_path / "student").exists()
    assert diptych.load_model(tmp_path).classes == ["a", "b"]
    with pytest.raises(diptych.UserError, match="learned from other labels"):
        diptych.auto(exp_dir=tmp_path, labels=data[2])


def test_a_student_is_fast_enough_is_what_was_scored_and_never_sees_the_held_out_images(data, teacher, tmp_path):
    auto(data, teacher, tmp_path, "--min_speed", 3000, "--eval_path", data[2])
    found, student = diptych.report(exp_dir=tmp_path), read_weights(str(tmp_path))
    assert found.scores["images_per_sec"] == 4000 and student.settings["model"] == "ws_quick16" and not student.joined
    predicted = diptych.predict(data_path=data[2], init_weight=tmp_path)
    assert predicted.scores["predict_top1"] == pytest.approx(found.scores["val_top1"])
    assert [checkpoint(tmp_path / run)["data"]["count"] for run in ("continued", "student")] == [40, 40]
    page = (tmp_path / "report.html").read_text()
    assert "Score against speed" in page and "slow model" in page and "40.0 times as fast" in page

    with data[2].open() as file:
        paths = [row["path"] for row in csv.DictReader(file)]
    before = [answer.confidence for answer in diptych.load_model(tmp_path)(paths)]
    np.testing.assert_allclose(before, predicted.confidences, atol=1e-5)
    (tmp_path / "joined.pth").write_bytes(b"cut")
    auto(data, teacher, tmp_path)
    np.testing.assert_allclose([answer.confidence for answer in diptych.load_model(tmp_path)(paths)], before, atol=1e-4)


def test_a_speed_out_of_reach_is_refused_before_anything_is_written(data, tmp_path, monkeypatch):
    monkeypatch.setattr(speed, "TIMED_SECONDS", 0.05)
    with pytest.raises(diptych.UserError, match=r"out of reach.*Give --min_speed \d+ or less"):
        diptych.auto(exp_dir=tmp_path / "run", data_path=data[0], labels=data[1], budget_minutes=9, min_speed=1e9)
    assert not (tmp_path / "run").exists()
    words = ("auto", "--data_path", data[0], "--budget_minutes", 9, "--min_speed", 9, "--exp_dir", tmp_path)
    assert "takes --labels" in refused(*words)


def test_a_number_gives_a_model_of_the_number(data, teacher, tmp_path):
    rows = (
        f"{image},{10 * (image.parent.name == 'b') + int(image.stem) / 50}" for image in sorted(data[0].glob("*/*"))
    )
    (tmp_path / "weights.csv").write_text("\n".join(["path,weight", *rows][:-4]))
    auto((data[0], tmp_path / "weights.csv"), teacher, tmp_path / "run", "--min_speed", 3000)
    scores = diptych.report(exp_dir=tmp_path / "run").scores
    assert scores["val_mae"] < scores["val_constant_mae"] and scores["images_per_sec"] == 4000
    light, heavy = diptych.load_model(tmp_path / "run")([data[0] / "a/023.png", data[0] / "b/023.png"])
    assert light.value < heavy.value
