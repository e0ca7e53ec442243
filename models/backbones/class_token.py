"""A ViT's class token with less work than timm's forward pass, for the methods that learn from nothing else.

The last block computes that token alone. On a CPU in bf16 the tokens also stay in bf16 between the layers, where
converting them back and forth would take a sixth of a step.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from diptych.models.backbones.vit import MOST_UNFUSED_PIXELS, FixedGridViT


def encode_vector(encoder: Any, images_bchw: Tensor) -> Tensor:
    """What `encoder(images_bchw)` gives, for any backbone. Hooks on a ViT's blocks do not see it."""
    if not _is_plain_vit(encoder):
        return encoder(images_bchw)
    tokens_bnd = encoder.norm_pre(encoder.patch_drop(encoder._pos_embed(encoder.patch_embed(images_bchw))))
    in_cpu_bf16 = images_bchw.is_cpu and torch.is_autocast_enabled("cpu")
    if in_cpu_bf16:
        tokens_bnd = tokens_bnd.to(torch.get_autocast_dtype("cpu"))
    fused = not (in_cpu_bf16 and images_bchw.shape[2:].numel() <= MOST_UNFUSED_PIXELS)
    run: Any = partial(checkpoint, _run_block, use_reentrant=False) if encoder.grad_checkpointing else _run_block
    for block in encoder.blocks:
        tokens_bnd = run(block, tokens_bnd, 1 if block is encoder.blocks[-1] else None, fused)
    return encoder.forward_head(encoder.norm(tokens_bnd.to(encoder.pos_embed.dtype)))


def _is_plain_vit(encoder: Any) -> bool:
    if not isinstance(encoder, FixedGridViT) or encoder.global_pool != "token":
        return False
    return all(type(block) is Block and getattr(block.attn, "gate", None) is None for block in encoder.blocks)


def _run_block(block: Any, tokens_bnd: Tensor, wanted: int | None, fused: bool) -> Tensor:
    """The first `wanted` tokens, or all. No backbone here has dropout."""
    attention = block.attn
    by_head = attention.qkv(block.norm1(tokens_bnd)).unflatten(2, (3, attention.num_heads, -1))
    queries_bhnd, keys_bhnd, values_bhnd = by_head.permute(2, 0, 3, 1, 4).unbind()
    queries_bhnd, keys_bhnd = attention.q_norm(queries_bhnd[:, :, :wanted]), attention.k_norm(keys_bhnd)
    if fused:
        mixed_bhnd = F.scaled_dot_product_attention(queries_bhnd, keys_bhnd, values_bhnd)
    else:
        mixed_bhnd = (queries_bhnd * attention.scale @ keys_bhnd.mT).softmax(-1) @ values_bhnd
    update_bnd = attention.proj(attention.norm(mixed_bhnd.transpose(1, 2).flatten(2)))
    tokens_bnd = _add_scaled(tokens_bnd[:, :wanted], block.drop_path1(update_bnd), block.ls1)
    return _add_scaled(tokens_bnd, block.drop_path2(block.mlp(block.norm2(tokens_bnd))), block.ls2)


def _add_scaled(tokens_bnd: Tensor, update_bnd: Tensor, layer_scale: Any) -> Tensor:
    if isinstance(layer_scale, nn.Identity):
        return tokens_bnd + update_bnd
    return torch.addcmul(tokens_bnd, update_bnd, layer_scale.gamma.to(tokens_bnd.dtype))
