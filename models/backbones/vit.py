"""What timm's vision transformers need in order to compute what transformers' do."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import create_act_layer
from timm.models import VisionTransformer
from torch import Tensor, nn

from diptych.configs.errors import UserError
from diptych.models.backbones.options import Options

MOST_UNFUSED_PIXELS = 256 * 256  # beyond it, the attention matrices take too much memory


class FixedGridViT(VisionTransformer):
    """Keeps its position embeddings on the grid they were trained on, and resizes them for each input.

    timm resizes them once to the input size, with antialiasing, and again from there for other sizes. Both steps
    change the features of a network that was trained without them.
    """

    antialias: bool

    def positions(self, rows: int, columns: int) -> Tensor:
        """The embeddings for a grid of this size, behind those of any tokens that have one."""
        table_1nd: Any = self.pos_embed
        grid = self.patch_embed.grid_size
        if (rows, columns) == grid:
            return table_1nd
        tokens = 0 if self.no_embed_class else self.num_prefix_tokens
        map_1dhw = table_1nd[:, tokens:].unflatten(1, grid).permute(0, 3, 1, 2)
        map_1dhw = map_1dhw.to(torch.promote_types(map_1dhw.dtype, torch.float32))
        map_1dhw = F.interpolate(map_1dhw, (rows, columns), mode="bicubic", antialias=self.antialias)
        resized_1nd = map_1dhw.flatten(2).transpose(1, 2).to(table_1nd.dtype)
        return torch.cat([table_1nd[:, :tokens], resized_1nd], dim=1)

    def set_grid(self, rows: int, columns: int, table_1nd: Tensor) -> None:
        patch_height, patch_width = self.patch_embed.patch_size
        self.patch_embed.set_input_size(img_size=(rows * patch_height, columns * patch_width))
        self.pos_embed = nn.Parameter(table_1nd)

    def forward_features(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        """On a CPU in bf16, plain matrix products are two to five times as fast as torch's fused attention."""
        in_cpu_bf16 = x.device.type == "cpu" and torch.is_autocast_enabled("cpu")
        is_small = x.shape[2] * x.shape[3] <= MOST_UNFUSED_PIXELS
        blocks: Any = self.blocks
        for block in blocks:
            block.attn.fused_attn = not (in_cpu_bf16 and is_small)
        return super().forward_features(x, *arguments, **options)

    def _pos_embed(self, patches_bhwd: Tensor) -> Tensor:
        batch, rows, columns, _ = patches_bhwd.shape
        positions_1nd = self.positions(rows, columns)
        prefix = [token.expand(batch, -1, -1) for token in (self.cls_token, self.reg_token) if token is not None]
        patches_bnd = patches_bhwd.flatten(1, 2)
        if self.no_embed_class:
            tokens_bnd = torch.cat([*prefix, patches_bnd + positions_1nd], dim=1)
        else:
            tokens_bnd = torch.cat([*prefix, patches_bnd], dim=1) + positions_1nd
        return self.pos_drop(tokens_bnd)


@torch.no_grad()
def for_one_size(encoder: nn.Module, size: tuple[int, int]) -> nn.Module:
    """For export: a FixedGridViT's copy whose positions are already resized. Any other encoder is returned as it is."""
    if not isinstance(encoder, FixedGridViT):
        return encoder
    rows, columns = encoder.patch_embed.dynamic_feat_size(size)
    resized = copy.deepcopy(encoder)
    resized.set_grid(rows, columns, encoder.positions(rows, columns).contiguous())
    return resized


def adjust_vit(vit: Any, options: Options) -> None:
    """Applies the options for which timm has no argument."""
    if "eps" in options:
        for layer in vit.modules():
            if isinstance(layer, nn.LayerNorm):
                layer.eps = options["eps"]
    if "act" in options:
        for block in vit.blocks:
            block.mlp.act = create_act_layer(options["act"])
    if "grid" in options:
        _fix_grid(vit, options["grid"], antialias=options.get("resize") == "antialias")
    elif "resize" in options:
        raise UserError("The model's option resize says how the positions of a grid are resized. Give grid too.")


def _fix_grid(vit: Any, side: int, antialias: bool) -> None:
    is_plain = type(vit) is VisionTransformer
    if not is_plain or vit.pos_embed is None:
        raise UserError("The model's option grid is for plain ViTs with learned positions. Leave it out.")
    vit.__class__ = FixedGridViT  # timm's registry knows each name's arguments, but builds only its own class
    vit.antialias = antialias
    tokens = 0 if vit.no_embed_class else vit.num_prefix_tokens
    vit.set_grid(side, side, nn.init.trunc_normal_(torch.empty(1, tokens + side * side, vit.embed_dim), std=0.02))
