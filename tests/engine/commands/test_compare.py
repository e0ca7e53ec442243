"""The compare command: its verdicts on features with known answers, its cache, and its page."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from test_report import Page

import diptych
from conftest import make_images, run_ranks
from diptych.configs.arguments import parse
from diptych.engine.compare import scoring
from diptych.engine.compare.scoring import Features
from diptych.engine.compare.verdict import judge_ranking
from diptych.engine.evaluation.few_labels import draw_labels
from diptych.models.backbones.encoders import get_encoder
from diptych.models.backbones.raw_pixels import RawPixels

TINY = {"model": "mini4", "stem": "standard", "input_size": 16, "precision": "fp32", "dataloader_workers": 0}


def synthetic(separations, scored, rng, pool=120):
    """Three classes whose centres lie so far apart, in noise of its own for each encoder."""
    labels = np.arange(pool + scored) % 3
    features = {
        name: Features(np.eye(3, 12)[labels] * apart + rng.normal(size=(len(labels), 12)), np.arange(len(labels)), 1.0)
        for name, apart in separations.items()
    }
    return features, scoring.Sample(labels, np.arange(len(labels)), pool)


@pytest.fixture
def no_curve(monkeypatch):
    monkeypatch.setattr(scoring, "CURVE", ())


@pytest.mark.parametrize(
    ("separations", "scored", "kind", "words"),
    [
        ({"run": 3.5, "hf:x": 2, "pixels": 1}, 600, "better", "run is better than hf:x"),
        ({"run": 2, "hf:x": 3.5, "pixels": 1}, 600, "better", "Use the download, hf:x."),
        ({"run": 5, "hf:x": 5, "pixels": 1}, 600, "no better", "Use the download, hf:x."),
        ({"run": 1, "pixels": 3}, 600, "worse", "Worse than raw pixels"),
        ({"a": 5, "b": 0, "pixels": 2}, 600, "better", "Worse than raw pixels: b."),
        ({"run": 5, "pixels": 5}, 600, "no better", "No better than raw pixels"),
        ({"run": 2.2, "pixels": 2}, 12, "too few labels", "scored images would do; there are 12."),
    ],
)
def test_verdicts(separations, scored, kind, words, no_curve):
    verdict = judge_ranking(scoring.rank(*synthetic(separations, scored, np.random.default_rng(0)), None, seed=0))
    assert verdict.kind == kind and words in verdict.headline and verdict.advice
    assert ("download" in verdict.headline) == ("download" in words)


def test_one_of_two_equal_encoders_is_seldom_called_better(no_curve):
    rng = np.random.default_rng(0)
    rankings = [scoring.rank(*synthetic({"a": 2, "pixels": 2}, 1000, rng), None, seed) for seed in range(20)]
    assert sum(ranking.entries[1].standing == "behind" for ranking in rankings) <= 2


def test_the_score_is_scikit_learns_on_the_images_that_all_could_read(no_curve):
    features, sample = synthetic({"a": 2, "pixels": 1}, 90, np.random.default_rng(0))
    values = features["pixels"].values_nd
    readable = np.delete(np.arange(210), [5, 150])
    features["a"] = Features(features["a"].values_nd[readable], readable, 1.0)
    ranking = scoring.rank(features, sample, None, seed=3)
    labels, values = sample.labels_n[readable], values[readable]
    values = StandardScaler().fit(values[:119]).transform(values)
    scores = [
        LogisticRegression(C=100 / 12, tol=1e-8).fit(values[rows], labels[rows]).score(values[119:], labels[119:])
        for rows in draw_labels(labels[:119], 10, scoring.DRAWS, seed=3)
    ]
    assert ranking.scored_images == 89 and ranking.entries[1].top1 == pytest.approx(100 * np.mean(scores), abs=0.12)


def save_weights(path, seed):
    torch.manual_seed(seed)
    torch.save(get_encoder("mini4").state_dict(), path)
    return str(path)


def test_the_cache_follows_the_content_of_weights_and_images(images, tmp_path, monkeypatch, no_curve):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    data = shutil.copytree(images, tmp_path / "data")
    weights = save_weights(tmp_path / "w.pth", 0)

    def compare(*names):
        found = diptych.compare(data_path=data, init_weight=names, **TINY)
        return {entry.name: entry for entry in found.entries}

    first = compare(weights)
    copy = shutil.copy(weights, tmp_path / "copy.pth")
    save_weights(weights, 1)
    again = compare(copy, weights, f"{copy},features=layers", f"{copy},input_size=12")
    assert {name for name, entry in again.items() if entry.cached} == {str(copy), "pixels"}
    before, after = first[weights], again[str(copy)]
    assert (before.curve, before.images_per_second) == (after.curve, after.images_per_second)
    assert again[f"{copy},features=layers"].width > after.width

    assert compare("pixels")["pixels"].cached
    Image.open(data / "val/b/004.png").rotate(90).save(data / "val/b/005.png")
    assert not compare("pixels")["pixels"].cached
    monkeypatch.setattr(RawPixels, "forward", lambda self, images: -images.flatten(1))  # as after editing the code
    assert not compare("pixels")["pixels"].cached


def scores_of(data):
    found = diptych.compare(data_path=data, init_weight="random", **TINY | {"precision": "fp64"})
    return found.scored_images, {entry.name: (entry.curve, entry.margin) for entry in found.entries}


def test_two_ranks_give_what_one_does_and_a_small_set_is_scored_whole(tmp_path):
    data = make_images(tmp_path, 9)
    (data / "a/003.png").write_bytes(b"broken")
    alone = scores_of(data)
    assert alone[0] == 17 and run_ranks(scores_of, 2, data) == [alone] * 2


def test_names_stay_text_on_the_page_and_no_input_is_overwritten(images, tmp_path, no_curve):
    weights = save_weights(tmp_path / "<script>{{ 7 }},a=b", 0)
    found = diptych.compare(data_path=images, init_weight=[weights], out=tmp_path / "new/report.html", **TINY)
    page = Page(found.path.parent)
    assert "script" not in page.tags and "svg" in page.tags and weights in page.text and found.verdict in page.text
    with pytest.raises(diptych.UserError, match="one of this command's inputs"):
        diptych.compare(data_path=images, init_weight=["random", f"{weights},input_size=8"], out=weights, overwrite=1)


def test_only_compare_takes_several_weights_and_a_wrong_flag_of_one_is_refused(images):
    _, asked = parse(["compare", "--data_path", "x", "--init_weight", "a", "b", "--init_weight", "c"])
    assert asked.several_weights == ("a", "b", "c") and "init_weight" not in asked.flatten()
    with pytest.raises(diptych.UserError, match="single value"):
        diptych.knn(data_path=images, init_weight=["a", "b"])
    for weights, message in [("random,feature=last", "set one of"), ("random,features=x", "cannot be"), ([], "needs")]:
        with pytest.raises(diptych.UserError, match=message):
            diptych.compare(data_path=images, init_weight=weights)
