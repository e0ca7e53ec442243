"""The pack command: a decoded, shrunk copy of the data, with its targets, that loads through a memory map."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cv2
import numpy as np

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.configs.settings import UserFlags
from diptych.data.boxes.opening import open_with_boxes
from diptych.data.boxes.packing import copy_boxes, size_for_boxes
from diptych.data.decoding import tiles
from diptych.data.decoding.formats import Unreadable
from diptych.data.decoding.readings import notes_of, reading_for
from diptych.data.dicom_groups import dicom_groups
from diptych.data.masks.legend import Legend
from diptych.data.masks.survey import MASK_FLAGS, survey_masks
from diptych.data.outputs import make_output_folder, refuse_data_folder
from diptych.data.pixels import describe_notes, find_channels
from diptych.data.skipped import MAX_SHARE, SkipList, printable
from diptych.data.sources.containers.listing import OUTPUT_MARKER
from diptych.data.sources.group_ids import NO_GROUP
from diptych.data.sources.index import MAGIC, MASK, TRAIN, Index, IndexBuilder
from diptych.data.sources.packed import INDEX_FILE, PACKED_COLUMNS, PIXELS_FILE
from diptych.data.sources.source import Source, Splits
from diptych.data.sources.stores import ArrayStore
from diptych.data.sources.values.reading import packed_cell, packed_meta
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


class _Packing(NamedTuple):
    size: int  # the longest short side
    tile: int | None
    channels: int | None
    legend: Legend | None  # if there are masks


class _Prepared(NamedTuple):
    pieces: list[tiles.Tile] | str  # a slide's tiles would not fit in memory, so this is then its path
    masks: list[np.ndarray]  # of class numbers, one for each piece, if the image has a mask
    notes: tuple[str, ...] = ()  # the decoder's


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
    data = asked.section(DataSettings)
    splits = open_with_boxes(data)
    if splits.all.targets and splits.all.targets.problem:  # the copy would not have that cell any more
        raise UserError(printable(splits.all.targets.problem))
    size = asked.get("pack_size") or tile or max(DEFAULT_SIZE, math.ceil(max(asked.get("input_size", [0])) * 8 / 7))
    size = size_for_boxes(splits.all, asked.get("pack_size"), tile) or size
    workers = asked.get("dataloader_workers", hardware.usable_cores())
    splits = dataclasses.replace(splits, all=_with_dicom_groups(splits.all, data.group_column, workers))
    log.info("Channels and range: each image keeps its own bands and depth.")
    legend = _find_legend(asked, splits.all)
    # The copy cannot hold a file's other readings, so one is chosen here. Scenes are too large to sample for it.
    channels = asked.get("channels") or (None if tile else find_channels(splits.all))
    skipped = SkipList(len(splits.all))

    make_output_folder(out)
    with atomic_write(out / PIXELS_FILE) as file:
        index = _write_pixels(file, splits, _Packing(size, tile, channels, legend), workers, skipped)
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


def _with_dicom_groups(source: Source, group_column: str | None, workers: int) -> Source:
    """The copy has no headers, so it must state the patients that they name."""
    groups_n, origin = dicom_groups([source], group_column, workers)
    if (groups_n == NO_GROUP).all():
        return source
    if source.groups is not None:
        groups_n = np.where(source.groups == NO_GROUP, groups_n, source.groups)
    return dataclasses.replace(source, groups=groups_n, groups_from=source.groups_from or origin)


def _find_legend(asked: UserFlags, source: Source) -> Legend | None:
    """The copy holds class numbers, so what the masks mean is settled here."""
    if not source.has_mask().any():
        return None
    try:
        return survey_masks([source], *map(asked.get, MASK_FLAGS))[0]
    except UserError as error:
        raise UserError(f"{error} To pack the images alone, leave out all masks with --exclude.") from None


def _is_own_folder(out: Path) -> bool:
    """Empty, an earlier packed copy, or what an interrupted one left."""
    names = {path.name for path in out.iterdir() if not path.name.endswith(PARTIAL)} - {"lost+found"}
    if INDEX_FILE in names:
        with (out / INDEX_FILE).open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    return not names or (OUTPUT_MARKER in names and names <= {OUTPUT_MARKER, *FILES})


def _prepare(source: Source, packing: _Packing, index: int) -> _Prepared:
    """Runs in the workers."""
    size, tile, channels, legend = packing
    store, row = source.locate(index)
    has_mask = bool(source.locate_masks(index))

    def cut(image_hwc: np.ndarray) -> Iterable[tiles.Tile]:
        return tiles.cut(image_hwc, tile) if tile else [("", image_hwc)]

    def cut_mask(shape: tuple[int, ...]) -> list[np.ndarray]:
        return [piece for _, piece in cut(legend.read(source, index, shape)[..., None])] if legend and has_mask else []

    if tile and (path := store.path(row)) and tiles.is_slide(path):
        from diptych.data.decoding.tiff.slides import first_page_shape  # here, since few commands need tifffile

        return _Prepared(path, cut_mask(first_page_shape(path)))
    image_hwc = reading_for(source.read(index, None if tile or has_mask else size), channels)
    pieces = [(place, tiles.shrink(piece, size)) for place, piece in cut(image_hwc)]
    masks = [_fit_mask(mask_hw1, piece) for mask_hw1, (_, piece) in zip(cut_mask(image_hwc.shape), pieces)]
    return _Prepared(pieces, masks, notes_of(image_hwc))


def _fit_mask(mask_hw1: np.ndarray, image_hwc: np.ndarray) -> np.ndarray:
    """By nearest neighbour, since an average of two classes is none."""
    return cv2.resize(mask_hw1, image_hwc.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)[..., None]


def _write_pixels(file: BinaryIO, splits: Splits, packing: _Packing, workers: int, skipped: SkipList) -> Index:
    size, tile, channels, legend = packing
    source = splits.all
    builder, mask_builder = (IndexBuilder("packed", "", PACKED_COLUMNS, quiet=True) for _ in range(2))
    mask_owners: list[int] = []
    originals: list[int] = []  # of each packed image, its index in `source`
    builder.meta["groups_from"] = source.groups_from or ("the scenes that were cut into tiles" if tile else "")
    sizes, sides = source.column("sizes"), splits.sides()

    def write(pixels_hwc: np.ndarray) -> dict[str, int]:
        """Gives the index's columns for them."""
        height, width, _ = pixels_hwc.shape
        form = {"offsets": file.tell(), "heights": height, "widths": width, "dtypes": _DTYPES.index(pixels_hwc.dtype)}
        file.write(np.ascontiguousarray(pixels_hwc).data)
        return form

    def append(index: int, pieces: Iterable[tiles.Tile], masks: list[np.ndarray]) -> None:
        name, is_val = source.name(index), int(sides[index])
        label = source.classes[source.labels[index]] if source.labels[index] >= 0 else None
        label = packed_cell(source.targets, index) if source.targets else label
        # Tiles of one scene resemble each other, so a split must not divide them.
        stated = -1 if source.groups is None else int(source.groups[index])
        group = f"{name} {sizes[index]}" if tile and stated < 0 else stated
        for number, (place, piece) in enumerate(pieces):
            image_hwc = tiles.shrink(piece, size)
            builder.add(name + place, image_hwc.nbytes, label, is_val, group, **write(image_hwc))
            originals.append(index)
            if masks:
                mask_hw1 = _fit_mask(masks[number], image_hwc)
                mask_builder.add(f"{source.mask_name(index)}{place}", mask_hw1.nbytes, None, TRAIN, **write(mask_hw1))
                mask_owners.append(len(builder) - 1)

    named_notes: list[tuple[str, str]] = []
    with contextlib.closing(for_each_image(partial(_prepare, source, packing), source, workers, "Packing")) as results:
        for index, result in enumerate(results):
            try:
                if isinstance(result, Unreadable):
                    raise result
                pieces, masks, notes = result
                append(
                    index, tiles.cut_slide(pieces, tile or size, channels) if isinstance(pieces, str) else pieces, masks
                )
                named_notes += [(source.name(index), note) for note in notes]
            except Unreadable as error:
                skipped.add([(source.name(index), str(error))])
    for sentence in describe_notes(named_notes, len(source)):
        log.warning(sentence)
    if not len(builder):
        name, reason = next(iter(skipped.reasons.items()))
        raise UserError(f"None of the {len(source):,} files is readable; for example {printable(name)}: {reason}.")
    packed = builder.finish()
    packed.meta |= packed_meta([store.index for store in source.stores], source.targets, source.target_doubt)
    copy_boxes(source, originals, packed)
    if source.picked is not None:
        packed.arrays["picked"] = source.picked[originals].astype(np.int8)
    if legend and mask_owners:
        packed.meta["legend"] = dataclasses.asdict(legend)
        packed.attach(MASK, mask_builder.finish().take(np.arange(len(mask_owners))), np.array(mask_owners))
    return packed
