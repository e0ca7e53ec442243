"""--budget_minutes: how many steps fit into the time, found by timing a throwaway copy of the run."""

import contextlib
import statistics
import time

from diptych import dist
from diptych.configs.schema import Config, need
from diptych.data.sources.source import Source
from diptych.engine.training import build
from diptych.engine.training.step import Stepper

WARM_STEPS, LEAST_TIMED_STEPS = 2, 3
TRAINING_SHARE = 0.92  # the rest goes on scores, saves and the report
CLOSING_SECONDS = 2.0


def fit_steps(config: Config, source: Source, started: float) -> tuple[int, str]:
    """The steps and the reason. Setting up counts against the budget, up to half of it. Collective."""
    budget = 60 * need(config.budget_minutes)
    seconds = _time_step(config, source, patience=min(0.08 * budget, max(4.0, 0.02 * budget), 30.0))
    left = max(budget - (time.monotonic() - started) - CLOSING_SECONDS, budget / 2)
    steps = max(1, int(TRAINING_SHARE * left / seconds))
    return dist.broadcast_object((steps, f"what fits into {config.budget_minutes:g} minutes at {seconds:.3f} s a step"))


def _time_step(config: Config, source: Source, patience: float) -> float:
    stepper = Stepper(build.build_method(config, source.classes), config, build.build_schedule(config, len(source)))
    feed, times = build.build_feed(config), list[float]()
    with contextlib.closing(build.build_loader(config, source)) as loader:
        batches, enough = iter(loader), False
        while not enough:
            before = time.perf_counter()
            batch = dist.together(lambda: next(batches))
            bool(stepper(min(len(times) + 1, stepper.schedule.steps), *feed(batch))["ok"])  # waits for the device
            times.append(time.perf_counter() - before)
            timed = times[WARM_STEPS:]
            enough = dist.broadcast_object(len(timed) >= LEAST_TIMED_STEPS and sum(timed) >= patience)
    # Workers deliver in bursts, and their first batches were ready beforehand: only the later mean is fair to them.
    return max(statistics.median(timed), statistics.fmean(timed[len(timed) // 2 :]))
