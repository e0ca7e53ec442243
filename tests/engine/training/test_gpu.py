"""`make test-gpu`. Skipped without a GPU."""

import os
import signal

import numpy as np
import pytest
import torch

from conftest import TINY, assert_same_run, losses, run_main, start_main
from diptych import dist
from diptych.engine.training.step import Stepper
from diptych.models.layers.norms import GroupedBatchNorm

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each rank")


@pytest.fixture
def run(images, tmp_path):
    def launch(name, *flags, ranks=1):
        base = ("--data_path", images, "--exp_dir", tmp_path / name, "--max_steps", 16, "--deterministic")
        assert "x cuda" in run_main(*TINY, *base, *flags, ranks=ranks).output
        return tmp_path / name

    return launch


@pytest.mark.parametrize("method", ["moco", "simclr", "spark"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=two_gpus)])
def test_each_precision_trains_and_resumes_to_the_same_bits(method, precision, ranks, run):
    flags = ("--method", method, "--precision", precision)
    run("parts", *flags, "--stop_after_steps", 3, ranks=ranks)
    whole = run("whole", *flags, ranks=ranks)
    assert_same_run(whole, run("parts", *flags, ranks=ranks))
    assert np.isfinite(losses(whole)[-1][1])


@two_gpus
@pytest.mark.parametrize("method", ["moco", "simclr", "spark"])
def test_in_fp64_nccl_on_two_gpus_gives_the_run_of_one(method, run):
    flags = ("--method", method, "--precision", "fp64", "--views_on", "loader")
    assert_same_run(run("one", *flags), run("two", *flags, ranks=2), 1e-8)


@pytest.mark.parametrize("flags", [("--compile",), ("--accum_steps", 2), ("--dataloader_workers", 0)])
def test_how_a_step_is_computed_changes_only_its_rounding(flags, run):
    assert_same_run(run("plain", "--precision", "fp64"), run("other", "--precision", "fp64", *flags), 1e-6)


@two_gpus
def test_synchronized_batch_norm_on_two_gpus_gives_the_run_of_one(run):
    flags = ("--precision", "fp64", "--views_on", "loader", "--bn_group_size", "", "--sbn")
    assert_same_run(run("one", *flags), run("two", *flags, ranks=2), 1e-8)


@pytest.mark.parametrize("side", [4, 128])  # side by side, and group by group
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grouped_batch_norm_equals_the_cpus(side, dtype):
    images, weights = torch.randn(2, 16, 32, side, side).to(dtype)
    results = []
    for device in ("cpu", "cuda"):
        norm = GroupedBatchNorm(torch.nn.BatchNorm2d(32), 4).to(device)
        x = images.to(device, memory_format=torch.channels_last, copy=True).requires_grad_()
        y = norm(x)
        y.backward(weights.to(device))
        results.append([y, x.grad, norm.seen])
    torch.testing.assert_close(*results, check_device=False, rtol=0.02, atol=0.02)


def die_in_step_3():
    train_step = Stepper.train_step

    def dying(self, step, *batch):
        if step == 3 and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return train_step(self, step, *batch)

    Stepper.train_step = dying


@two_gpus
def test_under_nccl_a_dead_rank_is_named_soon_and_the_restart_is_exact(run, images, tmp_path):
    flags = ("--data_path", images, "--exp_dir", tmp_path / "killed", "--max_steps", 16, "--deterministic")
    output = start_main(*TINY, *flags, "--save_every", 2, ranks=2, before=die_in_step_3).wait(120).output
    assert "Lost contact: rank 1" in output
    assert_same_run(run("whole", ranks=2), run("killed", ranks=2))


def allow_only_300_mb():
    torch.cuda.set_per_process_memory_fraction(300e6 / torch.cuda.get_device_properties(0).total_memory)


def test_a_gpu_that_runs_out_of_memory_goes_on_in_parts(images, tmp_path):
    flags = ("--data_path", images, "--exp_dir", tmp_path, "--max_steps", 2, "--precision", "fp32")
    large = ("--model", "ws_mini32", "--input_size", 128, "--bs", 32)
    assert "Memory ran out" in run_main(*TINY, *flags, *large, before=allow_only_300_mb).output


def test_fp32_features_are_the_cpus(images, tmp_path, monkeypatch):
    flags = ("embed", "--data_path", images, "--init_weight", "random", "--model", "resnet18", "--input_size", 64)
    run_main(*flags, "--out", tmp_path / "cuda.npz")
    monkeypatch.setenv("DIPTYCH_DEVICE", "cpu")
    run_main(*flags, "--out", tmp_path / "cpu.npz")
    on_gpu, on_cpu = (np.load(tmp_path / name)["features"] for name in ("cuda.npz", "cpu.npz"))
    assert np.linalg.norm(on_gpu - on_cpu) < 1e-4 * np.linalg.norm(on_cpu)
