"""From a linear head's outputs to answers."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from diptych.configs.errors import UserError
from diptych.engine.inference.heads import FeatureHead
from diptych.engine.inference.predictor import Results
from diptych.engine.store.weights import Weights

FORMAT_VERSION = 1
Answers = dict[str, np.ndarray]  # what `Readout.read` gives, with the head's own `outputs`


@dataclasses.dataclass(frozen=True)
class Readout(ABC):
    """The few numbers beside a head's weights, such as thresholds. A model's file holds them as plain values.

    `truth_nk` has the targets of some images, with NaN for what is unknown.
    """

    derived: ClassVar[tuple[str, ...]] = ()  # see FeatureHead.derived_outputs

    @classmethod
    @abstractmethod
    def for_targets(cls, truth_nk: np.ndarray) -> Self:
        """Those of the training images, before there is a head."""

    @abstractmethod
    def calibrated(self, outputs_nk: np.ndarray, truth_nk: np.ndarray, groups_n: np.ndarray) -> Self:
        """On images that the head has not learned from. This changes nothing that the main score depends on."""

    @abstractmethod
    def read(self, outputs_bk: Tensor) -> Results:
        """Named results with a row for each image, which an ONNX graph gives too."""

    @abstractmethod
    def answer(self, results: Results, names: list[str]) -> Any:
        """What `load_model` gives for one image's results."""

    @abstractmethod
    def loss(self, outputs_bk: Tensor, truth_bk: Tensor) -> Tensor:
        """A mean over the images, to which nothing unknown adds."""

    def answers(self, outputs_nk: np.ndarray) -> Answers:
        results = self.read(torch.from_numpy(outputs_nk).double())
        return {"outputs": outputs_nk} | {name: rows.numpy() for name, rows in results.items()}

    def to_extras(self) -> dict[str, Any]:
        return {"readout": {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}}

    @classmethod
    def from_extras(cls, extras: Mapping[str, Any]) -> Self:
        stored = dict(extras["readout"])
        if stored.pop("format_version") > FORMAT_VERSION:
            raise UserError("This model's head comes from a newer Diptych. Upgrade Diptych.")
        return cls(**stored)


class ValueHead(FeatureHead):
    def __init__(self, weights: Weights, readout: Readout) -> None:
        super().__init__()
        assert weights.head and weights.classes
        self.classes = weights.classes
        self.readout = readout
        self.derived_outputs = readout.derived
        self.linear = nn.Linear(weights.head["weight"].shape[1], len(self.classes), device="meta")
        self.linear.load_state_dict(weights.head, assign=True)

    def forward(self, features_bd: Tensor) -> Results:
        return self.readout.read(self.linear(features_bd))

    def answer(self, outputs: Results) -> Any:
        return self.readout.answer(outputs, self.classes)


def pooled(parts: list[tuple[np.ndarray, Answers]]) -> tuple[np.ndarray, Answers]:
    """From each fold's rows and their answers, all rows in their order and theirs."""
    rows = np.concatenate([own for own, _ in parts])
    order = np.argsort(rows)
    return rows[order], {name: np.concatenate([own[name] for _, own in parts])[order] for name in parts[0][1]}
