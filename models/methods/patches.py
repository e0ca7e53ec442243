"""What the methods that hide patches of an image share."""

import math
from typing import Any

import numpy as np
from timm.layers import PatchEmbed
from timm.models import VisionTransformer
from torch import Tensor

from diptych import dist
from diptych.configs.errors import UserError


def require_plain_vit(encoder: Any, size: tuple[int, int], needed_by: str) -> tuple[int, int]:
    """The rows and columns of patches at this size. In such a ViT, a patch's token starts from that patch alone."""
    if not isinstance(encoder, VisionTransformer) or type(encoder.patch_embed) is not PatchEmbed:
        raise UserError(
            f"{needed_by} needs one of timm's plain ViTs, which {encoder.description.name} is not. "
            "Use --model vit_small_patch16_224, say; for a convolutional network there is --method spark."
        )
    return encoder.patch_embed.dynamic_feat_size(size)


def own_rows(draws: np.ndarray) -> np.ndarray:
    """This rank's part of what was drawn for the global batch, so that an image's draw does not depend on the rank."""
    return np.split(draws, dist.get_world_size())[dist.get_rank()]


def patch_moments(patches_bnp: Tensor) -> tuple[Tensor, Tensor]:
    """Each patch's mean and deviation. A decoder's target is the patch less the one, over the other."""
    return patches_bnp.mean(2, keepdim=True), (patches_bnp.var(2, keepdim=True) + 1e-6).sqrt()


def shuffled_with_rectangles_first(grid: tuple[int, int], count: int, rng: np.random.Generator) -> np.ndarray:
    """The numbers of all patches. The first `count` fill random rectangles, of which the last may be cut short."""
    numbers_hw = np.arange(math.prod(grid)).reshape(grid)
    chosen: dict[int, None] = {}  # a set that keeps its order
    while len(chosen) < count:
        area = rng.uniform(min(4, count), max(count - len(chosen), min(4, count)))
        aspect = math.exp(rng.uniform(-1.2, 1.2))
        height, width = np.clip(np.sqrt([area * aspect, area / aspect]).round(), 1, grid).astype(int)
        top, left = rng.integers(grid[0] - height + 1), rng.integers(grid[1] - width + 1)
        chosen |= dict.fromkeys(numbers_hw[top : top + height, left : left + width].flatten().tolist())
    return np.array(list(chosen | dict.fromkeys(rng.permutation(numbers_hw.size).tolist())))
