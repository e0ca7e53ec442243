"""The tasks `labels` and `numbers`: their mathematics against scikit-learn's, and their commands."""

import csv
import re
import shlex
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn import metrics
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict

import diptych
from conftest import ROOT, checkpoint, make_measured, rows
from diptych.__main__ import main
from diptych.data.sources.values.table import Targets
from diptych.engine.evaluation.probe import Examples
from diptych.engine.tasks.labels.linear import fit_labels
from diptych.engine.tasks.labels.readout import LabelReadout
from diptych.engine.tasks.labels.scoring import LabelScoring
from diptych.engine.tasks.numbers.linear import fit_number, left_out_outputs
from diptych.engine.tasks.numbers.readout import NumberReadout
from diptych.engine.tasks.numbers.scoring import NumberScoring

QUICK = {"dataloader_workers": 0}
SHORT = {"max_steps": 4, "bs": 8, "bn_group_size": 2, "precision": "fp32", **QUICK}


class Scored(SimpleNamespace):
    """What scoring reads of a source."""

    def __init__(self, truth_nk, groups_n=None):
        names = [f"label{number}" for number in range(truth_nk.shape[1])]
        groups_n = np.arange(len(truth_nk)) if groups_n is None else groups_n
        super().__init__(targets=Targets("", names, truth_nk, np.zeros(len(truth_nk), bool)), groups=groups_n)

    def __len__(self):
        return len(self.groups)


def examples_of(features_nd, groups_n=None):
    groups_n = np.arange(len(features_nd)) if groups_n is None else groups_n
    return Examples.of(features_nd.astype(np.float32), np.zeros(len(groups_n), np.int64), groups_n, 0)


def table(path):
    with open(path) as file:
        return list(csv.DictReader(file))


def test_map_and_f1_are_scikit_learns_on_what_is_known():
    rng = np.random.default_rng(0)
    truth_nk = (rng.random((80, 4)) < [0.5, 0.2, 0.1, 0]).astype(float)
    outputs_nk = (2 * truth_nk - 1 + rng.normal(size=truth_nk.shape)).round()  # with ties
    truth_nk[rng.random(truth_nk.shape) < 0.2] = np.nan
    readout = LabelReadout.for_targets(truth_nk)
    found = LabelScoring().scores(readout.answers(outputs_nk), Scored(truth_nk), readout)
    known = [(truth_n[truth_n >= 0], own_n[truth_n >= 0]) for truth_n, own_n in zip(truth_nk.T[:3], outputs_nk.T)]
    assert found["map"] == pytest.approx(100 * np.mean([metrics.average_precision_score(*pair) for pair in known]))
    assert found["macro_f1"] == pytest.approx(100 * np.mean([metrics.f1_score(has, own > 0) for has, own in known]))
    assert found["unscored_labels"] == 1 and found["map_low"] < found["map"] < found["map_high"]


def test_the_scores_of_grades_are_scikit_learns():
    rng = np.random.default_rng(0)
    truth_n = rng.integers(5, size=90)
    readout = NumberReadout.for_targets(truth_n[:, None].astype(float))
    answers = readout.answers((truth_n[:, None] + rng.normal(size=(90, 1)) - readout.mean) / readout.deviation)
    found, values_n = NumberScoring().scores(answers, Scored(truth_n[:, None]), readout), answers["value"][:, 0]
    assert (values_n.min(), values_n.max()) == (0, 4)
    assert found["mae"] == pytest.approx(metrics.mean_absolute_error(truth_n, values_n))
    assert found["r2"] == pytest.approx(metrics.r2_score(truth_n, values_n))
    assert found["kappa"] == pytest.approx(metrics.cohen_kappa_score(truth_n, values_n.round(), weights="quadratic"))


def test_the_intervals_of_the_scores_hold_where_images_come_in_groups():
    rng, groups_n = np.random.default_rng(0), np.arange(160) // 4
    labels, numbers = LabelReadout.for_targets(np.zeros((1, 1))), NumberReadout(0.0, 1.0, 1.0, [], True)

    def draw(count):
        has_n1 = (rng.random((count, 1)) < 0.4).astype(float)
        return has_n1, 1.5 * has_n1 + rng.normal(size=(count, 1))

    true = {"map": 100 * metrics.average_precision_score(*draw(100_000)), "mae": (2 / np.pi) ** 0.5}
    held = []
    for _ in range(25):
        has_n1, outputs_n1 = (values[groups_n] for values in draw(40))
        found = LabelScoring().scores(labels.answers(outputs_n1), Scored(has_n1, groups_n), labels)
        found |= NumberScoring().scores(numbers.answers(outputs_n1), Scored(1.5 * has_n1, groups_n), numbers)
        held.append([found[f"{name}_low"] <= value <= found[f"{name}_high"] for name, value in true.items()])
    assert np.mean(held, axis=0).min() >= 0.84


@pytest.mark.parametrize("width", [5, 60])
def test_leaving_out_each_group_gives_what_fitting_again_would(width):
    rng = np.random.default_rng(width)
    features_nd, wanted_n, groups_n = rng.normal(1, 1, (30, width)), rng.normal(size=30), rng.integers(18, size=30)
    for decay, found_n in zip([0.01, 10], left_out_outputs(features_nd, wanted_n, groups_n, np.array([0.01, 10]))):
        expected_n = cross_val_predict(Ridge(decay), features_nd, wanted_n, groups=groups_n, cv=LeaveOneGroupOut())
        np.testing.assert_allclose(found_n, expected_n, atol=1e-6)


def test_nine_in_ten_truths_of_new_groups_lie_in_their_intervals():
    rng, inside = np.random.default_rng(0), []
    groups_n = np.concatenate([np.arange(120) // 3, 40 + np.arange(400)])
    for _ in range(25):
        features_gd = rng.normal(size=(440, 50))
        truth_n1 = (1000 + 30 * features_gd[:, :5].sum(1) + rng.laplace(0, 20, 440))[groups_n, None]
        features_gd = np.maximum(features_gd @ rng.normal(size=(50, 300)), 0)  # wide and redundant, as a network's are
        examples = examples_of(features_gd[groups_n] + rng.normal(0, 0.05, (520, 300)), groups_n)
        fitted = fit_number(examples.subset(np.arange(120)), truth_n1, NumberReadout.for_targets(truth_n1[:120]))
        answers = fitted.answers(examples.subset(np.arange(120, 520)))
        inside.append(np.mean((answers["low"] <= truth_n1[120:]) & (truth_n1[120:] <= answers["high"])))
    assert 0.87 <= np.mean(inside) <= 0.94


def test_the_interval_is_the_conformal_rank_and_wide_where_errors_are_too_few():
    readout, errors_n1 = NumberReadout(0.0, 1.0, 99.0, [], True), np.arange(1.0, 30)[:, None]
    margins = [
        readout.calibrated(errors_n1[:count], np.zeros((count, 1)), np.arange(count)).margin for count in (8, 9, 19, 29)
    ]
    assert margins == [99, 9, 18, 27]


def test_an_unknown_label_teaches_nothing_and_the_probabilities_are_calibrated():
    rng = np.random.default_rng(0)
    features_nd = rng.normal(size=(2400, 4))
    chance_n = 1 / (1 + np.exp(2 - 2 * features_nd[:, 0]))
    truth_n1 = (rng.random(2400) < chance_n).astype(float)[:, None]
    truth_n1[:2000:2] = np.nan
    examples = examples_of(features_nd)
    answers = fit_labels(examples.subset(np.arange(2000)), truth_n1).answers(examples.subset(np.arange(2000, 2400)))
    assert np.abs(answers["probabilities"][:, 0] - chance_n[2000:]).mean() < 0.04
    outputs_bk = torch.zeros(1, 2, requires_grad=True)
    LabelReadout.for_targets(np.zeros((1, 2))).loss(outputs_bk, torch.tensor([[np.nan, 0.0]])).backward()
    assert outputs_bk.grad.tolist() == [[0.0, 0.25]]


@pytest.mark.parametrize(("page", "source", "header"), [("labels", "tags", "labels"), ("numbers", "grade", "severity")])
def test_the_commands_of_the_page_work_as_printed(page, source, header, teacher, tmp_path, monkeypatch):
    text = (ROOT / f"docs/{page}.md").read_text()
    listed = make_measured(tmp_path, 48, [source], name="leaves.csv") / "leaves.csv"
    listed.write_text(listed.read_text().replace(source, header).replace("red", "rust").replace("striped", "miner"))
    assert listed.read_text().splitlines()[0] in text
    shutil.copytree(teacher, tmp_path / "runs/best")
    monkeypatch.chdir(tmp_path)
    for words in map(shlex.split, re.findall(r"^diptych (.*)", text, re.MULTILINE)):
        assert main([*words, "--dataloader_workers", "0", *["--max_steps", "3"] * (words[0] == "finetune")]) == 0
    names = {}
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names)
    answer, found, truths = names["answer"], table("found.csv"), [row[header] for row in table(listed)]
    if page == "labels":
        assert list(found[0]) == ["path", "labels", "p_miner", "p_rust"] and answer.labels == ["miner", "rust"]
        given = ["|".join(sorted(truth.split("|"))).replace("none", "") for truth in truths]
        assert np.mean([row["labels"] == own for row, own in zip(found, given)]) > 0.8
    else:
        assert list(found[0]) == ["path", "value", "low", "high"]
        assert [float(cell) for cell in list(found[3].values())[1:]] == pytest.approx(
            [*vars(answer).values()], abs=1e-4
        )
        assert np.mean([abs(float(row["value"]) - int(truth)) for row, truth in zip(found, truths)]) < 0.5
    [run] = (path for path in (tmp_path / "runs").iterdir() if path.name != "best")
    last = rows(run, "val_images")[-1]
    assert (last["val_images"], last["folds"]) == (48, 5) and "gain" in last
    for report in (run / "report.html", next(tmp_path.glob("*_report.html"))):
        section = "<h2>Each label" if page == "labels" else "<h2>The largest errors"
        assert "cross-validated in 5 folds" in report.read_text() and section in report.read_text()


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder = make_measured(tmp_path_factory.mktemp("measured"), 40, ["red", "striped", "weight"], name="list.csv")
    return folder / "list.csv"


def test_label_column_given_twice_means_both_and_a_changed_table_is_kept(measured, teacher, tmp_path):
    model, out = tmp_path / "model.pth", tmp_path / "found.csv"
    words = ["linear", "--data_path", measured.parent / "images", "--labels", measured, "--init_weight", teacher]
    assert main([*map(str, words), "--out", str(model), "--label_column", "red", "--label_column", "striped"]) == 0
    for _ in range(2):
        found = diptych.predict(data_path=measured, init_weight=model, out=out, **QUICK)
    assert found.classes == ["red", "striped"] and found.scores["predict_map"] > 90
    assert table(out)[3] == {"path": "images/003.png", "labels": "red|striped"}
    out.write_text(out.read_text().replace("red|striped", "red", 1))
    with pytest.raises(diptych.UserError, match="--overwrite"):
        diptych.predict(data_path=measured, init_weight=model, out=out)
    with pytest.raises(diptych.UserError, match="--distance is not for a model of several labels"):
        diptych.predict(data_path=measured, init_weight=model, distance=True)


def test_what_a_model_picked_is_learned_from_and_not_scored(measured, teacher):
    header, *lines = measured.read_text().splitlines()
    chosen = [f"{line},{'model' if number >= 15 else 'random'}" for number, line in enumerate(lines)]
    (picked := measured.with_name("picked.csv")).write_text("\n".join([f"{header},chosen", *chosen]))
    found = diptych.linear(data_path=picked, label_column="weight", init_weight=teacher, **QUICK)
    assert (found.images, found.score_name, found.outcome, found.top1) == (15, "mae", "better", None)
    assert found.score_low < found.score == found.scores["linear_mae"] and "mean absolute error" in found.headline


def test_a_run_keeps_its_task_and_falls_back_on_the_linear_head(measured, teacher, tmp_path):
    flags = {"data_path": measured, "label_column": "weight", "init_weight": teacher, "folds": 0, **SHORT}
    with pytest.raises(diptych.UserError, match="--mixup is for classes"):
        diptych.finetune(exp_dir=tmp_path, mixup=0.2, **flags)
    diptych.finetune(exp_dir=tmp_path, base_lr=50, stop_after_steps=2, **flags)
    with pytest.raises(diptych.UserError, match="--target class where the run has number"):
        diptych.finetune(exp_dir=tmp_path, target="class")
    run = diptych.finetune(exp_dir=tmp_path, **QUICK)
    first, *_, last = rows(tmp_path, "val_mae")
    assert run.scores["val_mae"] == first["val_mae"] < last["val_mae"] and "did not beat it" in run.verdict
    linear = diptych.linear(**{name: flags[name] for name in ("data_path", "label_column", "init_weight", "folds")})
    assert linear.score == pytest.approx(first["val_mae"], rel=1e-3)


def test_a_run_from_before_these_targets_goes_on_with_its_classes(teacher, tmp_path):
    flags = {"data_path": make_measured(tmp_path, 24, ["tags"]), "label_column": "tags", "init_weight": teacher}
    flags |= {"exp_dir": tmp_path / "run", "folds": 0, **SHORT}
    diptych.finetune(target="class", stop_after_steps=2, **flags)
    stored = checkpoint(tmp_path / "run")
    for values in (stored["args"], stored["given"]):
        del values["target"]
        values["label_column"] = "tags"
    torch.save(stored, tmp_path / "run/checkpoint.pth")
    run = diptych.finetune(**flags)
    assert run.finished and "val_top1" in run.scores and "red|striped" in diptych.load_model(run.path).classes


def test_a_joined_encoder_keeps_all_its_parts_unless_training_beats_them(measured, tmp_path):
    joined = ROOT / "tests/fixtures/d9fa6f7/joined.pth"
    flags = {"data_path": measured, "label_column": "weight", "init_weight": joined, "folds": 0}
    run = diptych.finetune(exp_dir=tmp_path, base_lr=50, **flags, **SHORT)
    assert "the whole joined encoder" in run.verdict
    assert run.scores["val_mae"] == pytest.approx(diptych.linear(**flags, **QUICK).score, rel=1e-3)
    assert diptych.predict(data_path=measured, label_column="weight", init_weight=tmp_path).scores["predict_r2"] > 0.5
