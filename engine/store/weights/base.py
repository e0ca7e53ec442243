"""What every source of weights is read into."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from diptych.configs.errors import UserError
from diptych.configs.sections import InputSettings
from diptych.configs.settings import convert
from diptych.models.backbones.encoders import skeleton
from diptych.models.weights.folding import State

READING_SETTINGS = ("pixel_range", "resize", "crop_share")  # about the images, and no concern of any one network
SETTINGS = ("model", "stem", "features", "channels", "input_size", "mean", "std", *READING_SETTINGS)


class DownloadFailed(UserError):
    """The weights are not in the cache, and could not be fetched."""


@dataclass(frozen=True)
class Weights:
    """A model as it is stored: tensors and plain values. `engine/inference/` builds a `Model` from it."""

    origin: str  # for messages
    settings: dict[str, Any] = field(default_factory=dict)  # the values of SETTINGS that W knows
    backbone: State | None = None  # None for `random`
    module: State | None = None  # the method's whole state, if W is ours or SparK's
    method: str | None = None
    task: str | None = None  # what the head is for: a key of TASKS
    classes: list[str] | None = None
    head: State | None = None  # a classifier's gives calibrated logits
    extras: dict[str, Any] = field(default_factory=dict)  # see SavedModel
    standardized: bool = False  # the backbone was trained with weight standardization, and is not folded
    inferred: bool = False  # `model` comes from shapes, which other architectures may share
    heads_in_doubt: bool = False  # it may be MoCo v3's ViT-S, so --model must state the number of attention heads
    checkpoint: State | None = None  # all tensors of another trainer's file, in which --model may mean another network
    joined: "Joined | None" = None  # the encoder that `auto` made; the backbone is then its best single network


@dataclass(frozen=True)
class Part:
    """One network of a joined encoder."""

    weights: Weights  # whose settings are complete
    mean: Tensor  # of each feature
    scale: Tensor
    repeats: int
    adds_last: bool  # to its joined layers; see LayersAndLast


@dataclass(frozen=True)
class Joined:
    inputs: InputSettings  # of the image that all parts start from
    parts: list[Part]


def known_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """The SETTINGS among `values`, checked and typed as flags are."""
    return {name: convert(name, values[name]) for name in SETTINGS if values.get(name) is not None}


def check_version(path: Path, version: Any, newest: int) -> None:
    if not isinstance(version, int) or version > newest:
        raise UserError(f"{path} has format version {version}; this Diptych reads up to {newest}. Upgrade Diptych.")


def skeleton_for(settings: dict[str, Any]) -> nn.Module:
    """Only to look at, since it is shared."""
    options = {name: settings[name] for name in ("channels", "stem", "input_size") if settings.get(name)}
    return _shared_skeleton(settings["model"], **options)


_shared_skeleton = functools.lru_cache(maxsize=4)(skeleton)  # a ViT's takes half a second
