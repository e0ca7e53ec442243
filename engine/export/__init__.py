"""One module per `--format`. Each has the members of `base.Target`."""

from diptych.engine.export import to_detectron2, to_onnx, to_timm, to_torchvision, to_transformers
from diptych.engine.export.base import Target

TARGETS: dict[str, Target] = {
    "torchvision": to_torchvision,
    "timm": to_timm,
    "transformers": to_transformers,
    "detectron2": to_detectron2,
    "onnx": to_onnx,
}
