"""Whole commands on a stand-in for Apple's GPU. They also take most of the paths that CUDA takes."""

import os
from unittest import mock

import fake_mps
import numpy as np
import pytest
import torch

from conftest import TINY, TINY_VIT, losses, make_masked, method_flags, refused, run_main, slow_except
from diptych.engine.training.step import Stepper
from diptych.models.backbones.encoders import skeleton
from diptych.models.backbones.raw_pixels import RawPixels
from diptych.models.methods import METHODS
from diptych.utils import hardware

FP32 = ("--precision", "fp32")


def on_mps(*args):
    return run_main(*args, before=fake_mps.use_it).output


@pytest.mark.parametrize(
    "words", slow_except([*METHODS, "moco --opt muon", "dino --lora_rank 2 --accum_steps 2"], "moco", "spark", "dino")
)
def test_a_method_trains_and_resumes_with_the_cpus_losses(words, images, teacher, tmp_path):
    flags = (*TINY, *FP32, *method_flags(words, teacher), "--data_path", images, "--max_steps", 2)
    run_main(*flags, "--exp_dir", tmp_path / "cpu")
    assert "1 x mps" in on_mps(*flags, "--exp_dir", tmp_path / "mps", "--stop_after_steps", 1)
    on_mps(*flags, "--exp_dir", tmp_path / "mps")
    np.testing.assert_allclose(losses(tmp_path / "mps"), losses(tmp_path / "cpu"), rtol=0.01)


@pytest.mark.parametrize("command", ["finetune", "segment"])
@pytest.mark.parametrize("model", ["resnet18", TINY_VIT])
def test_a_task_trains_and_predicts(command, model, images, tmp_path):
    data = make_masked(tmp_path / "data") if command == "segment" else images
    flags = ("--model", model, "--init_weight", "random", "--input_size", 32, "--max_steps", 2)
    on_mps(command, *TINY, *flags, "--data_path", data, "--exp_dir", tmp_path / "run")
    new_images, out = (data / "images", "masks") if command == "segment" else (data / "val", "labels.csv")
    on_mps("predict", "--init_weight", tmp_path / "run", "--data_path", new_images, "--out", tmp_path / out)
    assert len(list((tmp_path / out).iterdir()) if command == "segment" else (tmp_path / out).read_bytes()) >= 12


@pytest.mark.parametrize(
    "words",
    [
        "knn",
        "linear --out head.pth",
        "embed --out features.npz",
        "compare --out page.html",
        "select --count 4 --out list.csv",
        "finetune --max_steps 2 --bs 8 --exp_dir run",
        "--max_steps 2 --bs 8 --exp_dir run",
    ],
)
def test_a_command_uses_trained_weights(words, images, teacher, tmp_path):
    *flags, last = words.split()
    writes = bool(flags)
    output = on_mps(*flags, tmp_path / last if writes else last, "--data_path", images, "--init_weight", teacher)
    assert (tmp_path / last).exists() if writes else "top1" in output


def test_what_apples_gpu_cannot_do_is_refused(images, tmp_path, monkeypatch):
    flags = (*TINY, "--data_path", images, "--exp_dir", tmp_path / "run")
    assert "has no fp64" in refused(*flags, "--precision", "fp64", before=fake_mps.use_it)
    assert "serves one rank" in refused(*flags, ranks=2, before=fake_mps.use_it)
    monkeypatch.setenv("DIPTYCH_DEVICE", "gpu")
    assert "cpu or mps" in refused(*flags)
    if not torch.backends.mps.is_available():
        monkeypatch.setenv("DIPTYCH_DEVICE", "mps")
        assert "finds no Apple GPU" in refused(*flags)
    assert not (tmp_path / "run/checkpoint.pth").exists()


def test_a_mac_that_uses_its_cpu_says_so_until_the_user_has_chosen(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(os, "environ", {})
    assert "DIPTYCH_DEVICE" in hardware.unusable_gpu_warning()
    os.environ["DIPTYCH_DEVICE"] = "cpu"
    assert hardware.unusable_gpu_warning() is None


@pytest.mark.parametrize("fault", [lambda x: x.double(), lambda x: x + torch.ones(3), lambda x: (2 * x).numpy()])
def test_the_stand_in_refuses_what_a_gpu_would(fault):
    with fake_mps.FakeMps():
        x = torch.ones(3).to("mps")
        fault(x.cpu())
        with pytest.raises((TypeError, RuntimeError), match="mps"):
            fault(x)


def test_pooling_works_at_sizes_that_do_not_divide():
    images = torch.randn(2, 3, 100, 100)
    for network in (RawPixels(), skeleton("torchvision:alexnet", input_size=(100, 100)).avgpool):
        expected = network(images)
        with fake_mps.FakeMps():
            pooled = network(images.to("mps"))
            assert pooled.is_mps and torch.equal(pooled.cpu(), expected)


def refusing_channels_last():
    convolve = torch.nn.functional.conv2d

    def checked(images, weight, *args, **options):
        assert weight.is_contiguous() and (images.is_contiguous() or images.stride(1) > images.stride(3))
        return convolve(images, weight, *args, **options)

    def train_step(*args, step=Stepper.train_step):
        with mock.patch("torch.nn.functional.conv2d", checked):
            return step(*args)

    fake_mps.use_it()
    Stepper.train_step = train_step


@pytest.mark.parametrize("method", ["moco", "spark"])
def test_a_step_gives_no_convolution_channels_last(method, images, tmp_path):
    flags = (
        "--method",
        method,
        "--input_size",
        32,
        "--data_path",
        images,
        "--max_steps",
        1,
        "--clip",
        1,
        "--exp_dir",
        tmp_path,
    )
    run_main(*TINY, *flags, before=refusing_channels_last)
