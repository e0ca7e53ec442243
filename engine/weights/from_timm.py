"""Reads `timm:NAME`, and folders in timm's layout."""

import json
from pathlib import Path
from typing import Any

import timm
import torch

from diptych.configs.errors import UserError, suggest
from diptych.engine.weights.base import DownloadFailed, Weights, check_version, known_settings
from diptych.engine.weights.files import read_file
from diptych.models.weights import layouts

TIMM_FOLDER_VERSION = 1


def download_timm(name: str) -> Weights:
    if not timm.is_model(name):
        raise UserError(f"timm has no model '{name}'. {suggest(name, timm.list_pretrained())}")
    tagged = timm.list_pretrained(f"{name.partition('.')[0]}.*")
    if not tagged:
        raise UserError(f"timm has no pretrained weights for '{name}'. For random ones: --model {name}.")
    if "." in name and name not in tagged:
        raise UserError(f"timm has no weights '{name}'. {suggest(name, tagged)}")
    try:
        with torch.random.fork_rng(devices=[]):
            model: Any = timm.create_model(name, pretrained=True, num_classes=0)
    except Exception as error:  # the hub's client has many kinds, and changes them between versions
        raise DownloadFailed(
            f"Could not fetch timm:{name} ({type(error).__name__}: {str(error).strip().partition(chr(10))[0]}). "
            "Without a network, download its folder from the Hugging Face Hub elsewhere and give that folder's path."
        ) from error
    card = model.pretrained_cfg
    return Weights(f"timm:{name}", _timm_settings(card["architecture"], card), dict(model.state_dict()))


def read_timm_folder(folder: Path) -> Weights:
    tensors = layouts.find_tensors(read_file(folder / "model.safetensors"))
    try:
        config = json.loads((folder / "config.json").read_bytes())
        card, ours = config.get("pretrained_cfg", config), config.get("diptych", {})
        check_version(folder, ours.get("format_version", 0), TIMM_FOLDER_VERSION)
        settings = _timm_settings(config["architecture"], card) | known_settings(ours)
        classes = config.get("label_names") if ours else None
        head = layouts.under(f"{card['classifier']}.", tensors) if classes else None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{folder / 'config.json'} is not a timm model's ({error!r}). Give the weights file itself, and --model."
        ) from error
    return Weights(f"{folder} (timm folder)", settings, tensors, classes=classes, head=head)


def _timm_settings(architecture: str, card: dict[str, Any]) -> dict[str, Any]:
    channels, *size = card["input_size"]
    values = {"model": architecture, "stem": "standard", "channels": channels, "input_size": size}
    return known_settings(values | {"mean": card["mean"], "std": card["std"]})
