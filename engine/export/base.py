"""What an export target is given, and what it must offer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torch import Tensor, nn

from diptych.models.backbones.description import Description, describe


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

    def preprocessing(self) -> str:
        scale = "" if self.pixel_range is None else " (deeper than 8 bits: from {:g} to {:g})".format(*self.pixel_range)
        return (
            f"{self.channels} x {self.size[0]} x {self.size[1]}{', RGB' * (self.channels == 3)}, scaled to 0-1{scale}, "
            f"less mean {[round(x, 5) for x in self.mean]}, over std {[round(x, 5) for x in self.std]}."
        )


class Target(Protocol):
    IS_FOLDER: bool
    KEEPS_HEAD: bool

    def obstacle(self, model: Model) -> str | None:
        """Why this target cannot hold the model, if it cannot."""

    def write(self, model: Model, path: Path) -> None: ...

    def outputs(self, model: Model, path: Path, images_bchw: Tensor) -> list[Tensor]:
        """Features, then logits if there is a head, computed from the written file as its user would."""

    def usage(self, model: Model, path: Path) -> str:
        """The lines that load it."""


def same_shapes(ours: nn.Module, theirs: nn.Module) -> bool:
    ours_shapes, their_shapes = ({k: v.shape for k, v in module.state_dict().items()} for module in (ours, theirs))
    return ours_shapes == their_shapes
