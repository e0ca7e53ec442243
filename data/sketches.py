"""What is kept of each image in order to find its near-copies."""

import tempfile

import cv2
import numpy as np

from diptych.data.pixels import FILL_VALUE

SIDE = 64  # of a thumbnail
LEAST_SIDE = 12  # smaller images resemble each other by chance
FREQUENCIES, EDGE_FREQUENCIES, EDGE_DIRECTIONS = 12, 5, 4
SKETCH = np.dtype(
    [
        ("thumbnail", "u1", (SIDE, SIDE)),  # grey, squashed, and stretched to the full range
        ("shading", "f2", FREQUENCIES**2),  # the coarsest cosine coefficients
        ("edges", "f2", EDGE_DIRECTIONS * EDGE_FREQUENCIES**2),  # where the edges are, which a new crop changes less
        ("side", "u1"),  # of a square with the image's area, up to SIDE; 0 if it is blank or too small to compare
    ]
)
MOST_IN_MEMORY = 200_000  # sketches; more are kept in a temporary file
# Unrelated pictures often share their broadest shading, so a frequency counts in proportion to how fine it is.
_WEIGHTS = np.hypot(*np.mgrid[:FREQUENCIES, :FREQUENCIES]).astype(np.float32)


def blank_sketches(count: int) -> np.ndarray:
    if count <= MOST_IN_MEMORY:
        return np.zeros(count, SKETCH)
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, SKETCH, "w+", shape=count))


def sketch(raw_hwc: np.ndarray) -> np.ndarray:
    """One SKETCH, which is unaffected by the image's depth, brightness and contrast."""
    result = np.zeros((), SKETCH)
    height, width, _ = raw_hwc.shape
    if min(height, width) < LEAST_SIDE:
        return result
    grey_hw = _grey_thumbnail(raw_hwc)
    least, most = float(grey_hw.min()), float(grey_hw.max())
    if most - least <= 1e-5 * max(abs(least), abs(most)):  # only rounding
        return result
    grey_hw = (grey_hw - least) / (most - least)
    result["thumbnail"] = grey_hw * 255 + 0.5
    result["side"] = min(SIDE, (height * width) ** 0.5)

    small_hw = halved(grey_hw)
    shading = (cv2.dct(small_hw)[:FREQUENCIES, :FREQUENCIES] * _WEIGHTS).ravel()
    result["shading"] = shading / max(np.linalg.norm(shading), 1e-6)
    dx_hw, dy_hw = gradients(small_hw)
    strengths = (np.sqrt(np.abs(slope_hw)) for slope_hw in (dx_hw, dy_hw, dx_hw + dy_hw, dx_hw - dy_hw))
    edges = np.ravel([cv2.dct(strength_hw)[:EDGE_FREQUENCIES, :EDGE_FREQUENCIES] for strength_hw in strengths])
    result["edges"] = edges / max(np.linalg.norm(edges), 1e-6)
    return result


def turn_square(values_hw: np.ndarray, turn: int) -> np.ndarray:
    """One of the 8 ways to mirror or turn: the bits of `turn` flip the columns, flip the rows, and then transpose."""
    flipped_hw = values_hw[:: -1 if turn & 2 else 1, :: -1 if turn & 1 else 1]
    return flipped_hw.T if turn & 4 else flipped_hw


def turned_sketch(original: np.ndarray, turn: int) -> np.ndarray:
    result = sketch(turn_square(original["thumbnail"], turn)[..., None])
    result["side"] = original["side"]
    return result


def halved(image_hw: np.ndarray) -> np.ndarray:
    return cv2.resize(image_hw, (SIDE // 2, SIDE // 2), interpolation=cv2.INTER_AREA)


def gradients(image_hw: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return cv2.Sobel(image_hw, -1, 1, 0), cv2.Sobel(image_hw, -1, 0, 1)


def _grey_thumbnail(raw_hwc: np.ndarray) -> np.ndarray:
    if raw_hwc.shape[2] > 4:  # OpenCV's most
        raw_hwc = raw_hwc[..., :: 1 + raw_hwc.shape[2] // 4]
    if raw_hwc.dtype.kind == "f":
        is_known = np.abs(raw_hwc) < FILL_VALUE
        if not is_known.all():
            raw_hwc = np.where(is_known, raw_hwc, raw_hwc[is_known].min() if is_known.any() else 0)
    height, width, bands = raw_hwc.shape
    if height * width <= (8 * SIDE) ** 2:  # rounding would lose faint texture, but a large image's copy is costly
        raw_hwc = raw_hwc.astype(np.float32)
    small_hwc = cv2.resize(raw_hwc, (min(width, SIDE), min(height, SIDE)), interpolation=cv2.INTER_AREA)
    grey_hw = cv2.transform(small_hwc.astype(np.float32), np.ones((1, bands), np.float32))
    return cv2.resize(grey_hw, (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)
