"""MoCo v2: a query picks its key out of a queue of earlier keys."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych import dist
from diptych.configs.schema import Config, need
from diptych.models.losses import cosines, queue_loss
from diptych.models.methods.base import Encodings, Inputs, Metrics
from diptych.models.methods.joint import MomentumMethod


class MoCo(MomentumMethod):
    queue: Tensor
    queue_position: Tensor

    def __init__(self, encoder: nn.Module, config: Config) -> None:
        super().__init__(encoder, config)
        size = need(config.queue_size)
        self.symmetric = config.symmetric
        self.neg_factor = (config.eqco_alpha or size) / size
        self.register_buffer("queue", F.normalize(torch.randn(size, self.projector.out_width), dim=1))
        self.register_buffer("queue_position", torch.zeros((), dtype=torch.long))

    @classmethod
    def fit(cls, config: Config, images: int) -> dict[str, tuple[Any, str]]:
        seen = min(images // 4, need(config.max_steps) * need(config.bs) // 16)
        size = min(65536, 2 ** int(math.log2(max(2, seen))))
        reason = "at most a quarter of the images, so that few meet themselves, and renewed 16 times in the run"
        return super().fit(config, images) | {"queue_size": (size, reason)}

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
