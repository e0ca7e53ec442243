"""Which groups are found from the pixels alone, how many planted copies are, and how the search scales.

python benchmarks/near_copies.py tiles/parts.csv eurosat blood --random_images 100000

A list's own groups are hidden from the search, and serve as the truth.
"""

import argparse
import io
import sys
import time
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import checkout

checkout.register_package()

import cv2
import numpy as np
from PIL import Image, ImageEnhance

from diptych.configs.sections import DataSettings
from diptych.data import groups_cache
from diptych.data.decoding.decode import decode
from diptych.data.groups import find_groups
from diptych.data.near_copies import find_near_copies, link_near_copies
from diptych.data.sketches import blank_sketches, sketch
from diptych.data.sources.opening import open_data
from diptych.data.sources.source import Source

PLANTED = 300


def altered(image_hwc: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Cropped by up to 5% on each side, brightened and saved as JPEG. For 8-bit images."""
    image = Image.fromarray(image_hwc.squeeze())
    left, top, right, bottom = (rng.uniform(0, 0.05, 4) * (image.size * 2)).round()
    image = ImageEnhance.Brightness(image.crop((left, top, image.width - right, image.height - bottom))).enhance(1.1)
    image.save(file := io.BytesIO(), "JPEG", quality=85)
    return decode(file.getvalue())


def count_pairs(*keys: np.ndarray) -> int:
    """Of images that agree in all these keys."""
    sizes = np.unique(np.stack(keys), axis=1, return_counts=True)[1]
    return int((sizes * (sizes - 1) // 2).sum())


def measure_groups(title: str, source: Source) -> None:
    started = time.process_time()
    [numbers] = find_groups([replace(source, groups=None)], DataSettings(), workers=0).numbers
    seconds, sizes = time.process_time() - started, np.bincount(numbers)
    print(
        f"{title}: {(sizes[numbers] > 1).mean():.2%} of {len(source):,} images are joined, in groups of up to "
        f"{sizes.max()}; {seconds:.1f} s on one core, with decoding"
    )
    if source.groups is not None:
        truth = np.where(source.groups < 0, -1 - np.arange(len(source)), source.groups)
        right = count_pairs(numbers, truth)
        precision, recall = (right / max(1, count_pairs(keys)) for keys in (numbers, truth))
        print(f"  pairs: precision {precision:.1%}, recall {recall:.1%}")


def measure_data(path: str) -> None:
    source, rng = open_data([path], quiet=True).all, np.random.default_rng(0)
    measure_groups(path, source)
    if source.groups is not None:
        groups = np.unique(source.groups)
        half = np.isin(source.groups, rng.permutation(groups)[: len(groups) // 2])
        measure_groups("  a random half of its groups", source.subset(np.flatnonzero(half)))
    originals = np.array([sketch(source.read(index)) for index in range(len(source))])
    chosen = rng.permutation(len(source))[:PLANTED].tolist()
    planted = np.array([sketch(altered(source.read(index), rng)) for index in chosen])
    print(f"  {len(find_near_copies(planted, originals)) / len(planted):.0%} of planted copies are found")


def time_search(count: int) -> None:
    """One image in a hundred is a noisy, shifted copy of the one before."""
    rng, sketches = np.random.default_rng(0), blank_sketches(count)
    scene_hwc = np.zeros((66, 66, 1), np.float32)
    for number in range(count):
        if number % 100 == 1:
            sketches[number] = sketch(scene_hwc[2:, 2:] + rng.normal(0, 0.02, (64, 64, 1)))
        else:
            scene_hwc = sum(cv2.resize(rng.random((side, side), np.float32), (66, 66)) for side in (12, 33))[..., None]
            sketches[number] = sketch(scene_hwc[:64, :64])
    started = time.process_time()
    links = link_near_copies(sketches)
    right = sum(sorted((link.query % 100, link.original % 100)) == [0, 1] for link in links)
    print(
        f"{count:,} random images: {right:,} of {len(range(1, count, 100)):,} copies and {len(links) - right} other "
        f"pairs are found, in {time.process_time() - started:.1f} s of processor time"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*")
    parser.add_argument("--random_images", type=int, nargs="*", default=[])
    args = parser.parse_args()
    groups_cache.CACHE_FROM = groups_cache.CACHE_FROM_BYTES = sys.maxsize  # time the search, not the cache
    for path in args.paths:
        measure_data(path)
    for count in args.random_images:
        time_search(count)
