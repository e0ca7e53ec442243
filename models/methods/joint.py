"""What the joint-embedding methods share: shuffled views, a projector, and for some a momentum network."""

import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from diptych.dist import BatchShuffleDDP
from diptych.models.backbones.class_token import encode_vector
from diptych.models.heads import MLP
from diptych.models.methods.base import Choices, Encodings, Inputs, Method, RunSize, update_ema

MULTI_CROP = {"small_views": 4, "small_crop": (0.1, 0.4)}


@dataclass(frozen=True)
class JointSettings:
    """These flags are declared in `configs/defaults/joint.yaml`."""

    temperature: float
    proj_layers: int
    proj_hidden: int | None  # None: the encoder's width
    proj_dim: int
    proj_norm: str
    proj_out_bn: bool
    proj_ws: bool


@dataclass(frozen=True)
class MomentumSettings(JointSettings):
    momentum: float
    momentum_end: float | None  # None: it stays as it starts


class JointEmbedding(Method):
    """Every view goes through the encoder and the projector. A subclass adds the `loss`."""

    settings_class: ClassVar[Any] = JointSettings
    view_counts = range(2, 65)  # the upper end only catches a mistyped flag
    couples_batch = True

    def __init__(self, encoder: nn.Module, settings: JointSettings) -> None:
        super().__init__()
        self.encoder = encoder
        self.temperature = settings.temperature
        self.hidden_width = settings.proj_hidden or self.encoder.feature_width
        self.projector = self.build_projector(settings)

    def build_projector(self, settings: JointSettings) -> Any:
        return self.build_mlp(settings, nn.ReLU)

    def build_mlp(self, settings: JointSettings, activation: type[nn.Module]) -> MLP:
        widths = self.encoder.feature_width, self.hidden_width, settings.proj_dim
        mlp = MLP(*widths, settings.proj_layers, settings.proj_norm, settings.proj_ws, activation)
        if settings.proj_out_bn:  # centred embeddings cannot all drift to one place
            mlp.append(nn.BatchNorm1d(mlp.out_width, affine=False))
        return mlp

    def prepare(self, views: list[Tensor], labels: Tensor, rng: np.random.Generator) -> Inputs:
        """MoCo's shuffling BN. Two views that shared a BatchNorm group could be matched by its statistics alone."""
        shuffled, orders = zip(*(BatchShuffleDDP.shuffle(view, int(rng.integers(2**32))) for view in views))
        return Inputs(list(shuffled), orders)

    def project(self, images_bchw: Tensor) -> Tensor:
        return self.projector(encode_vector(self.encoder, images_bchw))

    def encode(self, tensors: list[Tensor]) -> Encodings:
        return encode_views("z", self.project, dict(enumerate(tensors)))


class MomentumMethod(JointEmbedding):
    """The key network is a moving average of the query network, and sees the first two views."""

    settings_class: ClassVar[Any] = MomentumSettings
    symmetric = True  # otherwise view 1 is the only key, and is no query

    def __init__(self, encoder: nn.Module, settings: MomentumSettings) -> None:
        super().__init__(encoder, settings)
        self.momentum = settings.momentum
        self.momentum_end = self.momentum if settings.momentum_end is None else settings.momentum_end
        self.key_encoder = copy.deepcopy(self.encoder).requires_grad_(False)
        self.key_projector = copy.deepcopy(self.projector).requires_grad_(False)

    @classmethod
    def resolve(cls, run: RunSize) -> Choices:
        momentum = round(min(0.999, max(0.9, 1 - 50 / run.steps)), 4)
        return {"momentum": (momentum, "the key network catches up about 50 times in the run, within 0.9 to 0.999")}

    def query(self, images_bchw: Tensor) -> Tensor:
        return self.project(images_bchw)

    def key(self, images_bchw: Tensor) -> Tensor:
        return self.key_projector(encode_vector(self.key_encoder, images_bchw))

    def encode(self, tensors: list[Tensor]) -> Encodings:
        views = dict(enumerate(tensors))
        key_views = {0: views[0], 1: views[1]} if self.symmetric else {1: views.pop(1)}
        with torch.no_grad():  # first, so that its activations are gone before the queries' are kept
            keys = encode_views("k", self.key, key_views)
        return keys | encode_views("q", self.query, views)

    def pairs(self, encodings: Encodings, inputs: Inputs) -> list[tuple[Tensor, Tensor]]:
        """Each view's query with each other view's key."""
        queries, keys = in_order("q", encodings, inputs), in_order("k", encodings, inputs)
        return [(query, key) for i, query in queries.items() for j, key in keys.items() if i != j]

    def after_step(self, progress: float, ok: Tensor) -> None:
        momentum = self.momentum_end + (self.momentum - self.momentum_end) * (1 + math.cos(math.pi * progress)) / 2
        keys = [*self.key_encoder.parameters(), *self.key_projector.parameters()]
        queries = [*self.encoder.parameters(), *self.projector.parameters()]
        trained = [place for place, parameter in enumerate(queries) if parameter.requires_grad]
        update_ema([keys[place] for place in trained], [queries[place] for place in trained], momentum, ok)

    def reset_ema(self) -> None:
        self.key_encoder.load_state_dict(self.encoder.state_dict())
        self.key_projector.load_state_dict(self.projector.state_dict())


class PredictorMethod(MomentumMethod):
    """Queries pass through a predictor, which the key network lacks."""

    def __init__(self, encoder: nn.Module, settings: MomentumSettings) -> None:
        super().__init__(encoder, settings)
        width = self.projector.out_width
        self.predictor = MLP(width, self.hidden_width, width, 2, settings.proj_norm, settings.proj_ws)

    def query(self, images_bchw: Tensor) -> Tensor:
        return self.predictor(self.project(images_bchw))


def encode_views(prefix: str, network: Callable[[Tensor], Tensor], views: dict[int, Tensor]) -> Encodings:
    """Each view's result, named by the prefix and the view's number: "q0", "q1" and so on.

    `network` runs once for all views of a size. BatchNorm's groups keep the views apart.
    """
    results: Encodings = {}
    for _, run in itertools.groupby(views, key=lambda i: views[i].shape):
        numbers = list(run)
        batch = torch.cat([views[i] for i in numbers]) if len(numbers) > 1 else views[numbers[0]]
        results |= {f"{prefix}{i}": rows for i, rows in zip(numbers, network(batch).chunk(len(numbers)))}
    return results


def in_order(prefix: str, encodings: Encodings, inputs: Inputs) -> dict[int, Tensor]:
    """The encodings that `encode_views` made under `prefix`, by view, with the shuffles undone."""
    return {
        i: BatchShuffleDDP.unshuffle(encodings[f"{prefix}{i}"], order)
        for i, order in enumerate(inputs.orders)
        if f"{prefix}{i}" in encodings
    }
