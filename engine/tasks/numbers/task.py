"""`linear` and `finetune` for a number: a grade, a count or a measurement."""

import math
from pathlib import Path

import numpy as np

from diptych.configs.sections import DataSettings
from diptych.configs.settings import UserFlags
from diptych.data.sources.source import Source, Splits
from diptych.data.sources.values.table import NUMBER
from diptych.data.targets import read_numbers
from diptych.engine.evaluation.probe import Examples
from diptych.engine.evaluation.scores import Metrics
from diptych.engine.report.charts import Curves
from diptych.engine.report.run_page import TaskReport
from diptych.engine.results import PredictedNumbers
from diptych.engine.tasks.numbers.linear import fit_number
from diptych.engine.tasks.numbers.readout import NumberReadout
from diptych.engine.tasks.numbers.scoring import NumberScoring
from diptych.engine.tasks.shared.values.linear import FittedHead
from diptych.engine.tasks.shared.values.readout import Answers, ValueHead
from diptych.engine.tasks.shared.values.task import Table, ValueTask

WRITTEN_DIGITS = 6  # of a deviation
CURVES = Curves(
    "Mean absolute error",
    "In the number's own unit, on held-out images. Lower is better.",
    {"val_mae": "model"},
    {"val_constant_mae": "always the median"},
    from_zero=True,
)


class Regression(ValueTask):
    scoring = NumberScoring()
    readout_class = NumberReadout
    readout: NumberReadout
    report = TaskReport(scoring.judge_run, [CURVES], "val_mae", Path(__file__).parent)
    unused_in_predict = ("distance", "probabilities")

    def read_targets(self, data: DataSettings) -> Splits:
        return read_numbers(data)

    def fit_head(self, examples: Examples, truth_nk: np.ndarray) -> FittedHead:
        return fit_number(examples, truth_nk, self.readout)

    def known_targets(self, source: Source, names: list[str], asked: UserFlags) -> Source | None:
        """A column of another name may hold another quantity, unless --label_column chose it."""
        if source.targets is None or source.targets.kind != NUMBER:
            return None
        return source if "label_column" in asked or source.targets.names[0].casefold() == names[0].casefold() else None

    def predictions(
        self, paths: list[str], answers: Answers, head: ValueHead, scores: Metrics, asked: UserFlags
    ) -> tuple[PredictedNumbers, Table]:
        assert isinstance(head.readout, NumberReadout)
        header = ["value", "low", "high"]
        values_n, lows_n, highs_n = (answers[name][:, 0] for name in header)
        decimals = max(WRITTEN_DIGITS - math.ceil(math.log10(head.readout.deviation)), 1)
        cells = ([f"{number:z.{decimals}f}" for number in own] for own in zip(values_n, lows_n, highs_n))
        return PredictedNumbers(paths, values_n, lows_n, highs_n, scores), Table(header, cells, ends_in_decimal=True)


TASK = Regression
