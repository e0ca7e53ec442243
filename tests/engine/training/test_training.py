"""Whole runs: what they write, what they fit, and what they refuse."""

import json
import re
import time

import numpy as np
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from conftest import TINY, assert_same_run, checkpoint, losses, make_images, refused, rows, run_main
from diptych.data.sources.source import Source


def settings(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_a_run_writes_its_folder_and_its_config_repeats_it(images, tmp_path):
    run = tmp_path / "run"
    flags = ("--data_path", images, "--model", "ws_mini4", "--ep", 6, "--timezone", "Asia/Tokyo", "--profile")
    output = run_main("--exp_dir", run, *flags, ranks=2).output
    for name in ("input_size", "bs", "queue_size", "momentum", "wp_ep", "bn_group_size"):
        assert output.count(f"Chose --{name} {settings(run)[name]}: ") == 1
    assert re.match(r"\[\d\d-\d\d \d\d:\d\d:\d\d \w+\.py:\d+\] ", output)
    assert "Chose --bs" in (run / "stdout_backup.txt").read_text() and (run / "stderr_backup.txt").exists()
    state = checkpoint(run)
    assert [state[key] for key in ("step", "epoch", "arch", "input_size", "is_pretrain")] == [
        6,
        6,
        "ws_mini4",
        16,
        True,
    ]
    assert {"epoch", "lr", "images_per_sec", "seconds", "pos_cos", "neg_cos"} <= rows(run)[0].keys()
    assert [row["step"] for row in rows(run, "knn_top1")] == [0, 6]
    assert len((run / "pretrain_log.txt").read_text().splitlines()) == 6
    assert any("convolution" in event["name"] for event in json.loads((run / "trace.json").read_text())["traceEvents"])
    board = EventAccumulator(str(run / "tensorboard_log")).Reload()
    np.testing.assert_allclose([(e.step, e.value) for e in board.Scalars("pretrain_train/loss")], losses(run), 1e-6)
    assert board.Tags()["images"] and board.Tags()["histograms"]
    run_main("--config", run / "config.yaml", "--exp_dir", tmp_path / "again", ranks=2)
    assert_same_run(run, tmp_path / "again")


def test_without_data_it_says_so_and_learns_from_the_bundled_images(tmp_path):
    output = run_main("--exp_dir", tmp_path, "--max_steps", 60, "--model", "ws_mini8", "--eval_images", 1000).output
    assert "bundled cut of Fashion-MNIST" in output and "raw pixels: " in output
    values = [loss for _, loss in losses(tmp_path)]
    assert np.mean(values[-10:]) < 0.9 * rows(tmp_path)[0]["chance_loss"]


def test_a_budget_is_fitted_once(images, tmp_path):
    flags = (*TINY, "--data_path", images, "--exp_dir", tmp_path, "--budget_minutes", 0.5)
    steps = int(re.search(r"Chose --max_steps (\d+)", run_main(*flags, "--stop_after_steps", 1).output)[1])
    assert "Chose" not in run_main(*flags, "--stop_after_steps", 2, before=slow_down_reading).output
    assert steps > 2 and checkpoint(tmp_path)["args"]["max_steps"] == steps and checkpoint(tmp_path)["step"] == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--data_path", "nowhere"), "does not exist"),
        (("--model", "ws_resnet81"), "Did you mean 'ws_resnet"),
        (("--method", "simclear"), "Did you mean 'simclr'"),
        (("--base-lr", 1), "Did you mean '--base_lr'"),
        (("--bs", 9), "does not divide among 2 ranks"),
        (("--bs", 64), "more than the 44"),
        (("--bn_group_size", 8), "--bn_group_size 8 does not divide"),
        (("--accum_steps", 3), "--accum_steps 3 does not divide"),
        (("--sbn",), "excludes --bn_group_size"),
        (("--large_views", 1), "takes 2 to 64 views"),
        (("--timezone", "Europe/Pariss"), "Europe/Paris'"),
        (("--resume_from", __file__), "no Diptych checkpoint"),
        (("--init_weight", __file__), "test_training.py"),
        (("--method", "spark", "--model", "resnet18"), "too small to mask"),
        (("--model", "vit_tiny_patch16_224", "--input_size", 32, "--small_views", 1, "--small_size", 20), "20x20"),
    ],
)
def test_bad_input_gets_one_message_and_nothing_is_written(flags, message, images, tmp_path):
    output = refused(*TINY, "--data_path", images, "--exp_dir", tmp_path / "run", *flags, ranks=2)
    assert output.count("Error") == 1 and message in output and not (tmp_path / "run").exists()


def test_a_folder_without_images_or_with_other_weights_is_refused(images, tmp_path):
    assert "No images found" in refused("--data_path", tmp_path, "--exp_dir", tmp_path / "run")
    for name in ("encoder.pth", "checkpoint.pth"):
        torch.save({"weight": torch.ones(1)}, tmp_path / name)
        assert name in refused(*TINY, "--data_path", images, "--exp_dir", tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint.pth", "encoder.pth"]


@pytest.mark.parametrize(
    "flags",
    [
        "--method mocov3 --model test_vit --input_size 32 --small_views 2 --opt lamb --clip 1",
        "--method byol --model test_vit --input_size 32 --opt lars --precision bf16",
        "--method simclr --model test_vit --input_size 32 --small_views 1 --views_on device",
        "--method vicreg --model test_vit --input_size 32 --grad_checkpoint",
        "--symmetric --eqco_alpha 256 --small_views 2 --stem small --opt sgd --precision fp16 --input_size 12x16",
    ],
)
def test_other_backbones_views_and_optimizers_train(flags, images, tmp_path):
    flags = (*TINY, "--data_path", images, "--exp_dir", tmp_path, "--max_steps", 12, *flags.split())
    run_main(*flags, "--stop_after_steps", 0, ranks=2)
    before = torch.load(tmp_path / "encoder.pth")
    run_main(*flags, ranks=2)
    after = torch.load(tmp_path / "encoder.pth")
    assert np.isfinite(losses(tmp_path)[-1][1])
    assert all(not torch.equal(before[name], after[name]) for name in list(before)[:2])


def test_the_continue_recipe_leaves_the_backbone_alone_while_the_head_warms_up(images, tmp_path):
    run_main(*TINY, "--data_path", images, "--exp_dir", tmp_path / "first", "--max_steps", 2)
    flags = ("--config", "continue", "--data_path", images, "--exp_dir", tmp_path / "second", "--max_steps", 40)
    start = checkpoint(tmp_path / "first")["module"]["encoder.conv1.weight"]
    for step, same in ((4, True), (40, False)):
        run_main(*flags, "--bs", 8, "--init_weight", tmp_path / "first", "--stop_after_steps", step)
        assert torch.equal(checkpoint(tmp_path / "second")["module"]["encoder.conv1.weight"], start) == same
    assert rows(tmp_path / "second", "knn_top1")[0]["knn_top1"] == rows(tmp_path / "first", "knn_top1")[-1]["knn_top1"]


def test_finetuning_learns_and_its_folder_stands_for_the_last_step(tmp_path):
    data, run = make_images(tmp_path / "data", 30, classes=("x", "y")), tmp_path / "run"
    run_main("finetune", *TINY, "--data_path", data, "--exp_dir", run, "--max_steps", 120, "--base_lr", 0.3)
    scores = rows(run, "val_top1")[1:]
    best, last = (torch.load(run / name, weights_only=True) for name in ("best.pth", "last.pth"))
    assert scores[-1]["val_top1"] > 90 and {"val_top5", "val_balanced"} <= scores[-1].keys()
    assert (best["step"], last["step"]) == (120, 120)
    assert best["classes"] == ["x", "y"] and not checkpoint(run)["is_pretrain"]
    assert "with `finetune`" in refused("--exp_dir", run)


def test_collapse_is_warned_of_as_it_happens(tmp_path):
    flags = "--method byol --model quick8 --proj_norm none --opt adamw --base_lr 0.2 --max_steps 60 --bs 32"
    output = run_main("--exp_dir", tmp_path, *flags.split(), "--eval_images", 200).output
    assert output.index("Signs of collapse") < output.index("step 60, ")


def slow_down_reading():
    from diptych.engine.training import run_logger

    read, run_logger.WAITING_SECONDS = Source.read, 0.1
    Source.read = lambda *args, **options: time.sleep(0.02) or read(*args, **options)


def test_a_run_that_waits_for_data_names_the_cure(images, tmp_path):
    output = run_main(*TINY, "--data_path", images, "--exp_dir", tmp_path, "--max_steps", 8, before=slow_down_reading)
    assert output.output.count("waits for data") == 1 and "`pack`" in output.output


@pytest.mark.parametrize(("size", "warned"), [(44, False), (45, True)])
def test_a_queue_longer_than_the_data_is_warned_of(size, warned, images, tmp_path):
    flags = (*TINY, "--data_path", images, "--exp_dir", tmp_path, "--queue_size", size, "--stop_after_steps", 0)
    assert ("longer than the data (44 images)" in run_main(*flags).output) == warned


def plant_a_deadline_that_has_passed():
    from diptych.engine.training import budget

    def plan(draft, trial, task, *_):
        task.deadline = time.monotonic()
        return 50, "planted"

    budget.steps_within_budget = plan


def test_a_run_that_would_overrun_its_budget_is_scored_and_saved_early_and_can_go_on(images, tmp_path):
    flags = (*TINY, "--data_path", images, "--exp_dir", tmp_path, "--budget_minutes", 1)
    assert "The budget ends at step 1." in run_main(*flags, before=plant_a_deadline_that_has_passed).output
    assert checkpoint(tmp_path)["step"] == rows(tmp_path, "knn_top1")[-1]["step"] == 1
    run_main(*flags)
    assert checkpoint(tmp_path)["step"] == 50
