"""Where other people's checkpoints keep their backbone, which architecture it is, and whether it fits ours."""

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from diptych.configs.errors import UserError
from diptych.models.backbones.encoders import get_encoder
from diptych.models.weights.folding import State

SPARK_PREFIX = "sparse_encoder.sp_cnn."
CONTAINERS = ("state_dict", "module", "model", "model_state_dict")
LAYOUTS = {
    "encoder_q.": "MoCo v1/v2",
    "base_encoder.": "MoCo v3",
    SPARK_PREFIX: "SparK",
    "backbone.": "solo-learn/lightly",
}
WRAPPERS = ("module", "_orig_mod")  # what DDP and torch.compile add to a key
HEADS = ("fc", "head", "heads", "classifier")
RESNET_CHILDREN = ("conv1", "bn1", "layer1", "layer2", "layer3", "layer4")
RESNETS_BY_BLOCKS: dict[tuple[int, ...], tuple[str, ...]] = {
    (2, 2, 2, 2): ("resnet18",),
    (3, 4, 6, 3): ("resnet50", "resnet34", "resnext50_32x4d", "wide_resnet50_2"),
    (3, 4, 23, 3): ("resnet101", "resnext101_32x8d", "wide_resnet101_2"),
    (3, 8, 36, 3): ("resnet152",),
}
CONVNEXTS_BY_WIDTH = {
    40: ("atto",),
    48: ("femto",),
    64: ("pico",),
    80: ("nano",),
    96: ("tiny", "small"),
    128: ("base",),
    192: ("large",),
    256: ("xlarge",),
}


class Misfit(UserError):
    """The weights are not those of this backbone."""


@dataclass(frozen=True)
class Match:
    state: State  # under the encoder's keys and in its shapes
    notes: list[str]  # every way in which it differs from the file
    adapted: str | None = None  # the stem's key, if its channels were changed


def find_tensors(content: Any) -> State:
    """The state dict in a checkpoint, without the wrappers' prefixes. Empty if there is none."""
    if not isinstance(content, dict):
        return {}
    for name in CONTAINERS:
        if tensors := find_tensors(content.get(name)):
            return tensors
    return {
        ".".join(part for part in key.split(".") if part not in WRAPPERS): value.detach()
        for key, value in content.items()
        if isinstance(key, str) and isinstance(value, Tensor)
    }


def under(prefix: str, state: State) -> State:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def find_backbone(state: State) -> tuple[State, str]:
    """The backbone's tensors, and the name of the layout that held them."""
    for prefix, layout in LAYOUTS.items():
        if backbone := under(prefix, state):
            return _name_children(backbone), layout
    return _name_children(state), "bare"


def _name_children(state: State) -> State:
    """Gives a ResNet that was cut into an nn.Sequential its names back. Weightless children leave gaps."""
    numbers = {key.partition(".")[0] for key in state}
    if len(numbers) != len(RESNET_CHILDREN) or not all(number.isdecimal() for number in numbers):
        return state
    names = dict(zip(sorted(numbers, key=int), RESNET_CHILDREN))
    return {re.sub(r"^\d+", lambda number: names[number[0]], key): value for key, value in state.items()}


def infer_architecture(state: State) -> dict[str, Any]:
    """`model`, `stem` and `channels`, as far as the shapes tell. They cannot tell a transformer's number of heads."""
    stem_keys = ("conv1.weight", "stem.0.weight", "downsample_layers.0.0.weight", "patch_embed.proj.weight")
    first = next((state[key] for key in stem_keys if key in state), None)
    if first is None or first.ndim != 4:
        return {}
    for model, stem in _candidates(state, first):
        try:
            match_backbone(state, skeleton(model, channels=first.shape[1], stem=stem or "standard"))
        except UserError:
            continue
        return {"model": model, "channels": first.shape[1]} | ({"stem": stem} if stem else {})
    return {"channels": first.shape[1]}


def _candidates(state: State, first: Tensor) -> Iterator[tuple[str, str | None]]:
    if "conv1.weight" not in state:
        family = "convnextv2" if any(".grn." in key for key in state) else "convnext"
        yield from ((f"{family}_{size}", "standard") for size in CONVNEXTS_BY_WIDTH.get(len(first), ()))
        return
    blocks = tuple(len({key.partition(".")[0] for key in under(f"layer{n}.", state)}) for n in (1, 2, 3, 4))
    if not blocks[0]:
        yield f"quick{len(first)}", "standard"
    elif not blocks[3]:
        yield f"mini{len(first)}", None  # its two stems differ only in their stride
    suffix = "" if "bn1.running_var" in state else "_gn"
    for name in RESNETS_BY_BLOCKS.get(blocks, ()):
        yield name + suffix, "small" if first.shape[-1] == 3 else "standard"


def skeleton(model: str, **options: Any) -> nn.Module:
    """The encoder with names and shapes but no storage, to try weights against."""
    with torch.random.fork_rng(devices=[]):
        with contextlib.suppress(RuntimeError, UserError), torch.device("meta"):
            return get_encoder(model, **options)
        return get_encoder(model, **options)  # a few constructors compute with their tensors


def match_backbone(state: State, encoder: nn.Module) -> Match:
    """Fits `state` to the encoder, or raises Misfit: no layer is ever left random, or dropped, in silence."""
    wanted, notes = encoder.state_dict(), list[str]()
    if any(key not in state or state[key].shape != value.shape for key, value in wanted.items()):
        state = _translate(state, encoder, notes)
    state = dict(state)

    stem = next((key for key, value in wanted.items() if value.ndim == 4 and key.endswith("weight")), "")
    adapted = stem if stem in state and _differs_in_channels(state[stem], wanted[stem]) else None
    if adapted:
        have, want = state[stem].shape[1], wanted[stem].shape[1]
        state[stem] = _adapt_stem(state[stem], want)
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
    parts = {key.partition(".")[0] for key in wanted}.difference(HEADS)
    unused = [key for key in state if key not in wanted]
    if surplus := [key for key in unused if key.partition(".")[0] in parts]:
        raise Misfit(f"it has no place for {len(surplus)} tensors of the file's backbone ({_some(surplus)})")
    if unused:
        notes.append(f"not used: {_some(sorted({key.partition('.')[0] for key in unused}))}")
    return Match({key: state.get(key, torch.tensor(0)) for key in wanted}, notes, adapted)


def _translate(state: State, encoder: nn.Module, notes: list[str]) -> State:
    """timm's own conversion for this family: the original ConvNeXt keys, a ViT's positions at another size."""
    convert = getattr(sys.modules[type(encoder).__module__], "checkpoint_filter_fn", None)
    if convert is None:
        return state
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


def _adapt_stem(weight_oihw: Tensor, channels: int) -> Tensor:
    """Sums the filters' channels for grey, else repeats them in turn, scaled to keep the response's size."""
    if channels == 1:
        return weight_oihw.sum(dim=1, keepdim=True)
    have = weight_oihw.shape[1]
    return weight_oihw[:, torch.arange(channels) % have] * (have / channels)


def _some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")
