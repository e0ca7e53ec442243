"""The pack command: a decoded, shrunk copy of the data that loads through a memory map."""

import contextlib
import logging
import math
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.configs.settings import UserFlags
from diptych.data.decoding import tiles
from diptych.data.decoding.formats import Unreadable
from diptych.data.decoding.readings import notes_of, reading_for
from diptych.data.images import open_images
from diptych.data.outputs import make_output_folder, refuse_data_folder
from diptych.data.pixels import describe_notes, find_channels
from diptych.data.skipped import MAX_SHARE, SkipList, printable
from diptych.data.sources.containers.listing import OUTPUT_MARKER
from diptych.data.sources.index import MAGIC, Index, IndexBuilder
from diptych.data.sources.packed import INDEX_FILE, PACKED_COLUMNS, PIXELS_FILE
from diptych.data.sources.source import Source, Splits
from diptych.data.sources.stores import ArrayStore
from diptych.data.survey import for_each_image
from diptych.engine.results import PackedCopy
from diptych.engine.store.outputs import Output
from diptych.utils import hardware
from diptych.utils.files import PARTIAL, atomic_write

log = logging.getLogger("diptych")

DEFAULT_SIZE = 256  # the usual short side for a 224 px model
SKIPPED_FILE = "skipped_files.txt"
FILES = (PIXELS_FILE, SKIPPED_FILE, INDEX_FILE)
_DTYPES = [np.dtype(name) for name in ArrayStore.DTYPES]


def outputs(asked: UserFlags) -> list[Output]:
    out = Path(asked["out"])
    refuse_data_folder(out, asked["data_path"])
    files = [Output(out / name, lambda path: _is_own_folder(path.parent)) for name in FILES]
    return [Output(out, _is_own_folder, is_folder=True), *files]


def run(asked: UserFlags) -> PackedCopy:
    if dist.get_world_size() > 1:
        raise UserError("pack uses every core from one process. Start it with python, not torchrun.")
    out = Path(asked["out"])
    tile = asked.get("tile")
    splits = open_images(asked.section(DataSettings))
    size = asked.get("pack_size") or tile or max(DEFAULT_SIZE, math.ceil(max(asked.get("input_size", [0])) * 8 / 7))
    workers = asked.get("dataloader_workers", hardware.usable_cores())
    log.info("Channels and range: each image keeps its own bands and depth.")
    if splits.all.has_mask().any():
        log.warning("The copy will hold the images without their masks.")
    # The copy cannot hold a file's other readings, so one is chosen here. Scenes are too large to sample for it.
    channels = asked.get("channels") or (None if tile else find_channels(splits.all))
    skipped = SkipList(len(splits.all))

    make_output_folder(out)
    with atomic_write(out / PIXELS_FILE) as file:
        index = _write_pixels(file, splits, size, tile, channels, workers, skipped)
        (out / INDEX_FILE).unlink(missing_ok=True)  # an earlier copy's index must never meet the new pixels
    index.meta |= {"pack_size": size, "tile": tile}
    if len(skipped) > MAX_SHARE * skipped.total:
        log.warning(f"Over {MAX_SHARE:.0%} of the files are unreadable, so this copy lacks much of the data.")
    skipped.add(splits.unsupported)
    with atomic_write(out / SKIPPED_FILE) as file:
        file.write(skipped.text().encode())
    with atomic_write(out / INDEX_FILE) as file:  # last: only with its index is the folder a packed copy
        file.write(index.to_bytes())

    if len(skipped):
        log.warning(f"{len(skipped):,} files were skipped; {out / SKIPPED_FILE} gives the reasons.")
    log.info(
        f"Packed {len(index):,} {'tiles' if tile else 'images'}, with a short side of at most {size}, into "
        f"{index.arrays['sizes'].sum() / 1e6:,.1f} MB. Use them with --data_path {out}"
    )
    return PackedCopy(out, len(index), skipped.reasons)


def _is_own_folder(out: Path) -> bool:
    """Empty, an earlier packed copy, or what an interrupted one left."""
    names = {path.name for path in out.iterdir() if not path.name.endswith(PARTIAL)} - {"lost+found"}
    if INDEX_FILE in names:
        with (out / INDEX_FILE).open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    return not names or (OUTPUT_MARKER in names and names <= {OUTPUT_MARKER, *FILES})


def _prepare(
    source: Source, size: int, tile: int | None, channels: int | None, index: int
) -> tuple[list[tiles.Tile] | str, tuple[str, ...]]:
    """Runs in the workers, and gives an image's pieces and the decoder's notes. A slide's tiles would not fit in
    memory, so its path goes back to the writer instead."""
    store, row = source.locate(index)
    if tile and (path := store.path(row)) and tiles.is_slide(path):
        return path, ()
    image_hwc = reading_for(source.read(index, None if tile else size), channels)
    pieces = tiles.cut(image_hwc, tile) if tile else [("", image_hwc)]
    return [(place, tiles.shrink(piece, size)) for place, piece in pieces], notes_of(image_hwc)


def _write_pixels(
    file: BinaryIO, splits: Splits, size: int, tile: int | None, channels: int | None, workers: int, skipped: SkipList
) -> Index:
    source, builder = splits.all, IndexBuilder("packed", "", PACKED_COLUMNS, quiet=True)
    builder.meta["groups_from"] = source.groups_from or ("the scenes that were cut into tiles" if tile else "")
    sizes, sides = source.column("sizes"), splits.sides()

    def append(index: int, pieces: Iterable[tiles.Tile]) -> None:
        name, is_val = source.name(index), int(sides[index])
        label = source.classes[source.labels[index]] if source.labels[index] >= 0 else None
        # Tiles of one scene resemble each other, so a split must not divide them.
        stated = -1 if source.groups is None else int(source.groups[index])
        group = f"{name} {sizes[index]}" if tile and stated < 0 else stated
        for place, piece in pieces:
            image_hwc = np.ascontiguousarray(tiles.shrink(piece, size))
            height, width, _ = image_hwc.shape
            form = {"heights": height, "widths": width, "dtypes": _DTYPES.index(image_hwc.dtype)}
            builder.add(name + place, image_hwc.nbytes, label, is_val, group, offsets=file.tell(), **form)
            file.write(image_hwc.data)

    named_notes: list[tuple[str, str]] = []
    with contextlib.closing(
        for_each_image(partial(_prepare, source, size, tile, channels), source, workers, "Packing")
    ) as results:
        for index, result in enumerate(results):
            try:
                if isinstance(result, Unreadable):
                    raise result
                pieces, notes = result
                append(index, tiles.cut_slide(pieces, tile or size, channels) if isinstance(pieces, str) else pieces)
                named_notes += [(source.name(index), note) for note in notes]
            except Unreadable as error:
                skipped.add([(source.name(index), str(error))])
    for sentence in describe_notes(named_notes, len(source)):
        log.warning(sentence)
    if not len(builder):
        name, reason = next(iter(skipped.reasons.items()))
        raise UserError(f"None of the {len(source):,} files is readable; for example {printable(name)}: {reason}.")
    return builder.finish()
