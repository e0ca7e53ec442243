"""Turning decoded images into views, with OpenCV on the image's own depth. Runs in the loader."""

import contextlib
import functools
import math
import random
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor

from diptych.configs.errors import UserError
from diptych.configs.sections import InputSettings, Size, ViewSettings
from diptych.configs.settings import Values, fill
from diptych.data.masks.legend import Legend
from diptych.data.views import params as vp
from diptych.data.views.params import Strengths
from diptych.data.views.resizing import crop_centre, pad, resize, squash


def normalize(images_bhwc: Tensor, mean: Iterable[float], std: Iterable[float], dtype: torch.dtype) -> Tensor:
    """The model's input, channels-last. Floats are taken to be scaled to 0-1 already."""
    batch, height, width, channels = images_bhwc.shape
    white = 255 if images_bhwc.dtype == torch.uint8 else 1
    scale, shift = _affine(tuple(mean), tuple(std), white, width, dtype, images_bhwc.device)
    rows = images_bhwc.reshape(batch, height, width * channels).to(dtype, copy=True)
    return rows.mul_(scale).add_(shift).view(batch, height, width, channels).permute(0, 3, 1, 2)


@functools.cache
def _affine(
    mean: tuple[float, ...], std: tuple[float, ...], white: int, width: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Repeated along a row, because broadcasting over an innermost axis of three does not vectorise."""
    pairs = [[1 / (white * s), -m / s] for m, s in zip(mean, std)]
    with torch.inference_mode(False):  # the cached tensor also serves training
        return torch.tensor(pairs, dtype=dtype, device=device).T.repeat(1, width)


def stack_views(views: list[np.ndarray], size: Size) -> np.ndarray:
    if not views:
        return np.zeros((0, *size, 3), np.uint8)
    if len({view.dtype for view in views}) > 1:  # 8-bit files beside deep ones
        views = [view / np.float32(255) if view.dtype == np.uint8 else view for view in views]
    return np.stack(views)


@dataclass(frozen=True)
class EvalTransform:
    """An image as the model sees it outside training. `mode` is --resize."""

    size: Size
    mode: str = "crop"
    crop_share: float = 1.0
    quick_decoding: bool = False  # with `crop`, a large JPEG is decoded at a fraction of its size

    @classmethod
    def from_settings(cls, inputs: InputSettings, quick_decoding: bool = False) -> "EvalTransform":
        return cls(inputs.input_size, inputs.resize, inputs.crop_share, quick_decoding)

    @property
    def min_side(self) -> int | None:
        """A file's quick decoding differs a little from the same picture in memory, so no model's answers use it."""
        return math.ceil(max(self.size) / self.crop_share) if self.quick_decoding and self.mode == "crop" else None

    def __call__(
        self, images: Iterable[np.ndarray], indices: Any = None, seed: int = 0, epoch: int = 0
    ) -> list[np.ndarray]:
        return [stack_views([self._fit(image) for image in images], self.size)]

    def _fit(self, image: np.ndarray) -> np.ndarray:
        if self.mode == "crop":
            return resize(crop_centre(image, self.size, self.crop_share), self.size)
        return (pad if self.mode == "pad" else squash)(image, self.size, exact=True)


class ViewMaker:
    """Training views. An image's views follow from (seed, epoch, index) alone.

    With `on_device` it only crops, and appends the other parameters for `device_views.finish`. `mode` is --resize.
    """

    legend: Legend | None = None  # if it makes views of masks too
    makes_targets = False  # whether its last view is the labels, as for boxes
    min_side: int | None

    def __init__(
        self,
        crops: list[tuple[Size, tuple[float, float]]],
        strengths: Strengths,
        on_device: bool = False,
        policy: str = "none",
        mode: str = "crop",
    ) -> None:
        self.crops, self.strengths, self.on_device = crops, strengths, on_device
        self.policy = _policy(policy)
        self.mode = mode
        # Decoding may shrink an image until its smallest crop would have to be enlarged.
        self.min_side = max(math.ceil(max(size) / math.sqrt(area[0])) for size, area in crops)

    @classmethod
    def from_settings(cls, views: ViewSettings, size: Size, mode: str = "crop") -> "ViewMaker":
        crops = [(size, views.crop)] * views.large_views
        if views.small_views:
            height = views.small_size or size[0] // 2
            small_size = (height, round(height * size[1] / size[0]))
            crops += [(small_size, views.small_crop or views.crop)] * views.small_views
        return cls(crops, fill(Strengths, vars(views)), views.views_on == "device", views.auto_augment, mode)

    @classmethod
    def from_config(cls, flags: Values, size: Size) -> "ViewMaker":
        """For use outside a run. The flags that are unset come from the preset, and otherwise are MoCo v2's."""
        preset = flags.get("views", "photos")
        defaults = {"views": preset, "large_views": 2, "small_views": 0, "views_on": "loader", **vp.PRESETS[preset]}
        return cls.from_settings(fill(ViewSettings, {**defaults, **flags}), size)

    def __call__(self, images: Iterable[np.ndarray], indices: np.ndarray, seed: int, epoch: int) -> list[np.ndarray]:
        uniform_bvn = vp.uniforms(seed, epoch, np.asarray(indices), len(self.crops))
        params_bvp = vp.draw(uniform_bvn, self.strengths, [size for size, _ in self.crops])
        boxes = [vp.crop_candidates(uniform_bvn[:, v], area, size) for v, (size, area) in enumerate(self.crops)]
        switches = params_bvp[..., : vp.MATRIX].tolist()
        matrices_bv34 = params_bvp[..., vp.MATRIX :].reshape(*params_bvp.shape[:2], 3, 4)
        views: list[list[np.ndarray]] = [[] for _ in self.crops]
        for b, image in enumerate(images):
            for v, (size, _) in enumerate(self.crops):
                view = self._cut(image, boxes[v][b], size)
                if self.policy and view.dtype == np.uint8 and view.shape[2] == 3:
                    view = self._augment(view, int(uniform_bvn[b, v, -1] * 2**32))
                views[v].append(view if self.on_device else finish(view, switches[b][v], matrices_bv34[b, v]))
        stacked = [stack_views(view, size) for view, (size, _) in zip(views, self.crops)]
        return [*stacked, params_bvp] if self.on_device else stacked

    def _cut(self, image: np.ndarray, candidates: list[float], size: Size) -> np.ndarray:
        """With `squash` and `pad`, the crop is of the image as evaluation sees it. So an area of 1 is all of it."""
        if self.mode == "crop":
            top, left, height, width = vp.crop_box(candidates, image.shape[0], image.shape[1], size)
            return resize(image[top : top + height, left : left + width], size)
        if self.mode == "pad":
            zoom = (self.min_side or max(size)) / max(size)
            image = pad(image, (round(zoom * size[0]), round(zoom * size[1])))
        return squash(image[vp.squashed_box(candidates, image.shape, size)], size)

    def _augment(self, view: np.ndarray, seed: int) -> np.ndarray:
        """The libraries' policies draw from global generators. The training step seeds those again for itself."""
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        return np.asarray(self.policy(Image.fromarray(view)))


def _policy(name: str) -> Any:
    if name == "none":
        return None
    if name == "trivial":
        from torchvision.transforms import InterpolationMode, TrivialAugmentWide

        return TrivialAugmentWide(interpolation=InterpolationMode.BILINEAR)
    from timm.data import rand_augment_transform

    with contextlib.suppress(AssertionError, ValueError):
        return rand_augment_transform(name, {"interpolation": Image.Resampling.BILINEAR, "translate_pct": 0.3})
    raise UserError(f"--auto_augment cannot be '{name}'. Give none, trivial, or a string such as rand-m9-mstd0.5.")


def finish(view: np.ndarray, switches: list[float], matrix_34: np.ndarray) -> np.ndarray:
    """Colour, blur, solarize and turn one cropped view."""
    coloured, gain, pull, sigma, solarize, flip_x, flip_y, transpose = switches
    shape, white = view.shape, 255 if view.dtype == np.uint8 else 1
    if coloured:
        if shape[2] == 3:
            red, green, blue, _ = cv2.mean(view)
            matrix_34 = matrix_34.copy()
            matrix_34[:, 3] = pull * (vp.LUMA[0] * red + vp.LUMA[1] * green + vp.LUMA[2] * blue)
            view = cv2.transform(view, matrix_34)
        else:  # bands are not colours: only brightness and contrast apply, each band about its own mean
            shifted = view * np.float32(gain) + (pull * view.mean((0, 1), dtype=np.float64)).astype(np.float32)
            view = shifted if white == 1 else np.rint(shifted).clip(0, 255).astype(np.uint8)
        if white == 1:
            view = view.clip(0, 1)
    if sigma:
        side = 2 * min(math.ceil(3 * sigma), vp.blur_radius(shape[:2])) + 1
        parts = [cv2.GaussianBlur(view[..., c : c + 64], (side, side), sigma) for c in range(0, shape[2], 64)]
        view = (parts[0] if len(parts) == 1 else np.dstack(parts)).reshape(shape)
    if solarize:
        view = np.minimum(view, white - view)
    if shape[2] == 3:
        if flip_x or flip_y:
            view = cv2.flip(view, -1 if flip_x and flip_y else int(flip_x))
        return cv2.transpose(view) if transpose else view
    view = view[:: -1 if flip_y else 1, :: -1 if flip_x else 1]
    return view.transpose(1, 0, 2) if transpose else view
