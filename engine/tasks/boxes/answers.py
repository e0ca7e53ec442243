"""A saved detector's head, and its answers and scores for a source."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import nn

from diptych import dist
from diptych.data.boxes.stored import boxes_of
from diptych.data.sources.source import Source
from diptych.data.views.with_boxes import Framing
from diptych.engine.evaluation.scores import Metrics
from diptych.engine.inference.boxes import BoxHead, Detections
from diptych.engine.inference.model import Model
from diptych.engine.inference.predictor import Results
from diptych.engine.results import BoxAnswer
from diptych.engine.store.weights import Weights
from diptych.engine.tasks.boxes import scoring
from diptych.engine.tasks.boxes.network import BoxNetwork, Pyramid

USUAL_CONFIDENCE = 0.4  # the threshold of a model that has no held-out images to fit one on


class DetectorHead(BoxHead):
    def __init__(self, weights: Weights, encoder: nn.Module) -> None:
        super().__init__()
        assert weights.head and weights.classes
        self.classes = weights.classes
        self.framing = framing_of(weights.extras)
        self.min_confidence = weights.extras["min_confidence"]
        self.category_ids: dict[str, Any] = weights.extras["category_ids"]
        self.pyramid = Pyramid(encoder, weights.settings["channels"], len(self.classes))
        self.pyramid.to(next(iter(weights.head.values())).dtype).load_state_dict(weights.head)

    def network(self, encoder: nn.Module) -> nn.Module:
        return BoxNetwork(encoder, self.pyramid)

    def answer(self, outputs: Results) -> BoxAnswer:
        return self.answer_for(Detections(*(rows.numpy() for rows in outputs.values())))

    def answer_for(self, found: Detections) -> BoxAnswer:
        corners_n4, labels_n, confidences_n = found.above(self.min_confidence)
        counts = dict(zip(self.classes, np.bincount(labels_n, minlength=len(self.classes)).tolist()))
        return BoxAnswer(corners_n4, [self.classes[label] for label in labels_n], confidences_n, counts)


def to_extras(framing: Framing, counts: Mapping[str, int], category_ids: Mapping[str, Any]) -> dict[str, Any]:
    """What a detector's files hold beside its weights. Scoring replaces the threshold."""
    return {
        "window": list(framing.window),
        "longest_box": framing.longest_box,
        "box_counts": dict(counts),
        "category_ids": dict(category_ids),
        "min_confidence": USUAL_CONFIDENCE,
    }


def framing_of(extras: Mapping[str, Any]) -> Framing:
    height, width = extras["window"]
    return Framing((height, width), extras["longest_box"])


@dataclass
class Findings:
    """What a model finds in a source's readable images, by their indices. The same on all ranks."""

    source: Source
    head: DetectorHead
    found: dict[int, Detections] = field(default_factory=dict)
    tiled: list[int] = field(default_factory=list)
    not_finite: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, model: Model, source: Source, with_doubtful: bool = True) -> "Findings":
        """Collective."""
        head = model.head
        assert isinstance(head, DetectorHead)
        least = min(head.min_confidence, scoring.LEAST_CONFIDENCE if with_doubtful else 1)
        own = [
            (sighting.index, sighting.detections(), sighting.tiles, sighting.is_finite)
            for finished in head.sightings(model.encoder, model.predictor, source, least)
            for sighting in finished
        ]
        findings = cls(source, head)
        for index, found, tiles, is_finite in sorted(row for part in dist.gather_object(own) for row in part):
            findings.found[index] = found
            findings.tiled += [index] * (tiles > 1)
            findings.not_finite += [index] * (not is_finite)
        return findings

    def score(self, groups_n: np.ndarray, fit_threshold: bool = False) -> tuple[Metrics, dict[int, scoring.Matches]]:
        """On the images whose objects are known. `groups_n` is for the whole source."""
        truths = {index: true for index in self.found if (true := boxes_of(self.source, index)) is not None}
        classes = scoring.classes_with_unknown(self.head.classes, truths)
        matches = {index: scoring.match(self.found[index], true, classes) for index, true in truths.items()}
        images = list(matches.values())
        threshold = (images and fit_threshold and scoring.best_threshold(images)) or self.head.min_confidence
        scores = scoring.score_matches(images, classes, groups_n[list(matches)], threshold)
        return scores and scores | scoring.score_guessing(list(truths.values()), classes), matches
