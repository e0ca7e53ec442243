"""CPU time to find, survey and read masks, for a number of images and for ten times as many.

python benchmarks/mask_scale.py --images 200
"""

import argparse
import itertools
import os
import runpy
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
runpy.run_path(str(ROOT / "checkout.py"))["register_package"]()
sys.path += [str(ROOT / "tests/data/masks"), str(ROOT / "tests/data/sources")]

from mask_layouts import BLURRED, NAMED, ONE_CLASS, UNNAMED, draw_scenes, write_tree
from trees import as_folder

from diptych.data.masks.survey import survey_masks
from diptych.data.sources.opening import open_data

LAYOUTS = UNNAMED | NAMED | BLURRED | ONE_CLASS
MEASURED = ("numbers", "labelme's folders", "Label Studio", "and a number", "Data Science Bowl", "greys as JPEG")


def measure(layout: str, images: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
        data = as_folder(write_tree(LAYOUTS[layout], draw_scenes(0, images)), Path(folder, "data"))
        times = [time.process_time()]
        source = open_data([str(data)], quiet=True).all
        times.append(time.process_time())
        legend, size = survey_masks([source], None)
        times.append(time.process_time())
        for index in range(images):
            legend.read(source, index, size)
        times.append(time.process_time())
    return [after - before for before, after in itertools.pairwise(times)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=200)
    images = parser.parse_args().images
    print(f"| layout | {images:,} images: find, survey, read (s) | {10 * images:,} images | ratio |\n|---|---|---|---|")
    for layout in MEASURED:
        few, many = measure(layout, images), measure(layout, 10 * images)
        cells = [", ".join(f"{seconds:.2f}" for seconds in times) for times in (few, many)]
        print(f"| {layout} | {cells[0]} | {cells[1]} | {sum(many) / sum(few):.1f} |", flush=True)


if __name__ == "__main__":
    main()
