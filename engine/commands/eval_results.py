"""eval_results.txt: a dated block for each command that scored or used weights, given an --exp_dir."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from diptych import dist
from diptych.configs.settings import UserFlags
from diptych.data.skipped import printable
from diptych.engine.store.outputs import Output, only_appended
from diptych.engine.store.run import metrics
from diptych.utils.console import find_timezone
from diptych.utils.files import append_text

FILE_NAME = "eval_results.txt"


def outputs(asked: UserFlags) -> list[Output]:
    names = (FILE_NAME, metrics.FILE_NAME) if "exp_dir" in asked else ()
    return [Output(Path(asked["exp_dir"], name), only_appended, "--exp_dir") for name in names]


def record(command: str, asked: UserFlags, scores: Mapping[str, float], details: Mapping[str, Any]) -> None:
    """The same goes into a row of metrics.jsonl. Collective."""
    if "exp_dir" not in asked:
        return
    now = datetime.now().astimezone(find_timezone(asked.get("timezone")))
    about = {"weights": asked["init_weight"], "data": " ".join(asked["data_path"]), **details}
    about = {name: value for name, value in about.items() if value is not None}
    lines = [f"== {command}, {now:%Y-%m-%d %H:%M:%S %Z} =="]
    lines += [printable(f"{name} = {value}") for name, value in about.items()]
    lines += [f"{name} = {round(value, 4)}" for name, value in scores.items()]

    def write() -> None:
        append_text(Path(asked["exp_dir"], FILE_NAME), "\n".join(lines) + "\n\n")
        metrics.append_command_row(Path(asked["exp_dir"]), command, {**about, **scores})

    dist.on_master(write)
