"""The format of joined.pth, the encoder that `auto` hands over. It holds all its weights, also downloaded ones."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import torch

from diptych.configs.sections import InputSettings
from diptych.configs.settings import fill, to_plain
from diptych.engine.store.weights.base import Joined, Part, Weights, check_version, known_settings
from diptych.utils.files import atomic_write

log = logging.getLogger("diptych")

FILE_NAME = "joined.pth"
FORMAT_VERSION = 1
_PART_KEYS = ("mean", "scale", "repeats", "adds_last")


def write_joined(path: Path, joined: Joined, best_single: Weights, classifier: dict[str, Any] | None = None) -> None:
    """If the best single network is also a part, its tensors are stored once.

    `classifier` has the `classes`, `head` and `extras` of one that reads the joined features.
    """
    content = {
        "format_version": FORMAT_VERSION,
        "inputs": to_plain(vars(joined.inputs)),
        "parts": [
            {"network": _to_dict(part.weights), **{key: getattr(part, key) for key in _PART_KEYS}}
            for part in joined.parts
        ],
        "best_single": _to_dict(best_single),
        "classifier": classifier or {},
    }
    with atomic_write(path) as file:
        torch.save(content, file)


def is_joined(content: Any) -> bool:
    return isinstance(content, dict) and {"format_version", "parts", "best_single"} <= content.keys()


def read_joined(path: Path, content: dict[str, Any]) -> Weights:
    check_version(path, content["format_version"], FORMAT_VERSION)
    parts = [
        Part(_from_dict(path, part["network"]), **{key: part[key] for key in _PART_KEYS}) for part in content["parts"]
    ]
    joined = Joined(fill(InputSettings, known_settings(content["inputs"])), parts)
    return dataclasses.replace(_from_dict(path, content["best_single"]), joined=joined, **content.get("classifier", {}))


def single_network(weights: Weights, why: str) -> Weights:
    """For where a joined encoder will not do. `why` completes the sentence that says so."""
    if weights.joined is None:
        return weights
    log.info(f"Taking the best single network, {weights.origin}, since {why}.")
    return dataclasses.replace(weights, joined=None, classes=None, head=None, extras={})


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
