"""A folder that transformers' `AutoModel.from_pretrained` opens, with a processor. It holds the backbone alone."""

import contextlib
import importlib.util
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from diptych.configs.errors import UserError
from diptych.engine.export.base import Exportable
from diptych.engine.export.printed import python_lines
from diptych.engine.inference.predictor import Results
from diptych.engine.store.weights.from_transformers import FOLDER_VERSION
from diptych.models.backbones.vit import for_one_size
from diptych.models.weights.to_transformers_layout import transformers_config, transformers_tensors
from diptych.models.weights.transformers_layout import Unsupported

FOLDER_FILES: tuple[str, ...] = ("config.json", "model.safetensors", "preprocessor_config.json")
JOINS_FEATURES = False
KEEPS_HEAD = "none"
BILINEAR = 2  # Pillow's number for it


def is_own(path: Path) -> bool:
    config = json.loads((path / "config.json").read_bytes())
    return "diptych" in config and "model_type" in config


def obstacle(model: Exportable) -> str | None:
    try:
        transformers_config(_encoder(model))
    except Unsupported as reason:
        return str(reason)
    return None


def _encoder(model: Exportable) -> Any:
    """transformers' DINOv2 resizes its positions for each input as ours does. Its ViT takes one size."""
    return model.encoder if "dinov2" in model.architecture else for_one_size(model.encoder, model.size)


@contextlib.contextmanager
def _transformers() -> Iterator[Any]:
    """The library, without its progress bars."""
    if importlib.util.find_spec("transformers") is None:
        raise UserError("This export needs transformers. Install it with: pip install transformers")
    import transformers

    showed_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        if showed_bars:
            transformers.logging.enable_progress_bar()


def write(model: Exportable, path: Path) -> None:
    encoder = _encoder(model)
    config = transformers_config(encoder)
    notes = {"format_version": FOLDER_VERSION, **model.notes()}
    with _transformers() as transformers:
        network = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**config, diptych=notes))
        network.load_state_dict(transformers_tensors(config, encoder.state_dict(), network.state_dict()))
        network.save_pretrained(path, max_shard_size="1000GB")
    if _has_processor(model):
        (path / "preprocessor_config.json").write_text(json.dumps(_processor(model), indent=2) + "\n", encoding="utf-8")


def _has_processor(model: Exportable) -> bool:
    """A processor cannot pad, crop to an oblong or scale deep images. One that did otherwise would mislead."""
    fits = model.resize == "squash" or (model.resize == "crop" and model.size[0] == model.size[1])
    return fits and model.pixel_range is None


def _processor(model: Exportable) -> dict[str, Any]:
    whole = {"height": model.size[0], "width": model.size[1]}
    crops = model.resize != "squash"
    return {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": model.channels == 3,
        "size": {"shortest_edge": round(max(model.size) / model.crop_share)} if crops else whole,
        "resample": BILINEAR,
        "do_center_crop": crops,
        "crop_size": whole,
        "image_mean": model.mean,
        "image_std": model.std,
    }


def open_written(model: Exportable, path: Path) -> Callable[[Tensor], Results]:
    with _transformers() as transformers:
        network = transformers.AutoModel.from_pretrained(path).eval()

    def run(images_bchw: Tensor) -> Results:
        result = network(pixel_values=images_bchw)
        is_vit = model.description.family == "vit"
        return {"features": result.last_hidden_state[:, 0] if is_vit else result.pooler_output.flatten(1)}

    return run


def usage(model: Exportable, path: Path) -> str:
    vector = "last_hidden_state[:, 0]" if model.description.family == "vit" else "pooler_output.flatten(1)"
    lines = ["import PIL.Image, transformers", f"model = transformers.AutoModel.from_pretrained({str(path)!r})"]
    if _has_processor(model):
        lines += [
            f"processor = transformers.AutoImageProcessor.from_pretrained({str(path)!r})  # only near ours",
            f"image = PIL.Image.new({'RGB' if model.channels == 3 else 'L'!r}, (300, 200))  # or PIL.Image.open(...)",
            f"features = model(**processor(image, return_tensors='pt')).{vector}",
        ]
    return "\n".join([*lines, python_lines(model, as_tensor=True), f"# features = model(preprocess(path)).{vector}"])
