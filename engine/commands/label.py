"""The label command: a page on which to label images, while a model learns and chooses what comes next."""

import logging
import signal
from pathlib import Path

import numpy as np

from diptych import dist
from diptych.configs.errors import Interrupted, UserError
from diptych.configs.sections import DataSettings
from diptych.configs.settings import UserFlags
from diptych.data.skipped import printable
from diptych.data.sources.cache import release_freed_memory
from diptych.data.sources.source import Splits
from diptych.data.targets import open_pool
from diptych.engine.inference.building import PIXELS, load_frozen, open_weights, standalone
from diptych.engine.labelling import list_file
from diptych.engine.labelling.answers import PageAnswers
from diptych.engine.labelling.batches import Batches
from diptych.engine.labelling.learner import Learner
from diptych.engine.labelling.learning import Learning
from diptych.engine.labelling.list_file import ListFile
from diptych.engine.labelling.pool import Pool, open_lists
from diptych.engine.labelling.saving import ModelSaver
from diptych.engine.labelling.server import Server
from diptych.engine.labelling.session import Session
from diptych.engine.results import Labelling
from diptych.engine.store.outputs import Output
from diptych.engine.store.weights import Weights, seeing_whole_images
from diptych.engine.store.weights.base import SETTINGS
from diptych.utils.signals import StopRequest

log = logging.getLogger("diptych")

STOP_POLL_SECONDS = 0.1


def outputs(asked: UserFlags) -> list[Output]:
    return list_file.outputs(Path(asked["out"]))


def run(asked: UserFlags) -> Labelling:
    out, data, seed = Path(asked["out"]), asked.section(DataSettings), asked.or_default("seed")
    if dist.get_world_size() > 1:
        raise UserError("label serves one page from one process. Start it without torchrun.")
    list_file.require_csv(out)
    file = ListFile(out, list_file.reading_options(data))
    listed = open_lists(data, [str(out)]) if file.labels.entries else None
    answers, server = PageAnswers(out.name), Server(asked.get("port"), asked.get("proxy_host"))
    with server.serving(answers):
        log.info(f"Open {server.url}")
        log.info(f"From another machine, first: ssh -L {server.port}:127.0.0.1:{server.port} THIS_MACHINE")
        pool, encoder = _read_images(asked, listed, answers)

        answers.report("Preparing the model")
        release_freed_memory()
        learner, session = Learner(pool.features_nd, pool.groups_n, seed), Session(pool, file)
        saver = ModelSaver(out, learner, encoder)
        with Learning(session, learner, _held_out(pool, listed)) as learning:
            answers.open(Batches(session, learning, seed), saver)
            log.info(f"The page is ready, with {len(pool):,} images. End with its Finish button, or with Ctrl-C.")
            with StopRequest() as stop:
                while not (answers.finished.wait(STOP_POLL_SECONDS) or stop.received):
                    pass
            if learning.is_behind():
                log.info("All labels are saved. Waiting for the model to finish its last fit.")

    session.refresh()
    counts = {name: file.labels.counts[name] for name in sorted(file.labels.classes())}
    log.info(printable(f"{out} has {sum(counts.values()):,} labels of {len(counts):,} classes."))
    if stop.received not in (0, signal.SIGINT):  # Ctrl-C is the usual way to end
        raise Interrupted(stop.received)
    return Labelling(out, counts, {} if learning.is_behind() else dict(learning.latest.progress.scores), saver.saved)


def _read_images(asked: UserFlags, listed: Splits | None, answers: PageAnswers) -> tuple[Pool, Weights | None]:
    """With the encoder to save, from whose very weights the features come. Raw pixels have none."""
    data = asked.section(DataSettings)
    offered = open_pool(data, most=None)
    answers.report("Loading the encoder")
    weights = open_weights(asked["init_weight"])
    flags = seeing_whole_images(asked, weights)
    if weights is not PIXELS:
        weights = standalone(flags, weights, offered)
        flags = {name: value for name, value in flags.items() if name not in SETTINGS}
    model = load_frozen(flags, weights, offered)
    pool = Pool(offered, [listed.all] if listed else [], model, data, asked.or_default("seed"), answers.report)
    return pool, None if weights is PIXELS else weights


def _held_out(pool: Pool, listed: Splits | None) -> np.ndarray:
    """The rows that the list puts into val or test. The page's model learns from them no more than `linear` does."""
    return np.isin(np.arange(len(pool)), pool.listed_rows[0][len(listed.train) :] if listed else [])
