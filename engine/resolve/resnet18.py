"""The default run: a method's recipe for ResNets, tuned on ResNet-18 and scaled to what a CPU's budget affords."""

import math

from diptych import dist
from diptych.configs.settings import Values
from diptych.configs.yaml_files import read_recipe
from diptych.data.pixels import DataStats
from diptych.engine.resolve.draft import Draft
from diptych.engine.resolve.inputs import LARGEST_SIDE
from diptych.engine.store.weights import Weights
from diptych.models.backbones.names import parse_name
from diptych.models.methods.base import Method

WITH_BASIC_BLOCKS = ("resnet18", "resnet34")  # which --resnet_start needs
CHEAPEST_SIDE = 32  # a ResNet's stride
SHORT_RUN_BATCH = 64
ENOUGH_STEPS = 4000  # before a budget goes into depth and pixels
SHALLOW_SAVING = 3  # how many times as fast a step is with --resnet_start shallow


def apply_recipe(draft: Draft, method: type[Method], weights: Weights) -> bool:
    """It fills what is still unset, so a flag replaces one of its values and leaves the others."""
    if weights.backbone is not None and draft["resnet_start"] != "timm":
        draft.replace("resnet_start", "timm", "the weights come from --init_weight")
    backbone = draft.backbone
    if not method.resnet18_recipe or parse_name(draft["model"]).builder != "resnet":
        return False
    recipe = read_recipe(method.resnet18_recipe)
    if weights.backbone is not None or backbone.architecture not in WITH_BASIC_BLOCKS:
        del recipe["resnet_start"]
    for name, value in recipe.items():
        draft.choose(name, value, f"from the recipe {method.resnet18_recipe}")
    return True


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
