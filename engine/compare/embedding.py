"""One contender's features, and its speed."""

import logging
import platform
import time
import zlib

import numpy as np
import torch

from diptych import dist
from diptych.data.sources.source import Source
from diptych.engine.compare.scoring import Features
from diptych.engine.inference.model import Model
from diptych.engine.inference.predictor import join

log = logging.getLogger("diptych")

TIMED_BATCHES = 2


def embed_sides(model: Model, pool: Source, held_out: Source) -> Features:
    """The features of the pool, then of the held-out images. Collective."""
    first, second = (join(model.features(side)) for side in (pool, held_out))
    cached = not any(dist.gather_object(model.predictor.computed))
    if cached:
        log.info("Its features come from the cache.")
    features_nd = torch.cat([first["features"], second["features"]]).numpy()
    indices_n = np.concatenate([first["indices"], second["indices"] + len(pool)])
    return Features(features_nd, indices_n, _speed(model, pool.subset(first["indices"].numpy())), cached)


def _speed(model: Model, source: Source) -> float:
    """The images a second that are read and embedded with no cache. It is timed once for this machine and data."""
    predictor = model.predictor
    sample = source.subset(np.linspace(0, len(source) - 1, TIMED_BATCHES * predictor.batch_size, dtype=int))
    device = torch.cuda.get_device_name(predictor.device) if predictor.device.type == "cuda" else platform.node()
    machine = (device, dist.get_world_size(), torch.get_num_threads(), predictor.batch_size, predictor.workers)
    name = f"speed {machine} {predictor.transform} {zlib.crc32(sample.column('sizes').tobytes())}"
    with model.open_cache() as cache:
        if (speed := dist.broadcast_object(cache.get_number(name))) is None:
            predictor.collect(model.encoder, predictor.batches(sample.subset(slice(2))))  # a first call is slow
            started = time.perf_counter()
            predictor.collect(model.encoder, predictor.batches(sample))
            speed = dist.broadcast_object(len(sample) / (time.perf_counter() - started))
            cache.put_number(name, speed)
    return speed
