"""Settings that the user left unset, fitted to the data at the first launch. Each is printed with its reason."""

import logging
import math
import re
from typing import Any

from diptych import dist
from diptych.configs.arguments import overlay, read_recipe
from diptych.configs.errors import UserError
from diptych.configs.schema import Config, need
from diptych.data.pixels import DataStats, measure
from diptych.data.skipped import SkipList
from diptych.data.sources.source import Splits
from diptych.data.views.maker import ViewMaker
from diptych.data.views.params import PRESETS
from diptych.engine.resolve import budget
from diptych.models.backbones.encoders import MINI, QUICK
from diptych.models.methods import get_method
from diptych.utils import hardware

log = logging.getLogger("diptych")

LARGEST_GROUP = 32
CPU_BATCH_PIXELS = 2**22  # a rank's; about 80 images at 224 px
# (the peak rate at a batch of 64, the power of the batch by which it grows, the weight decay)
RATES = {
    "sgd": (0.015, 1.0, 5e-4),
    "lars": (0.075, 1.0, 1e-4),
    "adamw": (0.002, 0.5, 0.05),
    "lamb": (0.02, 0.0, 0.05),  # a step moves each layer by the rate times its norm, so a short run needs a high one
    "muon": (0.025, 0.5, 0.05),
}
SCORING_SHARE = 0.05  # of the run's arithmetic


def with_method_defaults(given: dict[str, Any]) -> Config:
    method = given.get("method", Config.method)
    get_method(method)
    return Config(**overlay(read_recipe(method), given)).with_absolute_paths()


class _Choices:
    def __init__(self, config: Config) -> None:
        self.config, self.lines = config, list[str]()

    def choose(self, name: str, value: Any, reason: str = "") -> None:
        """Set `name`, unless it has a value already."""
        if getattr(self.config, name) is None and value is not None:
            self.config = self.config.replace(**{name: value})
            if reason:
                self.lines.append(f"--{name} {self.config.to_dict()[name]}: {reason}")


def fit(config: Config, splits: Splits, started: float) -> Config:
    """Collective, and the same on all ranks."""
    source, choices = splits.train, _Choices(config)
    stats = dist.on_master(lambda: measure(source, 0, channels=config.channels, value_range=config.pixel_range))
    SkipList(len(source)).check_sample(stats.unreadable, stats.sampled)
    _fit_model(choices, stats)
    _fit_views(choices, stats)
    _fit_batch(choices, len(source))
    _fit_optimizer(choices)
    validate(choices.config, len(source))

    if config.max_steps is None and config.budget_minutes:
        trial = _Choices(choices.config.replace(max_steps=1000))
        _fit_schedule(trial, len(source))
        choices.choose("max_steps", *budget.fit_steps(trial.config, source, started))
    _fit_schedule(choices, len(source))
    _fit_logging(choices)
    for line in choices.lines:
        log.info(f"Chose {line}")
    return choices.config


def fit_inputs(config: Config, stats: DataStats) -> Config:
    """The input size, normalisation and views that a run would choose, with the views made in the loader."""
    choices = _Choices(with_method_defaults({"method": config.method}).replace(**_changed(config)))
    _fit_model(choices, stats)
    _fit_views(choices, stats)
    return choices.config.replace(views_on="loader")


def _changed(config: Config) -> dict[str, Any]:
    defaults = Config().to_dict()
    return {name: value for name, value in config.to_dict().items() if value != defaults[name]}


def _fit_model(choices: _Choices, stats: DataStats) -> None:
    choose, is_spark = choices.choose, choices.config.method == "spark"
    if choices.config.data_path:
        choose("model", "ws_resnet18", "the default")
    choose("model", "ws_mini32" if is_spark else "ws_quick32", "a small model for the demo")
    choose("stem", "standard")
    model = need(choices.config.model)

    unit, least = 1, 16
    if is_spark:
        unit, least = (8, 32) if MINI.fullmatch(model) else (32, 64)
    elif patch := re.search(r"patch(\d+)|^(?:torchvision:)?vit_._(\d+)", model):
        unit = int(patch[1] or patch[2])
        least = 2 * unit
    side = max(least, min(stats.height, stats.width, 224) // unit * unit)
    whole = f", in whole patches of {unit}" * (unit > 1)
    choose("input_size", side, f"the images are about {stats.height}x{stats.width}; {least} to 224{whole}")
    choose("channels", stats.channels, f"the images have {stats.channels} bands" * (stats.channels != 3))
    choose("pixel_range", stats.value_range, "nearly all values of the deep images lie there")
    choose("mean", stats.mean, f"measured on {stats.sampled:,} images")
    choose("std", stats.std, "likewise")

    if choices.config.freeze_bn and choices.config.init_weight in (None, "random"):
        choices.config = choices.config.replace(freeze_bn=False)
        choices.lines.append("--freeze_bn false: random weights bring no statistics to keep")

    config = choices.config
    drop_path = config.dp or (get_method("spark").default_drop_path(model) if is_spark else 0.0)
    beta2 = config.ada or (0.95 if is_spark and "convnext" not in model else 0.999)
    precision = dist.broadcast_object(hardware.pick_precision(config.precision, dist.get_device()))
    if config.precision == "auto":
        choices.lines.append(f"--precision {precision}: the fastest that this hardware has natively")
    choices.config = config.replace(dp=drop_path, ada=beta2, precision=precision)


def _fit_views(choices: _Choices, stats: DataStats) -> None:
    choose, (height, width) = choices.choose, need(choices.config.input_size)
    if stats.grey:
        choose("views", "grey", "the images have no colour")
    elif stats.channels != 3:
        choose("views", "overhead", "bands are not colours, and such images seldom have an up")
    choose("views", "photos", "the images have colour; see also overhead, microscopy and grey")
    preset = PRESETS[need(choices.config.views)]
    if min(height, width) <= 64 and preset["blur_p"]:
        choose("blur_p", 0.0, "blur leaves too little of so small an image")
    for name, value in preset.items():
        choose(name, value)
    choose("large_views", 2)
    choose("small_views", 0)
    if choices.config.small_views:
        choose("small_size", max(4, height // 2), "half the input size")
        choose("small_crop", choices.config.crop)
    choose("views_on", "device" if dist.get_device().type == "cuda" else "loader")


def _fit_batch(choices: _Choices, images: int) -> None:
    config, ranks = choices.config, dist.get_world_size()
    parts, (height, width) = ranks * config.accum_steps, need(config.input_size)
    batch = min(256, max(32, _power_of_two(images / 64)))
    reason = f"64 or more steps an epoch of {images:,} images, within 32 to 256"
    if dist.get_device().type == "cpu" and batch > (most := max(8, _power_of_two(CPU_BATCH_PIXELS / height / width))):
        batch, reason = most, "what a CPU's memory holds with ease at this size"
    unit = parts * (config.bn_group_size or 2)
    if images < unit and config.bs is None:
        raise UserError(f"{images} images are too few for a batch, which needs {unit} here. Add images.")
    choices.choose("bs", max(unit, min(batch, images) // unit * unit), reason)

    batch = need(choices.config.bs)
    if not config.sbn and batch % parts == 0:
        # Shuffling hides the positives only among several groups, and more groups let the run resume on more ranks.
        several = max(batch // 4, min(8, batch // 2)) if get_method(config.method).couples_batch else batch // 2
        sizes = [size for size in range(2, LARGEST_GROUP + 1) if batch // parts % size == 0]
        if sizes:
            size = max((size for size in sizes if size <= several), default=sizes[0])
            choices.choose("bn_group_size", size, f"up to {LARGEST_GROUP}, dividing each rank's share of the batch")


def _fit_optimizer(choices: _Choices) -> None:
    model, batch = need(choices.config.model), need(choices.config.bs)
    if MINI.fullmatch(model) or QUICK.fullmatch(model):
        choices.choose("opt", "muon", "it learns most in a step, and costs little on a model this small")
    choices.choose("opt", "adamw", "it needs fewer steps than SGD")
    name = need(choices.config.opt)
    rate, power, decay = RATES[name]
    if name == "adamw" and not re.search("resne|mini|quick", model):
        rate /= 4  # as transformers and ConvNeXts are trained
    choices.choose("base_lr", float(f"{rate * (batch / 64) ** power * 256 / batch:.3g}"), f"for {name} at this batch")
    choices.choose("wd", decay, "likewise")


def _fit_schedule(choices: _Choices, images: int) -> None:
    choose, epoch = choices.choose, images // need(choices.config.bs)
    if choices.config.max_steps is None:
        if not choices.config.data_path:
            choose("ep", 6, "a short demo")
        choose("ep", 100, "the default; --ep, --max_steps or --budget_minutes set another length")
        choose("max_steps", max(1, round(need(choices.config.ep) * epoch)))
    steps = need(choices.config.max_steps)
    choose("ep", float(f"{steps / epoch:.4g}"))
    choose("wp_ep", float(f"{min(10, 0.05 * steps / epoch):.3g}"), "a twentieth of the run, and at most 10 epochs")
    for name, (value, reason) in get_method(choices.config.method).fit(choices.config, images).items():
        choose(name, value, reason)


def _fit_logging(choices: _Choices) -> None:
    config = choices.config
    steps, size = need(config.max_steps), need(config.input_size)
    area = sum(height * width for (height, width), _ in ViewMaker.from_config(config, size).crops) / math.prod(size)
    affordable = SCORING_SHARE * steps * need(config.bs) * (1 + 2 * area)  # in forward passes of one image
    choices.choose("eval_images", int(min(5000, max(500, affordable / 3))), "so that scoring stays a small cost")
    scores = min(
        20, max(4 if config.method == "finetune" else 1, int(affordable / need(choices.config.eval_images)) - 1)
    )
    choices.choose("eval_every", math.ceil(steps / scores), "likewise")
    choices.choose("log_every", min(50, max(1, steps // 100)))


def _power_of_two(most: float) -> int:
    return 2 ** int(math.log2(max(1, most)))


def validate(config: Config, images: int) -> None:
    """What depends on several settings, or on the ranks of this launch."""
    batch, ranks, parts, group = need(config.bs), dist.get_world_size(), config.accum_steps, config.bn_group_size
    if batch > images:
        raise UserError(f"A batch of {batch} needs more than the {images:,} training images. Lower --bs.")
    if batch % ranks:
        raise UserError(f"--bs {batch} does not divide among {ranks} ranks. Use a multiple, or other ranks.")
    if batch // ranks % parts:
        raise UserError(f"--accum_steps {parts} does not divide a rank's {batch // ranks} images of --bs {batch}.")
    share = batch // ranks // parts
    if config.sbn and (parts > 1 or group):
        other = "--accum_steps" if parts > 1 else "--bn_group_size"
        raise UserError(f"--sbn makes one group of the whole batch, which excludes {other}. Drop it, or --sbn false.")
    if not config.sbn and (group is None or share % group):
        raise UserError(
            f"{f'--bn_group_size {group} does not divide' if group else 'No --bn_group_size of 2 to 32 divides'} the "
            f"{share} images that a rank computes at once (--bs {batch}, {ranks} ranks, --accum_steps {parts}). "
            "Change one of these; a resumed run can change only the last two."
        )
    if not len(need(config.mean)) == len(need(config.std)) == config.channels:
        raise UserError(f"--mean and --std need one number for each of the {config.channels} channels.")
    counts, views = get_method(config.method).view_counts, need(config.large_views) + need(config.small_views)
    if views not in counts:
        takes = f"{counts[0]} to {counts[-1]} views" if len(counts) > 1 else "one view"
        raise UserError(f"{config.method} takes {takes} of an image, not {views}. See --large_views and --small_views.")
    ViewMaker.from_config(config, need(config.input_size))
