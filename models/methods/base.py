"""What the training loop asks of a method. A method knows nothing of files, logs or devices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from diptych.configs.schema import Config

Encodings = dict[str, Tensor]
Metrics = dict[str, Tensor | float]


class Inputs(NamedTuple):
    tensors: list[Tensor]  # each has a row for every image of this rank; accumulation cuts them into parts
    orders: Sequence[Tensor] = ()  # the shuffles that the loss must undo


class Method(nn.Module):
    """Built as `Method(encoder, config)`. A step is `prepare`, `encode`, `loss`, the optimizer, and `after_step`."""

    encoder: Any  # the backbone that is handed on
    view_counts = range(1, 2)  # the numbers of views that it can use
    couples_batch = False  # whether `loss` must see the whole batch at once

    @classmethod
    def fit(cls, config: Config, images: int) -> dict[str, tuple[Any, str]]:
        """A value and its reason for each of the method's own settings, used where the setting is unset."""
        return {}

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

    def sync_average(self) -> None:
        """Restart any moving average from the trained network, after weights have been loaded into that."""

    def handed_on(self) -> nn.ModuleDict:
        """What is scored and saved for use: the `encoder`, and for a classifier its `head`."""
        return nn.ModuleDict({"encoder": self.encoder})

    def pictures(self, inputs: Inputs) -> dict[str, Tensor]:
        """Batches of normalised images for TensorBoard. Called on the master alone, in evaluation mode."""
        return {}

    def forward(self, tensors: list[Tensor]) -> Encodings:
        return self.encode(tensors)


@torch.no_grad()
def move_average(average: list[Tensor], online: list[Tensor], momentum: float, ok: Tensor) -> None:
    """`average = momentum * average + (1 - momentum) * online`, in fused kernels, if `ok`."""
    if ok.is_cuda:
        steps = list(torch._foreach_sub(online, average))
        torch._foreach_mul_(steps, ok.to(average[0].dtype) * (1 - momentum))
        torch._foreach_add_(average, steps)
    elif ok:
        torch._foreach_lerp_(average, online, 1 - momentum)
