"""A loader process for macOS and Windows: a new Python, which gets its function and its jobs through a pipe.

multiprocessing's `spawn` would run the user's script again, and so break one that has no `__main__` guard.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from diptych.configs.errors import UserError
from diptych.data.decoding.libraries import configured_for_decoding

Outcome = tuple[Any, Exception | None]

# It ignores the signals that stop a run, so that its rank can finish the step and save. It ends when its pipe closes.
_PROGRAM = """
import runpy, signal, sys
for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP"):
    if hasattr(signal, name):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
runpy.run_path(sys.argv[1])["register_package"]()
from diptych.data.workers.spawned import serve
serve()
"""


def attempt(function: Callable[[Any], Any], job: Any) -> Outcome:
    """The result, or a failure that can be sent to another process."""
    try:
        return function(job), None
    except Exception as error:
        return None, error if isinstance(error, UserError) else RuntimeError(traceback.format_exc())


class SpawnedWorker:
    """A thread does the talking, so that results are read while the caller trains."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.introduction = pickle.dumps(function, protocol=5)  # goes before the first job
        command = [sys.executable, "-P", "-c", _PROGRAM, str(Path(__file__).parents[2] / "checkout.py")]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        self.process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        self.thread = ThreadPoolExecutor(1)
        self.outcomes: deque[Future[Outcome]] = deque()

    def send(self, job: Any) -> None:
        self.outcomes.append(self.thread.submit(self._exchange, self.introduction + pickle.dumps(job)))
        self.introduction = b""

    def _exchange(self, message: bytes) -> Outcome:
        self.process.stdin.write(message)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)

    def receive(self) -> Outcome:
        return self.outcomes.popleft().result()

    def kill(self) -> None:
        self.process.kill()

    def close(self) -> None:
        self.thread.shutdown(cancel_futures=True)
        self.process.wait()
        self.process.stdout.close()
        with contextlib.suppress(OSError):  # a job may be left unsent
            self.process.stdin.close()


def serve() -> None:
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must stay out of the results
    with configured_for_decoding(), contextlib.suppress(EOFError, BrokenPipeError):
        function = pickle.load(sys.stdin.buffer)
        while True:
            pickle.dump(attempt(function, pickle.load(sys.stdin.buffer)), results, protocol=5)
            results.flush()
    os._exit(0)
