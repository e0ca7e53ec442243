"""What `select` writes: the list to fill in, a page of its images, and copies of those without a file."""

import hashlib
import os
from pathlib import Path

import numpy as np
from PIL import Image

from diptych.data.outputs import write_bands
from diptych.data.pixels import PixelFormat, to_preview
from diptych.data.sources.source import Source
from diptych.engine.evaluation.verdict import Verdict
from diptych.engine.report import page
from diptych.engine.report.pictures import LARGE_THUMBNAIL, whole_thumbnail
from diptych.engine.store.outputs import Output
from diptych.utils import spreadsheet
from diptych.utils.files import atomic_write

HEADER = ["path", "label"]


def sheet_path(out: Path) -> Path:
    return out.with_name(f"{out.stem}_sheet.html")


def outputs(out: Path) -> list[Output]:
    return [Output(out, _is_unfilled), Output(sheet_path(out), page.is_own)]


def write_list(out: Path, source: Source, pixel_format: PixelFormat) -> None:
    """`source` has the chosen images."""
    files = [_file_of(source, index, out) for index in range(len(source))]
    folder = Path(os.path.abspath(out.parent))
    paths = [str(file.relative_to(folder) if file.is_relative_to(folder) else file) for file in files]
    images = (pixel_format.convert(source.read(index, LARGE_THUMBNAIL)) for index in range(len(source)))
    pictures = [whole_thumbnail(to_preview(image)) for image in images]
    spreadsheet.write_csv(out, [HEADER, *([spreadsheet.path_cell(path), ""] for path in paths)])
    verdict = Verdict(
        "to label",
        f"{len(source):,} images to label in {out.name}.",
        advice=[
            "Type each image's class into the column `label`. The number under a picture is its row in the list.",
            "The first stand for the most images. Rows that you leave empty are not used.",
            "Then give the list to linear or finetune as --data_path.",
        ],
    )
    page.write_page(sheet_path(out), "select.html", verdict, name=out.name, facts={}, images=zip(paths, pictures))


def _is_unfilled(path: Path) -> bool:
    """Once it has a label, it is someone's work."""
    header, *rows = spreadsheet.read_csv(path)
    return header == HEADER and all(row[1:] == [""] for row in rows) and page.is_own(sheet_path(path))


def _file_of(source: Source, index: int, out: Path) -> Path:
    """A copy is named by its pixels, so it never takes the place of one that an earlier list names."""
    store, row = source.locate(index)
    if own := store.path(row):
        return Path(os.path.abspath(own))
    pixels_hwc = np.ascontiguousarray(source.read(index))
    is_plain = pixels_hwc.dtype == np.uint8 and pixels_hwc.shape[2] in (1, 3)
    name = hashlib.sha256(pixels_hwc.data).hexdigest()[:16] + (".png" if is_plain else ".tif")
    copy = Path(os.path.abspath(out.with_name(f"{out.stem}_images") / name))
    if not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(copy) as file:
            if is_plain:
                Image.fromarray(pixels_hwc[..., 0] if pixels_hwc.shape[2] == 1 else pixels_hwc).save(file, "PNG")
            else:
                write_bands(file, pixels_hwc)
    return copy
