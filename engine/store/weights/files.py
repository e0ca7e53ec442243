"""Opens a file of weights from anywhere without running anything that it holds."""

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from diptych.configs.errors import UserError

RUN_FILES = (
    "joined.pth",
    "best.pth",
    "checkpoint.pth",
    "last.pth",
    "encoder.pth",
)  # the first that a folder has stands for it


# What trainers save beside their weights. None of it is imported or run: a stand-in takes its place.
HARMLESS_NAMES = {
    "argparse": "Namespace",
    "types": "SimpleNamespace",
    "builtins": "dict list int float str bool frozenset range slice getattr",
    "typing": "Any",
    "collections": "defaultdict",
    "functools": "partial",
    "datetime": "datetime date timedelta timezone",
    "torch.torch_version": "TorchVersion",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "scalar _reconstruct",
    "numpy._core.multiarray": "scalar _reconstruct",
    "pathlib": "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",
    "pathlib._local": "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",
}
HARMLESS_PACKAGES = (
    "classy_vision", "easydict", "fvcore", "lightning", "lightning_fabric", "ml_collections", "mmcv", "mmengine",
    "omegaconf", "pytorch_lightning", "vissl", "yacs",
)  # fmt: skip
DICT_NAMES = ("Dict", "defaultdict", "CfgNode")  # endings of the classes that a pickle fills item by item


class _Ignored:
    """Stands in for a trainer's object. It keeps the object's attributes as `fields`, which are plain data."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.fields = state if isinstance(state, dict) else {}


class _PlainDict:
    """Stands in for a subclass of dict, since torch fills only the plain kinds."""

    def __new__(cls, *args: Any) -> Any:
        return OrderedDict()


def belongs_to_run(path: Path) -> bool:
    """Whether `path` is a run's weights, settings or metrics, which no command's --out may replace."""
    if (path.parent / "search.pth").exists():
        return path.name in ("joined.pth", "search.pth")
    is_run = (path.parent / "config.yaml").exists() and any((path.parent / name).exists() for name in RUN_FILES)
    return is_run and (
        path.name in (*RUN_FILES, "start.pth", "config.yaml", "metrics.jsonl") or path.match("checkpoint*.pth")
    )


def first_file(folder: Path, names: Iterable[str]) -> Path | None:
    return next((folder / name for name in names if (folder / name).is_file()), None)


def read_file(path: Path) -> Any:
    """The content of a torch or safetensors file, whatever its name, with tensors on the CPU."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
        if start[8:] == b"{":  # before it stands the header's length, whose bytes may be any, also a zip's "PK"
            return safetensors.torch.load(path.read_bytes())
        if start.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:  # torch.load would take a flipped bit without a word
                if damaged := archive.testzip():
                    raise UserError(f"{path} is damaged: {damaged} fails its checksum. Copy or download it again.")
        return _load_with_stand_ins(path)
    except UserError:
        raise
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # arbitrary bytes can fail in the unpickler with nearly any exception
        if refused := _refused_name(error):
            raise UserError(
                f"{path} holds a Python object ({refused}), and opening it could run code. If you trust the file, "
                "load it yourself and save the tensors alone: torch.save(model.state_dict(), 'weights.pth')."
            ) from error
        raise UserError(
            f"{path} is not a checkpoint, or is cut short. Give a state dict saved by torch.save or safetensors."
        ) from error


def _load_with_stand_ins(path: Path) -> Any:
    """torch refuses one unknown name at a time. A harmless one gets a stand-in, and the file is opened again."""
    names = [f"{module}.{name}" for module, listed in HARMLESS_NAMES.items() for name in listed.split()]
    while True:
        stand_ins: list[Any] = [(_PlainDict if name.endswith(DICT_NAMES) else _Ignored, name) for name in names]
        try:
            with (
                torch.serialization.safe_globals(stand_ins),
                warnings.catch_warnings(action="ignore"),
                path.open("rb") as file,
            ):
                return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            name = _refused_name(error)
            if name is None or name in names or name.partition(".")[0] not in HARMLESS_PACKAGES:
                raise
            names.append(name)


def _refused_name(error: Exception) -> str | None:
    found = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
    return found[1] if found else None
