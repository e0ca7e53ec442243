"""Bringing an (H, W, C) image to a size. `engine/export/preprocessing.py` does the same inside an ONNX graph."""

import math

import cv2
import numpy as np
import torch
import torch.nn.functional as F

from diptych.configs.sections import Size

HALVING_RATIO = 2.3  # an image that is this many times too large is first halved
BLURRING_RATIO = 1.15  # one whose area still shrinks by more than this is blurred


def resize(image: np.ndarray, size: Size) -> np.ndarray:
    """Bilinear, after a cheap low-pass of about the width that torchvision's antialiasing has."""
    height, width, channels = image.shape
    if (height, width) == size:
        return image
    if channels > 4:
        return np.dstack([resize(np.ascontiguousarray(image[..., c : c + 4]), size) for c in range(0, channels, 4)])
    while min(height / size[0], width / size[1]) >= HALVING_RATIO:
        height, width = height // 2, width // 2
        image = cv2.resize(image[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA)
    if (shrinkage := height * width / (size[0] * size[1])) > BLURRING_RATIO:
        # Antialiasing is a triangle of variance shrinkage / 6, of which bilinear interpolation brings 1 / 6.
        outer = min(0.3, (shrinkage - 1) / 10)  # of three taps; 12 by that sum, but 10 matches its sharpness
        sigma = (2 * math.log(1 / outer - 2)) ** -0.5
        image = cv2.GaussianBlur(image, (3, 3), sigma, borderType=cv2.BORDER_REPLICATE)
    return cv2.resize(image, size[::-1]).reshape(*size, channels)


def crop_centre(image: np.ndarray, size: Size, share: float) -> np.ndarray:
    """`share` of the largest central part that has the proportions of `size`."""
    scale = share * min(image.shape[0] / size[0], image.shape[1] / size[1])
    height, width = (max(1, round(side * scale)) for side in size)
    top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
    return image[top : top + height, left : left + width]


def squash(image: np.ndarray, size: Size, exact: bool = False) -> np.ndarray:
    """Pillow's bilinear filter, in which every pixel counts, however unequally the two sides shrink.

    With `exact`, 8-bit pixels that change become floats in 0-1. No rounding then sets this apart from an export.
    """
    if image.shape[:2] == size:
        return image
    becomes_float = exact and image.dtype == np.uint8
    pixels_hwc = torch.from_numpy(np.array(image, np.float32 if becomes_float else image.dtype, order="C"))
    resized_1chw = F.interpolate(pixels_hwc[None].permute(0, 3, 1, 2), size, mode="bilinear", antialias=True)
    resized_hwc = resized_1chw[0].permute(1, 2, 0).contiguous().numpy()
    return resized_hwc / np.float32(255) if becomes_float else resized_hwc


def pad(image: np.ndarray, size: Size, exact: bool = False) -> np.ndarray:
    """All of the image in its own proportions, in the middle of black."""
    scale = min(size[0] / image.shape[0], size[1] / image.shape[1])
    height, width = (max(1, round(side * scale)) for side in image.shape[:2])
    margins = [(spare // 2, spare - spare // 2) for spare in (size[0] - height, size[1] - width, 0)]
    return np.pad(squash(image, (height, width), exact), margins)
