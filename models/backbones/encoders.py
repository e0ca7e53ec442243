"""Headless backbones by name."""

import contextlib
from typing import Any

import torch
from torch import nn

from diptych.configs.errors import UserError
from diptych.models.backbones.description import describe
from diptych.models.backbones.names import parse_name
from diptych.models.backbones.networks import build_network, native_size


def seed_weights(seed: int) -> None:
    """The CPU generator would drop a seed's high bits."""
    torch.manual_seed((seed ^ seed >> 32) % 2**32)


def get_encoder(
    name: str,
    *,
    channels: int = 3,
    stem: str = "standard",
    input_size: tuple[int, int] | None = None,
    drop_path: float = 0.0,
) -> nn.Module:
    """The backbone itself, so its keys are timm's or torchvision's.

    It maps images to `feature_width` numbers, and its `description` tells the rest about it.
    """
    parsed = parse_name(name)
    encoder: Any = build_network(parsed, channels, stem, input_size, drop_path)
    encoder.description = describe(name, stem)
    if parsed.is_own:
        encoder.feature_width = encoder.description.width
    else:  # a library's network may refuse this size, and a few have a width that depends on it
        encoder.feature_width = probe_width(encoder, name, channels, input_size or native_size(encoder))
    return encoder


def skeleton(model: str, **options: Any) -> nn.Module:
    """The encoder with names and shapes but no storage, to try weights against."""
    with torch.random.fork_rng(devices=[]):
        with contextlib.suppress(RuntimeError, UserError), torch.device("meta"):
            return get_encoder(model, **options)
        return get_encoder(model, **options)  # a few constructors compute with their tensors


@torch.no_grad()
def probe_width(encoder: nn.Module, name: str, channels: int, size: tuple[int, int], flag: str = "--input_size") -> int:
    try:
        return int(encoder.eval()(torch.zeros(1, channels, *size)).shape[1])
    except (AssertionError, RuntimeError, ValueError) as error:
        reason = str(error).splitlines()[0] if str(error) else type(error).__name__
        raise UserError(f"{name} cannot take {size[0]}x{size[1]} images ({reason}). Set another {flag}.") from None
    finally:
        encoder.train()
