"""With --labels, the end of a search: a head on its encoder and, for --min_speed, a student that is fast enough."""

import dataclasses
import functools
import logging

import numpy as np

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.settings import Values, to_plain
from diptych.data.sources.source import Source
from diptych.engine.auto import plan, speed
from diptych.engine.auto.result import join_parts
from diptych.engine.auto.search import CLOSING_SECONDS, Searcher
from diptych.engine.auto.speed import Student
from diptych.engine.auto.trainings import Trainings
from diptych.engine.evaluation.scores import describe, prefixed
from diptych.engine.inference.building import load_frozen, standalone
from diptych.engine.store.run.search_file import Candidate, ScoredModel
from diptych.engine.store.weights import Weights
from diptych.engine.store.weights.model_file import write_model
from diptych.engine.tasks.shared.linear_model import LinearModel
from diptych.engine.tasks.shared.model_task import ModelTask
from diptych.utils import hardware
from diptych.utils.console import quiet

log = logging.getLogger("diptych")

SLOW_MODEL = "slow_model.pth"  # the student's teacher
STUDENT = "student"  # its run folder


class ModelMaker:
    """`task` has opened the splits of --labels. Everything here is collective."""

    def __init__(self, searcher: Searcher, trainings: Trainings, task: ModelTask) -> None:
        self.searcher = searcher
        self.trainings = trainings
        self.search = searcher.search
        self.task = task
        self.min_speed: float | None = searcher.asked.get("min_speed")
        self._student_speed = functools.cache(lambda student: self._speed(self._untrained(student)))

    def refuse_a_speed_out_of_reach(self) -> None:
        if self.min_speed and (fastest := self._student_speed(speed.STUDENTS[-1])) < self.min_speed:
            within_reach = fastest / speed.MARGIN
            raise UserError(
                f"--min_speed {self.min_speed:g} is out of reach: on this machine, even the smallest network reads "
                f"these images at {fastest:,.0f} a second, decoding included. Give --min_speed {within_reach:.0f} or "
                "less. Smaller files, or more cores, allow more."
            )

    def reserve_time(self) -> None:
        """Once the frozen networks are tried, so that training leaves the time to make the model."""
        start, budget = self._start(), self.searcher.clock.budget
        if start and self.search.start_speed is None:
            self.search.start_speed = self._speed(join_parts(self.searcher, {start.name: 1}))
            self.searcher.save()
        images = self._labelled_count() + len(self.task.splits.pool or ())
        seconds = plan.PASSES_FOR_MODEL * images / self.search.start_speed if self.search.start_speed else 0.0
        self.searcher.reserved_seconds = min(seconds, plan.MODEL_SHARE * budget) + plan.FITTING_SECONDS
        if self._needs_student():
            self.searcher.reserved_seconds += plan.STUDENT_SHARE * budget

    def make(self) -> Weights:
        """The model that the folder is to stand for."""
        self.search.models = []
        encoder, images_per_sec = self._encoder()
        distils = self.min_speed is not None and images_per_sec < self.min_speed
        self._fit_pool_to_time(images_per_sec, plan.STUDENT_SHARE * self.searcher.clock.budget * distils)
        title = "the joined encoder" if len(self.search.chosen) > 1 else self.search.parts[0].title
        if not distils:
            return self._fit(title, encoder, images_per_sec).weights
        slow = self._fit(title, encoder, images_per_sec, is_teacher=True)
        self.searcher.folder.write(lambda: write_model(self.searcher.folder.path / SLOW_MODEL, slow.weights))
        student, weights = self._distil()
        return self._fit(student.title, weights, self._speed(weights), teacher=slow).weights

    def _encoder(self) -> tuple[Weights, float]:
        """With its speed. Where the best frozen network is fast enough, the weakest parts go until all are."""
        choices = [self.search.chosen]
        if self.min_speed and not self._needs_student() and (start := self._start()):
            ranked = sorted(self.search.parts, key=lambda part: -(part.score or 0.0))
            choices += [
                {part.name: choices[0][part.name] for part in ranked[:count]} for count in range(len(ranked) - 1, 0, -1)
            ]
            choices.append({start.name: 1})
        for chosen in choices:
            encoder = join_parts(self.searcher, chosen)
            images_per_sec = self._speed(encoder)
            if images_per_sec >= speed.MARGIN * (self.min_speed or 0):
                break
        if chosen != self.search.chosen:
            self.searcher.note("The best encoder is too slow for --min_speed, so parts of it were left out.")
            self.search.chosen, self.search.scores = chosen, {}
        return encoder, images_per_sec

    def _fit_pool_to_time(self, images_per_sec: float, later_seconds: float) -> None:
        images = self.searcher.images
        if self.search.pool_images is None:
            seconds = self.searcher.clock.left - later_seconds - plan.FITTING_SECONDS - CLOSING_SECONDS
            affordable = int(seconds * images_per_sec) - self._labelled_count()
            self.search.pool_images = min(len(images), max(plan.FEWEST_IN_POOL, affordable))
            self.searcher.save()
        if (pool := self.task.splits.pool) and self.search.pool_images < len(pool):
            self.searcher.note(f"The budget lets the model learn from {self.search.pool_images:,} unlabelled images.")
            is_kept = np.isin(pool.rows, images.at_most(self.search.pool_images).rows)
            self.task.splits = dataclasses.replace(self.task.splits, pool=pool.subset(np.flatnonzero(is_kept)))

    def _fit(
        self,
        title: str,
        encoder: Weights,
        images_per_sec: float,
        teacher: LinearModel | None = None,
        is_teacher: bool = False,
    ) -> LinearModel:
        """A teacher computes as it will in the student's run, which then finds its features in the cache."""
        log.info(f"Fitting a head on {title}, which reads {images_per_sec:,.0f} images a second.")
        asked, task = self.searcher.asked, self.task
        flags = {name: asked[name] for name in asked.keys() & {"dataloader_workers"}}
        if is_teacher:
            flags["precision"] = hardware.pick_precision(asked.or_default("precision"), dist.get_device())
        with quiet():
            model = load_frozen(flags, encoder, task.splits.train, quick_decoding=is_teacher)
        linear = task.fit_linear(model, encoder, str(self.searcher.folder.path), teacher)
        scores, verdict = dict(linear.scores), linear.verdict
        score_name = str(task.report.best_by).removeprefix("val_")
        if task.splits.test and not is_teacher:
            scores |= prefixed("test", task.score(task.with_head(model, linear.weights), task.splits.test))
            verdict.findings.append(
                f"On the test split, scored once: {describe(scores, 'test', score_name, 'images')}."
            )
        model.release()
        said = (verdict.kind, verdict.headline, verdict.findings)
        self.search.models.append(ScoredModel(title, images_per_sec, score_name, scores, *said))
        return linear

    def _distil(self) -> tuple[Student, Weights]:
        searcher = self.searcher
        if STUDENT in self.search.trainings:
            flags = self.search.trainings[STUDENT].flags
            student = Student(flags["model"], flags["input_size"])
        else:
            student = self._choose_student(searcher.clock.left)
        images = self._labelled_count() + len(self.task.splits.pool or ())
        for_head = speed.MARGIN * images / self._student_speed(student) + 2 * plan.FITTING_SECONDS
        seconds = max(searcher.clock.left - for_head - CLOSING_SECONDS, plan.LEAST_TRAINING_SECONDS)
        self.trainings.train_student(STUDENT, self._student_flags(student), seconds)
        weights = searcher.weights_of(STUDENT, "trained")
        flags = searcher.trials.complete_weights(weights, student.size, "layers").settings
        with quiet():
            return student, standalone(flags, weights, source=None)

    def _choose_student(self, seconds: float) -> Student:
        """The largest that is fast enough, and that the time lets learn."""
        assert self.min_speed
        has_download = self.searcher.fetch(speed.PRETRAINED, "download") is not None
        students = plan.students_for(self.searcher.trials.inputs.input_size[0], has_download)
        fast_enough = speed.first_fast_enough(students, self._student_speed, speed.MARGIN * self.min_speed)
        usual = [student for student in students if student.size >= plan.USUAL_STUDENT_SIZE] or students[:1]
        affordable = speed.first_fast_enough(usual, self._student_speed, plan.speed_to_learn(seconds))
        return max(fast_enough, affordable, key=students.index)

    def _student_flags(self, student: Student) -> Values:
        flags = {"config": "distill_fast", "teacher": str(self.searcher.folder.path.absolute() / SLOW_MODEL)}
        flags |= {"model": student.model, "init_weight": speed.PRETRAINED if student.is_pretrained else "random"}
        images = self.search.pool_images or len(self.searcher.images)
        chosen = plan.student_flags(student, self.search.views, images)
        return flags | chosen | to_plain({"max_images": images, "resize": self.searcher.trials.inputs.resize})

    def _untrained(self, student: Student) -> Weights:
        flags = vars(self.searcher.trials.inputs) | {"model": student.model, "input_size": (student.size, student.size)}
        with quiet():
            return standalone(flags | {"features": "layers"}, Weights("a student"), source=None)

    def _needs_student(self) -> bool:
        return self.min_speed is not None and (self.search.start_speed or 0.0) < speed.MARGIN * self.min_speed

    def _start(self) -> Candidate | None:
        return plan.network_to_continue(self.searcher.frozen())

    def _speed(self, weights: Weights) -> float:
        return speed.measure_speed(weights, self.searcher.images, self.searcher.asked)

    def _labelled_count(self) -> int:
        splits = self.task.splits
        sides: list[Source | None] = [splits.train, splits.val, splits.test]
        return sum(len(side or ()) for side in sides)
