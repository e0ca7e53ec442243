"""The images that come with Diptych: a cut of Fashion-MNIST. data/demo/README.md has the credit."""

from pathlib import Path

import numpy as np

from diptych.data.sources.arrays import from_arrays
from diptych.data.sources.source import Splits


def open_bundled() -> Splits:
    with np.load(Path(__file__).parents[1] / "demo" / "fashion_mnist.npz") as arrays:
        train, val = (arrays[f"{split}_images"][..., None] for split in ("train", "val"))
        return from_arrays(train, arrays["train_labels"], val, arrays["val_labels"], arrays["classes"].tolist())
