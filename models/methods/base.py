"""What the training loop asks of a method. A method knows nothing of files, logs or devices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from diptych.models.backbones.description import Description
from diptych.models.parameter_groups import ParameterGroup, parameter_groups

Encodings = dict[str, Tensor]
Metrics = dict[str, Tensor | float]
Choices = dict[str, tuple[Any, str]]  # by flag: a value, and the reason that the console gives for it


class Inputs(NamedTuple):
    tensors: list[Tensor]  # each has a row for every image of this rank; accumulation cuts them into parts
    orders: Sequence[Tensor] = ()  # the shuffles that the loss must undo


class SizeRule(NamedTuple):
    """What the side of a fitted input size must be."""

    multiple_of: int
    at_least: int


@dataclass(frozen=True)
class RunSize:
    """What a method's defaults may depend on."""

    images: int
    steps: int
    batch: int
    backbone: Description
    uses_resnet18_recipe: bool = False


@dataclass(frozen=True)
class NoSettings:
    """For a method that reads no flag."""


class Method(nn.Module):
    """Built as `Method(encoder, settings)`. A step is `prepare`, `encode`, `loss`, the optimizer, and `after_step`."""

    encoder: Any  # the backbone, which is what the user gets in the end

    # What a method declares. The engine asks for these, and never for the method's name.
    settings_class: ClassVar[Any] = NoSettings  # a dataclass; each field gets the value of the flag of that name
    view_counts = range(1, 2)  # the numbers of views that it can use
    couples_batch = False  # whether `loss` must see the whole batch at once
    recomputes_encoder = False  # whether it takes care of --grad_checkpoint itself
    demo_model = "ws_quick32"  # the backbone for the bundled images
    resnet18_recipe: str | None = None  # further defaults for the ResNets, tuned on ResNet-18
    view_defaults: ClassVar[dict[str, Any]] = {}  # by flag; they give way to the rules for trained weights
    optimizer_defaults: ClassVar[dict[str, Any]] = {}  # by flag, for a run from random weights
    continuing_defaults: ClassVar[dict[str, Any]] = {}  # by flag, for a run from --init_weight
    needs_teacher = False  # whether it is built with targets and a teacher too, as distill.py is

    @classmethod
    def default_model(cls, side: int) -> str | None:
        """For images of this size, if the usual backbone will not do."""
        return None

    @classmethod
    def size_rule(cls, backbone: Description) -> SizeRule:
        if backbone.family == "vit":
            return SizeRule(multiple_of=backbone.stride, at_least=2 * backbone.stride)
        return SizeRule(multiple_of=1, at_least=16)

    @classmethod
    def backbone_defaults(cls, backbone: Description) -> dict[str, float]:
        """The drop path rate (--dp) and Adam's beta2 (--ada), for where those flags are 0."""
        return {"dp": 0.0, "ada": 0.999}

    @classmethod
    def resolve(cls, run: RunSize) -> Choices:
        """Defaults that depend on the size of the run. Each is used only where its flag is unset."""
        return {}

    def warnings(self, images: int) -> list[str]:
        """What the user should know about these settings, with this many training images."""
        return []

    def parameter_groups(self, layer_decay: float) -> list[ParameterGroup]:
        """What the optimizer trains. A parameter with `requires_grad` off stays frozen."""
        return parameter_groups(self, self.encoder, layer_decay)

    def prepare(self, views: list[Tensor], labels: Tensor, rng: np.random.Generator) -> Inputs:
        """Draw the step's shuffles or masks. `rng` follows from the seed and the step, and is alike on all ranks."""
        return Inputs(views)

    def encode(self, tensors: list[Tensor]) -> Encodings:
        """Run the networks on whole BatchNorm groups of rows. Every result has a row for each image."""
        raise NotImplementedError

    def loss(self, encodings: Encodings, inputs: Inputs) -> tuple[Tensor, Metrics]:
        """This rank's loss, from encodings in float32 or better. Loss and metrics are averaged over ranks."""
        raise NotImplementedError

    def after_step(self, progress: float, ok: Tensor) -> None:
        """Move averages and queues. Where the step was skipped `ok` is false, and nothing may change.

        It is a tensor so that the host need not wait for the device.
        """

    def reset_ema(self) -> None:
        """Restart any moving average from the trained network, after weights have been loaded into that."""

    def export_modules(self) -> nn.ModuleDict:
        """What is scored and saved for use: the `encoder`, and for a classifier its `head`."""
        return nn.ModuleDict({"encoder": self.encoder})

    def pictures(self, inputs: Inputs) -> dict[str, Tensor]:
        """Batches of normalised images for TensorBoard and the report. Called on the master, in evaluation mode."""
        return {}

    def forward(self, tensors: list[Tensor]) -> Encodings:
        """DDP and torch.compile wrap `forward`, so that is how `encode` is called."""
        return self.encode(tensors)


@torch.no_grad()
def update_ema(average: list[Tensor], online: list[Tensor], momentum: float, ok: Tensor) -> None:
    """`average = momentum * average + (1 - momentum) * online`, in fused kernels, if `ok`."""
    if not ok.is_cpu:
        steps = list(torch._foreach_sub(online, average))
        torch._foreach_mul_(steps, ok.to(average[0].dtype) * (1 - momentum))
        torch._foreach_add_(average, steps)
    elif ok:
        torch._foreach_lerp_(average, online, 1 - momentum)
