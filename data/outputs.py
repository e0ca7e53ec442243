"""A folder for what `check` and `pack` write, kept apart from the user's data."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from diptych.configs.errors import UserError
from diptych.configs.settings import IN_MEMORY
from diptych.data.sources.containers.listing import OUTPUT_MARKER
from diptych.data.sources.scans.paths import expand
from diptych.data.sources.source import Source


def refuse_data_folder(out: Path, data_paths: Sequence[str]) -> None:
    """Beside a list or a shard there may be a new folder; inside a folder of images there may not."""
    real = Path(os.path.realpath(out))
    for path in (path for pattern in data_paths if pattern != IN_MEMORY for path in expand(pattern)):
        if os.path.isdir(path):
            inside = real.is_relative_to(os.path.realpath(path))
        else:
            inside = real == Path(os.path.realpath(os.path.dirname(path)))
        if inside:
            raise UserError(f"{out} is in the data folder of {path}, where nothing is written. Give another --out.")


def refuse_holding_data(folder: Path, source: Source) -> None:
    if any(
        Path(os.path.realpath(store.root)).is_relative_to(os.path.realpath(folder))
        for store in source.stores
        if store.root
    ):
        raise UserError(f"{folder} holds the data, where nothing is written. Give another --out.")


def make_output_folder(out: Path) -> None:
    """One that holds nothing else is marked, so that no later scan takes what is written there for data."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        if not any(out.iterdir()):
            (out / OUTPUT_MARKER).touch()
    except OSError as error:
        raise UserError(f"Cannot make the folder {out}: {error.strerror}. Give another --out.") from None


def copy_path(folder: Path, name: str) -> Path:
    """Where the PNG that is made of an image goes. A list's paths may lead anywhere; their copies stay in `folder`."""
    return folder.joinpath(*("__" if part == ".." else part for part in f"{name}.png".split("/") if part))


def write_bands(file: BinaryIO, pixels_hwc: np.ndarray) -> None:
    """A TIFF that is read back as exactly these pixels, at any depth and with any number of bands."""
    import tifffile  # here, since few commands need it

    if pixels_hwc.shape[2] == 1:
        tifffile.imwrite(file, pixels_hwc[..., 0])
    else:
        tifffile.imwrite(file, pixels_hwc, photometric="minisblack", planarconfig="contig")
