"""A pickle of numpy arrays under the names of detectron2's ResNet."""

import itertools
import json
import pickle
import re
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from diptych.engine.export.base import Exportable, holds_bytes
from diptych.engine.inference.predictor import Results
from diptych.models.backbones.names import parse_name

FOLDER_FILES: tuple[str, ...] = ()
JOINS_FEATURES = False
KEEPS_HEAD = "none"
DEPTHS = {f"resnet{depth}": depth for depth in (18, 34, 50, 101, 152)}


def is_own(path: Path) -> bool:
    return holds_bytes(path, b"__author__\x94\x8c\x07Diptych")


def obstacle(model: Exportable) -> str | None:
    if model.architecture not in DEPTHS or parse_name(model.name).options:
        return f"it reads only {', '.join(DEPTHS)}"
    if model.stem != "standard" or model.channels != 3:
        return f"its ResNet has the standard stem and 3 channels, and this one a {model.stem} stem and {model.channels}"
    return None


def _rename(key: str) -> str:
    key = re.sub(r"^layer(\d)", lambda stage: f"res{int(stage[1]) + 1}", key) if "layer" in key else f"stem.{key}"
    key = re.sub(r"bn(\d)", r"conv\1.norm", key)
    return key.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm")


def write(model: Exportable, path: Path) -> None:
    state = model.encoder.state_dict()
    arrays = {_rename(key): value.numpy() for key, value in state.items() if "num_batches_tracked" not in key}
    content = {"model": arrays, "__author__": "Diptych", "matching_heuristics": True, "diptych": model.notes()}
    path.write_bytes(pickle.dumps(content, protocol=4))


def open_written(model: Exportable, path: Path) -> Callable[[Tensor], Results]:
    return lambda images_bchw: {"features": _features(model, path, images_bchw)}


def _features(model: Exportable, path: Path, images_bchw: Tensor) -> Tensor:
    """detectron2 is not on PyPI, so the file is run here by its names alone, as its ResNet would run it."""
    state = {key: torch.tensor(value) for key, value in pickle.loads(path.read_bytes())["model"].items()}

    def conv_norm(x_bchw: Tensor, name: str, stride: int = 1) -> Tensor:
        weight, gain, bias = (state[f"{name}.{part}"] for part in ("weight", "norm.weight", "norm.bias"))
        x_bchw = F.conv2d(x_bchw, weight, stride=stride, padding=weight.shape[-1] // 2)
        if model.group_norm:
            return F.group_norm(x_bchw, 32, gain, bias)
        return F.batch_norm(x_bchw, state[f"{name}.norm.running_mean"], state[f"{name}.norm.running_var"], gain, bias)

    x_bchw = F.max_pool2d(conv_norm(images_bchw, "stem.conv1", 2).relu(), 3, 2, 1)
    for stage in (2, 3, 4, 5):
        for index in itertools.count():
            block, stride = f"res{stage}.{index}", 2 if index == 0 and stage > 2 else 1
            if f"{block}.conv1.weight" not in state:
                break
            if f"{block}.conv3.weight" in state:
                y_bchw = conv_norm(conv_norm(x_bchw, f"{block}.conv1").relu(), f"{block}.conv2", stride)
                y_bchw = conv_norm(y_bchw.relu(), f"{block}.conv3")
            else:
                y_bchw = conv_norm(conv_norm(x_bchw, f"{block}.conv1", stride).relu(), f"{block}.conv2")
            if f"{block}.shortcut.weight" in state:
                x_bchw = conv_norm(x_bchw, f"{block}.shortcut", stride)
            x_bchw = (x_bchw + y_bchw).relu()
    return x_bchw.mean(dim=(2, 3))


def usage(model: Exportable, path: Path) -> str:
    depth = DEPTHS[model.architecture]
    note = "" if path.suffix == ".pkl" else "  # rename it first: detectron2 knows a pickle by the ending .pkl"
    return f"""MODEL:
  WEIGHTS: {json.dumps(str(path), ensure_ascii=False)}{note}
  PIXEL_MEAN: {[round(255 * x, 3) for x in model.mean]}
  PIXEL_STD: {[round(255 * x, 3) for x in model.std]}
  RESNETS:
    DEPTH: {depth}
    RES2_OUT_CHANNELS: {64 if depth < 50 else 256}
    STRIDE_IN_1X1: False
    NORM: {"GN" if model.group_norm else "FrozenBN"}
INPUT:
  FORMAT: RGB"""
