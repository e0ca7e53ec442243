"""The scores during finetuning: on the held-out side, or cross-validated where the labels are few."""

import contextlib
import logging
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from diptych import dist
from diptych.configs.settings import Settings
from diptych.data.sources.source import Source
from diptych.data.targets import targets_of
from diptych.engine.evaluation.intervals import CROSS_VALIDATED_VARIANCE, resampled_margin
from diptych.engine.evaluation.sampling import FOLDS
from diptych.engine.evaluation.scores import Metrics, prefixed
from diptych.engine.evaluation.splits import groups_of
from diptych.engine.inference.predictor import join
from diptych.engine.tasks.shared.model_task import ModelTask
from diptych.engine.tasks.shared.values.linear import FitHead, FrozenFit, fit_start
from diptych.engine.tasks.shared.values.readout import Answers, Readout, pooled
from diptych.engine.tasks.shared.values.scoring import NOTHING_TO_SCORE, Scoring
from diptych.engine.training import build
from diptych.engine.training.monitor import Monitor
from diptych.models.backbones.features import with_features
from diptych.utils.console import quiet

log = logging.getLogger("diptych")

MOST_CALIBRATION_FOLDS = 4 * FOLDS


class ValueMonitor(Monitor):
    """From trained weights, step 0 is a linear head, and `gain` is measured from it.

    With folds, the run learns from every image, and each is scored by a throwaway run that was trained without its
    fold. Those runs take place when step 0 is scored, and tell of the first step and the last.
    """

    def __init__(
        self,
        task: ModelTask,
        settings: Settings,
        scoring: Scoring,
        readout: Callable[[], Readout],
        fit_head: FitHead,
        joined: FrozenFit | None,
    ) -> None:
        """`joined` is the head of step 0 if that reads a whole joined encoder, of which the run trains one network."""
        super().__init__(task.build_predictor(settings), task.splits.notes, task.splits.no_score)
        self.task, self.settings, self.scoring, self.readout, self.fit_head = task, settings, scoring, readout, fit_head
        self.folds = task.splits.folds
        self.source = task.splits.val or task.splits.train
        self.starts_joined = joined is not None
        self.start: dict[str, Any] = {}  # what `latest` was at step 0
        self.known: dict[int, Tensor] = {}  # by step, the outputs where the run's own head does not give them
        if joined and joined.answers:
            self.known[0] = self._placed(joined.scored_indices_n, torch.from_numpy(joined.answers["outputs"]))

    def score_run(self, modules: nn.ModuleDict, step: int, check_for_stop: Callable[[], None]) -> Metrics:
        self.latest = {"step": step}
        found: Metrics = {"joined": 1} if step == 0 and self.starts_joined else {}
        if self.folds and step == 0:
            self._cross_validate(modules["encoder"], check_for_stop)
        if self.no_score or (self.folds and step not in self.known):
            return found
        outputs_nk = self.known[step] if step in self.known else self._outputs(modules, np.arange(len(self.source)))
        self.latest["outputs"] = outputs_nk
        answers, scored = self._answers(outputs_nk)
        readout = self.readout().calibrated(answers["outputs"], targets_of(scored).values_nk, groups_of(scored))
        scores = self.scoring.scores(answers, scored, readout, bool(self.folds))
        self.latest |= {"extras": readout.to_extras(), "images": scores.get("images", 0)}
        found |= prefixed("val", scores) | ({"folds": len(self.folds)} if self.folds else {})
        if scores and step == 0 and not self.settings.run.starts_untrained:
            self.start = self.latest
            found |= {f"linear_{name}": scores[name] for name in scores if name.startswith(self.scoring.name)}
        elif scores and self.start:
            found |= self._gain(self.start["outputs"], outputs_nk)
        return found

    def _answers(self, outputs_nk: Tensor) -> tuple[Answers, Source]:
        """Thresholds and intervals are fitted on these very images. So each is answered by those of the others."""
        rows = np.flatnonzero(outputs_nk.isfinite().all(1).numpy())
        scored, own_nk = self.source.subset(rows), outputs_nk.numpy()[rows]
        fold_n = np.unique(groups_of(scored), return_inverse=True)[1] % MOST_CALIBRATION_FOLDS
        parts = []
        for inside_n in (fold_n == fold for fold in np.unique(fold_n)):
            others = scored.subset(np.flatnonzero(~inside_n))
            readout = self.readout().calibrated(own_nk[~inside_n], targets_of(others).values_nk, groups_of(others))
            parts.append((np.flatnonzero(inside_n), readout.answers(own_nk[inside_n])))
        return pooled(parts)[1], scored

    def _gain(self, before_nk: Tensor, after_nk: Tensor) -> Metrics:
        rows = np.flatnonzero((before_nk + after_nk).isfinite().all(1).numpy())
        scored = self.source.subset(rows)
        before, after = (
            self.scoring.main_score(self.readout().answers(outputs_nk.numpy()[rows]), scored)
            for outputs_nk in (before_nk, after_nk)
        )
        gain, margin = resampled_margin(
            lambda counts_n: self.scoring.sign * (after(counts_n) - before(counts_n)),
            groups_of(scored),
            CROSS_VALIDATED_VARIANCE if self.folds else 1.0,
        )
        return {"gain": gain, "gain_margin": margin}

    def _outputs(self, modules: nn.ModuleDict, rows: np.ndarray) -> Tensor:
        network, head = with_features(modules["encoder"], self.settings.backbone.features), modules["head"]
        batches = self.predictor.checked_run(network, self.source.subset(rows), lambda bd: {"outputs": head(bd)})
        found = join(batches)
        return self._placed(rows[found["indices"].numpy()], found["outputs"])

    def _placed(self, rows: np.ndarray, outputs_rk: Tensor) -> Tensor:
        """A row for each image of the source, with NaN for one that is not scored."""
        outputs_nk = torch.full((len(self.source), outputs_rk.shape[1]), torch.nan, dtype=torch.float64)
        outputs_nk[rows] = outputs_rk.double()
        return outputs_nk

    def _cross_validate(self, start: nn.Module, check_for_stop: Callable[[], None]) -> None:
        of_folds = []
        for number, left_out_n in enumerate(self.folds, 1):
            log.info(f"Cross-validating: fold {number} of {len(self.folds)}.")
            with quiet():
                of_folds.append(self._train_fold(start, left_out_n, check_for_stop))
        outputs_2nk = torch.stack(of_folds).nanmean(0)  # an image is in one fold at most
        self.known = dict(zip((0, self.settings.schedule.max_steps), outputs_2nk)) | self.known

    def _train_fold(self, start: nn.Module, left_out_n: np.ndarray, check_for_stop: Callable[[], None]) -> Tensor:
        """The outputs for the fold's scored images, before and after training on the images of the other folds."""
        settings, task = self.settings, self.task
        rows = np.flatnonzero(~left_out_n)
        scored = np.intersect1d(np.flatnonzero(left_out_n), task.splits.cross_validated_rows())
        encoder = build.build_encoder(settings, task)
        model = build.build_method(settings, task, encoder)
        encoder.load_state_dict(start.state_dict())
        if not settings.run.starts_untrained:
            fit_start(self.fit_head, model, self.predictor, self.source.subset(rows))
        model.reset_ema()
        before_nk = self._outputs(model.export_modules(), scored)

        source = self.source.subset(np.resize(rows, max(len(rows), settings.schedule.bs)))  # repeated, to fill a batch
        stepper = build.build_stepper(settings, model, len(self.source))
        feed = build.build_feed(settings, task)
        with contextlib.closing(build.build_loader(settings, task, source)) as loader:
            batches = iter(loader)
            for step in range(1, settings.schedule.max_steps + 1):
                check_for_stop()
                stepper.train_step(step, *feed(dist.together(lambda: next(batches))))
        return torch.stack([before_nk, self._outputs(model.export_modules(), scored)])

    def report_data(self, encoder: nn.Module, best_step: int | None) -> dict[str, Any]:
        found = super().report_data(encoder, best_step)
        shipped = self.start if best_step == 0 else self.latest
        if "outputs" not in shipped:
            return found
        if not shipped["images"]:
            return found | {"no_score": NOTHING_TO_SCORE}
        readout = type(self.readout()).from_extras(shipped["extras"])
        shown = self.scoring.report_data(*self._answers(shipped["outputs"]), readout, self.predictor.pixel_format)
        return found | {"queries": shipped["images"]} | shown

    def state_dict(self) -> dict[str, Any]:
        own = {"start": self.start, "known": self.known, "joined": self.starts_joined, "images": self._signature()}
        return super().state_dict() | own

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Outputs are kept only while they are for the same images."""
        self.starts_joined = state["joined"]
        if state["images"] == self._signature():
            self.latest, self.start, self.known = state["latest"], state["start"], state["known"]
        else:
            self.latest = {name: value for name, value in state["latest"].items() if name != "outputs"}

    def _signature(self) -> int:
        return zlib.crc32(self.source.rows.tobytes() + targets_of(self.source).values_nk.tobytes())
