"""The kinds of head that a task can put on an encoder: for an image's features, or for its pixels."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from diptych.configs.sections import Size
from diptych.engine.inference import tiles
from diptych.engine.inference.predictor import Predictor, Results, not_finite


class Head(nn.Module, ABC):
    classes: list[str]  # the names of its outputs

    @abstractmethod
    def infer(self, encoder: nn.Module, predictor: Predictor, image_hwc: np.ndarray) -> Results:
        """The outputs for one image, on the CPU and without a batch axis. Not collective."""

    def infer_each(self, encoder: nn.Module, predictor: Predictor, images: list[np.ndarray]) -> list[Results]:
        return [self.infer(encoder, predictor, image_hwc) for image_hwc in images]

    @abstractmethod
    def answer(self, outputs: Results) -> Any:
        """What `load_model` gives for them."""


class FeatureHead(Head):
    derived_outputs: tuple[str, ...] = ()  # those that an ONNX graph gives only with its preprocessing

    @abstractmethod
    def forward(self, features_bd: Tensor) -> Results:
        """Named outputs with a row for each image. An ONNX graph gives them after the `features`."""

    def as_linear(self) -> nn.Linear | None:
        """If it is no more than this, other libraries' classifiers can hold it."""
        return None

    def infer(self, encoder: nn.Module, predictor: Predictor, image_hwc: np.ndarray) -> Results:
        return self.infer_each(encoder, predictor, [image_hwc])[0]

    def infer_each(self, encoder: nn.Module, predictor: Predictor, images: list[np.ndarray]) -> list[Results]:
        (images_bhwc,) = predictor.transform(images)
        features_bd = predictor.forward(encoder, torch.from_numpy(images_bhwc))
        if not features_bd.isfinite().all():
            raise not_finite("this image" if len(images) == 1 else "one of these images")
        with torch.inference_mode():
            outputs = {name: rows.cpu() for name, rows in {"features": features_bd, **self(features_bd)}.items()}
            return [{name: rows[row] for name, rows in outputs.items()} for row in range(len(images))]


class PixelHead(Head):
    window: Size  # the part of an image that one input shows, in the image's pixels
    values: list[int]  # for each class, what stands for it in an ONNX graph's `mask`
    output = "logits"  # what an ONNX graph calls the result of `network`

    @abstractmethod
    def network(self, encoder: nn.Module) -> nn.Module:
        """From normalised images to (B, classes, H, W) logits."""

    def infer(self, encoder: nn.Module, predictor: Predictor, image_hwc: np.ndarray) -> Results:
        class_map = tiles.predict_map(self.network(encoder), predictor, image_hwc, self.window)
        if not class_map.is_finite:
            raise not_finite("this image")
        return {"classes": torch.from_numpy(class_map.classes_hw)}


class HeatHead(PixelHead):
    """Its network gives (B, 1, h, w) scores, which are enlarged to a heat map. Any place above 1 raises the alarm."""

    output = "patch_scores"

    def infer(self, encoder: nn.Module, predictor: Predictor, image_hwc: np.ndarray) -> Results:
        heat_hw = tiles.predict_heat(self.network(encoder), predictor, image_hwc, self.window)
        if not heat_hw.isfinite().all():
            raise not_finite("this image")
        return {"heat_map": heat_hw}
