"""The auto command: find and train the best encoder for these images within a budget."""

import contextlib
import logging
import time
from pathlib import Path

import numpy as np

from diptych import dist
from diptych.configs.commands import COMMANDS
from diptych.configs.errors import UserError
from diptych.configs.sections import ComputeSettings, DataSettings, InputSettings
from diptych.configs.settings import FLAGS, UserFlags, fill, to_plain, with_absolute_paths
from diptych.data.images import open_images
from diptych.data.skipped import SkipList
from diptych.data.sources.source import Source, Splits
from diptych.engine.auto.clock import Clock
from diptych.engine.auto.probe import Probe, choose_rows
from diptych.engine.auto.result import choose_and_write
from diptych.engine.auto.search import Searcher
from diptych.engine.evaluation.splits import open_eval_path
from diptych.engine.report import page
from diptych.engine.report.search_page import summarise_search, write_search_report
from diptych.engine.resolve.draft import Draft
from diptych.engine.resolve.inputs import log_notes, log_pixels, measure_images, pixel_format, resolve_inputs
from diptych.engine.resolve.views import choose_views_by_appearance, resolve_views
from diptych.engine.results import BestEncoder
from diptych.engine.store.outputs import Output, only_appended
from diptych.engine.store.run import search_file
from diptych.engine.store.run.checkpoint import NEWEST
from diptych.engine.store.run.folder import RunFolder
from diptych.engine.store.run.search_file import Search, read_search
from diptych.engine.store.weights import joined_file, read_weights
from diptych.engine.training.contents import run_outputs
from diptych.models.methods.base import SizeRule
from diptych.utils import hardware
from diptych.utils.console import attached_console, quiet

log = logging.getLogger("diptych")

START_UP_SECONDS = 5.0  # Python's start and the imports, which came before this module's clock
UNLABELLED_PROBE = 96  # images, enough for the features' means and deviations
# Labelled images are scored once for every candidate, so their number follows the budget.
PROBE_PER_MINUTE = {"cpu": 32, "mps": 32, "cuda": 500}
LARGEST_PROBE = 2000


def outputs(asked: UserFlags) -> list[Output]:
    folder = Path(asked["exp_dir"])
    if (folder / NEWEST).exists():
        raise UserError(f"{folder} holds a training run. Give auto another --exp_dir, and that run as --init_weight.")
    tests = {
        search_file.FILE_NAME: lambda path: read_search(folder) is not None,
        joined_file.FILE_NAME: lambda path: read_search(folder) is not None,
        page.FILE_NAME: page.is_own,
        "stdout_backup.txt": only_appended,
        "stderr_backup.txt": only_appended,
    }
    of_runs = [
        output for name in ("scratch", "continued") for output in run_outputs(UserFlags({"exp_dir": folder / name}))
    ]
    return [*(Output(folder / name, is_own, "--exp_dir") for name, is_own in tests.items()), *of_runs]


def run(asked: UserFlags) -> BestEncoder:
    started = time.monotonic()
    path = Path(asked["exp_dir"])
    search, asked = _new_or_resumed(path, asked)
    if search.finished:
        log.info(f"The search in {path} is finished. Nothing was changed.")
        return summarise_search(path, search)
    clock = Clock(60 * asked["budget_minutes"], search.seconds + START_UP_SECONDS + time.monotonic() - started)

    # Look at the data. Nothing is written until it has been found usable.
    data = asked.section(DataSettings)
    splits = open_images(data)
    if asked.get("init_weight") and not search.candidates:
        with clock.paused(), quiet():
            dist.together(lambda: read_weights(asked["init_weight"]))
    if not search.inputs:
        _look_at(splits.train, asked, search)
    inputs = fill(InputSettings, UserFlags(search.inputs))
    log_pixels(pixel_format(inputs))
    probe = _make_probe(splits, data, asked, inputs, search)

    with contextlib.closing(RunFolder(path)) as folder, attached_console() as console:
        folder.lock()
        console.back_up_to(path if dist.is_local_master() else None)
        searcher = Searcher(search, asked, folder, clock, probe, splits.train)
        searcher.keep_colours_if_they_tell_classes()
        searcher.save()
        searcher.try_frozen_networks()
        searcher.train_networks()
        choose_and_write(searcher)
        search.seconds = clock.spent
        verdict = dist.on_master(lambda: write_search_report(path, search))
        search.finished = True
        searcher.save()
    log.info("\n".join([verdict.headline, *verdict.findings]))
    log.info(
        f"Finished in {search.seconds:.0f} s. Give --init_weight {path} to any command. See {path / page.FILE_NAME}"
    )
    return summarise_search(path, search)


def _new_or_resumed(path: Path, asked: UserFlags) -> tuple[Search, UserFlags]:
    """The search, and the flags that it goes on with."""
    if foreign := [name for name in asked if name not in COMMANDS["auto"].flags]:
        raise UserError(f"auto chooses --{foreign[0]} itself, or has no use for it. Leave it out; see auto --help.")

    def read() -> Search | None:
        try:
            return read_search(path)
        except (UserError, KeyError, TypeError):
            if asked.get("overwrite"):
                return None
            raise

    search = dist.on_master(read)
    if search is None:
        if missing := [f"--{name}" for name in ("data_path", "budget_minutes") if not asked.get(name)]:
            raise UserError(f"auto needs {' and '.join(missing)}. See auto --help.")
        asked = UserFlags(with_absolute_paths(asked))
        return Search(given=to_plain({name: asked[name] for name in asked if name != "overwrite"})), asked
    first = UserFlags(search.given)
    for name, value in asked.items():
        labels_are_new = name == "eval_path" and name not in first
        if labels_are_new or (not FLAGS[name].free and value != first.or_default(name)):
            raise UserError(
                f"--{name} {asked.flatten()[name]} contradicts the search in {path}, which has "
                f"{search.given.get(name, 'none')}. Leave it out to resume, or choose another --exp_dir."
            )
    if not search.finished:
        log.info(f"Resuming the search after {search.seconds:.0f} s.")
    return search, UserFlags({**first, **asked})


def _look_at(images: Source, asked: UserFlags, search: Search) -> None:
    """Fix the image that all candidates start from, and the views for training."""
    draft = Draft(asked)
    stats = measure_images(draft, images)
    log_notes(stats)
    SkipList(len(images)).check_sample(stats.unreadable, stats.sampled)
    search.inputs = to_plain(vars(resolve_inputs(draft, stats, SizeRule(multiple_of=1, at_least=16))))
    before = set(draft.values) - {"views"}
    choose_views_by_appearance(draft, stats, images)
    chosen = [name for name in draft.values if name not in before]
    resolve_views(draft, stats)
    search.views = to_plain({name: draft[name] for name in ("views", *chosen)})
    device = dist.get_device()
    search.notes.append(
        f"{len(images):,} images of about {stats.height}x{stats.width}, on {dist.get_world_size()} x {device.type} "
        f"in {hardware.pick_precision(asked.or_default('precision'), device)}."
    )
    for name, value in search.views.items():
        search.notes.append(f"Chose --{name} {value}: {draft.reasons.get(name, 'as asked')}.")
    for note in search.notes:
        log.info(note)


def _make_probe(splits: Splits, data: DataSettings, asked: UserFlags, inputs: InputSettings, search: Search) -> Probe:
    """From --eval_path, but never from its val/ unless all its labels are there. Without it, unlabelled images."""
    seed = asked.or_default("seed")
    compute = asked.section(ComputeSettings)
    labelled = open_eval_path(data)
    if labelled is None:
        if splits.train.classes:
            log.info("The labels in --data_path are not used. Give labelled images as --eval_path to choose by them.")
        rows = np.random.default_rng(seed).permutation(len(splits.train))[:UNLABELLED_PROBE]
        probe = Probe(splits.train.subset(np.sort(rows)), False, inputs, compute)
    else:
        source = labelled.train if (labelled.train.labels >= 0).any() else labelled.all
        affordable = min(LARGEST_PROBE, PROBE_PER_MINUTE[dist.get_device().type] * asked["budget_minutes"])
        probe = Probe(source.subset(choose_rows(source.labels, int(affordable), seed)), True, inputs, compute)
    if probe.labels is not None and np.count_nonzero(np.bincount(probe.labels) >= 2) < 2:
        raise UserError(f"--eval_path {data.eval_path} needs two or more images in each of two classes. Label more.")
    found = {"names": probe.names, "labels": None if probe.labels is None else probe.labels.tolist()}
    if search.probe and search.probe != found:
        log.warning("The images to score on have changed, so every candidate is tried again.")
        search.candidates = []
        search.frozen_done = False
        for training in search.trainings.values():
            training.state = "running"
    search.probe = found
    return probe
