"""Headless backbones by name."""

import re
from typing import Any

import timm
import torch
import torchvision
from torch import nn

from diptych.configs.errors import UserError, suggest
from diptych.models.backbones.small_nets import MiniResNet, QuickNet
from diptych.models.layers.convolutions import Conv2d, StemPool

RESNET = re.compile(r"(?P<ws>ws_)?(?P<base>resnet(?:18|34|50|101|152))(?P<gn>_gn)?")
MINI = re.compile(r"(?P<ws>ws_)?mini(?P<width>[1-9]\d*)")
QUICK = re.compile(r"(?P<ws>ws_)?quick(?P<width>[1-9]\d*)")
OWN_NAMES = [f"{ws}resnet{n}{gn}" for ws in ("ws_", "") for n in (18, 34, 50, 101, 152) for gn in ("", "_gn")]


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
    """The backbone itself, so its keys are timm's or torchvision's. It maps images to `feature_width` numbers."""
    encoder: Any
    if own := RESNET.fullmatch(name):
        norm = _group_norm if own["gn"] else nn.BatchNorm2d
        encoder = timm.create_model(
            own["base"], num_classes=0, in_chans=channels, norm_layer=norm, drop_path_rate=drop_path
        )
        if stem == "small":
            encoder.conv1, encoder.maxpool = nn.Conv2d(channels, 64, 3, 1, 1, bias=False), nn.Identity()
        else:
            encoder.act1, encoder.maxpool = nn.Identity(), StemPool()
        width = encoder.num_features
    elif own := MINI.fullmatch(name):
        encoder, width = MiniResNet(int(own["width"]), channels, stem, drop_path), 4 * int(own["width"])
    elif (own := QUICK.fullmatch(name)) and stem == "standard":
        encoder, width = QuickNet(int(own["width"]), channels), 16 * int(own["width"])
    else:
        if stem != "standard":
            raise UserError(f"--stem small is for the ResNets and the minis, not for {name}. Leave it out.")
        encoder = _from_library(name, channels, input_size, drop_path)
        width = probe_width(encoder, name, channels, input_size or (224, 224))
    for path, layer in list(encoder.named_modules()):
        if type(layer) is nn.Conv2d and (own or Conv2d.is_fragile(layer)):
            encoder.set_submodule(path, Conv2d.adopt(layer, standardize=bool(own and own["ws"])))
    encoder.feature_width = width
    return encoder


def _group_norm(width: int, **placement: Any) -> nn.GroupNorm:
    return nn.GroupNorm(32, width, **placement)


def _from_library(name: str, channels: int, input_size: tuple[int, int] | None, drop_path: float) -> nn.Module:
    torchvision_names = torchvision.models.list_models(torchvision.models)
    if timm.is_model(bare := name.removeprefix("timm:")):
        return _from_timm(bare, channels, input_size, drop_path)
    if (bare := name.removeprefix("torchvision:")) in torchvision_names:
        return _from_torchvision(bare, channels, input_size, drop_path)
    raise UserError(
        f"There is no model '{name}'. {suggest(name, [*OWN_NAMES, *timm.list_models(), *torchvision_names])}"
    )


def _from_timm(name: str, channels: int, input_size: tuple[int, int] | None, drop_path: float) -> nn.Module:
    options: dict[str, Any] = {"num_classes": 0, "in_chans": channels} | (
        {"drop_path_rate": drop_path} if drop_path else {}
    )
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


@torch.no_grad()
def probe_width(encoder: nn.Module, name: str, channels: int, size: tuple[int, int], flag: str = "--input_size") -> int:
    try:
        return int(encoder.eval()(torch.zeros(1, channels, *size)).shape[1])
    except (AssertionError, RuntimeError, ValueError) as error:
        reason = str(error).splitlines()[0] if str(error) else type(error).__name__
        raise UserError(f"{name} cannot take {size[0]}x{size[1]} images ({reason}). Set another {flag}.") from None
    finally:
        encoder.train()
