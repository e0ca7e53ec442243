"""Puts W's tensors into an encoder or a method."""

import dataclasses
import logging
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from diptych.configs.errors import UserError
from diptych.configs.sections import InputSettings
from diptych.engine.store.weights.base import Weights
from diptych.models.backbones.names import plain_name
from diptych.models.layers.low_rank import load_plain
from diptych.models.weights import layouts
from diptych.models.weights.channels import Normalisation, equivalent_filters
from diptych.models.weights.folding import State, fold, is_standardized, unfold
from diptych.models.weights.matching import Match, Misfit, match_backbone, stem_key

log = logging.getLogger("diptych")


def match_weights(encoder: nn.Module, weights: Weights, model: str = "the backbone") -> Match:
    """W's backbone as this encoder needs it. The two kinds of network share key names, so the kind is converted."""
    assert weights.backbone is not None
    held = weights.settings.get("model")
    try:
        match = _match_network(encoder, weights.backbone, weights.checkpoint or {})
    except Misfit as error:
        keys = ", ".join(list(weights.backbone)[:2])
        way_out = f"Its keys begin {keys}. Check --model (torchvision:NAME picks torchvision's over timm's)."
        way_out = f"It holds {held}: use --model {held}." if held else way_out
        raise UserError(f"{weights.origin} does not cover {model}: {error}. {way_out}") from error
    if weights.standardized == is_standardized(encoder):
        return match
    if weights.standardized:
        return Match(fold(match.state), [*match.notes, "weight standardization folded in"])
    if match.adapted:  # its features have changed anyway, so it may lose its mean too
        match.state[match.adapted] -= match.state[match.adapted].mean(dim=(1, 2, 3), keepdim=True)
    if (state := unfold(match.state)) is None:
        raise UserError(
            f"{weights.origin} holds plain weights, and standardizing them would ruin them. "
            f"Use --model {held or plain_name(model)}."
            + (" If they were trained with weight standardization, put ws: before the path." * weights.inferred)
        )
    return Match(state, [*match.notes, "converted for weight standardization"])


def _match_network(encoder: nn.Module, backbone: State, checkpoint: State) -> Match:
    """Reading knows only the common families. One that it passed over is found here, by the encoder's own keys."""
    stem = stem_key(encoder)
    try:
        return match_backbone(backbone, encoder)
    except Misfit:
        prefixes = layouts.find_networks(checkpoint, ((stem,),)) if stem and stem not in backbone else []
        if not prefixes:
            raise
    match = match_backbone(layouts.network_under(prefixes[0], checkpoint), encoder)
    return dataclasses.replace(match, notes=[f"taken from under '{prefixes[0].rstrip('.')}'", *match.notes])


def _keep_the_response(match: Match, weights: Weights, inputs: InputSettings) -> None:
    """For a ViT with new channels. It has no norm after its first layer that would make up for a change of scale."""
    assert match.adapted and match.stem_before is not None
    known = weights.settings
    before = Normalisation(known.get("mean", IMAGENET_DEFAULT_MEAN), known.get("std", IMAGENET_DEFAULT_STD))
    if len(before.mean) == match.stem_before.shape[1]:
        filters, shift = equivalent_filters(match.stem_before, before, Normalisation(inputs.mean, inputs.std))
        match.state[match.adapted] = filters
        if (bias := match.adapted.removesuffix("weight") + "bias") in match.state:
            match.state[bias] = match.state[bias] + shift


def load_backbone(encoder: Any, weights: Weights, inputs: InputSettings | None = None) -> None:
    if weights.backbone is None:
        log.info("The backbone has random weights.")
        return
    match = match_weights(encoder, weights)
    if match.adapted and inputs and encoder.description.family == "vit":
        _keep_the_response(match, weights, inputs)
    load_plain(encoder, match.state)
    log.info("; ".join([f"Loaded all {len(match.state)} backbone tensors from {weights.origin}", *match.notes]) + ".")


def initialize_weight(method: nn.Module, weights: Weights, inputs: InputSettings | None = None) -> None:
    """Weights only, for a new schedule: the backbone, and each other trained part that W has in the same shapes.

    Queues and moving averages belong to the old run and are left out.
    """
    encoder: Any = method.encoder
    load_backbone(encoder, weights, inputs)
    if weights.module is None:
        return
    in_backbone = {id(parameter) for parameter in encoder.parameters()}
    trained = (name for name, p in method.named_parameters() if p.requires_grad and id(p) not in in_backbone)
    own, loaded, fresh = method.state_dict(), [], []
    for part in dict.fromkeys(name.partition(".")[0] for name in trained):
        theirs = _part(weights.module, part)
        same_meaning = getattr(method, "classes", weights.classes) == weights.classes
        if same_meaning and _shapes(theirs) == _shapes(_part(own, part)):
            method.load_state_dict(theirs, strict=False)
            loaded.append(part)
        else:
            fresh.append(part)
    log.info(f"Also loaded: {', '.join(loaded) or 'nothing'}. Starting fresh: {', '.join(fresh) or 'nothing'}.")


def _part(state: State, name: str) -> State:
    return {key: value for key, value in state.items() if key.partition(".")[0] == name}


def _shapes(state: State) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in state.items()}
