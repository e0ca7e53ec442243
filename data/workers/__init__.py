"""Processes that run one function on a stream of jobs, and return the results in order.

torch's DataLoader does not fit a run that must survive being stopped: its workers die of the SIGTERM that a launcher
sends to the whole group, and its batches need room in /dev/shm. Ours are forked where that is safe, which is on Linux,
and spawned elsewhere.
"""

import os
import pickle
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from diptych.configs.errors import UserError
from diptych.data.decoding.formats import is_out_of_memory
from diptych.data.workers.forked import ForkedWorker
from diptych.data.workers.slots import Slots
from diptych.data.workers.spawned import SpawnedWorker

PREFETCH = 2  # jobs in flight for each worker
CAN_FORK = sys.platform == "linux"


class Workers:
    """With a count of 0, the work is done in the calling process. Without CAN_FORK, `function` must be picklable.

    With `pin`, forked workers write their large arrays into memory that a CUDA device can read directly.
    """

    def __init__(self, function: Callable[[Any], Any], count: int, pin: bool = False) -> None:
        self.function = partial(_explaining_out_of_memory, function)
        self.count = count
        self.workers: list[ForkedWorker | SpawnedWorker] = []
        self.slots = Slots(pin)
        self.turn: object = None  # stands for the unfinished map(), if there is one
        weakref.finalize(self, _stop, self.workers, self.slots, os.getpid())

    def map(self, jobs: Iterable[Any]) -> Iterator[Any]:
        """The processes stay for the next call. Starting one ends any call that is still unfinished."""
        if not self.count:
            yield from map(self.function, jobs)
            return
        if self.turn:
            self.close()
        self.turn = turn = object()
        pending: deque[ForkedWorker | SpawnedWorker] = deque()
        for number, job in enumerate(jobs):
            if len(self.workers) <= number < self.count:
                self.workers.append(self._start_worker())
            worker = self.workers[number % self.count]
            ready = [_receive(pending.popleft())] if len(pending) == self.count * PREFETCH else []
            _talk(worker.send, job)
            pending.append(worker)
            yield from ready
            if self.turn is not turn:
                return
        while pending and self.turn is turn:
            yield _receive(pending.popleft())
        if self.turn is turn:
            self.turn = None

    def close(self) -> None:
        self.turn = None
        _stop(self.workers, self.slots, os.getpid())

    def _start_worker(self) -> ForkedWorker | SpawnedWorker:
        return ForkedWorker(self.function, self.slots) if CAN_FORK else SpawnedWorker(self.function)


def _explaining_out_of_memory(function: Callable[[Any], Any], job: Any) -> Any:
    try:
        return function(job)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            "Out of memory while preparing images. Try fewer --dataloader_workers, a lower --bs or --input_size, "
            "or a smaller copy of very large images, which `pack` makes."
        ) from None


def _talk(method: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return method(*arguments)
    except (EOFError, ConnectionError, pickle.UnpicklingError):
        message = "A loader process died, most likely for lack of memory. Try fewer --dataloader_workers."
        raise UserError(message) from None


def _receive(worker: ForkedWorker | SpawnedWorker) -> Any:
    result, failure = _talk(worker.receive)
    if failure:
        raise failure
    return result


def _stop(workers: list[ForkedWorker | SpawnedWorker], slots: Slots, owner: int) -> None:
    if os.getpid() != owner:
        return
    for worker in workers:
        worker.kill()
    while workers:
        workers.pop().close()
    slots.close()
