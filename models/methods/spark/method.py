"""SparK: a convolutional network sees some patches of an image, and a decoder rebuilds the others."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.models.backbones.description import Description
from diptych.models.methods.base import Choices, Encodings, Inputs, Method, Metrics, RunSize, SizeRule
from diptych.models.methods.patches import own_rows, patch_moments
from diptych.models.methods.spark.decoder import Decoder
from diptych.models.methods.spark.sparse import Cells, SparseEncoder

DROP_PATH = {"resnet50": 0.05, "convnext_small": 0.2, "convnext_base": 0.3, "convnext_large": 0.4}
PUBLISHED_WIDTH = 768
PICTURES = 16


@dataclass(frozen=True)
class SparKSettings:
    mask: float
    decoder_width: int
    input_size: tuple[int, int]
    channels: int
    grad_checkpoint: bool


class SparK(Method):
    """The attributes' names are those in the authors' checkpoints."""

    settings_class = SparKSettings
    recomputes_encoder = True
    demo_model = "ws_mini32"
    optimizer_defaults: ClassVar = {"opt": "lamb", "wd": 0.04, "wde": 0.2, "clip": 5}  # as published

    def __init__(self, encoder: nn.Module, settings: SparKSettings) -> None:
        super().__init__()
        channels = settings.channels
        size = settings.input_size
        self.sparse_encoder = SparseEncoder(encoder, channels, settings.grad_checkpoint)
        self.patch, widths = self.sparse_encoder.patch, self.sparse_encoder.widths
        self.grid, self.keep = plan_mask(size, self.patch, settings.mask)

        width = settings.decoder_width
        if width < self.patch:
            raise UserError(f"--decoder_width {width} halves to nothing for this model. Use {self.patch} or more.")
        self.dense_decoder = Decoder(width, self.patch, channels, settings.grad_checkpoint)
        norm = LayerNorm2d if any(isinstance(layer, nn.LayerNorm) for layer in encoder.modules()) else nn.BatchNorm2d
        self.densify_norms = nn.ModuleList(norm(w) for w in widths)
        self.densify_projs = nn.ModuleList([nn.Identity() if widths[0] == width else nn.Conv2d(widths[0], width, 1)])
        self.densify_projs.extend(nn.Conv2d(w, width >> i, 3, padding=1) for i, w in enumerate(widths) if i)
        self.mask_tokens = nn.ParameterList(torch.empty(1, w, 1, 1).uniform_(-0.02, 0.02) for w in widths)
        for name, shape in {"imn_m": (1, 1), "imn_s": (1, 1), "norm_black": size}.items():
            self.register_buffer(name, torch.zeros(1, 3, *shape))  # unused, but the authors' loader insists on them

    @property
    def encoder(self) -> Any:
        return self.sparse_encoder.sp_cnn

    @classmethod
    def size_rule(cls, backbone: Description) -> SizeRule:
        return SizeRule(multiple_of=backbone.stride, at_least=max(32, 2 * backbone.stride))

    @classmethod
    def backbone_defaults(cls, backbone: Description) -> dict[str, float]:
        """The published values."""
        beta2 = 0.999 if backbone.family == "convnext" else 0.95
        return {"dp": DROP_PATH.get(backbone.architecture, 0.0), "ada": beta2}

    @classmethod
    def resolve(cls, run: RunSize) -> Choices:
        reason = f"half the encoder's {run.backbone.width} features, or the published 768 from 768 features up"
        return {"decoder_width": (decoder_width_for(run.backbone.width), reason)}

    def prepare(self, views: list[Tensor], labels: Tensor, rng: np.random.Generator) -> Inputs:
        """Masks are drawn for the global batch, so an image's mask does not depend on the rank that holds it."""
        (images_bchw,) = views
        draws_bn = own_rows(rng.random((dist.get_world_size() * len(images_bchw), self.grid[0] * self.grid[1])))
        order_bn = dist.send_to(torch.from_numpy(draws_bn.argsort(1)), images_bchw.device)
        return Inputs([images_bchw, order_bn[:, : self.keep], order_bn[:, self.keep :]])

    def encode(self, tensors: list[Tensor]) -> Encodings:
        images_bchw, visible_bn, _ = tensors
        visible = Cells(visible_bn, self.grid, self.patch)
        levels = [
            self.densify_projs[i](visible.lay_out(self.densify_norms[i](stack), self.mask_tokens[i]))
            for i, stack in enumerate(self.sparse_encoder(images_bchw, visible))
        ]
        return {"rebuilt": self.dense_decoder(levels)}

    def loss(self, encodings: Encodings, inputs: Inputs) -> tuple[Tensor, Metrics]:
        images_bchw, _, hidden_bn = inputs.tensors
        guess_bnp = self._patches(encodings["rebuilt"], hidden_bn)
        truth_bnp = self._patches(images_bchw, hidden_bn).to(guess_bnp.dtype)
        mean, std = patch_moments(truth_bnp)
        return F.mse_loss(guess_bnp, (truth_bnp - mean) / std), {"chance_loss": 1.0}

    @torch.no_grad()
    def pictures(self, inputs: Inputs) -> dict[str, Tensor]:
        """The decoder predicts no patch's brightness or contrast, so `rebuilt` takes those from the input."""
        images_bchw, _, hidden_bn = tensors = [tensor[:PICTURES] for tensor in inputs.tensors]
        mean, std = patch_moments(self._patches(images_bchw, hidden_bn))
        guess_bnp = self._patches(self.encode(tensors)["rebuilt"], hidden_bn) * std + mean
        guess_bcls = guess_bnp.reshape(len(images_bchw), -1, self.patch, images_bchw.shape[1]).permute(0, 3, 1, 2)
        hidden = Cells(hidden_bn, self.grid, self.patch)
        masked_bchw = images_bchw - hidden.lay_out(hidden.stack(images_bchw))
        return {"input": images_bchw, "masked": masked_bchw, "rebuilt": masked_bchw + hidden.lay_out(guess_bcls)}

    def _patches(self, images_bchw: Tensor, numbers_bn: Tensor) -> Tensor:
        stack_bcls = Cells(numbers_bn, self.grid, self.patch).stack(images_bchw)
        return stack_bcls.permute(0, 2, 3, 1).reshape(*numbers_bn.shape, -1)


def decoder_width_for(features: int) -> int:
    """Every published pairing keeps its width, so that their decoders load. A narrow encoder would be outweighed."""
    return PUBLISHED_WIDTH if features >= PUBLISHED_WIDTH else 32 * max(1, round(features / 64))


def plan_mask(size: tuple[int, int], patch: int, mask: float) -> tuple[tuple[int, int], int]:
    """The grid of patches, and how many of them stay visible."""
    height, width = size
    if min(size) < 2 * patch or height % patch or width % patch:
        fault = "is too small to mask" if min(size) < 2 * patch else "does not divide into patches"
        nearest = "x".join(str(patch * max(2, round(extent / patch))) for extent in size)
        raise UserError(
            f"An input of {height}x{width} {fault}: SparK hides patches of {patch} px, the model's stride, "
            f"and needs two or more each way. Use --input_size {nearest}."
        )
    cells = (height // patch) * (width // patch)
    keep = round(cells * (1 - mask))
    if not 0 < keep < cells:
        raise UserError(
            f"--mask {mask} hides {'none' if keep else 'all'} of the {cells} patches of a {height}x{width} input. "
            "Move it towards 0.6, or raise --input_size."
        )
    return (height // patch, width // patch), keep
