"""Start-up time and the index's memory for 100,000 and 1,000,000 entries: python benchmarks/index_scale.py

The entries are hard links to tiny images, in 1,000 class folders. Start-up is from the path to the first batch. Memory
is the mapped index and all that the main process and two workers allocate, at its highest over a whole epoch, less the
same for 2,000 entries.
"""

import argparse
import contextlib
import itertools
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import measure
from PIL import Image

BASE, CLASSES, BATCH = 2000, 1000, 250


def grow(folder: Path, start: int, stop: int) -> None:
    for number in range(start, stop):
        first = folder / f"n{number % CLASSES:08}" / f"n{number % CLASSES:08}_{number % CLASSES:07}.JPEG"
        if number < CLASSES:
            first.parent.mkdir(parents=True)
            Image.new("RGB", (8, 8)).save(first)
        else:
            os.link(first, first.with_name(f"{first.parent.name}_{number:07}.JPEG"))
    time.sleep(2.1)  # a folder that has only just changed is not cached


def load(folder: str, epoch: bool) -> dict[str, float]:
    from data.fingerprint import fingerprint
    from data.loader import make_loader
    from data.pixels import PixelFormat
    from data.sources import open_data
    from data.views import EvalTransform

    started = time.perf_counter()
    source = open_data([folder]).train
    fingerprint(source)
    loader = make_loader(source, PixelFormat(3, None), EvalTransform((8, 8)), batch_size=BATCH, train=True, workers=2)
    with contextlib.closing(loader):
        next(batches := iter(loader))
        seconds, memory = time.perf_counter() - started, [0.0]
        for step, _ in enumerate(itertools.islice(batches, epoch * len(loader)), 1):
            if step % (len(loader) // 8) == 0:
                memory.append(measure.allocated_megabytes(os.getpid()))
    mapped = sum(array.nbytes for array in source.stores[0].index.arrays.values())
    return {"seconds": seconds, "megabytes": max(memory) + mapped / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--load", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.load:
        print(json.dumps(load(args.load[0], args.load[1] == "epoch")))
        return
    print("| entries | first start, s | cached start, s | bytes an image |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as top:
        os.environ["XDG_CACHE_HOME"], folder, base = f"{top}/cache", Path(top, "data"), 0.0
        for before, count in itertools.pairwise([0, BASE, *args.counts]):
            grow(folder, before, count)
            runs = (measure.run(sys.executable, __file__, "--load", folder, what) for what in ("epoch", "start"))
            first, cached = (json.loads(run.output.splitlines()[-1]) for run in runs)
            if base:
                cost = 1e6 * (first["megabytes"] - base) / (count - BASE)
                print(f"| {count:,} | {first['seconds']:.2f} | {cached['seconds']:.2f} | {cost:.0f} |", flush=True)
            base = base or first["megabytes"]
    print(measure.hardware())


if __name__ == "__main__":
    main()
