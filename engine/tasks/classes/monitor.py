"""A classifier's scores during finetuning: on the held-out side, or cross-validated where the labels are few."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from diptych import dist
from diptych.configs.settings import Settings
from diptych.engine.evaluation import scores
from diptych.engine.evaluation.confidence import calibrate, make_reference
from diptych.engine.evaluation.features import BLOCK
from diptych.engine.evaluation.sampling import stratified_sample
from diptych.engine.evaluation.scores import Metrics
from diptych.engine.evaluation.splits import groups_of
from diptych.engine.inference.predictor import Results
from diptych.engine.store.weights import Weights
from diptych.engine.tasks.classes import report
from diptych.engine.tasks.classes.linear import LinearClassifier
from diptych.engine.tasks.shared.knn_monitor import SHOWN_QUERIES, KnnMonitor, ScoredImages
from diptych.engine.tasks.shared.model_task import ModelTask
from diptych.engine.training import build
from diptych.models.backbones.features import with_features
from diptych.utils.console import quiet

log = logging.getLogger("diptych")


class ClassifierMonitor(KnnMonitor):
    """From trained weights, step 0 is a linear classifier, and `gain` is measured from its `linear_top1`.

    `joined` is that classifier if it is another model than step 0: if it reads a whole joined encoder, or the pool.
    """

    def __init__(self, task: ModelTask, settings: Settings, joined: LinearClassifier | None) -> None:
        super().__init__(
            self.choose_images(task, settings), settings, task.build_predictor(settings), task.splits.no_score
        )
        self.starts_joined = joined is not None
        # By step, a row for each query, where the run's head does not give them.
        self.known_logits: dict[int, Tensor] = {}
        if joined and joined.logits_nc is not None:
            self.known_logits[0] = torch.zeros(len(self.queries), len(self.queries.classes))
            scored_n = joined.scored_indices_n
            if task.splits.folds:
                scored_n = np.searchsorted(task.splits.cross_validated_rows(), scored_n)
            self.known_logits[0][scored_n] = joined.logits_nc

    def choose_images(self, task: ModelTask, settings: Settings) -> ScoredImages:
        """The whole held-out side."""
        train, val = task.splits.train, task.splits.val
        bank = train.subset(stratified_sample(train.labels, settings.scoring.eval_images))
        queries = val or train.subset(stratified_sample(train.labels, SHOWN_QUERIES))
        return ScoredImages(bank, queries, val is not None, tuple(task.splits.notes))

    def judge_features(self, modules: nn.ModuleDict, bank: Results, queries: Results) -> Metrics:
        """What `predict` needs goes into `latest` too, and so do the mistakes."""
        step, labels_q = self.latest["step"], queries["labels"]
        found = super().judge_features(modules, bank, queries)
        if step == 0 and self.starts_joined:
            found["joined"] = 1
        is_classifier = step > 0 or not self.starts_untrained
        if is_classifier:
            self.latest.pop("predicted", None)
            held_out_qd = queries["features"] if self.gives_score and not self.cross_validates else None
            self.latest["extras"] = {"reference": make_reference(bank["features"], bank["labels"], held_out_qd)}
        if not self.gives_score or (logits_qc := self.logits(modules["head"], queries, step)) is None:
            return found

        ranked_qk = scores.top_classes(logits_qc)
        groups_q = groups_of(self.queries)[queries["indices"].numpy()]
        accuracies = scores.classification_scores(ranked_qk, labels_q, groups_q, self.cross_validates)
        found |= scores.prefixed("val", accuracies)
        if is_classifier:
            known_q = torch.isin(labels_q, bank["labels"])
            temperature = self.latest["extras"]["temperature"] = calibrate(logits_qc[known_q], labels_q[known_q])[0]
            self.latest["predicted"] = self.by_query(queries, ranked_qk)
            self.latest["mistakes"] = report.surest_mistakes(logits_qc / temperature, labels_q, queries["indices"])
        if is_classifier and step == 0:
            found |= {f"linear_{name}": accuracies[name] for name in ("top1", "top1_low", "top1_high")}
        return found

    @torch.no_grad()
    def logits(self, head: nn.Module, queries: Results, step: int) -> Tensor | None:
        """None if this step's are not known."""
        if step in self.known_logits:
            return self.known_logits[step][queries["indices"]]
        if self.cross_validates:
            return None
        return torch.cat(
            [head(block_bd.to(self.predictor.device)).cpu() for block_bd in queries["features"].split(BLOCK)]
        )

    def report_data(self, encoder: nn.Module, best_step: int | None) -> dict[str, Any]:
        found = super().report_data(encoder, best_step)
        shipped = self.start if best_step == 0 else self.latest
        if "mistakes" in shipped:
            predicted_q = shipped["predicted"].numpy()
            found |= report.report_data(self.queries, predicted_q, shipped["mistakes"], self.predictor.pixel_format)
        return found

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"fold_logits": self.known_logits, "joined": self.starts_joined}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.starts_joined = state.get("joined", False)
        if state["images"] == self._signature():
            self.known_logits = state.get("fold_logits", {})


class CrossValidatedMonitor(ClassifierMonitor):
    """The run learns from every image. Each image is scored by a throwaway run that was trained without its fold.

    Those runs start from the weights of step 0, so they all take place when that step is scored. They tell how good
    the model is at the first step and at the last, and nothing of the steps between.
    """

    cross_validates = True

    def __init__(self, task: ModelTask, settings: Settings, joined: LinearClassifier | None) -> None:
        super().__init__(task, settings, joined)
        self.settings = settings
        self.task: Any = task
        self.folds = [fold[task.splits.cross_validated_rows()] for fold in task.splits.folds]  # as masks of the queries

    def choose_images(self, task: ModelTask, settings: Settings) -> ScoredImages:
        train, rows = task.splits.train, task.splits.cross_validated_rows()
        queries = train if len(rows) == len(train) else train.subset(rows)
        return ScoredImages(train, queries, True, tuple(task.splits.notes))

    def score_run(
        self, modules: nn.ModuleDict, step: int, check_for_stop: Callable[[], None] = lambda: None
    ) -> Metrics:
        if step == 0:
            logits_2nc = torch.zeros(2, len(self.queries), len(self.queries.classes))
            for number, scored in enumerate(self.folds, 1):
                log.info(f"Cross-validating: fold {number} of {len(self.folds)}.")
                with quiet():
                    logits_2nc[:, scored] = self._train_fold(modules["encoder"], number, check_for_stop)
            self.known_logits = dict(zip((0, self.settings.schedule.max_steps), logits_2nc)) | self.known_logits
        found = super().score_run(modules, step)
        # After step 0, the encoder has learned the labels by which a vote of neighbours would be judged.
        kept = {name: value for name, value in found.items() if not (step and name.startswith("knn_"))}
        return kept | {"folds": len(self.folds)}

    def _train_fold(self, start: nn.Module, number: int, check_for_stop: Callable[[], None]) -> Tensor:
        """The logits of the images that this fold scores, before and after training on the others."""
        settings, task, scored = self.settings, self.task, self.folds[number - 1]
        labelled = self.bank.subset(np.flatnonzero(~task.splits.folds[number - 1]))
        encoder = build.build_encoder(settings, task)
        model = build.build_method(settings, task, encoder)
        encoder.load_state_dict(start.state_dict())
        if not self.starts_untrained:
            task.start_head(model, Weights("the run's start"), labelled, settings, number)
        model.reset_ema()
        before_nc = self._fold_logits(model.export_modules(), scored)

        source = task.with_targets(labelled, number)
        source = source.subset(
            np.resize(np.arange(len(source)), max(len(source), settings.schedule.bs))
        )  # a whole batch
        stepper = build.build_stepper(settings, model, len(task.with_targets(self.bank)))
        feed = build.build_feed(settings, task)
        with contextlib.closing(build.loader_of(settings, task, source)) as loader:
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

    def search(self, bank: Results, queries: Results) -> tuple[Tensor, Tensor]:
        """An image's neighbours come from the other folds."""
        found, order = [], []
        for scored in self.folds:
            inside_n = torch.from_numpy(scored)[queries["indices"]]
            others, own = ({name: rows[side] for name, rows in queries.items()} for side in (~inside_n, inside_n))
            if inside_n.any() and not inside_n.all():
                ranked_qk, position_qk = super().search(others, own)
                found.append((ranked_qk, torch.where(~inside_n)[0][position_qk]))
                order.append(torch.where(inside_n)[0])
        shown = min(position_qk.shape[1] for _, position_qk in found)
        back = torch.cat(order).argsort()
        return torch.cat([ranked for ranked, _ in found])[back], torch.cat([near[:, :shown] for _, near in found])[back]
