"""What an export target is given, and what it must offer."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from diptych.engine.inference.heads import FeatureHead, Head
from diptych.engine.inference.predictor import Results
from diptych.models.backbones.description import Description, describe

METADATA_BYTES = 4 << 20


@dataclass(frozen=True)
class Exportable:
    """A model as the exports take it: a plain network, with its preprocessing spelled out."""

    name: str
    encoder: nn.Module  # plain, in evaluation mode
    head: Head | None
    stem: str
    channels: int
    size: tuple[int, int]
    mean: list[float]
    std: list[float]
    pixel_range: tuple[float, ...] | None
    method: str | None
    features: str = "last"  # only ONNX can hold "layers"; the other formats hold the backbone
    resize: str = "crop"
    crop_share: float = 1.0
    with_preprocessing: bool = False

    @property
    def classes(self) -> list[str]:
        return self.head.classes if self.head is not None else []

    @property
    def linear(self) -> nn.Linear | None:
        """The head, for the libraries that hold no other kind."""
        return self.head.as_linear() if isinstance(self.head, FeatureHead) else None

    @property
    def range_ends(self) -> tuple[list[float], list[float]]:
        """The values of a deep image that become 0, and 1: one for all bands, or one for each."""
        assert self.pixel_range
        return list(self.pixel_range[::2]), list(self.pixel_range[1::2])

    @property
    def description(self) -> Description:
        return describe(self.name, self.stem)

    @property
    def architecture(self) -> str:
        """The name in other libraries, where GroupNorm is an argument."""
        return self.description.architecture

    @property
    def group_norm(self) -> bool:
        return self.description.group_norm

    def notes(self) -> dict[str, Any]:
        """What every export carries: how to prepare an image, and what the outputs mean."""
        reading = {"pixel_range": self.pixel_range, "resize": self.resize, "crop_share": self.crop_share}
        return {"input_size": list(self.size), "mean": self.mean, "std": self.std, **reading, "classes": self.classes}

    def preprocessing(self) -> str:
        scale = "" if self.pixel_range is None else " (deeper than 8 bits: from {} to {})".format(*self.range_ends)
        return (
            f"{self.channels} x {self.size[0]} x {self.size[1]} by {self.resize}{', RGB' * (self.channels == 3)}, "
            f"scaled to 0-1{scale}, "
            f"less mean {[round(x, 5) for x in self.mean]}, over std {[round(x, 5) for x in self.std]}."
        )


class Target(Protocol):
    FOLDER_FILES: tuple[str, ...]  # what it writes into a folder; none if it writes one file
    KEEPS_HEAD: str  # "any", "linear" or "none"
    JOINS_FEATURES: bool  # whether it can give more than the last layer's

    def is_own(self, path: Path) -> bool:
        """Whether this is an earlier export."""

    def obstacle(self, model: Exportable) -> str | None:
        """Why this target cannot hold the model, if it cannot."""

    def write(self, model: Exportable, path: Path) -> None: ...

    def open_written(self, model: Exportable, path: Path) -> Callable[[Tensor], Results]:
        """The written file, opened as its user would. It gives `features`, and the outputs of a head that it keeps."""

    def usage(self, model: Exportable, path: Path) -> str:
        """The lines that load it."""


def holds_bytes(path: Path, mark: bytes) -> bool:
    """Whether a file has this near either end, where formats keep their metadata."""
    with path.open("rb") as file:
        start = file.read(METADATA_BYTES)
        file.seek(max(0, path.stat().st_size - METADATA_BYTES))
        return mark in start or mark in file.read()


def same_shapes(ours: nn.Module, theirs: nn.Module) -> bool:
    ours_shapes, their_shapes = ({k: v.shape for k, v in module.state_dict().items()} for module in (ours, theirs))
    return ours_shapes == their_shapes
