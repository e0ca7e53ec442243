"""What `segment` trains: a light feature pyramid on the encoder, which gives a class for each pixel."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych.configs.errors import UserError
from diptych.data.masks.legend import VOID
from diptych.engine.tasks.masks.mixing import UNLABELLED
from diptych.engine.tasks.shared.layers import conv_block
from diptych.models.backbones.description import Description
from diptych.models.backbones.features import feature_maps, map_widths
from diptych.models.methods.base import Encodings, Inputs, Metrics, SizeRule
from diptych.models.supervised import Supervised
from diptych.utils.modes import evaluating

WIDTH = 64
DETAIL_WIDTH = 16
SURE = 0.5
LEAST_SHARE = 0.002  # added to a class's share of an image, so that a few stray pixels get no great weight


@dataclass(frozen=True)
class SegmenterSettings:
    channels: int
    ema: float
    max_steps: int


class Decoder(nn.Module):
    """From the deepest map to the finest, each is added to what is known so far (Lin and others, 2017).

    Edges come from a convolution on the image itself. A ViT has only coarse maps, and gets a second one.
    """

    def __init__(self, encoder: Any, channels: int, classes: int) -> None:
        super().__init__()
        if not (widths := map_widths(encoder)):
            raise UserError(f"{encoder.description.name} has no feature maps to segment by. Use a ResNet or a ViT.")
        self.detail = conv_block(channels, DETAIL_WIDTH, stride=2)
        self.coarse_detail = None
        if encoder.description.family == "vit":
            self.coarse_detail = conv_block(DETAIL_WIDTH, 2 * DETAIL_WIDTH, stride=2)
            widths = [2 * DETAIL_WIDTH, *widths]
        self.context = nn.Linear(encoder.feature_width, WIDTH)
        self.laterals = nn.ModuleList(conv_block(width, WIDTH, side=1) for width in widths)
        self.blocks = nn.ModuleList(conv_block(WIDTH, WIDTH) for _ in widths)
        self.narrow = nn.Conv2d(WIDTH, 2 * DETAIL_WIDTH, 1)
        self.refine = conv_block(3 * DETAIL_WIDTH, 2 * DETAIL_WIDTH)
        self.classify = nn.Conv2d(2 * DETAIL_WIDTH, classes, 1)

    def forward(self, images_bchw: Tensor, vector_bd: Tensor, maps: list[Tensor]) -> Tensor:
        """Logits at half the input's size."""
        detail_bchw = self.detail(images_bchw)
        if self.coarse_detail is not None:
            maps = [self.coarse_detail(detail_bchw), *maps]
        x_bchw = self.context(F.layer_norm(vector_bd, vector_bd.shape[1:]))[..., None, None]
        for map_bchw, lateral, block in reversed(list(zip(maps, self.laterals, self.blocks))):
            x_bchw = block(lateral(map_bchw) + _enlarged(x_bchw, map_bchw))
        x_bchw = torch.cat([_enlarged(self.narrow(x_bchw), detail_bchw), detail_bchw], dim=1)
        return self.classify(self.refine(x_bchw))


class MaskNetwork(nn.Module):
    """From normalised images to (B, classes, H, W) logits. It shares the weights of its two parts."""

    def __init__(self, encoder: nn.Module, decoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder
        self.training = encoder.training

    def forward(self, images_bchw: Tensor) -> Tensor:
        return _enlarged(self.decoder(images_bchw, *feature_maps(self.encoder, images_bchw)), images_bchw)


class Segmenter(Supervised):
    """Its labels are masks, (B, H, W). A value that is no class's number is void."""

    settings_class = SegmenterSettings

    def __init__(self, encoder: nn.Module, settings: SegmenterSettings, classes: list[str]) -> None:
        decoder = Decoder(encoder, settings.channels, len(classes))
        super().__init__(encoder, decoder, classes, settings.ema, settings.max_steps)

    @classmethod
    def size_rule(cls, backbone: Description) -> SizeRule:
        """Only with whole cells do the maps of all stages lie exactly on each other."""
        return SizeRule(multiple_of=backbone.stride, at_least=max(16, 2 * backbone.stride))

    def prepare(self, views: list[Tensor], labels: Tensor, rng: np.random.Generator) -> Inputs:
        """Each of the decoder's outputs learns from one of its four pixels. All four would double a step's cost."""
        rows, columns = (
            (torch.arange(0, side, 2, device=labels.device) + int(rng.integers(2))).clamp(max=side - 1)
            for side in labels.shape[1:]
        )
        return Inputs([views[0], labels[:, rows][:, :, columns], *views[1:]])

    def encode(self, tensors: list[Tensor]) -> Encodings:
        images_bchw, _, *unlabelled = tensors
        encodings = {}
        if unlabelled:
            teacher = self.export_modules()
            with torch.no_grad(), evaluating(teacher):
                encodings["teacher"] = teacher["head"](unlabelled[0], *feature_maps(teacher["encoder"], unlabelled[0]))
        return encodings | {"logits": self.head(images_bchw, *feature_maps(self.encoder, images_bchw))}

    def loss(self, encodings: Encodings, inputs: Inputs) -> tuple[Tensor, Metrics]:
        masks_bhw = inputs.tensors[1]
        if "teacher" in encodings:
            masks_bhw = with_answers(masks_bhw, encodings["teacher"])
        cross_entropy, dice = mask_losses(encodings["logits"], masks_bhw)
        return cross_entropy + dice, {"cross_entropy": cross_entropy.detach(), "dice_loss": dice.detach()}


def with_answers(masks_bhw: Tensor, teacher_bchw: Tensor) -> Tensor:
    """The UNLABELLED pixels get the teacher's class where it is sure, and are void elsewhere."""
    confidences_bhw, classes_bhw = teacher_bchw.contiguous().softmax(1).max(1)
    return torch.where(masks_bhw == UNLABELLED, torch.where(confidences_bhw >= SURE, classes_bhw, VOID), masks_bhw)


def mask_losses(logits_bchw: Tensor, masks_bhw: Tensor) -> tuple[Tensor, Tensor]:
    """Cross-entropy, and one minus the soft Dice score of the classes that an image has. Both look after small classes.

    In the first, a pixel counts by one over the root of its class's share of the image. Both are means over the
    images, so they do not depend on how a batch is divided.
    """
    batch, classes = logits_bchw.shape[:2]
    counted_bn = (masks_bhw < classes).flatten(1).to(logits_bchw.dtype)
    labels_bn = masks_bhw.flatten(1).clamp(max=classes - 1)
    log_probabilities_bcn = logits_bchw.contiguous().flatten(2).log_softmax(1)
    own_bn = log_probabilities_bcn.gather(1, labels_bn[:, None])[:, 0]
    true_bc = own_bn.new_zeros(batch, classes).scatter_add(1, labels_bn, counted_bn)
    weights_bn = counted_bn * (true_bc / own_bn.shape[1] + LEAST_SHARE).rsqrt().gather(1, labels_bn)
    cross_entropy_b = -(own_bn * weights_bn).sum(1) / weights_bn.sum(1).clamp(min=1)

    overlap_bc = own_bn.new_zeros(batch, classes).scatter_add(1, labels_bn, own_bn.exp() * counted_bn)
    predicted_bc = (log_probabilities_bcn.exp() * counted_bn[:, None]).sum(2)
    dice_bc = 2 * overlap_bc / (true_bc + predicted_bc).clamp(min=1)
    present_bc = true_bc > 0
    dice_loss_b = ((1 - dice_bc) * present_bc).sum(1) / present_bc.sum(1).clamp(min=1)
    return cross_entropy_b.mean(), dice_loss_b.mean()


def _enlarged(x_bchw: Tensor, like_bchw: Tensor) -> Tensor:
    return F.interpolate(x_bchw, like_bchw.shape[2:], mode="bilinear")
