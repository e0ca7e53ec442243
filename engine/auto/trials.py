"""The few images on which every candidate is tried, and the trying."""

import copy
import dataclasses
import importlib
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import ComputeSettings, InputSettings
from diptych.data.sources.source import Source
from diptych.engine.auto import selection
from diptych.engine.evaluation import few_labels
from diptych.engine.evaluation.features import mean_and_scale
from diptych.engine.evaluation.splits import groups_of
from diptych.engine.inference.building import build_backbone, prepare_for_inference, resolve_frozen
from diptych.engine.inference.predictor import Predictor
from diptych.engine.store.run.search_file import Candidate
from diptych.engine.store.weights import Weights
from diptych.engine.store.weights.base import READING_SETTINGS
from diptych.models.backbones.joined import Adapter, LayersAndLast
from diptych.models.backbones.raw_pixels import RawPixels
from diptych.utils.memory import explaining_out_of_memory

# For each rank. They do not depend on the images' size, since a candidate may enlarge them a great deal.
BATCH_IMAGES, BATCH_IMAGES_ON_CUDA = 8, 64


class Trials:
    """The images are prepared once, by `inputs`, and each candidate adapts them to itself. Everything is collective."""

    def __init__(self, source: Source, labelled: bool, inputs: InputSettings, compute: ComputeSettings) -> None:
        self.inputs = inputs
        self.side = max(inputs.input_size)
        importlib.import_module("sklearn.linear_model")  # now, so that its import is not timed as scoring
        batch = (BATCH_IMAGES_ON_CUDA if dist.get_device().type == "cuda" else BATCH_IMAGES) * dist.get_world_size()
        self.predictor = Predictor(inputs, compute, batch)
        self.batches = [copy.deepcopy(batch) for batch in self.predictor.batches(source)]
        self.pixels = self.predictor.collect(RawPixels(), self.batches)
        self.names = [source.name(index) for index in self.pixels["indices"].tolist()]
        if len(self.names) < 2:
            raise UserError("Fewer than two of the images to score on are readable. The check command says why.")
        readable = source.subset(self.pixels["indices"].numpy())
        self.known = selection.Labels(readable.labels, groups_of(readable)) if labelled else None
        self._latest: tuple[Weights, int, nn.Module] | None = None
        self.scoring_seconds = 0.0  # what the latest candidate's score took, once its features were there

    def try_pixels(self) -> Candidate:
        return self._candidate("pixels", "pixels", self.inputs.input_size[0], "last", self.pixels["features"], 0.0)

    def colour_share(self) -> float:
        """How much of the way from chance to a perfect score the colours go alone, without shapes or brightness."""
        if self.known is None or self.inputs.channels != 3:
            return 0.0
        pixels_ncp = self.pixels["features"].float().unflatten(1, (3, -1))
        pixels_ncp = pixels_ncp * torch.tensor(self.inputs.std)[:, None] + torch.tensor(self.inputs.mean)[:, None]
        chroma_ncp = pixels_ncp - pixels_ncp.mean(1, keepdim=True)
        deciles_nd = chroma_ncp.quantile(torch.linspace(0.1, 0.9, 9), dim=2).transpose(0, 1).flatten(1)
        score = selection.cross_validated(few_labels.kernel(deciles_nd, slice(None)), self.known) / 100
        chance = 1 / len(np.unique(self.known.labels_n))
        return dist.broadcast_object((score - chance) / (1 - chance))

    def try_network(self, source: str, kind: str, weights: Weights, size: int) -> list[Candidate]:
        """Its last layer, its joined layers and, if it was trained here, both together. One pass gives them all."""
        network = self._warm_network(weights, size)
        started = time.perf_counter()
        features_nd = self.predictor.collect(network, self.batches)["features"]
        speed = dist.broadcast_object(len(features_nd) / (time.perf_counter() - started))
        self.predictor.release(network)
        self._latest = None
        if not features_nd.isfinite().all():
            return []
        extractor = network[1]
        layers_width = extractor.layers.feature_width
        forms = {"last": features_nd[:, -extractor.last_width :], "layers": features_nd[:, :layers_width]}
        if kind == "trained":
            forms["both"] = features_nd
        return [self._candidate(source, kind, size, form, rows_nd, speed) for form, rows_nd in forms.items()]

    def seconds_to_choose(self, networks: int) -> float:
        """How long the choice among so many candidates will take, with its own score."""
        return self.scoring_seconds * selection.closing_work(self.known, networks) if self.known else 0.0

    def seconds_for(self, weights: Weights, size: int) -> float:
        """How long `try_network` would take, from one batch."""
        network = self._warm_network(weights, size)
        started = time.perf_counter()
        self.predictor.collect(network, self.batches[:1])
        return dist.broadcast_object((time.perf_counter() - started) * len(self.batches))

    def complete_weights(self, weights: Weights, size: int, features: str) -> Weights:
        """With every setting that they have as this candidate."""
        flags: dict[str, Any] = {"input_size": (size, size), "channels": self.inputs.channels}
        flags["features"] = "last" if features == "last" else "layers"
        if weights.settings.get("channels", 3) != self.inputs.channels:
            flags |= {"mean": self.inputs.mean, "std": self.inputs.std}
        backbone, inputs = resolve_frozen(flags, weights, source=None)
        settings = vars(backbone) | vars(inputs) | {name: getattr(self.inputs, name) for name in READING_SETTINGS}
        return dataclasses.replace(weights, settings={name: value for name, value in settings.items() if value})

    def _warm_network(self, weights: Weights, size: int) -> Any:
        """Built once for `seconds_for` and `try_network`, and run on each shape of batch.

        cuDNN tunes its kernels for every new shape, which must not be timed as the network's speed. A rank does this
        alone, so that all can be told if it runs out of memory.
        """

        def build_and_run() -> nn.Module:
            with explaining_out_of_memory(()):
                network = self._network(weights, size)
                by_size = {len(batch.indices): batch.views[0] for batch in self.batches if len(batch.indices)}
                for images_bhwc in by_size.values():
                    self.predictor.forward(
                        network, images_bhwc[:1] if self.predictor.device.type == "cpu" else images_bhwc
                    )
            return network

        if self._latest is None or self._latest[0] is not weights or self._latest[1] != size:
            self._latest = None  # first, to free its memory
            self._latest = weights, size, dist.together(build_and_run)
        return self._latest[2]

    def _network(self, weights: Weights, size: int) -> Any:
        settings = self.complete_weights(weights, size, "layers").settings
        backbone, inputs = resolve_frozen(settings, weights, source=None)
        encoder = build_backbone(backbone, inputs, weights, seed=0)
        return prepare_for_inference(
            nn.Sequential(Adapter(self.inputs, inputs), LayersAndLast(encoder)).to(self.predictor.dtype),
            self.predictor.device,
        )

    def _candidate(self, source: str, kind: str, size: int, features: str, rows_nd: Tensor, speed: float) -> Candidate:
        rows_nd = rows_nd.float()
        mean_d, scale_d = (torch.from_numpy(values_d).float() for values_d in mean_and_scale(lambda: [rows_nd.numpy()]))
        candidate = Candidate(source, kind, size, features, speed, mean_d, scale_d)
        if self.known is not None:
            candidate.kernel = few_labels.kernel(rows_nd, slice(None))
            started = time.perf_counter()
            candidate.score = selection.cross_validated(candidate.kernel, self.known)
            self.scoring_seconds = dist.broadcast_object(time.perf_counter() - started)
        return dist.broadcast_object(candidate)  # so that no rank's rounding can lead it to another decision


def choose_rows(labels_n: np.ndarray, most: int, seed: int) -> np.ndarray:
    """At most about `most` labelled rows, the same number of each class where it has them."""
    classes = few_labels.choose_classes(labels_n)
    labels_n = np.where(np.isin(labels_n, classes), labels_n, -1)
    return np.sort(few_labels.draw_labels(labels_n, max(4, most // len(classes)), draws=1, seed=seed)[0])
