"""Processes that run one function on a stream of jobs, and return the results in order.

torch's DataLoader does not fit a run that must survive being stopped: its workers die of the SIGTERM that a launcher
sends to the whole group, and its batches need room in /dev/shm. These pass results through anonymous memory files,
which that limit does not count and which vanish with the last process. They are forked, which is safe on Linux only;
`spawned.py` serves the other systems.
"""

import ctypes
import gc
import os
import pickle
import signal
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import numpy as np

from diptych.configs.errors import UserError
from diptych.data.decoding.formats import is_out_of_memory
from diptych.data.spawned import Outcome, SpawnedWorker, attempt

PREFETCH = 2  # jobs in flight for each worker
CAN_FORK = sys.platform == "linux"
_PR_SET_PDEATHSIG = 1


class Workers:
    """With a count of 0, the work is done in the calling process. Without CAN_FORK, `function` must be picklable."""

    def __init__(self, function: Callable[[Any], Any], count: int) -> None:
        self.function = partial(_explaining_out_of_memory, function)
        self.count = count
        self.workers: list[ForkedWorker | SpawnedWorker] = []
        self.turn: object = None  # stands for the unfinished map(), if there is one
        weakref.finalize(self, _stop, self.workers, os.getpid())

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
                self.workers.append((ForkedWorker if CAN_FORK else SpawnedWorker)(self.function))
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
        _stop(self.workers, os.getpid())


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


class ForkedWorker:
    """It shares the caller's memory, so its function can be anything."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.connection, theirs = Pipe()
        self.free_slots = deque(os.memfd_create("diptych-batch") for _ in range(PREFETCH))  # a file for each job
        self.busy_slots: deque[int] = deque()
        parent, stop_signals = os.getpid(), (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals)  # in the child, for good
        try:
            self.pid = os.fork()
            if self.pid == 0:
                _serve(function, theirs, parent)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()

    def send(self, job: Any) -> None:
        self.busy_slots.append(self.free_slots.popleft())
        self.connection.send((job, self.busy_slots[-1]))

    def receive(self) -> Outcome:
        """The oldest job's result, or its failure."""
        parts = [np.empty(size, np.uint8) for size in self.connection.recv()]
        self.free_slots.append(self.busy_slots.popleft())
        with open(self.free_slots[-1], "rb", closefd=False) as file:
            file.seek(0)
            for part in parts:
                file.readinto(part.data)
        return pickle.loads(parts[0].data, buffers=parts[1:])

    def kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)

    def close(self) -> None:
        os.waitpid(self.pid, 0)
        self.connection.close()
        for slot in (*self.free_slots, *self.busy_slots):
            os.close(slot)


def _serve(function: Callable[[Any], Any], connection: Connection, parent: int) -> NoReturn:
    try:
        gc.freeze()  # collecting the parent's objects would copy their pages, and run their finalizers here
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(1)  # the parent's thread pool does not exist here
        while os.getppid() == parent:
            job, slot = connection.recv()
            buffers: list[pickle.PickleBuffer] = []
            payload = pickle.dumps(attempt(function, job), protocol=5, buffer_callback=buffers.append)
            with open(slot, "wb", closefd=False) as file:
                file.seek(0)
                sizes = [file.write(payload), *(file.write(buffer.raw()) for buffer in buffers)]
            connection.send(sizes)
    finally:
        os._exit(1)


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


def _stop(workers: list[ForkedWorker | SpawnedWorker], owner: int) -> None:
    if os.getpid() != owner:
        return
    for worker in workers:
        worker.kill()
    while workers:
        workers.pop().close()
