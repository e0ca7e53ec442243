"""The pretraining runs inside a search. Each is the plain command, which a user could give too."""

import shlex
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from diptych import dist
from diptych.configs.arguments import ask
from diptych.configs.settings import UserFlags
from diptych.data.sources.source import Source, Splits
from diptych.engine.store.run import metrics
from diptych.engine.store.weights import Weights
from diptych.engine.tasks import get_task
from diptych.engine.training.new_run import resolve_settings, with_method_defaults
from diptych.utils.console import attached_console, quiet

# The search scores its runs itself, and a run of minutes must not lose most of them to a kill.
HOUSEKEEPING = {"eval_images": 40, "eval_every": 0, "save_minutes": 1}
RESUMING_SECONDS = 2.0  # to open a run again, and to score and save it when it stops

Pretrain = Callable[[UserFlags], object]  # the command


def with_recipe(flags: Mapping[str, Any]) -> UserFlags:
    return ask("pretrain", flags)


def steps_within(seconds: float, flags: Mapping[str, Any], weights: Weights, source: Source) -> int:
    """Timed on a throwaway copy of the run."""
    asked = ask("pretrain", {**flags, **HOUSEKEEPING, "budget_minutes": seconds / 60})
    task = get_task(asked["method"])
    task.splits = Splits(source, None, source)
    with quiet():
        return resolve_settings(with_method_defaults(asked), task, weights, source, time.monotonic()).schedule.max_steps


def train_until(pretrain: Pretrain, step: int, flags: Mapping[str, Any]) -> None:
    """Start or resume the run."""
    with attached_console() as console:
        search_folder = console.folder
        console.back_up_to(None)
        try:
            pretrain(ask("pretrain", {**flags, **HOUSEKEEPING, "stop_after_steps": step}))
        finally:
            console.back_up_to(search_folder)


def progress(folder: Path) -> tuple[int, float]:
    """The last step that a run has logged, and its images a second. Collective."""

    def read() -> tuple[int, float]:
        rows = metrics.read_run_rows(folder)
        speeds = [row["images_per_sec"] for row in rows if metrics.is_training_row(row)]
        return max((row["step"] for row in rows), default=0), statistics.harmonic_mean(speeds[1:] or speeds or [0])

    return dist.on_master(read)


def plain_command(flags: Mapping[str, Any]) -> str:
    words = ["diptych"]
    for name, value in flags.items():
        words += [f"--{name}", *map(str, value if isinstance(value, list | tuple) else [value])]
    return shlex.join(words)
