"""What an export target is given, and what it must offer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from diptych.models.backbones.description import Description, describe

METADATA_BYTES = 4 << 20


@dataclass(frozen=True)
class Model:
    name: str
    encoder: nn.Module  # plain, in evaluation mode
    head: nn.Linear | None
    classes: list[str]
    stem: str
    channels: int
    size: tuple[int, int]
    mean: list[float]
    std: list[float]
    pixel_range: tuple[float, float] | None
    method: str | None
    features: str = "last"  # only ONNX can hold "layers"; the other formats hold the backbone
    resize: str = "crop"
    crop_share: float = 1.0
    decoder: nn.Module | None = None  # a segmenter's, in the place of `head`
    mask_values: list[int] | None = None  # of its classes, unless they are colours
    with_preprocessing: bool = False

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
        scale = "" if self.pixel_range is None else " (deeper than 8 bits: from {:g} to {:g})".format(*self.pixel_range)
        return (
            f"{self.channels} x {self.size[0]} x {self.size[1]} by {self.resize}{', RGB' * (self.channels == 3)}, "
            f"scaled to 0-1{scale}, "
            f"less mean {[round(x, 5) for x in self.mean]}, over std {[round(x, 5) for x in self.std]}."
        )


class Target(Protocol):
    FOLDER_FILES: tuple[str, ...]  # what it writes into a folder; none if it writes one file
    KEEPS_HEAD: bool  # a classifier's
    JOINS_FEATURES: bool  # whether it can give more than the last layer's

    def is_own(self, path: Path) -> bool:
        """Whether this is an earlier export."""

    def obstacle(self, model: Model) -> str | None:
        """Why this target cannot hold the model, if it cannot."""

    def write(self, model: Model, path: Path) -> None: ...

    def outputs(self, model: Model, path: Path, images_bchw: Tensor) -> list[Tensor]:
        """Features, then logits if there is a head, computed from the written file as its user would."""

    def usage(self, model: Model, path: Path) -> str:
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
