"""MoCo v2: a query picks its key out of a queue of earlier keys."""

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
    eqco_alpha: float | None


class MoCo(MomentumMethod):
    settings_class = MoCoSettings
    queue: Tensor
    queue_position: Tensor

    def __init__(self, encoder: nn.Module, settings: MoCoSettings) -> None:
        super().__init__(encoder, settings)
        size = settings.queue_size
        self.symmetric = settings.symmetric
        self.neg_factor = (settings.eqco_alpha or size) / size
        self.register_buffer("queue", F.normalize(torch.randn(size, self.projector.out_width), dim=1))
        self.register_buffer("queue_position", torch.zeros((), dtype=torch.long))

    @classmethod
    def resolve(cls, run: RunSize) -> Choices:
        seen = min(run.images // 4, run.steps * run.batch // 16)
        size = min(65536, 2 ** int(math.log2(max(2, seen))))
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
        terms = [queue_loss(query, key, self.queue, self.temperature, self.neg_factor) for query, key in pairs]
        self.new_keys = dist.concat_all_gather(F.normalize(pairs[0][1], dim=1))
        chance = math.log1p(self.neg_factor * len(self.queue))
        return torch.stack(terms).mean(), {**cosines(*pairs[0]), "chance_loss": chance}

    def after_step(self, progress: float, ok: Tensor) -> None:
        super().after_step(progress, ok)
        keys = self.new_keys[-len(self.queue) :]
        slots = (self.queue_position + torch.arange(len(keys), device=keys.device)) % len(self.queue)
        self.queue[slots] = torch.where(ok, keys, self.queue[slots])
        self.queue_position.add_(ok * len(keys)).remainder_(len(self.queue))
