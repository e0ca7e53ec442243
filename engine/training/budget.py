"""--budget_minutes: how many steps fit into the time, found by timing a throwaway copy of the run."""

import contextlib
import statistics
import time

from diptych import dist
from diptych.configs.settings import Settings
from diptych.data.sources.source import Source
from diptych.engine.tasks import Task
from diptych.engine.training import build

WARM_STEPS = 2
LEAST_TIMED_STEPS = 3
TRAINING_SHARE = 0.92  # the rest goes on scores, saves and the report
CLOSING_SECONDS = 2.0


def steps_within_budget(settings: Settings, task: Task, source: Source, started: float) -> tuple[int, str]:
    """The steps and the reason. Setting up counts against the budget, up to half of it. Collective."""
    minutes = settings.schedule.budget_minutes or 0.0
    budget = 60 * minutes
    seconds = _time_step(settings, task, source, patience=min(0.08 * budget, max(4.0, 0.02 * budget), 30.0))
    left = max(budget - (time.monotonic() - started) - CLOSING_SECONDS, budget / 2)
    steps = max(1, int(TRAINING_SHARE * left / seconds / task.trainings))
    return dist.broadcast_object((steps, f"what fits into {minutes:g} minutes at {seconds:.3f} s a step"))


def _time_step(settings: Settings, task: Task, source: Source, patience: float) -> float:
    method = build.build_method(settings, task, build.build_encoder(settings, task), source.classes)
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
