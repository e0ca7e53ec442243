"""The images that `select` and `label` work on: their features, their pictures, and their paths in a list."""

import dataclasses
import hashlib
import logging
import mmap
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.data.decoding.formats import Unreadable
from diptych.data.images import open_labels
from diptych.data.outputs import make_output_folder, write_bands
from diptych.data.pixels import to_preview
from diptych.data.skipped import printable
from diptych.data.sources.group_ids import NO_GROUP
from diptych.data.sources.source import Source, Splits
from diptych.data.sources.values.table import IN_WORDS
from diptych.data.views.resizing import crop_centre
from diptych.engine.evaluation.features import store_features
from diptych.engine.evaluation.splits import groups_of, with_groups
from diptych.engine.inference.model import Model
from diptych.engine.inference.predictor import Results, log_skipped
from diptych.engine.labelling.label_list import LabelList
from diptych.utils.files import atomic_write, writable_folder

log = logging.getLogger("diptych")

MOST_LOOKED_AT = 50_000  # of the images of --data_path
ROWS_AT_ONCE = 512
_COPY = re.compile(r"(?P<name>[0-9a-f]{12})(?P<pixels>[0-9a-f]{16})\.(png|tif)")

Report = Callable[[str, int, int], None]  # of a step at the start, with the images that are done and their total


def open_lists(data: DataSettings, paths: Sequence[str]) -> Splits:
    """Images with classes. Collective."""
    splits = open_labels(data, paths)
    if targets := splits.all.targets:
        raise UserError(
            f"select and label serve one class an image, and {', '.join(paths)} has {IN_WORDS[targets.kind]}. To take "
            "each value for a class, as with grades, give --target class. Or let select choose without these labels, "
            "and fill in its list."
        )
    return splits


class _LeftOnDisk(np.ndarray):
    """Mapped features whose rows are copied out when they are read. Or the process would come to hold them all."""

    mapping: mmap.mmap | None = None

    @classmethod
    def of(cls, features_nd: np.ndarray) -> np.ndarray:
        if not isinstance(features_nd.base, mmap.mmap) or not hasattr(mmap, "MADV_DONTNEED"):
            return features_nd
        view = features_nd.view(cls)
        view.mapping = features_nd.base
        return view

    def __getitem__(self, index: Any) -> Any:
        whole_nd = np.asarray(self)
        if self.mapping is None or not (
            isinstance(index, slice) or (isinstance(index, np.ndarray) and index.ndim <= 1)
        ):
            return whole_nd[index]
        rows = np.arange(len(self))[index]
        copied_rd = np.empty((len(rows), *self.shape[1:]), self.dtype)
        for start in range(0, len(rows), ROWS_AT_ONCE):
            copied_rd[start : start + ROWS_AT_ONCE] = whole_nd[rows[start : start + ROWS_AT_ONCE]]
            self.mapping.madvise(mmap.MADV_DONTNEED)
        return copied_rd


class Pool:
    """The readable images of `offered`, and then those of `listed` that are not among them. Building is collective.

    Only the master has the features.
    """

    _rows_by_name: dict[str, int]  # filled when it is first needed

    def __init__(
        self,
        offered: Source,
        listed: Sequence[Source],
        model: Model,
        data: DataSettings,
        seed: int,
        report: Report = lambda step, done, total: None,
    ) -> None:
        if len(offered) > MOST_LOOKED_AT:
            log.info(f"Choosing among {MOST_LOOKED_AT:,} of the {len(offered):,} images, drawn by --seed.")
        self.pixel_format, self.transform = model.predictor.pixel_format, model.predictor.transform
        self._reading = threading.Lock()  # neither the decoders nor the stores are made for several threads
        self._index(offered.at_most(MOST_LOOKED_AT, seed))

        report("Looking for copies", 0, 0)
        parts, listed_rows = self._find_among_offered(listed)
        parts, notes = with_groups(parts, data)
        for note in notes:
            log.info(printable(note))
        whole = parts[0]
        for part in parts[1:]:
            whole = whole.followed_by(part)

        def counted(batches: Iterator[Results]) -> Iterator[Results]:
            for results in batches:
                if len(results["indices"]):
                    report("Reading the images", int(results["indices"][-1]) + 1, len(whole))
                yield results

        folder = dist.on_master(lambda: writable_folder(tempfile.gettempdir()))
        features_nd, readable_n = store_features(counted(model.features(whole)), folder)
        self.features_nd = _LeftOnDisk.of(features_nd)
        model.release()
        log_skipped(model.predictor.skipped)
        self._index(whole.subset(readable_n))
        self.groups_n = groups_of(self.source)
        self.unreadable = len(whole) - len(readable_n)
        new_rows = np.full(len(whole), -1)
        new_rows[readable_n] = np.arange(len(readable_n))
        self.listed_rows = [new_rows[rows] for rows in listed_rows]  # for each of `listed`; -1 where unreadable

    def __len__(self) -> int:
        return len(self.source)

    def row_of(self, file: str) -> int | None:
        """`file` is spelled as by `Source.files`. It may be a copy that `path_for` made."""
        if file not in self._rows and (copy := _COPY.fullmatch(os.path.basename(file))):
            if not self._rows_by_name:
                self._rows_by_name = {_name_digest(self.source.name(row)): row for row in range(len(self))}
            row = self._rows_by_name.get(copy["name"])
            try:
                if row is not None and _pixel_digest(self._read(row)) == copy["pixels"]:
                    self._rows[file] = row
            except Unreadable:
                return None
        return self._rows.get(file)

    def path_for(self, row: int, labels: LabelList) -> str:
        """The image's own file. One that has none, or none that the list can name, is copied to beside the list.

        A copy is named by its pixels too, so it never takes the place of one that an earlier list names.
        """
        store, place = self.source.locate(row)
        if (own := store.path(place)) and labels.can_name(own := os.path.abspath(own)):
            return own
        pixels_hwc = self._read(row)
        is_plain = pixels_hwc.dtype == np.uint8 and pixels_hwc.shape[2] in (1, 3)
        name = _name_digest(self.source.name(row)) + _pixel_digest(pixels_hwc) + (".png" if is_plain else ".tif")
        copy = Path(labels.folder, f"{labels.path.stem}_images", name)
        if not copy.exists():
            make_output_folder(copy.parent)
            with atomic_write(copy) as file:
                if is_plain:
                    image = Image.fromarray(pixels_hwc[..., 0] if pixels_hwc.shape[2] == 1 else pixels_hwc)
                    image.save(file, "PNG", compress_level=1)
                else:
                    write_bands(file, pixels_hwc)
        self._rows[labels.file_of(str(copy))] = row
        return str(copy)

    def picture(self, row: int, side: int) -> np.ndarray:
        """8-bit RGB on the model's scale, and only the part that the model sees. It may be larger than `side`."""
        image_hwc = self.pixel_format.convert(self._read(row, side))
        if self.transform.mode == "crop":
            image_hwc = crop_centre(image_hwc, self.transform.size, self.transform.crop_share)
        return to_preview(image_hwc)

    def model_input(self, row: int) -> np.ndarray:
        """As `picture`, at the size and in the proportions that the network gets."""
        return to_preview(self.transform([self.pixel_format.convert(self._read(row))])[0][0])

    def _read(self, row: int, min_side: int | None = None) -> np.ndarray:
        with self._reading:
            return self.source.read(row, min_side)

    def _index(self, source: Source) -> None:
        self.source = source
        self._rows = {file: row for row, file in enumerate(source.files()) if file}
        self._rows_by_name = {}

    def _find_among_offered(self, listed: Sequence[Source]) -> tuple[list[Source], list[np.ndarray]]:
        """The sources that make up the pool, and the rows that the images of `listed` have in it."""
        offered, others, listed_rows = self.source, [], []
        count = len(offered)
        groups_n = np.full(count, NO_GROUP, np.int64) if offered.groups is None else offered.groups.copy()
        for source in listed:
            files = source.files()
            found = (self.row_of(file) if file else None for file in files)
            rows = np.array([-1 if row is None else row for row in found], np.int64)
            is_new = rows < 0
            if source.groups is not None:  # a list may name the patients that a folder does not
                known = rows[~is_new]
                groups_n[known] = np.where(groups_n[known] == NO_GROUP, source.groups[~is_new], groups_n[known])
            rows[is_new] = count + np.arange(is_new.sum())
            count += int(is_new.sum())
            self._rows |= {file: row for file, row in zip(files, rows.tolist()) if file}
            others.append(source.subset(np.flatnonzero(is_new)))
            listed_rows.append(rows)
        if (groups_n != NO_GROUP).any():
            offered = dataclasses.replace(offered, groups=groups_n)
        return [offered, *filter(None, others)], listed_rows


def _name_digest(name: str) -> str:
    return hashlib.sha256(ascii(name).encode()).hexdigest()[:12]


def _pixel_digest(pixels_hwc: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(pixels_hwc).data).hexdigest()[:16]
