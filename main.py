"""Diptych: self-supervised image pretraining. Run `torchrun main.py --exp_dir D --data_path P`, or see --help.

`train` below is the whole story of a run, and it ends in the loop of `engine/training/loop.py`. The way here is the
same for every command: `__main__.py` reads the flags, and `api.execute` joins the ranks, checks the command's
`outputs` and calls its `run`.

A run is all the steps in one folder. A launch is one start of this program, which begins or resumes a run. A
function is collective if all ranks must call it together.
"""

import sys

if __name__ == "__main__":
    import checkout

    checkout.register_package()  # this folder becomes the package `diptych`
    from diptych.__main__ import launch

    sys.exit(launch())  # before the slow imports below, so that --help is quick

import contextlib
import logging
from pathlib import Path

from diptych import dist
from diptych.configs.settings import Settings, UserFlags
from diptych.data.sources.fingerprint import recorded_names
from diptych.engine.evaluation.splits import data_settings
from diptych.engine.resolve import resume
from diptych.engine.resolve.checks import check_settings
from diptych.engine.resolve.inputs import log_pixels, pixel_format
from diptych.engine.results import Run
from diptych.engine.store.outputs import Output
from diptych.engine.store.run.checkpoint import Checkpoint
from diptych.engine.store.run.config_file import write_config
from diptych.engine.store.run.folder import RunFolder
from diptych.engine.store.weights import initialize_weight, read_weights, single_network
from diptych.engine.tasks import get_task, summarise_run, with_target
from diptych.engine.tracking.tracker import check_tracker_installed
from diptych.engine.training import build
from diptych.engine.training.contents import reads_folders_config, run_outputs
from diptych.engine.training.loop import Trainer
from diptych.engine.training.new_run import resolve_settings, with_method_defaults
from diptych.engine.training.run_logger import RunLogger
from diptych.engine.training.saver import Saver
from diptych.engine.training.task import Task
from diptych.utils.console import attached_console, quiet

log = logging.getLogger("diptych")


def outputs(asked: UserFlags) -> list[Output]:
    return run_outputs(asked)


def run(asked: UserFlags) -> Run:
    """The commands that train: `pretrain`, `finetune`, `segment` and `detect`."""
    with contextlib.closing(RunFolder(Path(asked["exp_dir"]))) as folder:
        train(asked, folder)
    return summarise_run(folder.path)


def train(asked: UserFlags, folder: RunFolder) -> None:
    """Start or resume a run. No file is changed until everything that can be refused has been checked.

    `asked` has only the flags that the user set, and `settings` will have a value for every flag. The `task` is
    pretraining, or a kind of target. It chooses the splits, and the `method` that is built around the encoder.
    """
    started = asked.made_at

    # Settings and data. A new run resolves its settings from the data, and a resumed run has them in its checkpoint.
    checkpoint = resume.find_checkpoint(folder, asked)
    weights = None
    is_finished = checkpoint is not None and checkpoint.is_finished and folder.holds(checkpoint)
    if checkpoint:
        settings = resume.resumed_settings(checkpoint, asked)
        task = get_task(settings.run.method, settings.data.target)
        if is_finished and _needs_nothing(checkpoint, asked, settings, task, folder):
            return
        folder.lock()  # now, so that a second launch into a live run is refused before the slow scan
        source = task.open_splits(settings.data, settings.run.seed, recorded_names(checkpoint.data)).train
        task.resume(checkpoint, settings, source)
        resume.check_data(checkpoint, source)
        check_settings(settings, task.model_class, len(task.with_targets(source)))
    else:
        flags = with_method_defaults(with_target(asked))
        task = get_task(asked.or_default("method"), flags.get("target"))
        weights = dist.together(lambda: read_weights(flags.get("init_weight") or "random"))
        source = task.open_splits(data_settings(flags), asked.or_default("seed")).train
        settings = resolve_settings(flags, task, weights, source, started)
        weights = single_network(weights, "training takes one")
    if "tracker" in asked:  # a resumed run goes on without its stored one, on a node that lacks the library
        dist.on_master(lambda: check_tracker_installed(settings.logging.tracker))
    image_count = len(task.with_targets(source))
    log_pixels(pixel_format(settings.inputs))
    loader = build.build_loader(settings, task, source, checkpoint.step if checkpoint else 0)
    monitor = task.build_monitor(settings)  # scores the model as it learns

    # The encoder, the method around it, and the optimizer.
    encoder = build.build_encoder(settings, task)
    method = build.build_method(settings, task, encoder)
    if weights is not None and weights.backbone is not None:
        initialize_weight(method, weights, settings.inputs)
        task.start_head(method, weights, source, settings)
        method.reset_ema()
    for warning in method.warnings(image_count):
        log.warning(warning)
    stepper = build.build_stepper(settings, method, image_count)

    # From here on the folder is written.
    folder.lock()
    if folder.has_changed():  # another launch saved in the meantime, so go on from there
        train(asked, folder)
        return
    if not reads_folders_config(asked):  # an input is never replaced
        folder.write(lambda: write_config(folder.path, settings))
    with (
        attached_console() as console,
        RunLogger(folder, settings, task, image_count, checkpoint, started) as run_logger,
    ):
        console.set_timezone(settings.logging.timezone)
        console.back_up_to(folder.path if dist.is_local_master() else None)
        saver = Saver(folder, asked, settings, task, stepper, monitor, run_logger)
        trainer = Trainer(
            settings, build.build_feed(settings, task), stepper, monitor, run_logger, saver, task.deadline
        )
        if checkpoint:
            trainer.load_checkpoint(checkpoint)
        if is_finished:
            saver.restore_weights(trainer.step)
        del checkpoint, weights  # their tensors have been copied

        # The loop.
        run_logger.log_beginning(settings, image_count)
        trainer.run(loader)
        run_logger.log_ending()


def _needs_nothing(checkpoint: Checkpoint, asked: UserFlags, settings: Settings, task: Task, folder: RunFolder) -> bool:
    """For a finished run: whether its files are whole. Other data than it learned from is refused."""
    if "data_path" in asked or "labels" in asked:
        with quiet():
            source = task.open_splits(settings.data, settings.run.seed, recorded_names(checkpoint.data)).train
        resume.refuse_other_data(checkpoint, source, folder.path)
    if damaged := resume.damaged_files(checkpoint, folder.path):
        log.warning(f"Missing or damaged in {folder.path}: {', '.join(damaged)}. Restoring that from the checkpoint.")
        return False
    log.info(
        f"The run in {folder.path} is finished: {checkpoint.performance_desc}. Nothing was changed. "
        f"To adapt it to other images, use a new --exp_dir with --init_weight {folder.path}"
    )
    return True
