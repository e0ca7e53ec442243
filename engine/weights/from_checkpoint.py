"""Reads a file that another trainer wrote, or a bare state dict."""

from pathlib import Path
from typing import Any

from diptych.engine.weights.base import Weights, known_settings
from diptych.engine.weights.from_run import settings_of_run
from diptych.models.weights import layouts
from diptych.models.weights.folding import State


def read_foreign_checkpoint(path: Path, content: dict[str, Any], tensors: State) -> Weights:
    backbone, layout = layouts.find_backbone(tensors)
    if settings := settings_of_run(path, backbone):
        return Weights(str(path), settings, backbone)
    settings = layouts.infer_architecture(backbone)
    is_spark = layout == "SparK"
    if is_spark and isinstance(content.get("input_size"), int):
        settings |= known_settings({"input_size": content["input_size"]})
    origin = f"{path} ({layout} layout)"
    return Weights(
        origin, settings, backbone, tensors if is_spark else None, "spark" if is_spark else None, inferred=True
    )
