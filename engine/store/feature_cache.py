"""Features in the user's cache folder, named after everything that they depend on: contents, never paths or times."""

import contextlib
import dataclasses
import hashlib
import os
import platform
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from diptych import dist
from diptych.data.decoding.formats import Unreadable
from diptych.data.sources.source import Source
from diptych.engine.evaluation.features import checked_run
from diptych.engine.inference.predictor import Predictor, join

FORMAT_VERSION = 1
CACHE_BYTES = 4 << 30  # beyond this, the files that were used longest ago are deleted
PROBE_IMAGES = 2
PROBE_TOLERANCE = 0.05  # relative; half precision rounds differently in a batch of another size
UNUSED_FIELDS = ("origin", "module", "checkpoint")  # of `Weights`: where it lay, and what is not in the network


@dataclass(frozen=True)
class Features:
    values_nd: np.ndarray
    indices_n: np.ndarray  # the readable images
    images_per_second: float
    cached: bool = False


def cached_features(network: nn.Module, predictor: Predictor, source: Source, identity: Any) -> Features:
    """Collective. `identity` is whatever else sets the features: the weights, their flags and the images' digest."""
    parts = [FORMAT_VERSION, identity, network.state_dict(), predictor.inputs, predictor.precision, _machine(predictor)]
    path = dist.on_master(lambda: _folder() / f"{_digest(parts)}.npz")
    stored = dist.on_master(lambda: _load(path))
    if stored is not None and _still_holds(stored, network, predictor, source):
        return stored
    predictor.collect(network, predictor.batches(source.subset(slice(PROBE_IMAGES))))  # a first call is slow
    started = time.perf_counter()
    results = join(checked_run(predictor, network, source))
    speed = dist.broadcast_object(len(results["indices"]) / (time.perf_counter() - started))
    features = Features(results["features"].numpy(), results["indices"].numpy(), speed)
    dist.on_master(lambda: _save(path, features))
    return features


def digest_images(source: Source) -> str:
    """Of every byte of every image, in order."""
    digest = hashlib.sha256()
    for store, row in map(source.locate, range(len(source))):
        digest.update(store.index.name_bytes(row))
        try:
            if (path := store.path(row)) and os.path.isfile(path):
                with open(path, "rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
            else:
                digest.update(hashlib.sha256(store.head(row, 2**62)).digest())
        except (OSError, Unreadable):
            digest.update(b"unreadable")
    return digest.hexdigest()


def _still_holds(stored: Features, network: nn.Module, predictor: Predictor, source: Source) -> bool:
    """Code and libraries are not in the key, so a few images are embedded again, with those that were unreadable."""
    known = stored.indices_n[:PROBE_IMAGES]
    unreadable = np.setdiff1d(np.arange(len(source)), stored.indices_n)
    fresh = predictor.collect(network, predictor.batches(source.subset(np.concatenate([known, unreadable]))))
    expected_nd = stored.values_nd[:PROBE_IMAGES]
    if fresh["features"].shape != expected_nd.shape:
        return False
    error = np.linalg.norm(fresh["features"].numpy() - expected_nd)
    return bool(error <= PROBE_TOLERANCE * np.linalg.norm(expected_nd))


def _machine(predictor: Predictor) -> list[Any]:
    """What the stored speed depends on."""
    on_gpu = predictor.device.type == "cuda"
    device = torch.cuda.get_device_name(predictor.device) if on_gpu else platform.node()
    device += " mps" * (predictor.device.type == "mps")
    return [device, dist.get_world_size(), torch.get_num_threads(), predictor.batch_size, predictor.workers]


def _digest(value: Any) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(value):
        digest.update(piece)
    return digest.hexdigest()[:32]


def _pieces(value: Any) -> Iterator[Any]:
    if dataclasses.is_dataclass(value):
        value = {name: part for name, part in vars(value).items() if name not in UNUSED_FIELDS}
    if isinstance(value, Tensor):
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        yield value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data
    elif isinstance(value, Mapping):
        yield from _pieces(sorted(value.items(), key=lambda item: item[0]))
    elif isinstance(value, list | tuple):
        yield f"[{len(value)}]".encode()
        for part in value:
            yield from _pieces(part)
    else:
        yield f"{value!a},".encode()


def _folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "diptych", "features")


def _load(path: Path) -> Features | None:
    try:
        with np.load(path) as archive:
            if archive["format_version"] != FORMAT_VERSION:
                return None
            features = Features(archive["features"], archive["indices"], float(archive["speed"]), cached=True)
    except Exception:  # it is missing, or damaged in any way that a zip file can be
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return features


def _save(path: Path, features: Features) -> None:
    """A read-only or full cache only costs time."""
    partial = path.with_suffix(f".{os.urandom(4).hex()}.partial")  # two commands may write at once
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                np.savez(
                    file,
                    format_version=FORMAT_VERSION,
                    features=features.values_nd,
                    indices=features.indices_n,
                    speed=features.images_per_second,
                )
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        kept_bytes = 0
        for other in sorted(path.parent.iterdir(), key=os.path.getmtime, reverse=True):
            kept_bytes += other.stat().st_size
            if kept_bytes > CACHE_BYTES and other != path:
                other.unlink()
