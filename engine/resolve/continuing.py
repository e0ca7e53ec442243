"""Going on from trained weights. At the rates of a run from scratch, new heads would ruin them in a few steps."""

import math

from diptych import dist
from diptych.engine.resolve.draft import Draft
from diptych.engine.store.weights import Weights
from diptych.models.methods.base import Method

CPU_BATCH = 32
HEAD_RATE = 0.002  # AdamW's, at that batch
BACKBONE_SHARE = 0.1  # of the heads' rate, in a run of up to SHORT_RUN steps
SHORT_RUN = 1000
HEAD_STEPS = 50
LEAST_CROP = 84  # pixels; smaller crops lose more than their further steps gain
LEAST_SCORES = 3  # so that a fall is seen before the end


def freeze_first_blocks(draft: Draft, weights: Weights, learning_share: float, reason: str) -> None:
    """Unless the first layer has further channels to learn, or --lora_rank decides what learns."""
    has_new_stem = draft["channels"] not in (None, weights.settings.get("channels"))
    if draft.backbone.blocks and "lora_rank" not in draft and not has_new_stem:
        draft.choose("train_blocks", math.ceil(draft.backbone.depth * learning_share), reason)


def choose_what_learns(draft: Draft, method: type[Method], weights: Weights) -> None:
    freeze_first_blocks(draft, weights, 1 / 3, "the last third learns, and the rest keeps what the weights know")
    draft.choose("freeze_bn", True)
    draft.choose("opt", "adamw")
    draft.choose("wd", 0.0, "decay would pull the trained weights to zero")
    draft.choose("clip", 1.0)
    for name, value in method.continuing_defaults.items():
        draft.choose(name, value, "for going on from trained weights")


def choose_views_and_batch(draft: Draft, method: type[Method], images: int) -> None:
    """A CPU gets many cheap steps. A GPU can afford the method's own views and the usual batch."""
    if dist.get_device().type == "cuda":
        return
    unit = dist.get_world_size() * draft["accum_steps"] * (draft["bn_group_size"] or 2)
    if CPU_BATCH % unit == 0 and images >= CPU_BATCH:
        draft.choose("bs", CPU_BATCH, "on a CPU, more steps gain more than larger batches")
    if 2 not in method.view_counts:
        return
    height = draft["input_size"][0]
    patch = method.size_rule(draft.backbone).multiple_of
    crop = max(height // 2, LEAST_CROP) // patch * patch
    is_square = draft["input_size"][1] == height
    prefers_small_views = crop < height and is_square and not draft["ibot"]
    has_enough_large_views = (draft["large_views"] or 0) >= 2
    needs_small_views = prefers_small_views or "large_views" in draft
    draft.choose("small_views", 2 if needs_small_views and not has_enough_large_views else 0)
    draft.choose("large_views", 0 if prefers_small_views and draft["small_views"] >= 2 else 2)
    if prefers_small_views and draft["small_views"]:
        draft.choose("small_size", crop, "small views of an image allow more steps")
        draft.choose("small_crop", (0.35, 1.0))
    draft.choose("blur_p", 0.0)


def choose_head_rate(draft: Draft) -> None:
    if draft["opt"] == "adamw":
        base_lr = HEAD_RATE * math.sqrt(draft["bs"] / CPU_BATCH) * 256 / draft["bs"]
        draft.choose("base_lr", float(f"{base_lr:.3g}"), "for the new heads at this batch")


def backbone_share(steps: int) -> float:
    return float(f"{BACKBONE_SHARE * min(1, math.sqrt(SHORT_RUN / steps)):.2g}")


def choose_backbone_rate(draft: Draft) -> None:
    steps = draft["max_steps"]
    reason = "a tenth of the heads' rate, and less in a long run, in which the weights have time to drift"
    draft.choose("backbone_lr_scale", backbone_share(steps), reason)
    warmup = round(min(0.05, max(0.01, HEAD_STEPS / steps)), 4)
    draft.choose("head_warmup", warmup, f"the new heads learn alone for {HEAD_STEPS} steps, within 1 to 5% of the run")
