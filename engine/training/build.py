"""From resolved settings to the parts of a run."""

import math
from typing import Any

from torch import nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import ScheduleSettings
from diptych.configs.settings import Settings
from diptych.data.feed import Feed
from diptych.data.loader import Loader, make_loader
from diptych.data.sources.source import Source
from diptych.engine.resolve.inputs import pixel_format
from diptych.engine.training.step import Stepper
from diptych.engine.training.task import Task
from diptych.models.backbones.blocks import train_last_blocks
from diptych.models.backbones.encoders import get_encoder, probe_width, seed_weights
from diptych.models.backbones.resnet_start import apply_start
from diptych.models.layers.norms import freeze_batch_norms, group_batch_norms
from diptych.models.methods.base import Method
from diptych.utils import hardware
from diptych.utils.optim.schedules import Schedule


def build_encoder(settings: Settings, task: Task) -> nn.Module:
    """With random weights, the same on every rank. What is to stay frozen is frozen here, before a method copies it."""
    name = settings.backbone.model
    inputs = settings.inputs
    layers = settings.layers
    seed_weights(settings.run.seed)
    encoder: Any = get_encoder(
        name, channels=inputs.channels, stem=settings.backbone.stem, input_size=inputs.input_size, drop_path=layers.dp
    )
    apply_start(encoder, layers.resnet_start)
    if settings.views.small_views:
        small_size, _ = task.view_maker(settings).crops[-1]
        probe_width(encoder, name, inputs.channels, small_size, "--small_size")
    if settings.compute.grad_checkpoint and not task.model_class.recomputes_encoder:
        try:
            encoder.set_grad_checkpointing(True)
        except (AttributeError, AssertionError):
            raise UserError(f"{name} does not offer --grad_checkpoint. Use --accum_steps instead.") from None
    if layers.freeze_bn:
        freeze_batch_norms(encoder)
    if layers.train_blocks or layers.lora_rank:
        train_last_blocks(encoder, layers.train_blocks or 0, layers.lora_rank)
    return encoder.to(hardware.weight_dtype(settings.compute.precision))


def build_method(settings: Settings, task: Task, encoder: nn.Module) -> Method:
    """The encoder with the method's heads, or with a classifier's, on the device."""
    method = task.build_model(encoder, settings)
    group_batch_norms(method, None if settings.layers.sbn else settings.layers.bn_group_size)
    dtype = hardware.weight_dtype(settings.compute.precision)
    device = dist.get_device()
    return method.to(device, dtype, memory_format=hardware.memory_format(method, device))  # type: ignore[call-overload]


def build_schedule(settings: ScheduleSettings, images: int) -> Schedule:
    steps = settings.max_steps
    return Schedule(
        steps=steps,
        warmup_steps=min(round(settings.wp_ep * (images // settings.bs)), steps // 2),
        peak_lr=settings.base_lr * settings.bs / 256,
        wd=settings.wd,
        wd_end=settings.wde or settings.wd,
        backbone_scale=settings.backbone_lr_scale,
        head_only_steps=round(settings.head_warmup * steps),
    )


def build_stepper(settings: Settings, method: Method, images: int) -> Stepper:
    schedule = build_schedule(settings.schedule, images)
    group_size = None if settings.layers.sbn else settings.layers.bn_group_size
    return Stepper(method, schedule, settings.optimizer, settings.compute, settings.run.seed, group_size)


def build_feed(settings: Settings, task: Task) -> Feed:
    dtype = hardware.weight_dtype(settings.compute.precision)
    return Feed(task.view_maker(settings), settings.inputs.mean, settings.inputs.std, dtype)


def build_loader(settings: Settings, task: Task, source: Source, step: int = 0) -> Loader:
    """Its first batch is that of the step after `step`."""
    return loader_of(settings, task, task.with_targets(source), step)


def loader_of(settings: Settings, task: Task, with_targets: Source, step: int = 0) -> Loader:
    view_maker = task.view_maker(settings)
    if (workers := settings.compute.dataloader_workers) is None:
        pixels = sum(math.prod(size) for size, _ in view_maker.crops) * settings.schedule.bs // dist.get_world_size()
        pixel_bytes = settings.inputs.channels * (4 if settings.inputs.pixel_range else 1)
        workers = hardware.fit_workers(dist.get_device(), pixels * pixel_bytes)
    return make_loader(
        with_targets,
        pixel_format(settings.inputs),
        view_maker,
        batch_size=settings.schedule.bs,
        train=True,
        seed=settings.run.seed,
        consumed=step * settings.schedule.bs,
        workers=workers,
        stream=settings.data.stream,
    )
