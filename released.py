"""For scripts that build a `Config` and hand it to the evaluation loop or the weights (see `checkout.MOVED`).

Diptych itself uses none of this.
"""

from typing import Any

from diptych.configs.sections import ComputeSettings, InputSettings
from diptych.configs.settings import FLAGS, Asked, fill, to_plain
from diptych.data.pixels import PixelFormat
from diptych.engine import weights
from diptych.engine.evaluation import evaluator


class Config(Asked):
    """Every flag as an attribute, with None for one that is still to be fitted."""

    def __init__(self, **values: Any) -> None:
        super().__init__(values)

    def __getattr__(self, name: str) -> Any:
        if name not in FLAGS:
            raise AttributeError(name)
        return self.or_default(name)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Config":
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        return to_plain({name: self.or_default(name) for name in FLAGS})

    def replace(self, **changes: Any) -> "Config":
        return Config(**{**self, **changes})


class Evaluator(evaluator.Evaluator):
    def __init__(self, config: Config, pixel_format: PixelFormat, batch_size: int | None = None) -> None:
        pixels = {"channels": pixel_format.channels, "pixel_range": pixel_format.value_range}
        super().__init__(fill(InputSettings, {**config, **pixels}), config.section(ComputeSettings), batch_size)


def apply_settings(config: Config, found: weights.Weights) -> Config:
    return Config(**weights.apply_settings(config, found))


def need(value: Any) -> Any:
    if value is None:
        raise ValueError("this setting is unset")
    return value
