"""Tells a backbone's architecture from its tensors, as far as that is safe."""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from diptych.configs.errors import UserError
from diptych.models.backbones.encoders import skeleton
from diptych.models.weights.folding import State
from diptych.models.weights.layouts import under
from diptych.models.weights.matching import match_backbone
from diptych.models.weights.vit_names import FIRST_MLP_KEYS, name_vit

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
HEAD_WIDTH = 64  # of an attention head in every size of DINO, DINOv2 and DINOv3 below
DINO_WIDTHS = (192, 384, 768, 1024, 1280, 1536)


def infer_architecture(state: State, heads: int | None = None) -> dict[str, Any]:
    """`model`, `stem` and `channels`, as far as the shapes tell.

    They cannot tell a transformer's number of heads. So a ViT is named only if the file's trainer gives `heads`, or
    if its keys are those of DINOv2 or DINOv3.
    """
    stem_keys = ("conv1.weight", "stem.0.weight", "downsample_layers.0.0.weight", "patch_embed.proj.weight")
    first = next((state[key] for key in stem_keys if key in state), None)
    if first is None or first.ndim != 4:
        return {}
    is_vit = "patch_embed.proj.weight" in state
    for model, stem in _vit_candidates(state, first, heads) if is_vit else _candidates(state, first):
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


def _vit_candidates(state: State, first: Tensor, heads: int | None) -> Iterator[tuple[str, str]]:
    if not any(key in state for key in FIRST_MLP_KEYS):
        return
    is_dinov2_or_3 = "mask_token" in state and "blocks.0.ls1.gamma" in state and len(first) in DINO_WIDTHS
    gated = " gated" * any(f"blocks.0.mlp.{layer}.weight" in state for layer in ("w12", "w1"))
    if is_dinov2_or_3 and "storage_tokens" in state:
        yield name_vit(f"dinov3{gated}", state, len(first) // HEAD_WIDTH, global_pool="token"), "standard"
        return
    patches = state["pos_embed"].shape[-2] - 1 if "pos_embed" in state and state["pos_embed"].ndim == 3 else 0
    if patches < 1 or (grid := math.isqrt(patches)) ** 2 != patches:
        return
    if is_dinov2_or_3 and "register_tokens" in state:
        kind = f"dinov2 registers{gated}"
        yield name_vit(kind, state, len(first) // HEAD_WIDTH, grid=grid, resize="antialias"), "standard"
    elif is_dinov2_or_3:
        yield name_vit(f"dinov2{gated}", state, len(first) // HEAD_WIDTH, grid=grid), "standard"
    elif heads:
        yield name_vit("vit", state, heads, grid=grid), "standard"
