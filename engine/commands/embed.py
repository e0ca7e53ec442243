"""The embed command: one vector for each image, and the NumPy archive that holds them."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from diptych import dist
from diptych.configs.sections import DataSettings
from diptych.configs.settings import UserFlags
from diptych.data.images import open_images
from diptych.engine.commands import eval_results
from diptych.engine.evaluation.features import store_features
from diptych.engine.inference.building import load_frozen, open_weights
from diptych.engine.inference.predictor import join
from diptych.engine.results import Embeddings
from diptych.engine.store.outputs import Output
from diptych.utils.files import atomic_write, writable_folder

log = logging.getLogger("diptych")

FORMAT_VERSION = 1
REQUIRED_ARRAYS = {"format_version", "features", "paths"}


def outputs(asked: UserFlags) -> list[Output]:
    archive = [Output(Path(asked["out"]), _is_own)] if "out" in asked else []
    return archive + eval_results.outputs(asked)


def run(asked: UserFlags) -> Embeddings:
    weights = open_weights(asked["init_weight"])
    source = open_images(asked.section(DataSettings)).all
    model = load_frozen(asked, weights, source, each_image_alone=True, quick_decoding=True)
    batches = model.features(source)
    if "out" in asked:
        folder = dist.on_master(lambda: writable_folder(Path(asked["out"]).parent))
        features_nd, indices_n = store_features(batches, folder)
    else:
        results = join(batches)
        features_nd, indices_n = results["features"].numpy(), results["indices"].numpy()
    model.release()

    paths = [source.name(index) for index in indices_n]
    found = Embeddings(np.asarray(features_nd), paths, source.labels[indices_n], source.classes)
    if "out" in asked:
        dist.on_master(lambda: _write(found, Path(asked["out"])))
        log.info(f"Wrote {len(paths):,} vectors of {features_nd.shape[1]} numbers to {asked['out']}")
    eval_results.record(
        "embed", asked, model.predictor.finish("embed", {}), {"images": len(paths), "out": asked.get("out")}
    )
    return found


def _write(found: Embeddings, path: Path) -> None:
    arrays: dict[str, Any] = {"features": found.features, "paths": np.array(found.paths)}
    if found.classes:
        arrays |= {"labels": found.labels, "classes": np.array(found.classes)}
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        np.savez(file, format_version=FORMAT_VERSION, **arrays)


def _is_own(path: Path) -> bool:
    with np.load(path) as archive:
        return set(archive.files) - {"labels", "classes"} == REQUIRED_ARRAYS
