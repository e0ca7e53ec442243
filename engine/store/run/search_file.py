"""The format of search.pth: how far `auto` has come, and all that its report shows."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from diptych.configs.settings import without_retired
from diptych.engine.store.run.checkpoint import read_checkpoint, save_checkpoint

FILE_NAME = "search.pth"
TRAINED_TITLES = {
    "scratch": "a small network trained on your images",
    "continued": "a pretrained network adapted to your images",
}
LAYERS = {"last": "last layer", "layers": "several layers", "both": "several layers and the last"}


@dataclass
class Candidate:
    """One way to turn images into features, and what it gave on the probe images."""

    source: str  # as for --init_weight; a trained network's is the name of its folder inside the search's
    kind: str  # "pixels", "download", "given" or "trained"
    size: int
    features: str  # "last", "layers" or "both"
    images_per_sec: float
    mean: Tensor  # of each feature
    scale: Tensor
    kernel: Tensor | None = None  # see few_labels.kernel; None without labels, as is the score
    score: float | None = None
    start: str | None = None  # the source of the frozen network that it was continued from

    @property
    def name(self) -> str:
        """Its key in `Search.chosen`."""
        return "raw pixels" if self.kind == "pixels" else f"{self.source} at {self.size} px, {self.features}"

    @property
    def title(self) -> str:
        """For people."""
        if self.kind == "pixels":
            return self.name
        network = TRAINED_TITLES[self.source] if self.kind == "trained" else self.source
        return f"{network} ({self.size} px, {LAYERS[self.features]})"

    @property
    def width(self) -> int:
        return len(self.mean)


@dataclass(frozen=True)
class Reach:
    """How far a search goes with its machine and its time."""

    larger_download: str | None = None  # to try before the usual ones
    size: int = 224  # the most pixels at which a network is used
    batch: int = 32  # for continuing
    scratch_size: int = 32  # of the small network
    probe_images: int = 2000  # the most labelled images that score the candidates


@dataclass
class Training:
    """A pretraining run in a folder inside the search's."""

    flags: dict[str, Any]  # its plain command
    state: str = "running"  # then "done" or "dropped"


@dataclass
class ScoredModel:
    """An encoder with a head that was fitted on --labels."""

    title: str
    images_per_sec: float  # from the files to the features
    score_name: str
    scores: dict[str, float]  # held out, without a prefix. Empty where no honest score exists
    outcome: str
    headline: str
    findings: list[str]


@dataclass
class Search:
    given: dict[str, Any]  # the flags of the first launch
    seconds: float = 0.0
    inputs: dict[str, Any] = field(default_factory=dict)  # of the image that all candidates start from
    reach: Reach = field(default_factory=Reach)
    views: dict[str, Any] = field(default_factory=dict)  # the flags that were chosen for the data
    probe: dict[str, Any] = field(default_factory=dict)  # the names and labels of the images that are scored
    data: dict[str, Any] = field(default_factory=dict)  # the fingerprint of the training images
    notes: list[str] = field(default_factory=list)  # what was chosen, and why
    candidates: list[Candidate] = field(default_factory=list)
    frozen_done: bool = False
    trainings: dict[str, Training] = field(default_factory=dict)  # by folder
    chosen: dict[str, int] = field(default_factory=dict)  # each part's name, and how often it is repeated
    scores: dict[str, float] = field(default_factory=dict)  # of the result and its baselines
    labels: dict[str, Any] = field(default_factory=dict)  # the fingerprint of --labels
    start_speed: float | None = None  # with --labels: the images a second of the best frozen network
    pool_images: int | None = None  # how many of --data_path there was time to give to the model
    models: list[ScoredModel] = field(default_factory=list)  # the last is the one that the folder stands for
    finished: bool = False

    @property
    def parts(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.name in self.chosen]


def write_search(folder: Path, search: Search) -> None:
    save_checkpoint(dataclasses.asdict(search), folder / FILE_NAME)


def read_search(folder: Path) -> Search | None:
    if not (folder / FILE_NAME).exists():
        return None
    content = read_checkpoint(folder / FILE_NAME)
    del content["format_version"]
    content["given"] = without_retired(content["given"])
    content["candidates"] = [Candidate(**values) for values in content["candidates"]]
    content["trainings"] = {name: Training(**values) for name, values in content["trainings"].items()}
    content["models"] = [ScoredModel(**values) for values in content.get("models", ())]
    scored = len(content["probe"].get("names", ()))  # a search of version 1 has no reach, and keeps these images
    content["reach"] = Reach(**content.get("reach", {"probe_images": scored or Reach.probe_images}))
    return Search(**content)
