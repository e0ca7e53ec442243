"""The select command: which images to label next, or which labels to look at again."""

import dataclasses
import logging
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.configs.settings import UserFlags
from diptych.data.skipped import printable
from diptych.data.sources.source import Source
from diptych.data.targets import labelled, open_eval_path, open_pool
from diptych.engine.inference.building import load_frozen, open_weights
from diptych.engine.labelling import list_file, selections
from diptych.engine.labelling.learner import Learner
from diptych.engine.labelling.list_file import ListFile
from diptych.engine.labelling.pool import Pool, open_lists
from diptych.engine.results import Selection
from diptych.engine.store.outputs import Output
from diptych.engine.store.weights import seeing_whole_images

log = logging.getLogger("diptych")

MOST_CHOSEN = 5000
MOST_HELD_OUT = 10_000  # of the images that only tell what is covered already


@dataclass(frozen=True)
class _Images:
    offered: Source  # to choose from
    listed: Source  # with a label to learn from, or waiting for one
    held_out: list[Source]  # never chosen, and never learned from


def outputs(asked: UserFlags) -> list[Output]:
    if "out" not in asked:
        return []
    return selections.outputs(Path(asked["out"]), grows=_grows(asked), is_of_doubts=bool(asked.get("doubtful")))


def run(asked: UserFlags) -> Selection:
    data, seed, count = asked.section(DataSettings), asked.or_default("seed"), asked.get("count")
    out, wants_doubts = Path(asked["out"]) if "out" in asked else None, bool(asked.get("doubtful"))
    _check_flags(count, out, wants_doubts)
    weights = open_weights(asked["init_weight"])
    if out and _grows(asked) and not dist.on_master(lambda: _has_rows(out, data)):
        data = dataclasses.replace(data, labels=tuple(path for path in data.labels if not _is_same(path, out)))
    images = _open_for_doubts(data) if wants_doubts else _open_for_choosing(data, "labels" in asked, count or 0, seed)

    model = load_frozen(seeing_whole_images(asked, weights), weights, images.offered)
    pool = Pool(images.offered, [images.listed, *images.held_out], model, data, seed)
    if wants_doubts:
        return dist.on_master(lambda: _list_doubts(pool, images, count, seed, out))
    return dist.on_master(lambda: _choose(pool, images, asked, out))


def _grows(asked: UserFlags) -> bool:
    is_listed = "out" in asked and any(_is_same(path, asked["out"]) for path in asked.get("labels", ()))
    return is_listed and not asked.get("doubtful")


def _is_same(path: str, other: str | Path) -> bool:
    return os.path.realpath(os.path.expanduser(path)) == os.path.realpath(other)


def _has_rows(out: Path, data: DataSettings) -> bool:
    """Opening the list also puts back what an older copy of it lacks."""
    return bool(ListFile(out, list_file.reading_options(data)).labels.entries)


def _check_flags(count: int | None, out: Path | None, wants_doubts: bool) -> None:
    if count is None and not wants_doubts:
        raise UserError("select needs --count, or --doubtful. See --help.")
    if count and count > MOST_CHOSEN and not wants_doubts:
        raise UserError(f"--count may be at most {MOST_CHOSEN:,}. Label those, and then select again.")
    if out:
        list_file.require_csv(out)


def _open_for_choosing(data: DataSettings, has_labels_flag: bool, count: int, seed: int) -> _Images:
    held_out = [other.all if other.all.targets else labelled(other.all) for other in [open_eval_path(data)] if other]
    if has_labels_flag:
        offered = open_pool(data, most=None)
        splits = open_lists(data, data.labels) if data.labels else None
        listed = splits.train if splits else offered.subset([])
        held_out += [splits.all.subset(slice(len(listed), None))] if splits else []
    else:
        offered = open_lists(data, data.data_path).train
        listed = labelled(offered)
        if len(listed) == len(offered):
            log.warning("Every image of --data_path has a label already. Those labels are ignored, to leave a choice.")
            listed = dataclasses.replace(offered.subset([]), classes=[])
        else:
            offered = offered.subset(np.flatnonzero(offered.labels < 0))
    _require_enough(len(offered), count)
    return _Images(offered, listed, [side.at_most(MOST_HELD_OUT, seed) for side in held_out])


def _open_for_doubts(data: DataSettings) -> _Images:
    """No model is kept, so held-out labels are checked like any other."""
    listed = labelled(open_lists(data, data.labels or data.data_path).all)
    if len(np.unique(listed.labels)) < 2:
        raise UserError("--doubtful needs labelled images of at least two classes. Name them with --labels.")
    return _Images(open_pool(data, most=None), listed, [])


def _require_enough(free: int, count: int) -> None:
    if count > free:
        raise UserError(f"There are only {free:,} images without a label to choose from. Lower --count.")


def _labels_by_row(pool: Pool, listed: Source) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """As the learner takes them: each row's label, whether a model picked it, and the classes that have images."""
    rows_m = pool.listed_rows[0]
    listed, rows_m = listed.subset(np.flatnonzero(rows_m >= 0)), rows_m[rows_m >= 0]
    used = np.unique(listed.labels[listed.labels >= 0])
    labels_n, is_picked_n = np.full(len(pool), -1), np.zeros(len(pool), bool)
    labels_n[rows_m] = np.where(listed.labels >= 0, np.searchsorted(used, listed.labels), -1)
    is_picked_n[rows_m] = listed.is_picked()
    return labels_n, is_picked_n, [listed.classes[label] for label in used]


def _choose(pool: Pool, images: _Images, asked: UserFlags, out: Path | None) -> Selection:
    count, data = asked["count"], asked.section(DataSettings)
    is_taken_n = np.isin(np.arange(len(pool)), np.concatenate(pool.listed_rows))
    _require_enough(int((~is_taken_n).sum()) + pool.unreadable, count)
    labels_n, is_picked_n, classes = _labels_by_row(pool, images.listed)
    learner = Learner(pool.features_nd, pool.groups_n, asked.or_default("seed"))
    progress = learner.learn(labels_n, is_picked_n, classes)
    if classes:
        log.info(f"{(labels_n >= 0).sum():,} images have a label, of {len(classes):,} classes.")
        for sentence in progress.sentences:
            log.info(printable(sentence))
    choices = learner.choose(count, progress, is_taken_n, is_picked_n)
    if not choices:
        raise UserError("Every image without a label is a near-copy of a labelled one. Add other images.")
    if len(choices) < count:
        log.warning(f"Only {len(choices):,} images were chosen, since all others are unreadable or their near-copies.")

    findings = progress.sentences if classes else []
    if out and _grows(asked):
        selections.add_to_list(ListFile(out, list_file.reading_options(data)), pool, choices, findings)
    elif out:
        selections.write_list(out, data.encoding, pool, choices, findings)
        if data.labels:
            log.info(printable(f"{out} has only the new rows. Use both: --labels {' '.join(data.labels)} {out}"))
    return _selection(pool, [choice.row for choice in choices], out, progress.scores)


def _list_doubts(pool: Pool, images: _Images, count: int | None, seed: int, out: Path | None) -> Selection:
    labels_n, is_picked_n, classes = _labels_by_row(pool, images.listed)
    progress = Learner(pool.features_nd, pool.groups_n, seed).learn(labels_n, is_picked_n, classes)
    doubts = progress.doubts[:count]
    if not doubts:
        raise UserError("There are too few labels to check any against the others. Label more images.")
    if out:
        selections.write_doubts(out, pool, doubts, labels_n, is_picked_n, classes)
    return _selection(pool, [doubt.row for doubt in doubts], out, progress.scores)


def _selection(pool: Pool, rows: list[int], out: Path | None, scores: dict[str, float]) -> Selection:
    return Selection([pool.source.name(row) for row in rows], out, out and selections.sheet_path(out), dict(scores))
