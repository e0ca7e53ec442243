"""From resolved settings to the parts of a run."""

import logging
from typing import Any

import torch

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.schema import Config, need
from diptych.data.feed import Feed
from diptych.data.loader import Loader, make_loader
from diptych.data.pixels import PixelFormat
from diptych.data.sources.bundled import open_bundled
from diptych.data.sources.opening import open_data
from diptych.data.sources.source import Source, Splits
from diptych.data.views.maker import ViewMaker
from diptych.engine.evaluation.splits import open_labelled
from diptych.models.backbones.encoders import get_encoder, probe_width, seed_weights
from diptych.models.layers.norms import freeze_batch_norms, group_batch_norms
from diptych.models.methods import get_method
from diptych.models.methods.base import Method
from diptych.utils import hardware
from diptych.utils.optim.schedules import Schedule

log = logging.getLogger("diptych")


def open_splits(config: Config) -> Splits:
    if config.method == "finetune":
        return open_labelled(config)
    if config.data_path:
        return open_data(config.data_path, label_column=config.label_column, group_column=config.group_column)
    log.info("No --data_path: training on the bundled cut of Fashion-MNIST. This is a demo, not a benchmark.")
    return open_bundled()


def pixel_format(config: Config) -> PixelFormat:
    return PixelFormat(need(config.channels), config.pixel_range)


def build_method(config: Config, classes: list[str]) -> Method:
    """Every rank draws the same weights."""
    seed_weights(config.seed)
    encoder: Any = get_encoder(
        need(config.model),
        channels=need(config.channels),
        stem=need(config.stem),
        input_size=config.input_size,
        drop_path=need(config.dp),
    )
    if config.small_views:
        small, _ = ViewMaker.from_config(config, need(config.input_size)).crops[-1]
        probe_width(encoder, need(config.model), need(config.channels), small, "--small_size")
    if config.grad_checkpoint and config.method != "spark":  # whose sparse encoder does its own
        try:
            encoder.set_grad_checkpointing(True)
        except (AttributeError, AssertionError):
            raise UserError(f"{config.model} does not offer --grad_checkpoint. Use --accum_steps instead.") from None
    if config.freeze_bn:
        freeze_batch_norms(encoder)  # before a method copies it
    method = get_method(config.method)(encoder, config, *([classes] if config.method == "finetune" else []))
    group_batch_norms(method, None if config.sbn else config.bn_group_size)
    return method.to(dist.get_device(), hardware.weight_dtype(config.precision), memory_format=torch.channels_last)


def build_schedule(config: Config, images: int, state: dict[str, Any] | None = None) -> Schedule:
    """A resumed run keeps its warm-up, even if the number of images has changed."""
    steps, batch = need(config.max_steps), need(config.bs)
    warmup = state["warmup_steps"] if state else min(round(need(config.wp_ep) * (images // batch)), steps // 2)
    peak_lr, head_only = need(config.base_lr) * batch / 256, round(config.head_warmup * steps)
    decay = need(config.wd)
    return Schedule(steps, warmup, peak_lr, decay, config.wde or decay, config.backbone_lr_scale, head_only)


def build_feed(config: Config) -> Feed:
    views = ViewMaker.from_config(config, need(config.input_size))
    return Feed(views, need(config.mean), need(config.std), hardware.weight_dtype(config.precision))


def build_loader(config: Config, source: Source, step: int = 0) -> Loader:
    """Its first batch is that of the step after `step`."""
    workers, batch = config.dataloader_workers, need(config.bs)
    return make_loader(
        source,
        pixel_format(config),
        ViewMaker.from_config(config, need(config.input_size)),
        batch_size=batch,
        train=True,
        seed=config.seed,
        consumed=step * batch,
        workers=hardware.fit_workers(dist.get_device()) if workers is None else workers,
        stream=config.stream,
    )
