"""Builds a network without its classifier, from Diptych's own designs, timm or torchvision."""

from typing import Any

import timm
import torchvision
from timm.models.resnet import downsample_conv
from torch import nn

from diptych.configs.errors import UserError
from diptych.models.backbones.names import ModelName
from diptych.models.backbones.options import timm_arguments
from diptych.models.backbones.small_nets import MiniResNet, QuickNet
from diptych.models.backbones.vit import FixedGridViT, adjust_vit
from diptych.models.layers.convolutions import Conv2d, StemPool
from diptych.models.layers.pooling import AdaptiveAvgPool2d


def build_network(
    name: ModelName,
    channels: int = 3,
    stem: str = "standard",
    input_size: tuple[int, int] | None = None,
    drop_path: float = 0.0,
) -> nn.Module:
    if stem != "standard" and name.builder not in ("resnet", "mini"):
        raise UserError(f"--stem small is for the ResNets and the minis, not for {name.architecture}. Leave it out.")
    if name.builder == "resnet":
        network = _resnet(name, channels, stem, drop_path)
    elif name.builder == "mini":
        network = MiniResNet(name.first_width, channels, stem, drop_path)
    elif name.builder == "quick":
        network = QuickNet(name.first_width, channels)
    elif name.builder == "timm":
        network = _from_timm(name, channels, input_size, drop_path)
        adjust_vit(network, name.options)
    else:
        network = _from_torchvision(name.architecture, channels, input_size, drop_path)
    for path, layer in list(network.named_modules()):
        if type(layer) is nn.Conv2d and (name.is_own or Conv2d.is_fragile(layer)):
            network.set_submodule(path, Conv2d.adopt(layer, standardize=name.standardized))
        elif type(layer) is nn.AdaptiveAvgPool2d and layer.output_size not in (1, (1, 1)):
            network.set_submodule(path, AdaptiveAvgPool2d(layer.output_size))
    return network


def native_size(network: nn.Module) -> tuple[int, int]:
    """The input size of a network that was built without one."""
    if isinstance(network, FixedGridViT):
        return network.patch_embed.img_size
    _, height, width = getattr(network, "pretrained_cfg", {}).get("input_size", (3, 224, 224))
    return height, width


def _resnet(name: ModelName, channels: int, stem: str, drop_path: float) -> nn.Module:
    norm = _group_norm if name.group_norm else nn.BatchNorm2d
    arguments = timm_arguments(name.options)
    stages = len(arguments.get("channels", range(4)))
    if len(arguments.get("layers", range(4))) != stages:
        raise UserError("The model's options layers and channels need the same number of stages. Give both.")
    if drop_path and sum(arguments.get("layers", [2])) == 1:
        raise UserError("--dp needs a ResNet of more than one block. Leave it out.")
    network: Any = timm.create_model(
        name.architecture, num_classes=0, in_chans=channels, norm_layer=norm, drop_path_rate=drop_path, **arguments
    )
    for absent in range(stages + 1, 5):  # timm's forward pass calls four stages
        network.add_module(f"layer{absent}", nn.Sequential())
    if "stem_width" in name.options:
        _set_stem_width(network, name.options["stem_width"], norm)
    if stem == "small":
        network.conv1 = nn.Conv2d(channels, network.conv1.out_channels, 3, 1, 1, bias=False)
        network.maxpool = nn.Identity()
    else:
        network.act1 = nn.Identity()
        network.maxpool = StemPool()
    return network


def _set_stem_width(resnet: Any, width: int, norm: Any) -> None:
    """timm's plain stem always has 64 channels, so it is replaced, together with the block that reads it."""
    resnet.conv1 = nn.Conv2d(resnet.conv1.in_channels, width, 7, 2, 3, bias=False)
    resnet.bn1 = norm(width)
    first = resnet.layer1[0]
    planes = first.conv1.out_channels
    after = planes * first.expansion
    shortcut = downsample_conv(width, after, 1, norm_layer=norm) if width != after else None
    resnet.layer1[0] = type(first)(width, planes, 1, shortcut, norm_layer=norm)


def _group_norm(width: int, **placement: Any) -> nn.GroupNorm:
    return nn.GroupNorm(32, width, **placement)


def _from_timm(model: ModelName, channels: int, input_size: tuple[int, int] | None, drop_path: float) -> nn.Module:
    name = model.architecture + model.tag
    options: dict[str, Any] = {"num_classes": 0, "in_chans": channels} | timm_arguments(model.options)
    if drop_path:
        options["drop_path_rate"] = drop_path
    if "grid" in model.options:  # such a ViT takes every size, and its weights are the same for all
        options["dynamic_img_size"] = True
        input_size = None
    # Transformers are built for a size, and some can take others too (multi-crop); convolutional models take neither.
    sized: list[dict[str, Any]] = (
        [{"img_size": input_size, "dynamic_img_size": True}, {"img_size": input_size}] if input_size else []
    )
    for extra in [*sized, {}]:
        try:
            return timm.create_model(name, **options, **extra)
        except TypeError as error:
            reason = str(error)
        except (AssertionError, RuntimeError, ValueError) as error:
            reason = str(error)
            break
    raise UserError(f"timm cannot build {name} with these settings ({reason}). Check --input_size and --dp.")


def _from_torchvision(name: str, channels: int, input_size: tuple[int, int] | None, drop_path: float) -> nn.Module:
    options: dict[str, Any] = {}
    if name in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": True}
    elif name.startswith("vit_") and input_size:
        options = {"image_size": input_size[0]}
    try:
        model = torchvision.models.get_model(
            name, **options, **({"stochastic_depth_prob": drop_path} if drop_path else {})
        )
    except (TypeError, AssertionError) as error:
        raise UserError(
            f"torchvision cannot build {name} with these settings ({error}). Check --dp and --input_size."
        ) from None
    if channels != 3:
        path, first = next((path, m) for path, m in model.named_modules() if isinstance(m, nn.Conv2d))
        shape: Any = {name: getattr(first, name) for name in ("kernel_size", "stride", "padding")}
        model.set_submodule(path, nn.Conv2d(channels, first.out_channels, **shape, bias=first.bias is not None))
    if name.startswith("squeezenet"):  # its classifier is a convolution, and holds the pooling
        model.classifier = nn.AdaptiveAvgPool2d(1)
    else:
        model.set_submodule([path for path, m in model.named_modules() if isinstance(m, nn.Linear)][-1], nn.Identity())
    return model
