"""Options after a model's name, as in `vit_small_patch16_224,num_heads=12`.

They make the name a whole description of a downloaded network, so that a run can be rebuilt from its `model` alone.
"""

from collections.abc import Callable, Mapping
from typing import Any

from diptych.configs.errors import UserError, suggest

Options = Mapping[str, Any]
Readers = Mapping[str, Callable[[str], Any]]  # for each option, the function that reads its value


def _count(text: str) -> int:
    if not text.isdecimal():
        raise ValueError("a whole number")
    return int(text)


def _size(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise ValueError("a whole number above 0")
    return int(text)


def _sizes(text: str) -> tuple[int, ...]:
    parts = text.split("-")
    if len(parts) > 4 or not all(part.isdecimal() and int(part) for part in parts):
        raise ValueError("a number for each of 1 to 4 stages, like 3-4-6-3")
    return tuple(map(int, parts))


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < float("inf"):
            return float(text)
    except ValueError:
        pass
    raise ValueError("a number above 0")


def _one_of(*words: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text not in words:
            raise ValueError(" or ".join(words))
        return text

    return read


VIT_OPTIONS: Readers = {
    "embed_dim": _size,
    "depth": _size,
    "num_heads": _size,
    "patch_size": _size,
    "mlp_ratio": _positive,
    "reg_tokens": _count,
    "num_reg_tokens": _count,
    "swiglu_align_to": _size,
    "rope_temperature": _positive,
    "global_pool": _one_of("token", "avg"),
    "eps": _positive,
    "act": _one_of("gelu", "gelu_tanh", "quick_gelu", "relu", "silu"),
    "grid": _size,
    "resize": _one_of("bicubic", "antialias"),
}
RESNET_OPTIONS: Readers = {"layers": _sizes, "channels": _sizes, "stem_width": _size}
NOT_IN_TIMM = ("eps", "act", "grid", "resize", "stem_width")  # the others are arguments of timm.create_model


def parse_options(name: str, words: list[str], known: Readers) -> dict[str, Any]:
    options = {}
    for word in words:
        key, _, text = word.partition("=")
        if key not in known:
            way_out = suggest(key, known) if known else "Only the ResNets and timm's ViTs take options."
            raise UserError(f"The model '{name}' has no option '{key}'. {way_out}")
        try:
            options[key] = known[key](text)
        except ValueError as error:
            raise UserError(f"In the model '{name}', {key} takes {error}, not '{text}'.") from None
    return options


def with_options(name: str, options: Options) -> str:
    """The inverse of parsing."""
    words = [name]
    for key, value in options.items():
        text = "-".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
        words.append(f"{key}={text}")
    return ",".join(words)


def timm_arguments(options: Options) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in NOT_IN_TIMM}
