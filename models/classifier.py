"""What finetuning trains: a linear head on the encoder. The loop drives it by the same steps as a method."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from timm.data import Mixup
from timm.data.random_erasing import RandomErasing
from torch import Tensor, nn

from diptych.models.backbones.features import with_features
from diptych.models.methods.base import Encodings, Inputs, Method, Metrics, update_ema


@dataclass(frozen=True)
class ClassifierSettings:
    mixup: float
    cutmix: float
    smoothing: float
    erase_p: float
    ema: float
    max_steps: int
    features: str


class Classifier(Method):
    settings_class = ClassifierSettings

    def __init__(self, encoder: nn.Module, settings: ClassifierSettings, classes: list[str]) -> None:
        super().__init__()
        self.encoder = encoder
        self.classes = classes
        self.features = settings.features
        extractor: Any = with_features(encoder, self.features)
        self.head = nn.Linear(extractor.feature_width, len(classes))
        nn.init.normal_(self.head.weight, std=0.01)
        nn.init.zeros_(self.head.bias)
        self.smoothing = settings.smoothing
        self.decay = settings.ema
        self.steps = settings.max_steps
        self.erase = RandomErasing(settings.erase_p, mode="pixel") if settings.erase_p else None
        self.mix = None
        if settings.mixup or settings.cutmix:
            self.mix = Mixup(settings.mixup, settings.cutmix, label_smoothing=0.0, num_classes=len(classes))
        self.average = copy.deepcopy(self._trained()).requires_grad_(False) if settings.ema else None

    def _trained(self) -> nn.ModuleDict:
        return nn.ModuleDict({"encoder": self.encoder, "head": self.head})

    def export_modules(self) -> nn.ModuleDict:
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
        return {"logits": self.head(with_features(self.encoder, self.features)(tensors[0]))}

    def loss(self, encodings: Encodings, inputs: Inputs) -> tuple[Tensor, Metrics]:
        loss = F.cross_entropy(encodings["logits"], inputs.tensors[1], label_smoothing=self.smoothing)
        return loss, {"chance_loss": math.log(len(self.classes))}

    def after_step(self, progress: float, ok: Tensor) -> None:
        if self.average:
            step = progress * self.steps  # a short memory at first, or the starting weights would linger
            average, trained = (_numbers(network) for network in (self.average, self._trained()))
            update_ema(average, trained, min(self.decay, (1 + step) / (10 + step)), ok)

    def reset_ema(self) -> None:
        if self.average:
            self.average.load_state_dict(self._trained().state_dict())


def _numbers(network: nn.Module) -> list[Tensor]:
    return [tensor for tensor in (*network.parameters(), *network.buffers()) if tensor.is_floating_point()]
