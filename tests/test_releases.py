"""What release d9fa6f7 stored opens, with the answers that it gave then. `fixtures/make_release.py` made the files."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import diptych
from conftest import ROOT, assert_same_run
from diptych.utils.spreadsheet import read_csv

STORED = ROOT / "tests/fixtures/d9fa6f7"
ANSWERS = np.load(STORED / "answers.npz")
SCORES = json.loads((STORED / "scores.json").read_text())
VAL = STORED / "images/val"


@pytest.mark.parametrize("weights", ["encoder", "auto", "joined.pth"])
def test_encoders_give_the_same_features(weights):
    found = diptych.embed(data_path=VAL, init_weight=STORED / weights)
    np.testing.assert_allclose(found.features, ANSWERS[weights], rtol=1e-3, atol=1e-3)
    assert found.paths == np.load(STORED / "features.npz")["paths"].tolist()


@pytest.mark.parametrize("weights", ["linear.pth", "joined_linear.pth", "finetune", "finetune/last.pth"])
def test_classifiers_give_the_same_probabilities_and_distances(weights):
    key = "finetune/best.pth" if weights == "finetune" else weights
    found = diptych.predict(data_path=VAL, init_weight=STORED / weights, probabilities=True, distance=True)
    np.testing.assert_allclose(found.probabilities, ANSWERS[key], atol=1e-4)
    np.testing.assert_allclose(found.distances, ANSWERS[f"{key} distances"], atol=2e-3)
    answer = diptych.load_model(STORED / weights)(VAL / found.paths[0])
    assert list(answer.probabilities.values()) == pytest.approx(ANSWERS[key][0], abs=1e-4)


def test_the_segmenter_draws_the_same_masks_over_its_earlier_ones(tmp_path):
    out = shutil.copytree(STORED / "masks_by_best", tmp_path / "masks")
    found = diptych.predict(data_path=STORED / "masked/images", init_weight=STORED / "segment", out=out)
    assert len(found.masks) == 10
    for path in found.masks:
        assert np.mean(np.array(Image.open(path)) == Image.open(STORED / "masks_by_best" / path.name)) > 0.998


@pytest.mark.parametrize(
    ("name", "score"), [("auto", "few_label_top1"), ("finetune", "val_top1"), ("segment", "val_miou")]
)
def test_reports_are_drawn_again_and_finished_runs_are_left_alone(name, score, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    found = diptych.report(exp_dir=folder)
    assert found.scores[score] == SCORES[name][score] and f"{found.scores[score]:.1f}%" in found.verdict
    before = {path: path.read_bytes() for path in folder.rglob("*.pth")}
    assert getattr(diptych, name)(exp_dir=folder).scores == found.scores
    assert {path: path.read_bytes() for path in folder.rglob("*.pth")} == before


def test_a_stopped_finetuning_resumes_to_the_end_that_it_had_then(tmp_path):
    folder = shutil.copytree(STORED / "finetune_stopped", tmp_path / "run")
    run = diptych.finetune(exp_dir=folder, data_path=STORED / "images")
    assert_same_run(folder, STORED / "finetune", 1e-7)
    assert run.finished and run.scores["val_top1"] == pytest.approx(SCORES["finetune"]["val_top1"])


def test_the_stored_config_starts_a_run(tmp_path):
    flags = {"data_path": STORED / "images", "stop_after_steps": 1}
    assert diptych.pretrain(config=STORED / "encoder/config.yaml", exp_dir=tmp_path, **flags).step == 1


def test_lists_read_as_they_did(tmp_path):
    def listed(path):
        found = diptych.embed(data_path=path, init_weight="pixels")
        return [[name, found.classes[label] if label >= 0 else ""] for name, label in zip(found.paths, found.labels)]

    predicted = shutil.copy(STORED / "predicted.csv", shutil.copytree(VAL, tmp_path / "val"))
    for path in (STORED / "to_label.csv", STORED / "labelled.csv", tmp_path / predicted):
        assert listed(path) == [row[:2] for row in read_csv(path)[1:]]
