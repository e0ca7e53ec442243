"""Forked processes that run one function on a stream of jobs, and return the results in order.

torch's DataLoader does not fit a run that must survive being stopped: its workers die of the SIGTERM that a launcher
sends to the whole group, and its batches need room in /dev/shm. These pass results through anonymous memory files,
which that limit does not count and which vanish with the last process.
"""

import ctypes
import gc
import os
import pickle
import signal
import sys
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import numpy as np

from diptych.configs.errors import UserError
from diptych.data.decoding.formats import is_out_of_memory

PREFETCH = 2  # jobs in flight for each worker
_PR_SET_PDEATHSIG = 1


@dataclass
class _Worker:
    pid: int
    connection: Connection
    slots: list[int]  # one memory file for each job in flight


class Workers:
    """With a count of 0, or off Linux, the work is done in the calling process."""

    def __init__(self, function: Callable[[Any], Any], count: int) -> None:
        self.function = partial(_explaining_out_of_memory, function)
        self.count = count if sys.platform == "linux" else 0
        self.workers: list[_Worker] = []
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
        pending: deque[tuple[_Worker, int]] = deque()
        for number, job in enumerate(jobs):
            if len(self.workers) <= number < self.count:
                self.workers.append(_start(self.function))
            worker = self.workers[number % self.count]
            slot = worker.slots[number // self.count % PREFETCH]
            ready = [_receive(*pending.popleft())] if len(pending) == self.count * PREFETCH else []
            _talk(worker.connection.send, (job, slot))
            pending.append((worker, slot))
            yield from ready
            if self.turn is not turn:
                return
        while pending and self.turn is turn:
            yield _receive(*pending.popleft())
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


def _start(function: Callable[[Any], Any]) -> _Worker:
    ours, theirs = Pipe()
    slots = [os.memfd_create("diptych-batch") for _ in range(PREFETCH)]
    parent, stop_signals = os.getpid(), (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals)  # in the child, for good
    pid = -1
    try:
        if (pid := os.fork()) == 0:
            _serve(function, theirs, parent)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    theirs.close()
    return _Worker(pid, ours, slots)


def _serve(function: Callable[[Any], Any], connection: Connection, parent: int) -> NoReturn:
    try:
        gc.freeze()  # collecting the parent's objects would copy their pages, and run their finalizers here
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(1)  # the parent's thread pool does not exist here
        while os.getppid() == parent:
            job, slot = connection.recv()
            buffers: list[pickle.PickleBuffer] = []
            try:
                payload = pickle.dumps((function(job), None), protocol=5, buffer_callback=buffers.append)
            except Exception as error:
                failure = error if isinstance(error, UserError) else RuntimeError(traceback.format_exc())
                payload, buffers = pickle.dumps((None, failure)), []
            with open(slot, "wb", closefd=False) as file:
                file.seek(0)
                sizes = [file.write(payload), *(file.write(buffer.raw()) for buffer in buffers)]
            connection.send(sizes)
    finally:
        os._exit(1)


def _talk(method: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return method(*arguments)
    except (EOFError, ConnectionError):
        message = "A loader process died, most likely for lack of memory. Try fewer --dataloader_workers."
        raise UserError(message) from None


def _receive(worker: _Worker, slot: int) -> Any:
    parts = [np.empty(size, np.uint8) for size in _talk(worker.connection.recv)]
    with open(slot, "rb", closefd=False) as file:
        file.seek(0)
        for part in parts:
            file.readinto(part.data)
    result, failure = pickle.loads(parts[0].data, buffers=parts[1:])
    if failure:
        raise failure
    return result


def _stop(workers: list[_Worker], owner: int) -> None:
    if os.getpid() != owner:
        return
    for worker in workers:
        os.kill(worker.pid, signal.SIGKILL)
    while workers:
        worker = workers.pop()
        os.waitpid(worker.pid, 0)
        worker.connection.close()
        for slot in worker.slots:
            os.close(slot)
