"""The features of many images: where they are kept, how they are standardised, and how varied they are."""

import contextlib
import tempfile
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from diptych import dist
from diptych.engine.inference.predictor import Results
from diptych.utils.files import write_error

BLOCK = 2048  # rows worked on at once, so that no step holds more than BLOCK x BLOCK similarities
LEAST_SCALE = 0.05  # of the features' mean deviation, or a nearly constant feature would become all noise


def mean_and_scale(blocks: Callable[[], Iterable[np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """What standardises each feature, in float64. `blocks` gives the rows in parts, and is called twice."""
    sums = [(len(block_bd), block_bd.sum(0, np.float64)) for block_bd in blocks()]
    count = sum(rows for rows, _ in sums)
    mean_d = np.sum([sum_d for _, sum_d in sums], axis=0) / count
    std_d = np.sqrt(np.sum([np.square(block_bd - mean_d).sum(0) for block_bd in blocks()], axis=0) / count)
    return mean_d, np.maximum(std_d, LEAST_SCALE * std_d.mean() + 1e-12)


def store_features(batches: Iterable[Results], folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """The features, in a nameless file in `folder` because a million may not fit in memory, and their indices.

    Collective. Only the master keeps the features; other ranks get an empty array.
    """
    with contextlib.ExitStack() as stack:
        file = None
        indices = []

        def append(features_bd: np.ndarray) -> None:
            nonlocal file
            try:
                file = file or stack.enter_context(tempfile.TemporaryFile(dir=folder, buffering=0))
                features_bd.tofile(file)
            except OSError as error:
                raise write_error(folder, error) from None

        for results in batches:
            indices.append(results["indices"].numpy().copy())
            features_bd = results["features"].numpy()
            dist.on_master(partial(append, features_bd))
        indices_n = np.concatenate(indices)
        if file is None:
            return features_bd[:0], indices_n
        return np.memmap(file, features_bd.dtype, "c", shape=(len(indices_n), features_bd.shape[1])), indices_n


def principal_components(features_nd: Tensor, count: int) -> Tensor:
    """(n, count): each row's place on the main axes, and zeros beyond the axes that there are."""
    axes_kd, _ = principal_axes(features_nd, count)
    return nn.functional.pad((features_nd - features_nd.mean(0)) @ axes_kd.T, (0, count - len(axes_kd)))


def principal_axes(features_nd: Tensor, count: int, roughly: bool = False) -> tuple[Tensor, Tensor]:
    """Up to `count` main axes as rows, and their singular values. Axes along which nothing varies are left out.

    `roughly` takes a third of the time, and finds the weakest of them only approximately.
    """
    from sklearn.decomposition import PCA  # here, because pretraining should not wait for its import

    with warnings.catch_warnings(action="ignore"):  # of a share of no variance at all
        solver = PCA(min(count, *features_nd.shape), iterated_power=1 if roughly else "auto", random_state=0)
        found = solver.fit(features_nd.numpy())
    used_k = found.singular_values_ > 1e-4 * found.singular_values_[0]
    return torch.from_numpy(found.components_[used_k]), torch.from_numpy(found.singular_values_[used_k])


def effective_rank(features_nd: Tensor) -> float:
    """RankMe: the exponential of the entropy of the normalised singular values. It is 1 when all rows are alike."""
    tall = features_nd if len(features_nd) >= features_nd.shape[1] else features_nd.T
    # The Gram matrix is far cheaper than an SVD, and double precision makes up for the squaring.
    gram = tall.new_zeros(tall.shape[1], tall.shape[1], dtype=torch.float64)
    for block in tall.split(BLOCK):
        gram.addmm_(block.double().T, block.double())
    if not gram.isfinite().all() or not gram.any():
        return 0.0
    singular = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt()
    return torch.special.entr(singular / singular.sum()).sum().exp().item()
