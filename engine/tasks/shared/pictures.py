"""The PNG files that `predict` writes for each image, such as masks and overlays, and how it knows them again."""

import os
import zlib
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.settings import UserFlags
from diptych.data.outputs import copy_path, refuse_data_folder
from diptych.data.sources.source import Source
from diptych.engine.store.outputs import Output, check_outputs
from diptych.utils.files import atomic_write, watch, write_error

MARK = "Diptych mask"  # the key of a text in each file, whose value is the format's version and the pixels' checksum
FORMAT_VERSION = 1


def overlays_folder(out: Path) -> Path:
    """Beside --out, so that a folder of masks holds no other pictures."""
    out = Path(os.path.abspath(out)) if out.name in ("", "..") else out
    return out.with_name(f"{out.name.removesuffix('.csv')}_overlays")


def plan_pictures(folder: Path, source: Source, asked: UserFlags) -> list[Path]:
    """A path in `folder` for each image. It is refused if that would replace someone's work. Collective."""
    dist.on_master(lambda: refuse_data_folder(folder, asked["data_path"]))
    paths = [copy_path(folder, source.name(index)) for index in range(len(source))]
    check_outputs([Output(path, _is_own) for path in dist.on_master(lambda: _existing(folder, paths))], asked)
    for path in paths:
        watch(path, _is_own)
    return paths


def write_picture(image: Image.Image, path: Path) -> None:
    notes = PngInfo()
    notes.add_text(MARK, _signature(image))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise write_error(path, error) from None
    with atomic_write(path) as file:
        image.save(file, "PNG", pnginfo=notes)


def _existing(folder: Path, paths: list[Path]) -> list[Path]:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file, and a folder of pictures is to be written there. Choose another --out.")
    return [path for path in paths if path.exists()] or paths[:1]  # one is enough to see if the place is writable


def _is_own(path: Path) -> bool:
    """A mask that someone has corrected is that person's work."""
    with Image.open(path) as image:
        return image.info.get(MARK) == _signature(image)


def _signature(image: Image.Image) -> str:
    return f"{FORMAT_VERSION} {zlib.crc32(image.tobytes())}"
