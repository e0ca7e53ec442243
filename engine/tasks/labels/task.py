"""`linear` and `finetune` for images that may each have several labels, or none."""

import dataclasses
from pathlib import Path

import numpy as np

from diptych.configs.sections import DataSettings
from diptych.configs.settings import UserFlags
from diptych.data.sources.source import Source, Splits
from diptych.data.sources.values.labels import matched
from diptych.data.sources.values.table import LABELS
from diptych.data.targets import read_labels
from diptych.engine.evaluation.probe import Examples
from diptych.engine.evaluation.scores import Metrics
from diptych.engine.report.charts import Curves
from diptych.engine.report.run_page import TaskReport
from diptych.engine.results import PredictedLabels
from diptych.engine.tasks.labels.linear import fit_labels
from diptych.engine.tasks.labels.readout import LabelReadout
from diptych.engine.tasks.labels.scoring import LabelScoring
from diptych.engine.tasks.shared.values.linear import FittedHead
from diptych.engine.tasks.shared.values.readout import Answers, ValueHead
from diptych.engine.tasks.shared.values.task import Table, ValueTask
from diptych.utils import spreadsheet

HIGHEST_WRITTEN = 0.999999  # so that the digits of the table's seal never lift a probability above 1
CURVES = Curves(
    "mAP and macro F1 (%)",
    "Means over the labels, on held-out images. AP judges the probabilities, and F1 the labels that are given.",
    {"val_map": "mAP", "val_macro_f1": "macro F1"},
    {"val_constant_map": "one answer for all"},
)


class Labelling(ValueTask):
    scoring = LabelScoring()
    readout_class = LabelReadout
    report = TaskReport(scoring.judge_run, [CURVES], "val_map", Path(__file__).parent)

    def read_targets(self, data: DataSettings) -> Splits:
        return read_labels(data)

    def fit_head(self, examples: Examples, truth_nk: np.ndarray) -> FittedHead:
        return fit_labels(examples, truth_nk)

    def known_targets(self, source: Source, names: list[str], asked: UserFlags) -> Source | None:
        if source.targets is None or source.targets.kind != LABELS:
            return None
        targets, lacking = matched(source.targets, names)
        return dataclasses.replace(source, targets=targets) if len(lacking) < len(source.targets.names) else None

    def predictions(
        self, paths: list[str], answers: Answers, head: ValueHead, scores: Metrics, asked: UserFlags
    ) -> tuple[PredictedLabels, Table]:
        labels = [[head.classes[label] for label in np.flatnonzero(own_k > 0)] for own_k in answers["margins"]]
        probabilities_nk = answers["probabilities"].astype(np.float32) if asked.get("probabilities") else None

        def cells(number: int) -> list[str]:
            own_k = () if probabilities_nk is None else probabilities_nk[number]
            return [spreadsheet.text_cell("|".join(labels[number])), *(f"{min(p, HIGHEST_WRITTEN):.6f}" for p in own_k)]

        header = ["labels"] + [f"p_{name}" for name in head.classes] * (probabilities_nk is not None)
        found = PredictedLabels(paths, labels, scores, head.classes, probabilities_nk)
        return found, Table(header, map(cells, range(len(paths))), ends_in_decimal=probabilities_nk is not None)


TASK = Labelling
