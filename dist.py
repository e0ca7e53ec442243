"""The only file that touches torch.distributed. Every function also works in one plain process."""

import os

_LAUNCHER = os.getppid()  # noted before the slow imports, during which the launcher may die

import atexit
import contextlib
import functools
import inspect
import secrets
import signal
import socket
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as td
from torch import Tensor, nn
from torch.nn.modules._functions import SyncBatchNorm

from diptych.configs.errors import OutOfMemory, UserError

T = TypeVar("T")
REPORT_SECONDS = 0.5
GRACE_SECONDS = 30.0

_device = torch.device("cpu")
_store: Any = None
_host_group: Any = None  # gloo beside NCCL, so that ranks can agree on things without waiting for their GPUs
_pulse_group: Any = None
_places: list[tuple[str, str | None]] = []  # each rank's host, and the number of its torchrun


class PeerError(Exception):
    """Another rank died, hung or cannot be reached."""


def initialize(timeout: float = 600.0) -> None:
    """Join the ranks that torchrun started: NCCL on GPUs, gloo on CPUs. They stay joined until the process ends."""
    global _device, _store, _host_group, _pulse_group, _places
    _device = _choose_device()
    if _device.type == "cuda":
        torch.cuda.set_device(_device)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        _start_following_launcher()
    wait = timedelta(seconds=timeout)
    if td.is_initialized():  # by an earlier call, or by the user's own script
        if _host_group is None and td.get_backend() == "nccl":
            _host_group = td.new_group(backend="gloo", timeout=wait)
        _pulse_group = _pulse_group or td.new_group(backend="gloo", timeout=wait)
        return
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return
    store, rank, world_size = next(td.rendezvous("env://", timeout=max(wait, timedelta(seconds=60))))
    _store = td.PrefixStore(_agree_on_prefix(store, rank, world_size), store)
    if _device.type == "cuda":  # NCCL's watchdog aborts the process, so gloo gets to time out, and explain, first
        td.init_process_group("nccl", store=_store, rank=rank, world_size=world_size, timeout=2 * wait)
        _host_group = td.new_group(backend="gloo", timeout=wait)
    else:
        td.init_process_group("gloo", store=_store, rank=rank, world_size=world_size, timeout=wait)
    _pulse_group = td.new_group(backend="gloo", timeout=wait)
    _places = gather_object((socket.gethostname(), os.environ.get("GROUP_RANK")))
    atexit.register(finalize)


def _choose_device() -> torch.device:
    if asked := os.environ.get("DIPTYCH_DEVICE"):
        if asked.lower() not in ("cpu", "mps"):
            raise UserError(f"DIPTYCH_DEVICE cannot be '{asked}'. Set it to cpu or mps, or unset it to use CUDA.")
        device = torch.device(asked.lower())
        if device.type == "mps" and not torch.backends.mps.is_available():
            raise UserError("DIPTYCH_DEVICE is mps, but torch finds no Apple GPU here. Unset it.")
        if device.type == "mps" and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UserError("Apple's GPU serves one rank. Start without torchrun, or unset DIPTYCH_DEVICE.")
        return device
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if get_local_rank() >= torch.cuda.device_count():  # with --virtual-local-rank, each is 0 and sees one GPU
        raise UserError(
            f"{get_local_world_size()} ranks were started on a node with {torch.cuda.device_count()} GPUs. "
            "Lower --nproc_per_node, or set DIPTYCH_DEVICE=cpu to use the CPU."
        )
    return torch.device("cuda", get_local_rank())


def _agree_on_prefix(store: Any, rank: int, world_size: int) -> str:
    """torchrun's store outlives a restart, and gloo would meet the dead attempt's addresses in it.

    The restart count will not do as a prefix, since each node keeps its own. So rank 0 draws one, and sends it to an
    address that each rank has just drawn, at which no earlier attempt can have left an answer.
    """
    drawn = f"diptych/{secrets.token_hex(8)}"
    if rank:
        store.set(f"diptych/address/{rank}", drawn)
        prefix = store.get(drawn).decode()
        store.set(f"{prefix}/received/{rank}", "1")
        return prefix
    deadline = time.monotonic() + store.timeout.total_seconds()
    waiting = list(range(1, world_size))
    while waiting := [other for other in waiting if not store.check([f"{drawn}/received/{other}"])]:
        if time.monotonic() > deadline:
            raise PeerError(f"Rank {waiting[0]} did not start. Run the same command again on every node.")
        for other in waiting:
            if store.check([f"diptych/address/{other}"]):
                store.set(store.get(f"diptych/address/{other}").decode(), drawn)
        time.sleep(0.01)
    return drawn


def finalize() -> None:
    if td.is_initialized():
        td.destroy_process_group()


@functools.cache
def _start_following_launcher() -> None:
    threading.Thread(target=_follow_launcher, daemon=True).start()


def _follow_launcher() -> None:
    """Ranks outlive a killed torchrun. Stop as it would have made them, so that they let go of the run folder."""
    while os.getppid() == _LAUNCHER:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os._exit(1)


def get_rank() -> int:
    return td.get_rank() if td.is_initialized() else 0


def get_world_size() -> int:
    return td.get_world_size() if td.is_initialized() else 1


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def get_local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def is_master() -> bool:
    return get_rank() == 0


def is_local_master() -> bool:
    """With torchrun's --virtual-local-rank every local rank is 0, and it is the first of a torchrun's ranks."""
    is_first = not _places or _places[get_rank()][1] is None or _places.index(_places[get_rank()]) == get_rank()
    return get_local_rank() == 0 and is_first


def describe_rank(rank: int) -> str:
    return f"rank {rank}" + (f" on {_places[rank][0]}" if _places else "")


def get_store() -> Any:
    """The launcher's table of keys and values, which works without the other ranks. None in one plain process."""
    return _store


def get_device() -> torch.device:
    return _device


def send_to(tensor: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor's copy on `device`. A plain `.to` would make the host wait until the GPU has done all its work."""
    if device.type == "mps":  # it may read the tensor after its memory has been used again, unless the host waits
        return tensor.to(device)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _group(tensor: Tensor) -> Any:
    return None if tensor.is_cuda else _host_group


def barrier() -> None:
    allreduce(torch.zeros(1))


def allreduce(tensor: Tensor) -> Tensor:
    """Sum over ranks, in place."""
    if get_world_size() == 1:
        return tensor
    dense = tensor.int() if tensor.dtype == torch.int16 else tensor.contiguous()  # gloo can do neither
    td.all_reduce(dense, group=_group(dense))
    return tensor if dense is tensor else tensor.copy_(dense)


def _as_bytes(tensor: Tensor) -> Tensor:
    """Moving bytes makes every dtype and memory layout travel alike."""
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def broadcast(tensor: Tensor, source: int = 0) -> Tensor:
    if get_world_size() > 1:
        payload = _as_bytes(tensor)
        td.broadcast(payload, source, group=_group(tensor))
        tensor.detach().copy_(payload.view(tensor.dtype).view(tensor.shape))
    return tensor


def broadcast_object(value: T, source: int = 0) -> T:
    box = [value]
    if get_world_size() > 1:
        td.broadcast_object_list(box, source, group=_host_group)
    return box[0]


def gather_object(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values = [value] * get_world_size()
    if len(values) > 1:
        td.all_gather_object(values, value, group=_host_group)
    return values


def together(work: Callable[[], T]) -> T:
    """Do `work` on each rank. A UserError on any of them is raised on all, so that none is left waiting.

    It may take longer than the timeout, and must not be collective itself.
    """
    with _reporting_until_all_are_done():
        try:
            result, failure = work(), None
        except UserError as error:
            failure = (OutOfMemory if isinstance(error, OutOfMemory) else UserError)(str(error))
    if failures := [error for error in gather_object(failure) if error is not None]:
        raise failures[0]
    return result


@contextlib.contextmanager
def _reporting_until_all_are_done() -> Iterator[None]:
    """A thread tells the other ranks that this one is still at work. So only a dead or cut-off rank times them out."""
    if get_world_size() == 1:
        yield
        return
    done = threading.Event()

    def report() -> None:
        while allreduce(torch.tensor([0.0 if done.wait(REPORT_SECONDS) else 1.0])):
            pass

    with ThreadPoolExecutor(1) as thread:
        reporting = thread.submit(report)
        try:
            yield
        finally:
            done.set()
    reporting.result()


def on_master(work: Callable[[], T]) -> T:
    """Do `work` on the master; every rank gets its result or its UserError."""
    result: Any = together(lambda: work() if is_master() else None)
    return broadcast_object(result)


def concat_all_gather(tensor: Tensor) -> Tensor:
    """Every rank's tensor, all of one shape, joined along the first axis. Carries no gradient."""
    if get_world_size() == 1:
        return tensor.detach()
    payload = _as_bytes(tensor)
    joined = payload.new_empty(get_world_size(), len(payload))
    td.all_gather(list(joined.unbind()), payload, group=_group(tensor))
    return joined.view(-1).view(tensor.dtype).view(-1, *tensor.shape[1:])


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return concat_all_gather(tensor).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return allreduce(grad.clone(memory_format=torch.contiguous_format)).chunk(get_world_size())[get_rank()]


def concat_all_gather_with_grad(tensor: Tensor) -> Tensor:
    """As `concat_all_gather`; each rank gets back the sum of all ranks' gradients for its rows."""
    return _Gather.apply(tensor) if get_world_size() > 1 else tensor


def sync_batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, var: Tensor, eps: float
) -> Tensor:
    """`nn.SyncBatchNorm`'s kernels, which exist on CUDA only. `mean` and `var` receive the statistics of all ranks."""
    return SyncBatchNorm.apply(x, weight, bias, mean, var, eps, 1.0, td.group.WORLD, get_world_size())


def gather_for_metrics(data: Any) -> Any:
    """Join tensors, lists, and dicts of them in rank order. Ranks may hold different numbers of samples, or none."""
    if isinstance(data, dict):
        return {key: gather_for_metrics(data[key]) for key in data}
    if get_world_size() == 1:
        return data
    if isinstance(data, Tensor):
        parts = gather_object(data.detach().to("cpu", copy=True))
        return torch.cat([part for part in parts if len(part)] or parts[:1]).to(data.device)
    return [item for part in gather_object(list(data)) for item in part]


class _Permute(torch.autograd.Function):
    """Row i of the global batch becomes the old row `order[i]`. A rank receives only the rows that it needs."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor) -> Tensor:
        ctx.order = order
        count, rank, world_size = len(rows), get_rank(), get_world_size()

        def pick(tensor: Tensor, indices: Tensor) -> Tensor:
            return tensor[send_to(indices, tensor.device)]

        if world_size == 1:
            return pick(rows, order)
        wanted = order.view(world_size, count)
        mine = wanted // count == rank
        senders = wanted[rank] // count
        outgoing = _as_bytes(pick(rows, wanted[mine] % count)).view(count, -1)
        incoming = torch.empty_like(outgoing)
        sizes = senders.bincount(minlength=world_size).tolist()
        td.all_to_all_single(incoming, outgoing, sizes, mine.sum(1).tolist(), group=_group(rows))
        shuffled = pick(incoming.view(rows.dtype).view(rows.shape), senders.argsort(stable=True).argsort())
        return torch.empty_like(rows).copy_(shuffled)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Permute.apply(grad, ctx.order.argsort()), None


class BatchShuffleDDP:
    """One permutation of the global batch, the same on every rank, and its inverse. Both carry gradients."""

    @staticmethod
    def shuffle(rows: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        order = torch.randperm(len(rows) * get_world_size(), generator=torch.Generator().manual_seed(seed))
        return _Permute.apply(rows, order), order

    @staticmethod
    def unshuffle(rows: Tensor, order: Tensor) -> Tensor:
        return _Permute.apply(rows, order.argsort())


def _average_in_rank_order(state: None, bucket: td.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP lays its buckets out anew after a launch's first step, and a ring adds in an order that depends on the
    layout. Among three or more ranks that would give a resumed run other bits."""
    parts = [torch.empty_like(bucket.buffer()) for _ in range(get_world_size())]

    def average(done: torch.futures.Future[Any]) -> Tensor:
        done.wait()
        return sum(parts[1:], parts[0]) / len(parts)

    return td.all_gather(parts, bucket.buffer(), async_op=True).get_future().then(average)


def data_parallel(module: nn.Module) -> nn.Module:
    """DDP, without its buffer broadcasts: every rank computes the same buffers."""
    if get_world_size() == 1:
        return module
    warnings.filterwarnings("ignore", "Grad strides do not match")  # they differ only along axes of length 1
    wrapper = nn.parallel.DistributedDataParallel
    renamed = "forward_sync_buffers" in inspect.signature(wrapper).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    wrapped = wrapper(module, gradient_as_bucket_view=True, **options)
    if _device.type == "cpu" and get_world_size() > 2:
        wrapped.register_comm_hook(None, _average_in_rank_order)
    return wrapped


def is_link_error(error: RuntimeError) -> bool:
    return isinstance(error, td.DistError) or any(word in str(error).lower() for word in ("gloo", "nccl"))


def pulse(state: int) -> int:
    """The highest of all ranks' numbers. It has a link of its own, for a thread beside the one that computes."""
    states = torch.tensor([state])
    td.all_reduce(states, td.ReduceOp.MAX, group=_pulse_group)
    return int(states)
