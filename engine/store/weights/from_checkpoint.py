"""Reads a file that another trainer wrote, or a bare state dict."""

import logging
from pathlib import Path
from typing import Any

from diptych.configs.errors import UserError
from diptych.engine.store.weights.base import Weights, known_settings
from diptych.engine.store.weights.from_run import settings_of_run
from diptych.models.weights import layouts
from diptych.models.weights.folding import State
from diptych.models.weights.inference import HEAD_WIDTH, infer_architecture

log = logging.getLogger("diptych")

MOCOV3_HEADS = 12  # in both its sizes, although every other ViT-S has 6
VIT_SMALL_WIDTH = 384


def read_foreign_checkpoint(path: Path, content: Any, choice: str | None = None) -> Weights:
    """`choice` names the network to take, where the file holds several."""
    tensors = layouts.all_tensors(content)
    if not tensors:
        raise UserError(f"{path} is not a checkpoint: it has no tensors under names. Give a file with a state dict.")
    prefix = _choose_network(path, tensors, choice)
    if prefix is None:  # a family that only --model can name
        _refuse_transformers_keys(path, tensors)
        backbone = layouts.find_tensors(content) or tensors
    else:
        backbone = layouts.network_under(prefix, tensors)
    if settings := settings_of_run(path, backbone):
        return Weights(str(path), settings, backbone)

    origin = f"{path} (under '{prefix.rstrip('.')}')" if prefix else str(path)
    settings = infer_architecture(backbone, _stated_heads(content, prefix or "", backbone))
    if prefix and prefix.endswith(layouts.SPARK_PREFIX):  # its decoder can be continued too
        if isinstance(content.get("input_size"), int):
            settings |= known_settings({"input_size": content["input_size"]})
        module = layouts.under(prefix.removesuffix(layouts.SPARK_PREFIX), tensors)
        return Weights(origin, settings, backbone, module, "spark", inferred=True)
    in_doubt = "model" not in settings and _may_be_mocov3_small(content, prefix or "", backbone)
    checkpoint = backbone if choice else tensors
    return Weights(origin, settings, backbone, inferred=True, checkpoint=checkpoint, heads_in_doubt=in_doubt)


def _choose_network(path: Path, tensors: State, choice: str | None) -> str | None:
    prefixes = layouts.find_networks(tensors)
    if choice is not None:
        prefix = f"{choice.strip('.')}."
        if not layouts.under(prefix, tensors):
            names = [name.rstrip(".") for name in prefixes if name] or sorted({key.split(".")[0] for key in tensors})
            raise UserError(f"{path} has no tensors under '{choice}'. After the # give one of: {', '.join(names)}.")
        return next((found for found in prefixes if found.startswith(prefix)), prefix)
    if len(prefixes) > 1:
        taken, *others = (prefix.rstrip(".") for prefix in prefixes)
        log.info(
            f"{path} holds {len(prefixes)} networks. Taking '{taken}', and not {', '.join(map(repr, others))}. "
            f"For another, give '{path}#{others[0]}'."
        )
    return prefixes[0] if prefixes else None


def _refuse_transformers_keys(path: Path, tensors: State) -> None:
    if any("embeddings.patch_embeddings." in key or "embedder.embedder." in key for key in tensors):
        raise UserError(
            f"{path} has transformers' keys, which need the model's config.json. Give the folder that "
            "save_pretrained wrote, or hf:NAME."
        )


def _stated_heads(content: dict[str, Any], prefix: str, backbone: State) -> int | None:
    """A ViT's attention heads, if the file shows which trainer's ViT it is. No shape tells them."""
    if "pos_embed" not in backbone or backbone["pos_embed"].ndim != 3:
        return None
    width = backbone["pos_embed"].shape[-1]
    arguments = content.get("args")
    dino_arch = (arguments if isinstance(arguments, dict) else getattr(arguments, "fields", {})).get("arch")
    if {"dino_loss", "ibot_loss"} & content.keys() and dino_arch in ("vit_tiny", "vit_small", "vit_base", "vit_large"):
        return width // HEAD_WIDTH
    return MOCOV3_HEADS if _signs_of_mocov3(content, prefix, backbone) >= 2 else None


def _may_be_mocov3_small(content: dict[str, Any], prefix: str, backbone: State) -> bool:
    shape = backbone["pos_embed"].shape if "pos_embed" in backbone else ()
    return len(shape) == 3 and shape[-1] == VIT_SMALL_WIDTH and _signs_of_mocov3(content, prefix, backbone) > 0


def _signs_of_mocov3(content: dict[str, Any], prefix: str, backbone: State) -> int:
    signs = [
        content.get("arch") in ("vit_small", "vit_base"),
        prefix.endswith(("base_encoder.", "momentum_encoder.")),
        not backbone["pos_embed"][0, 0].any(),  # its positions are fixed, and zero for the class token
    ]
    return sum(signs)
