"""The score of a finetuning run that has too few labels to hold any out."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from diptych import dist
from diptych.configs.settings import Settings
from diptych.data.sources.source import Source
from diptych.engine.evaluation.monitor import Monitor, ScoredImages
from diptych.engine.evaluation.splits import FOLDS, fold_masks
from diptych.engine.inference.predictor import Results
from diptych.engine.store.weights import Weights
from diptych.engine.training import build
from diptych.models.backbones.features import with_features
from diptych.utils.console import quiet

if TYPE_CHECKING:
    from diptych.engine.tasks import Task

log = logging.getLogger("diptych")


class CrossValidatedMonitor(Monitor):
    """The run learns from every image. Each image is scored by a throwaway run that was trained without its fold.

    Those runs start from the weights of step 0, so they all take place when that step is scored. They tell how good
    the model is at the first step and at the last, and nothing of the steps between.
    """

    def __init__(self, source: Source, settings: Settings, task: Task) -> None:
        super().__init__(ScoredImages(source, source, labelled=True), settings)
        self.settings = settings
        self.task = task
        self.folds = fold_masks(source.labels, source.groups, settings.data.folds or FOLDS)
        self.fold_logits: dict[int, Tensor] = {}  # by step, a row for each image

    def score_run(
        self, modules: nn.ModuleDict, step: int, check_for_stop: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        if step == 0:
            logits_2nc = torch.zeros(2, len(self.queries), len(self.queries.classes))
            for number, scored in enumerate(self.folds, 1):
                log.info(f"Cross-validating: fold {number} of {len(self.folds)}.")
                with quiet():
                    logits_2nc[:, scored] = self._train_fold(modules["encoder"], scored, check_for_stop)
            self.fold_logits = dict(zip((0, self.settings.schedule.max_steps), logits_2nc))
        found = super().score_run(modules, step)
        if step:  # this encoder has learned the labels by which a vote of neighbours would be judged
            del found["knn_top1"]
        return found | {"folds": len(self.folds)}

    def _train_fold(self, start: nn.Module, scored: np.ndarray, check_for_stop: Callable[[], None]) -> Tensor:
        """The logits of the `scored` images, before and after training on the others."""
        settings, task = self.settings, self.task
        rows = np.flatnonzero(~scored)
        encoder = build.build_encoder(settings, task)
        model = build.build_method(settings, task, encoder, self.bank.classes)
        encoder.load_state_dict(start.state_dict())
        if not self.starts_untrained:
            task.start_head(model, Weights("the run's start"), self.bank.subset(rows), settings)
        model.reset_ema()
        before_nc = self._fold_logits(model.export_modules(), scored)

        source = self.bank.subset(np.resize(rows, max(len(rows), settings.schedule.bs)))  # repeated, to fill a batch
        stepper = build.build_stepper(settings, model, len(self.bank))
        feed = build.build_feed(settings, task)
        with contextlib.closing(build.build_loader(settings, task, source)) as loader:
            batches = iter(loader)
            for step in range(1, settings.schedule.max_steps + 1):
                check_for_stop()
                stepper.train_step(step, *feed(dist.together(lambda: next(batches))))
        return torch.stack([before_nc, self._fold_logits(model.export_modules(), scored)])

    def _fold_logits(self, modules: nn.ModuleDict, scored: np.ndarray) -> Tensor:
        network = with_features(modules["encoder"], self.features)
        batches = self.predictor.batches(self.queries.subset(np.flatnonzero(scored)))
        found = self.predictor.collect(network, batches, lambda features_bd: {"logits": modules["head"](features_bd)})
        logits_nc = torch.zeros(scored.sum(), len(self.queries.classes))
        return logits_nc.index_put_((found["indices"],), found["logits"].float())

    def _logits(self, head: nn.Module, queries: Results, step: int) -> Tensor | None:
        return self.fold_logits[step][queries["indices"]] if step in self.fold_logits else None

    def _search(self, bank: Results, queries: Results) -> tuple[Tensor, Tensor]:
        """An image's neighbours come from the other folds."""
        found, order = [], []
        for scored in self.folds:
            inside_n = torch.from_numpy(scored)[queries["indices"]]
            others, own = ({name: rows[side] for name, rows in queries.items()} for side in (~inside_n, inside_n))
            if inside_n.any() and not inside_n.all():
                ranked_qk, position_qk = super()._search(others, own)
                found.append((ranked_qk, torch.where(~inside_n)[0][position_qk]))
                order.append(torch.where(inside_n)[0])
        shown = min(position_qk.shape[1] for _, position_qk in found)
        back = torch.cat(order).argsort()
        return torch.cat([ranked for ranked, _ in found])[back], torch.cat([near[:, :shown] for _, near in found])[back]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"fold_logits": self.fold_logits}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.fold_logits = state["fold_logits"] if self.start else {}
