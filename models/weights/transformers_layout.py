"""Turns a model in transformers' layout into a `--model` string and tensors under timm's keys."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch

from diptych.configs.errors import UserError
from diptych.models.backbones.options import with_options
from diptych.models.weights.folding import State
from diptych.models.weights.vit_names import name_vit

Config = dict[str, Any]

# Pairs of a pattern and its replacement, applied in turn to each key.
VIT_KEYS = [
    (r"^(vit|dinov2|dinov2_with_registers|dinov3_vit|dinov3)\.", ""),
    (r"^embeddings\.patch_embeddings\.(projection\.)?", "patch_embed.proj."),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.register_tokens", "reg_token"),
    (r"^embeddings\.", ""),
    (r"^layernorm\.", "norm."),
    (r"^(encoder\.|model\.)?layers?\.", "blocks."),
    (r"\.attention\.attention\.(q|k|v)(uery|ey|alue)\.", r".attn.\1."),
    (r"\.attention\.(q|k|v)_proj\.", r".attn.\1."),
    (r"\.attention\.(output\.dense|o_proj)\.", ".attn.proj."),
    (r"\.layernorm_before\.", ".norm1."),
    (r"\.layernorm_after\.", ".norm2."),
    (r"\.(intermediate\.dense|mlp\.weights_in)\.", ".mlp.fc1."),
    (r"\.(output\.dense|mlp\.weights_out|mlp\.down_proj)\.", ".mlp.fc2."),
    (r"\.layer_scale(\d)\.lambda1", r".ls\1.gamma"),
]
RESNET_KEYS: list[tuple[str, Any]] = [
    (r"^resnet\.", ""),
    (r"^embedder\.embedder\.convolution", "conv1"),
    (r"^embedder\.embedder\.normalization", "bn1"),
    (r"^encoder\.stages\.(\d+)\.layers", lambda found: f"layer{int(found[1]) + 1}"),
    (r"\.layer\.(\d)\.convolution", lambda found: f".conv{int(found[1]) + 1}"),
    (r"\.layer\.(\d)\.normalization", lambda found: f".bn{int(found[1]) + 1}"),
    (r"\.shortcut\.convolution", ".downsample.0"),
    (r"\.shortcut\.normalization", ".downsample.1"),
]
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
RESNETS: dict[tuple[str, tuple[int, ...]], str] = {
    ("basic", (2, 2, 2, 2)): "resnet18",
    ("basic", (3, 4, 6, 3)): "resnet34",
    ("bottleneck", (3, 4, 6, 3)): "resnet50",
    ("bottleneck", (3, 4, 23, 3)): "resnet101",
    ("bottleneck", (3, 8, 36, 3)): "resnet152",
}


class Unsupported(UserError):
    """The configuration asks for something that the backbone cannot compute."""


def convert_transformers(config: Config, state: State) -> tuple[str, State]:
    """The widths and depths are read from the tensors, and from `config` only what shapes do not tell."""
    state = {key: value.float() if value.is_floating_point() else value for key, value in state.items()}
    return CONVERTERS[config["model_type"]](config, state)


def _vit(config: Config, state: State) -> tuple[str, State]:
    state = _fuse_qkv(_renamed(state, VIT_KEYS))
    options = {"grid": _grid(config, state)} | _eps(config, 1e-12, timms=1e-6) | _activation(config, timms="gelu")
    return name_vit("vit", state, config.get("num_attention_heads", 12), **options), state


def _dinov2(config: Config, state: State) -> tuple[str, State]:
    state = _fuse_qkv(_renamed(state, VIT_KEYS))
    kind = "dinov2"
    options = {"grid": _grid(config, state)} | _eps(config, 1e-6, timms=1e-6)
    if config["model_type"] == "dinov2_with_registers":  # timm keeps positions for the patches alone
        kind += " registers"
        options["resize"] = "antialias"
        state["cls_token"] = state["cls_token"] + state["pos_embed"][:, :1]
        state["pos_embed"] = state["pos_embed"][:, 1:]
    if config.get("use_swiglu_ffn"):
        kind += " gated"
        for key in [key for key in state if ".gate_proj." in key]:
            halves = [state.pop(key), state.pop(key.replace("gate_proj", "up_proj"))]
            state[key.replace("gate_proj", "fc1")] = torch.cat(halves)
    else:
        options |= _activation(config, timms="gelu")
    return name_vit(kind, state, config.get("num_attention_heads", 12), **options), state


def _dinov3(config: Config, state: State) -> tuple[str, State]:
    gated = bool(config.get("use_gated_mlp"))
    own_keys = [
        (r"\.ls(\d)\.gamma", r".gamma_\1"),
        (r"\.gate_proj\.", ".fc1_g."),
        (r"\.up_proj\.", ".fc1_x." if gated else ".fc1."),
    ]
    state = _fuse_qkv(_renamed(state, VIT_KEYS + own_keys))
    for key in [key for key in state if key.endswith("qkv.bias")]:
        query, keys, value = state.pop(key).chunk(3)
        if keys.any():
            raise Unsupported("its keys have a bias, which timm's DINOv3 lacks")
        state[key.replace("qkv.bias", "q_bias")] = query
        state[key.replace("qkv.bias", "v_bias")] = value
    for setting, layers in (("proj_bias", ".attn.proj."), ("mlp_bias", ".mlp.")):
        if not config.get(setting, True):
            weights = {key: value for key, value in state.items() if layers in key}
            state |= {key.replace("weight", "bias"): torch.zeros(len(value)) for key, value in weights.items()}

    options = {"global_pool": "token"} | _eps(config, 1e-5, timms=1e-5)
    options |= _activation(config, timms="silu" if gated else "gelu")
    theta = (config.get("rope_parameters") or config).get("rope_theta", 100)
    if theta != 100:
        options["rope_temperature"] = theta
    kind = "dinov3 gated" if gated else "dinov3"
    return name_vit(kind, state, config.get("num_attention_heads", 6), **options), state


def _resnet(config: Config, state: State) -> tuple[str, State]:
    usual = {"hidden_act": "relu", "downsample_in_first_stage": False, "downsample_in_bottleneck": False}
    for setting, value in usual.items():
        if config.get(setting, value) != value:
            raise Unsupported(f"it has {setting} {config[setting]}, and only {value} is supported")
    state = _renamed(state, RESNET_KEYS)
    stages = sorted({key.partition(".")[0] for key in state if key.startswith("layer")})
    if len(stages) > 4:
        raise Unsupported(f"it has {len(stages)} stages, and at most 4 are supported")
    layers = tuple(len({key.split(".")[1] for key in state if key.startswith(f"{stage}.")}) for stage in stages)
    channels = tuple(len(state[f"{stage}.0.conv1.weight"]) for stage in stages)
    block = "bottleneck" if "layer1.0.conv3.weight" in state else "basic"

    options: dict[str, Any] = {} if (block, layers) in RESNETS else {"layers": layers}
    if channels != (64, 128, 256, 512):
        options["channels"] = channels
    if len(state["conv1.weight"]) != 64:
        options["stem_width"] = len(state["conv1.weight"])
    name = RESNETS.get((block, layers), "resnet18" if block == "basic" else "resnet50")
    return with_options(name, options), state


CONVERTERS: dict[str, Callable[[Config, State], tuple[str, State]]] = {
    "dinov2": _dinov2,
    "dinov2_with_registers": _dinov2,
    "dinov3_vit": _dinov3,
    "vit": _vit,
    "resnet": _resnet,
}


def renamed_key(key: str, rules: list[tuple[str, Any]]) -> str:
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key


def _renamed(state: State, rules: list[tuple[str, Any]]) -> State:
    """A model without registers saves an empty tensor for them, which is left out."""
    return {renamed_key(key, rules): value for key, value in state.items() if value.numel()}


def _fuse_qkv(state: State) -> State:
    """timm computes query, key and value in one layer. A bias that the model lacks becomes zero."""
    fused = dict(state)
    for attention in [key.removesuffix("q.weight") for key in state if key.endswith(".attn.q.weight")]:
        weights = [fused.pop(f"{attention}{part}.weight") for part in "qkv"]
        biases = [fused.pop(f"{attention}{part}.bias", torch.zeros(len(weights[0]))) for part in "qkv"]
        fused[f"{attention}qkv.weight"] = torch.cat(weights)
        fused[f"{attention}qkv.bias"] = torch.cat(biases)
    return fused


def _grid(config: Config, state: State) -> int:
    """The side of the square of patches that have a position embedding."""
    for setting in ("image_size", "patch_size"):
        if isinstance(sides := config.get(setting), list) and len(set(sides)) > 1:
            raise Unsupported(f"its {setting} is {sides}, and only squares are supported")
    return math.isqrt(state["pos_embed"].shape[1] - 1)


def _eps(config: Config, default: float, timms: float) -> dict[str, Any]:
    eps = config.get("layer_norm_eps", default)
    return {} if eps == timms else {"eps": eps}


def _activation(config: Config, timms: str) -> dict[str, Any]:
    name = config.get("hidden_act", "gelu")
    if name not in ACTIVATIONS:
        raise Unsupported(f"its activation is {name}, and only {', '.join(ACTIVATIONS)} are supported")
    return {} if ACTIVATIONS[name] == timms else {"act": ACTIVATIONS[name]}
