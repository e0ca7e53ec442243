"""What a segmenter's files hold beside its weights, and the network that they make."""

import dataclasses
from typing import Any

from torch import nn

from diptych.configs.sections import Size
from diptych.data.masks.legend import Legend
from diptych.engine.store.weights import Weights
from diptych.engine.tasks.masks.network import Decoder, MaskNetwork


def to_extras(legend: Legend, window: Size) -> dict[str, Any]:
    """`window` is the size of the part of an image that one input shows."""
    return {"legend": dataclasses.asdict(legend), "window": list(window)}


def from_extras(extras: dict[str, Any]) -> tuple[Legend, Size]:
    height, width = extras["window"]
    return Legend(**extras["legend"]), (height, width)


def is_segmenter(weights: Weights) -> bool:
    return "legend" in weights.extras


def with_decoder(encoder: nn.Module, weights: Weights) -> MaskNetwork:
    """Frozen, in evaluation mode, and where the encoder is."""
    assert weights.head and weights.classes
    decoder = Decoder(encoder, weights.settings["channels"], len(weights.classes)).to(next(encoder.parameters()))
    decoder.load_state_dict(weights.head)
    return MaskNetwork(encoder, decoder).eval().requires_grad_(False)
