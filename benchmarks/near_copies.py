"""How many near-copies are found in 8-bit data with a val/, how many planted ones are, and how the search scales.

python benchmarks/near_copies.py eurosat blood --random_sketches 100000 1000000
"""

import argparse
import io
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import checkout

checkout.register_package()

import numpy as np
from PIL import Image, ImageEnhance

from diptych.data.decoding.decode import decode
from diptych.data.near_copies import SKETCH_LENGTH, find_near_copies, sketch
from diptych.data.sources.opening import open_data

PLANTED = 500


def altered(image_hwc: np.ndarray) -> np.ndarray:
    image = Image.fromarray(image_hwc.squeeze())
    image = ImageEnhance.Brightness(image.resize((image.width * 3 // 4, image.height * 3 // 4))).enhance(1.1)
    image.save(file := io.BytesIO(), "JPEG", quality=75)
    return decode(file.getvalue())


def measure_data(path: str) -> None:
    splits = open_data([path])
    train, val = (np.array([sketch(side.read(i)) for i in range(len(side))]) for side in (splits.train, splits.val))
    chosen = np.linspace(0, len(train) - 1, PLANTED, dtype=int).tolist()
    planted = np.array([sketch(altered(splits.train.read(index))) for index in chosen])
    found, recall = len(find_near_copies(val, train)), len(find_near_copies(planted, train)) / PLANTED
    print(f"{path}: {found} of {len(val):,} images in val have a copy in train; {recall:.0%} of planted ones are found")


def time_search(count: int) -> None:
    sketches = np.random.default_rng(0).integers(-90, 90, (count, SKETCH_LENGTH), np.int8)
    started = time.process_time()
    find_near_copies(sketches[: count // 10], sketches[count // 10 :])
    print(f"{count:,} sketches, a tenth of them in val: {time.process_time() - started:.1f} s of processor time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*")
    parser.add_argument("--random_sketches", type=int, nargs="*", default=[])
    args = parser.parse_args()
    for path in args.paths:
        measure_data(path)
    for count in args.random_sketches:
        time_search(count)
