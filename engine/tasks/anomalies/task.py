"""`anomaly`: a score, a heat map and an alarm, from good images alone."""

import dataclasses

import numpy as np
from torch import nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings, Size
from diptych.configs.settings import UserFlags, Values
from diptych.data.images import open_images
from diptych.data.masks.legend import Legend
from diptych.data.sources.source import Source, Splits
from diptych.engine.evaluation.scores import Metrics
from diptych.engine.evaluation.splits import groups_of
from diptych.engine.inference.building import load_frozen, standalone
from diptych.engine.inference.model import Model
from diptych.engine.resolve.draft import Draft
from diptych.engine.resolve.inputs import resolve_backbone
from diptych.engine.results import AnomalyAnswer, PredictedAlarms
from diptych.engine.store.weights import Weights, apply_settings, single_network
from diptych.engine.store.weights.base import SETTINGS
from diptych.engine.tasks.anomalies import answers, rules, scoring
from diptych.engine.tasks.anomalies.targets import is_defective
from diptych.engine.tasks.shared.model_task import ModelTask


class Anomalies(ModelTask):
    """It is fitted by `engine/commands/anomaly.py`, so it has only what using a model needs."""

    draws_overlays = True

    def read_targets(self, data: DataSettings) -> Splits:
        return open_images(data)

    def encoder_flags(self, flags: Values, weights: Weights) -> Values:
        """The threshold holds only for the very features that it was fitted on."""
        for name in ("input_size", "mean", "std", "channels", "resize", "crop_share"):
            if name in flags and flags[name] != weights.settings.get(name):
                raise UserError(f"--{name} would change the scores that {weights.origin} was fitted on. Leave it out.")
        return super().encoder_flags(flags, weights)

    def build_head(self, weights: Weights, encoder: nn.Module) -> answers.AlarmHead:
        return answers.AlarmHead(weights)

    def score(self, model: Model, source: Source) -> Metrics:
        return score_side(model, source).found

    def predict(self, model: Model, source: Source, asked: UserFlags) -> PredictedAlarms:
        return answers.predict(model, source, asked)


TASK = Anomalies


def load_backbone(flags: Values, weights: Weights, good: Source) -> tuple[Model, Weights, Size]:
    """The frozen network, the weights that it is built from and that are saved, and the window. Collective."""
    weights = single_network(weights, "patches are compared in the feature maps of one")
    draft = Draft(apply_settings(flags, weights))
    resolve_backbone(draft)
    typical = dist.on_master(lambda: rules.typical_size(good))
    window, size = rules.choose_sizes(flags, typical, draft.backbone, weights.settings.get("input_size"))
    whole_images = {"input_size": size, "resize": "squash", "crop_share": 1.0, "features": "last"}
    weights = standalone({**flags, **whole_images}, weights, good)
    return load_frozen({name: flags[name] for name in flags if name not in SETTINGS}, weights, good), weights, window


@dataclasses.dataclass(frozen=True)
class ScoredSide:
    source: Source  # its readable images
    scores_n: np.ndarray
    is_defective_n: np.ndarray
    found: Metrics


def score_side(
    model: Model, source: Source, legend: Legend | None = None, learned: tuple[Source, np.ndarray] | None = None
) -> ScoredSide:
    """With a `legend`, the heat maps are scored too. Collective.

    If the side has no good image, those that were `learned` from stand in, with their scores from held-out folds.
    """
    assert isinstance(model.head, answers.AlarmHead)
    is_defective_n = is_defective(source, model.head.good_classes)

    def keep(index: int, _: np.ndarray, answer: AnomalyAnswer) -> tuple[float, np.ndarray | None]:
        shape = answer.heat_map.shape
        true_hw = scoring.true_classes(source, index, shape, is_defective_n[index], legend) if legend else None
        return answer.score, None if true_hw is None else scoring.count_heat(answer.heat_map, true_hw)

    kept = answers.answer_each(model, source, keep)
    counts = {index: counts_k for index, (_, counts_k) in kept.items() if counts_k is not None}
    of_pixels = scoring.pixel_scores(np.stack([*counts.values()]), groups_of(source)[[*counts]]) if counts else {}
    source, is_defective_n = source.subset([*kept]), is_defective_n[[*kept]]
    scores_n = np.array([score for score, _ in kept.values()])
    if learned is None or not is_defective_n.all():
        found = scoring.image_scores(scores_n, is_defective_n, groups_of(source))
    else:
        good, good_scores_n = learned
        both = ((scores_n, good_scores_n), (is_defective_n, np.zeros(len(good), bool)), map(groups_of, (source, good)))
        scores_m, is_defective_m, groups_m = (np.concatenate([*pair]) for pair in both)
        found = scoring.image_scores(scores_m, is_defective_m, groups_m, counts_false_alarms=False)
    return ScoredSide(source, scores_n, is_defective_n, found | of_pixels)
