"""Turning a request to stop into a decision that all ranks take together."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from diptych import dist
from diptych.configs.errors import Interrupted

SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]


class StopRequest:
    """Inside `with`, a signal is only noted, so that it cannot cut a step or a save short."""

    def __init__(self) -> None:
        self.received = 0  # the first signal's number
        self._earlier_handlers: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():  # no other thread may handle signals
            for number in SIGNALS:
                handler = signal.getsignal(number)
                ignored = handler == signal.SIG_IGN and number != signal.SIGINT  # as under nohup
                if handler is not None and not ignored:  # None is a handler from C, which could not be put back
                    self._earlier_handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: Any) -> None:
        self.received = self.received or number

    def check(self) -> None:
        """Raise Interrupted on all ranks if any has had a signal. Collective."""
        if number := int(dist.concat_all_gather(torch.tensor([self.received])).max()):
            raise Interrupted(number)

    @contextlib.contextmanager
    def interrupting(self, model: nn.Module) -> Iterator[None]:
        """Ask all ranks before each forward pass of `model`, so that a long evaluation cannot outlast a stop."""
        with model.register_forward_pre_hook(lambda *_: self.check()):
            yield
