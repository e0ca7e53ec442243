"""Diptych: self-supervised image pretraining. `torchrun main.py --exp_dir D --data_path P`, or see --help."""

if __name__ == "__main__":
    import checkout

    checkout.register_package()

from diptych import dist  # isort: skip  (first, so that it notes the launcher before the slow imports)

import contextlib
import importlib
import logging
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from diptych.configs.arguments import parse
from diptych.configs.errors import UserError
from diptych.configs.schema import Config, need
from diptych.data.decoding.libraries import configured_for_decoding
from diptych.engine.resolve import resume
from diptych.engine.resolve import rules as fitting
from diptych.engine.run.folder import RunFolder
from diptych.engine.training import build
from diptych.engine.training.loop import Trainer, is_finished
from diptych.engine.training.monitor import Monitor
from diptych.engine.training.run_logger import Journal
from diptych.engine.weights import apply_settings, initialize_weight, read_weights
from diptych.utils import hardware
from diptych.utils.console import Console

log = logging.getLogger("diptych")


def train(given: dict[str, Any], folder: RunFolder, console: Console) -> int:
    """Pretrain or finetune. Nothing is written until everything that can be refused has been checked."""
    started = time.monotonic()
    state = resume.find_checkpoint(folder, given)
    if state:
        config = resume.resumed_config(state, given)
        console.set_timezone(config.timezone)
        if is_finished(config, state["scores"]) and folder.holds(state):
            log.info(
                f"The run in {folder.path} is finished: {state['performance_desc']}. Nothing was changed. "
                f"To train it further, use a new --exp_dir with --init_weight {folder.path}"
            )
            return 0
        if folder.claim():
            return train(given, folder, console)
        splits = build.open_splits(config)
        resume.check_data(state, splits)
    else:
        config = fitting.with_method_defaults(given)
        weights = dist.together(lambda: read_weights(config.init_weight or "random"))
        splits = build.open_splits(config)
        config = fitting.fit(config.replace(**apply_settings(vars(config), weights)), splits, started)
    fitting.validate(config, len(splits.train))

    method = build.build_method(config, splits.train.classes)
    if not state and weights.backbone is not None:
        initialize_weight(method, weights)
        method.sync_average()
    schedule = build.build_schedule(config, len(splits.train), state)
    loader = build.build_loader(config, splits.train, state["step"] if state else 0)
    monitor = Monitor(config, splits, build.pixel_format(config), folder.path)

    if folder.claim():  # another launch saved in the meantime
        return train(given, folder, console)
    console.back_up_to(folder.path if dist.is_local_master() else None)
    with contextlib.closing(Journal(config, folder, len(splits.train), state, started)) as journal:
        trainer = Trainer(config, given, method, schedule, splits, monitor, journal, folder)
        if state:
            trainer.load_checkpoint(state)
            del state
        return trainer.run(loader)


def dispatch(argv: Sequence[str], console: Console) -> int:
    try:
        command, given = parse(argv)
    except UserError:
        dist.initialize()  # so that the ranks can leave it to one of them to say so
        raise
    flags = Config(**given)
    dist.initialize(flags.timeout)
    hardware.configure(flags.deterministic)
    console.set_timezone(flags.timezone)
    if command not in ("pretrain", "finetune"):
        importlib.import_module(f"diptych.engine.commands.{command}").run(flags)
        return 0
    with contextlib.closing(RunFolder(Path(need(flags.exp_dir)))) as folder:
        return train(given, folder, console)


def main(argv: Sequence[str]) -> int:
    """The exit code: 0, 2 for what the user can put right, 128 + N after signal N, otherwise 1."""
    console = Console()
    try:
        with dist.naming_lost_peers(), hardware.explaining_out_of_memory(), configured_for_decoding():
            code = dispatch(argv, console)
            dist.barrier()  # torchrun kills the other ranks when one exits with a signal's code
        dist.finalize()
        return code
    except UserError as error:
        dist.say_once(str(error), lambda message: log.error(message))
        return 2
    except dist.PeerError as error:
        log.error(str(error))
        os._exit(1)  # an orderly exit would wait for the lost peer
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception:
        log.exception("Diptych failed. Any checkpoint is whole, and the same command continues from it.")
        return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
