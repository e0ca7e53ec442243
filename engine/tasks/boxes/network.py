"""What `detect` trains: a light feature pyramid on the encoder, which gives a box and its classes for each cell.

All objects share one grid of cells, and so one head, which learns sooner than a head for each size would.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych.configs.errors import UserError
from diptych.data.boxes.stored import STEPS
from diptych.data.views.with_boxes import UNLABELLED
from diptych.engine.tasks.boxes.loss import box_losses
from diptych.engine.tasks.shared.layers import conv_block
from diptych.models.backbones.description import Description
from diptych.models.backbones.features import feature_maps, map_widths
from diptych.models.methods.base import Encodings, Inputs, Metrics, SizeRule
from diptych.models.supervised import Supervised
from diptych.utils.modes import evaluating

STRIDE = 8  # pixels of the input for one cell
WIDTH = 96
FIRST_CONFIDENCE = 0.01
FIRST_DISTANCE = 2.5  # strides, from a cell to each side of its box
BOX_WEIGHT = 2.0


@dataclass(frozen=True)
class DetectorSettings:
    channels: int
    ema: float
    max_steps: int
    flip_p: float


class Pyramid(nn.Module):
    """From the deepest map on, each is added to what is known so far (Lin and others, 2017).

    Edges come from the next finer map. A ViT has none, and gets convolutions on the image itself.
    """

    def __init__(self, encoder: Any, channels: int, classes: int) -> None:
        super().__init__()
        description: Description = encoder.description
        if not (widths := map_widths(encoder)):
            raise UserError(f"{description.name} has no feature maps to detect by. Use a ResNet or a ViT.")
        self.is_vit = description.family == "vit"
        strides = [stage.stride for stage in description.stages]
        self.finer = sum(stride < STRIDE for stride in strides)  # how many of the maps
        if self.is_vit or not self.finer:
            self.detail = nn.Sequential(
                *(conv_block(*pair, stride=2) for pair in ((channels, 16), (16, 32), (32, WIDTH)))
            )
        else:
            step = STRIDE // strides[self.finer - 1]
            self.detail = nn.Sequential(conv_block(widths[self.finer - 1], WIDTH, side=step + 1, stride=step))
        coarse = [sum(widths)] if self.is_vit else widths[self.finer :]
        self.laterals = nn.ModuleList(conv_block(width, WIDTH, side=1) for width in coarse)
        # The map that lies on the cells' own grid needs no block of its own.
        self.blocks = nn.ModuleList(
            nn.Identity() if stride == STRIDE else conv_block(WIDTH, WIDTH) for stride in strides[self.finer :] or [0]
        )[: len(coarse)]
        self.fuse = conv_block(WIDTH, WIDTH)
        self.classify = nn.Sequential(conv_block(WIDTH, WIDTH), _output(classes, math.log(FIRST_CONFIDENCE)))
        self.locate = nn.Sequential(conv_block(WIDTH, WIDTH), _output(4, 0.0))

    def forward(self, images_bchw: Tensor, maps: list[Tensor]) -> tuple[Tensor, Tensor]:
        """For each cell, row by row: its box in the input's pixels, and a logit for each class."""
        detail_bchw = self.detail(maps[self.finer - 1] if self.finer else images_bchw)
        coarse = [torch.cat(maps, dim=1)] if self.is_vit else maps[self.finer :]
        x_bchw = None
        for map_bchw, lateral, block in reversed(list(zip(coarse, self.laterals, self.blocks))):
            x_bchw = block(_plus_enlarged(lateral(map_bchw), x_bchw))
        x_bchw = self.fuse(_plus_enlarged(detail_bchw, x_bchw))
        sides_bn4, logits_bnc = (_by_cell(branch(x_bchw)) for branch in (self.locate, self.classify))
        # A distance may be a little below zero, for an object so small that no cell's centre lies in it.
        distances_bn4 = STRIDE * (FIRST_DISTANCE * sides_bn4.clamp(max=6).exp() - 0.5)
        centres_n2 = cell_centres(x_bchw.shape[2:], distances_bn4)
        corners_bn4 = torch.cat([centres_n2 - distances_bn4[..., :2], centres_n2 + distances_bn4[..., 2:]], dim=2)
        return corners_bn4, logits_bnc


class BoxNetwork(nn.Module):
    """See `BoxHead.network`. It shares the weights of its two parts."""

    def __init__(self, encoder: nn.Module, pyramid: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.pyramid = pyramid
        self.training = encoder.training

    def forward(self, images_bchw: Tensor) -> Tensor:
        corners_bn4, logits_bnc = self.pyramid(images_bchw, feature_maps(self.encoder, images_bchw)[1])
        return torch.cat([corners_bn4, logits_bnc.sigmoid()], dim=2)


class Detector(Supervised):
    """Its labels are the targets of `BoxViewMaker`. Those of an unlabelled view come from the weights' average."""

    settings_class = DetectorSettings

    def __init__(self, encoder: nn.Module, settings: DetectorSettings, classes: list[str]) -> None:
        pyramid = Pyramid(encoder, settings.channels, len(classes))
        super().__init__(encoder, pyramid, classes, settings.ema, settings.max_steps)
        self.may_mirror = settings.flip_p > 0

    @classmethod
    def size_rule(cls, backbone: Description) -> SizeRule:
        """Only with whole cells do the maps of all stages lie exactly on each other."""
        unit = math.lcm(backbone.stride, STRIDE)
        return SizeRule(multiple_of=unit, at_least=unit * math.ceil(max(32, 2 * backbone.stride) / unit))

    def prepare(self, views: list[Tensor], labels: Tensor, rng: np.random.Generator) -> Inputs:
        targets_bn6 = labels.to(views[0].dtype)
        targets_bn6[..., :4] /= STEPS
        return Inputs([targets_bn6, *views])

    def encode(self, tensors: list[Tensor]) -> Encodings:
        targets_bn6, images_bchw, *for_teacher = tensors
        vector_bd, maps = feature_maps(self.encoder, images_bchw)
        corners_bn4, logits_bnc = self.head(images_bchw, maps)
        # DDP wants a gradient for every layer, also for those after the last map.
        logits_bnc = logits_bnc + 0 * vector_bd.mean()
        encodings = {"corners": corners_bn4, "logits": logits_bnc}
        if for_teacher:
            is_unlabelled_b = targets_bn6[:, 0, 5] == UNLABELLED
            encodings["teacher"] = corners_bn4.new_zeros(*logits_bnc.shape[:2], 4 + len(self.classes))
            if is_unlabelled_b.any():
                encodings["teacher"][is_unlabelled_b] = self._teachers_cells(for_teacher[0][is_unlabelled_b])
        return encodings

    def loss(self, encodings: Encodings, inputs: Inputs) -> tuple[Tensor, Metrics]:
        grid = [math.ceil(side / STRIDE) for side in inputs.tensors[1].shape[2:]]
        centres_n2 = cell_centres(grid, encodings["corners"])
        class_loss, box_loss = box_losses(
            encodings["corners"], encodings["logits"], centres_n2, inputs.tensors[0], STRIDE, encodings.get("teacher")
        )
        return class_loss + BOX_WEIGHT * box_loss, {"class_loss": class_loss.detach(), "box_loss": box_loss.detach()}

    @torch.no_grad()
    def _teachers_cells(self, images_bchw: Tensor) -> Tensor:
        """Every cell's box and confidences, with no threshold to choose (Zhou and others, 2022).

        The teacher looks at the mirrored view, so that it has something to tell which the model does not see itself.
        """
        modules = self.export_modules()
        with evaluating(teacher := BoxNetwork(modules["encoder"], modules["head"])):
            if not self.may_mirror:
                return teacher(images_bchw)
            return mirrored_cells(teacher(images_bchw.flip(3)), images_bchw.shape[3])


def mirrored_cells(cells_bnk: Tensor, width: int) -> Tensor:
    """For an input of this width, what `BoxNetwork` gives for it and for its mirror image turn into each other."""
    cells_bnk = cells_bnk.unflatten(1, (-1, width // STRIDE)).flip(2).flatten(1, 2)
    x1_bn, y1_bn, x2_bn, y2_bn = cells_bnk[..., :4].unbind(2)
    return torch.cat([torch.stack([width - x2_bn, y1_bn, width - x1_bn, y2_bn], dim=2), cells_bnk[..., 4:]], dim=2)


def cell_centres(grid: Any, like: Tensor) -> Tensor:
    """x and y in the input's pixels, row by row."""
    rows, columns = ((torch.arange(side, device=like.device, dtype=like.dtype) + 0.5) * STRIDE for side in grid)
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=2).flatten(0, 1)


def _by_cell(x_bchw: Tensor) -> Tensor:
    """In float32 or better, since half precision cannot tell neighbouring pixels apart."""
    return x_bchw.permute(0, 2, 3, 1).flatten(1, 2).to(torch.promote_types(x_bchw.dtype, torch.float32))


def _output(width: int, bias: float) -> nn.Module:
    convolution: Any = nn.Conv2d(WIDTH, width, 3, padding=1)
    nn.init.normal_(convolution.weight, std=0.003)
    nn.init.constant_(convolution.bias, bias)
    return convolution


def _plus_enlarged(fine_bchw: Tensor, coarse_bchw: Tensor | None) -> Tensor:
    if coarse_bchw is None:
        return fine_bchw
    if coarse_bchw.shape == fine_bchw.shape:
        return fine_bchw + coarse_bchw
    return fine_bchw + F.interpolate(coarse_bchw, fine_bchw.shape[2:], mode="bilinear")
