"""Tells what kind of thing W is, and hands it to the reader for that kind."""

import dataclasses
from pathlib import Path

from diptych.configs.errors import UserError
from diptych.engine.store.weights.base import Weights
from diptych.engine.store.weights.files import RUN_FILES, read_file
from diptych.engine.store.weights.from_checkpoint import read_foreign_checkpoint
from diptych.engine.store.weights.from_timm import download_timm, is_timm_folder, read_timm_folder
from diptych.engine.store.weights.from_transformers import (
    WEIGHT_FILES,
    download_transformers,
    is_transformers_folder,
    read_transformers_folder,
)
from diptych.engine.store.weights.model_file import read_model
from diptych.models.backbones.names import standardized_name


def read_weights(spec: str) -> Weights:
    if spec == "random":
        return Weights("random weights")
    if spec.startswith("timm:"):
        weights = download_timm(spec.removeprefix("timm:"))
    elif spec.startswith("hf:"):
        weights = download_transformers(spec.removeprefix("hf:"))
    else:
        weights = _from_path(Path(spec.removeprefix("ws:")).expanduser())
    if spec.startswith("ws:") and weights.inferred:
        model = "model" in weights.settings and standardized_name(weights.settings["model"])
        if not model:
            raise UserError(f"ws: is for ResNets, and {weights.origin} holds none. Leave it out.")
        weights = dataclasses.replace(weights, settings=weights.settings | {"model": model}, standardized=True)
    for key, value in (weights.backbone or {}).items():
        if value.is_floating_point() and not value.isfinite().all():
            raise UserError(f"{weights.origin} has NaN or infinite values in {key}. Use an earlier checkpoint.")
    return weights


def _from_path(path: Path) -> Weights:
    if is_transformers_folder(path):
        return read_transformers_folder(path)
    if path.name in WEIGHT_FILES and is_transformers_folder(path.parent):
        return read_transformers_folder(path.parent)
    if is_timm_folder(path):
        return read_timm_folder(path)
    if path.is_dir():
        found = next((path / name for name in RUN_FILES if (path / name).is_file()), None)
        if found is None and (path / "search.pth").exists():
            raise UserError(f"The search in {path} is not finished. Run its `auto` command again to continue it.")
        if found is None:
            raise UserError(
                f"{path} holds no weights: it is no run folder with a checkpoint, and no model in timm's or "
                "transformers' layout."
            )
        path = found
    choice = None
    if not path.exists() and "#" in path.name:  # FILE#PREFIX takes one of the networks in a file
        name, _, choice = path.name.rpartition("#")
        path = path.parent / name
    if not path.is_file():
        raise UserError(
            f"--init_weight {path} does not exist. Give a run folder, a file of weights, hf:NAME, timm:NAME or random."
        )
    content = read_file(path)
    if choice is None and (own := read_model(path, content)):
        return own
    return read_foreign_checkpoint(path, content, choice)
