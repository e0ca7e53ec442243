"""The embed command: one vector for each image, in a NumPy archive."""

import logging
from typing import Any

import numpy as np

from diptych import dist
from diptych.configs.schema import Config
from diptych.engine.evaluation.frozen import (
    checked_run,
    load_frozen,
    open_all,
    open_weights,
    output_file,
    record,
    store_features,
    writable_folder,
)
from diptych.utils.files import atomic_write

log = logging.getLogger("diptych")

FORMAT_VERSION = 1


def run(config: Config) -> None:
    out, weights = output_file(config, "features.npz"), open_weights(config)
    source = open_all(config)
    encoder, evaluator = load_frozen(config, weights, source)
    folder = dist.on_master(lambda: writable_folder(out.parent))
    features_nd, indices_n = store_features(checked_run(evaluator, encoder, source), folder)
    evaluator.release(encoder)

    def write() -> None:
        arrays: dict[str, Any] = {
            "features": features_nd,
            "paths": np.array([source.name(index) for index in indices_n]),
        }
        if source.classes:
            arrays |= {"labels": source.labels[indices_n], "classes": np.array(source.classes)}
        out.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(out) as file:
            np.savez(file, format_version=FORMAT_VERSION, **arrays)

    dist.on_master(write)
    record("embed", config, evaluator.finish("embed", {}), {"images": len(indices_n), "out": str(out)})
    log.info(f"Wrote {len(indices_n):,} vectors of {features_nd.shape[1]} numbers to {out}")
