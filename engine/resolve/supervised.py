"""Learning from labels. The fewer there are, the less of the starting weights may change."""

import math

import numpy as np

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import Size
from diptych.configs.settings import Values
from diptych.data.pixels import DataStats, PixelFormat
from diptych.data.sources.source import Source
from diptych.data.views.appearance import measure_appearance, measure_symmetry
from diptych.engine.resolve.continuing import freeze_first_blocks
from diptych.engine.resolve.draft import Draft
from diptych.engine.store.weights import Weights, seeing_whole_images
from diptych.models.methods.base import SizeRule

FEW_LABELS, MANY_LABELS = 30, 1000  # a class
LONGEST_SIDE = 512  # of a segmenter's input
LONGEST_WHOLE_SIDE = 1024  # of the images that are shrunk to it; larger ones would lose too much
SEGMENTER_EPOCHS, LEAST_SEGMENTER_STEPS = 30, 400


def choose_for_classifier(draft: Draft, source: Source, flags: Values, weights: Weights, stats: DataStats) -> None:
    draft.replace("resize", seeing_whole_images(flags, weights)["resize"])
    draft.choose("crop", (0.5, 1.0) if draft["resize"] == "crop" else (1.0, 1.0))
    _choose_flips_and_turns(draft, source, stats)
    has_length = any(name in draft for name in ("ep", "max_steps", "budget_minutes"))
    if weights.backbone is None:
        draft.choose("ep", None if has_length else 40, "for random weights")
        return
    per_class = len(source) / len(np.unique(source.labels))
    labels = f"for {per_class:.0f} labels a class"
    if per_class < MANY_LABELS:
        draft.choose("freeze_bn", True, f"{labels}, which are too few for new statistics")
    draft.rate_share = min(1.0, 0.1 * math.sqrt(per_class / 100))
    draft.choose("ep", None if has_length else 10 if per_class < FEW_LABELS else 15, labels)
    draft.choose("clip", 1.0)
    _choose_batch(draft, 16 if len(source) < 2048 else None, len(source))


def _choose_flips_and_turns(draft: Draft, source: Source, stats: DataStats) -> None:
    pixel_format = PixelFormat(stats.channels, stats.value_range)
    symmetry = dist.on_master(lambda: measure_symmetry(source, pixel_format))
    if not symmetry.allows_mirroring:
        draft.choose("flip_p", 0.0, "a class looks different in a mirror")
    elif symmetry.allows_turning:
        _turn_if_any_rotation_fits(draft, source, pixel_format)


def _turn_if_any_rotation_fits(draft: Draft, source: Source, pixel_format: PixelFormat) -> None:
    if not dist.on_master(lambda: measure_appearance(source, pixel_format)).is_upright:
        draft.choose("rotate_p", 1.0, "the images look the same at any rotation")


def choose_for_segmenter(
    draft: Draft, source: Source, flags: Values, weights: Weights, stats: DataStats, typical: Size, size_rule: SizeRule
) -> None:
    """`typical` is the size of the images."""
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
    _turn_if_any_rotation_fits(draft, source, PixelFormat(stats.channels, stats.value_range))
    _choose_batch(draft, 16 if dist.get_device().type == "cuda" else 8, len(source))
    draft.rate_share = 2.0 if weights.backbone is None else 5.0
    if weights.backbone is not None:
        freeze_first_blocks(draft, weights, 3 / 4, "the first quarter stays as it is, which also makes a step faster")
        share = 0.02 if draft.backbone.family == "vit" else 0.3
        draft.choose("backbone_lr_scale", share, "the trained backbone learns more slowly than the new decoder")
    draft.choose("clip", 1.0)
    if "bs" in draft and not any(name in draft for name in ("ep", "budget_minutes")):
        steps = max(LEAST_SEGMENTER_STEPS, SEGMENTER_EPOCHS * len(source) // draft["bs"])
        draft.choose("max_steps", steps, f"{SEGMENTER_EPOCHS} epochs, and at least {LEAST_SEGMENTER_STEPS} steps")


def _choose_batch(draft: Draft, wanted: int | None, images: int) -> None:
    unit = dist.get_world_size() * draft["accum_steps"] * (draft["bn_group_size"] or 2)
    if wanted and images >= unit:
        draft.choose("bs", max(unit, min(wanted, images) // unit * unit), "few labels need small batches")
