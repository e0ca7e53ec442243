"""The rows of `counts.py` about feeding a GPU: two views at 224 px for each of 256 images. These are timed."""

import contextlib
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from lightly_moco import lightly_dataset
from speed import rate

from diptych.data.loader import Loader, make_loader
from diptych.data.pixels import PixelFormat
from diptych.data.sources.opening import open_data
from diptych.data.views.maker import ViewMaker
from diptych.utils import hardware

BATCH, SIZE = 256, 224
WARM_BATCHES, TIMED_BATCHES = 5, 5


def our_loader(photos: Path, views_on: str, batch: int, workers: int) -> Loader:
    maker = ViewMaker.from_config({"views_on": views_on}, (SIZE, SIZE))
    source = open_data([photos]).all
    source = source.subset(np.arange(max(BATCH, len(source))) % len(source))
    return make_loader(source, PixelFormat(3, None), maker, batch_size=batch, train=True, workers=workers)


def cost_of_a_batch(receive: Callable[[], int]) -> tuple[float, float]:
    """The megabytes that this process copies, and its milliseconds of CPU time."""
    for _ in range(WARM_BATCHES):
        receive()
    started = time.process_time()
    copied = sum(receive() for _ in range(TIMED_BATCHES))
    return copied / 1e6 / TIMED_BATCHES, 1000 * (time.process_time() - started) / TIMED_BATCHES


def our_cost(photos: Path) -> tuple[float, float]:
    with contextlib.closing(our_loader(photos, "device", BATCH, workers=1)) as loader:
        batches = iter(loader)

        def receive() -> int:
            views, slots = next(batches).views, loader.workers.slots.all
            is_in_place = [any(np.shares_memory(view.numpy(), slot.memory.numpy()) for slot in slots) for view in views]
            return sum(view.nbytes for view, in_place in zip(views, is_in_place) if not in_place)

        return cost_of_a_batch(receive)


def plain_cost() -> tuple[float, float]:
    """A DataLoader's worker sends float32 views, and `pin_memory` copies them, here into memory that is not pinned."""
    pairs = [(torch.zeros(3, SIZE, SIZE),) * 2] * BATCH * (WARM_BATCHES + TIMED_BATCHES)
    batches = iter(torch.utils.data.DataLoader(pairs, BATCH, num_workers=1))
    pinned = torch.empty(2, BATCH, 3, SIZE, SIZE)
    return cost_of_a_batch(lambda: sum(target.copy_(view).nbytes for target, view in zip(pinned, next(batches))))


def our_speed(photos: Path, views_on: str, seconds: float) -> float:
    batches = iter(our_loader(photos, views_on, 8, workers=0))
    return rate(lambda: len(next(batches).indices), seconds)


def plain_speed(photos: Path, seconds: float) -> float:
    dataset = lightly_dataset(str(photos), SIZE)
    numbers = itertools.cycle(np.random.default_rng(0).permutation(len(dataset)).tolist())
    return rate(lambda: len([dataset[next(numbers)]]), seconds)


def print_table(photos: Path, seconds: float = 5.0) -> None:
    torch.set_num_threads(1)
    (megabytes, milliseconds), (plain_megabytes, plain_milliseconds) = our_cost(photos), plain_cost()
    speed_with_torchvision = plain_speed(photos, seconds)
    with mock.patch.object(hardware, "usable_cores", lambda *_: 64):
        workers = hardware.fit_workers(torch.device("cuda"))
    rows = {
        "MB of a batch that the main process copies": (megabytes, plain_megabytes),
        "its CPU time for a batch, ms": (milliseconds, plain_milliseconds),
        "images/s a core, views finished in the loader": (our_speed(photos, "loader", seconds), speed_with_torchvision),
        "the same when they are finished on the device": (our_speed(photos, "device", seconds), speed_with_torchvision),
    }
    print("| loading | Diptych | plain |\n|---|---|---|")
    for title, (ours, plain) in rows.items():
        print(f"| {title} | {ours:,.1f} | {plain:,.1f} |")
    print(f"| workers by default, with 64 cores for a GPU | {workers} | |")
