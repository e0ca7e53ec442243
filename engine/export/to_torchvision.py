"""A bare state dict that torchvision's model of the same name loads strictly."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor, nn

from diptych.engine.export.base import Exportable, holds_bytes, same_shapes
from diptych.engine.export.printed import python_lines
from diptych.engine.inference.predictor import Results

FOLDER_FILES: tuple[str, ...] = ()
JOINS_FEATURES = False
KEEPS_HEAD = "linear"
MARK = "exported by Diptych"


def is_own(path: Path) -> bool:
    return holds_bytes(path, MARK.encode())


def obstacle(model: Exportable) -> str | None:
    if model.architecture not in torchvision.models.list_models(torchvision.models):
        return "it has no such architecture"
    if model.stem != "standard" or model.channels != 3:
        return (
            f"its models have the standard stem and 3 channels, and this one a {model.stem} stem and {model.channels}"
        )
    if model.architecture.startswith("squeezenet"):
        return "its SqueezeNet pools inside the classifier"
    if not same_shapes(model.encoder, _headless(model)[0]):
        return "its model of that name is built differently"
    return None


def _options(model: Exportable) -> dict[str, Any]:
    if model.architecture in ("googlenet", "inception_v3"):
        return {"aux_logits": False, "init_weights": False}
    return {"image_size": model.size[0]} if model.architecture.startswith("vit_") else {}


def _headless(model: Exportable) -> tuple[nn.Module, str]:
    """torchvision's network with its last linear layer cut off, and that layer's name."""
    options = {"norm_layer": partial(nn.GroupNorm, 32)} if model.group_norm else _options(model)
    network = torchvision.models.get_model(model.architecture, **options)
    head = [name for name, layer in network.named_modules() if isinstance(layer, nn.Linear)][-1]
    network.set_submodule(head, nn.Identity())
    return network.eval(), head


def write(model: Exportable, path: Path) -> None:
    network, head = _headless(model)
    network.load_state_dict(model.encoder.state_dict())
    network.set_submodule(head, model.linear or nn.Identity())
    state: Any = network.state_dict()
    state._metadata[MARK] = model.notes()  # beside the layers' versions, where loading passes over it
    with path.open("wb") as file:
        torch.save(state, file)


def open_written(model: Exportable, path: Path) -> Callable[[Tensor], Results]:
    network, head = _headless(model)
    last = nn.Linear(model.linear.in_features, len(model.classes)) if model.linear else nn.Identity()
    network.set_submodule(head, last)
    network.load_state_dict(torch.load(path, weights_only=True))
    network.set_submodule(head, nn.Identity())

    def run(images_bchw: Tensor) -> Results:
        features_bd = network(images_bchw)
        return {"features": features_bd} | ({"logits": last(features_bd)} if model.linear else {})

    return run


def usage(model: Exportable, path: Path) -> str:
    options = ", ".join(f"{name}={value}" for name, value in _options(model).items())
    if model.group_norm:
        options = "norm_layer=lambda width: torch.nn.GroupNorm(32, width)"
    last = f"Linear({model.linear.in_features}, {len(model.classes)})" if model.linear else "Identity()"
    lines = [
        "import torch, torchvision",
        f"model = torchvision.models.{model.architecture}({options})",
        f"model.set_submodule({_headless(model)[1]!r}, torch.nn.{last})",
        f"model.load_state_dict(torch.load({str(path)!r}))",
        "model.eval()",
    ]
    return "\n".join([*lines, python_lines(model, as_tensor=True)])
