"""Matches a state dict to a backbone: all of it, or not at all."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from diptych.configs.errors import UserError
from diptych.models.layers.low_rank import merged
from diptych.models.weights.channels import repeated_filters
from diptych.models.weights.folding import State

HEADS = ("fc", "head", "heads", "classifier")
# These take part in computing the features, so a network without them is another network.
NEVER_UNUSED = ("reg_token", "register_tokens", "storage_tokens", "dist_token", "norm_pre", "rel_pos_bias", "layer4")


class Misfit(UserError):
    """The weights are not those of this backbone."""


@dataclass(frozen=True)
class Match:
    state: State  # under the encoder's keys and in its shapes
    notes: list[str]  # every way in which it differs from the file
    adapted: str | None = None  # the stem's key, if its channels were changed
    stem_before: Tensor | None = None  # its weight as it was then


def stem_key(encoder: nn.Module) -> str:
    """The key of the first convolution's weight, or "" if there is none."""
    wanted = merged(encoder.state_dict())
    return next((key for key, value in wanted.items() if value.ndim == 4 and key.endswith("weight")), "")


def match_backbone(state: State, encoder: nn.Module) -> Match:
    """Fits `state` to the encoder, or raises Misfit: no layer is ever left random, or dropped, in silence."""
    wanted, notes = merged(encoder.state_dict()), list[str]()
    if any(key not in state or state[key].shape != value.shape for key, value in wanted.items()):
        state = _translate(state, encoder, notes)
    state = dict(state)

    stem = stem_key(encoder)
    adapted = stem if stem in state and _differs_in_channels(state[stem], wanted[stem]) else None
    stem_before = state[stem] if adapted else None
    if adapted:
        have, want = state[stem].shape[1], wanted[stem].shape[1]
        state[stem] = repeated_filters(state[stem], want)
        notes.append(f"{stem} adapted from {have} to {want} channels")

    absent = [key for key in wanted if key not in state and not key.endswith("num_batches_tracked")]
    if absent == ["head.norm.weight", "head.norm.bias"]:  # masked pretraining of a ConvNeXt never pools
        state |= {absent[0]: torch.ones(wanted[absent[0]].shape), absent[1]: torch.zeros(wanted[absent[1]].shape)}
        notes.append("no final norm in the file, so head.norm has gain 1 and bias 0")
    elif absent:
        raise Misfit(f"{len(absent)} of its {len(wanted)} tensors are missing ({_some(absent)})")
    if wrong := [key for key in wanted if key in state and state[key].shape != wanted[key].shape]:
        key = wrong[0]
        raise Misfit(f"{key} has shape {list(state[key].shape)} where {list(wanted[key].shape)} is needed")

    # resnet34's weights cover resnet18, and BatchNorm's cover GroupNorm: only the leftovers give that away.
    parts = {key.partition(".")[0] for key in wanted}.difference(HEADS).union(NEVER_UNUSED)
    unused = [key for key in state if key not in wanted]
    if surplus := [key for key in unused if key.partition(".")[0] in parts]:
        raise Misfit(f"it has no place for {len(surplus)} tensors of the file's backbone ({_some(surplus)})")
    if unused:
        notes.append(f"not used: {_some(sorted({key.partition('.')[0] for key in unused}))}")
    return Match({key: state.get(key, torch.tensor(0)) for key in wanted}, notes, adapted, stem_before)


def _translate(state: State, encoder: nn.Module, notes: list[str]) -> State:
    """timm's own conversion for this family: the original ConvNeXt keys, a ViT's positions at another size."""
    modules = (sys.modules[kind.__module__] for kind in type(encoder).__mro__)
    convert = next((module.checkpoint_filter_fn for module in modules if hasattr(module, "checkpoint_filter_fn")), None)
    if convert is None:
        return state
    if "storage_tokens" in state and "blocks.0.attn.q_bias" not in encoder.state_dict():
        biases = [key for key in state if key.endswith("qkv.bias")]  # timm would drop DINOv3's, whatever they hold
        if any(state[key].any() for key in biases):
            raise Misfit("it has no place for the biases of the file's queries and values")
        state = {key: value for key, value in state.items() if key not in biases}
    try:
        converted = convert(dict(state), encoder)
    except (KeyError, RuntimeError, ValueError, AssertionError, IndexError):
        return state  # another family's weights; the caller says what is missing
    if converted.keys() != state.keys():
        notes.append("keys renamed to timm's")
    notes.extend(f"{key} resized" for key in state if key in converted and converted[key].shape != state[key].shape)
    return converted


def _differs_in_channels(have: Tensor, want: Tensor) -> bool:
    return have.shape[2:] == want.shape[2:] and have.shape[0] == want.shape[0] and have.shape[1] != want.shape[1]


def _some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")
