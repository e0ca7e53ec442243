"""Reads `timm:NAME`, and folders in timm's layout."""

import functools
import json
from pathlib import Path
from typing import Any

import timm
import torch

from diptych.configs.errors import UserError, suggest
from diptych.engine.store.weights import hub
from diptych.engine.store.weights.base import Weights, check_version, known_settings
from diptych.engine.store.weights.files import first_file, read_file
from diptych.models.backbones.names import options_of
from diptych.models.backbones.options import with_options
from diptych.models.weights import layouts

TIMM_FOLDER_VERSION = 1
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "pytorch_model.pth", "model.pth")  # in timm's order
# Arguments that leave a backbone's features as they are, or that become settings of the input.
_HARMLESS_ARGUMENTS = ("num_classes", "in_chans", "img_size", "dynamic_img_size", "strict_img_size", "zero_init_last")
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
    path = hub.Repository(card.hf_hub_id).find("model.safetensors", "pytorch_model.bin")
    return {"file": str(path), "custom_load": False} if path else {}


def is_timm_folder(folder: Path) -> bool:
    return (folder / "config.json").is_file() and first_file(folder, WEIGHT_FILES) is not None


def read_timm_folder(folder: Path) -> Weights:
    weights_file = first_file(folder, WEIGHT_FILES)
    assert weights_file is not None
    tensors = layouts.find_tensors(read_file(weights_file))
    try:
        config = json.loads((folder / "config.json").read_bytes())
        card, ours = config.get("pretrained_cfg", config), config.get("diptych", {})
        check_version(folder, ours.get("format_version", 0), TIMM_FOLDER_VERSION)
        arguments = config.get("model_args") or {}
        model = ours.get("model") or _model_name(folder, config["architecture"], arguments)
        card = card | {"input_size": _input_shape(card, arguments)}
        settings = _timm_settings(model, card) | known_settings(ours)
        classes = config.get("label_names") if ours else None
        head = layouts.under(f"{card['classifier']}.", tensors) if classes else None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{folder / 'config.json'} is not a timm model's ({error!r}). Give the weights file itself, and --model."
        ) from error
    return Weights(
        f"{folder} (timm folder)", settings, tensors, task="classes" if head else None, classes=classes, head=head
    )


def _model_name(folder: Path, architecture: str, arguments: dict[str, Any]) -> str:
    """A folder may change its architecture's arguments, and some of those, like the heads, show in no shape."""
    given = {key: value for key, value in arguments.items() if key not in _HARMLESS_ARGUMENTS and "drop_" not in key}
    options = {key: value for key, value in given.items() if key in options_of(architecture) and value is not None}
    options.pop("global_pool", None)  # timm always states it, also where it is the architecture's own
    others = {key: value for key, value in given.items() if key not in options and (key, value) != ("global_pool", "")}
    usual = _layers(architecture, options) if others else None
    changed = [key for key, value in others.items() if _layers(architecture, options | {key: value}) != usual]
    if "global_pool" in changed and "global_pool" in options_of(architecture):
        options["global_pool"] = given["global_pool"]
        changed.remove("global_pool")
    if changed:
        raise UserError(
            f"{folder / 'config.json'} changes {architecture} by the model_args {', '.join(changed)}, which Diptych "
            "cannot build. Choose another --init_weight, or remove them there if the features do not depend on them."
        )
    return with_options(architecture, options)


def _layers(architecture: str, arguments: dict[str, Any]) -> list[Any]:
    """Each layer's type, settings and shapes. They tell whether an argument only repeats a default."""
    build = functools.partial(timm.create_model, architecture, num_classes=0, **arguments)
    try:
        with torch.device("meta"):
            network = build()
    except RuntimeError:  # a few constructors compute with their tensors
        with torch.random.fork_rng(devices=[]):
            network = build()
    layers: list[Any] = [(key, tensor.shape) for key, tensor in network.state_dict().items()]
    for layer in network.modules():
        settings = {key: value for key, value in vars(layer).items() if isinstance(value, int | float | str | tuple)}
        layers.append((type(layer), settings))
    return layers


def _input_shape(card: dict[str, Any], arguments: dict[str, Any]) -> list[int]:
    """Older versions of timm leave the original model's in the card."""
    channels, *size = card["input_size"]
    size = arguments.get("img_size") or size
    return [arguments.get("in_chans") or channels, *([size, size] if isinstance(size, int) else size)]


def _timm_settings(architecture: str, card: dict[str, Any]) -> dict[str, Any]:
    channels, *size = card["input_size"]
    values = {"model": architecture, "stem": "standard", "channels": channels, "input_size": size}
    if card.get("crop_mode") in RESIZE_OF_CROP_MODE:
        values["resize"] = RESIZE_OF_CROP_MODE[card["crop_mode"]]
    if (card.get("crop_pct") or 1) < 1:
        values["crop_share"] = card["crop_pct"]
    return known_settings(values | {name: card[name] for name in ("mean", "std") if len(card[name]) in (1, channels)})
