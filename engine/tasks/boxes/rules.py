"""The defaults of `detect`. Most follow from the sizes of the boxes."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import Size
from diptych.data.boxes.stored import CROWD, Boxes, all_boxes
from diptych.data.pixels import PixelFormat
from diptych.data.sources.source import Source
from diptych.data.views.with_boxes import Framing
from diptych.engine.resolve.draft import Draft
from diptych.engine.tasks.shared.rules import (
    choose_batch_of_views,
    choose_for_new_head,
    rotate_if_any_rotation_fits,
)
from diptych.engine.training.task import RunStart
from diptych.models.backbones.encoders import probe_width, skeleton
from diptych.models.methods.base import SizeRule

SMALL_SHARE = 0.2  # of the boxes, with every class counted alike, are no larger than a "small" one
SMALL_ON_CPU, SMALL_ON_GPU = 18, 32  # the side that a small box gets in the input, in pixels
LEAST_SIDE = 256  # of the input, unless the images are smaller
LONGEST_WHOLE_SIDE = 768  # images that would need a larger input are seen in tiles
TILE_SIDE = 512
LEAST_VIEW = 160
LEAST_STEPS, EPOCHS = 1500, 40


def choose_for_detector(draft: Draft, source: Source, start: RunStart, size_rule: SizeRule) -> Framing:
    flags, weights, stats = start
    if flags.get("resize", "pad") != "pad":
        raise UserError("A detector sees all of an image, in its own proportions. Leave out --resize.")
    if draft["auto_augment"] != "none" or draft["views_on"] != "loader":
        raise UserError("Boxes cannot follow --auto_augment or --views_on device. Leave it out.")
    for name in ("input_size", "view_size"):
        if name in flags and (np.array(flags[name]) % size_rule.multiple_of).any():
            raise UserError(f"With this backbone, --{name} must be a multiple of {size_rule.multiple_of}.")
    draft.replace("resize", "pad")
    on_gpu = dist.get_device().type == "cuda"
    known = all_boxes(source)
    window = _choose_input(draft, known, size_rule, SMALL_ON_GPU if on_gpu else SMALL_ON_CPU, "input_size" in flags)
    sides_n2, weights_n = _sides_in_window(known, window)
    framing = Framing(window, _quantile(sides_n2.max(1), weights_n, 0.99))
    large = _quantile(sides_n2.max(1), weights_n, 0.9) * framing.scale(window, draft["input_size"])
    side = _whole_cells(max(LEAST_VIEW * (1 + on_gpu), 1.5 * large), size_rule)
    if "view_size" in flags and not _takes_size(draft, flags["view_size"]):
        raise UserError(f"{draft['model']} takes only images of its input's size. Leave out --view_size.")
    if side**2 < math.prod(draft["input_size"]) and _takes_size(draft, side):
        draft.choose("view_size", side, "parts of images around their objects teach more in the same time")

    rotate_if_any_rotation_fits(draft, source, PixelFormat(stats.channels, stats.value_range))
    view_pixels = draft["view_size"] ** 2 if draft["view_size"] else math.prod(draft["input_size"])
    choose_batch_of_views(draft, view_pixels, len(source), on_a_gpu=32)
    if weights.backbone is None:
        draft.choose("opt", "muon_light", "the new head learns most in a step by Muon")
        draft.rate_share = 0.5
    else:
        choose_for_new_head(draft, weights)
    draft.choose("clip", 1.0)
    if "bs" in draft and not any(name in draft for name in ("ep", "budget_minutes")):
        steps = max(LEAST_STEPS, EPOCHS * len(source) // draft["bs"])
        draft.choose("max_steps", steps, f"{EPOCHS} epochs, and at least {LEAST_STEPS:,} steps")
    return framing


def count_classes(source: Source) -> dict[str, int]:
    """The boxes of each class that has any to learn from, in the order of the names."""
    counts = Counter(
        name for boxes in all_boxes(source) for name, kind in zip(boxes.names, boxes.kinds_n) if kind != CROWD
    )
    if not counts:
        raise UserError(
            f"None of the {len(source):,} training images has an object in it, so there is nothing to learn."
        )
    return dict(sorted(counts.items()))


def _choose_input(draft: Draft, known: Sequence[Boxes], size_rule: SizeRule, wanted: int, is_given: bool) -> Size:
    """The input is as small as leaves a small box its `wanted` side. Gives the window."""
    height, width = np.quantile([boxes.shape for boxes in known], 0.9, axis=0, method="higher").tolist()
    sides_n2, weights_n = _sides_in_window(known, (height, width))
    small = _quantile(np.sqrt(sides_n2.prod(1)), weights_n, SMALL_SHARE)
    longest = max(height, width)
    scale = min(max(wanted / small, min(1, LEAST_SIDE / longest)), max(1, min(2, TILE_SIDE / longest)))
    is_tiled = scale * longest > max(LONGEST_WHOLE_SIDE, max(draft["input_size"]) if is_given else 0)
    if not is_given:
        sides = [min(scale * side, TILE_SIDE if is_tiled else math.inf) for side in (height, width)]
        reason = f"the smaller boxes are about {small:.0f} pixels in images of {height}x{width}, and become "
        reason += f"{scale * small:.0f}" + " in tiles" * is_tiled
        draft.replace("input_size", [_whole_cells(side, size_rule) for side in sides], reason)
    size = draft["input_size"]
    if not is_tiled:
        scale = min(size[0] / height, size[1] / width)
    return round(size[0] / scale), round(size[1] / scale)


def _takes_size(draft: Draft, side: int) -> bool:
    encoder = skeleton(draft["model"], stem=draft["stem"], input_size=draft["input_size"])
    try:
        with next(encoder.parameters()).device:
            probe_width(encoder, draft["model"], 3, (side, side))
    except UserError:
        return False
    return True


def _sides_in_window(known: Sequence[Boxes], window: Size) -> tuple[np.ndarray, np.ndarray]:
    """The width and height of each box once its image is fitted to the window, and weights that level the classes."""
    framing, sides, names = Framing(window, 0), [], []
    for boxes in known:
        counts_n = boxes.kinds_n != CROWD
        sides.append((boxes.corners_n4[:, 2:] - boxes.corners_n4[:, :2])[counts_n] * framing.scale(boxes.shape, window))
        names += [name for name, counts in zip(boxes.names, counts_n) if counts]
    _, labels_n, counts_c = np.unique(names, return_inverse=True, return_counts=True)
    return np.concatenate(sides), 1 / counts_c[labels_n]


def _quantile(values_n: np.ndarray, weights_n: np.ndarray, share: float) -> float:
    return float(np.quantile(values_n, share, weights=weights_n, method="inverted_cdf"))


def _whole_cells(side: float, size_rule: SizeRule) -> int:
    return max(size_rule.at_least, round(side / size_rule.multiple_of) * size_rule.multiple_of)
