"""MoCo v2: a query picks its key out of a queue of earlier keys.

q = projector(encoder(view 0))                  `MomentumMethod.encode`, in joint.py
k = key_projector(key_encoder(view 1))          likewise, without a gradient
loss = cross-entropy of [q.k, q.queue] / T      `loss` below, with `queue_loss` in losses.py
key networks = m * key + (1 - m) * query        `MomentumMethod.after_step`
k enters the queue                              `after_step` below
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych import dist
from diptych.models.losses import cosines, queue_loss
from diptych.models.methods.base import Choices, Encodings, Inputs, Metrics, RunSize
from diptych.models.methods.joint import MomentumMethod, MomentumSettings


@dataclass(frozen=True)
class MoCoSettings(MomentumSettings):
    queue_size: int
    symmetric: bool
    batch_negatives: bool
    eqco_alpha: float | None


class MoCo(MomentumMethod):
    settings_class = MoCoSettings
    resnet18_recipe = "moco_resnet18"
    queue: Tensor
    queue_position: Tensor
    new_keys: Tensor  # handed from `loss` to `after_step` within one step, and never saved

    def __init__(self, encoder: nn.Module, settings: MoCoSettings) -> None:
        super().__init__(encoder, settings)
        size = settings.queue_size
        self.symmetric = settings.symmetric
        self.batch_negatives = settings.batch_negatives
        self.neg_factor = (settings.eqco_alpha or size) / size  # EqCo: the negatives' weight
        self.register_buffer("queue", F.normalize(torch.randn(size, self.projector.out_width), dim=1))
        self.register_buffer("queue_position", torch.zeros((), dtype=torch.long))

    @classmethod
    def resolve(cls, run: RunSize) -> Choices:
        if run.uses_resnet18_recipe:
            return _fresh_keys(run)
        most = min(run.images // 4, run.steps * run.batch // 16)
        size = min(65536, 2 ** int(math.log2(max(2, most))))
        reason = "at most a quarter of the images, so that few meet themselves, and renewed 16 times in the run"
        return super().resolve(run) | {"queue_size": (size, reason)}

    def warnings(self, images: int) -> list[str]:
        if len(self.queue) <= images:
            return []
        return [
            f"The queue ({len(self.queue):,} keys) is longer than the data ({images:,} images), so every image meets "
            "itself as a negative. Lower --queue_size, or leave it out."
        ]

    def loss(self, encodings: Encodings, inputs: Inputs) -> tuple[Tensor, Metrics]:
        pairs = self.pairs(encodings, inputs)
        terms = [
            queue_loss(query, key, self.queue, self.temperature, self.neg_factor, self.batch_negatives)
            for query, key in pairs
        ]
        # One key of each image enters the queue, also in the symmetric form, so the queue spans as many images.
        self.new_keys = dist.concat_all_gather(F.normalize(pairs[0][1], dim=1))
        negatives = len(self.queue) + (len(self.new_keys) - 1 if self.batch_negatives else 0)
        chance = math.log1p(self.neg_factor * negatives)  # the loss of guessing
        return torch.stack(terms).mean(), {**cosines(*pairs[0]), "chance_loss": chance}

    def after_step(self, progress: float, ok: Tensor) -> None:
        super().after_step(progress, ok)
        keys = self.new_keys[-len(self.queue) :]
        slots = (self.queue_position + torch.arange(len(keys), device=keys.device)) % len(self.queue)
        self.queue[slots] = torch.where(ok, keys, self.queue[slots])
        self.queue_position.add_(ok * len(keys)).remainder_(len(self.queue))


def _fresh_keys(run: RunSize) -> Choices:
    """In a short run the network changes fast, and old keys differ from the queries by their age alone."""
    momentum = round(min(0.999, max(0.5, 1 - 500 / run.steps)), 4)
    queue_size = max(1, min(65536, run.images // 4, run.batch * max(1, run.steps // 2000)))
    return {
        "momentum": (momentum, "the key network catches up about 500 times in the run, within 0.5 to 0.999"),
        "queue_size": (queue_size, "a batch for each 2,000 steps of the run, and at most a quarter of the images"),
    }
