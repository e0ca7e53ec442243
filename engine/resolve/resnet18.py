"""The default run: a method's recipe for ResNet-18, scaled to what a CPU's budget affords."""

import math

from diptych import dist
from diptych.configs.settings import Values
from diptych.configs.yaml_files import read_recipe
from diptych.data.pixels import DataStats
from diptych.engine.resolve.draft import Draft
from diptych.engine.resolve.inputs import LARGEST_SIDE
from diptych.engine.store.weights import Weights
from diptych.models.methods.base import Method

CHEAPEST_SIDE = 32  # a ResNet's stride
SHORT_RUN_BATCH = 64
ENOUGH_STEPS = 4000  # before a budget goes into depth and pixels
SHALLOW_SAVING = 3  # how many times as fast a step is with --resnet_start shallow


def apply_recipe(draft: Draft, method: type[Method], weights: Weights) -> bool:
    """It is one tuned whole. Whoever sets another optimizer or a rate, as the other recipes do, gets none of it."""
    recipe = read_recipe(method.resnet18_recipe) if method.resnet18_recipe else {}
    backbone = draft.backbone
    suited = backbone.architecture == "resnet18" and draft["stem"] == "standard" and not backbone.group_norm
    from_elsewhere = weights.backbone is not None and not weights.standardized  # its rates would ruin those
    wanted = draft["opt"] == recipe.get("opt") if "opt" in draft else "base_lr" not in draft
    applies = bool(recipe) and suited and wanted and not from_elsewhere
    for name, value in recipe.items() if applies else ():
        draft.choose(name, value, f"from the recipe {method.resnet18_recipe}")
    if weights.backbone is not None and draft["resnet_start"] != "timm":
        draft.replace("resnet_start", "timm", "the weights come from --init_weight")
    return applies


def scale_to_budget(draft: Draft, flags: Values, stats: DataStats, images: int, cheapest_steps: int) -> None:
    """Choose the size and depth at which ENOUGH_STEPS remain of `cheapest_steps`. With 0, this is the cheapest run."""
    spare = cheapest_steps / (ENOUGH_STEPS * SHALLOW_SAVING)  # how many times as costly an image may be
    side = CHEAPEST_SIDE * max(1, int(math.sqrt(spare)))
    if side < min(stats.height, stats.width, LARGEST_SIDE):
        draft.choose("input_size", side, "in this budget, more steps gain more than more pixels")
    if spare < 1 and draft["resnet_start"] == "pooling" and "resnet_start" not in flags:
        draft.replace("resnet_start", "shallow", "in this budget, more steps gain more than more blocks")
    unit = dist.get_world_size() * draft["accum_steps"] * (draft["bn_group_size"] or 2)
    if SHORT_RUN_BATCH % unit == 0 and images >= 4 * SHORT_RUN_BATCH:
        draft.choose("bs", SHORT_RUN_BATCH, "in this budget, more steps gain more than larger batches")


def affords_more(cheapest_steps: int) -> bool:
    return cheapest_steps >= ENOUGH_STEPS * SHALLOW_SAVING
