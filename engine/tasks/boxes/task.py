"""`detect`: a box around each object."""

import dataclasses
from collections.abc import Collection
from typing import Any

from torch import nn

from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.configs.settings import Settings, UserFlags, Values, fill
from diptych.data.boxes.stored import all_boxes, category_ids
from diptych.data.sources.source import Source, Splits
from diptych.data.targets import read_boxes
from diptych.data.views.maker import ViewMaker
from diptych.data.views.with_boxes import BoxViewMaker, Framing, Pool
from diptych.engine.evaluation.scores import Metrics
from diptych.engine.evaluation.splits import groups_of
from diptych.engine.inference.model import Model
from diptych.engine.resolve.draft import Draft
from diptych.engine.resolve.inputs import pixel_format
from diptych.engine.results import PredictedBoxes
from diptych.engine.store.run.checkpoint import Checkpoint
from diptych.engine.store.weights import Weights
from diptych.engine.tasks.boxes import answers, report, rules, scoring, tables
from diptych.engine.tasks.boxes.network import Detector
from diptych.engine.tasks.shared.model_task import ModelMonitor
from diptych.engine.tasks.shared.pool import TaskWithTeacher
from diptych.engine.training.task import RunStart
from diptych.models.methods.base import Method

POOL_SHARE = 0.4  # of the views, once the unlabelled images have joined


class Detection(TaskWithTeacher):
    teacher_cost = 0.15
    model_class = Detector
    report = report.REPORT
    answer_flags = ("min_confidence", "tile")
    framing: Framing
    box_counts: dict[str, int]  # by class, in training
    category_ids: dict[str, Any]
    asked: Values = {}  # noqa: RUF012 (it is replaced, and never changed)

    def read_targets(self, data: DataSettings) -> Splits:
        return read_boxes(data)

    def open_splits(self, data: DataSettings, seed: int, learned: Collection[str] = ()) -> Splits:
        super().open_splits(data, seed, learned)
        if self.splits.val and not any(boxes.names for boxes in all_boxes(self.splits.val)):
            no_score = "No score exists: none of the held-out images has an object in it. Give --eval_path."
            self.splits = dataclasses.replace(self.splits, no_score=no_score)
        return self.splits

    def begin(self, draft: Draft, source: Source, start: RunStart) -> None:
        self.box_counts, self.category_ids = rules.count_classes(source), category_ids(source)
        self.framing = rules.choose_for_detector(draft, source, start, Detector.size_rule(draft.backbone))

    def resume(self, checkpoint: Checkpoint, settings: Settings, source: Source) -> None:
        extras = checkpoint.extras
        self.framing = answers.framing_of(extras)
        self.box_counts, self.category_ids = extras["box_counts"], extras["category_ids"]

    def view_maker(self, settings: Settings) -> ViewMaker:
        size, counts, train = settings.inputs.input_size, list(self.box_counts.values()), self.splits.train
        side = settings.method_flags["view_size"]
        maker = BoxViewMaker(settings.views, (side, side) if side else size, size, self.framing, self.classes(), counts)
        maker.decode_no_more_than_needed({boxes.shape for boxes in all_boxes(train)})
        if self.splits.pool and (epoch := self.first_epoch_with_pool(settings)) is not None:
            maker.pool = Pool(self.splits.pool, pixel_format(settings.inputs), epoch, POOL_SHARE)
        return maker

    def build_model(self, encoder: nn.Module, settings: Settings) -> Method:
        return Detector(encoder, fill(Detector.settings_class, settings.values()), self.classes())

    def rehearse_scoring(self, modules: nn.ModuleDict, settings: Settings, sample: Source) -> None:
        self.score(self.model_in_training(modules, settings, self.build_predictor(settings)), sample)

    def build_monitor(self, settings: Settings) -> "BoxMonitor":
        monitor = BoxMonitor(self, settings)
        self.say_when_the_pool_joins(settings, monitor)
        return monitor

    def classes(self) -> list[str]:
        return list(self.box_counts)

    def extras(self) -> dict[str, Any]:
        return answers.to_extras(self.framing, self.box_counts, self.category_ids)

    def encoder_flags(self, flags: Values, weights: Weights) -> Values:
        if flags.get("resize", "pad") != "pad":
            raise UserError("A detector sees all of an image, in its own proportions. Leave out --resize.")
        self.asked = flags
        return {**super().encoder_flags(flags, weights), "features": "last"}

    def build_head(self, weights: Weights, encoder: nn.Module) -> answers.DetectorHead:
        head = answers.DetectorHead(weights, encoder)
        head.min_confidence = self.asked.get("min_confidence", head.min_confidence)
        if tile := self.asked.get("tile"):
            zoom = tile / max(head.framing.window)
            height, width = (max(1, round(zoom * side)) for side in head.framing.window)
            head.framing = Framing((height, width), zoom * head.framing.longest_box)
        return head

    def score(self, model: Model, source: Source) -> Metrics:
        return answers.Findings.of(model, source).score(groups_of(source))[0]

    def predict(self, model: Model, source: Source, asked: UserFlags) -> PredictedBoxes:
        return tables.write_boxes(model, source, asked)


TASK = Detection


class BoxMonitor(ModelMonitor):
    task: Detection

    def score(self, model: Model, source: Source, step: int) -> Metrics:
        """Also fits the threshold. The head of step 0 is random, so a few images are enough to draw the curve from."""
        if step == 0:
            return self.task.score(model, source.subset(slice(report.SHOWN_IMAGES)))
        scores, matches = answers.Findings.of(model, source).score(groups_of(source), fit_threshold=True)
        if scores:
            classes = scoring.classes_with_unknown(
                model.classes, dict(enumerate(all_boxes(source.subset(list(matches)))))
            )
            self.latest["summary"] = report.summarise(matches, classes, scores["min_confidence"])
            self.latest["extras"] = {"min_confidence": scores["min_confidence"]}
            self.latest["images"] = scores["images"]
        return scores

    def report_data(self, encoder: nn.Module, best_step: int | None) -> dict[str, Any]:
        found = super().report_data(encoder, best_step) | {"queries": self.latest.get("images")}
        if (val := self.task.splits.val) is None:
            return found
        return found | report.pictures(val, self.latest.get("summary", {}), self.predictor.pixel_format)
