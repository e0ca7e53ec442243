"""The data factory: batches for training and evaluation, from any source, starting at any step."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch

from diptych import dist
from diptych.configs.errors import UserError
from diptych.data.decoding.formats import Unreadable
from diptych.data.decoding.libraries import decoding_in_threads
from diptych.data.order import shuffled_order, stand_ins, streamed_order, windowed_order
from diptych.data.pixels import PixelFormat
from diptych.data.sources.source import Source
from diptych.data.sources.stores import ParquetStore, ShardStore, Store
from diptych.data.workers import Workers

Skipped = list[tuple[str, str]]  # (name, reason)
Job = tuple[int, np.ndarray]  # (epoch, indices)

MOST_THREADS = 4
LEAST_THREADED_BYTES = 2**15  # of a file; a smaller one is decoded in about the time that handing it to a thread takes
MOST_THREADED_BYTES = 2**22  # several larger ones at once might not fit into memory


class Transform(Protocol):
    @property
    def min_side(self) -> int | None: ...

    def __call__(
        self, images: Iterable[np.ndarray], indices: np.ndarray, seed: int, epoch: int
    ) -> list[np.ndarray]: ...


@dataclass
class Batch:
    views: list[torch.Tensor]
    labels: torch.Tensor
    indices: torch.Tensor  # of the images really shown: for an unreadable one, its stand-in
    skipped: Skipped


class _Loaded(NamedTuple):
    pixels_hwc: np.ndarray
    shown: int  # the index of the image itself or of its stand-in; -1 for a blank
    skipped: dict[str, str]


@dataclass(frozen=True)
class _BatchMaker:
    """The part that runs in the workers."""

    source: Source
    pixel_format: PixelFormat
    transform: Transform
    train: bool
    seed: int

    def __call__(self, job: Job) -> tuple[list[np.ndarray], np.ndarray, Skipped]:
        epoch, indices = job
        shown: list[int] = []
        skipped: dict[str, str] = {}

        def images(loaded: Iterable[_Loaded]) -> Iterator[np.ndarray]:
            for image in loaded:
                shown.append(image.shown)
                skipped.update(image.skipped)
                yield image.pixels_hwc

        # Evaluation drops the rows of blanks afterwards. An empty batch takes its shapes from one.
        wanted = indices.tolist() or [-1]
        with decoding_in_threads(partial(self._load, epoch), wanted, self._threads(wanted)) as loaded:
            views = self.transform(images(loaded), np.maximum(wanted, 0), self.seed, epoch)
        real = np.array(shown) >= 0
        views = [np.ascontiguousarray(view if real.all() else view[real]) for view in views]
        return views, np.array(shown, np.int64)[real], list(skipped.items())

    def _threads(self, indices: list[int]) -> int:
        """Without workers, the model's cores would stand idle. The stores of archives and Parquet serve one thread."""
        threads = min(torch.get_num_threads(), MOST_THREADS, len(indices))  # torch has one in a worker
        if threads == 1 or any(type(store) is not Store for store in self.source.stores):
            return 1
        sizes = [store.index.arrays["sizes"].item(row) for store, row in map(self.source.locate, indices)]
        return threads if np.mean(sizes) >= LEAST_THREADED_BYTES and max(sizes) <= MOST_THREADED_BYTES else 1

    def _load(self, epoch: int, index: int) -> _Loaded:
        skipped: dict[str, str] = {}
        for candidate in self._candidates(index, epoch):
            try:
                image_hwc = self.pixel_format.convert(self.source.read(candidate, self.transform.min_side))
                if legend := getattr(self.transform, "legend", None):
                    image_hwc = np.dstack([image_hwc, legend.read(self.source, candidate, image_hwc.shape)])
                if with_targets := getattr(self.transform, "with_targets", None):
                    image_hwc = with_targets(image_hwc, self.source, candidate)
            except Unreadable as error:
                skipped[self.source.name(candidate)] = str(error)
                continue
            return _Loaded(image_hwc, candidate, skipped)
        if self.train:
            name, reason = next(iter(skipped.items()))
            raise UserError(
                f"None of {len(skipped)} images tried is readable ({name}: {reason}). Is the data still there?"
            )
        dtype = np.float32 if self.pixel_format.value_range else np.uint8
        return _Loaded(np.zeros((8, 8, self.pixel_format.channels), dtype), -1, skipped)

    def _candidates(self, index: int, epoch: int) -> Iterator[int]:
        if index >= 0:
            yield index
        if self.train:
            yield from stand_ins(len(self.source), self.seed, epoch, index)


class Loader:
    def __init__(
        self, maker: _BatchMaker, batch_size: int, shuffle: bool, consumed: int, workers: int, stream: bool
    ) -> None:
        self.source, self.train, self.seed = maker.source, maker.train, maker.seed
        self.batch_size, self.shuffle, self.consumed, self.stream = batch_size, shuffle, consumed, stream
        self.pin = dist.get_device().type == "cuda"
        self.workers = Workers(maker, workers, self.pin)

    def __len__(self) -> int:
        """The batches of one pass; in training, of one epoch."""
        if self.train:
            return len(self.source) // self.batch_size
        return len(range(self.consumed, len(self.source), self.batch_size))

    def __iter__(self) -> Iterator[Batch]:
        for views, indices, skipped in self.workers.map(self._jobs()):
            tensors = [torch.from_numpy(array) for array in (*views, self.source.labels[indices], indices)]
            # What a worker wrote into a pinned slot stays where it is.
            *view_tensors, labels, shown = (tensor.pin_memory() if self.pin else tensor for tensor in tensors)
            yield Batch(view_tensors, labels, shown, skipped)

    def close(self) -> None:
        self.workers.close()

    def _jobs(self) -> Iterator[Job]:
        rank, ranks, count = dist.get_rank(), dist.get_world_size(), len(self.source)
        used = count - count % self.batch_size if self.train else count
        first_epoch, start = divmod(self.consumed, used) if self.train else (0, self.consumed)
        for epoch in itertools.count(first_epoch) if self.train else [0]:
            order = self._order(epoch)
            for at in range(start, used, self.batch_size):
                yield epoch, np.array_split(order[at : at + self.batch_size], ranks)[rank].astype(np.int64)
            start = 0

    def _order(self, epoch: int) -> np.ndarray:
        if not self.shuffle or not len(self.source):
            return np.arange(len(self.source), dtype=np.int32)
        if any(isinstance(store, ParquetStore) for store in self.source.stores):
            return windowed_order(*self.source.blocks(), self.seed, epoch)
        if self.stream:
            store_of_image = np.searchsorted(self.source.starts, self.source.rows, side="right")
            return streamed_order(store_of_image << 32 | self.source.column("shards"), self.seed, epoch)
        return shuffled_order(len(self.source), self.seed, epoch)


def make_loader(
    source: Source,
    pixel_format: PixelFormat,
    transform: Transform,
    *,
    batch_size: int,
    train: bool,
    shuffle: bool | None = None,
    seed: int = 0,
    consumed: int = 0,
    workers: int = 0,
    stream: bool = False,
) -> Loader:
    """`batch_size` and `consumed` count images over all ranks; each rank gets its contiguous slice of every batch.

    Training goes on for ever, drops each epoch's remainder and replaces unreadable images. Evaluation makes one pass
    and leaves them out; every rank gets the same number of batches, of which some may be short or empty.
    """
    if stream and not all(isinstance(store, ShardStore | ParquetStore) for store in source.stores):
        raise UserError(
            "--stream needs archives or Parquet. Supported: folders, lists, packed copies, zip and tar shards, "
            "indexed; Parquet, zip and tar shards, streamed; each shuffled or in order."
        )
    if train and batch_size > len(source):
        raise UserError(f"A batch of {batch_size} needs more than the {len(source)} training images. Lower --bs.")
    if train and batch_size % dist.get_world_size():
        raise UserError(f"--bs {batch_size} does not divide among {dist.get_world_size()} ranks. Use a multiple.")
    if train and consumed % batch_size:
        raise ValueError(f"{consumed} consumed images are not a whole number of batches of {batch_size}")
    maker = _BatchMaker(source, pixel_format, transform, train, seed)
    return Loader(maker, batch_size, train if shuffle is None else shuffle, consumed, workers, stream)


def sample_images(
    source: Source, pixel_format: PixelFormat, count: int, seed: int, transform: Transform | None = None
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Up to `count` random readable images and their indices. With a `transform`, only its first view is kept."""
    indices: list[int] = []
    images = []
    rng = np.random.default_rng([seed % 2**64, 5])
    for index in rng.choice(len(source), min(len(source), 10 * count + 100), replace=False).tolist():
        if len(indices) == count:
            break
        try:
            image_hwc = pixel_format.convert(source.read(index, transform.min_side if transform else 512))
        except Unreadable:
            continue
        images.append(transform([image_hwc], np.array([index]), seed, 0)[0][0] if transform else image_hwc)
        indices.append(index)
    return np.array(indices, np.int64), images
