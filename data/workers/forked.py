"""A loader process for Linux: a fork, which gets its jobs through a pipe and writes each result into a slot."""

import ctypes
import gc
import os
import signal
from collections import deque
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, NoReturn

import torch

from diptych.data.workers.slots import Slot, Slots, write_result
from diptych.data.workers.spawned import Outcome, attempt

_PR_SET_PDEATHSIG = 1


class ForkedWorker:
    """It shares the caller's memory, so its function can be anything."""

    def __init__(self, function: Callable[[Any], Any], slots: Slots) -> None:
        self.connection, theirs = Pipe()
        self.slots = slots
        self.filling: deque[Slot] = deque()  # one for each job in flight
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
        self.filling.append(self.slots.take())
        self.connection.send(job)
        send_handle(self.connection, self.filling[-1].file, self.pid)

    def receive(self) -> Outcome:
        """The oldest job's result, or its failure."""
        return self.slots.read_result(self.filling.popleft(), self.connection.recv())

    def kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)

    def close(self) -> None:
        os.waitpid(self.pid, 0)
        self.connection.close()


def _serve(function: Callable[[Any], Any], connection: Connection, parent: int) -> NoReturn:
    try:
        gc.freeze()  # collecting the parent's objects would copy their pages, and run their finalizers here
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
        torch.set_num_threads(1)  # the parent's thread pool does not exist here
        while os.getppid() == parent:
            job = connection.recv()
            with open(recv_handle(connection), "wb") as slot_file:
                spans = write_result(attempt(function, job), slot_file)
            connection.send(spans)
    finally:
        os._exit(1)
