"""What finetuning trains: a linear head on the encoder. The loop drives it by the same steps as a method."""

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
from diptych.models.methods.base import Encodings, Inputs, Metrics
from diptych.models.supervised import Supervised


@dataclass(frozen=True)
class ClassifierSettings:
    balance: bool
    mixup: float
    cutmix: float
    smoothing: float
    erase_p: float
    ema: float
    max_steps: int
    features: str


class Classifier(Supervised):
    settings_class = ClassifierSettings

    log_prior: Tensor  # of each class

    def __init__(
        self, encoder: nn.Module, settings: ClassifierSettings, classes: list[str], counts: list[int] | None = None
    ) -> None:
        """`counts` are the training images of each class."""
        extractor: Any = with_features(encoder, settings.features)
        head = nn.Linear(extractor.feature_width, len(classes))
        nn.init.normal_(head.weight, std=0.01)
        nn.init.zeros_(head.bias)
        super().__init__(encoder, head, classes, settings.ema, settings.max_steps)
        self.features = settings.features
        self.smoothing = settings.smoothing
        counts_c = torch.tensor(counts if counts and settings.balance else [1] * len(classes))
        self.register_buffer("log_prior", counts_c.clamp(min=1).log(), persistent=False)
        self.erase = RandomErasing(settings.erase_p, mode="pixel") if settings.erase_p else None
        self.mix = None
        if settings.mixup or settings.cutmix:
            self.mix = Mixup(settings.mixup, settings.cutmix, label_smoothing=0.0, num_classes=len(classes))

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
        """With the prior added here, the head need not learn it, and so favours no class (Menon and others, 2021)."""
        loss = F.cross_entropy(encodings["logits"] + self.log_prior, inputs.tensors[1], label_smoothing=self.smoothing)
        return loss, {"chance_loss": math.log(len(self.classes))}
