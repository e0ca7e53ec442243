"""One ONNX file. Normalised `images` go in, or with --with_preprocessing one `image` as it was read."""

import importlib.util
import json
import logging
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diptych.configs.errors import UserError
from diptych.engine.export.base import Model, holds_bytes
from diptych.engine.export.preprocessing import Preprocessing
from diptych.engine.export.printed import python_lines, reading_lines
from diptych.engine.tasks.masks.network import MaskNetwork
from diptych.models.backbones.features import with_features
from diptych.models.backbones.vit import for_one_size

FOLDER_FILES: tuple[str, ...] = ()
JOINS_FEATURES = True
KEEPS_HEAD = True
PACKAGES = ("onnx", "onnxruntime", "onnxscript")
FORMAT_VERSION = 1


class _Graph(nn.Module):
    mask_values: Tensor

    def __init__(self, model: Model) -> None:
        super().__init__()
        encoder = for_one_size(model.encoder, model.size)
        self.network = MaskNetwork(encoder, model.decoder) if model.decoder else with_features(encoder, model.features)
        self.head = model.head
        self.preprocessing = Preprocessing(model) if model.with_preprocessing else None
        self.is_segmenter = model.decoder is not None
        self.register_buffer("mask_values", torch.tensor(model.mask_values or range(len(model.classes))))

    def forward(self, given: Tensor) -> tuple[Tensor, ...]:
        """The outputs of `_output_names`."""
        result = self.network(self.preprocessing(given) if self.preprocessing else given)
        if self.head is not None:
            logits_bc = self.head(result)
            return (result, logits_bc, logits_bc.softmax(1)) if self.preprocessing else (result, logits_bc)
        if self.is_segmenter and self.preprocessing:
            classes_hw = F.interpolate(result, given.shape[:2], mode="bilinear")[0].argmax(0)
            return result, self.mask_values[classes_hw]
        return (result,)


def is_own(path: Path) -> bool:
    """By two keys of its metadata, as protobuf writes them."""
    return all(holds_bytes(path, key) for key in (b"\n\x0bpixel_range\x12", b"\n\x0eformat_version\x12"))


def obstacle(model: Model) -> str | None:
    return None


def write(model: Model, path: Path) -> None:
    if missing := [name for name in PACKAGES if importlib.util.find_spec(name) is None]:
        raise UserError(f"ONNX export needs {', '.join(missing)}. Install with: pip install {' '.join(PACKAGES)}")
    free = {0: "batch"}
    if (
        hasattr(model.encoder, "layer1") and not model.decoder
    ):  # a ResNet takes any size; many other networks fix it while being traced
        free |= {2: "height", 3: "width"}
    name, example = "images", torch.zeros(2, model.channels, *model.size)
    if model.with_preprocessing:
        free = {0: "height", 1: "width"} | ({2: "channels"} if model.channels in (1, 3) else {})
        name, example = "image", torch.zeros(37, 53, 3 if 2 in free else model.channels, dtype=torch.uint8)
    for library in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Graph(model).eval(),
                (example,),
                input_names=[name],
                output_names=_output_names(model),
                dynamic_shapes=(free,),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(f"torch.onnx cannot convert {model.name}. Use --format timm or torchvision.") from error
    assert program is not None
    metadata = {
        "format_version": FORMAT_VERSION,
        "model": model.name,
        "features": model.features,
        **model.notes(),
    }
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the exporting machine's paths
    program.save(path, external_data=False)


def _output_names(model: Model) -> list[str]:
    if model.decoder:
        return ["logits"] + ["mask"] * model.with_preprocessing
    return ["features", "logits"] + ["probabilities"] * model.with_preprocessing if model.head else ["features"]


def outputs(model: Model, path: Path, given: Tensor) -> list[Tensor]:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return [torch.from_numpy(array) for array in session.run(None, {session.get_inputs()[0].name: given.numpy()})]


def usage(model: Model, path: Path) -> str:
    if model.with_preprocessing:
        name = "image"
        lines = [reading_lines(model), *[f"classes = {model.classes!r}"] * bool(model.classes)]
        lines.append(f"image = numpy.zeros({(200, 300, model.channels)}, numpy.uint8)  # or read(path); any size")
    else:
        name = "images"
        lines = [python_lines(model)]
        lines.append(f"images = numpy.zeros({(1, model.channels, *model.size)}, numpy.float32)  # or preprocess(path)")
    opening = ["import numpy, onnxruntime", f"session = onnxruntime.InferenceSession({str(path)!r})"]
    running = f"[{', '.join(_output_names(model))}] = session.run(None, {{{name!r}: {name}}})"
    return "\n".join([*opening, *lines, running])
