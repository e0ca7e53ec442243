"""Finetuning: a method with labels, so that it shares the loop, the logs and resuming with pretraining."""

import copy
import math

import numpy as np
import torch
import torch.nn.functional as F
from timm.data import Mixup
from timm.data.random_erasing import RandomErasing
from torch import Tensor, nn

from diptych.configs.schema import Config, need
from diptych.models.methods.base import Encodings, Inputs, Method, Metrics, move_average


class Classifier(Method):
    def __init__(self, encoder: nn.Module, config: Config, classes: list[str]) -> None:
        super().__init__()
        self.encoder, self.classes = encoder, classes
        self.head = nn.Linear(self.encoder.feature_width, len(classes))
        nn.init.normal_(self.head.weight, std=0.01)
        nn.init.zeros_(self.head.bias)
        self.smoothing, self.decay, self.steps = config.smoothing, config.ema, need(config.max_steps)
        self.erase = RandomErasing(config.erase_p, mode="pixel") if config.erase_p else None
        self.mix = None
        if config.mixup or config.cutmix:
            self.mix = Mixup(config.mixup, config.cutmix, label_smoothing=0.0, num_classes=len(classes))
        self.average = copy.deepcopy(self._trained()).requires_grad_(False) if config.ema else None

    def _trained(self) -> nn.ModuleDict:
        return nn.ModuleDict({"encoder": self.encoder, "head": self.head})

    def handed_on(self) -> nn.ModuleDict:
        return self.average or self._trained()

    def prepare(self, views: list[Tensor], labels: Tensor, rng: np.random.Generator) -> Inputs:
        images_bchw, count = views[0], len(labels)
        if self.erase:
            self.erase.device = images_bchw.device
            images_bchw = self.erase(images_bchw)
        if not self.mix:
            return Inputs([images_bchw, labels])
        even = torch.arange(count + count % 2, device=labels.device) % count  # Mixup pairs the images up
        mixed_bchw, targets_bc = self.mix(images_bchw[even], labels[even])
        return Inputs([mixed_bchw[:count], targets_bc[:count].to(images_bchw.dtype)])

    def encode(self, tensors: list[Tensor]) -> Encodings:
        return {"logits": self.head(self.encoder(tensors[0]))}

    def loss(self, encodings: Encodings, inputs: Inputs) -> tuple[Tensor, Metrics]:
        loss = F.cross_entropy(encodings["logits"], inputs.tensors[1], label_smoothing=self.smoothing)
        return loss, {"chance_loss": math.log(len(self.classes))}

    def after_step(self, progress: float, ok: Tensor) -> None:
        if self.average:
            step = progress * self.steps  # a short memory at first, or the starting weights would linger
            average, trained = (_numbers(network) for network in (self.average, self._trained()))
            move_average(average, trained, min(self.decay, (1 + step) / (10 + step)), ok)

    def sync_average(self) -> None:
        if self.average:
            self.average.load_state_dict(self._trained().state_dict())


def _numbers(network: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*network.parameters(), *network.buffers()) if tensor.is_floating_point()]
