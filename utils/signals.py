"""Turning a request to stop into a decision that all ranks take together."""

import contextlib
import signal
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from diptych import dist

SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]


class Interrupted(Exception):
    """Raised on all ranks at the same point."""


class StopRequest:
    """Notes the signal and nothing more. The handlers stay, since a second signal must not cut the save short."""

    def __init__(self) -> None:
        self.received = 0
        for number in SIGNALS:
            if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._note)

    def _note(self, number: int, frame: Any) -> None:
        self.received = self.received or number

    def agreed(self) -> int:
        """The signal that any rank has received, or 0. Collective."""
        number = int(dist.concat_all_gather(torch.tensor([self.received])).max())
        self.received = self.received or number
        return number

    @contextlib.contextmanager
    def interrupting(self, model: nn.Module) -> Iterator[None]:
        """Ask before each forward pass of `model`, so that a long evaluation cannot outlast the grace period."""

        def ask(*_: Any) -> None:
            if self.agreed():
                raise Interrupted

        with model.register_forward_pre_hook(ask):
            yield
