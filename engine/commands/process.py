"""What a command changes in its process: set on entering, and put back on leaving, however it ends."""

import contextlib
import logging
from collections.abc import Collection, Iterator

import torch

from diptych import dist
from diptych.configs.sections import ComputeSettings
from diptych.data.decoding.libraries import configured_for_decoding
from diptych.utils import hardware
from diptych.utils.console import attached_console
from diptych.utils.memory import explaining_out_of_memory
from diptych.utils.modes import keeping_random_state
from diptych.utils.peers import ending_without_peers, naming_lost_peers

log = logging.getLogger("diptych")


@contextlib.contextmanager
def command_scope(flags: Collection[str], compute: ComputeSettings, timezone: str | None) -> Iterator[None]:
    """`flags` are all that the command has. Only the ranks stay joined, for the next command.

    Signal handlers are the training loop's (`StopRequest`).
    """
    with attached_console() as console, naming_lost_peers():
        dist.initialize(compute.timeout)
        console.set_timezone(timezone)
        if "precision" in flags:  # so it runs a network
            hardware.refuse_gpu_without_kernels(dist.get_device())
            if warning := hardware.unusable_gpu_warning():
                log.warning(warning)
        with (
            ending_without_peers(),
            keeping_random_state(dist.get_device()),
            hardware.configured(compute.deterministic),
            explaining_out_of_memory(flags),
            configured_for_decoding(),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            yield
            dist.barrier()  # when the command returns on one rank, its files are there for all
