"""Scores during training, always on the same images, and the pictures that the report shows of them."""

import copy
import logging
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from diptych import dist
from diptych.configs.schema import Config
from diptych.data.decoding.formats import Unreadable
from diptych.data.loader import Batch
from diptych.data.pixels import PixelFormat, to_preview
from diptych.data.sources.source import Source, Splits
from diptych.engine.evaluation import scores
from diptych.engine.evaluation.evaluator import CALIBRATION_IMAGES, Evaluator, Results
from diptych.engine.evaluation.splits import (
    SPLIT_SEED,
    TooFewLabels,
    labelled_splits,
    open_eval_path,
    stratified_sample,
)
from diptych.engine.report import report_data as evidence

log = logging.getLogger("diptych")

STATE_VERSION = 1
EVAL_IMAGES = 5000
QUERY_SHARE = 0.4  # of the images; the queries set the uncertainty, the bank the level
LEAST_PER_CLASS = 10
CACHE_VALUES = 2**27  # prepared images stay in memory up to this many numbers a rank
SHOWN_QUERIES, SHOWN_NEIGHBOURS, SHOWN_VIEWS, SHOWN_IMAGES = 6, 6, 4, 13


class Monitor:
    """Held-out `queries` look for their neighbours in a `bank` of training images.

    All but `write_evidence` is collective.
    """

    def __init__(self, config: Config, splits: Splits, pixel_format: PixelFormat, run_dir: Path) -> None:
        self.evaluator = Evaluator(config, pixel_format)
        self.run_dir, self.seed, self.knn_k = run_dir, config.seed, config.knn_k
        self.training_images = len(splits.train)
        self.bank, self.queries, self.labelled = _choose_images(config, splits)
        self.images_per_score = len(self.bank) + len(self.queries)
        values = self.images_per_score * pixel_format.channels * self.evaluator.size[0] * self.evaluator.size[1]
        self.cache: dict[Source, list[Batch]] | None = {} if values <= CACHE_VALUES * dist.get_world_size() else None
        self.shown = np.random.default_rng(SPLIT_SEED).permutation(len(self.queries))[:SHOWN_QUERIES].tolist()
        self.start: dict[str, Any] = {}  # what step 0 gave
        self.latest: dict[str, Any] = {}

    def score(
        self, encoder: nn.Module, step: int, *, untrained: bool, head: nn.Module | None = None
    ) -> dict[str, float]:
        """After step 0, `gain` is the change from the starting weights' kNN on the same queries, ± `gain_margin`."""
        if untrained:
            encoder = copy.deepcopy(encoder)
            self.evaluator.set_statistics(encoder, self.bank, self.seed, min(CALIBRATION_IMAGES, len(self.bank)))
        bank, queries = self._encode(encoder, head)
        metrics = {"effective_rank": scores.effective_rank(torch.cat([bank["features"], queries["features"]]))}
        self.latest = {"step": step}
        if len(bank["indices"]) and len(queries["indices"]):
            ranked_qk, position_qk = self._search(bank, queries)
            nearby = zip(queries["indices"].tolist(), bank["indices"][position_qk[:, :SHOWN_NEIGHBOURS]])
            self.latest["neighbours"] = {query: found.tolist() for query, found in nearby if query in self.shown}
            if self.labelled:
                metrics["knn_top1"] = scores.ranked_accuracy(ranked_qk[:, :1], queries["labels"])
                if head is not None:
                    found = scores.classification_scores(queries["ranked"], queries["labels"])
                    metrics |= {f"val_{name}": value for name, value in found.items()}
                judged_qk = queries["ranked"] if head is not None and step else ranked_qk
                predicted_q = torch.full((len(self.queries),), -1, dtype=torch.int32)  # -1: unreadable
                self.latest["predicted"] = predicted_q.index_put_((queries["indices"],), judged_qk[:, 0].int())
        if step == 0:
            self.start = self.latest
        elif "predicted" in self.start and "predicted" in self.latest:
            before_q, after_q = self.start["predicted"], self.latest["predicted"]
            labels_q = torch.tensor(self.queries.labels)
            both = (before_q >= 0) & (after_q >= 0)
            gain = scores.paired_gain((before_q == labels_q)[both], (after_q == labels_q)[both])
            metrics["gain"], metrics["gain_margin"] = gain
        self.latest["classifier"] = head is not None and step > 0
        return metrics

    def raw_pixel_knn(self) -> float | None:
        """The score to beat: the same search on the same images, with no model."""
        if not self.labelled:
            return None
        bank, queries = self._encode(RawPixels(32 if len(self.queries) <= 10_000 else 12))
        if not (len(bank["indices"]) and len(queries["indices"])):
            return None
        return scores.ranked_accuracy(self._search(bank, queries)[0][:, :1], queries["labels"])

    def state_dict(self) -> dict[str, Any]:
        return {"version": STATE_VERSION, "images": self._signature(), "start": self.start, "latest": self.latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("version") == STATE_VERSION and state["images"] == self._signature():
            self.start, self.latest = state["start"], state["latest"]
        else:
            log.warning("The images scored are not those of step 0, so the report cannot compare with that step.")

    def write_evidence(self, sample_views: Sequence[Any] | None = None) -> None:
        """`sample_views` is a training batch's (B, H, W, C) views. Only the master does anything."""
        if not dist.is_master():
            return
        views = [np.asarray(view[:SHOWN_IMAGES]) for view in sample_views or [] if view.ndim == 4]
        found: dict[str, Any] = {
            "step": self.latest.get("step", 0),
            "images": self.training_images,
            "views": [[evidence.thumbnail(to_preview(image)) for image in view] for view in views[:SHOWN_VIEWS]],
            "neighbours": [self._neighbour_row(query) for query in self.latest.get("neighbours", {})],
        }
        if "predicted" in self.latest:
            predicted_q = self.latest["predicted"].cpu().numpy()
            predicted_q, labels_q = predicted_q[predicted_q >= 0], self.queries.labels[predicted_q >= 0]
            found |= {"queries": len(labels_q), "commonest_share": 100 * np.bincount(labels_q).max() / len(labels_q)}
            if self.latest["classifier"]:
                found["confusion"] = evidence.confusion_table(predicted_q, labels_q, self.queries.classes)
        evidence.save_evidence(self.run_dir, found)

    def _batches(self, source: Source) -> Iterable[Batch]:
        if self.cache is None:
            return self.evaluator.batches(source)
        if source not in self.cache:
            self.cache[source] = [copy.deepcopy(batch) for batch in self.evaluator.batches(source)]
        return self.cache[source]

    def _encode(self, encoder: nn.Module, head: nn.Module | None = None) -> tuple[Results, Results]:
        def step(features_bd: Tensor) -> Results:
            results = {"features": features_bd.nan_to_num(0.0, 0.0, 0.0)}  # a diverged run is scored, not crashed
            return results if head is None else results | {"ranked": scores.top_classes(head(features_bd))}

        bank, queries = (
            self.evaluator.collect(encoder, self._batches(side), step) for side in (self.bank, self.queries)
        )
        return bank, queries

    def _search(self, bank: Results, queries: Results) -> tuple[Tensor, Tensor]:
        """Each query's likeliest classes, and its neighbours' positions in the bank."""
        k = scores.neighbour_count(len(bank["indices"]), self.knn_k) if self.labelled else 1
        similarity_qk, position_qk = self.evaluator.neighbours(
            queries["features"], [bank["features"]], max(k, SHOWN_NEIGHBOURS)
        )
        labels_qk = bank["labels"][position_qk[:, :k]].clamp(min=0)
        return scores.knn_vote(similarity_qk[:, :k], labels_qk, max(len(self.bank.classes), 1)), position_qk

    def _neighbour_row(self, query: int) -> dict[str, Any]:
        before = self.start.get("neighbours", {}).get(query, [])
        after = self.latest["neighbours"][query] if self.latest["step"] else []
        return {
            "query": self._picture(self.queries, query),
            "before": [self._picture(self.bank, index) for index in before],
            "after": [self._picture(self.bank, index) for index in after],
        }

    def _picture(self, source: Source, index: int) -> dict[str, str | None]:
        try:
            image_hwc = self.evaluator.pixel_format.convert(source.read(index, evidence.THUMBNAIL))
            image = evidence.thumbnail(to_preview(image_hwc))
        except Unreadable:
            image = None
        label = source.classes[source.labels[index]] if self.labelled else None
        return {"name": source.name(index), "label": label, "image": image}

    def _signature(self) -> int:
        parts = (array for side in (self.bank, self.queries) for array in (side.rows, side.labels))
        return zlib.crc32(np.concatenate(list(parts), dtype=np.int64).tobytes())


class RawPixels(nn.Module):
    """An encoder that has learned nothing: the normalised image itself, averaged down to at most `side` pixels."""

    def __init__(self, side: int = 32) -> None:
        super().__init__()
        self.side = side

    def forward(self, images_bchw: Tensor) -> Tensor:
        height, width = (min(self.side, extent) for extent in images_bchw.shape[2:])
        return nn.functional.adaptive_avg_pool2d(images_bchw, (height, width)).flatten(1)


def _choose_images(config: Config, splits: Splits) -> tuple[Source, Source, bool]:
    """The bank, the queries, and whether they have labels."""
    count = config.eval_images or EVAL_IMAGES
    if config.method == "finetune":  # already split, and a classifier is judged on the whole held-out side
        assert splits.val is not None
        return splits.train.subset(stratified_sample(splits.train.labels, count)), splits.val, True
    separate = open_eval_path(config)
    try:
        sides = labelled_splits(
            separate or splits,
            seed=config.seed,
            val_fraction=config.val_fraction,
            labels_per_class=config.labels_per_class,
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
        return splits.train.subset(np.sort(chosen[cut:])), splits.train.subset(chosen[:cut] if cut else chosen), False
    bank, queries = sides.train, sides.val
    assert queries is not None
    shared, room = np.intersect1d(bank.labels, queries.labels), max(2, count // LEAST_PER_CLASS)
    if len(bank) + len(queries) > count and len(shared) > room:  # an image or two of each class would score noise
        kept = np.random.default_rng(SPLIT_SEED).choice(shared, room, replace=False)
        bank, queries = (side.subset(np.flatnonzero(np.isin(side.labels, kept))) for side in (bank, queries))
        log.info(f"Scores during training use {room} of the {len(shared)} classes; --eval_images makes room for more.")
    asked = min(len(queries), max(round(QUERY_SHARE * count), count - len(bank), 1))
    queries = queries.subset(stratified_sample(queries.labels, asked))
    return bank.subset(stratified_sample(bank.labels, count - asked)), queries, True
