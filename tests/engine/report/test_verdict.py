"""A run's verdict beside raw pixels and its starting weights, and the warnings while it runs."""

import dataclasses
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from test_report import FINETUNE, PUBLIC, history, judge
from torch import nn

from conftest import monitor_of
from diptych.configs.arguments import parse
from diptych.engine.evaluation import neighbours
from diptych.engine.evaluation.intervals import paired_difference
from diptych.engine.report.health import below_pixels_warning, collapse_reason
from diptych.models.backbones.raw_pixels import RawPixels


def over_pixels(gain, margin=2.0):
    return {"pixel_gain": gain, "pixel_gain_margin": margin}


@pytest.mark.parametrize(
    ("run", "kind", "beginning"),
    [
        (history(8, **over_pixels(5)), "better", "Better than raw pixels and the starting weights"),
        (history(8, **over_pixels(-5)), "worse", "Worse than raw pixels: kNN accuracy is 68.0%, against 73.0%"),
        (history(8, **over_pixels(-1)), "no better", "No better than raw pixels"),
        (history(8, **over_pixels(3, 6)), "too few labels", "Too few labels to tell this run from raw pixels"),
        (history(-5, **over_pixels(9)), "worse", "Worse than the starting weights"),
        (history(1, settings=PUBLIC, **over_pixels(9)), "no better", "Use the download, timm:resnet18. No better"),
        (history(-5, settings=PUBLIC, **over_pixels(-9)), "worse", "Use the download, timm:resnet18. Worse than raw"),
        (history(0, settings=PUBLIC, effective_rank=1.1), "collapsed", "Use the download, timm:resnet18. Collapsed"),
        (history(-5, settings={"init_weight": "runs/a"}), "worse", "Keep the starting weights, runs/a."),
        (history(8, settings=FINETUNE, **over_pixels(-5)), "worse", "Worse than raw pixels: the classifier"),
        (history(knn_top1=50.0, **over_pixels(-5)), "worse", "Worse than raw pixels"),
        (history(8, raw_pixel_knn_top1=70.0), "no better", "No better than raw pixels"),  # unpaired, as in the release
    ],
)
def test_the_headline_leads_with_the_baseline_that_the_run_does_worst_against(run, kind, beginning):
    verdict = judge(run)
    assert verdict.kind == kind and verdict.headline.startswith(beginning) and verdict.advice


def test_a_wide_interval_is_too_few_labels_and_says_how_many_would_do():
    verdict = judge(dataclasses.replace(history(16.7, gain_margin=23, images=90), queries=18))
    assert verdict.kind == "too few labels" and "About 70 scored images would do; there are 18" in verdict.headline


def synthetic_kind(before, after, pixels, rng, bank=300, queries=200):
    """The verdict on features of four classes whose centres lie so far apart, each in its own noise."""
    labels = torch.arange(bank + queries) % 4

    def right(apart):
        features = torch.eye(4, 16)[labels] * apart + torch.from_numpy(rng.normal(size=(len(labels), 16)))
        similarity, position = neighbours.nearest(features[bank:], [features[:bank]], neighbours.neighbour_count(bank))
        return (neighbours.knn_vote(similarity, labels[position], 4)[:, 0] == labels[bank:]).numpy()

    now = right(after)
    gain, margin = paired_difference(now, right(before), np.arange(queries))
    run = history(gain, gain_margin=margin, **over_pixels(*paired_difference(now, right(pixels), np.arange(queries))))
    return judge(dataclasses.replace(run, queries=queries)).kind


def test_verdicts_on_features_with_known_answers():
    rng = np.random.default_rng(0)
    assert [synthetic_kind(2, 2, 0, rng) for _ in range(150)].count("better") <= 8  # 2.5% is promised
    assert {synthetic_kind(1.5, 3.5, 1, rng) for _ in range(5)} == {"better"}
    assert {synthetic_kind(0, 1.5, 3.5, rng) for _ in range(5)} == {"worse"}


def test_raw_pixels_are_paired_even_where_step_0_was_scored_by_another_launch(images):
    encoder = nn.ModuleDict({"encoder": RawPixels(1)})
    pixels = monitor_of(images).score_run(encoder, 0)["raw_pixel_knn_top1"]
    later = monitor_of(images).score_run(encoder, 9)
    assert pixels > later["knn_top1"] and later["pixel_gain"] == pytest.approx(later["knn_top1"] - pixels)


def test_the_compare_command_survives_a_shell_and_reads_the_labels_as_the_run_did():
    settings = {"data_path": ["/unlabelled"], "eval_path": "/it's $(here)", "exclude": ["-old*"], "group_column": "a b"}
    run = dataclasses.replace(history(8, settings=settings), folder=Path("/my run; ls"))
    (line,) = judge(run).commands.values()
    command, asked = parse(shlex.split(line)[1:])
    assert (command, asked.several_weights) == ("compare", ("/my run; ls", "hf:facebook/dinov2-small"))
    assert (asked["data_path"], asked["exclude"], asked["group_column"]) == (("/it's $(here)",), ("-old*",), "a b")
    assert "LABELLED_IMAGES" in str(judge(history(settings=settings)).commands)


@pytest.mark.parametrize(
    ("step", "loss", "chance", "pos_cos", "neg_cos", "collapsed"),
    [
        (26, 5.446, 5.549, 0.927, 0.927, True),  # MoCo on blood cells, which never recovers
        (60, 5.531, 5.549, 0.974, 0.970, True),
        (10, 5.531, 5.549, 0.974, 0.970, False),  # too early to say
        (20, 5.075, 4.852, 0.091, -0.001, False),  # MoCo on the same cells, which goes on to learn
        (60, 5.100, 5.549, 0.990, 0.920, False),
    ],
)
def test_collapse_is_told_from_a_slow_start(step, loss, chance, pos_cos, neg_cos, collapsed):
    row = {"step": step, "loss": loss, "chance_loss": chance, "pos_cos": pos_cos, "neg_cos": neg_cos}
    assert bool(collapse_reason(row)) == collapsed


def test_a_score_below_raw_pixels_is_warned_of_only_late_and_only_if_clear():
    assert "worse than raw pixels (-9.0 ± 2.0" in below_pixels_warning({"step": 60} | over_pixels(-9), 100)
    assert not below_pixels_warning({"step": 20} | over_pixels(-9), 100)
    assert not below_pixels_warning({"step": 60} | over_pixels(-1), 100)
