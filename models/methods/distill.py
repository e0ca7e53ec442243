"""Distillation: the encoder learns to give each image the vector that a frozen teacher gives it."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych import dist
from diptych.dist import BatchShuffleDDP
from diptych.models.losses import similarity_loss
from diptych.models.methods.base import Choices, Encodings, Inputs, Method, Metrics, RunSize
from diptych.models.methods.patches import own_rows


@dataclass(frozen=True)
class DistillSettings:
    temperature: float
    queue_size: int


class DistillTargets(NamedTuple):
    """What is fitted to the teacher at a run's first launch. The checkpoint holds it under these names."""

    teacher_mean: Tensor  # of each of its features
    teacher_axes: Tensor  # (features, proj_dim): from centred features to targets, whose mean square is 1
    cached_targets: Tensor  # a row for each training image, or no row if the teacher runs at every step

    def to_targets(self, features_bd: Tensor) -> Tensor:
        return (features_bd - self.teacher_mean) @ self.teacher_axes


class Distill(Method):
    """With cached targets there is no `teacher`, and an image's label is its row among them.

    Otherwise `teacher` takes the student's input, and both see the same blend of two images.
    """

    settings_class = DistillSettings
    needs_teacher = True
    resnet18_recipe = "distill_resnet18"
    teacher_mean: Tensor
    teacher_axes: Tensor
    cached_targets: Tensor
    queue: Tensor  # the latest targets, as unit vectors

    def __init__(
        self, encoder: nn.Module, settings: DistillSettings, fitted: DistillTargets, teacher: nn.Module | None
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.teacher = teacher
        self.temperature = settings.temperature
        width = fitted.teacher_axes.shape[1]
        self.projector = nn.Linear(self.encoder.feature_width, width)
        for name, tensor in fitted._asdict().items():
            self.register_buffer(name, tensor.clone())
        self.register_buffer("queue", F.normalize(torch.randn(settings.queue_size, width), dim=1))
        self.step_targets: list[Tensor] = []
        self.train()

    @classmethod
    def resolve(cls, run: RunSize) -> Choices:
        return {"queue_size": (min(8192, max(run.batch, run.images // 2)), "half the images, and at most 8,192")}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.teacher is not None:
            self.teacher.eval()
        return self

    def prepare(self, views: list[Tensor], labels: Tensor, rng: np.random.Generator) -> Inputs:
        (images_bchw,) = views
        if self.teacher is None:
            return Inputs([images_bchw, self.cached_targets[labels]])
        others_bchw, _ = BatchShuffleDDP.shuffle(images_bchw, int(rng.integers(2**32)))
        draws_b = torch.from_numpy(own_rows(rng.random(dist.get_world_size() * len(labels))))
        shares_b = dist.send_to(draws_b.to(images_bchw.dtype), images_bchw.device)
        return Inputs([images_bchw.lerp(others_bchw, shares_b.view(-1, 1, 1, 1))])

    def encode(self, tensors: list[Tensor]) -> Encodings:
        encodings = {}
        if self.teacher is not None:
            with torch.no_grad():
                encodings["teacher"] = self.teacher(tensors[0])
        return encodings | {"student": self.projector(self.encoder(tensors[0]))}

    def loss(self, encodings: Encodings, inputs: Inputs) -> tuple[Tensor, Metrics]:
        if self.teacher is None:
            targets_bd = inputs.tensors[1]
        else:
            fitted = DistillTargets(self.teacher_mean, self.teacher_axes, self.cached_targets)
            targets_bd = fitted.to_targets(encodings["teacher"])
        self.step_targets.append(targets_bd)
        error = F.mse_loss(encodings["student"], targets_bd)
        divergence = similarity_loss(encodings["student"], targets_bd, self.queue, self.temperature)
        return error + divergence, {"squared_error": error.detach(), "divergence": divergence.detach()}

    def after_step(self, progress: float, ok: Tensor) -> None:
        newest_nd = dist.concat_all_gather(F.normalize(torch.cat(self.step_targets), dim=1))
        self.step_targets = []
        self.queue.copy_(torch.where(ok, torch.cat([newest_nd, self.queue])[: len(self.queue)], self.queue))
