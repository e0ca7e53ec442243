"""The select command: which images to label next."""

import logging
import tempfile
from pathlib import Path

import numpy as np

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.configs.settings import UserFlags
from diptych.data.images import open_images
from diptych.data.near_copies import find_near_copies
from diptych.data.sketches import sketch
from diptych.data.sources.source import Source
from diptych.data.targets import open_eval_path
from diptych.engine.evaluation.features import store_features
from diptych.engine.inference.building import load_frozen, open_weights
from diptych.engine.labelling import label_list, spread
from diptych.engine.results import Selection
from diptych.engine.store.outputs import Output
from diptych.engine.store.weights import seeing_whole_images
from diptych.utils.files import writable_folder

log = logging.getLogger("diptych")

MOST_CHOSEN = 5000
MOST_LOOKED_AT = 50_000  # of the images without a label
MOST_LABELLED = 10_000
SKETCH_SIDE = 64


def outputs(asked: UserFlags) -> list[Output]:
    return label_list.outputs(Path(asked["out"])) if "out" in asked else []


def run(asked: UserFlags) -> Selection:
    count, seed = asked["count"], asked.or_default("seed")
    out = Path(asked["out"]) if "out" in asked else None
    if count > MOST_CHOSEN:
        raise UserError(f"--count may be at most {MOST_CHOSEN:,}. Label those, and then select again.")
    if out and out.suffix.lower() != ".csv":
        raise UserError(f"--out {out} must end in .csv, or the list could not be read as --data_path.")
    weights = open_weights(asked["init_weight"])
    pool, labelled = _open(asked.section(DataSettings), seed)
    if count > len(pool):
        raise UserError(f"There are only {len(pool):,} images without a label to choose from. Lower --count.")
    model = load_frozen(seeing_whole_images(asked, weights), weights, pool)
    folder = dist.on_master(lambda: writable_folder(tempfile.gettempdir()))
    stored = [store_features(model.features(side), folder) for side in (pool, *labelled)]
    model.release()
    pool, *labelled = (side.subset(readable_n) for side, (_, readable_n) in zip((pool, *labelled), stored))

    rows = dist.on_master(lambda: _choose([features_nd for features_nd, _ in stored], pool, labelled, count, seed))
    model.predictor.finish("select", {})
    if not rows:
        raise UserError("Every image without a label is a near-copy of a labelled one. Add other images.")
    if len(rows) < count:
        log.warning(f"Only {len(rows):,} images were chosen, since all others are unreadable or their near-copies.")
    chosen = pool.subset(rows)
    if out:
        dist.on_master(lambda: label_list.write_list(out, chosen, model.predictor.pixel_format))
        log.info(f"Wrote {len(chosen):,} images to label to {out}. {label_list.sheet_path(out)} shows them.")
    return Selection([chosen.name(index) for index in range(len(chosen))], out, out and label_list.sheet_path(out))


def _open(data: DataSettings, seed: int) -> tuple[Source, list[Source]]:
    """The images to choose from, and those that have a label: on the training side, and in --eval_path."""
    train = open_images(data).train
    sides = [train] + [other.all for other in [open_eval_path(data)] if other]
    if (train.labels >= 0).all():
        log.warning("Every image of --data_path has a label already. Those labels are ignored, to leave a choice.")
        pool, sides = train, sides[1:]
    else:
        pool = train.subset(np.flatnonzero(train.labels < 0))
    labelled = [side.subset(np.flatnonzero(side.labels >= 0)) for side in sides]
    if known := sum(map(len, labelled)):
        log.info(f"{known:,} images have a label. The new ones will be unlike them.")
    if len(pool) > MOST_LOOKED_AT:
        log.info(f"Choosing among {MOST_LOOKED_AT:,} of the {len(pool):,} images, drawn by --seed.")
    return _at_most(pool, MOST_LOOKED_AT, seed), [_at_most(side, MOST_LABELLED, seed) for side in labelled if side]


def _at_most(source: Source, count: int, seed: int) -> Source:
    return source.subset(np.sort(np.random.default_rng(seed).permutation(len(source))[:count]))


def _choose(features: list[np.ndarray], pool: Source, labelled: list[Source], count: int, seed: int) -> list[int]:
    """`features` are the pool's, then those of each of `labelled`."""
    rng = np.random.default_rng(seed)
    directions_nk = spread.main_directions(np.concatenate(features), rng)
    sketches = [sketch(side.read(index, SKETCH_SIDE)) for side in labelled for index in range(len(side))]

    def is_no_copy(row: int) -> bool:
        own = sketch(pool.read(row, SKETCH_SIDE))
        if find_near_copies(own[None], np.array(sketches)):
            return False
        sketches.append(own)
        return True

    return spread.choose(directions_nk[: len(pool)], directions_nk[len(pool) :], count, rng, is_no_copy)
