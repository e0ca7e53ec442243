"""Reads `hf:NAME`, and folders in transformers' layout. transformers itself is not needed."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from diptych.configs.errors import UserError
from diptych.engine.store.weights import hub
from diptych.engine.store.weights.base import Weights, check_version, known_settings
from diptych.engine.store.weights.files import first_file, read_file
from diptych.models.weights import layouts
from diptych.models.weights.folding import State
from diptych.models.weights.transformers_layout import CONVERTERS, Unsupported, convert_transformers

log = logging.getLogger("diptych")

FOLDER_VERSION = 1  # of the notes that `export` leaves in config.json
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")

Find = Callable[..., Path | None]  # from names of files to the path of one that the model has


def is_transformers_folder(folder: Path) -> bool:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return "model_type" in config and "architecture" not in config  # timm's has the second
    except (OSError, ValueError, TypeError):
        return False


def download_transformers(name: str) -> Weights:
    return _read(f"hf:{name}", hub.Repository(name).find)


def read_transformers_folder(folder: Path) -> Weights:
    return _read(f"{folder} (transformers folder)", lambda *names: first_file(folder, names))


def _read(origin: str, find: Find) -> Weights:
    config = _read_json(find("config.json"))
    kind = config.get("model_type")
    if "architecture" in config:
        raise UserError(f"{origin} is in timm's layout. Give timm:NAME, or download its folder and give the path.")
    if not isinstance(kind, str) or kind not in CONVERTERS:
        found = f"is a model of the type {kind}" if kind else "has no config.json that states a model_type"
        raise UserError(
            f"{origin} {found}. Diptych reads these of transformers' types: {', '.join(CONVERTERS)}. "
            "For another family, give timm's copy as timm:NAME."
        )
    processor = _read_json(find("preprocessor_config.json"))
    tensors = _read_tensors(origin, find)
    try:
        model, backbone = convert_transformers(config, tensors)
        channels = backbone["conv1.weight" if kind == "resnet" else "patch_embed.proj.weight"].shape[1]
        settings = {"model": model, "stem": "standard", "channels": channels}
        settings["input_size"] = _input_size(processor, config)
        settings |= _normalisation(origin, processor, kind, channels)
        settings |= _resizing(processor)
        notes = dict(config.get("diptych", {}))
        check_version(Path(origin), notes.get("format_version", 0), FOLDER_VERSION)
    except Unsupported as reason:
        raise UserError(f"Diptych cannot rebuild {origin}: {reason}. Choose another --init_weight.") from None
    except (LookupError, StopIteration, ValueError, TypeError, RuntimeError) as error:
        raise UserError(
            f"The files of {origin} do not make a whole {kind} model ({error!r}). Save or download it again."
        ) from error
    return Weights(origin, known_settings(settings | notes), backbone)


def _read_json(path: Path | None) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {path} ({error}). Save or download it again.") from error


def _read_tensors(origin: str, find: Find) -> State:
    path = find(*(name + ending for name in WEIGHT_FILES for ending in ("", ".index.json")))
    if path is None:
        raise UserError(f"{origin} has no weights: neither {' nor '.join(WEIGHT_FILES)}. Save or download it again.")
    if path.name in WEIGHT_FILES:
        return layouts.find_tensors(read_file(path))
    tensors: State = {}
    for shard in sorted(set(_read_json(path).get("weight_map", {}).values())):
        if (path := find(shard)) is None:
            raise UserError(f"{origin} lacks {shard}, a part of its weights. Save or download it again.")
        tensors |= layouts.find_tensors(read_file(path))
    return tensors


def _input_size(processor: dict[str, Any], config: dict[str, Any]) -> Any:
    """The size of what the processor hands to the network."""
    size = processor.get("crop_size") if processor.get("do_center_crop", True) else None
    size = size or processor.get("size") or config.get("image_size", 224)
    if isinstance(size, dict):
        return size.get("shortest_edge") or [size["height"], size["width"]]
    return size


def _resizing(processor: dict[str, Any]) -> dict[str, Any]:
    """`resize` and `crop_share`, where the processor states them."""
    size, crop = processor.get("size"), processor.get("crop_size")
    if processor.get("crop_pct"):
        return {"resize": "crop", "crop_share": min(1, processor["crop_pct"])}
    if size and crop and processor.get("do_center_crop", True):
        resized, kept = (min(sides.values()) if isinstance(sides, dict) else sides for sides in (size, crop))
        return {"resize": "crop", "crop_share": min(1, kept / resized)}
    keeps_the_shape = isinstance(size, dict) and "shortest_edge" in size
    return {"resize": "squash"} if size and not keeps_the_shape else {}


def _normalisation(origin: str, processor: dict[str, Any], kind: str, channels: int) -> dict[str, list[float]]:
    """`mean` and `std` for pixels from 0 to 1."""
    mean, std = processor.get("image_mean"), processor.get("image_std")
    if processor.get("do_normalize") is False:
        mean, std = 0.0, 1.0
    elif mean is None or std is None:
        if channels != 3:
            return {}
        mean, std = ([0.5] * 3, [0.5] * 3) if kind == "vit" else (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
        log.info(
            f"{origin} states no normalisation, so its family's is assumed: mean {list(mean)}, std {list(std)}. "
            "--mean and --std set another."
        )
    factor = (processor.get("rescale_factor") or 1 / 255) if processor.get("do_rescale", True) else 1
    white = round(255 * factor, 6)  # the value that the processor gives a white pixel before normalising
    stated = {"mean": mean, "std": std}
    lists = {name: value if isinstance(value, list | tuple) else [value] * channels for name, value in stated.items()}
    return {name: [value / white for value in values] for name, values in lists.items() if len(values) == channels}
