"""Which checkpoint a launch continues, and with which settings."""

import logging
import os
from pathlib import Path
from typing import Any

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.settings import FLAGS, Settings, UserFlags, Values, to_plain, with_absolute_paths
from diptych.configs.yaml_files import LENGTHS
from diptych.data.sources.fingerprint import describe_changes
from diptych.data.sources.source import Source
from diptych.engine.store.run.checkpoint import BEST, ENCODER, LAST, NEWEST, Checkpoint, is_whole, load_checkpoint
from diptych.engine.store.run.folder import RunFolder
from diptych.utils import hardware

log = logging.getLogger("diptych")

# These describe one launch, so a later one does not inherit them.
LAUNCH_ONLY = (
    "exp_dir", "resume_from", "stop_after_steps", "accum_steps", "grad_checkpoint", "compile", "deterministic",
    "dataloader_workers", "timeout", "profile", "tb_lg_dir", "overwrite",
)  # fmt: skip
# What a checkpoint means if it is older than a flag, where that is not the flag's default.
OLDER_RUNS = {"features": "last", "folds": 0, "target": "class"}


def find_checkpoint(folder: RunFolder, asked: UserFlags) -> Checkpoint | None:
    """The folder's own, or that of --resume_from if it is further on. So a requeued command does not go back."""
    checkpoint = folder.read_checkpoint()
    if path := asked.get("resume_from"):
        path = os.path.join(path, NEWEST) if os.path.isdir(path) else path
        other = dist.on_master(lambda: load_checkpoint(path))
        if not (checkpoint and checkpoint.step):
            return other
        if found := _contradictions(checkpoint, _fixed_values(other)):
            raise UserError(
                f"{folder.path} holds another run than --resume_from {path} ({next(iter(found.values()))}). "
                "Choose another --exp_dir."
            )
        return checkpoint if checkpoint.step >= other.step else other
    if checkpoint and checkpoint.step == 0 and _asks_for_another_run(checkpoint, asked):
        log.info(f"{folder.path} holds no trained step, so it starts anew with these settings.")
        return None
    return checkpoint


def resumed_settings(checkpoint: Checkpoint, asked: UserFlags) -> Settings:
    """The stored settings, with this launch's values for the flags that may change."""
    if checkpoint.task and "method" not in asked:
        raise UserError(
            f"This checkpoint is of a run with labels. Continue it with `{checkpoint.args['method']}`, or use another "
            "--exp_dir."
        )
    if found := _contradictions(checkpoint, asked):
        further = ", with this run as --init_weight to train it further" if found.keys() & set(LENGTHS) else ""
        raise UserError(
            f"These settings contradict the checkpoint: {'; '.join(found.values())}. Leave them out to resume, or "
            f"choose another --exp_dir{further}."
        )
    stored = _stored_values(checkpoint)
    for name in sorted(asked.keys() & newer_flags(checkpoint)):
        if asked[name] != stored[name]:
            log.warning(f"This run is older than --{name}, and goes on without it.")
    values = {name: value for name, value in stored.items() if name not in LAUNCH_ONLY}
    values |= {name: value for name, value in asked.items() if FLAGS[name].free}
    if values["precision"] == "bf16" and checkpoint.given.get("precision", "auto") == "auto":
        values["precision"] = dist.broadcast_object(hardware.pick_precision("auto", dist.get_device()))
        if values["precision"] != "bf16":
            log.warning(f"This hardware has no native bf16, so the run continues in {values['precision']}.")
    return Settings.from_values(with_absolute_paths(values))


def check_data(checkpoint: Checkpoint, source: Source) -> None:
    if changes := dist.on_master(lambda: describe_changes(checkpoint.data, source)):
        log.warning(f"The files have changed since the checkpoint: {changes}. The run goes on, on its schedule.")


def refuse_other_data(checkpoint: Checkpoint, source: Source, folder: Path) -> None:
    """A finished run would learn nothing from it, and yet end as if it had."""
    if changes := dist.on_master(lambda: describe_changes(checkpoint.data, source)):
        raise UserError(
            f"The run in {folder} is finished, and it learned from other data: {changes}. To train on these images, "
            f"use a new --exp_dir, perhaps with --init_weight {folder}"
        )


def damaged_files(checkpoint: Checkpoint, folder: Path) -> list[str]:
    """Those of a finished run's weights that are missing or altered."""
    names = (ENCODER, BEST, LAST) if checkpoint.task else (ENCODER,)
    return dist.on_master(lambda: [name for name in names if not is_whole(folder / name)])


def newer_flags(checkpoint: Checkpoint) -> set[str]:
    """Those that did not exist when the run began. It goes on without them, since a recipe may have gained one."""
    return {name for name in FLAGS.keys() - checkpoint.args.keys() if not FLAGS[name].free}


def _stored_values(checkpoint: Checkpoint) -> dict[str, Any]:
    """A value for every flag. The flags of a method that has since been removed are passed over."""
    stored = UserFlags(OLDER_RUNS | {name: value for name, value in checkpoint.args.items() if name in FLAGS})
    return {name: stored.or_default(name) for name in FLAGS}


def _fixed_values(checkpoint: Checkpoint) -> dict[str, Any]:
    return {name: value for name, value in _stored_values(checkpoint).items() if not FLAGS[name].free}


def _asks_for_another_run(checkpoint: Checkpoint, asked: UserFlags) -> bool:
    """Whether this is a whole command, and not the first one again. One that leaves out the data means to resume."""
    fixed_then = {name for name in checkpoint.given if not FLAGS[name].free}
    fixed_now = {name for name in asked if not FLAGS[name].free}
    paths = list(with_absolute_paths(asked).get("data_path", ()))
    if not paths and (checkpoint.args["data_path"] or not fixed_now):
        return False
    return bool(paths != checkpoint.args["data_path"] or fixed_then - fixed_now or _contradictions(checkpoint, asked))


def _contradictions(checkpoint: Checkpoint, values: Values) -> dict[str, str]:
    """By flag, in words. A value may repeat the stored one, or the one first given (`--precision auto`, `--dp 0`)."""
    stored = _fixed_values(checkpoint)
    agreeing = [*stored.items(), *UserFlags(checkpoint.given).items(), ("precision", "auto")]
    if not stored["init_weight"]:
        agreeing.append(("init_weight", "random"))
    compared = stored.keys() - newer_flags(checkpoint)
    return {
        name: f"--{name} {to_plain(values)[name]} where the run has {checkpoint.args[name]}"
        for name, value in values.items()
        if name in compared and (name, value) not in agreeing
    }
