"""A stand-in for a GPU: tensors without data, on torch's meta device. It counts operators, and refuses what would wait.

Fake CUDA tensors would be closer, but their backward pass needs a driver. Diptych takes its GPU paths for every tensor
that is not on the CPU, so this runs them. It cannot show that a CUDA kernel accepts its arguments.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator
from unittest import mock

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from diptych import dist
from diptych.utils import hardware

DEVICE = torch.device("meta")
NO_KERNEL = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "lift_fresh")
WRITE_ONLY = ("copy_", "zero_", "fill_")  # they do not read their first argument


def _per_channel(x: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
    return tuple(x.new_empty(x.shape[1], dtype=torch.float32) for _ in range(count))


CUDA_ONLY = {  # SyncBatchNorm's kernels, and the shapes of their results
    "batch_norm_stats": lambda x, *_: _per_channel(x, 2),
    "batch_norm_gather_stats_with_counts": lambda x, *_: _per_channel(x, 2),
    "batch_norm_elemt": lambda x, *_: torch.empty_like(x),
    "batch_norm_backward_reduce": lambda x, *_: _per_channel(x, 4),
    "batch_norm_backward_elemt": lambda x, *_: torch.empty_like(x),
}


class WouldFail(Exception):
    """On a GPU, this operator would raise or make the host wait."""


def _tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Counts(TorchDispatchMode):
    """By operator: its calls, and the bytes of its arguments and results. Views and allocations are free."""

    def __init__(self) -> None:
        super().__init__()
        self.operators: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = operator.overloadpacket.__name__
        given = _tensors((args, kwargs))
        if not any(tensor.is_meta for tensor in given) and kwargs.get("device") != DEVICE:
            return operator(*args, **kwargs)
        self._check(operator, name, given, args, kwargs)
        # The fused optimizers only work in place.
        result = None if name.startswith("_fused_") else CUDA_ONLY.get(name, operator)(*args, **kwargs)
        if not operator.is_view and name not in NO_KERNEL:
            read = _tensors(args[1:] if name in WRITE_ONLY else args)
            self.operators[name] += 1
            self.bytes[name] += sum(tensor.nbytes for tensor in read + _tensors(result))
        return result

    @staticmethod
    def _check(operator, name: str, given: list[torch.Tensor], args: tuple, kwargs: dict) -> None:
        if name in ("_to_copy", "copy_"):
            source = args[name == "copy_"]
            target = args[0].device if name == "copy_" else kwargs.get("device", source.device)
            is_non_blocking = kwargs.get("non_blocking") or args[2:] == (True,)
            if source.device != target and not is_non_blocking:
                raise WouldFail(f"{name} from {source.device} to {target} blocks the host")
        elif any(tensor.is_cpu and tensor.ndim for tensor in given):
            raise WouldFail(f"{name} mixes tensors of the CPU and the device")
        has_mask = name.startswith("index") and any(tensor.dtype == torch.bool for tensor in _tensors(args[1]))
        sizes_unknown = torch.Tag.dynamic_output_shape in operator.tags and name != "index"
        if has_mask or sizes_unknown or torch.Tag.data_dependent_output in operator.tags:
            raise WouldFail(f"{name} makes the host wait for a value")


class _Autocast(TorchFunctionMode):
    """What bf16 autocast does to a convolutional network. torch has none for the meta device."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (F.conv2d, F.linear):
            args = tree_map_only(torch.Tensor, torch.Tensor.bfloat16, args)
        return function(*args, **kwargs or {})


def autocast(precision: str, device: torch.device = DEVICE) -> contextlib.AbstractContextManager:
    return _Autocast() if precision == "bf16" else contextlib.nullcontext()


@contextlib.contextmanager
def as_the_device() -> Iterator[None]:
    """Inside, Diptych builds its models on the stand-in, and torch's optimizers take it for a GPU."""
    with (
        mock.patch.object(dist, "_device", DEVICE),
        mock.patch.object(hardware, "autocast", autocast),
        mock.patch("torch.autocast", lambda *args, **kwargs: contextlib.nullcontext()),
        mock.patch("torch.optim.optimizer._get_fused_kernels_supported_devices", lambda: [DEVICE.type]),
        mock.patch("torch.utils._foreach_utils._get_foreach_kernels_supported_devices", lambda: [DEVICE.type]),
    ):
        yield


@contextlib.contextmanager
def as_one_of_several(ranks: int) -> Iterator[None]:
    """Inside, SyncBatchNorm and --sbn take their paths for several GPUs. The exchanges do nothing and are not counted.

    Both would wait at each layer, to see whether a rank's batch is empty. They skip that as they do in a CUDA graph.
    """
    exchanges = mock.Mock(**{"get_world_size.return_value": ranks, "is_initialized.return_value": True})
    with (
        mock.patch.object(dist, "td", exchanges),
        mock.patch("torch.distributed", exchanges),
        mock.patch("torch.nn.modules._functions.dist", exchanges),
        mock.patch("torch._C._get_privateuse1_backend_name", lambda: DEVICE.type),  # SyncBatchNorm accepts that
        mock.patch("torch.cuda.is_available", lambda: True),
        mock.patch("torch.cuda.is_current_stream_capturing", lambda: True),
    ):
        yield
