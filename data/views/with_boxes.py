"""The scale at which a detector sees an image, its tiles, and training views of an image with its boxes."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from diptych.configs.sections import Size, ViewSettings
from diptych.configs.settings import fill
from diptych.data.boxes.stored import CROWD, STEPS, Boxes, boxes_of
from diptych.data.decoding.formats import Unreadable
from diptych.data.pixels import PixelFormat
from diptych.data.sources.source import Source
from diptych.data.views import params as vp
from diptych.data.views.maker import ViewMaker, finish, stack_views
from diptych.data.views.resizing import squash
from diptych.data.views.with_masks import WHOLE_UP_TO

OVERLAPS = (0.2, 0.5)  # the least and the most by which tiles overlap, in the window's shorter side
RIM = 0.1  # of the overlap. A box that comes this near to a cut may go on beyond it, and is left to the next tile
# A view's targets are rows of x1, y1, x2, y2 in STEPS of its pixels, a class and a kind. These are further kinds.
PADDING, UNLABELLED = -1, -2
AROUND_AN_OBJECT = 0.75  # the share of the views. The others lie anywhere, so that all backgrounds are learned
LEAST_VISIBLE = 0.4  # of its area. An object that a view cuts down to less counts neither way
LEAST_SIDE = 2  # pixels of a view; likewise
BEYOND_THE_EDGE = 0.06  # of a view, which then shows the black that an image is padded with


@dataclass(frozen=True)
class Framing:
    """An image of up to one and a half windows is seen whole. A larger one is seen in tiles of one window."""

    window: Size  # the part of an image that one input shows, in the image's pixels
    longest_box: float  # nearly all training boxes' sides are shorter; in the same pixels

    @property
    def overlap(self) -> float:
        least, most = (share * min(self.window) for share in OVERLAPS)
        return min(max(self.longest_box / (1 - 2 * RIM), least), most)

    @property
    def rim(self) -> float:
        return RIM * self.overlap

    @property
    def reach(self) -> float:
        """The longest side of a box that is sure to lie whole in some tile."""
        return self.overlap - 2 * self.rim

    @property
    def has_overview(self) -> bool:
        """Whether a tiled image is also seen whole, for the objects that are longer than that."""
        return self.longest_box / (1 - 2 * RIM) > self.overlap

    def is_whole(self, shape: Sequence[int]) -> bool:
        return all(side <= WHOLE_UP_TO * window for side, window in zip(shape, self.window))

    def tiles(self, shape: Sequence[int]) -> list[tuple[int, int, int, int]]:
        """The corners of each part that is seen, row by row, and last those of an overview."""
        whole = (0, 0, shape[1], shape[0])
        if self.is_whole(shape):
            return [whole]
        spans = []
        for side, window in zip(shape, self.window):
            length = min(side, window)
            gaps = math.ceil((side - length) / (window - self.overlap))
            starts = (gap * (side - length) // max(gaps, 1) for gap in range(gaps + 1))
            spans.append([(start, start + length) for start in starts])
        return [(x1, y1, x2, y2) for (y1, y2), (x1, x2) in itertools.product(*spans)] + [whole] * self.has_overview

    def scale(self, shape: Sequence[int], size: Size, whole: bool = False) -> float:
        """From the image's pixels to those of an input of this size."""
        shown = shape if whole or self.is_whole(shape) else self.window
        return min(size[0] / shown[0], size[1] / shown[1])


class Pool(NamedTuple):
    """Unlabelled images, which take the place of some labelled ones in the later part of a run."""

    source: Source
    pixel_format: PixelFormat
    first_epoch: int
    share: float  # of the views, from then on


class BoxViewMaker(ViewMaker):
    """A view is a part of an image, at about the scale at which the model will see it. --crop sets how that varies.

    It gives the views, with a pool also the same in their own colours for the teacher, and last their targets.
    """

    makes_targets = True

    def __init__(
        self, views: ViewSettings, size: Size, input_size: Size, framing: Framing, classes: list[str], counts: list[int]
    ) -> None:
        """`counts` has each class's training boxes."""
        super().__init__([(size, views.crop)], fill(vp.Strengths, vars(views)))
        self.size, self.input_size, self.framing, self.classes = size, input_size, framing, classes
        self.rarity_c = 1 / np.array(counts)
        self.most_zoom = (views.crop[1] / views.crop[0]) ** 0.25
        self.min_side = None
        self.pool: Pool | None = None

    def decode_no_more_than_needed(self, shapes: Iterable[Size]) -> None:
        """For training images of these sizes."""
        needed = (min(shape) * self.framing.scale(shape, self.input_size) for shape in shapes)
        self.min_side = math.ceil(self.most_zoom * max(needed))

    def with_targets(self, image_hwc: np.ndarray, source: Source, index: int) -> tuple[np.ndarray, Boxes | None]:
        """What the loader hands to `__call__` for one image."""
        return image_hwc, boxes_of(source, index)

    def __call__(self, images: Iterable[Any], indices: np.ndarray, seed: int, epoch: int) -> list[np.ndarray]:
        uniform_bvn = vp.uniforms(seed, epoch, np.asarray(indices), 2)  # the second view's numbers place the first
        params_bp = vp.draw(uniform_bvn[:, :1], self.strengths, [self.size])[:, 0]
        views, plain_views, targets = [], [], []
        for (image_hwc, boxes), params_p, uniform_n in zip(images, params_bp, uniform_bvn[:, 1]):
            if (unlabelled_hwc := self._from_pool(epoch, *uniform_n[-2:])) is not None:
                image_hwc, boxes = unlabelled_hwc, None
            view_hwc, targets_n6 = self._cut_out(image_hwc, boxes, uniform_n)
            switches, matrix_34 = params_p[: vp.MATRIX].tolist(), params_p[vp.MATRIX :].reshape(3, 4)
            views.append(finish(view_hwc, switches, matrix_34))
            if self.pool:
                plain_views.append(finish(view_hwc, [0.0] * vp.FLIP_X + switches[vp.FLIP_X :], matrix_34))
            targets_n6[:, :4] = STEPS * _turned(targets_n6[:, :4], self.size, *switches[vp.FLIP_X :])
            targets.append(targets_n6)
        targets_bn6 = np.zeros((len(targets), max(1, *map(len, targets)), 6), np.int64)
        targets_bn6[..., 5] = PADDING
        for padded_n6, targets_n6 in zip(targets_bn6, targets):
            padded_n6[: len(targets_n6)] = np.rint(targets_n6)
        return [*(stack_views(own, self.size) for own in (views, plain_views) if own), targets_bn6]

    def _from_pool(self, epoch: int, whether: float, which: float) -> np.ndarray | None:
        if not self.pool or epoch < self.pool.first_epoch or whether >= self.pool.share:
            return None
        try:
            return self.pool.pixel_format.convert(self.pool.source.read(int(which * len(self.pool.source))))
        except Unreadable:
            return None

    def _cut_out(self, image_hwc: np.ndarray, boxes: Boxes | None, uniform_n: np.ndarray) -> tuple[np.ndarray, Any]:
        """The view before its colours and turns, and its targets in its own pixels."""
        zoom, whether, which, *place = uniform_n[:5].tolist()
        shape = boxes.shape if boxes else image_hwc.shape[:2]  # a large JPEG may have been decoded smaller
        focus = self._focus(boxes, which) if boxes and whether < AROUND_AN_OBJECT else None
        is_long = focus is not None and max(focus[2:] - focus[:2]) > self.framing.reach and self.framing.has_overview
        scale = self.framing.scale(shape, self.input_size, whole=is_long) * self.most_zoom ** (2 * zoom - 1)

        read, filled, scales, shifts = [], [], [], []
        for axis, (side, decoded, length) in enumerate(zip(shape, image_hwc.shape, self.size)):
            ends = None if focus is None else scale * focus[1 - axis :: 2]
            start = _place(side * scale, length, ends, place[axis])
            step = scale * side / decoded  # pixels of the view for a decoded one
            first = min(max(0, round(start / step)), decoded - 1)
            last = max(min(decoded, round((start + length) / step)), first + 1)
            offset = min(max(0, round(-start)), length - 1)
            extent = min(max(1, round((last - first) * step)), length - offset)
            read.append(slice(first, last))
            filled.append(slice(offset, offset + extent))
            scales.append(extent / (last - first) * decoded / side)
            shifts.append(offset - first * extent / (last - first))
        view_hwc = np.zeros((*self.size, image_hwc.shape[2]), image_hwc.dtype)
        part_hwc = view_hwc[filled[0], filled[1]]
        part_hwc[:] = squash(image_hwc[read[0], read[1]], (part_hwc.shape[0], part_hwc.shape[1]))
        if boxes is None:
            return view_hwc, np.array([[0, 0, 0, 0, 0, UNLABELLED]], np.float64)
        return view_hwc, self._targets(boxes, boxes.corners_n4 * np.tile(scales[::-1], 2) + np.tile(shifts[::-1], 2))

    def _focus(self, boxes: Boxes, uniform: float) -> np.ndarray | None:
        """The corners of one object. That of a rare class is likelier."""
        labels_n = boxes.labels(self.classes)
        chances_n = np.cumsum(self.rarity_c[labels_n] * ((labels_n >= 0) & (boxes.kinds_n != CROWD)))
        if not len(chances_n) or not chances_n[-1]:
            return None
        return boxes.corners_n4[np.searchsorted(chances_n, uniform * chances_n[-1], "right")]

    def _targets(self, boxes: Boxes, corners_n4: np.ndarray) -> np.ndarray:
        visible_n4 = corners_n4.clip(0, np.tile(self.size[::-1], 2))
        sides_n2, visible_n2 = (own_n4[:, 2:] - own_n4[:, :2] for own_n4 in (corners_n4, visible_n4))
        labels_n = boxes.labels(self.classes)
        counts_n = (visible_n2.prod(1) >= LEAST_VISIBLE * sides_n2.prod(1)) & (visible_n2.max(1) >= LEAST_SIDE)
        kinds_n = np.where(counts_n & (labels_n >= 0), boxes.kinds_n, CROWD)
        return np.column_stack([visible_n4, labels_n.clip(0), kinds_n])[visible_n2.min(1) > 0]


def _place(side: float, length: int, ends: np.ndarray | None, uniform: float) -> float:
    """Where a view of this length starts along one side. It shows both `ends` of an object, or its middle."""
    beyond = BEYOND_THE_EDGE * length
    if ends is not None:
        start = ends[1] - length + uniform * (length - ends[1] + ends[0])
    else:
        start = uniform * side - length / 2  # so that the borders get their share
    first, last = sorted((-beyond, side - length + beyond))
    return min(max(start, first), last)


def _turned(corners_n4: np.ndarray, size: Size, flip_x: float, flip_y: float, transpose: float) -> np.ndarray:
    """As `finish` turns the pixels."""
    x1, y1, x2, y2 = corners_n4.T
    if flip_x:
        x1, x2 = size[1] - x2, size[1] - x1
    if flip_y:
        y1, y2 = size[0] - y2, size[0] - y1
    return np.stack([y1, x1, y2, x2] if transpose else [x1, y1, x2, y2], axis=1)
