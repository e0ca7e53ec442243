"""Scores during training, always on the same images."""

import copy
import functools
import logging
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from diptych import dist
from diptych.configs.sections import DataSettings
from diptych.configs.settings import Settings
from diptych.data.loader import Batch
from diptych.data.sources.cache import release_freed_memory
from diptych.data.sources.source import Source, Splits
from diptych.engine.evaluation import scores
from diptych.engine.evaluation.confidence import calibrate, make_reference
from diptych.engine.evaluation.splits import (
    SPLIT_SEED,
    TooFewLabels,
    held_out_side,
    labelled_splits,
    open_eval_path,
    stratified_sample,
)
from diptych.engine.inference.predictor import CALIBRATION_IMAGES, Predictor, Results
from diptych.models.backbones.features import with_features
from diptych.models.backbones.raw_pixels import RawPixels

log = logging.getLogger("diptych")

STATE_VERSION = 1
QUERY_SHARE = 0.4  # of the images; the queries set the uncertainty, the bank the level
LEAST_PER_CLASS = 10
CACHE_VALUES = 2**27  # prepared images stay in memory up to this many numbers a rank
SHOWN_QUERIES = 6
SHOWN_NEIGHBOURS = 6
SHOWN_MISTAKES = 16


class ScoredImages(NamedTuple):
    """Held-out `queries` look for their neighbours in a `bank` of training images."""

    bank: Source
    queries: Source
    labelled: bool


class Monitor:
    """Scoring is collective."""

    def __init__(self, images: ScoredImages, settings: Settings) -> None:
        self.bank, self.queries, self.labelled = images
        self.predictor = Predictor(settings.inputs, settings.compute)
        self.seed = settings.run.seed
        self.knn_k = settings.scoring.knn_k
        self.features = settings.backbone.features
        self.starts_untrained = settings.run.init_weight in (None, "random")
        height, width = settings.inputs.input_size
        values = (len(self.bank) + len(self.queries)) * settings.inputs.channels * height * width
        self.cache: dict[Source, list[Batch]] | None = {} if values <= CACHE_VALUES * dist.get_world_size() else None
        self.shown = np.random.default_rng(SPLIT_SEED).permutation(len(self.queries))[:SHOWN_QUERIES].tolist()
        self.start: dict[str, Any] = {}  # what step 0 gave
        self.latest: dict[str, Any] = {}

    def score_run(
        self, modules: nn.ModuleDict, step: int, check_for_stop: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        """The scores of a method's `export_modules`. Step 0 also gets the score of raw pixels.

        Later steps get `pixel_gain`, the lead over raw pixels' kNN on the same queries, ± `pixel_gain_margin`.
        """
        encoder = with_features(modules["encoder"], self.features)
        head = modules["head"] if "head" in modules else None  # noqa: SIM401 (a ModuleDict has no `get`)
        found = self.score(encoder, step, untrained=step == 0 and self.starts_untrained, head=head)
        if step == 0 and (pixels := self.raw_pixel_knn()) is not None:
            found["raw_pixel_knn_top1"] = pixels
        if step > 0 and "predicted" in self.latest and self._pixel_predictions is not None:
            found["pixel_gain"], found["pixel_gain_margin"] = self._gain_over(self._pixel_predictions)
        release_freed_memory()
        return found

    def score(
        self, encoder: nn.Module, step: int, *, untrained: bool, head: nn.Module | None = None
    ) -> dict[str, float]:
        """After step 0, `gain` is the change on the same queries, ± `gain_margin`.

        It is measured from the starting weights' kNN, or from a classifier's fitted head, whose score is `linear_top1`.
        """
        if untrained:
            encoder = copy.deepcopy(encoder)
            self.predictor.set_statistics(encoder, self.bank, self.seed, min(CALIBRATION_IMAGES, len(self.bank)))
        bank, queries = self._encode(encoder)
        metrics = {"effective_rank": scores.effective_rank(torch.cat([bank["features"], queries["features"]]))}
        self.latest = {"step": step, "classifier": head is not None and not untrained}
        if len(bank["indices"]) and len(queries["indices"]):
            ranked_qk, position_qk = self._search(bank, queries)
            nearby = zip(queries["indices"].tolist(), bank["indices"][position_qk[:, :SHOWN_NEIGHBOURS]])
            self.latest["neighbours"] = {query: found.tolist() for query, found in nearby if query in self.shown}
            if self.labelled:
                metrics["knn_top1"] = scores.ranked_accuracy(ranked_qk[:, :1], queries["labels"])
                if not self.latest["classifier"]:
                    self.latest["predicted"] = self._by_query(queries, ranked_qk)
                if head is not None and (logits_qc := self._logits(head, queries, step)) is not None:
                    metrics |= self._judge_classifier(logits_qc, bank, queries)
        if step == 0:
            self.start = self.latest
        elif "predicted" in self.start and "predicted" in self.latest:
            metrics["gain"], metrics["gain_margin"] = self._gain_over(self.start["predicted"])
        return metrics

    @torch.no_grad()
    def _logits(self, head: nn.Module, queries: Results, step: int) -> Tensor | None:
        """None if this step's are not known."""
        blocks = queries["features"].split(scores.BLOCK)
        return torch.cat([head(block_bd.to(self.predictor.device)).cpu() for block_bd in blocks])

    def _judge_classifier(self, logits_qc: Tensor, bank: Results, queries: Results) -> dict[str, float]:
        """Its scores. Its mistakes and what `predict` needs go into `latest`."""
        ranked_qk, labels_q = scores.top_classes(logits_qc), queries["labels"]
        metrics = {f"val_{name}": value for name, value in scores.classification_scores(ranked_qk, labels_q).items()}
        if not self.latest["classifier"]:
            return metrics
        if self.latest["step"] == 0:
            metrics["linear_top1"] = metrics["val_top1"]
        known_q = torch.isin(labels_q, bank["labels"])
        temperature, _ = calibrate(logits_qc[known_q], labels_q[known_q])
        held_out_qd = None if self.queries is self.bank else queries["features"]
        reference = make_reference(bank["features"], bank["labels"], held_out_qd)
        confidence_q = (logits_qc / temperature).softmax(1).amax(1).nan_to_num(0.0)
        wrong = torch.where(ranked_qk[:, 0] != labels_q)[0]
        worst = wrong[confidence_q[wrong].argsort(descending=True, stable=True)[:SHOWN_MISTAKES]]
        self.latest["predicted"] = self._by_query(queries, ranked_qk)
        self.latest["recalls"] = scores.recalls(ranked_qk[:, 0], labels_q, self.queries.classes)
        self.latest["mistakes"] = dict(zip(queries["indices"][worst].tolist(), confidence_q[worst].tolist()))
        self.latest["extras"] = {"temperature": temperature, "reference": reference}
        return metrics

    def raw_pixel_knn(self) -> float | None:
        """The score to beat: the same search on the same images, with no model."""
        predicted_q = self._pixel_predictions
        if predicted_q is None:
            return None
        readable_q = predicted_q >= 0
        return scores.ranked_accuracy(predicted_q[readable_q, None], torch.tensor(self.queries.labels)[readable_q])

    @functools.cached_property
    def _pixel_predictions(self) -> Tensor | None:
        """They follow from the images alone, so each launch works them out, and no checkpoint needs to hold them."""
        if not self.labelled:
            return None
        bank, queries = self._encode(RawPixels(32 if len(self.queries) <= 10_000 else 12))
        if not (len(bank["indices"]) and len(queries["indices"])):
            return None
        return self._by_query(queries, self._search(bank, queries)[0])

    def _by_query(self, queries: Results, ranked_qk: Tensor) -> Tensor:
        """The likeliest class of every query, and -1 for one that is unreadable."""
        predicted_q = torch.full((len(self.queries),), -1, dtype=torch.int32)
        return predicted_q.index_put_((queries["indices"],), ranked_qk[:, 0].int())

    def _gain_over(self, baseline_q: Tensor) -> tuple[float, float]:
        """The latest predictions' gain and its margin, on the queries that were readable both times."""
        latest_q = self.latest["predicted"]
        labels_q = torch.tensor(self.queries.labels)
        both_q = (baseline_q >= 0) & (latest_q >= 0)
        return scores.paired_gain((baseline_q == labels_q)[both_q], (latest_q == labels_q)[both_q])

    def state_dict(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "images": self._signature(), "start": self.start, "latest": self.latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("version") == STATE_VERSION and state["images"] == self._signature():
            self.start, self.latest = state["start"], state["latest"]
        else:
            log.warning("The images scored are not those of step 0, so the report cannot compare with that step.")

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

    def _search(self, bank: Results, queries: Results) -> tuple[Tensor, Tensor]:
        """Each query's likeliest classes, and its neighbours' positions in the bank."""
        k = scores.neighbour_count(len(bank["indices"]), self.knn_k) if self.labelled else 1
        similarity_qk, position_qk = self.predictor.neighbours(
            queries["features"], [bank["features"]], max(k, SHOWN_NEIGHBOURS)
        )
        labels_qk = bank["labels"][position_qk[:, :k]].clamp(min=0)
        return scores.knn_vote(similarity_qk[:, :k], labels_qk, max(len(self.bank.classes), 1)), position_qk

    def _signature(self) -> int:
        parts = (array for side in (self.bank, self.queries) for array in (side.rows, side.labels))
        return zlib.crc32(np.concatenate(list(parts), dtype=np.int64).tobytes())


def classifier_images(splits: Splits, count: int) -> ScoredImages:
    """A classifier is judged on the whole held-out side."""
    bank = splits.train.subset(stratified_sample(splits.train.labels, count))
    return ScoredImages(bank, held_out_side(splits), labelled=True)


def pretraining_images(splits: Splits, data: DataSettings, count: int, seed: int) -> ScoredImages:
    """At most `count` images: of --eval_path, else of the data's own labels, else unlabelled ones."""
    separate = open_eval_path(data)
    try:
        sides = labelled_splits(
            separate or splits,
            seed=seed,
            val_fraction=data.val_fraction,
            labels_per_class=data.labels_per_class,
        )
    except TooFewLabels as error:
        if separate:
            raise
        if splits.all.classes:
            log.warning(f"There will be no kNN score. {error}")
        chosen = np.random.default_rng(SPLIT_SEED).choice(
            len(splits.train), min(count, len(splits.train)), replace=False
        )
        cut = min(SHOWN_QUERIES, len(chosen) // 2)
        bank = splits.train.subset(np.sort(chosen[cut:]))
        return ScoredImages(bank, splits.train.subset(chosen[:cut] if cut else chosen), labelled=False)
    bank = sides.train
    queries = held_out_side(sides)
    shared = np.intersect1d(bank.labels, queries.labels)
    room = max(2, count // LEAST_PER_CLASS)
    if len(bank) + len(queries) > count and len(shared) > room:  # an image or two of each class would score noise
        kept = np.random.default_rng(SPLIT_SEED).choice(shared, room, replace=False)
        bank, queries = (side.subset(np.flatnonzero(np.isin(side.labels, kept))) for side in (bank, queries))
        log.info(f"Scores during training use {room} of the {len(shared)} classes; --eval_images makes room for more.")
    asked = min(len(queries), max(round(QUERY_SHARE * count), count - len(bank), 1))
    queries = queries.subset(stratified_sample(queries.labels, asked))
    return ScoredImages(bank.subset(stratified_sample(bank.labels, count - asked)), queries, labelled=True)
