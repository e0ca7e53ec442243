"""A folder in the Hugging Face Hub's layout, which `timm.create_model("local-dir:...")` opens."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from torch import Tensor

from diptych.engine.export.base import Exportable, same_shapes
from diptych.engine.export.printed import python_lines
from diptych.engine.inference.predictor import Results
from diptych.engine.store.weights.from_timm import RESIZE_OF_CROP_MODE, TIMM_FOLDER_VERSION
from diptych.models.backbones.names import parse_name, without_options
from diptych.models.backbones.options import timm_arguments
from diptych.models.backbones.vit import for_one_size

FOLDER_FILES: tuple[str, ...] = ("config.json", "model.safetensors", "README.md")
JOINS_FEATURES = False
KEEPS_HEAD = "linear"


def is_own(path: Path) -> bool:
    config = json.loads((path / "config.json").read_bytes())
    return "diptych" in config and "architecture" in config


def obstacle(model: Exportable) -> str | None:
    if not timm.is_model(model.architecture):
        return "it has no such architecture"
    if model.stem != "standard":
        return f"its models have no {model.stem} stem"
    if lacking := [key for key in ("act", "stem_width") if key in parse_name(model.name).options]:
        return f"its models have no option {lacking[0]}"
    if "layers" in (arguments := _arguments(model)) and len(arguments["layers"]) != 4:
        return "its ResNets have four stages"
    with torch.device("meta"):
        theirs = timm.create_model(model.architecture, num_classes=0, **arguments)
    return (
        None
        if same_shapes(for_one_size(model.encoder, model.size), theirs)
        else "its model of that name is built differently"
    )


def _arguments(model: Exportable) -> dict[str, Any]:
    arguments = {"in_chans": model.channels} | timm_arguments(parse_name(model.name).options)
    if model.group_norm:
        arguments["norm_layer"] = "groupnorm"
    if getattr(timm.get_pretrained_cfg(model.architecture), "fixed_input_size", False):
        arguments["img_size"] = model.size
    return arguments


def write(model: Exportable, path: Path) -> None:
    arguments = _arguments(model)
    network: Any = timm.create_model(model.architecture, num_classes=len(model.classes), **arguments)
    network.load_state_dict(for_one_size(model.encoder, model.size).state_dict(), strict=model.linear is None)
    if model.linear:  # a few models have two classifiers, or a convolution as one
        for classifier in _as_tuple(network.get_classifier()):
            classifier.load_state_dict(
                {key: value.view_as(classifier.state_dict()[key]) for key, value in model.linear.state_dict().items()}
            )
    config = {
        "architecture": model.architecture,
        "num_classes": len(model.classes),
        **({"label_names": model.classes} if model.classes else {}),
        "model_args": arguments,
        "pretrained_cfg": {
            "input_size": [model.channels, *model.size],
            "fixed_input_size": "img_size" in arguments,
            "interpolation": "bilinear",
            "crop_pct": model.crop_share if model.resize == "crop" else 1.0,
            "crop_mode": next(mode for mode, resize in RESIZE_OF_CROP_MODE.items() if resize == model.resize),
            "mean": model.mean,
            "std": model.std,
            "num_classes": len(model.classes),
            "first_conv": network.pretrained_cfg.get("first_conv"),
            "classifier": network.pretrained_cfg.get("classifier"),
        },
        "diptych": {
            "format_version": TIMM_FOLDER_VERSION,
            "model": without_options(model.name, "grid", "resize"),  # the positions are now those of this size
            "pixel_range": model.pixel_range,
            "features": model.features,
        },
    }
    path.mkdir()
    state = {key: value.contiguous() for key, value in network.state_dict().items()}
    (path / "model.safetensors").write_bytes(safetensors.torch.save(state))
    (path / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    (path / "README.md").write_text(_model_card(model), encoding="utf-8")


def _as_tuple(layers: Any) -> tuple[Any, ...]:
    return layers if isinstance(layers, tuple) else (layers,)


def _model_card(model: Exportable) -> str:
    task = "image-classification" if model.linear else "image-feature-extraction"
    result = f"logits for the {len(model.classes)} classes in `config.json`" if model.linear else "one vector an image"
    parameters = sum(parameter.numel() for parameter in model.encoder.parameters())
    return f"""---
library_name: timm
pipeline_tag: {task}
tags: [timm, {task}]
---
# {model.name}

Exported by Diptych{f" from a `{model.method}` run" if model.method else ""}.

- Backbone: {parameters / 1e6:.1f} million parameters, {model.encoder.feature_width} features.
- Input: {model.preprocessing()}
- Output: {result}.

```python
{usage(model, Path("path/to/this/folder"))}
```
"""


def open_written(model: Exportable, path: Path) -> Callable[[Tensor], Results]:
    forms: dict[str, dict[str, Any]] = {"features": {"num_classes": 0}} | ({"logits": {}} if model.linear else {})
    networks = {name: timm.create_model(f"local-dir:{path}", pretrained=True, **form) for name, form in forms.items()}
    return lambda images_bchw: {name: network.eval()(images_bchw) for name, network in networks.items()}


def usage(model: Exportable, path: Path) -> str:
    lines = ["import timm", f"model = timm.create_model({f'local-dir:{path}'!r}, pretrained=True).eval()"]
    if model.resize != "pad":  # timm's transform would pad with the mean colour, and the model has learned on black
        lines.append(
            "transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))  # only near ours"
        )
    return "\n".join([*lines, python_lines(model, as_tensor=True)])
