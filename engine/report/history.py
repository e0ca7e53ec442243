"""What a run's verdict and curves rest on: the rows of metrics.jsonl, and the run's settings."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Row = Mapping[str, Any]


@dataclass(frozen=True)
class RunHistory:
    """What a verdict rests on. The counts are None if the run was killed before it could write them down."""

    training: Sequence[Row]
    scores: Sequence[Row]
    settings: Mapping[str, Any]
    images: int | None = None
    queries: int | None = None
    commonest_share: float | None = None  # what always guessing the commonest class scores, in percent
    folder: Path | None = None

    @property
    def is_classifier(self) -> bool:
        return any("val_top1" in row for row in self.scores)

    @property
    def is_segmenter(self) -> bool:
        return any("val_miou" in row for row in self.scores)

    @property
    def has_linear_start(self) -> bool:
        """Whether step 0 was a fitted linear classifier."""
        return any("linear_top1" in row for row in self.scores)

    @property
    def from_random(self) -> bool:
        return self.settings.get("init_weight") in (None, "", "random")

    @property
    def step(self) -> int:
        return max((row["step"] for row in [*self.training, *self.scores]), default=0)

    @property
    def ending(self) -> dict[str, float]:
        """Medians over the last tenth of the training rows, so that one odd batch decides nothing."""
        rows = self.training[-max(3, len(self.training) // 10) :]
        values = {key: column(rows, key) for key in ("loss", "chance_loss", "pos_cos", "neg_cos")}
        return {"step": self.step} | {key: statistics.median(found) for key, found in values.items() if found}


def column(rows: Sequence[Row], key: str) -> list[float]:
    return [row[key] for row in rows if row.get(key) is not None]
