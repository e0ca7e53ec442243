"""The defaults of `finetune`. The fewer labels there are, the less of the starting weights may change."""

import math

import numpy as np

from diptych import dist
from diptych.data.pixels import DataStats, PixelFormat
from diptych.data.sources.source import Source
from diptych.data.views.appearance import measure_symmetry
from diptych.engine.resolve.draft import Draft
from diptych.engine.store.weights import seeing_whole_images
from diptych.engine.tasks.shared.rules import choose_batch, rotate_if_any_rotation_fits
from diptych.engine.training.task import RunStart

FEW_LABELS, MANY_LABELS = 30, 1000  # a class
GUESSES_SEEN, MOST_EPOCHS_OF_GUESSES = 12_000, 10  # images in all


def choose_for_finetuning(draft: Draft, source: Source, start: RunStart, has_guesses: bool = False) -> None:
    """With `has_guesses`, most of the labels of `source` are a linear classifier's.

    Where the targets are no classes, the strata of the split stand for those.
    """
    flags, weights, stats = start
    draft.replace("resize", seeing_whole_images(flags, weights)["resize"])
    draft.choose("crop", (0.5, 1.0) if draft["resize"] == "crop" else (1.0, 1.0))
    _choose_flips_and_turns(draft, source, stats)
    has_length = any(name in draft for name in ("ep", "max_steps", "budget_minutes"))
    if weights.backbone is None:
        draft.choose("ep", None if has_length else 40, "for random weights")
        return
    per_class = len(source) / len(np.unique(source.labels))
    labels = f"for {len(source):,} labelled images" if source.targets else f"for {per_class:.0f} labels a class"
    if per_class < MANY_LABELS:
        draft.choose("freeze_bn", True, f"{labels}, which are too few for new statistics")
    draft.rate_share = min(1.0, 0.1 * math.sqrt(per_class / 100))
    if has_guesses and not has_length:
        epochs = float(f"{min(MOST_EPOCHS_OF_GUESSES, GUESSES_SEEN / len(source)):.2g}")
        draft.choose("ep", epochs, "for the labels and the classes that were guessed for the other images")
    draft.choose("ep", None if has_length else 10 if per_class < FEW_LABELS else 15, labels)
    draft.choose("clip", 1.0)
    choose_batch(draft, 16 if len(source) < 2048 else 32 if has_guesses else None, len(source))


def _choose_flips_and_turns(draft: Draft, source: Source, stats: DataStats) -> None:
    pixel_format = PixelFormat(stats.channels, stats.value_range)
    symmetry = dist.on_master(lambda: measure_symmetry(source, pixel_format))
    if not symmetry.allows_mirroring:
        draft.choose("flip_p", 0.0, "a class looks different in a mirror")
    elif symmetry.allows_turning:
        rotate_if_any_rotation_fits(draft, source, pixel_format)
