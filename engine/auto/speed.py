"""How many images a second a model reads on this machine, and the students from which one fast enough is chosen."""

import bisect
import contextlib
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from diptych import dist
from diptych.configs.settings import Values
from diptych.data.sources.source import Source
from diptych.engine.inference.building import load_frozen
from diptych.engine.store.weights import Weights
from diptych.utils.console import quiet

TIMED_SECONDS = 1.5
MOST_TIMED = 20_000  # images
MARGIN = 1.25  # over --min_speed, since a machine's speed drifts
PRETRAINED = "timm:resnet18.a1_in1k"


class Student(NamedTuple):
    model: str
    size: int

    @property
    def is_pretrained(self) -> bool:
        return self.model == "resnet18"

    @property
    def title(self) -> str:
        return f"{'a ResNet-18' if self.is_pretrained else 'a small network'} at {self.size} px"


# From the slowest to the fastest. Below 48 px, a ResNet-18 has too few positions left to be worth its weights.
STUDENTS = (
    *(Student("resnet18", size) for size in (224, 160, 128, 96, 80, 64, 48)),
    *(Student(f"ws_quick{width}", size) for width, size in ((40, 48), (40, 32), (24, 32), (16, 24), (8, 16))),
)


def measure_speed(weights: Weights, images: Source, flags: Values) -> float:
    """From the files to the features, in batches and in full precision as `predict` computes. Collective."""
    with quiet():
        model = load_frozen({name: flags[name] for name in flags.keys() & {"dataloader_workers"}}, weights, images)
    predictor = model.predictor
    repeated = images.subset(np.resize(np.random.default_rng(0).permutation(len(images))[:MOST_TIMED], MOST_TIMED))
    with contextlib.closing(predictor.run(model.encoder, predictor.batches(repeated))) as batches:  # type: ignore[type-var]
        next(batches)  # which starts the workers, and packs the weights
        started, count, seconds = time.perf_counter(), 0, 0.0
        for results in batches:
            count += len(results["indices"])
            if (seconds := dist.broadcast_object(time.perf_counter() - started)) >= TIMED_SECONDS:
                break
    model.release()
    return count / seconds


def first_fast_enough(students: Sequence[Student], speed_of: Callable[[Student], float], wanted: float) -> Student:
    """Or else the last."""
    place = bisect.bisect_left(students, True, hi=len(students) - 1, key=lambda student: speed_of(student) >= wanted)
    return students[place]
