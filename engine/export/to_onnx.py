"""One ONNX file: normalised `images` in, `features` out, and `logits` too for a classifier."""

import importlib.util
import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from diptych.configs.errors import UserError
from diptych.engine.export.base import Model, holds_bytes
from diptych.models.backbones.features import with_features
from diptych.models.backbones.vit import for_one_size

FOLDER_FILES: tuple[str, ...] = ()
JOINS_FEATURES = True
KEEPS_HEAD = True
PACKAGES = ("onnx", "onnxruntime", "onnxscript")
FORMAT_VERSION = 1


class _Graph(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.encoder = with_features(for_one_size(model.encoder, model.size), model.features)
        self.head = model.head

    def forward(self, images_bchw: Tensor) -> tuple[Tensor, ...]:
        features_bd = self.encoder(images_bchw)
        return (features_bd,) if self.head is None else (features_bd, self.head(features_bd))


def is_own(path: Path) -> bool:
    """By two keys of its metadata, as protobuf writes them."""
    return all(holds_bytes(path, key) for key in (b"\n\x0bpixel_range\x12", b"\n\x0eformat_version\x12"))


def obstacle(model: Model) -> str | None:
    return None


def write(model: Model, path: Path) -> None:
    if missing := [name for name in PACKAGES if importlib.util.find_spec(name) is None]:
        raise UserError(f"ONNX export needs {', '.join(missing)}. Install with: pip install {' '.join(PACKAGES)}")
    free = {0: "batch"}
    if hasattr(model.encoder, "layer1"):  # a ResNet takes any size; many other networks fix it while being traced
        free |= {2: "height", 3: "width"}
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Graph(model).eval(),
                (torch.zeros(2, model.channels, *model.size),),
                input_names=["images"],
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
        "input_size": model.size,
        "mean": model.mean,
        "std": model.std,
        "pixel_range": model.pixel_range,
        "classes": model.classes,
    }
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the exporting machine's paths
    program.save(path, external_data=False)


def _output_names(model: Model) -> list[str]:
    return ["features", "logits"] if model.head else ["features"]


def outputs(model: Model, path: Path, images_bchw: Tensor) -> list[Tensor]:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return [torch.from_numpy(array) for array in session.run(None, {"images": images_bchw.numpy()})]


def usage(model: Model, path: Path) -> str:
    return (
        "import numpy, onnxruntime\n"
        f"session = onnxruntime.InferenceSession({str(path)!r})\n"
        f"images = numpy.zeros({(1, model.channels, *model.size)}, numpy.float32)  # normalised; any number of them\n"
        f"[{', '.join(_output_names(model))}] = session.run(None, {{'images': images}})"
    )
