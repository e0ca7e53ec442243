"""Start-up time and the index's memory for 100,000 and 1,000,000 entries: python benchmarks/index_scale.py

The entries are hard links to tiny images: in 1,000 class folders, in one flat folder, and as a CSV list. Start-up is
from the path to the first batch, in a new process. The counts take turns, since a machine's speed drifts, and times are
means. Memory is the mapped index and all that the main process and two workers allocate, at its highest over a whole
epoch, less the same for 2,000 entries.

With --scan_only it gives just the CPU seconds of one scan and the memory that stays, which also hold on a busy machine.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import measure
from PIL import Image

from diptych.data.loader import make_loader
from diptych.data.pixels import PixelFormat
from diptych.data.sources.fingerprint import fingerprint
from diptych.data.sources.opening import open_data
from diptych.data.views.maker import EvalTransform

BASE, CLASSES, BATCH = 2000, 1000, 250
LAYOUTS = {"class folders": "classes", "flat folder": "flat", "CSV list": "list.csv"}


def make_entries(top: Path, count: int) -> None:
    (top / "flat").mkdir(parents=True)
    with open(top / "list.csv", "w") as table:
        table.write("path,label\n")
        for label in (f"n{number:08}" for number in range(CLASSES)):
            (top / "classes" / label).mkdir(parents=True)
            Image.new("RGB", (8, 8)).save(image := top / f"{label}.jpg")
            for name in (f"{label}_{number:07}.JPEG" for number in range(count // CLASSES)):
                os.link(image, f"{top}/classes/{label}/{name}")
                os.link(image, f"{top}/flat/{name}")
                table.write(f"classes/{label}/{name},{label}\n")


def load(path: Path, epoch: bool) -> tuple[float, float]:
    """Seconds to the first batch, and megabytes."""
    started = time.perf_counter()
    source = open_data([str(path)]).train
    fingerprint(source)
    loader = make_loader(source, PixelFormat(3, None), EvalTransform((8, 8)), batch_size=BATCH, train=True, workers=2)
    with contextlib.closing(loader):
        next(batches := iter(loader))
        seconds, memory = time.perf_counter() - started, [0.0]
        for step, _ in enumerate(itertools.islice(batches, epoch * len(loader)), 1):
            if step % (len(loader) // 8) == 0:
                memory.append(measure.allocated_megabytes(os.getpid()))
    return seconds, max(memory) + sum(array.nbytes for array in source.stores[0].index.arrays.values()) / 1e6


def launch(path: Path, cached: bool = False, epoch: bool = False) -> tuple[float, float]:
    if not cached:
        shutil.rmtree(os.environ["XDG_CACHE_HOME"], ignore_errors=True)
    # Memory is measured in a process that shares no page with this one. Timings are spared Python's start.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn" if epoch else "fork")) as process:
        return process.submit(load, path, epoch).result()


def compare(paths: dict[int, Path], rounds: int) -> list[str]:
    """Table rows for one layout. The first of `paths` is the base for memory."""
    (_, base), *measured = paths.items()
    first, cached = ({count: list[float]() for count, _ in measured} for _ in range(2))
    for _, (count, path) in itertools.product(range(rounds), measured):
        for _ in range(max(paths) // count):  # so that each count gets about as much of the machine's time
            first[count].append(launch(path)[0])
        cached[count].append(launch(path, cached=True)[0])
    rows, least, base_megabytes = [], statistics.mean(first[measured[0][0]]), launch(base, epoch=True)[1]
    for count, path in measured:
        seconds, cost = statistics.mean(first[count]), (launch(path, epoch=True)[1] - base_megabytes) / (count - BASE)
        rows.append(
            f"{count:,} | {seconds:.2f} ({min(first[count]):.2f} to {max(first[count]):.2f}) | {seconds / least:.1f} | "
            f"{statistics.mean(cached[count]):.2f} | {1e6 * cost:.0f}"
        )
    return rows


def scan(path: Path) -> tuple[float, float]:
    """CPU seconds, and the megabytes that stay allocated or mapped."""
    megabytes, started = measure.allocated_megabytes(os.getpid()), time.process_time()
    source = open_data([str(path)]).train
    seconds = time.process_time() - started
    mapped = sum(array.nbytes for array in source.stores[0].index.arrays.values()) / 1e6
    return seconds, measure.allocated_megabytes(os.getpid()) - megabytes + mapped


def print_scans(top: str, counts: list[int]) -> None:
    print("| layout | entries | CPU s | bytes an image |\n" + "|---" * 4 + "|")
    for (layout, name), count in itertools.product(LAYOUTS.items(), counts):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            seconds, megabytes = process.submit(scan, Path(top, str(count), name)).result()
        print(f"| {layout} | {count:,} | {seconds:.2f} | {1e6 * megabytes / count:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[100_000, 1_000_000], help="multiples of 1,000")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scan_only", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as top:
        os.environ["XDG_CACHE_HOME"], counts = f"{top}/cache", [BASE, *sorted(args.counts)]
        for count in counts:
            make_entries(Path(top, str(count)), count)
        os.sync()
        time.sleep(2.1)  # a folder that has only just changed is not cached
        if args.scan_only:
            return print_scans(top, counts[1:])
        print("| layout | entries | first start, s | growth | cached start, s | bytes an image |\n" + "|---" * 6 + "|")
        for layout, name in LAYOUTS.items():
            for row in compare({count: Path(top, str(count), name) for count in counts}, args.rounds):
                print(f"| {layout} | {row} |", flush=True)
    print(measure.hardware())


if __name__ == "__main__":
    main()
