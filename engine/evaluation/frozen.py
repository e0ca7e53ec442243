"""From --init_weight to a frozen network, for every command that does not train."""

import dataclasses
import logging
from typing import Any

import torch
from torch import nn

from diptych import dist
from diptych.configs.sections import BackboneSettings, ComputeSettings, InputSettings
from diptych.configs.settings import Asked, Values
from diptych.data.sources.source import Source
from diptych.engine.evaluation.evaluator import Evaluator
from diptych.engine.resolve.draft import Draft
from diptych.engine.resolve.inputs import log_notes, log_pixels, measure_images, resolve_backbone, resolve_inputs
from diptych.engine.weights import Weights, apply_settings, load_backbone, read_weights
from diptych.models.backbones.encoders import get_encoder, seed_weights
from diptych.models.backbones.features import with_features
from diptych.models.backbones.raw_pixels import RawPixels
from diptych.models.layers.convolutions import Conv2d
from diptych.models.methods.base import Method

log = logging.getLogger("diptych")

PIXELS = Weights("raw pixels")


def open_weights(name: str) -> Weights:
    """Collective."""
    return PIXELS if name == "pixels" else dist.together(lambda: read_weights(name))


def resolve_frozen(
    flags: Values, weights: Weights, source: Source | None, each_image_alone: bool = False
) -> tuple[BackboneSettings, InputSettings]:
    """What the flags and W leave open is measured on `source`.

    With `each_image_alone`, trained weights get no range from it, so an image's vector cannot depend on the others.
    """
    draft = Draft(apply_settings(flags, weights))
    resolve_backbone(draft)
    stats = None
    if source is not None:
        all_known = all(name in draft for name in ("input_size", "mean", "std"))
        stats = measure_images(draft, source, glance=all_known)
        if stats.value_range and "pixel_range" not in draft:
            stats = measure_images(draft, source) if all_known else stats
            if each_image_alone and weights.backbone is not None and stats.value_range:
                low, high = stats.value_range
                log.warning(
                    f"{weights.origin} states no range for images of more than 8 bits, so each is scaled by its own. "
                    f"To keep their differences in brightness, give --pixel_range {low:g} {high:g}, which these "
                    "images span, and use the same for all others."
                )
                stats = dataclasses.replace(stats, value_range=None)
        log_notes(stats)
    inputs = resolve_inputs(draft, stats, Method.size_rule(draft.backbone))
    return draft.section(BackboneSettings), inputs


def build_backbone(
    backbone: BackboneSettings, inputs: InputSettings, weights: Weights, seed: int, dtype: torch.dtype = torch.float32
) -> nn.Module:
    """On the CPU, in evaluation mode, and without gradients."""
    seed_weights(seed)
    encoder = get_encoder(backbone.model, channels=inputs.channels, stem=backbone.stem, input_size=inputs.input_size)
    encoder.to(dtype).eval().requires_grad_(False)
    load_backbone(encoder, weights)
    return encoder


def build_network(
    backbone: BackboneSettings, inputs: InputSettings, weights: Weights, seed: int, dtype: torch.dtype = torch.float32
) -> nn.Module:
    """From normalised images to features."""
    if weights is PIXELS:
        return RawPixels()
    return with_features(build_backbone(backbone, inputs, weights, seed, dtype), backbone.features)


def load_frozen(
    asked: Asked, weights: Weights, source: Source, each_image_alone: bool = False
) -> tuple[nn.Module, Evaluator]:
    """The network on the device, ready for inference, and the loop that feeds it. Collective."""
    backbone, inputs = resolve_frozen(asked, weights, source, each_image_alone)
    evaluator = Evaluator(inputs, asked.section(ComputeSettings), asked.get("bs"))
    log_pixels(evaluator.pixel_format)
    name = "Raw pixels" if weights is PIXELS else backbone.model
    log.info(f"{name} at {'x'.join(map(str, inputs.input_size))}, in {evaluator.precision}.")
    seed = asked.or_default("seed")
    network = prepare_for_inference(build_network(backbone, inputs, weights, seed, evaluator.dtype))
    if weights.backbone is None and weights is not PIXELS:
        evaluator.set_statistics(network, source, seed)
    return network, evaluator


def prepare_for_inference(network: Any) -> nn.Module:
    for layer in network.modules():
        if isinstance(layer, Conv2d) and layer.standardize:  # once, instead of for every batch
            layer.weight.copy_(layer.effective_weight())
            layer.standardize = False
    return network.to(dist.get_device(), memory_format=torch.channels_last)
