"""The packed copy: decoded, shrunk images in one file that is read through a memory map."""

import os

import numpy as np

from diptych.configs.errors import UserError
from diptych.data.sources.index import read_index
from diptych.data.sources.stores import ArrayStore

INDEX_FILE, PIXELS_FILE = "index.diptych", "pixels.diptych"
PACKED_COLUMNS = ("offsets", "heights", "widths", "dtypes")


def open_packed(folder: str) -> ArrayStore:
    index = read_index(os.path.join(folder, INDEX_FILE), f"the packed copy {folder}")
    path = os.path.join(folder, PIXELS_FILE)
    expected = int(index.arrays["sizes"].sum())
    if not os.path.isfile(path) or os.path.getsize(path) != expected:
        raise UserError(
            f"The packed copy {folder} is incomplete: {PIXELS_FILE} should have {expected:,} bytes. "
            "Copy or pack it again."
        )
    return ArrayStore(index, np.asarray(np.memmap(path, np.uint8, "r")))
