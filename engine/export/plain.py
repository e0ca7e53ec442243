"""From weights to the two things that an export needs: the model as `predict` runs it, and its plain twin to write."""

import dataclasses
import logging
from collections.abc import Callable

import torch
from torch import nn

from diptych.configs.errors import UserError
from diptych.configs.sections import BackboneSettings, ComputeSettings, InputSettings
from diptych.configs.settings import Values
from diptych.engine.export.base import Exportable, Target
from diptych.engine.inference.building import build_backbone, build_joined, resolve_frozen, suited_to_flags
from diptych.engine.inference.heads import FeatureHead
from diptych.engine.inference.model import Model
from diptych.engine.inference.predictor import Predictor
from diptych.engine.store.weights import Weights, single_network
from diptych.models.backbones.encoders import get_encoder
from diptych.models.backbones.features import with_features
from diptych.models.backbones.names import plain_name
from diptych.models.weights.folding import plain_state_dict

log = logging.getLogger("diptych")


def build_pair(
    flags: Values, weights: Weights, target: Target, with_head: Callable[[Model, Weights], Model] | None
) -> tuple[Model, Exportable]:
    """`with_head` is the task's, if the weights have a head."""
    reads_several = weights.joined or flags.get("features", weights.settings.get("features")) == "layers"
    if not target.JOINS_FEATURES:
        if with_head and reads_several:
            raise UserError(f"This model reads several layers, which {flags['format']} cannot. Use --format onnx.")
        weights = single_network(weights, "only --format onnx holds them all")
    weights = suited_to_flags(weights, flags)
    if weights.joined:
        inputs = weights.joined.inputs
        trained, plain = (build_joined(weights.joined, torch.float32, for_export) for for_export in (False, True))
        name = " + ".join(part.weights.settings["model"] for part in weights.joined.parts)
        backbone = BackboneSettings(model=name, stem="standard", features="last")
    else:
        backbone, inputs, trained, plain = _build_single(flags, weights, target)

    model = Model(trained, Predictor(inputs, ComputeSettings(precision="fp32"), device=torch.device("cpu")))
    if with_head:
        whole = with_head(model, weights)
        is_linear = isinstance(whole.head, FeatureHead) and whole.head.as_linear() is not None
        if target.KEEPS_HEAD == "any" or (target.KEEPS_HEAD == "linear" and is_linear):
            model = whole
        else:
            log.warning(f"{flags['format']} gets the backbone alone. --format onnx keeps the head.")
    exported = Exportable(
        name=backbone.model,
        encoder=plain,
        features=backbone.features,
        head=model.head,
        stem=backbone.stem,
        channels=inputs.channels,
        size=inputs.input_size,
        mean=list(inputs.mean),
        std=list(inputs.std),
        pixel_range=inputs.pixel_range,
        resize=inputs.resize,
        crop_share=inputs.crop_share,
        method=weights.method,
        with_preprocessing=flags.get("with_preprocessing", False),
    )
    return model, exported


def _build_single(
    flags: Values, weights: Weights, target: Target
) -> tuple[BackboneSettings, InputSettings, nn.Module, nn.Module]:
    if weights.backbone is None and "model" not in flags:
        raise UserError("Random weights have no architecture. Name one with --model.")
    backbone, inputs = resolve_frozen(flags, weights, source=None)
    features = backbone.features
    if features != "last" and not target.JOINS_FEATURES:
        log.warning(f"{flags['format']} gives the last layer's features alone. --format onnx keeps --features layers.")
        features = "last"
    trained = build_backbone(backbone, inputs, weights, flags.get("seed", 0))
    name = plain_name(backbone.model)
    plain = get_encoder(name, channels=inputs.channels, stem=backbone.stem, input_size=inputs.input_size).eval()
    plain.load_state_dict(plain_state_dict(trained))
    exported = dataclasses.replace(backbone, model=name, features=features)
    return exported, inputs, with_features(trained, features), plain.to(memory_format=torch.contiguous_format)
