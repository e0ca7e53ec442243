"""Which checkpoint a launch continues, and with which settings."""

import logging
import os
from typing import Any

from diptych import dist
from diptych.configs.arguments import LENGTHS
from diptych.configs.errors import UserError
from diptych.configs.schema import FIELDS, Config
from diptych.data.sources.fingerprint import describe_changes
from diptych.data.sources.source import Splits
from diptych.engine.run.checkpoint import read_checkpoint
from diptych.engine.run.folder import RunFolder
from diptych.utils import hardware

log = logging.getLogger("diptych")

State = dict[str, Any]
# These describe one launch, so a later one does not inherit them.
LAUNCH_ONLY = (
    "exp_dir", "resume_from", "stop_after_steps", "accum_steps", "grad_checkpoint", "compile", "deterministic",
    "dataloader_workers", "timeout", "profile", "tb_lg_dir",
)  # fmt: skip


def find_checkpoint(folder: RunFolder, given: dict[str, Any]) -> State | None:
    """The folder's own, or that of --resume_from if it is further on. So a requeued command does not go back."""
    state = folder.read_checkpoint()
    if state:
        _check_resumable(state, folder.path)
    if path := given.get("resume_from"):
        path = os.path.join(path, "checkpoint.pth") if os.path.isdir(path) else path
        other = dist.on_master(lambda: _check_resumable(read_checkpoint(path), path))
        if state and state["step"] and (names := _contradictions(state, _fixed(other))):
            raise UserError(
                f"{folder.path} holds another run than --resume_from {path} ({names[0]}). Choose another --exp_dir."
            )
        return state if state and state["step"] and state["step"] >= other["step"] else other
    if state and state["step"] == 0 and _asks_for_another_run(state, given):
        log.info(f"{folder.path} holds no trained step, so it starts anew with these settings.")
        return None
    return state


def _check_resumable(state: State, origin: object) -> State:
    if not {"args", "given", "module", "optimizer", "step"} <= state.keys():
        raise UserError(f"{origin} holds weights but no training state. To start from them, use --init_weight.")
    return state


def _fixed(state: State) -> dict[str, Any]:
    config = Config.from_dict(state["args"])
    return {name: getattr(config, name) for name, field in FIELDS.items() if not field.metadata["free"]}


def newer_settings(state: State) -> set[str]:
    """Those that did not exist when the run began. It goes on without them, since a recipe may have gained one."""
    return {name for name in FIELDS.keys() - state["args"].keys() if not FIELDS[name].metadata["free"]}


def _asks_for_another_run(state: State, given: dict[str, Any]) -> bool:
    """Whether this is a whole command, and not the first one again. One that leaves out the data means to resume."""
    first, now = ({name for name in names if not FIELDS[name].metadata["free"]} for names in (state["given"], given))
    paths = list(Config(**given).with_absolute_paths().data_path)
    if not paths and (state["args"]["data_path"] or not now):
        return False
    return bool(paths != state["args"]["data_path"] or first - now or _contradictions(state, given))


def _contradictions(state: State, given: dict[str, Any]) -> list[str]:
    """A value may repeat the stored one, or the one first given (`--precision auto`, `--dp 0`)."""
    stored, first, newer = _fixed(state), Config.from_dict(state["given"]), newer_settings(state)
    asked, shown = Config(**given).to_dict(), Config.from_dict(state["args"]).to_dict()
    agreeing = [*stored.items(), *((name, getattr(first, name)) for name in state["given"]), ("precision", "auto")]
    if not stored["init_weight"]:
        agreeing.append(("init_weight", "random"))
    return [
        f"--{name} {asked[name]} where the run has {shown[name]}"
        for name, value in given.items()
        if name in stored and name not in newer and (name, value) not in agreeing
    ]


def resumed_config(state: State, given: dict[str, Any]) -> Config:
    if not state["is_pretrain"] and "method" not in given:
        raise UserError(
            "This checkpoint is of a finetuning run. Continue it with `finetune`, or use another --exp_dir."
        )
    if found := _contradictions(state, given):
        longer = any(text.split()[0][2:] in LENGTHS for text in found)
        raise UserError(
            f"These settings contradict the checkpoint: {'; '.join(found)}. Leave them out to resume, or choose "
            f"another --exp_dir{', with this run as --init_weight to train it further' * longer}."
        )
    for name in sorted(given.keys() & newer_settings(state)):
        if given[name] != FIELDS[name].default:
            log.warning(f"This run is older than --{name}, and goes on without it.")
    changes = {name: FIELDS[name].default for name in LAUNCH_ONLY}
    changes |= {name: value for name, value in given.items() if FIELDS[name].metadata["free"]}
    config = Config.from_dict(state["args"] | changes).with_absolute_paths()
    if config.precision == "bf16" and state["given"].get("precision", "auto") == "auto":
        precision = dist.broadcast_object(hardware.pick_precision("auto", dist.get_device()))
        if precision != config.precision:
            log.warning(f"This hardware has no native bf16, so the run continues in {precision}.")
            config = config.replace(precision=precision)
    return config


def check_data(state: State, splits: Splits) -> None:
    if not state["is_pretrain"] and state["classes"] != splits.train.classes:
        differing = sorted(set(state["classes"]) ^ set(splits.train.classes))
        raise UserError(
            f"The classes differ from the checkpoint's ({', '.join(differing[:5]) or 'in their order'}). "
            "Restore them, or finetune into a new --exp_dir."
        )
    if changes := dist.on_master(lambda: describe_changes(state["data"], splits.train)):
        log.warning(f"The files have changed since the checkpoint: {changes}. The run goes on, on its schedule.")
