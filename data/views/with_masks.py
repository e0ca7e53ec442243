"""Training views of an image and its mask together."""

from collections.abc import Iterable

import cv2
import numpy as np

from diptych.configs.sections import Size, ViewSettings
from diptych.configs.settings import fill
from diptych.data.masks.legend import Legend
from diptych.data.views import params as vp
from diptych.data.views.maker import ViewMaker, finish, stack_views
from diptych.data.views.resizing import squash

WHOLE_UP_TO = 1.5  # windows; a longer side is seen in parts


def span(side: int, window: int) -> int:
    """How much of an image's side one input shows, in training and in prediction."""
    return side if side <= WHOLE_UP_TO * window else window


class MaskViewMaker(ViewMaker):
    """The loader hands it images whose last channel is the mask. It gives their views, and then the masks'."""

    def __init__(self, views: ViewSettings, size: Size, legend: Legend, window: Size) -> None:
        super().__init__([(size, views.crop)], fill(vp.Strengths, vars(views)), mode="squash")
        self.legend = legend
        self.window = window
        self.min_side = None  # or an image would not have its mask's size

    def __call__(self, images: Iterable[np.ndarray], indices: np.ndarray, seed: int, epoch: int) -> list[np.ndarray]:
        [(size, area)] = self.crops
        uniform_bvn = vp.uniforms(seed, epoch, np.asarray(indices), 2)  # the second view's numbers place the window
        params_bp = vp.draw(uniform_bvn[:, :1], self.strengths, [size])[:, 0]
        boxes = vp.crop_candidates(uniform_bvn[:, 0], area, size)
        views, masks = [], []
        for image, box, params_p, place in zip(images, boxes, params_bp, uniform_bvn[:, 1]):
            image = image[tuple(map(window_slice, image.shape, self.window, place))]
            image = image[vp.squashed_box(box, image.shape, size)]
            switches, matrix_34 = params_p[: vp.MATRIX].tolist(), params_p[vp.MATRIX :].reshape(3, 4)
            views.append(finish(squash(np.ascontiguousarray(image[..., :-1]), size), switches, matrix_34))
            mask_hw = cv2.resize(image[..., -1].astype(np.uint8), size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
            turns_alone = [0.0] * vp.FLIP_X + switches[vp.FLIP_X :]
            masks.append(finish(mask_hw[..., None], turns_alone, matrix_34)[..., 0])
        return [stack_views(views, size), np.stack(masks)]


def window_slice(side: int, window: int, place: float) -> slice:
    length = span(side, window)
    start = min(max(round(place * side - length / 2), 0), side - length)  # so that the borders get their share
    return slice(start, start + length)
