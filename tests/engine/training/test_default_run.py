"""What the default, MoCo on a ResNet-18, does to learn in a short run."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
import yaml
from test_folding import difference

import diptych
from conftest import assert_same_run, checkpoint, make_images, run_main
from diptych.data.pixels import PixelFormat
from diptych.data.sources.arrays import from_arrays
from diptych.data.views.appearance import measure_appearance
from diptych.engine.training import budget
from diptych.models.backbones.encoders import get_encoder
from diptych.models.backbones.resnet_start import apply_start
from diptych.models.losses import queue_loss


@pytest.mark.parametrize(("start", "sees_it"), [("timm", False), ("pooling", True), ("shallow", True)])
def test_a_new_resnet_sees_the_far_corner_of_a_small_image_only_if_it_starts_as_pooling(start, sees_it):
    torch.manual_seed(0)
    encoder = get_encoder("resnet18")
    apply_start(encoder, start)
    images = torch.randn(2, 3, 32, 32, requires_grad=True)
    encoder.eval()(images).sum().backward()
    assert images.grad[..., :8, :8].any() and bool(images.grad[..., 24:, 24:].any()) == sees_it


def test_the_batchs_other_keys_count_as_a_longer_queue():
    query, key, queue = torch.randn(3, 6, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    queue = F.normalize(queue, dim=1)
    logits = F.normalize(query, dim=1) @ torch.cat([F.normalize(key, dim=1), queue]).T / 0.2
    expected = F.cross_entropy(logits, torch.arange(6))
    torch.testing.assert_close(queue_loss(query, key, queue, 0.2, batch_negatives=True), expected)


@pytest.mark.parametrize(("is_upright", "has_one_hue"), [(False, False), (False, True), (True, False), (True, True)])
def test_images_show_whether_they_have_an_up_and_one_hue(is_upright, has_one_hue):
    rng = np.random.default_rng(0)
    blobs = F.interpolate(torch.tensor(rng.normal(0, 15, (200, 1, 4, 4))), 32, mode="bilinear").numpy()[:, 0, ..., None]
    sky = is_upright * np.linspace(30, -30, 32)[:, None, None]
    tint = rng.normal([20, 0, -20] if has_one_hue else 0, 3 if has_one_hue else 15, (200, 1, 1, 3))
    found = measure_appearance(from_arrays((128 + blobs + sky + tint).astype(np.uint8)).all, PixelFormat(3, None))
    assert (found.is_upright, found.has_one_hue) == (is_upright, has_one_hue)


@pytest.mark.parametrize(
    ("steps", "flags", "expected"),
    [
        (1000, {}, {"input_size": 32, "resnet_start": "shallow", "opt": "muon_light", "momentum": 0.5}),
        (50_000, {}, {"input_size": 64, "resnet_start": "pooling", "momentum": 0.99}),
        (1000, {"opt": "adamw"}, {"input_size": 32, "resnet_start": "shallow", "symmetric": True, "temperature": 0.15}),
    ],
)
def test_size_and_depth_follow_the_steps_that_the_budget_affords(steps, flags, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "steps_within_budget", lambda *_: (steps, "planted"))
    data = make_images(tmp_path / "data", 4, size=72)
    diptych.pretrain(exp_dir=tmp_path / "run", data_path=data, budget_minutes=5, stop_after_steps=0, **flags)
    settings = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert {name: settings[name] for name in expected} == expected
    assert (settings["method"], settings["model"], settings["features"]) == ("moco", "ws_resnet18", "last")


def test_a_shallow_run_resumes_to_the_same_bits_and_is_a_whole_resnet_in_torchvision(images, tmp_path):
    flags = ("--data_path", images, "--resnet_start", "shallow", "--input_size", 32, "--bs", 8, "--max_steps", 3)
    run_main(*flags, "--exp_dir", tmp_path / "whole", ranks=2)
    run_main(*flags, "--exp_dir", tmp_path / "parts", "--stop_after_steps", 1, ranks=2)
    run_main("--exp_dir", tmp_path / "parts", ranks=2)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")

    trained, module = get_encoder("ws_resnet18"), checkpoint(tmp_path / "whole")["module"]
    apply_start(trained, "shallow")
    trained.load_state_dict({key: module[f"encoder.{key}"] for key in trained.state_dict()})
    theirs = torchvision.models.resnet18()
    theirs.fc = torch.nn.Identity()
    theirs.load_state_dict(torch.load(tmp_path / "whole/encoder.pth"))
    pictures = torch.randn(2, 3, 48, 48)
    with torch.no_grad():
        assert difference(theirs.eval()(pictures), trained.eval()(pictures)) < 1e-4
