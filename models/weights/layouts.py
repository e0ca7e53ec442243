"""Finds the backbone in another trainer's checkpoint by what the keys hold, wherever the trainer put it."""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from diptych.models.weights.folding import State

SPARK_PREFIX = "sparse_encoder.sp_cnn."
CONTAINERS = ("state_dict", "module", "model", "model_state_dict")
WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module")  # what DDP, torch.compile and FSDP add to a key
DEEPEST_NESTING = 8
RESNET_CHILDREN = ("conv1", "bn1", "layer1", "layer2", "layer3", "layer4")
# Keys that mark the start of a network when they occur side by side.
SIGNATURES = (
    ("conv1.weight", "layer1.0.conv1.weight"),  # ResNets and the minis
    ("conv1.weight", "conv4.weight", "bn4.weight"),  # the quick nets
    ("0.weight", "4.0.conv1.weight"),  # a ResNet cut into an nn.Sequential
    ("0.weight", "3.0.conv1.weight"),  # the same without its max-pool
    ("stem.0.weight", "stages.0.blocks.0.conv_dw.weight"),  # timm's ConvNeXt
    ("downsample_layers.0.0.weight",),  # the original ConvNeXt
    ("patch_embed.proj.weight",),  # transformers of patches
)
AVERAGE_WORDS = {"k", "key", "momentum", "ema", "target", "average", "avg", "swa", "teacher"}


def find_tensors(content: Any) -> State:
    """The state dict at a checkpoint's top or in a usual container, without the wrappers' prefixes; or nothing."""
    if not isinstance(content, dict):
        return {}
    for name in CONTAINERS:
        if tensors := find_tensors(content.get(name)):
            return tensors
    return {
        _unwrapped(key): value.detach()
        for key, value in content.items()
        if isinstance(key, str) and isinstance(value, Tensor)
    }


def all_tensors(content: Any) -> State:
    """Every tensor in nested dicts, under its path with dots and without the wrappers' prefixes."""
    return {_unwrapped(path): tensor.detach() for path, tensor in _walk(content, "", DEEPEST_NESTING)}


def _walk(content: Any, path: str, levels: int) -> Iterator[tuple[str, Tensor]]:
    if not isinstance(content, dict) or not levels:
        return
    for key, value in content.items():
        if isinstance(key, str) and isinstance(value, Tensor):
            yield path + key, value
        elif isinstance(key, str):
            yield from _walk(value, f"{path}{key}.", levels - 1)


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in WRAPPERS)


def under(prefix: str, state: State) -> State:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def find_networks(tensors: State, signatures: tuple[tuple[str, ...], ...] = SIGNATURES) -> list[str]:
    """The prefix of each network in `tensors`, with the one that its trainer hands on first."""
    found = []
    for key in tensors:
        for first, *others in signatures:
            prefix = key.removesuffix(first)
            if f".{key}".endswith(f".{first}") and all(prefix + other in tensors for other in others):
                found.append(prefix)
    outermost = [prefix for prefix in dict.fromkeys(found) if not any(_is_part(prefix, other) for other in found)]
    has_student = any("student" in _words(prefix) for prefix in outermost)
    return sorted(outermost, key=lambda prefix: _rank(prefix, has_student))


def _is_part(prefix: str, of: str) -> bool:
    """A network inside one of another's layers, like a hybrid ViT's ResNet."""
    return prefix != of and prefix.startswith(of) and bool(re.match(r"patch_embed|\w+\.\d", prefix.removeprefix(of)))


def _rank(prefix: str, has_student: bool) -> tuple[int, int]:
    """DINO's family hands on the teacher. The others hand on what was trained, and not its moving average."""
    words = _words(prefix)
    if has_student and "teacher" in words:
        role = 0
    elif words & AVERAGE_WORDS:
        role = 3
    else:
        role = 2 if "student" in words else 1
    container = prefix.partition(".")[0]
    return role, CONTAINERS.index(container) if container in CONTAINERS else len(CONTAINERS)


def _words(prefix: str) -> set[str]:
    return set(re.split(r"[._]", prefix.lower()))


def network_under(prefix: str, tensors: State) -> State:
    """The network's tensors, under the keys that it has when it stands alone."""
    return _join_chunks(_name_children(under(prefix, tensors)))


def _join_chunks(state: State) -> State:
    """DINOv2 groups its blocks for sharding, as `blocks.CHUNK.N`, where N counts through all chunks."""
    if "cls_token" not in state:
        return state
    return {re.sub(r"^blocks\.\d+\.(\d+)\.", r"blocks.\1.", key): value for key, value in state.items()}


def _name_children(state: State) -> State:
    """Gives a ResNet that was cut into an nn.Sequential its names back. Weightless children leave gaps."""
    numbers = {key.partition(".")[0] for key in state}
    if len(numbers) != len(RESNET_CHILDREN) or not all(number.isdecimal() for number in numbers):
        return state
    names = dict(zip(sorted(numbers, key=int), RESNET_CHILDREN))
    return {re.sub(r"^\d+", lambda number: names[number[0]], key): value for key, value in state.items()}
