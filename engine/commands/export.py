"""`export`: writes a model for another library, opens the result there, and keeps it only if the outputs agree."""

import logging
import tempfile
from pathlib import Path

import torch

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.settings import UserFlags
from diptych.engine.export import TARGETS, to_onnx
from diptych.engine.export.base import Target
from diptych.engine.export.checking import check_export
from diptych.engine.export.plain import build_pair
from diptych.engine.results import Export
from diptych.engine.store.outputs import Output
from diptych.engine.store.weights import read_weights
from diptych.engine.tasks import task_of
from diptych.utils.files import put_in_place

log = logging.getLogger("diptych")


def outputs(asked: UserFlags) -> list[Output]:
    target = TARGETS[asked["format"]]
    out = Path(asked["out"])
    if target is to_onnx:
        return [Output(out, _is_an_export), Output(to_onnx.weights_path(out), lambda _: to_onnx.is_own(out))]
    if not target.FOLDER_FILES:
        return [Output(out, _is_an_export)]
    files = [Output(out / name, lambda path: target.is_own(path.parent)) for name in target.FOLDER_FILES]
    return [Output(out, lambda folder: not any(folder.iterdir()) or target.is_own(folder), is_folder=True), *files]


def run(asked: UserFlags) -> Export:
    return dist.on_master(lambda: _export(asked))


def _is_an_export(path: Path) -> bool:
    return any(target.is_own(path) for target in TARGETS.values() if not target.FOLDER_FILES)


def _export(asked: UserFlags) -> Export:
    target = TARGETS[asked["format"]]
    out = Path(asked["out"]).resolve()
    if asked.get("with_preprocessing") and target is not to_onnx:
        raise UserError("Only --format onnx can hold --with_preprocessing. The others print a function that does it.")
    weights = read_weights(asked["init_weight"])
    task = task_of(weights) if weights.head else None
    flags = task.encoder_flags(asked, weights) if task else asked
    model, exported = build_pair(flags, weights, target, task.with_head if task else None)
    if reason := target.obstacle(exported):
        able = [name for name, other in TARGETS.items() if not other.obstacle(exported)]
        raise UserError(f"{asked['format']} cannot hold {exported.name}: {reason}. Use --format {' or '.join(able)}.")

    try:
        # Staged on the destination's file system, so that the last step is a rename.
        nearest = next(folder for folder in out.parents if folder.exists())
        with tempfile.TemporaryDirectory(dir=nearest, prefix=".export-") as staging, torch.no_grad():
            if not model.encoder(torch.ones(1, exported.channels, *exported.size)).isfinite().all():
                raise UserError(f"{asked['init_weight']} gives features that are not finite, so nothing was exported.")
            staged = Path(staging, out.name if target is to_onnx else "export")  # an ONNX file names its weights' file
            target.write(exported, staged)
            on_numbers, on_files = check_export(target, exported, staged, model)
            if not (on_numbers.is_close and on_files.is_close):
                raise UserError(
                    f"The {asked['format']} export of {exported.name} differs from the encoder by "
                    f"{max(on_numbers.error, on_files.error):.1e}, so it was not kept. Try another --format."
                )
            _move(staged, out, target)
    except OSError as problem:
        raise UserError(f"Cannot write {out}: {problem.strerror or problem}. Choose another --out.") from problem
    log.info(f"Wrote {out}. From image files, its outputs differ from Diptych's by {on_files.error:.1e}, relative.")
    if not exported.with_preprocessing:
        log.info(f"Input: {exported.preprocessing()}")
    usage = target.usage(exported, out)
    log.info(f"To load it:\n\n{usage}\n")
    return Export(out, on_numbers.error, usage)


def _move(staged: Path, out: Path, target: Target) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    if out.is_dir():
        for name in target.FOLDER_FILES:
            if (staged / name).exists():
                put_in_place(staged / name, out / name)
            else:  # that of an earlier export would describe another model
                (out / name).unlink(missing_ok=True)
        return
    staged_weights, weights = to_onnx.weights_path(staged), to_onnx.weights_path(out)
    has_weights_file = staged_weights.exists()
    if has_weights_file:
        put_in_place(staged_weights, weights)
        log.info(f"The weights are in {weights.name}. Keep that file beside the model, under that name.")
    put_in_place(staged, out)
    if target is to_onnx and not has_weights_file:  # the gigabytes of the export that was just replaced
        weights.unlink(missing_ok=True)
