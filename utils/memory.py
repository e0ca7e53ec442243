"""How much memory there is, how much was used, and what to say when it runs out."""

import contextlib
import gc
import sys
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath

import psutil
import torch

from diptych import dist
from diptych.configs.errors import OutOfMemory

# As torch on a CPU and on Apple's GPU, CUDA's libraries, OpenCV and C++ put it.
_OUT_OF_MEMORY = ("allocate memory", "out of memory", "STATUS_ALLOC_FAILED", "Insufficient memory", "bad_alloc")


def usable_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, within the limits of this job's cgroup and of those above it."""
    limits = [psutil.virtual_memory().total]
    own_groups = root / "proc/self/cgroup"
    for line in own_groups.read_text().splitlines() if own_groups.exists() else ():
        _, controller, path = line.split(":", 2)
        name = "memory.limit_in_bytes" if controller else "memory.max"  # in version 1, and in version 2
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # a group without a limit says "max"
                limits.append(int((root / "sys/fs/cgroup" / controller / group / name).read_text()))
    return min(limits)


def device_bytes(device: torch.device) -> int:
    """What one rank's networks and their activations may fill."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return usable_bytes() // dist.get_local_world_size()  # Apple's GPU shares the machine's


def peak_memory_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e6
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e6
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def is_out_of_memory(error: BaseException) -> bool:
    is_library_error = isinstance(error, RuntimeError) or type(error).__module__ == "cv2"
    says_so = is_library_error and any(words in str(error) for words in _OUT_OF_MEMORY)
    return says_so or isinstance(error, MemoryError | torch.OutOfMemoryError | OutOfMemory)


def free_unused(device: torch.device) -> None:
    """After running out. Call it outside the `except` block, whose traceback still holds the tensors."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


@contextlib.contextmanager
def explaining_out_of_memory(flags: Collection[str]) -> Iterator[None]:
    """The advice names none but the command's own `flags`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OutOfMemory) or not is_out_of_memory(error):
            raise
        advice = "Close other programs, or use a machine with more."
        if "grad_checkpoint" in flags:
            advice = "--grad_checkpoint gives the same run in less. A new run can also lower --bs or --input_size."
        elif lowered := [f"--{name}" for name in ("bs", "input_size") if name in flags]:
            advice = f"Lower {' or '.join(lowered)}."
        raise OutOfMemory(f"Out of memory. {advice}") from None
