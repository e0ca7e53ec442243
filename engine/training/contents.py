"""The files that a training run writes into its folder, and how to tell them from a user's files of the same names."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from diptych.configs.errors import UserError
from diptych.configs.settings import UserFlags
from diptych.engine.report import page
from diptych.engine.store.outputs import Output, only_appended
from diptych.engine.store.run import config_file, metrics, report_data, search_file, skipped_files, tracked_runs
from diptych.engine.store.run.checkpoint import (
    BEST,
    BEST_ENCODER,
    ENCODER,
    LAST,
    NEWEST,
    PREVIOUS,
    START,
    read_checkpoint,
)
from diptych.engine.tracking import tracker

WEIGHTS = (NEWEST, PREVIOUS, ENCODER, BEST, LAST, START, BEST_ENCODER)
LOGS = ("pretrain_log.txt", "stdout_backup.txt", "stderr_backup.txt", tracker.LOG_NAME)


def run_outputs(asked: UserFlags) -> list[Output]:
    folder = Path(asked["exp_dir"])
    if (folder / search_file.FILE_NAME).exists():
        raise UserError(
            f"{folder} holds a search. Put the command `auto` first to resume it, or choose another --exp_dir."
        )
    snapshots = [path.name for path in folder.glob("checkpoint-*.pth")] if asked.get("snapshot_every") else []
    tests: dict[str, Callable[[Path], bool]] = {
        **dict.fromkeys([*WEIGHTS, *snapshots], _has_checkpoint_beside_it),
        config_file.FILE_NAME: config_file.is_own,
        metrics.FILE_NAME: lambda path: _has_checkpoint_beside_it(path) or metrics.is_own(path),
        tracked_runs.FILE_NAME: tracked_runs.is_own,
        page.FILE_NAME: page.is_own,
        **dict.fromkeys([report_data.FILE_NAME, skipped_files.FILE_NAME], _is_left_by_a_run),
        **dict.fromkeys(LOGS, only_appended),
    }
    if asked.get("profile"):
        tests["trace.json"] = _is_left_by_a_run
    if reads_folders_config(asked) and _has_checkpoint_beside_it(folder / NEWEST):
        del tests[config_file.FILE_NAME]  # the run resumes, and leaves that file as it is
    return [Output(folder / name, is_own, "--exp_dir") for name, is_own in tests.items()]


def reads_folders_config(asked: UserFlags) -> bool:
    """Whether --config is the run folder's config.yaml."""
    own = Path(asked["exp_dir"], config_file.FILE_NAME)
    return asked.config_file is not None and os.path.realpath(asked.config_file) == os.path.realpath(own)


def _has_checkpoint_beside_it(path: Path) -> bool:
    """Beside a run's metrics, a checkpoint is taken on trust here. If it is not ours, reading it refuses it."""
    checkpoints = [file for file in (path.with_name(NEWEST), path.with_name(PREVIOUS)) if file.exists()]
    return bool(checkpoints) and (path.with_name(metrics.FILE_NAME).exists() or any(map(_is_ours, checkpoints)))


def _is_ours(checkpoint: Path) -> bool:
    with contextlib.suppress(UserError):
        return bool(read_checkpoint(checkpoint))
    return False


def _is_left_by_a_run(path: Path) -> bool:
    return _has_checkpoint_beside_it(path) or config_file.is_own(path.with_name(config_file.FILE_NAME))
