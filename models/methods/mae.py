"""MAE: a ViT sees a quarter of an image's patches, and a light decoder rebuilds the others."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from timm.layers import build_sincos2d_pos_embed
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.models.backbones.description import Description
from diptych.models.methods.base import Choices, Encodings, Inputs, Method, Metrics, RunSize
from diptych.models.methods.patches import own_rows, patch_moments, require_plain_vit

HEAD_WIDTH = 32  # of an attention head in the decoder
PICTURES = 16


@dataclass(frozen=True)
class MAESettings:
    mask: float
    decoder_width: int
    decoder_depth: int
    input_size: tuple[int, int]
    channels: int


class Decoder(nn.Module):
    """From the encoder's tokens, of the class and the visible patches, to the pixels of the hidden patches."""

    positions: Tensor

    def __init__(self, encoder_width: int, settings: MAESettings, grid: tuple[int, int], pixels: int) -> None:
        super().__init__()
        width = settings.decoder_width
        self.embed = nn.Linear(encoder_width, width)
        self.mask_token = nn.Parameter(0.02 * torch.randn(width))
        self.register_buffer("positions", build_sincos2d_pos_embed(list(grid), width), persistent=False)
        blocks = (Block(width, width // HEAD_WIDTH, qkv_bias=True) for _ in range(settings.decoder_depth))
        self.blocks = nn.Sequential(*blocks)
        self.norm = nn.LayerNorm(width)
        self.to_pixels = nn.Linear(width, pixels)

    def forward(self, tokens_bnd: Tensor, visible_bn: Tensor, hidden_bn: Tensor) -> Tensor:
        """Attention knows no order, so the tokens need not be put back into the image's."""
        prefix_bnd, seen_bnd = self.embed(tokens_bnd).tensor_split([tokens_bnd.shape[1] - visible_bn.shape[1]], dim=1)
        parts = [prefix_bnd, seen_bnd + self.positions[visible_bn], self.mask_token + self.positions[hidden_bn]]
        decoded_bnd = self.blocks(torch.cat(parts, dim=1))
        return self.to_pixels(self.norm(decoded_bnd[:, -hidden_bn.shape[1] :]))


class MAE(Method):
    settings_class = MAESettings
    demo_model = "vit_tiny_patch16_224,patch_size=4,depth=4"

    def __init__(self, encoder: nn.Module, settings: MAESettings) -> None:
        super().__init__()
        self.encoder = encoder
        self.size = settings.input_size
        self.grid = require_plain_vit(encoder, self.size, "--method mae")
        self.patch = self.encoder.patch_embed.patch_size
        patches = math.prod(self.grid)
        self.keep = round(patches * (1 - settings.mask))
        if not 0 < self.keep < patches:
            raise UserError(
                f"--mask {settings.mask} hides {'none' if self.keep else 'all'} of the {patches} patches of an input. "
                "Move it towards 0.75, or raise --input_size."
            )
        if settings.decoder_width % HEAD_WIDTH:
            raise UserError(f"--decoder_width {settings.decoder_width} must be a multiple of {HEAD_WIDTH} for mae.")
        self.decoder = Decoder(self.encoder.embed_dim, settings, self.grid, math.prod(self.patch) * settings.channels)
        _fix_positions(self.encoder)

    @classmethod
    def default_model(cls, side: int) -> str:
        """Small images get small patches, so that there are enough of them to hide."""
        if side >= 160:
            return "vit_small_patch16_224"
        return f"vit_tiny_patch16_224,patch_size={16 if side >= 128 else 8 if side >= 48 else 4},depth=6"

    @classmethod
    def backbone_defaults(cls, backbone: Description) -> dict[str, float]:
        return {"dp": 0.0, "ada": 0.95}

    @classmethod
    def resolve(cls, run: RunSize) -> Choices:
        width = min(512, HEAD_WIDTH * max(1, round(run.backbone.width * 2 / 3 / HEAD_WIDTH)))
        depth = 8 if run.backbone.width >= 768 else max(1, run.backbone.depth // 3)
        return {
            "decoder_width": (width, "two thirds of the encoder's width, and at most the published 512"),
            "decoder_depth": (depth, "a third of the encoder's blocks, or the published 8 from ViT-B up"),
        }

    def prepare(self, views: list[Tensor], labels: Tensor, rng: np.random.Generator) -> Inputs:
        (images_bchw,) = views
        draws_bn = own_rows(rng.random((dist.get_world_size() * len(images_bchw), math.prod(self.grid))))
        order_bn = dist.send_to(torch.from_numpy(draws_bn.argsort(1)), images_bchw.device)
        return Inputs([images_bchw, order_bn[:, : self.keep], order_bn[:, self.keep :]])

    def encode_visible(self, images_bchw: Tensor, visible_bn: Tensor) -> Tensor:
        """Hidden patches are dropped once the positions have been added, before any token meets another."""
        prefix = self.encoder.num_prefix_tokens

        def drop_hidden(module: nn.Module, inputs: Any, tokens_bnd: Tensor) -> Tensor:
            return torch.cat([tokens_bnd[:, :prefix], _take(tokens_bnd[:, prefix:], visible_bn)], dim=1)

        with self.encoder.patch_drop.register_forward_hook(drop_hidden):
            return self.encoder.forward_features(images_bchw)

    def encode(self, tensors: list[Tensor]) -> Encodings:
        images_bchw, visible_bn, hidden_bn = tensors
        return {"rebuilt": self.decoder(self.encode_visible(images_bchw, visible_bn), visible_bn, hidden_bn)}

    def loss(self, encodings: Encodings, inputs: Inputs) -> tuple[Tensor, Metrics]:
        images_bchw, _, hidden_bn = inputs.tensors
        truth_bnp = _take(self._patches(images_bchw), hidden_bn)
        mean, std = patch_moments(truth_bnp)
        return F.mse_loss(encodings["rebuilt"], (truth_bnp - mean) / std), {"chance_loss": 1.0}

    @torch.no_grad()
    def pictures(self, inputs: Inputs) -> dict[str, Tensor]:
        """The decoder predicts no patch's brightness or contrast, so `rebuilt` takes those from the input."""
        images_bchw, _, hidden_bn = tensors = [tensor[:PICTURES] for tensor in inputs.tensors]
        patches_bnp = self._patches(images_bchw)
        mean, std = patch_moments(_take(patches_bnp, hidden_bn))
        guess_bnp = self.encode(tensors)["rebuilt"] * std + mean

        def with_hidden(filling_bnp: Tensor) -> Tensor:
            filled_bnp = patches_bnp.scatter(1, hidden_bn[..., None].expand_as(filling_bnp), filling_bnp)
            return F.fold(filled_bnp.mT, self.size, self.patch, stride=self.patch)

        return {"input": images_bchw, "masked": with_hidden(0 * guess_bnp), "rebuilt": with_hidden(guess_bnp)}

    def _patches(self, images_bchw: Tensor) -> Tensor:
        return F.unfold(images_bchw, self.patch, stride=self.patch).mT


def _take(rows_bnd: Tensor, numbers_bn: Tensor) -> Tensor:
    return rows_bnd.take_along_dim(numbers_bn[..., None], dim=1)


@torch.no_grad()
def _fix_positions(vit: Any) -> None:
    """Sines and cosines that do not learn. Starting weights bring their own positions, which then stay fixed."""
    table_nd = build_sincos2d_pos_embed(list(vit.patch_embed.grid_size), vit.embed_dim)
    vit.pos_embed.requires_grad_(False).zero_()[0, -len(table_nd) :] = table_nd
    vit.fc_norm.requires_grad_(False)  # a norm after the pooling takes no part in rebuilding
