"""--budget_minutes: how many steps fit into the time, found by timing a throwaway copy of the run."""

import contextlib
import statistics
import time

from diptych import dist
from diptych.configs.settings import Settings
from diptych.data.sources.source import Source
from diptych.engine.resolve.draft import Draft
from diptych.engine.training import build
from diptych.engine.training.task import Task
from diptych.models.methods.base import Method

WARM_STEPS = 2
LEAST_TIMED_STEPS = 3
TIMED_IMAGES = 32  # of scoring
TRAINING_SHARE = 0.92  # the rest is for a machine that slows down, and for the further scores and saves of a long run
MOST_FOR_SCORING = 0.15  # of the budget; beyond it, only the first and the last step are scored
CLOSING_SECONDS = 4.0  # for the report, and for Python's exit
SAVED_BYTES_A_SECOND = 50e6  # of the model's own; its optimizer and its several files make the rest of a disk's work
GRACE = 0.04  # of the budget: a run that would end within this is not cut short


def steps_within_budget(
    draft: Draft, trial: Settings, task: Task, least_scores: int, started: float
) -> tuple[int, str]:
    """The steps and the reason. Setting up, scoring and saving count against the budget. Collective.

    Where they would leave under a fifth of it, that much is trained all the same. Otherwise the task gets a deadline.
    """
    minutes = trial.schedule.budget_minutes or 0.0
    budget = 60 * minutes
    source = task.splits.train
    method = build.build_method(trial, task, build.build_encoder(trial, task))
    step_seconds = _time_step(method, trial, task, source, patience=min(0.08 * budget, max(4.0, 0.02 * budget), 30.0))
    image_seconds = _time_scoring(method, trial, task, source)
    if image_seconds * task.count_scored(trial, 1 + least_scores)[0] > MOST_FOR_SCORING * budget:
        draft.choose("eval_every", 0, "more scores would take too much of the budget")
    in_all, at_the_end = task.count_scored(trial, 2 if draft["eval_every"] == 0 else 1 + least_scores)
    save_seconds = sum(tensor.nbytes for tensor in method.state_dict().values()) / SAVED_BYTES_A_SECOND

    left = started + budget - time.monotonic() - image_seconds * in_all - 2 * save_seconds - CLOSING_SECONDS
    left = dist.broadcast_object(left)
    if left >= budget / 5 and task.trainings == 1:
        task.deadline = started + (1 + GRACE) * budget - image_seconds * at_the_end - save_seconds - CLOSING_SECONDS
    steps = max(1, int(TRAINING_SHARE * max(left, budget / 5) / step_seconds / task.trainings))
    steps = task.steps_in_the_time_of(steps, trial)
    return dist.broadcast_object((steps, f"what fits into {minutes:g} minutes at {step_seconds:.3f} s a step"))


def _time_scoring(method: Method, settings: Settings, task: Task, source: Source) -> float:
    """The seconds for one image."""
    sample = source.subset(slice(None, None, 1 + len(source) // (TIMED_IMAGES * dist.get_world_size())))
    before = time.perf_counter()
    task.rehearse_scoring(method.export_modules(), settings, sample)
    return dist.broadcast_object((time.perf_counter() - before) / len(sample))


def _time_step(method: Method, settings: Settings, task: Task, source: Source, patience: float) -> float:
    stepper = build.build_stepper(settings, method, len(source))
    feed = build.build_feed(settings, task)
    times: list[float] = []
    with contextlib.closing(build.build_loader(settings, task, source)) as loader:
        batches = iter(loader)
        enough = False
        while not enough:
            before = time.perf_counter()
            batch = dist.together(lambda: next(batches))
            metrics = stepper.train_step(min(len(times) + 1, stepper.schedule.steps), *feed(batch))
            bool(metrics["ok"])  # waits for the device
            times.append(time.perf_counter() - before)
            timed = times[WARM_STEPS:]
            enough = dist.broadcast_object(len(timed) >= LEAST_TIMED_STEPS and sum(timed) >= patience)
    # Workers deliver in bursts, and their first batches were ready beforehand: only the later mean is fair to them.
    return max(statistics.median(timed), statistics.fmean(timed[len(timed) // 2 :]))
