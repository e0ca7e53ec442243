"""Each step on a stand-in for a GPU, which refuses a tensor on the wrong device and any wait for a value."""

import contextlib

import fake_gpu
import pytest
import torch

from conftest import TINY, TINY_VIT, make_masked, method_flags, run_main, slow_except
from diptych.configs.settings import UserFlags
from diptych.engine.resolve.resume import resumed_settings
from diptych.engine.store.run.checkpoint import load_checkpoint
from diptych.engine.tasks import get_task
from diptych.engine.training import build
from diptych.models.methods import METHODS

VARIANTS = [
    *(f"moco --opt {name}" for name in ("sgd", "lars", "lamb", "muon", "muon_light")),
    "simclr --accum_steps 2 --clip 1 --grad_checkpoint",
    "dino --ibot 1 --koleo 0.1 --lora_rank 2",
    "distill --teacher_cache false",
]


def take_a_step(folder):
    checkpoint = load_checkpoint(folder / "checkpoint.pth")
    settings = resumed_settings(checkpoint, UserFlags({"method": checkpoint.args["method"]}))
    task = get_task(settings.run.method)
    train = task.open_splits(settings.data, settings.run.seed).train
    task.resume(checkpoint, settings, train)
    with contextlib.closing(build.build_loader(settings, task, train)) as loader:
        batch = next(iter(loader))
    with fake_gpu.as_the_device():
        method = build.build_method(settings, task, build.build_encoder(settings, task))
        stepper, feed = build.build_stepper(settings, method, len(train)), build.build_feed(settings, task)
        with fake_gpu.Counts():
            return stepper.train_step(1, *feed(batch))


@pytest.mark.parametrize("words", slow_except([*METHODS, *VARIANTS], "moco", "spark", "dino", "mae"))
def test_a_methods_step_stays_on_the_device_and_never_waits(words, images, teacher, tmp_path):
    flags = (*method_flags(words, teacher), "--views_on", "device", "--precision", "fp32", "--stop_after_steps", 0)
    run_main(*TINY, *flags, "--data_path", images, "--exp_dir", tmp_path)
    assert take_a_step(tmp_path)["loss"].is_meta


@pytest.mark.parametrize("command", ["finetune", "segment"])
@pytest.mark.parametrize("model", ["resnet18", TINY_VIT])
def test_a_tasks_step_stays_on_the_device_and_never_waits(command, model, images, tmp_path):
    data = make_masked(tmp_path / "data") if command == "segment" else images
    flags = ("--model", model, "--init_weight", "random", "--precision", "fp32", "--stop_after_steps", 0)
    run_main(command, *TINY, "--input_size", 32, *flags, "--data_path", data, "--exp_dir", tmp_path / "run")
    assert take_a_step(tmp_path / "run")["loss"].is_meta


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(3),
        lambda x: x[torch.tensor([0, 1])],
        lambda x: x[x > 0],
        lambda x: bool(x.sum()),
        lambda x: x.cpu(),
        lambda x: torch.ones(3).to(x.device),
    ],
)
def test_the_stand_in_refuses_wrong_devices_and_waits(fault):
    with pytest.raises(fake_gpu.WouldFail), fake_gpu.Counts():
        fault(torch.ones(3, device=fake_gpu.DEVICE))
