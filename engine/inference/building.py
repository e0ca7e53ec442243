"""From --init_weight to a frozen model, for every command that does not train."""

import dataclasses
import logging
from typing import Any

import torch
from torch import nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import BackboneSettings, ComputeSettings, InputSettings
from diptych.configs.settings import Values, fill
from diptych.data.sources.source import Source
from diptych.engine.inference.model import Model
from diptych.engine.inference.packed_weights import pack_weights
from diptych.engine.inference.predictor import Predictor
from diptych.engine.resolve.draft import Draft
from diptych.engine.resolve.inputs import log_notes, log_pixels, measure_images, resolve_backbone, resolve_inputs
from diptych.engine.store.weights import Weights, apply_settings, load_backbone, read_weights, single_network
from diptych.engine.store.weights.base import READING_SETTINGS, SETTINGS, Joined, known_settings
from diptych.models.backbones.encoders import get_encoder, seed_weights
from diptych.models.backbones.features import with_features
from diptych.models.backbones.joined import Adapter, JoinedEncoder, LayersAndLast, Standardize
from diptych.models.backbones.raw_pixels import RawPixels
from diptych.models.backbones.sharing import share_first_blocks
from diptych.models.backbones.vit import for_one_size
from diptych.models.layers.standardizing import standardizing_convolutions
from diptych.models.methods.base import Method
from diptych.models.weights.folding import is_standardized
from diptych.utils import hardware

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
                ends = " ".join(f"{end:g}" for end in stats.value_range)
                log.warning(
                    f"{weights.origin} states no range for images of more than 8 bits, so each is scaled by its own. "
                    f"To keep their differences in brightness, give --pixel_range {ends}, which these "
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
    load_backbone(encoder, weights, inputs)
    return encoder


def suited_to_flags(weights: Weights, flags: Values) -> Weights:
    """A joined encoder takes the flags about reading images. Any other flag about the model needs a single network."""
    if changed := [name for name in SETTINGS if name in flags and name not in READING_SETTINGS]:
        return single_network(weights, f"--{changed[0]} is about one network")
    if weights.joined is None:
        return weights
    reading = {name: flags[name] for name in READING_SETTINGS if name in flags}
    inputs = dataclasses.replace(weights.joined.inputs, **reading)
    return dataclasses.replace(weights, joined=Joined(inputs, weights.joined.parts))


def build_frozen(
    flags: Values, weights: Weights, source: Source | None, dtype: torch.dtype, each_image_alone: bool = False
) -> tuple[nn.Module, InputSettings]:
    """The module from normalised images to features, on the CPU, and how those images are to be prepared."""
    weights = suited_to_flags(weights, flags)
    if weights.joined:
        inputs = weights.joined.inputs
        log.info(f"An encoder of {len(weights.joined.parts)} part(s), at {'x'.join(map(str, inputs.input_size))}.")
        return build_joined(weights.joined, dtype), inputs
    backbone, inputs = resolve_frozen(flags, weights, source, each_image_alone)
    log.info(f"{'Raw pixels' if weights is PIXELS else backbone.model} at {'x'.join(map(str, inputs.input_size))}.")
    if weights is PIXELS:
        return RawPixels(), inputs
    encoder = build_backbone(backbone, inputs, weights, flags.get("seed", 0), dtype)
    return with_features(encoder, backbone.features), inputs


def build_joined(joined: Joined, dtype: torch.dtype, for_export: bool = False) -> nn.Module:
    parts = []
    earlier: dict[str, nn.Module] = {}  # by kind of network and input
    for part in joined.parts:
        backbone, inputs = resolve_frozen({}, part.weights, source=None)
        encoder = build_backbone(backbone, inputs, part.weights, seed=0, dtype=dtype)
        if for_export:
            encoder = for_one_size(_with_fixed_weights(encoder), inputs.input_size)
        if twin := earlier.pop(kind := repr((backbone.model, backbone.stem, inputs)), None):
            share_first_blocks(twin, encoder)
        else:
            earlier[kind] = encoder
        extractor = LayersAndLast(encoder) if part.adds_last else with_features(encoder, backbone.features)
        standardize = Standardize(part.mean, part.scale, part.repeats)
        parts.append(nn.Sequential(Adapter(joined.inputs, inputs), extractor, standardize))
    return JoinedEncoder(parts).to(dtype).eval()


def refuse_other_features(weights: Weights, flags: Values) -> None:
    """A head fits only the features that it was made for."""
    fixed = set(SETTINGS) - set(READING_SETTINGS) if weights.joined else {"features"}
    for name in sorted(fixed & flags.keys()):
        if weights.joined or flags[name] != weights.settings.get(name, "last"):
            raise UserError(
                f"--{name} would change the features that the head in {weights.origin} reads. Leave it out."
            )


def in_full_precision(compute: ComputeSettings) -> ComputeSettings:
    """An export computes in fp32. So does all that predicts or scores, which can then also share its features."""
    return dataclasses.replace(compute, precision="fp32") if compute.precision == "auto" else compute


def load_frozen(
    flags: Values, weights: Weights, source: Source, each_image_alone: bool = False, quick_decoding: bool = False
) -> Model:
    """The encoder on the device, ready for inference. Collective."""
    compute = in_full_precision(fill(ComputeSettings, flags))
    network, inputs = build_frozen(flags, weights, source, hardware.weight_dtype(compute.precision), each_image_alone)
    predictor = Predictor(inputs, compute, flags.get("bs"), quick_decoding=quick_decoding, network=network)
    log_pixels(predictor.pixel_format)
    if weights.backbone is None and weights is not PIXELS:
        predictor.set_statistics(network.to(predictor.device), source, flags.get("seed", 0))
    return Model(prepare_for_inference(network, predictor.device), predictor)


def standalone(flags: Values, weights: Weights, source: Source | None) -> Weights:
    """What the flags and the images make of W, in the form that `write_model` takes. Collective, given a `source`."""
    weights = suited_to_flags(weights, flags)
    if weights.joined:
        return weights
    backbone, inputs = resolve_frozen(flags, weights, source)
    encoder = build_backbone(backbone, inputs, weights, flags.get("seed", 0))
    if weights.backbone is None and source is not None:
        predictor = Predictor(inputs, ComputeSettings(precision="fp32"))
        predictor.set_statistics(encoder.to(predictor.device), source, flags.get("seed", 0))
    settings = known_settings(vars(backbone) | vars(inputs))
    return Weights(weights.origin, settings, dict(encoder.cpu().state_dict()), standardized=is_standardized(encoder))


def prepare_for_inference(network: nn.Module, device: torch.device) -> nn.Module:
    network = _with_fixed_weights(network).to(device, memory_format=hardware.memory_format(network, device))
    pack_weights(network)
    return network


def _with_fixed_weights(network: nn.Module) -> Any:
    """Weights are standardized once, instead of for every batch."""
    for conv in standardizing_convolutions(network):
        conv.weight.copy_(conv.effective_weight())
        conv.standardize = False
    return network
