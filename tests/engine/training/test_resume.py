"""A run is a function of its config and its step."""

import shutil

import pytest
import torch

from conftest import (
    ROOT,
    TINY,
    assert_same_run,
    checkpoint,
    losses,
    make_images,
    method_flags,
    refused,
    rows,
    run_main,
    slow_except,
)
from diptych.models.methods import METHODS

FINETUNE = "finetune --mixup 0.5 --cutmix 1 --dp 0.2 --ema 0.9 --erase_p 0.5 --auto_augment rand-m9 --layer_decay 0.8"
VARIANTS = ("dino --ibot 1 --koleo 0.1", "distill --teacher_cache false")
OPTIMIZERS = ("moco --opt sgd", "moco --opt lars", "moco --opt muon")


@pytest.fixture
def run(images, tmp_path):
    def launch(name, *flags, ranks=1, command=()):
        base = ("--data_path", images, "--exp_dir", tmp_path / name, "--max_steps", 8)
        launch.output = run_main(*command, *TINY, *base, *flags, ranks=ranks).output
        return tmp_path / name

    return launch


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "words", slow_except([*METHODS, *VARIANTS, *OPTIMIZERS, FINETUNE], "moco", "spark", "dino", "distill", FINETUNE)
)
def test_two_ranks_resume_mid_epoch_with_other_workers_to_the_same_bits(words, run, teacher):
    flags = () if words == FINETUNE else method_flags(words, teacher)
    options = {"command": words.split() if words == FINETUNE else (), "ranks": 2}
    whole = run("whole", *flags, **options)
    assert checkpoint(run("parts", *flags, "--stop_after_steps", 3, "--dataloader_workers", 1, **options))["step"] == 3
    assert_same_run(whole, run("parts", *flags, "--dataloader_workers", 2, **options))


def test_four_ranks_resume_to_the_same_bits(run):
    run("parts", "--stop_after_steps", 3, ranks=4)
    assert_same_run(run("whole", ranks=4), run("parts", ranks=4))


@pytest.mark.parametrize("words", slow_except([*METHODS, *VARIANTS], "moco", "simclr", "mae", "lejepa", VARIANTS[0]))
def test_in_fp64_one_rank_and_two_give_the_same_run(words, run, teacher):
    flags = (*method_flags(words, teacher), "--precision", "fp64", "--bn_group_size", 4)  # groups of 2 amplify rounding
    if words == "barlowtwins":  # its last bias has no gradient but rounding, which AdamW would scale up
        flags += ("--opt", "sgd", "--base_lr", 0.01)
    assert_same_run(run("one", *flags), run("two", *flags, ranks=2), 1e-8)


@pytest.mark.parametrize("method", ["moco", "spark"])
def test_one_global_batch_norm_group_is_the_same_on_two_ranks(method, run):
    flags = ("--method", method, "--precision", "fp64", "--bn_group_size", "", "--sbn")
    assert_same_run(run("one", *flags), run("two", *flags, ranks=2), 1e-8)


@pytest.mark.parametrize("method", ["moco", "simclr", "spark"])
def test_a_run_goes_from_two_ranks_to_one_with_accumulation_to_four(method, run):
    flags = ("--method", method, "--precision", "fp64")
    run("moved", *flags, "--stop_after_steps", 2, "--accum_steps", 2, ranks=2)
    run("moved", *flags, "--stop_after_steps", 6, "--accum_steps", 4, "--grad_checkpoint")
    assert_same_run(run("whole", *flags), run("moved", *flags, ranks=4), 1e-8)


@pytest.mark.parametrize("words", ["lejepa", "mae", *VARIANTS])
def test_accumulation_and_recomputing_change_nothing(words, run, teacher):
    flags = (*method_flags(words, teacher), "--precision", "fp64", "--bn_group_size", 4)
    assert_same_run(run("whole", *flags), run("parts", *flags, "--accum_steps", 2, "--grad_checkpoint"), 1e-8)


def test_a_finished_run_says_so_and_changes_nothing(run):
    before = contents(run("run"))
    assert contents(run("run", ranks=2)) == before and "is finished" in run.output


def test_contradicting_settings_are_refused_by_name_and_none_need_repeating(run):
    before = contents(folder := run("run", "--stop_after_steps", 3))
    output = refused("--exp_dir", folder, "--bs", 16, "--max_steps", 9, "--seed", 0, "--precision", "auto")
    assert "--bs 16 where the run has 8; --max_steps 9 where the run has 8." in output and contents(folder) == before
    run_main("--exp_dir", folder)
    assert_same_run(folder, run("whole"))


def test_a_run_that_never_took_a_step_may_start_again_with_other_settings(run):
    run("run", "--stop_after_steps", 0)
    assert_same_run(run("run", "--bs", 4), run("whole", "--bs", 4))


def test_a_run_that_never_took_a_step_resumes_from_its_folder_alone_and_never_turns_to_the_demo(run):
    before = contents(folder := run("run", "--stop_after_steps", 0))
    assert "--bs 4 where the run has 8" in refused("--exp_dir", folder, "--bs", 4) and contents(folder) == before
    assert "Resuming at step 0" in run_main("--exp_dir", folder).output
    assert_same_run(folder, run("whole"))


def test_a_run_that_never_took_a_step_is_fitted_again_to_other_images(run, tmp_path):
    run("run", "--stop_after_steps", 0)
    other = (*TINY, "--max_steps", 4, "--data_path", make_images(tmp_path / "other", seed=2))
    for name in ("run", "whole"):
        run_main("--exp_dir", tmp_path / name, *other)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


def test_resume_from_continues_a_snapshot_elsewhere_and_never_goes_back(run):
    whole = run("whole", "--snapshot_every", 3)
    before, flags = contents(whole), ("--resume_from", whole / "checkpoint-00000003.pth")
    run("other", *flags, "--stop_after_steps", 5)
    other = run("other", *flags)
    assert "Resuming at step 5" in run.output and losses(other) == losses(whole)[3:] and contents(whole) == before
    torch.testing.assert_close(checkpoint(other)["module"], checkpoint(whole)["module"], rtol=0, atol=0)
    assert "holds another run" in refused("--exp_dir", run("third", "--seed", 1), *flags)


def test_a_checkpoint_of_format_1_resumes_to_the_losses_it_gave_then(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/run_v1", tmp_path / "run")
    expected = losses(folder)  # its metrics.jsonl goes on to the end, as after a kill
    assert (checkpoint(folder)["format_version"], checkpoint(folder)["step"], len(expected)) == (1, 2, 5)
    output = run_main("--exp_dir", folder, "--data_path", make_images(tmp_path / "data")).output
    assert "Resuming at step 2" in output and [row["step"] for row in rows(folder, "knn_top1")] == [0, 2, 5]
    torch.testing.assert_close(losses(folder), expected, rtol=0, atol=1e-8)
    run_main("--config", folder / "config.yaml", "--exp_dir", tmp_path / "new", "--data_path", tmp_path / "data")
    torch.testing.assert_close(losses(tmp_path / "new"), expected, rtol=0, atol=1e-4)  # initial weights round by CPU


def test_a_run_from_before_a_setting_resumes_with_a_command_that_has_gained_it(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/run_v1", tmp_path / "run")
    expected, flags = (
        losses(folder),
        ("--exp_dir", folder, "--data_path", make_images(tmp_path / "data"), "--freeze_bn"),
    )
    assert "older than --freeze_bn" in run_main(*flags, "--stop_after_steps", 3).output
    run_main("--exp_dir", folder, "--stop_after_steps", 4)
    run_main(*flags)
    torch.testing.assert_close(losses(folder), expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize("method", ["moco", "spark"])
def test_frozen_statistics_stay_those_of_the_starting_weights_while_the_backbone_learns(method, run):
    start = run("start", "--freeze_bn")
    assert "random weights bring no statistics" in run.output
    flags = ("--method", method, "--init_weight", start, "--freeze_bn", "--train_blocks", 0)
    run("parts", *flags, "--stop_after_steps", 3, ranks=2)
    assert_same_run(run("whole", *flags, ranks=2), folder := run("parts", *flags, ranks=2))
    before = {key.removeprefix("encoder."): value for key, value in checkpoint(start)["module"].items()}
    after = {key.partition("encoder.")[2].removeprefix("sp_cnn."): v for key, v in checkpoint(folder)["module"].items()}
    assert before["bn1.running_mean"].any() and not torch.equal(before["bn1.weight"], after["bn1.weight"])
    kept = [key for key in before if "running" in key and key in after]
    assert len(kept) > 10 and all(torch.equal(before[key], after[key]) for key in kept)
