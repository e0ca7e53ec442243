"""The learning rate and the weight decay as functions of the step."""

import math
from dataclasses import dataclass

from torch.optim import Optimizer

FLOOR = 0.001  # of the peak rate


def is_due(interval: int | None, step: int) -> bool:
    """Whether something that happens every `interval` steps happens at this one. With 0 or None it never does."""
    return step % interval == 0 if interval else False


def cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class Schedule:
    """Steps count from 1."""

    steps: int
    warmup_steps: int
    peak_lr: float
    wd: float
    wd_end: float
    backbone_scale: float = 1.0
    head_only_steps: int = 0

    def lr(self, step: int) -> float:
        if step <= self.warmup_steps:
            return self.peak_lr * step / self.warmup_steps
        progress = (step - 1 - self.warmup_steps) / max(1, self.steps - 1 - self.warmup_steps)
        return cosine(self.peak_lr, FLOOR * self.peak_lr, progress)

    def weight_decay(self, step: int) -> float:
        return cosine(self.wd, self.wd_end, (step - 1) / max(1, self.steps - 1))

    def backbone_share(self, step: int) -> float:
        """After the heads have learned alone, the backbone gets a warm-up of its own."""
        if not self.head_only_steps:
            return self.backbone_scale
        return self.backbone_scale * min(1, max(0, step - self.head_only_steps) / max(1, self.warmup_steps))

    def apply(self, optimizer: Optimizer, step: int) -> None:
        lr, weight_decay, share = self.lr(step), self.weight_decay(step), self.backbone_share(step)
        for group in optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"] * (share if group["backbone"] else 1)
            group["weight_decay"] = weight_decay * group["decays"]
