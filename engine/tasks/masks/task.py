"""`segment`: a class for each pixel."""

from typing import Any

from torch import nn

from diptych import dist
from diptych.configs.sections import DataSettings, Size
from diptych.configs.settings import Settings, fill
from diptych.data.masks.legend import Legend
from diptych.data.masks.survey import survey_masks
from diptych.data.sources.source import Source, Splits
from diptych.data.views.maker import ViewMaker
from diptych.data.views.with_masks import MaskViewMaker
from diptych.engine.evaluation.splits import held_out_side
from diptych.engine.resolve import supervised
from diptych.engine.resolve.draft import Draft
from diptych.engine.store.run.checkpoint import Checkpoint
from diptych.engine.tasks.masks import saved
from diptych.engine.tasks.masks.monitor import MaskMonitor
from diptych.engine.tasks.masks.network import Segmenter
from diptych.engine.tasks.masks.pairs import open_pairs
from diptych.engine.training.task import RunStart, Task
from diptych.models.methods.base import Method


class Segmentation(Task):
    name = "segment"
    model_class = Segmenter
    least_scores = 2
    best_by = "val_miou"
    splits: Splits
    legend: Legend
    window: Size  # the part of an image that one input shows, in the image's pixels

    def open_splits(self, data: DataSettings, seed: int) -> Splits:
        self.splits = open_pairs(data, seed)
        return self.splits

    def begin(self, draft: Draft, source: Source, given: RunStart) -> None:
        sides = [source, held_out_side(self.splits)]
        self.legend, typical = dist.on_master(lambda: survey_masks(sides, draft["void"]))
        supervised.choose_for_segmenter(draft, source, *given, typical, Segmenter.size_rule(draft.backbone))
        are_very_large = max(typical) > supervised.LONGEST_WHOLE_SIDE  # and so are seen in parts, at their own scale
        self.window = draft["input_size"] if are_very_large else typical

    def resume(self, checkpoint: Checkpoint, settings: Settings, source: Source) -> None:
        self.legend, self.window = saved.from_extras(checkpoint.extras)

    def view_maker(self, settings: Settings) -> ViewMaker:
        return MaskViewMaker(settings.views, settings.inputs.input_size, self.legend, self.window)

    def build_monitor(self, splits: Splits, settings: Settings) -> MaskMonitor:
        return MaskMonitor(held_out_side(splits), settings, self.legend, self.window)

    def build_model(self, encoder: nn.Module, settings: Settings, classes: list[str]) -> Method:
        return Segmenter(encoder, fill(Segmenter.settings_class, settings.values()), self.legend.names)

    def classes(self, source: Source) -> list[str]:
        return self.legend.names

    def extras(self) -> dict[str, Any]:
        return saved.to_extras(self.legend, self.window)
