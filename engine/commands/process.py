"""What a command changes in its process: set on entering, and put back on leaving, however it ends."""

import contextlib
from collections.abc import Iterator

import torch

from diptych import dist
from diptych.configs.sections import ComputeSettings
from diptych.data.decoding.libraries import configured_for_decoding
from diptych.utils import hardware
from diptych.utils.console import attached_console
from diptych.utils.modes import keeping_random_state


@contextlib.contextmanager
def command_scope(compute: ComputeSettings, timezone: str | None) -> Iterator[None]:
    """Only the ranks stay joined, for the next command. Signal handlers are the training loop's (`StopRequest`)."""
    with attached_console() as console, dist.naming_lost_peers():
        dist.initialize(compute.timeout)
        console.set_timezone(timezone)
        with (
            keeping_random_state(dist.get_device()),
            hardware.configured(compute.deterministic),
            hardware.explaining_out_of_memory(),
            configured_for_decoding(),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            yield
            dist.barrier()  # when the command returns on one rank, its files are there for all
