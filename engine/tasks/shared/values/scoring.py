"""How a task with a row of values for each image is scored, and the verdict on its runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from diptych.data.pixels import PixelFormat
from diptych.data.sources.source import Source
from diptych.engine.evaluation.scores import Metrics, describe, figure
from diptych.engine.evaluation.verdict import Verdict
from diptych.engine.report.history import Row, RunHistory
from diptych.engine.report.pictures import LARGE_THUMBNAIL, preview, whole_thumbnail
from diptych.engine.report.verdict import judge_model
from diptych.engine.tasks.shared.values.readout import Answers

SHOWN_MISTAKES = 16
NOTHING_TO_SCORE = "No honest score exists: the held-out images do not differ in their labels. Label more images."


class Scoring(ABC):
    """A `source` has the images that the `answers` are for, with their targets and their groups."""

    name: str  # of the main score
    sign: int  # 1 if a higher one is better, and else -1

    @abstractmethod
    def main_score(self, answers: Answers, source: Source) -> Callable[[np.ndarray], float]:
        """As a function of how often each image counts."""

    @abstractmethod
    def scores(self, answers: Answers, source: Source, readout: Any, cross_validated: bool = False) -> Metrics:
        """In the form of `evaluation/scores.py`. Empty if these images can tell nothing."""

    @abstractmethod
    def judge(self, found: Row, prefix: str, images: str) -> Verdict:
        """Beside the simplest guess alone. `images` says which were scored."""

    @abstractmethod
    def report_data(self, answers: Answers, source: Source, readout: Any, pixels: PixelFormat) -> dict[str, Any]:
        """What the task's report.html shows."""

    def judge_run(self, run: RunHistory) -> Verdict:
        return judge_model(run, self.name, lambda shipped: self._judge_finetuning(run, shipped))

    def _judge_finetuning(self, run: RunHistory, shipped: Row) -> Verdict:
        first, last = run.scores[0], run.last_scores
        verdict = self.judge(shipped, "val", scored_images(shipped.get("folds", 0)))
        linear = "a linear head on the whole joined encoder" if first.get("joined") else "a linear head"
        if shipped["step"] == 0:
            verdict.headline += f" That is {linear}, which this folder stands for, since training did not beat it."
            verdict.findings.append(f"The trained network, in last.pth, scores {describe(last, 'val', self.name)}.")
            verdict.advice.append("Train for longer or at another --base_lr, or label more images.")
            verdict.kind = "no better"
        elif "gain" in last:
            gain, margin = (figure(self.name, last[name]) for name in ("gain", "gain_margin"))
            verdict.findings.append(
                f"Before training, {linear} scored {describe(first, 'linear', self.name)}. On the same images, "
                f"training gained {gain} ± {margin}."
            )
            if verdict.kind == "better" and last["gain"] <= last["gain_margin"]:
                verdict.headline += f" That is too close to tell from {linear}."
                verdict.kind = "too few labels"
        return verdict


def scored_images(folds: int) -> str:
    return f"images (cross-validated in {folds} folds)" if folds else "held-out images"


def picture(source: Source, index: int, pixels: PixelFormat) -> dict[str, Any]:
    image_hw3 = preview(source, index, pixels, LARGE_THUMBNAIL)
    return {"name": source.name(index), "image": None if image_hw3 is None else whole_thumbnail(image_hw3)}
