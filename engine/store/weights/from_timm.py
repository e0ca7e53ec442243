"""Reads `timm:NAME`, and folders in timm's layout."""

import json
from pathlib import Path
from typing import Any

import timm
import torch

from diptych.configs.errors import UserError, suggest
from diptych.engine.store.weights import hub
from diptych.engine.store.weights.base import Weights, check_version, known_settings
from diptych.engine.store.weights.files import read_file
from diptych.models.backbones.names import options_of
from diptych.models.backbones.options import with_options
from diptych.models.weights import layouts

TIMM_FOLDER_VERSION = 1
RESIZE_OF_CROP_MODE = {"center": "crop", "squash": "squash", "border": "pad"}


def download_timm(name: str) -> Weights:
    if not timm.is_model(name):
        raise UserError(f"timm has no model '{name}'. {suggest(name, timm.list_pretrained())}")
    tagged = timm.list_pretrained(f"{name.partition('.')[0]}.*")
    if not tagged:
        raise UserError(f"timm has no pretrained weights for '{name}'. For random ones: --model {name}.")
    if "." in name and name not in tagged:
        raise UserError(f"timm has no weights '{name}'. {suggest(name, tagged)}")
    source = _fetch_first(name)
    try:
        with torch.random.fork_rng(devices=[]):
            model: Any = timm.create_model(name, pretrained=True, num_classes=0, pretrained_cfg_overlay=source)
    except Exception as error:  # timm's own download has many kinds
        raise hub.download_failed(f"timm:{name}", error) from error
    card = model.pretrained_cfg
    return Weights(f"timm:{name}", _timm_settings(card["architecture"], card), dict(model.state_dict()))


def _fetch_first(name: str) -> dict[str, Any]:
    """Points timm at a local file, since its own download asks the Hub every time and is slow to give up."""
    card = timm.get_pretrained_cfg(name)
    if card is None or card.file or not card.hf_hub_id or card.hf_hub_filename:
        return {}
    cached = hub.cached(card.hf_hub_id, "model.safetensors") or hub.cached(card.hf_hub_id, "pytorch_model.bin")
    path = cached or hub.fetch(card.hf_hub_id, "model.safetensors")
    return {"file": str(path), "custom_load": False} if path else {}


def read_timm_folder(folder: Path) -> Weights:
    tensors = layouts.find_tensors(read_file(folder / "model.safetensors"))
    try:
        config = json.loads((folder / "config.json").read_bytes())
        card, ours = config.get("pretrained_cfg", config), config.get("diptych", {})
        check_version(folder, ours.get("format_version", 0), TIMM_FOLDER_VERSION)
        settings = _timm_settings(_model_name(config), card) | known_settings(ours)
        classes = config.get("label_names") if ours else None
        head = layouts.under(f"{card['classifier']}.", tensors) if classes else None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{folder / 'config.json'} is not a timm model's ({error!r}). Give the weights file itself, and --model."
        ) from error
    return Weights(
        f"{folder} (timm folder)", settings, tensors, task="classes" if head else None, classes=classes, head=head
    )


def _model_name(config: dict[str, Any]) -> str:
    """A folder may change its architecture's arguments, and some of those, like the heads, show in no shape."""
    arguments = config.get("model_args", {})
    name = config["architecture"]
    return with_options(name, {key: value for key, value in arguments.items() if key in options_of(name)})


def _timm_settings(architecture: str, card: dict[str, Any]) -> dict[str, Any]:
    channels, *size = card["input_size"]
    values = {"model": architecture, "stem": "standard", "channels": channels, "input_size": size}
    if card.get("crop_mode") in RESIZE_OF_CROP_MODE:
        values["resize"] = RESIZE_OF_CROP_MODE[card["crop_mode"]]
    if (card.get("crop_pct") or 1) < 1:
        values["crop_share"] = card["crop_pct"]
    return known_settings(values | {"mean": card["mean"], "std": card["std"]})
