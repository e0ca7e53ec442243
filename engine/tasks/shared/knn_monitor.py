"""An encoder's scores during training, by a vote of nearest neighbours, always on the same images."""

import copy
import functools
import logging
import math
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from diptych import dist
from diptych.configs.settings import Settings
from diptych.data.loader import Batch, sample_images
from diptych.data.pixels import to_preview
from diptych.data.sources.cache import release_freed_memory
from diptych.data.sources.source import Source
from diptych.engine.evaluation import neighbours, scores
from diptych.engine.evaluation.features import effective_rank, principal_components
from diptych.engine.evaluation.intervals import paired_difference
from diptych.engine.evaluation.sampling import SPLIT_SEED
from diptych.engine.evaluation.scores import Metrics
from diptych.engine.evaluation.splits import groups_of
from diptych.engine.inference.predictor import CALIBRATION_IMAGES, Predictor, Results
from diptych.engine.report.pictures import THUMBNAIL, picture_rows, preview, thumbnail
from diptych.engine.training.monitor import Monitor
from diptych.models.backbones.features import feature_maps, with_features
from diptych.models.backbones.raw_pixels import RawPixels
from diptych.utils.modes import evaluating

log = logging.getLogger("diptych")

STATE_VERSION = 1
CACHE_VALUES = 2**27  # prepared images stay in memory up to this many numbers a rank
SHOWN_QUERIES = 6
SHOWN_NEIGHBOURS = 6
PATCH_IMAGES = 8


class ScoredImages(NamedTuple):
    """Held-out `queries` look for their neighbours in a `bank` of training images."""

    bank: Source
    queries: Source
    gives_score: bool  # without labels, or with too few groups, the neighbours are only shown
    notes: tuple[str, ...] = ()


class KnnMonitor(Monitor):
    """Scoring is collective."""

    cross_validates = False

    def __init__(self, images: ScoredImages, settings: Settings, predictor: Predictor, no_score: str = "") -> None:
        super().__init__(predictor, images.notes, no_score)
        self.bank, self.queries, self.gives_score, _ = images
        self.seed = settings.run.seed
        self.knn_k = settings.scoring.knn_k
        self.features = settings.backbone.features
        self.starts_untrained = settings.run.starts_untrained
        height, width = settings.inputs.input_size
        values = (len(self.bank) + len(self.queries)) * settings.inputs.channels * height * width
        self.cache: dict[Source, list[Batch]] | None = {} if values <= CACHE_VALUES * dist.get_world_size() else None
        self.shown = np.random.default_rng(SPLIT_SEED).permutation(len(self.queries))[:SHOWN_QUERIES].tolist()
        self.start: dict[str, Any] = {}  # what step 0 gave

    def score_run(
        self, modules: nn.ModuleDict, step: int, check_for_stop: Callable[[], None] = lambda: None
    ) -> Metrics:
        """Step 0 also gets the score of raw pixels.

        Later steps get `gain`, the lead over step 0 on the same queries, and `pixel_gain`, each with its `_margin`.
        """
        encoder = with_features(modules["encoder"], self.features)
        if step == 0 and self.starts_untrained:
            encoder = copy.deepcopy(encoder)
            self.predictor.set_statistics(encoder, self.bank, self.seed, min(CALIBRATION_IMAGES, len(self.bank)))
        bank, queries = self._encode(encoder)
        found = {"effective_rank": effective_rank(torch.cat([bank["features"], queries["features"]]))}
        self.latest = {"step": step}
        if len(bank["indices"]) and len(queries["indices"]):
            found |= self.judge_features(modules, bank, queries)
        if step == 0:
            self.start = self.latest
            if self._pixel_predictions is not None:
                pixels = self._accuracy(self._pixel_predictions)
                found |= {f"raw_pixel_knn_{name}": pixels[name] for name in ("top1", "top1_low", "top1_high")}
        elif "predicted" in self.latest:
            for name, baseline_q in (("gain", self.start.get("predicted")), ("pixel_gain", self._pixel_predictions)):
                if baseline_q is not None:
                    found[name], found[f"{name}_margin"] = self._gain_over(baseline_q)
        release_freed_memory()
        return found

    def judge_features(self, modules: nn.ModuleDict, bank: Results, queries: Results) -> Metrics:
        """It also leaves in `latest` what was `predicted` for each query, and the `neighbours` of those shown."""
        ranked_qk, position_qk = self.search(bank, queries)
        nearby = zip(queries["indices"].tolist(), bank["indices"][position_qk[:, :SHOWN_NEIGHBOURS]])
        self.latest["neighbours"] = {query: found.tolist() for query, found in nearby if query in self.shown}
        if not self.gives_score:
            return {}
        self.latest["predicted"] = self.by_query(queries, ranked_qk)
        return scores.prefixed("knn", self._accuracy(self.latest["predicted"]))

    def search(self, bank: Results, queries: Results) -> tuple[Tensor, Tensor]:
        """Each query's likeliest classes, and its neighbours' positions in the bank."""
        k = neighbours.neighbour_count(len(bank["indices"]), self.knn_k) if self.gives_score else 1
        similarity_qk, position_qk = neighbours.nearest_on_all_ranks(
            queries["features"], [bank["features"]], max(k, SHOWN_NEIGHBOURS)
        )
        labels_qk = bank["labels"][position_qk[:, :k]].clamp(min=0)
        return neighbours.knn_vote(similarity_qk[:, :k], labels_qk, max(len(self.bank.classes), 1)), position_qk

    def by_query(self, queries: Results, ranked_qk: Tensor) -> Tensor:
        """The likeliest class of every query, and -1 for one that is unreadable."""
        predicted_q = torch.full((len(self.queries),), -1, dtype=torch.int32)
        return predicted_q.index_put_((queries["indices"],), ranked_qk[:, 0].int())

    def report_data(self, encoder: nn.Module, best_step: int | None) -> dict[str, Any]:
        found = super().report_data(encoder, best_step)
        found["neighbours"] = [self._neighbour_row(query) for query in self.latest.get("neighbours", {})]
        found["patch_features"] = self._patch_feature_rows(encoder)
        if "predicted" in self.latest:
            found["queries"] = int((self.latest["predicted"] >= 0).sum())
        return found

    def state_dict(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "images": self._signature(), "start": self.start, "latest": self.latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("version") == STATE_VERSION and state["images"] == self._signature():
            self.start, self.latest = state["start"], state["latest"]
        else:
            log.warning("The images scored are not those of step 0, so the report cannot compare with that step.")

    @functools.cached_property
    def _pixel_predictions(self) -> Tensor | None:
        """They follow from the images alone, so each launch works them out, and no checkpoint needs to hold them."""
        if not self.gives_score:
            return None
        bank, queries = self._encode(RawPixels(32 if len(self.queries) <= 10_000 else 12))
        if not (len(bank["indices"]) and len(queries["indices"])):
            return None
        return self.by_query(queries, self.search(bank, queries)[0])

    def _accuracy(self, predicted_q: Tensor) -> Metrics:
        readable_q = predicted_q.numpy() >= 0
        readable = self.queries.subset(np.flatnonzero(readable_q))
        right_q = predicted_q.numpy()[readable_q] == readable.labels
        return scores.accuracy(right_q, readable.labels, groups_of(readable), self.cross_validates)

    def _gain_over(self, baseline_q: Tensor) -> tuple[float, float]:
        """The latest predictions' gain and its margin, on the queries that were readable both times."""
        right_now_q, right_then_q = (
            np.where(predicted_q < 0, np.nan, predicted_q.numpy() == self.queries.labels)
            for predicted_q in (self.latest["predicted"], baseline_q)
        )
        return paired_difference(right_now_q, right_then_q, groups_of(self.queries))

    def _batches(self, source: Source) -> Iterable[Batch]:
        if self.cache is None:
            return self.predictor.batches(source)
        if source not in self.cache:
            self.cache[source] = [copy.deepcopy(batch) for batch in self.predictor.batches(source)]
        return self.cache[source]

    def _encode(self, encoder: nn.Module) -> tuple[Results, Results]:
        def step(features_bd: Tensor) -> Results:
            return {"features": features_bd.nan_to_num(0.0, 0.0, 0.0)}  # a diverged run is scored, not crashed

        bank = self.predictor.collect(encoder, self._batches(self.bank), step)
        if self.queries is self.bank:
            return bank, bank
        return bank, self.predictor.collect(encoder, self._batches(self.queries), step)

    def _signature(self) -> int:
        parts = (array for side in (self.bank, self.queries) for array in (side.rows, side.labels))
        return zlib.crc32(np.concatenate(list(parts), dtype=np.int64).tobytes())

    def _neighbour_row(self, query: int) -> dict[str, Any]:
        def picture(source: Source, index: int) -> dict[str, str | None]:
            image_hw3 = preview(source, index, self.predictor.pixel_format, THUMBNAIL)
            image = None if image_hw3 is None else thumbnail(image_hw3)
            label = source.classes[source.labels[index]] if self.gives_score else None
            return {"name": source.name(index), "label": label, "image": image}

        before = self.start.get("neighbours", {}).get(query, [])
        after = self.latest["neighbours"][query] if self.latest["step"] else []
        return {
            "query": picture(self.queries, query),
            "before": [picture(self.bank, index) for index in before],
            "after": [picture(self.bank, index) for index in after],
        }

    @torch.no_grad()
    def _patch_feature_rows(self, encoder: Any) -> dict[str, list[str]]:
        """For a ViT: some images, and the three main components of their last patch tokens as red, green and blue."""
        if encoder.description.family != "vit":
            return {}
        predictor = self.predictor
        _, images = sample_images(self.bank, predictor.pixel_format, PATCH_IMAGES, 0, predictor.transform)
        if not images:
            return {}
        with evaluating(encoder):
            maps = [feature_maps(encoder, predictor.normalized(torch.tensor(image)[None]))[1][-1] for image in images]
        tokens_bhwd = torch.cat(maps).movedim(1, -1).float().cpu().nan_to_num(0.0, 0.0, 0.0)
        colours_bhw3 = principal_components(tokens_bhwd.flatten(0, 2), 3).unflatten(0, tokens_bhwd.shape[:3])
        colours_bhw3 = (0.5 + colours_bhw3 / (4 * colours_bhw3.std((0, 1, 2)) + 1e-12)).clamp(0, 1)
        cell = math.ceil(THUMBNAIL / min(colours_bhw3.shape[1:3]))  # pixels for a patch, so that its edges stay sharp
        enlarged_bhw3 = colours_bhw3.repeat_interleave(cell, 1).repeat_interleave(cell, 2)
        return {"image": [thumbnail(to_preview(image)) for image in images], **picture_rows({"patches": enlarged_bhw3})}
