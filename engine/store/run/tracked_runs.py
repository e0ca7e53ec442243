"""The format of tracked_runs.json: which run of wandb or mlflow this folder feeds, and how far it has got."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from diptych.configs.errors import UserError
from diptych.utils.files import atomic_write

FILE_NAME = "tracked_runs.json"
FORMAT_VERSION = 1


@dataclass
class TrackedRun:
    id: str | None = None  # the tracker's name for the run
    store: str | None = None  # the local database that holds it, where the user has named none
    training_step: int = -1  # of the last training row that was sent
    score_step: int = -1  # of the last score that was sent


def read(folder: Path, tracker: str) -> TrackedRun:
    return TrackedRun(**_read_all(folder).get(tracker, {}))


def write(folder: Path, tracker: str, run: TrackedRun) -> None:
    content = {"format_version": FORMAT_VERSION, "tracked_runs": _read_all(folder) | {tracker: asdict(run)}}
    with atomic_write(folder / FILE_NAME) as file:
        file.write(json.dumps(content, indent=2).encode())


def forget(folder: Path) -> None:
    """A folder that starts anew must not add to the curves of the run that it held before."""
    if is_own(folder / FILE_NAME):
        (folder / FILE_NAME).unlink()


def is_own(path: Path) -> bool:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(content, dict) and content.keys() >= {"format_version", "tracked_runs"}


def _read_all(folder: Path) -> dict[str, Any]:
    path = folder / FILE_NAME
    if not is_own(path):
        return {}
    content = json.loads(path.read_bytes())
    if content["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer Diptych. Upgrade to continue its tracked run.")
    return content["tracked_runs"]
