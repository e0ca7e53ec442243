"""Writing, verifying and opening checkpoint files."""

import logging
import zipfile
from pathlib import Path
from typing import Any

import torch

from diptych.configs.errors import UserError
from diptych.utils.files import atomic_write

log = logging.getLogger("diptych")
FORMAT_VERSION = 1
NEWEST, PREVIOUS = "checkpoint.pth", "checkpoint.prev.pth"


class DamagedCheckpoint(UserError):
    """The file is cut or altered, as opposed to whole but unusable."""


def save_checkpoint(state: dict[str, Any], path: Path, keep_previous: bool = False) -> None:
    with atomic_write(path, path.with_name(PREVIOUS) if keep_previous else None) as file:
        torch.save({**state, "format_version": FORMAT_VERSION}, file)


def save_weights(weights: dict[str, torch.Tensor], path: Path) -> None:
    with atomic_write(path) as file:
        torch.save(weights, file)


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Open one of our files. torch.load checks no CRC, so a flipped bit would load in silence."""
    try:
        with zipfile.ZipFile(path) as archive:
            if member := archive.testzip():
                raise ValueError(f"the checksum of {member} is wrong")
            if any(entry.external_attr & 0x10 for entry in archive.infolist()):  # torch would not read such an entry
                raise ValueError("its table of contents is altered")
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise UserError(f"Cannot open the checkpoint {path}: {error.strerror}. Check the path.") from None
    except Exception as error:  # damage shows as nearly any exception
        reason = (str(error).splitlines() or [type(error).__name__])[0][:80]
        raise DamagedCheckpoint(f"{path} is damaged or is no Diptych checkpoint ({reason}).") from None
    if not isinstance(state, dict) or not isinstance(state.get("format_version"), int):
        raise UserError(f"{path} is no Diptych checkpoint. To start from its weights, give it as --init_weight.")
    if state["format_version"] > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {state['format_version']}, and this Diptych reads up to {FORMAT_VERSION}. "
            "Upgrade Diptych."
        )
    return state


def read_newest(folder: Path) -> tuple[dict[str, Any], Path] | None:
    """The folder's checkpoint and its path, or the one before if that is damaged; None if the folder has neither."""
    damage = None
    for path in (folder / NEWEST, folder / PREVIOUS):
        if path.exists():
            try:
                state = read_checkpoint(path)
            except DamagedCheckpoint as error:
                damage = damage or error
                continue
            if damage:
                log.warning(f"{damage} Using the previous checkpoint, of step {state.get('step')}.")
            return state, path
    if damage:
        raise UserError(f"{damage} There is no whole earlier one. Restore it, or choose another --exp_dir.")
    return None
