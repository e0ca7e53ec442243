"""The auto command: find and train the best encoder for these images within a budget, and with labels a model."""

import contextlib
import functools
import logging
import time
from pathlib import Path
from typing import Any

import numpy as np

from diptych import dist
from diptych.configs.commands import COMMANDS
from diptych.configs.errors import UserError
from diptych.configs.sections import ComputeSettings, DataSettings, InputSettings
from diptych.configs.settings import FLAGS, UserFlags, fill, to_plain, with_absolute_paths
from diptych.data.images import open_images, open_labels
from diptych.data.skipped import SkipList, printable
from diptych.data.sources.fingerprint import describe_changes, fingerprint
from diptych.data.sources.source import Source, Splits
from diptych.data.targets import open_eval_path, target_kind, without_label_flags
from diptych.engine.auto.clock import Clock
from diptych.engine.auto.labels import can_choose, set_choosers_apart, without_held_out, write_image_list
from diptych.engine.auto.machine import USUAL_SIZE, measure_machine, plan_reach
from diptych.engine.auto.model import SLOW_MODEL, STUDENT, ModelMaker
from diptych.engine.auto.report import summarise_search, write_search_report
from diptych.engine.auto.result import choose_parts, join_parts
from diptych.engine.auto.search import Searcher
from diptych.engine.auto.trainings import Trainings
from diptych.engine.auto.trials import Trials, choose_rows
from diptych.engine.commands import run_command
from diptych.engine.evaluation.splits import with_groups
from diptych.engine.report import page
from diptych.engine.resolve.draft import Draft
from diptych.engine.resolve.inputs import log_notes, log_pixels, measure_images, pixel_format, resolve_inputs
from diptych.engine.resolve.views import choose_views_by_appearance, resolve_views
from diptych.engine.results import BestEncoder
from diptych.engine.store.outputs import Output, only_appended
from diptych.engine.store.run import search_file
from diptych.engine.store.run.checkpoint import NEWEST, is_whole
from diptych.engine.store.run.folder import RunFolder
from diptych.engine.store.run.search_file import Search, read_search
from diptych.engine.store.weights import Weights, read_weights, seeing_whole_images
from diptych.engine.store.weights.model_file import JOINED, write_model
from diptych.engine.tasks import task_for_target
from diptych.engine.tasks.shared.model_task import ModelTask
from diptych.engine.training.contents import run_outputs
from diptych.models.methods.base import SizeRule
from diptych.utils import hardware
from diptych.utils.console import attached_console, quiet

log = logging.getLogger("diptych")

UNLABELLED_PROBE = 96  # images, enough for the features' means and deviations
IMAGE_LIST = "images.csv"  # what the runs learn from, where that is not all of --data_path
DATA_FLAGS = ("data_path", "include", "exclude", "label_pattern", "label_column", "target", "encoding")
OTHER_FLAGS_OF_RUNS = ("stream", "channels", "resize", "seed")


def outputs(asked: UserFlags) -> list[Output]:
    folder = Path(asked["exp_dir"])
    if (folder / NEWEST).exists():
        raise UserError(f"{folder} holds a training run. Give auto another --exp_dir, and that run as --init_weight.")
    tests = {
        search_file.FILE_NAME: lambda path: read_search(folder) is not None,
        **dict.fromkeys((JOINED, SLOW_MODEL, IMAGE_LIST), lambda path: read_search(folder) is not None),
        page.FILE_NAME: page.is_own,
        "stdout_backup.txt": only_appended,
        "stderr_backup.txt": only_appended,
    }
    runs = (UserFlags({"exp_dir": folder / name}) for name in ("scratch", "continued", STUDENT))
    of_runs = [output for flags in runs for output in run_outputs(flags)]
    return [*(Output(folder / name, is_own, "--exp_dir") for name, is_own in tests.items()), *of_runs]


def run(asked: UserFlags) -> BestEncoder:
    started = asked.made_at
    path = Path(asked["exp_dir"])
    gives_data = "data_path" in asked or "labels" in asked
    search, asked = _new_or_resumed(path, asked)
    if search.finished and _is_intact(path, search, asked, gives_data):
        log.info(f"The search in {path} is finished. Nothing was changed.")
        return summarise_search(path, search)
    clock = Clock(60 * asked["budget_minutes"], search.seconds + time.monotonic() - started)

    # Look at the data. Nothing is written until it has been found usable.
    data = asked.section(DataSettings)
    images = all_images = _open_images(data).train
    task, choosers = _open_labels(data, asked)
    if task:
        images = without_held_out(images, task.splits)
    if asked.get("init_weight") and not search.candidates:
        with clock.paused(), quiet():
            dist.together(lambda: read_weights(asked["init_weight"]))
    if not search.inputs:
        _look_at(images, asked, search)
    inputs = fill(InputSettings, UserFlags(search.inputs))
    log_pixels(pixel_format(inputs))
    trials = _prepare_trials(images, choosers, asked, inputs, search)
    data_flags = _flags_of_runs(asked, None if images is all_images else path.absolute() / IMAGE_LIST)

    with contextlib.closing(RunFolder(path)) as folder, attached_console() as console:
        searcher = Searcher(search, asked, folder, clock, trials, images)
        trainings = Trainings(searcher, functools.partial(run_command, "pretrain"), data_flags)
        maker = ModelMaker(searcher, trainings, task) if task else None
        if maker and not search.candidates:
            maker.refuse_a_speed_out_of_reach()
        folder.lock()
        console.back_up_to(path if dist.is_local_master() else None)
        search.data = dist.on_master(lambda: fingerprint(all_images))
        if task:
            search.labels = _fingerprint_of_labels(data)
            search.notes += [note for note in task.splits.notes if note not in search.notes]
        searcher.keep_colours_if_they_tell_classes()
        searcher.save()
        if images is not all_images:
            write_image_list(path / IMAGE_LIST, images)
        if not search.chosen:
            searcher.try_frozen_networks(len(task.splits.pool or ()) if task else 0)
            if maker:
                maker.reserve_time()
            trainings.train_networks()
            choose_parts(searcher)
        weights = maker.make() if maker else join_parts(searcher, search.chosen)
        folder.write(lambda: write_model(path / JOINED, weights))
        search.seconds = clock.spent
        search.finished = True
        verdict = dist.on_master(lambda: write_search_report(path, search))
        searcher.save()
    log.info("\n".join(map(printable, [verdict.headline, *verdict.findings])))
    log.info(f"Finished in {search.seconds:.0f} s. {verdict.advice[-1]} See {path / page.FILE_NAME}")
    return summarise_search(path, search)


def _is_intact(path: Path, search: Search, asked: UserFlags, gives_data: bool) -> bool:
    """For a finished search: whether its encoder is whole. Other data than it learned from is refused."""
    if gives_data and search.data:
        data = asked.section(DataSettings)
        images = _open_images(data, quiet=True).train
        if changes := dist.on_master(lambda: describe_changes(search.data, images)):
            raise UserError(
                f"The search in {path} is finished, and it learned from other data: {changes}. "
                "Choose another --exp_dir."
            )
        if data.labels and search.labels != _fingerprint_of_labels(data):
            raise UserError(
                f"The search in {path} is finished, and its model learned from other labels. To fit these on its "
                f"encoder, give them to linear, with --init_weight {path}. Or choose another --exp_dir."
            )
    if dist.on_master(lambda: is_whole(path / JOINED)):
        return True
    log.warning(f"{path / JOINED} is missing or damaged. Restoring it from the search's networks.")
    return False


def _new_or_resumed(path: Path, asked: UserFlags) -> tuple[Search, UserFlags]:
    """The search, and the flags that it goes on with."""
    asked = UserFlags({name: value for name, value in asked.items() if name in COMMANDS["auto"].flags})  # of a --config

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
        if "min_speed" in asked and "labels" not in asked:
            raise UserError("--min_speed asks for a model, which takes --labels. To get some, use select or label.")
        asked = UserFlags(with_absolute_paths(asked))
        return Search(given=to_plain({name: asked[name] for name in asked if name != "overwrite"})), asked
    first = UserFlags(search.given)
    for name, value in asked.items():
        labels_are_new = name in ("eval_path", "labels") and name not in first
        if labels_are_new or (not FLAGS[name].free and value != first.or_default(name)):
            raise UserError(
                f"--{name} {asked.flatten()[name]} contradicts the search in {path}, which has "
                f"{search.given.get(name, 'none')}. Leave it out to resume, or choose another --exp_dir."
            )
    if not search.finished:
        log.info(f"Resuming the search after {search.seconds:.0f} s.")
    return search, UserFlags({**first, **asked})


def _look_at(images: Source, asked: UserFlags, search: Search) -> None:
    """Fix how far the search reaches, the image that all candidates start from, and the views for training."""
    draft = Draft(seeing_whole_images(asked, Weights("the images")))
    stats = measure_images(draft, images)
    log_notes(stats)
    SkipList(len(images)).check_sample(stats.unreadable, stats.sampled)
    precision = hardware.pick_precision(asked.or_default("precision"), dist.get_device())
    machine = measure_machine(precision)
    search.reach = plan_reach(machine, 60 * asked["budget_minutes"], min(stats.height, stats.width))
    if (size := search.reach.size) > USUAL_SIZE:
        draft.choose("input_size", (size, size))
    search.inputs = to_plain(vars(resolve_inputs(draft, stats, SizeRule(multiple_of=1, at_least=16))))
    before = set(draft.values) - {"views"}
    choose_views_by_appearance(draft, stats, images)
    chosen = [name for name in draft.values if name not in before]
    resolve_views(draft, stats)
    search.views = to_plain({name: draft[name] for name in ("views", *chosen)})
    search.notes.append(
        f"{len(images):,} images of about {stats.height}x{stats.width}, on {machine.ranks} x {dist.get_device().type} "
        f"in {precision}. With {machine.memory_bytes / 1e9:.0f} GB, and DINOv2-S at {machine.images_per_sec:,.0f} "
        f"images a second, the search goes up to {search.reach.larger_download or 'DINOv2-S'} at {size} px."
    )
    for name, value in search.views.items():
        search.notes.append(f"Chose --{name} {value}: {draft.reasons.get(name, 'as asked')}.")
    for note in search.notes:
        log.info(note)


def _open_images(data: DataSettings, quiet: bool = False) -> Splits:
    """With --labels, the account of --data_path is given when its pool is opened."""
    return open_images(without_label_flags(data) if data.labels else data, quiet=quiet or bool(data.labels))


def _open_labels(data: DataSettings, asked: UserFlags) -> tuple[ModelTask | None, Source | None]:
    """The task of --labels, and the images whose classes choose among the candidates.

    Without --labels, those are of --eval_path, but never of its val/ unless all its labels are there.
    """
    if data.labels:
        target = target_kind(data)
        task = task_for_target(target)
        task.open_splits(data, asked.or_default("seed"))
        if target != "class":
            return task, None
        task.splits, choosers = set_choosers_apart(task.splits)
        return task, choosers
    if (labelled := open_eval_path(data)) is None:
        return None, None
    return None, labelled.train if (labelled.train.labels >= 0).any() else labelled.all


def _fingerprint_of_labels(data: DataSettings) -> dict[str, Any]:
    labelled = open_labels(data, data.labels, quiet=True).all
    return dist.on_master(lambda: fingerprint(labelled))


def _flags_of_runs(asked: UserFlags, image_list: Path | None) -> dict[str, Any]:
    data = asked.section(DataSettings)
    values = vars(without_label_flags(data) if data.labels else data)
    found = (
        {"data_path": [str(image_list)]} if image_list else {name: values[name] for name in DATA_FLAGS if values[name]}
    )
    return found | {name: asked[name] for name in OTHER_FLAGS_OF_RUNS if name in asked}


def _prepare_trials(
    images: Source, choosers: Source | None, asked: UserFlags, inputs: InputSettings, search: Search
) -> Trials:
    seed, data, compute = asked.or_default("seed"), asked.section(DataSettings), asked.section(ComputeSettings)
    if choosers is None:
        if images.classes and not data.labels:
            log.info("The labels in --data_path are not used. To learn from them, give them as --labels too.")
        rows = np.random.default_rng(seed).permutation(len(images))[:UNLABELLED_PROBE]
        trials = Trials(images.subset(np.sort(rows)), False, inputs, compute)
    else:
        source = choosers.subset(choose_rows(choosers.labels, search.reach.probe_images, seed))
        if not data.labels:
            [source], notes = with_groups([source], data)
            for note in notes:
                if note not in search.notes:
                    search.notes.append(note)
                    log.info(printable(note))
        trials = Trials(source, True, inputs, compute)
    if trials.known and not can_choose(trials.known):
        raise UserError(
            f"{'--labels' if data.labels else f'--eval_path {data.eval_path}'} needs two or more readable images in "
            "each of two classes, and of different patients, parts or scenes. Label more, or leave it out."
        )
    found = {"names": trials.names, "labels": trials.known.labels_n.tolist() if trials.known else None}
    if search.probe and search.probe != found:
        log.warning("The images to score on have changed, so every candidate is tried again.")
        search.candidates, search.chosen, search.scores = [], {}, {}
        search.trainings.pop(STUDENT, None)
        search.frozen_done = False
        for training in search.trainings.values():
            training.state = "running"
    search.probe = found
    return trials
