"""Images that need no download: boxes on noise, as a set with classes and as one with masks."""

from pathlib import Path

import numpy as np
from PIL import Image

COLOURS = np.array([(110, 110, 110), (210, 60, 60), (60, 60, 210)])


def draw(folder: Path, count: int, side: int) -> tuple[Path, Path]:
    """The two sets' folders."""
    rng = np.random.default_rng(0)
    for number in range(count):
        label = 1 + number % 2
        mask = np.zeros((side, side), np.uint8)
        top, left = rng.integers(side // 2, size=2)
        mask[top : top + side // 2, left : left + side // 2] = label
        pixels = (COLOURS[mask] + rng.normal(0, 12, (side, side, 3))).clip(0, 255).astype(np.uint8)
        files = {
            f"classes/{'red' if label == 1 else 'blue'}/{number}.jpg": pixels,
            f"masked/images/{number}.jpg": pixels,
            f"masked/masks/{number}.png": mask,
        }
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(content).save(folder / name)
    return folder / "classes", folder / "masked"
