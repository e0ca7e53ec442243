"""The format of checkpoint.pth, best.pth and last.pth. No other module knows their keys."""

import copy
import dataclasses
import logging
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from diptych.configs.errors import UserError
from diptych.configs.settings import without_retired
from diptych.utils.files import atomic_write

log = logging.getLogger("diptych")
FORMAT_VERSION = 1
NEWEST, PREVIOUS = "checkpoint.pth", "checkpoint.prev.pth"
BEST, LAST = "best.pth", "last.pth"  # of a run with labels: the model that it stands for, and that of its latest save
START = "start.pth"  # its model of step 0, if that is already one to use
ENCODER = "encoder.pth"  # the backbone alone, as a bare state dict
BEST_ENCODER = "best_encoder.pth"  # a SavedModel: the best-scoring step of a pretraining run from trained weights


class DamagedCheckpoint(UserError):
    """The file is cut or altered, as opposed to whole but unusable."""


@dataclass(frozen=True, kw_only=True)
class SavedModel:
    """Weights, and what they are. best.pth and last.pth hold this, and a checkpoint begins with it."""

    args: dict[str, Any]  # the resolved settings, flattened
    module: dict[str, torch.Tensor]
    classes: list[str] | None  # None unless it is a classifier or a segmenter
    task: str | None = None  # what its head is for, if it has one: a key of TASKS
    step: int = 0
    epoch: int = 0
    performance_desc: str = ""  # the latest scores, as text
    # A classifier's `temperature`, which divides its logits, and its `reference` for distances; a segmenter's `legend`.
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        derived = {"arch": self.args["model"], "input_size": self.args["input_size"], "is_pretrain": not self.task}
        return vars(self) | derived

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> Self:
        """A key that is newer than the file gets its default."""
        if "task" not in content and content.get("classes"):
            content = content | {"task": "masks" if "legend" in content.get("extras", {}) else "classes"}
        return cls(**{field.name: content[field.name] for field in dataclasses.fields(cls) if field.name in content})


@dataclass(frozen=True, kw_only=True)
class Checkpoint(SavedModel):
    """All that a run needs to resume."""

    given: dict[str, Any]  # the flags that its first launch was asked for
    optimizer: dict[str, Any]
    scaler: dict[str, Any]
    warmup_steps: int
    seconds: float  # over all launches
    scores: list[dict[str, Any]]  # the rows of scores in metrics.jsonl
    monitor: dict[str, Any]
    skipped: dict[str, Any]  # the unreadable files met so far
    data: dict[str, Any]  # the fingerprint of the training images
    fitted: dict[str, Any] = dataclasses.field(default_factory=dict)  # see `Task.fitted`

    @property
    def is_finished(self) -> bool:
        """A run ends with the score of its last step."""
        return bool(self.scores) and self.scores[-1]["step"] == self.args["max_steps"]


def as_saved_model(content: Any, path: Path) -> SavedModel | None:
    """None if the content of this file is another trainer's."""
    if not (isinstance(content, dict) and "format_version" in content and isinstance(content.get("args"), dict)):
        return None
    _check_version(content["format_version"], path)
    return SavedModel.from_dict({"module": {}, "classes": None} | content)


def load_checkpoint(path: str | Path) -> Checkpoint:
    try:
        checkpoint = Checkpoint.from_dict(read_checkpoint(path))
    except TypeError:
        raise UserError(f"{path} holds weights but no training state. To start from them, use --init_weight.") from None
    return dataclasses.replace(checkpoint, given=without_retired(checkpoint.given))


def save_checkpoint(state: dict[str, Any], path: Path, keep_previous: bool = False) -> None:
    with atomic_write(path, path.with_name(PREVIOUS) if keep_previous else None) as file:
        torch.save(_on_cpu({**state, "format_version": FORMAT_VERSION}), file)


def save_weights(weights: dict[str, torch.Tensor], path: Path) -> None:
    with atomic_write(path) as file:
        torch.save(_on_cpu(weights), file)


def _on_cpu(value: Any) -> Any:
    """So that a plain torch.load opens the file on a machine without a GPU."""
    if isinstance(value, dict):
        moved = copy.copy(value)  # a state dict keeps its type and its layers' versions
        moved.update({key: _on_cpu(item) for key, item in value.items()})
        return moved
    if isinstance(value, list):
        return [_on_cpu(item) for item in value]
    return value.cpu() if isinstance(value, torch.Tensor) else value


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Open one of our files. torch.load checks no CRC, so a flipped bit would load in silence."""
    try:
        _check_archive(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise UserError(f"Cannot open the checkpoint {path}: {error.strerror}. Check the path.") from None
    except Exception as error:  # damage shows as nearly any exception
        reason = (str(error).splitlines() or [type(error).__name__])[0][:80]
        raise DamagedCheckpoint(f"{path} is damaged or is no Diptych checkpoint ({reason}).") from None
    if not isinstance(state, dict) or not isinstance(state.get("format_version"), int):
        raise UserError(f"{path} is no Diptych checkpoint. To start from its weights, give it as --init_weight.")
    _check_version(state["format_version"], path)
    return state


def is_whole(path: Path) -> bool:
    """Whether a file that torch.save wrote is there, and as it was written."""
    try:
        _check_archive(path)
    except Exception:  # damage shows as nearly any exception
        return False
    return True


def _check_archive(path: str | Path) -> None:
    with zipfile.ZipFile(path) as archive:
        if member := archive.testzip():
            raise ValueError(f"the checksum of {member} is wrong")
        if any(entry.external_attr & 0x10 for entry in archive.infolist()):  # torch would not read such an entry
            raise ValueError("its table of contents is altered")


def _check_version(version: Any, path: str | Path) -> None:
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this Diptych reads up to {FORMAT_VERSION}. Upgrade Diptych."
        )


def read_newest(folder: Path) -> tuple[Checkpoint, Path] | None:
    """The folder's checkpoint and its path, or the one before if that is damaged; None if the folder has neither."""
    damage = None
    for path in (folder / NEWEST, folder / PREVIOUS):
        if path.exists():
            try:
                checkpoint = load_checkpoint(path)
            except DamagedCheckpoint as error:
                damage = damage or error
                continue
            if damage:
                log.warning(f"{damage} Using the previous checkpoint, of step {checkpoint.step}.")
            return checkpoint, path
    if damage:
        raise UserError(f"{damage} There is no whole earlier one. Restore it, or choose another --exp_dir.")
    return None
