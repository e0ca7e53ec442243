"""What a backbone is like, so that nobody else has to read its name or know its library."""

import contextlib
import functools
import math
import re
from dataclasses import dataclass, field
from typing import Any

import timm
import torch
import torchvision
from torch import Tensor, nn

from diptych.models.backbones.names import parse_name, plain_name
from diptych.models.backbones.networks import build_network, native_size
from diptych.models.backbones.small_nets import MiniResNet, QuickNet

# The paths of a family's blocks, in timm and in torchvision. A quick net's block is a convolution with its norm.
BLOCK_PATHS = {
    "resnet": r"layer\d\.\d+|stages\.\d\.blocks\.\d+",
    "mini": r"layer\d\.\d+",
    "quick": r"conv\d",
    "convnext": r"stages\.\d\.blocks\.\d+|features\.[1357]\.\d+",
    "vit": r"blocks\.\d+|encoder\.layers\.encoder_layer_\d+",
}


@dataclass(frozen=True)
class Stage:
    """The end of a stretch of the network that works at one resolution."""

    path: str  # of the module whose output is the stage's feature map
    width: int
    stride: int
    channels_last: bool = False


@dataclass(frozen=True)
class Description:
    name: str
    architecture: str  # the bare name in timm or torchvision: no prefix, tag, `ws_` or `_gn`
    plain_name: str  # the name of the same network without weight standardization
    family: str  # "resnet", "mini", "quick", "convnext", "vit" or "other"
    standardized: bool
    group_norm: bool
    stride: int  # pixels of the input for one cell of the last feature map; a ViT's patch size
    width: int  # of the vector that it gives for an image
    depth: int  # the number of blocks; of stages in the family "other"
    heads: int  # a ViT's attention heads, else 0
    blocks: tuple[str, ...] = field(repr=False)  # the modules' paths, first to last; none in the family "other"
    stages: tuple[Stage, ...] = field(repr=False)  # none in a ViT


@functools.cache
def describe(name: str, stem: str = "standard") -> Description:
    """Measured on a network without storage. The random state is left as it was."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        with contextlib.suppress(Exception), torch.device("meta"):
            return _measure(name, stem)
        with torch.device("cpu"):  # a few networks compute with their tensors' values; a real error comes again here
            return _measure(name, stem)


def _measure(name: str, stem: str) -> Description:
    parsed = parse_name(name)
    network: Any = build_network(parsed, stem=stem).eval()
    family = _family(network)
    pattern = BLOCK_PATHS.get(family)
    blocks = [path for path, _ in network.named_modules() if pattern and re.fullmatch(pattern, path)]
    if family == "vit":
        stages: list[Stage] = []
        stride = _patch_size(network)
        width = getattr(network, "head_hidden_size", None) or getattr(network, "embed_dim", None) or network.hidden_dim
    else:
        stages, width = _trace_stages(network, family, blocks)
        stride = stages[-1].stride if stages else _stated_stride(network)
    return Description(
        name=name,
        architecture=parsed.architecture,
        plain_name=plain_name(name),
        family=family,
        standardized=parsed.standardized,
        group_norm=parsed.group_norm,
        stride=stride,
        width=width,
        depth=len(blocks or stages),
        heads=_heads(network.get_submodule(blocks[0])) if family == "vit" else 0,
        blocks=tuple(blocks),
        stages=tuple(stages),
    )


def _family(network: Any) -> str:
    if isinstance(network, MiniResNet):
        return "mini"
    if isinstance(network, QuickNet):
        return "quick"
    if isinstance(network, (timm.models.ResNet, timm.models.ResNetV2, torchvision.models.ResNet)):
        return "resnet"
    if isinstance(network, (timm.models.ConvNeXt, torchvision.models.ConvNeXt)):
        return "convnext"
    if isinstance(network, torchvision.models.VisionTransformer):
        return "vit"
    has_patches = hasattr(getattr(network, "patch_embed", None), "patch_size") and hasattr(network, "blocks")
    one_resolution = len({stage["reduction"] for stage in _timm_stages(network)}) <= 1
    one_width = isinstance(getattr(network, "embed_dim", None), int)
    return "vit" if has_patches and one_resolution and one_width else "other"


def _timm_stages(network: Any) -> list[dict[str, Any]]:
    stages = getattr(network, "feature_info", [])
    return list(getattr(stages, "info", stages))


def _patch_size(network: Any) -> int:
    if stages := _timm_stages(network):  # also right for a hybrid, whose patches are cut from a feature map
        size = stages[-1]["reduction"]
    else:
        size = getattr(network, "patch_embed", network).patch_size
    return size if isinstance(size, int) else max(size)


def _heads(block: nn.Module) -> int:
    return next((heads for layer in block.modules() if isinstance(heads := getattr(layer, "num_heads", None), int)), 0)


def _stated_stride(network: nn.Module) -> int:
    """For the few networks whose stages cannot be traced: timm's word, or else the stride of the first convolution."""
    if stages := _timm_stages(network):
        return stages[-1]["reduction"]
    return next((layer.stride[0] for layer in network.modules() if isinstance(layer, nn.Conv2d)), 1)


def _trace_stages(network: Any, family: str, blocks: list[str]) -> tuple[list[Stage], int]:
    """The stages and the width of the output, from one forward pass."""
    size = native_size(network)
    shapes: dict[str, torch.Size] = {}  # in the order of computing

    def record(path: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            shapes[path] = output.shape

    for path, module in network.named_modules():
        module.register_forward_hook(functools.partial(record, path))
    width = network(torch.zeros(1, getattr(network, "in_chans", 3), *size)).shape[1]

    def stage_at(path: str, channels_last: bool = False) -> Stage:
        channels = shapes[path][-1 if channels_last else 1]
        stride = 2 ** round(math.log2(size[0] / shapes[path][2]))  # unpadded convolutions shave a few cells off
        return Stage(_innermost(network, path), channels, stride, channels_last)

    if family == "quick":
        return [stage_at(f"bn{n}") for n in (1, 2, 3, 4)], width
    if blocks:
        last_of_each_parent = {path.rpartition(".")[0]: path for path in blocks}
        return [stage_at(path) for path in last_of_each_parent.values()], width
    if hasattr(network, "pretrained_cfg"):
        return _listed_stages(network, shapes), width
    # torchvision names no stages: take the last of the network's outer layers at each resolution.
    nhwc = isinstance(network, torchvision.models.SwinTransformer)
    outer = _outer_layers(network)
    maps = [stage_at(path, nhwc) for path, shape in shapes.items() if path in outer and _is_map(shape)]
    return list({stage.stride: stage for stage in maps}.values()), width


def _listed_stages(network: Any, shapes: dict[str, torch.Size]) -> list[Stage]:
    """The stages that timm lists, or none if the forward pass does not go through them all."""
    listed = [stage for stage in _timm_stages(network) if stage["module"]]
    if not all(stage["module"] in shapes for stage in listed):
        return []
    stages = []
    for stage in listed:
        shape = shapes[stage["module"]]
        channels_last = getattr(network, "output_fmt", "") == "NHWC" or len(shape) == 3 or shape[1] != stage["num_chs"]
        path = _innermost(network, stage["module"])
        stages.append(Stage(path, shape[-1 if channels_last else 1], stage["reduction"], channels_last))
    return stages


def _innermost(network: nn.Module, path: str) -> str:
    """A Sequential's last layer has the same output, and still runs when gradient checkpointing bypasses the list."""
    module = network.get_submodule(path)
    if type(module) is not nn.Sequential or not len(module):
        return path
    last, _ = list(module.named_children())[-1]
    return _innermost(network, f"{path}.{last}")


def _outer_layers(network: nn.Module) -> list[str]:
    """The network's children, with those that are mere lists opened, and without the pooling at the end."""
    paths = []
    for name, child in network.named_children():
        if isinstance(child, (nn.Sequential, nn.ModuleList)):
            paths += [f"{name}.{inner}" for inner, _ in child.named_children()]
        elif name not in ("avgpool", "permute", "norm"):
            paths.append(name)
    return paths


def _is_map(shape: torch.Size) -> bool:
    return len(shape) == 4 and shape[2] > 1
