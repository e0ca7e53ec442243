"""The budget of a search."""

import contextlib
import time
from collections.abc import Iterator

from diptych import dist


class Clock:
    """`spent` is what earlier launches used. Reading it is collective, so all ranks decide alike."""

    def __init__(self, budget: float, spent: float) -> None:
        self.budget = budget
        self.origin = time.monotonic() - spent

    @property
    def spent(self) -> float:
        return dist.broadcast_object(time.monotonic() - self.origin)

    @property
    def left(self) -> float:
        return self.budget - self.spent

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For downloads, which do not count."""
        before = time.monotonic()
        try:
            yield
        finally:
            self.origin += time.monotonic() - before
