"""What a run's verdict and curves rest on: the rows of metrics.jsonl, and the run's settings."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diptych.configs.errors import UserError
from diptych.engine.store.run import metrics, report_data
from diptych.engine.store.run.config_file import read_config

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
    notes: Sequence[str] = ()  # on the groups that were found, and on the split
    no_score: str = ""  # why no honest score exists, if none does

    @property
    def last_scores(self) -> Row:
        return self.scores[-1] if self.scores else {}

    def headline_row(self, best_by: str | None) -> Row:
        """The scores of the weights that the folder stands for."""
        if "best_step" in self.last_scores:
            return next(row for row in self.scores if row["step"] == self.last_scores["best_step"])
        # Runs whose rows do not name that step kept the one with the highest score.
        candidates = [row for row in self.scores if best_by in row and (row["step"] or self.has_linear_start)]
        return max(candidates, key=lambda row: row[best_by or ""], default=self.last_scores)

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


def read_history(folder: Path) -> RunHistory:
    rows = metrics.read_run_rows(folder)
    if not rows:
        raise UserError(f"{folder} holds no metrics of a training run. Give --exp_dir the folder of one.")
    data = report_data.load(folder)
    return RunHistory(
        training=[row for row in rows if metrics.is_training_row(row)],
        scores=[row for row in rows if metrics.is_score_row(row)],
        settings=read_config(folder),
        images=data.get("images"),
        queries=data.get("queries"),
        commonest_share=data.get("commonest_share"),
        folder=folder.absolute(),
        notes=data.get("notes", ()),
        no_score=data.get("no_score", ""),
    )


def column(rows: Sequence[Row], key: str) -> list[float]:
    return [row[key] for row in rows if row.get(key) is not None]
