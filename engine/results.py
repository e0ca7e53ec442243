"""What the commands return. Accuracies are in percent."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class Run:
    """A run folder, and what its report says."""

    path: Path
    """The folder, which any command takes as `init_weight`."""
    scores: dict[str, float]
    """Those of the weights that the folder stands for, such as `knn_top1` with `knn_top1_low` and `knn_top1_high`."""
    verdict: str
    """The report's first sentence."""
    outcome: str
    """The verdict in a word or two, such as "better" or "collapsed"."""
    step: int
    finished: bool


@dataclass(frozen=True)
class BestEncoder:
    """The folder of a search by `auto`, and what its report says."""

    path: Path
    """The folder, which any command takes as `init_weight`."""
    scores: dict[str, float]
    """The few-label scores of the encoder and its baselines. With `labels`, also the model's, such as `val_top1`, and
    its `images_per_sec`."""
    verdict: str
    """The report's first sentence."""
    outcome: str
    """The verdict in a word or two, such as "better" or "cannot tell"."""
    parts: list[str]
    """The networks whose features are joined."""


@dataclass(frozen=True)
class Scores:
    """How well frozen features tell the held-out images' targets. The figures are None if no honest score exists.

    Those up to `constant_top1` are for classes alone. `score` is the main one of any task.
    """

    top1: float | None
    top1_low: float | None
    """With `top1_high`, the 95% interval over groups. The other scores have theirs likewise."""
    top1_high: float | None
    top5: float | None
    top5_low: float | None
    top5_high: float | None
    balanced: float | None
    """The mean recall of the classes."""
    balanced_low: float | None
    balanced_high: float | None
    constant_top1: float | None
    """What always guessing the commonest class scores."""
    images: int | None
    """How many were scored, and in how many `groups`."""
    groups: int | None
    scores: dict[str, float]
    """Every figure, under its name in metrics.jsonl."""
    recalls: dict[str, float] = field(default_factory=dict)
    """For each class, the share of its images that were recognised."""
    path: Path | None = None
    """The model, if `linear` was given `out`."""
    report: Path | None = None
    """The page, if `linear` was given `out` or `exp_dir`."""
    score_name: str = "top1"
    """Of the main score: "top1" for classes, "map" for several labels, and "mae" for a number."""
    score: float | None = None
    score_low: float | None = None
    score_high: float | None = None
    headline: str = ""
    """The score in words, beside that of the simplest guess."""
    outcome: str = ""
    """From `linear`: its verdict in a word or two, such as "better" or "cannot tell"."""
    findings: list[str] = field(default_factory=list)
    """From `linear`: the sentences that follow the headline."""

    @classmethod
    def of(cls, prefix: str, scores: dict[str, float], score_name: str, **others: Any) -> Scores:
        names = [field.name for field in fields(cls)]
        figures: dict[str, Any] = {name: scores.get(f"{prefix}_{name}") for name in names[: names.index("scores")]}
        figures |= {f"score{end}": scores.get(f"{prefix}_{score_name}{end}") for end in ("", "_low", "_high")}
        return cls(**figures, scores=scores, score_name=score_name, **others)


@dataclass(frozen=True)
class ComparedWeights:
    """One row of a comparison. Differences are in points, and a margin is the half-width of a 95% interval."""

    name: str
    """As it was given in `init_weight`."""
    top1: float
    top1_low: float
    """With `top1_high`, its 95% interval over groups."""
    top1_high: float
    standing: str
    """Against the best: "best", "level", "behind" or "too few labels"."""
    behind_best: float
    margin: float
    over_pixels: float
    over_pixels_margin: float
    curve: dict[int, float]
    """The top-1 for each number of labels a class."""
    images_per_second: float
    width: int
    cached: bool
    """Whether the features and the speed come from an earlier call."""


@dataclass(frozen=True)
class Comparison:
    """Several weights, scored on the same images with the same draws of labels."""

    entries: list[ComparedWeights]
    """The best first. Raw pixels are among them, as "pixels"."""
    verdict: str
    outcome: str
    """The best encoder against its closest rival: "better", "no better", "worse" or "too few labels"."""
    labels_per_class: int
    scored_images: int
    scored_groups: int
    constant_top1: float
    """What always guessing the commonest class scores."""
    path: Path | None
    """The page, if `out` was given."""


@dataclass(frozen=True, eq=False)
class Embeddings:
    """One vector for each readable image."""

    features: np.ndarray
    """(images, width). With `out` it is mapped from the disk, and under torchrun only rank 0 has its rows."""
    paths: list[str] = field(repr=False)
    """Relative to `data_path`. Images that were given as an array are named by their numbers."""
    labels: np.ndarray = field(repr=False)
    """Positions in `classes`, and -1 for an image without a label."""
    classes: list[str]


@dataclass(frozen=True, eq=False)
class Predictions:
    """A classifier's label for each readable image."""

    paths: list[str] = field(repr=False)
    labels: list[str] = field(repr=False)
    confidences: np.ndarray = field(repr=False)
    scores: dict[str, float]
    """With the accuracy, if the images have labels."""
    classes: list[str] = field(default_factory=list)
    probabilities: np.ndarray | None = field(default=None, repr=False)
    """(images, classes), if they were asked for."""
    distances: np.ndarray | None = field(default=None, repr=False)
    """From the training images, if they were asked for. Above 1, an image is unlike them."""


@dataclass(frozen=True)
class ClassAnswer:
    """What a classifier from `load_model` says of one image."""

    label: str
    confidence: float
    probabilities: dict[str, float]
    """By class."""


@dataclass(frozen=True, eq=False)
class PredictedLabels:
    """The labels that a model of several labels gives each readable image."""

    paths: list[str] = field(repr=False)
    labels: list[list[str]] = field(repr=False)
    scores: dict[str, float]
    """With the mAP, if the images have labels."""
    classes: list[str]
    """All labels that the model knows."""
    probabilities: np.ndarray | None = field(default=None, repr=False)
    """(images, labels), if they were asked for."""


@dataclass(frozen=True)
class LabelsAnswer:
    """What a model of several labels from `load_model` says of one image."""

    labels: list[str]
    """Those whose probability is above their threshold. There may be none."""
    probabilities: dict[str, float]
    """By label."""


@dataclass(frozen=True, eq=False)
class PredictedNumbers:
    """A model's number for each readable image."""

    paths: list[str] = field(repr=False)
    values: np.ndarray = field(repr=False)
    lows: np.ndarray = field(repr=False)
    """With `highs`, the intervals that hold 90% of the truths."""
    highs: np.ndarray = field(repr=False)
    scores: dict[str, float]
    """With the mean absolute error, if the images have numbers."""


@dataclass(frozen=True)
class NumberAnswer:
    """What a model of a number from `load_model` says of one image."""

    value: float
    low: float
    """With `high`, the interval that holds the truth for 90% of the images."""
    high: float


@dataclass(frozen=True, eq=False)
class MaskAnswer:
    """What a segmenter from `load_model` says of one image."""

    mask: np.ndarray
    """At the image's size, with the values or colours of the training masks: the pixels of the file of `predict`."""


@dataclass(frozen=True)
class PredictedMasks:
    """The folder in which a segmenter has written a mask for each readable image."""

    path: Path
    paths: list[str] = field(repr=False)
    """Of the images."""
    masks: list[Path] = field(repr=False)
    scores: dict[str, float]
    """With the mIoU, if the images have masks."""
    classes: list[str]
    areas: np.ndarray = field(repr=False, compare=False)
    """(images, classes), in pixels."""
    overlays: list[Path] = field(repr=False)
    """If they were asked for."""


@dataclass(frozen=True)
class AlarmScores:
    """What `anomaly` made, and what its report says."""

    path: Path | None
    """The model, if `out` was given."""
    report: Path | None
    scores: dict[str, float]
    """Such as `val_auroc`, `val_caught` and `val_false_alarms`, each with `_low` and `_high`."""
    verdict: str
    outcome: str
    suspects: list[str]
    """The images that were given as good, and left out for being far from all the others."""


@dataclass(frozen=True, eq=False)
class AnomalyAnswer:
    """What a model of `anomaly` from `load_model` says of one image."""

    score: float
    """The highest value of the heat map. The threshold is 1."""
    alarm: bool
    heat_map: np.ndarray = field(repr=False)
    """At the image's size, in float32: how unlike the good images each place is."""


@dataclass(frozen=True, eq=False)
class PredictedAlarms:
    """The answer of a model of `anomaly` for each readable image."""

    paths: list[str] = field(repr=False)
    anomaly_scores: np.ndarray = field(repr=False)
    alarms: np.ndarray = field(repr=False)
    scores: dict[str, float]
    """With the AUROC, if the images have labels."""
    overlays: list[Path] = field(repr=False)
    """If they were asked for."""


@dataclass(frozen=True, eq=False)
class BoxAnswer:
    """What a detector says of one image. The most confident box comes first."""

    boxes: np.ndarray
    """(boxes, 4): x1, y1, x2, y2 in the image's pixels."""
    labels: list[str]
    confidences: np.ndarray
    counts: dict[str, int]
    """By class, including those with no box."""


@dataclass(frozen=True)
class PredictedBoxes:
    """A detector's answer for each readable image."""

    paths: list[str] = field(repr=False)
    answers: list[BoxAnswer] = field(repr=False)
    classes: list[str]
    scores: dict[str, float]
    """With the AP, if the images have boxes."""
    path: Path | None
    """The boxes, if `out` was given."""
    counts_path: Path | None
    """The table beside it, with each image's counts."""


@dataclass(frozen=True)
class Selection:
    """The images to label next, or with `doubtful` those whose labels are likeliest to be wrong, in that order."""

    paths: list[str]
    """Relative to `data_path`."""
    path: Path | None
    """The list to fill in, if `out` was given."""
    sheet: Path | None
    """The page that shows them."""
    scores: dict[str, float] = field(default_factory=dict)
    """Of a classifier on the labels so far: `top1`, `top1_low`, `top1_high`. Empty if no honest score exists."""


@dataclass(frozen=True)
class Labelling:
    """A list of labels, as it was when its page was closed."""

    path: Path
    """The list, which any command takes as `labels`."""
    counts: dict[str, int]
    """The number of images in each class."""
    scores: dict[str, float]
    """Those that the page showed: `top1`, `top1_low`, `top1_high`. Empty if no honest score exists."""
    model: Path | None
    """The classifier, if the page saved one."""


@dataclass(frozen=True)
class Export:
    """A model that was written for another library, and opened there."""

    path: Path
    error: float
    """How far its outputs are from the encoder's, relative."""
    usage: str
    """The lines that load it."""


@dataclass(frozen=True)
class DataCheck:
    """What `check` found."""

    path: Path
    images: int
    """The number of readable ones."""
    report: dict[str, Any] = field(repr=False)
    """The content of report.json."""


@dataclass(frozen=True)
class PackedCopy:
    """A folder that any command takes as `data_path`."""

    path: Path
    images: int
    skipped: dict[str, str]
    """The files that were left out, with their reasons."""
