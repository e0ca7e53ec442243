"""Reconciles the flags with what W knows about its network and its input."""

import logging
from collections.abc import Mapping
from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from diptych.configs.errors import UserError
from diptych.engine.store.weights.base import Weights, skeleton_for
from diptych.engine.store.weights.loading import match_weights
from diptych.models.backbones.description import describe
from diptych.models.backbones.names import parse_name

log = logging.getLogger("diptych")


def apply_settings(values: Mapping[str, Any], weights: Weights) -> dict[str, Any]:
    """The flags that are set, with what W fills in. A model that W cannot fill is refused here, early."""
    given = {name: value for name, value in values.items() if value is not None}
    if weights.backbone is None:
        return given
    known = dict(weights.settings)
    if weights.inferred and known.setdefault("channels", 3) == 3:
        known |= {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
    if given.get("channels") not in (None, known.get("channels")):  # statistics of other channels say nothing of these
        known = {name: value for name, value in known.items() if name not in ("mean", "std")}
        if len(known.get("pixel_range", ())) > 2:  # one for each of those channels
            del known["pixel_range"]
    settings = known | given

    _check_architecture(settings, weights)
    match_weights(skeleton_for(settings), weights, settings["model"])
    if weights.inferred and "mean" in known and "mean" not in given:
        log.info(f"{weights.origin} states no normalisation, so ImageNet's is assumed; --mean and --std set another.")
    return settings


def seeing_whole_images(values: Mapping[str, Any], weights: Weights) -> dict[str, Any]:
    """The flags for a new classifier. Unless the user asks for a crop, it gets none."""
    if "crop_share" in values:
        return {"resize": "crop", **values}
    return {"resize": "pad" if weights.settings.get("resize") == "pad" else "squash", **values}


def _check_architecture(settings: dict[str, Any], weights: Weights) -> None:
    model, stem, known = settings.get("model"), settings.get("stem"), weights.settings
    if weights.heads_in_doubt and (model is None or "num_heads" not in parse_name(model).options):
        raise UserError(
            f"{weights.origin} may be MoCo v3's ViT-S, which has 12 attention heads where others have 6, and no shape "
            f"tells which. Name it with --model {model or 'vit_small_patch16_224'},num_heads=12 or num_heads=6."
        )
    if model is None:
        raise UserError(f"The shapes in {weights.origin} do not tell its architecture. Name it with --model.")
    if stem is None and describe(model).family == "mini":
        raise UserError(f"The shapes in {weights.origin} do not tell its stem. Give --stem small or --stem standard.")
    if not weights.inferred and _architecture(model) != _architecture(known["model"]):
        raise UserError(
            f"--model {model} contradicts {weights.origin}, which holds {known['model']}. "
            f"Use --model {known['model']}, or leave it out."
        )
    if weights.inferred and "model" in known:
        _check_heads(model, known["model"], weights.origin)
    if stem != known.get("stem", stem):
        raise UserError(
            f"--stem {stem} contradicts {weights.origin}, whose stem is {known['stem']}. Use --stem {known['stem']}."
        )


def _check_heads(model: str, held: str, origin: str) -> None:
    """Weights fit a ViT with any number of heads, and give wrong features in all but one."""
    given, stated = describe(model).heads, describe(held).heads
    if given and stated and given != stated and "num_heads" not in parse_name(model).options:
        raise UserError(
            f"--model {model} has {given} attention heads, and {origin} was trained with {stated}. "
            f"Use --model {held}, or leave it out."
        )


def _architecture(model: str) -> tuple[Any, ...]:
    """What two names must share to hold the same weights."""
    name = parse_name(model)
    return name.architecture, name.group_norm, name.options
