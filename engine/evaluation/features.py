"""One pass of a frozen network over a data set, and somewhere to keep its features."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.data.skipped import printable
from diptych.data.sources.source import Source
from diptych.engine.inference.predictor import Predictor, Results, Step, keep_features
from diptych.utils.files import write_error


def checked_run(
    predictor: Predictor, model: nn.Module, source: Source, step: Step = keep_features
) -> Iterator[Results]:
    """One pass over `source` that refuses to give a result made of nothing, or of NaN."""

    def checked(outputs_bd: Tensor) -> Results:
        return step(outputs_bd) | {"finite": outputs_bd.isfinite().all(1)}

    count = 0
    for results in predictor.run(model, predictor.batches(source), checked):
        if not (finite_b := results.pop("finite")).all():
            raise UserError(
                f"The model gives NaN or infinity for {printable(source.name(int(results['indices'][~finite_b][0])))}. "
                "Try --precision fp32; if that fails too, the weights or --mean and --std are at fault."
            )
        count += len(finite_b)
        yield results
    if not count:
        raise UserError(f"None of {len(source):,} images is readable. The check command gives the reasons.")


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
