"""An ONNX file. Normalised `images` go in, or with --with_preprocessing one `image` as it was read.

From 1.5 GiB on, its weights lie in a second file beside it.
"""

import importlib.util
import json
import logging
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych.configs.errors import UserError
from diptych.engine.export import onnx_boxes
from diptych.engine.export.base import Exportable, holds_bytes
from diptych.engine.export.onnx_heat_map import OUTPUTS as HEAT_OUTPUTS
from diptych.engine.export.onnx_heat_map import with_alarm
from diptych.engine.export.onnx_tiles import in_tiles
from diptych.engine.export.preprocessing import Preprocessing
from diptych.engine.export.printed import python_lines, reading_lines
from diptych.engine.inference.boxes import BoxHead
from diptych.engine.inference.heads import FeatureHead, HeatHead, PixelHead
from diptych.engine.inference.predictor import Results
from diptych.models.backbones.features import with_features
from diptych.models.backbones.vit import for_one_size

FOLDER_FILES: tuple[str, ...] = ()
JOINS_FEATURES = True
KEEPS_HEAD = "any"
PACKAGES = ("onnx", "onnxruntime", "onnxscript")
FORMAT_VERSION = 1


class _Graph(nn.Module):
    """A segmenter's is that of one tile."""

    mask_values: Tensor

    def __init__(self, model: Exportable) -> None:
        super().__init__()
        encoder = for_one_size(model.encoder, model.size)
        head = self.head = model.head
        if isinstance(head, PixelHead | BoxHead):
            self.network = head.network(encoder)
        else:
            self.network = with_features(encoder, model.features)
        self.preprocessing = Preprocessing(model) if model.with_preprocessing else None
        self.register_buffer("mask_values", torch.tensor(head.values if isinstance(head, PixelHead) else []))

    def forward(self, given: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.named_outputs(given).values())

    def named_outputs(self, given: Tensor) -> Results:
        result = self.network(self.preprocessing(given) if self.preprocessing else given)
        if isinstance(self.head, BoxHead):
            return {"cells": result}
        if isinstance(self.head, PixelHead):
            if not self.preprocessing:
                return {self.head.output: result}
            if isinstance(self.head, HeatHead):
                heat_hw = F.interpolate(result, given.shape[:2], mode="bilinear")[0, 0]
                return {self.head.output: result, "heat_map": heat_hw}
            classes_hw = F.interpolate(result, given.shape[:2], mode="bilinear")[0].argmax(0)
            return {"logits": result, "mask": self.mask_values[classes_hw]}
        if not isinstance(self.head, FeatureHead):
            return {"features": result}
        left_out = () if self.preprocessing else self.head.derived_outputs
        return {"features": result} | {name: rows for name, rows in self.head(result).items() if name not in left_out}


def weights_path(path: Path) -> Path:
    """Where torch puts the weights of a large model."""
    return path.with_name(f"{path.name}.data")


def is_own(path: Path) -> bool:
    """By two keys of its metadata, as protobuf writes them."""
    return all(holds_bytes(path, key) for key in (b"\n\x0bpixel_range\x12", b"\n\x0eformat_version\x12"))


def obstacle(model: Exportable) -> str | None:
    return None


def write(model: Exportable, path: Path) -> None:
    if missing := [name for name in PACKAGES if importlib.util.find_spec(name) is None]:
        raise UserError(f"ONNX export needs {', '.join(missing)}. Install with: pip install {' '.join(PACKAGES)}")
    graph, (name, example, free) = _Graph(model).eval(), _input(model)
    for library in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                graph,
                (example,),
                input_names=[name],
                output_names=list(graph.named_outputs(example)),
                dynamic_shapes=(free,),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(f"torch.onnx cannot convert {model.name}. Use --format timm or torchvision.") from error
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the exporting machine's paths
    if isinstance(model.head, PixelHead) and model.with_preprocessing:
        program.model = in_tiles(program.model, model.head.window, model.size, len(model.classes))
        if isinstance(model.head, HeatHead):
            with_alarm(program.model)
    if isinstance(model.head, BoxHead):
        program.model = onnx_boxes.with_final_boxes(program.model, model.head, model.size, model.with_preprocessing)
    metadata = {
        "format_version": FORMAT_VERSION,
        "model": model.name,
        "features": model.features,
        **model.notes(),
    }
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    program.save(path, external_data=False)


def _input(model: Exportable) -> tuple[str, Tensor, dict[int, str]]:
    """Its name, an example, and the axes that may have any length."""
    if model.with_preprocessing:
        takes_any_bands = model.channels in (1, 3) and len(model.pixel_range or ()) <= 2
        dtype = torch.float32 if model.pixel_range else torch.uint8
        example = torch.zeros(37, 53, 3 if takes_any_bands else model.channels, dtype=dtype)
        return "image", example, {0: "height", 1: "width"} | ({2: "channels"} if takes_any_bands else {})
    # A ResNet takes any size; many other networks fix it while being traced.
    takes_any_size = hasattr(model.encoder, "layer1") and not isinstance(model.head, PixelHead | BoxHead)
    free = {0: "batch"} | ({2: "height", 3: "width"} if takes_any_size else {})
    return "images", torch.zeros(2, model.channels, *model.size), free


def open_written(model: Exportable, path: Path) -> Callable[[Tensor], Results]:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    [given], names = session.get_inputs(), [output.name for output in session.get_outputs()]
    return lambda tensor: dict(zip(names, map(torch.from_numpy, session.run(None, {given.name: tensor.numpy()}))))


def usage(model: Exportable, path: Path) -> str:
    name, example, _ = _input(model)
    if model.with_preprocessing:
        lines = [reading_lines(model), *[f"classes = {model.classes!r}"] * bool(model.classes)]
        dtype = example.numpy().dtype
        lines.append(f"image = numpy.zeros({(200, 300, model.channels)}, numpy.{dtype})  # or read(path); any size")
    else:
        lines = [python_lines(model)]
        lines.append(f"images = numpy.zeros({(1, model.channels, *model.size)}, numpy.float32)  # or preprocess(path)")
    with torch.no_grad():
        outputs = list(_Graph(model).eval().named_outputs(example))
    if isinstance(model.head, HeatHead) and model.with_preprocessing:
        outputs = list(HEAT_OUTPUTS)
    if isinstance(model.head, BoxHead):
        outputs = onnx_boxes.output_names(model.with_preprocessing)
    opening = ["import numpy, onnxruntime", f"session = onnxruntime.InferenceSession({str(path)!r})"]
    return "\n".join([*opening, *lines, f"[{', '.join(outputs)}] = session.run(None, {{{name!r}: {name}}})"])
