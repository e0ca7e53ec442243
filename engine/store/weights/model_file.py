"""Saving and loading a model. It is stored in one of two forms, and holds all its weights, also downloaded ones.

One network has the form of best.pth (`SavedModel`). Several joined ones have that of `auto`'s joined.pth.
"""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import torch

from diptych.configs.sections import InputSettings
from diptych.configs.settings import fill, to_plain
from diptych.engine.store.run.checkpoint import SavedModel, as_saved_model, save_checkpoint
from diptych.engine.store.weights.base import Joined, Part, Weights, check_version, known_settings
from diptych.models.backbones.names import parse_name
from diptych.models.layers.low_rank import merged
from diptych.models.weights import layouts
from diptych.utils.files import atomic_write

log = logging.getLogger("diptych")

JOINED = "joined.pth"
JOINED_VERSION = 1
_PART_KEYS = ("mean", "scale", "repeats", "adds_last")
_HEAD_KEYS = ("task", "classes", "head", "extras")


def write_model(path: Path, weights: Weights) -> None:
    """The settings of `weights` must be complete, and their tensors those of the network itself."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if weights.joined:
        _write_joined(path, weights, weights.joined)
        return
    parts = {"encoder": weights.backbone or {}, "head": weights.head or {}}
    module = {f"{part}.{key}": value for part, state in parts.items() for key, value in state.items()}
    args = to_plain({"method": weights.method, **weights.settings})
    saved = SavedModel(args=args, module=module, task=weights.task, classes=weights.classes, extras=weights.extras)
    save_checkpoint(saved.to_dict(), path)


def read_model(path: Path, content: Any) -> Weights | None:
    """None if the content of this file is another trainer's."""
    if isinstance(content, dict) and {"format_version", "parts", "best_single"} <= content.keys():
        return _read_joined(path, content)
    saved = as_saved_model(content, path)
    return _read_single(path, saved) if saved else None


def _read_single(path: Path, saved: SavedModel) -> Weights:
    settings = known_settings(saved.args)
    backbone = layouts.under(layouts.SPARK_PREFIX, saved.module) or layouts.under("encoder.", saved.module)
    head = layouts.under("head.", saved.module) if saved.task else None
    if head and "temperature" in saved.extras:
        head = {key: value / saved.extras["temperature"] for key, value in head.items()}
    return Weights(
        str(path),
        settings,
        backbone=merged(backbone),
        module=saved.module,
        method=saved.args.get("method"),
        task=saved.task,
        classes=saved.classes,
        head=head,
        extras=saved.extras,
        standardized=parse_name(settings["model"]).standardized,
    )


def _write_joined(path: Path, weights: Weights, joined: Joined) -> None:
    """If the best single network is also a part, its tensors are stored once."""
    content = {
        "format_version": JOINED_VERSION,
        "inputs": to_plain(vars(joined.inputs)),
        "parts": [
            {"network": _to_dict(part.weights), **{key: getattr(part, key) for key in _PART_KEYS}}
            for part in joined.parts
        ],
        "best_single": _to_dict(weights),
        "classifier": {key: getattr(weights, key) for key in _HEAD_KEYS} if weights.head else {},
    }
    with atomic_write(path) as file:
        torch.save(content, file)


def _read_joined(path: Path, content: dict[str, Any]) -> Weights:
    check_version(path, content["format_version"], JOINED_VERSION)
    parts = [
        Part(_from_dict(path, part["network"]), **{key: part[key] for key in _PART_KEYS}) for part in content["parts"]
    ]
    joined = Joined(fill(InputSettings, known_settings(content["inputs"])), parts)
    head = {"task": "classes", **content["classifier"]} if content.get("classifier") else {}
    return dataclasses.replace(_from_dict(path, content["best_single"]), joined=joined, **head)


def single_network(weights: Weights, why: str) -> Weights:
    """For where a joined encoder will not do. `why` completes the sentence that says so."""
    if weights.joined is None:
        return weights
    log.info(f"Taking the best single network, {weights.origin}, since {why}.")
    return dataclasses.replace(weights, joined=None, task=None, classes=None, head=None, extras={})


def _to_dict(weights: Weights) -> dict[str, Any]:
    return {
        "name": weights.origin,
        "settings": to_plain(weights.settings),
        "standardized": weights.standardized,
        "backbone": weights.backbone,
    }


def _from_dict(path: Path, network: dict[str, Any]) -> Weights:
    settings = known_settings(network["settings"])
    return Weights(f"{network['name']} in {path}", settings, network["backbone"], standardized=network["standardized"])
