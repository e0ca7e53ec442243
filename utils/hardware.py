"""Choices that follow from the machine: precision, threads, workers, kernels."""

import contextlib
import ctypes
import functools
import inspect
import math
import os
import shutil
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from diptych import dist
from diptych.configs.errors import UserError
from diptych.utils import memory

GPUS = ("cuda", "mps")
KEPT_BYTES = 2**30
USUAL_KEPT_BYTES = 2**25  # the limit that glibc reaches by itself; the current one cannot be read
WORKER_BYTES = 2**27  # of a loader's worker, beside its batches
BATCHES_OF_A_WORKER = 3  # the one that it makes, and two that wait
WORKERS_SHARE = 0.25  # of the memory


def usable_cores(process: int = 0) -> int:
    """The cores that this process may use, or another: its affinity, within the container's quota."""
    cores = len(os.sched_getaffinity(process)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def cores_per_rank() -> int:
    """torchrun's --numa-binding leaves each rank only some of the launcher's cores, which all of them divide."""
    of_all_ranks = usable_cores(os.getppid()) if "TORCHELASTIC_RUN_ID" in os.environ else usable_cores()
    return max(1, min(usable_cores(), of_all_ranks // dist.get_local_world_size()))


def fit_workers(device: torch.device, batch_bytes: int = 0) -> int:
    """A GPU needs every core to feed it. On a few CPU cores, workers would only take turns with the model's threads."""
    cores = cores_per_rank()
    room = WORKERS_SHARE * memory.usable_bytes() / dist.get_local_world_size()
    most = max(1, int(room / (WORKER_BYTES + BATCHES_OF_A_WORKER * batch_bytes)))
    return min(most, max(1, cores - 1) if device.type == "cuda" else min(8, cores // 4))


def unusable_gpu_warning(devices: Path = Path("/dev")) -> str | None:
    """What to say if this machine has a GPU that is not used, and that nobody has hidden on purpose."""
    if os.environ.get("DIPTYCH_DEVICE") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if torch.backends.mps.is_available():
        return "This Mac has a GPU, but Diptych uses the CPU. Set DIPTYCH_DEVICE to mps to try the GPU, or else to cpu."
    # Windows has no device files, and WSL2 has one for any GPU. There the driver's own program tells.
    is_windows = sys.platform == "win32" or (devices / "dxg").exists()
    has_gpu = shutil.which("nvidia-smi") if is_windows else any(devices.glob("nvidia[0-9]*"))
    if torch.cuda.is_available() or not has_gpu:
        return None
    built = f"for CUDA {torch.version.cuda}, which may need a newer driver" if torch.version.cuda else "without CUDA"
    return (
        f"This machine has a GPU, but Diptych uses the CPU: torch {torch.__version__} is built {built}. "
        "Install the build that suits what nvidia-smi shows."
    )


def refuse_gpu_without_kernels(device: torch.device) -> None:
    """torch's builds for CUDA 13 have none for Volta and older, and would fail obscurely at the first operation."""
    if device.type != "cuda" or not torch.version.cuda:
        return
    major, minor = torch.cuda.get_device_capability(device)
    built = [int(name.partition("_")[2].rstrip("af")) for name in torch.cuda.get_arch_list()]
    if built and 10 * major + minor < min(built):
        raise UserError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}, whose compute "
            f"capability is {major}.{minor}. Install its build for CUDA 12.6, or set DIPTYCH_DEVICE=cpu."
        )


class _WithoutTF32:
    """fp32 means fp32. By default cuDNN's convolutions round it to 10 bits, so a GPU would not answer as a CPU does.

    The setting is the process's, so it is put back when the last of several threads leaves.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        backends: Any = torch.backends
        self.kernels = (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul)

    def __enter__(self) -> None:
        with self.lock:
            if not self.users:
                self.before = [kind.fp32_precision for kind in self.kernels]
                self._set(["ieee"] * len(self.kernels))
            self.users += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                self._set(self.before)

    def _set(self, precisions: list[str]) -> None:
        """torch.compile reads the older switches, and torch raises if they disagree with the newer ones."""
        torch.backends.cudnn.allow_tf32 = precisions[0] == "tf32"
        torch.backends.cuda.matmul.allow_tf32 = precisions[-1] == "tf32"
        for kind, precision in zip(self.kernels, precisions):
            kind.fp32_precision = precision


without_tf32 = _WithoutTF32()


@contextlib.contextmanager
def configured(deterministic: bool = False) -> Iterator[None]:
    """`configure`, undone on leaving."""
    threads = torch.get_num_threads()
    autotuning = torch.backends.cudnn.benchmark
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    configure(deterministic)
    # The fused attention kernels are deterministic only in the mode that fails at any operation which is not.
    needs_plain_attention = deterministic and dist.get_device().type == "cuda"
    try:
        with without_tf32, sdpa_kernel(SDPBackend.MATH) if needs_plain_attention else contextlib.nullcontext():
            yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cudnn.benchmark = autotuning
        if torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(was_deterministic, warn_only=warn_only)
        _keep_freed_blocks(USUAL_KEPT_BYTES)


def configure(deterministic: bool = False) -> None:
    """Threads depend on cores and ranks alone, never on workers, because their number changes a sum's rounding."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    set_by_torchrun = asked == "1" and "TORCHELASTIC_RUN_ID" in os.environ and dist.get_local_world_size() > 1
    if dist.get_device().type != "cuda":
        torch.set_num_threads(int(asked) if asked.isdecimal() and int(asked) and not set_by_torchrun else _threads())
        _keep_freed_blocks(KEPT_BYTES)
        return
    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)


def _threads() -> int:
    physical = psutil.cpu_count(logical=False) or usable_cores()  # a second thread on a core slows matrix products
    return max(1, min(cores_per_rank(), physical // dist.get_local_world_size()))


def _keep_freed_blocks(up_to_bytes: int) -> None:
    """glibc hands each large block back to the system, so every step would fault all its activations in again."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(-1, up_to_bytes)  # M_TRIM_THRESHOLD
            mallopt(-3, up_to_bytes)  # M_MMAP_THRESHOLD


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "mps":  # the first generations of Apple's chips emulate it
        return False
    with contextlib.suppress(OSError):
        return not {"avx512_bf16", "amx_bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())
    return False


def pick_precision(requested: str, device: torch.device) -> str:
    if requested != "auto":
        return requested
    if has_native_bf16(device):
        return "bf16"
    return "fp16" if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (7, 0) else "fp32"


def autocast(precision: str, device: torch.device) -> torch.autocast:
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device.type, dtype, enabled=precision in ("bf16", "fp16"))


def compute_dtype(precision: str) -> torch.dtype:
    """What convolutions and matrix products work in."""
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, weight_dtype(precision))


def memory_format(network: nn.Module, device: torch.device) -> torch.memory_format:
    """Channels-last, which is faster, wherever torch computes it correctly.

    Give it to the network and to its input: a convolution answers in channels-last if either of them has it.
    """
    if device.type == "mps":  # pooling and convolutions abort or are wrong (pytorch/pytorch#175190 and others)
        return torch.contiguous_format
    has_wrong_gradients = device.type == "cuda" and torch.__version__ < "2.14"  # pytorch/pytorch#188344
    if has_wrong_gradients and any(map(_may_average_with_padding, network.modules())):
        return torch.contiguous_format
    return torch.channels_last


def _may_average_with_padding(layer: nn.Module) -> bool:
    if isinstance(layer, nn.AvgPool2d):
        return layer.padding not in (0, (0, 0))
    layer_class: type = type(layer)
    return _calls_avg_pool2d(layer_class)


@functools.cache
def _calls_avg_pool2d(layer_class: type) -> bool:
    """Inception has no layer for its pooling, and calls the function."""
    methods = inspect.getmembers(layer_class, inspect.isfunction)
    return any("avg_pool2d" in method.__code__.co_names for _, method in methods)


def weight_dtype(precision: str) -> torch.dtype:
    if precision == "fp64" and dist.get_device().type == "mps":
        raise UserError("Apple's GPU has no fp64. Choose another --precision, or set DIPTYCH_DEVICE=cpu.")
    return torch.float64 if precision == "fp64" else torch.float32
