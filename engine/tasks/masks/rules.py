"""The defaults of `segment`."""

import math

from diptych.configs.errors import UserError
from diptych.configs.sections import Size
from diptych.data.pixels import PixelFormat
from diptych.data.sources.source import Source
from diptych.engine.resolve.draft import Draft
from diptych.engine.tasks.shared.rules import (
    choose_batch_of_views,
    choose_for_new_head,
    rotate_if_any_rotation_fits,
)
from diptych.engine.training.task import RunStart
from diptych.models.methods.base import SizeRule

LONGEST_SIDE = 512  # of a segmenter's input
LONGEST_WHOLE_SIDE = 1024  # of the images that are shrunk to it; larger ones would lose too much
SEGMENTER_EPOCHS, LEAST_SEGMENTER_STEPS = 30, 800


def choose_for_segmenter(draft: Draft, source: Source, start: RunStart, typical: Size, size_rule: SizeRule) -> None:
    """`typical` is the size of the images."""
    flags, weights, stats = start
    if flags.get("resize", "squash") != "squash":
        raise UserError("A segmenter sees all of an image, at the proportions of its input. Leave out --resize.")
    if draft["auto_augment"] != "none" or draft["views_on"] != "loader":
        raise UserError("Masks cannot follow --auto_augment or --views_on device. Leave it out.")
    draft.replace("resize", "squash")
    if "input_size" not in flags:
        unit, least = size_rule
        scale = min(1, LONGEST_SIDE / max(typical)) if max(typical) <= LONGEST_WHOLE_SIDE else 1
        sides = [min(side * scale, LONGEST_SIDE) for side in typical]
        reason = f"the images are about {typical[0]}x{typical[1]}; at most {LONGEST_SIDE}, in multiples of {unit}"
        draft.replace("input_size", [max(least, round(side / unit) * unit) for side in sides], reason)
    rotate_if_any_rotation_fits(draft, source, PixelFormat(stats.channels, stats.value_range))
    choose_batch_of_views(draft, math.prod(draft["input_size"]), len(source), on_a_gpu=16)
    if weights.backbone is None:
        draft.choose("opt", "adamw")
        draft.rate_share = 2.0
    else:
        choose_for_new_head(draft, weights)
    draft.choose("clip", 1.0)
    if "bs" in draft and not any(name in draft for name in ("ep", "budget_minutes")):
        steps = max(LEAST_SEGMENTER_STEPS, SEGMENTER_EPOCHS * len(source) // draft["bs"])
        draft.choose("max_steps", steps, f"{SEGMENTER_EPOCHS} epochs, and at least {LEAST_SEGMENTER_STEPS} steps")
