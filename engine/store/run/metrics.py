"""The format of metrics.jsonl: one JSON object a line, for a training step, a score or another command's result."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diptych.utils.files import append_text, atomic_write

FILE_NAME = "metrics.jsonl"
FORMAT_VERSION = 1  # stated in the first score

Row = dict[str, Any]


def append_row(folder: Path, row: Row) -> None:
    append_text(folder / FILE_NAME, json.dumps(row) + "\n")


def append_command_row(folder: Path, command: str, values: Row) -> None:
    """In a training run's folder the row stands at that run's latest step, and `command` marks it as not the run's."""
    step = max((row["step"] for row in read_run_rows(folder)), default=0)
    append_row(folder, {"step": step, "command": command, **values})


def read_run_rows(folder: Path) -> list[Row]:
    """The training run's own rows. A number that is not finite becomes None."""

    def finite(value: Any) -> Any:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return [{name: finite(value) for name, value in row.items()} for row in _read(folder) if "command" not in row]


def is_training_row(row: Row) -> bool:
    return "loss" in row


def is_score_row(row: Row) -> bool:
    return not is_training_row(row) and ("seconds" in row or "effective_rank" in row)


def rewind(folder: Path, step: int, scores: Sequence[Row]) -> None:
    """Drop the rows that a killed launch logged after its last checkpoint, which itself holds the scores."""
    kept = [row for row in _read(folder) if "command" in row or (is_training_row(row) and row["step"] <= step)]
    rows = sorted([*kept, *scores], key=lambda row: (row["step"], "command" in row))
    with atomic_write(folder / FILE_NAME) as file:
        file.write("".join(json.dumps(row) + "\n" for row in rows).encode())


def sync(folder: Path) -> None:
    with open(folder / FILE_NAME, "a") as file:
        os.fsync(file.fileno())


def is_own(path: Path) -> bool:
    rows = _read(path.parent)
    if not rows:
        return not path.stat().st_size
    return any("command" in row or "format_version" in row or "images_per_sec" in row for row in rows)


def _read(folder: Path) -> list[Row]:
    path = folder / FILE_NAME
    rows = []
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        try:
            row = json.loads(line)
        except ValueError:  # a line that a kill cut short
            continue
        if isinstance(row, dict) and "step" in row:
            rows.append(row)
    return rows
