"""The one place that parses a model's name."""

import re
from dataclasses import dataclass, field, replace

import timm
import torchvision

from diptych.configs.errors import UserError, suggest
from diptych.models.backbones.options import RESNET_OPTIONS, VIT_OPTIONS, Options, Readers, parse_options

RESNET = re.compile(r"(?P<ws>ws_)?(?P<base>resnet(?:18|34|50|101|152))(?P<gn>_gn)?")
MINI = re.compile(r"(?P<ws>ws_)?(?P<base>mini(?P<width>[1-9]\d*))")
QUICK = re.compile(r"(?P<ws>ws_)?(?P<base>quick(?P<width>[1-9]\d*))")
OWN_NAMES = [f"{ws}resnet{n}{gn}" for ws in ("ws_", "") for n in (18, 34, 50, 101, 152) for gn in ("", "_gn")]


@dataclass(frozen=True)
class ModelName:
    """What `--model` says, in parts."""

    builder: str  # "resnet", "mini" or "quick" for Diptych's own networks, else "timm" or "torchvision"
    architecture: str  # without prefix, tag, `ws_` or `_gn`
    tag: str = ""  # timm's name for one set of weights, with its dot
    standardized: bool = False
    group_norm: bool = False
    first_width: int = 0  # the number in `mini32` and `quick32`
    options: Options = field(default_factory=dict)  # what follows the first comma

    @property
    def is_own(self) -> bool:
        return self.builder not in ("timm", "torchvision")


def parse_name(name: str) -> ModelName:
    base, *words = name.split(",")
    return replace(_parse_base(base), options=parse_options(name, words, options_of(base)))


def options_of(base: str) -> Readers:
    """The options that may follow this name."""
    parsed = _parse_base(base)
    if parsed.builder == "resnet":
        return RESNET_OPTIONS
    is_vit = parsed.builder == "timm" and parsed.architecture.startswith(("vit_", "deit", "test_vit"))
    return VIT_OPTIONS if is_vit else {}


def _parse_base(name: str) -> ModelName:
    if own := RESNET.fullmatch(name):
        return ModelName("resnet", own["base"], standardized=bool(own["ws"]), group_norm=bool(own["gn"]))
    for builder, pattern in (("mini", MINI), ("quick", QUICK)):
        if own := pattern.fullmatch(name):
            return ModelName(builder, own["base"], standardized=bool(own["ws"]), first_width=int(own["width"]))
    if timm.is_model(bare := name.removeprefix("timm:")):
        architecture, dot, tag = bare.partition(".")
        return ModelName("timm", architecture, dot + tag)
    torchvision_names = torchvision.models.list_models(torchvision.models)
    if (bare := name.removeprefix("torchvision:")) in torchvision_names:
        return ModelName("torchvision", bare)
    raise UserError(
        f"There is no model '{name}'. {suggest(name, [*OWN_NAMES, *timm.list_models(), *torchvision_names])}"
    )


def plain_name(name: str) -> str:
    """The same network without weight standardization."""
    return name.removeprefix("ws_")


def without_options(name: str, *keys: str) -> str:
    base, *words = name.split(",")
    return ",".join([base, *(word for word in words if word.partition("=")[0] not in keys)])


def standardized_name(name: str) -> str | None:
    """The same network with weight standardization, if there is one."""
    return f"ws_{plain_name(name)}" if parse_name(name).is_own else None
