"""Opens a file of weights from anywhere without running anything that it holds."""

import pickle
import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from diptych.configs.errors import UserError

RUN_FILES = ("best.pth", "checkpoint.pth", "last.pth", "encoder.pth")  # the first that a folder has stands for it


class _Ignored:
    """Stands in for what other trainers save beside their weights, so that not even those classes' code runs."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _empty_dict(*args: Any) -> dict:
    return {}


_HARMLESS = {
    "argparse": "Namespace",
    "types": "SimpleNamespace",
    "builtins": "dict list int float str bool frozenset range slice",
    "typing": "Any",
    "datetime": "datetime date timedelta timezone",
    "torch.torch_version": "TorchVersion",
    "numpy": "dtype ndarray",
    "numpy.core.multiarray": "scalar _reconstruct",
    "numpy._core.multiarray": "scalar _reconstruct",
    "pathlib": "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",
    "pathlib._local": "Path PosixPath WindowsPath PurePosixPath PureWindowsPath",
    "omegaconf.base": "ContainerMetadata Metadata",
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.nodes": "AnyNode BooleanNode FloatNode IntegerNode StringNode",
}
_STAND_INS: list[Any] = [
    (_Ignored, f"{module}.{name}") for module, names in _HARMLESS.items() for name in names.split()
]
_STAND_INS.append((_empty_dict, "collections.defaultdict"))


def belongs_to_run(path: Path) -> bool:
    """Whether `path` is a run's weights, settings or metrics, which no command's --out may replace."""
    is_run = (path.parent / "config.yaml").exists() and any((path.parent / name).exists() for name in RUN_FILES)
    return is_run and (path.name in (*RUN_FILES, "config.yaml", "metrics.jsonl") or path.match("checkpoint*.pth"))


def read_file(path: Path) -> Any:
    """The content of a torch or safetensors file, whatever its name, with tensors on the CPU."""
    try:
        with path.open("rb") as file:
            start = file.read(9)
        if start.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:  # torch.load would take a flipped bit without a word
                if damaged := archive.testzip():
                    raise UserError(f"{path} is damaged: {damaged} fails its checksum. Copy or download it again.")
        elif start[8:] == b"{":
            return safetensors.torch.load(path.read_bytes())
        with (
            torch.serialization.safe_globals(_STAND_INS),
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as file,
        ):
            return torch.load(file, map_location="cpu", weights_only=True)
    except UserError:
        raise
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # arbitrary bytes can fail in the unpickler with nearly any exception
        refused = isinstance(error, pickle.UnpicklingError) and re.search(r"GLOBAL (\S+)", str(error))
        if refused:
            raise UserError(
                f"{path} holds a Python object ({refused[1]}), and opening it could run code. If you trust the file, "
                "load it yourself and save the tensors alone: torch.save(model.state_dict(), 'weights.pth')."
            ) from error
        raise UserError(
            f"{path} is not a checkpoint, or is cut short. Give a state dict saved by torch.save or safetensors."
        ) from error
