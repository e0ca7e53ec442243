"""`segment`: a class for each pixel."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings, Size
from diptych.configs.settings import Settings, UserFlags, Values, fill
from diptych.data.masks.legend import Legend
from diptych.data.masks.survey import MASK_FLAGS, survey_masks
from diptych.data.sources.source import Source, Splits
from diptych.data.targets import read_masks
from diptych.data.views.maker import ViewMaker
from diptych.data.views.with_masks import MaskViewMaker
from diptych.engine.evaluation.sampling import SPLIT_SEED
from diptych.engine.evaluation.scores import Metrics
from diptych.engine.evaluation.splits import groups_of
from diptych.engine.inference.model import Model
from diptych.engine.resolve.draft import Draft
from diptych.engine.resolve.inputs import pixel_format
from diptych.engine.results import PredictedMasks
from diptych.engine.store.run.checkpoint import Checkpoint
from diptych.engine.store.weights import Weights
from diptych.engine.tasks.masks import answers, report, rules
from diptych.engine.tasks.masks.mixing import MixedViewMaker
from diptych.engine.tasks.masks.network import Segmenter
from diptych.engine.tasks.masks.scoring import MaskScores
from diptych.engine.tasks.shared.model_task import ModelMonitor
from diptych.engine.tasks.shared.pool import Partners, TaskWithTeacher
from diptych.engine.training.task import RunStart
from diptych.models.methods.base import Method

SHOWN_IMAGES = 6
SHOWN_SIDE = 256


class Segmentation(TaskWithTeacher):
    teacher_cost = 0.25
    model_class = Segmenter
    draws_overlays = True
    report = report.REPORT
    legend: Legend
    window: Size  # the part of an image that one input shows, in the image's pixels

    def read_targets(self, data: DataSettings) -> Splits:
        return read_masks(data)

    def begin(self, draft: Draft, source: Source, start: RunStart) -> None:
        sides = [source, *filter(None, [self.splits.val])]
        flags = [draft[name] for name in MASK_FLAGS]
        self.legend, typical = dist.on_master(lambda: survey_masks(sides, *flags))
        rules.choose_for_segmenter(draft, source, start, typical, Segmenter.size_rule(draft.backbone))
        are_very_large = max(typical) > rules.LONGEST_WHOLE_SIDE  # and so are seen in parts, at their own scale
        self.window = draft["input_size"] if are_very_large else typical

    def resume(self, checkpoint: Checkpoint, settings: Settings, source: Source) -> None:
        self.legend, self.window = answers.from_extras(checkpoint.extras)

    def view_maker(self, settings: Settings) -> ViewMaker:
        views, size = settings.views, settings.inputs.input_size
        if self.splits.pool is None or (first_epoch := self.first_epoch_with_pool(settings)) is None:
            return MaskViewMaker(views, size, self.legend, self.window)
        partners = Partners(self.splits.pool, pixel_format(settings.inputs))
        return MixedViewMaker(views, size, self.legend, self.window, partners, first_epoch)

    def build_model(self, encoder: nn.Module, settings: Settings) -> Method:
        return Segmenter(encoder, fill(Segmenter.settings_class, settings.values()), self.legend.names)

    def rehearse_scoring(self, modules: nn.ModuleDict, settings: Settings, sample: Source) -> None:
        self.score(self.model_in_training(modules, settings, self.build_predictor(settings)), sample)

    def build_monitor(self, settings: Settings) -> "MaskMonitor":
        monitor = MaskMonitor(self, settings)
        self.say_when_the_pool_joins(settings, monitor)
        return monitor

    def classes(self) -> list[str]:
        return self.legend.names

    def extras(self) -> dict[str, Any]:
        return answers.to_extras(self.legend, self.window)

    def encoder_flags(self, flags: Values, weights: Weights) -> Values:
        if flags.get("resize", "squash") != "squash":
            raise UserError("A segmenter sees all of an image. Leave out --resize.")
        return {**super().encoder_flags(flags, weights), "features": "last"}

    def build_head(self, weights: Weights, encoder: nn.Module) -> answers.MaskHead:
        return answers.MaskHead(weights, encoder)

    def score(self, model: Model, source: Source) -> Metrics:
        return score_and_show(model, source, shown=())[0]

    def predict(self, model: Model, source: Source, asked: UserFlags) -> PredictedMasks:
        return answers.write_masks(model, source, asked)


TASK = Segmentation


class MaskMonitor(ModelMonitor):
    task: Segmentation

    def score(self, model: Model, source: Source, step: int) -> Metrics:
        """The decoder of step 0 is random, so a few images are enough to draw the curve from."""
        shown = np.random.default_rng(SPLIT_SEED).permutation(len(source))[:SHOWN_IMAGES].tolist()
        if step == 0:
            return self.task.score(model, source.subset(shown))
        found, self.latest["masks"] = score_and_show(model, source, shown)
        if not found:
            raise UserError("No held-out image has a readable mask with a class in it. Check them, and --void.")
        self.latest["images"] = found["images"]
        return found

    def report_data(self, encoder: nn.Module, best_step: int | None) -> dict[str, Any]:
        found = super().report_data(encoder, best_step) | {"queries": self.latest.get("images")}
        if (val := self.task.splits.val) is None:
            return found
        masks = {index: pair for index, pair in self.latest.get("masks", {}).items() if index < len(val)}
        return found | report.overlays(val, masks, self.task.legend, self.predictor.pixel_format)


def score_and_show(model: Model, source: Source, shown: Collection[int]) -> tuple[Metrics, dict[int, Tensor]]:
    """Also gives the true and the predicted mask of the `shown` images, shrunk. Collective."""
    head = model.head
    assert isinstance(head, answers.MaskHead)
    scores = MaskScores(head.legend, source)
    pictures = {}
    for finished in head.maps(model, source):
        for class_map in finished:
            if (true_hw := scores.add(class_map)) is not None and class_map.index in shown:
                pictures[class_map.index] = torch.stack([_shrunk(true_hw), _shrunk(class_map.classes_hw)])
    found = scores.finish(groups_of(source))
    model.predictor.skipped.update(scores.unusable)
    return found, dict(sorted(pair for part in dist.gather_object(pictures) for pair in part.items()))


def _shrunk(classes_hw: np.ndarray) -> Tensor:
    image = Image.fromarray(classes_hw)
    image.thumbnail((SHOWN_SIDE, SHOWN_SIDE), Image.Resampling.NEAREST, reducing_gap=None)
    return torch.tensor(np.array(image))
