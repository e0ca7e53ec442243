"""Running figures, and the progress lines made of them."""

import logging
import statistics
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

import torch
from tqdm import tqdm

from diptych import dist

log = logging.getLogger("diptych")
T = TypeVar("T")


class SmoothedValue:
    """A series: its last `window` values, and its mean over all of them."""

    def __init__(self, window: int = 20) -> None:
        self.values: deque[float] = deque(maxlen=window)
        self.total, self.count = 0.0, 0

    def update(self, value: float, n: int = 1) -> None:
        self.values.append(value)
        self.total += value * n
        self.count += n

    def synchronize_between_processes(self) -> None:
        """Sum the totals across ranks. The window stays this rank's."""
        total, count = dist.allreduce(torch.tensor([self.total, self.count], dtype=torch.float64)).tolist()
        self.total, self.count = total, int(count)

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def avg(self) -> float:
        return statistics.fmean(self.values)

    @property
    def max(self) -> float:
        return max(self.values)

    @property
    def value(self) -> float:
        return self.values[-1]

    @property
    def global_avg(self) -> float:
        return self.total / self.count


class MetricLogger:
    def __init__(self, shown: tuple[str, ...] = ("loss", "pos_cos", "neg_cos"), seconds_apart: float = 10.0) -> None:
        self.meters: dict[str, SmoothedValue] = defaultdict(SmoothedValue)
        self.step_time, self.data_wait = SmoothedValue(100), SmoothedValue(100)
        self.shown, self.seconds_apart = shown, seconds_apart

    def update(self, **values: float) -> None:
        for name, value in values.items():
            self.meters[name].update(value)

    def __str__(self) -> str:
        return "  ".join(f"{name} {self.meters[name].median:.4f}" for name in self.shown if name in self.meters)

    def log_every(self, items: Iterable[T], every: int, total: int, start: int = 0) -> Iterator[T]:
        """Yield the items of steps `start` + 1 to `total`, timing them. A terminal gets a bar, a log plain lines."""
        terminal = dist.is_master() and sys.stderr.isatty()
        with tqdm(total=total, initial=start, unit="step", disable=not terminal, leave=False) as bar:
            asked, printed = time.perf_counter(), -float("inf")
            for step, item in zip(range(start + 1, total + 1), items):
                self.data_wait.update(time.perf_counter() - asked)
                yield item
                now = time.perf_counter()
                self.step_time.update(now - asked)
                asked = now
                bar.update()
                if step % every:
                    continue
                times = f"step {self.step_time.median:.3f} s  data {self.data_wait.median:.3f} s"
                bar.set_postfix_str(f"{self}  {times}", refresh=False)
                if not terminal and now - printed >= self.seconds_apart:
                    eta = timedelta(seconds=round(self.step_time.avg * (total - step)))
                    log.info(f"[{step}/{total}]  {self}  {times}  ETA {eta}", stacklevel=2)
                    printed = now
