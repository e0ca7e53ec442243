"""What a task gives the `linear` command."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from diptych.engine.evaluation.scores import Metrics
from diptych.engine.evaluation.verdict import Verdict
from diptych.engine.store.weights import Weights


@dataclass(frozen=True, kw_only=True)
class LinearModel:
    weights: Weights  # the encoder with the fitted head
    noun: str  # what messages call it
    decay: float
    train_images: int
    effective_rank: float
    scores: Metrics  # without a prefix. Empty where no honest score exists
    verdict: Verdict
    facts: dict[str, str]  # for the report
    report_data: Callable[[], dict[str, Any]]  # what the task's report.html shows. It reads images, so on one rank
    recalls: dict[str, float] = field(default_factory=dict)
    guesses_fn: np.ndarray | None = None  # its answers for the pool, if its task lets a student learn those
