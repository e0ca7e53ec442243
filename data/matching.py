"""How well two thumbnails agree: in their outlines, which is quick to tell, and in their fine detail, once aligned.

Both measures weigh every part of a picture alike, faint or strong. Things of one kind share a few strong edges, and
only two pictures of one thing agree everywhere.
"""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from scipy import fft

from diptych.data.sketches import SIDE, gradients, halved

HALF = SIDE // 2
MOST_SHIFT = 5  # in pixels of a halved thumbnail: 16% of the side
PEAK_RADIUS = 4  # from this far on, a shift is another shift
ALIGNING_STEPS, MOST_MOTION = 6, 0.25
_PLACES_3N = np.vstack([(np.mgrid[:HALF, :HALF][::-1].reshape(2, -1) + 0.5) / HALF - 0.5, np.ones(HALF**2)])  # x, y, 1
_OFFSETS = (np.arange(HALF) + HALF // 2) % HALF - HALF // 2  # the shift that a row or column of a correlation means
_NEAR = np.flatnonzero(np.abs(_OFFSETS) <= MOST_SHIFT)
_IS_FAR = np.abs(_OFFSETS[(np.arange(HALF)[:, None] - np.arange(HALF)) % HALF]) >= PEAK_RADIUS


class OutlineMatch(NamedTuple):
    """Of several pairs."""

    agreement: np.ndarray  # the mean cosine between the two pictures' gradients at the best shift, up to 1
    margin: np.ndarray  # over all other shifts. Stripes, grids and plain shading fit at many, which shows nothing
    purity: np.ndarray  # the agreement without any shift, where the pictures are not flat
    shift_n2: np.ndarray  # x and y, from the first picture to the second, as shares of the side


def outline_spectrum(thumbnail_hw: np.ndarray) -> np.ndarray:
    """The Fourier transform of the gradients' directions."""
    dx_hw, dy_hw = gradients(_blur(halved(thumbnail_hw.astype(np.float32)), 0.7))
    length_hw = cv2.magnitude(dx_hw, dy_hw) + 0.5  # where the picture is flat, it has no direction
    return cv2.dft(cv2.merge([dx_hw / length_hw, dy_hw / length_hw])).view(np.complex64)[..., 0]


def match_outlines(firsts_nhw: np.ndarray, seconds_nhw: np.ndarray) -> OutlineMatch:
    """Takes the pairs' outline spectra."""
    correlations_nhw = fft.ifft2(seconds_nhw * firsts_nhw.conj(), overwrite_x=True).real / HALF**2
    powers = [
        np.square(spectra_nhw.view(np.float32)).mean(axis=(1, 2)) * 2 for spectra_nhw in (firsts_nhw, seconds_nhw)
    ]
    purity = correlations_nhw[:, 0, 0] * HALF**2 / (np.sqrt(powers[0] * powers[1]) + 1e-6)
    near_nm = correlations_nhw[:, _NEAR[:, None], _NEAR].reshape(-1, len(_NEAR) ** 2)
    rows, columns = (_NEAR[place] for place in np.divmod(near_nm.argmax(axis=1), len(_NEAR)))
    is_far_nhw = _IS_FAR[rows][:, :, None] | _IS_FAR[columns][:, None, :]
    agreement = near_nm.max(axis=1)
    margin = agreement - (correlations_nhw * is_far_nhw).max(axis=(1, 2))
    return OutlineMatch(agreement, margin, purity, np.stack([_OFFSETS[columns], _OFFSETS[rows]], axis=1) / HALF)


def at_side(thumbnail_hw: np.ndarray, side: int) -> np.ndarray:
    """`side` is SIDE or HALF."""
    image_hw = thumbnail_hw.astype(np.float32)
    return image_hw if side == SIDE else halved(image_hw)


def align(first_hw: np.ndarray, second_hw: np.ndarray, shift_2: np.ndarray) -> np.ndarray:
    """The second picture, moved, stretched and turned a little so that it lies on the first, if it can.

    This is Lucas and Kanade's method. OpenCV's findTransformECC takes thrice as long, and is misled by the borders.
    """
    fixed_hw, moving_hw = (
        _blur(_local_contrast(halved(image_hw), 1.5, 2.5), 0.7) for image_hw in (first_hw, second_hw)
    )
    window_n = _tapers(HALF)[0].ravel()
    slopes_2n = np.reshape(gradients(fixed_hw), (2, -1)) * (HALF / 8)  # Sobel's filter gives 8 times the slope
    jacobian_6n = (slopes_2n[:, None] * _PLACES_3N).reshape(6, -1)
    weighted_6n = jacobian_6n * window_n
    solver_6n = np.linalg.inv(weighted_6n @ jacobian_6n.T + 1e-3 * np.eye(6)) @ weighted_6n
    motion_23 = np.hstack([np.zeros((2, 2)), shift_2[:, None]])
    for _ in range(ALIGNING_STEPS):
        step_23 = (solver_6n @ (fixed_hw - _move(moving_hw, motion_23, cv2.INTER_LINEAR)).ravel()).reshape(2, 3)
        motion_23 = (motion_23 + step_23).clip(-MOST_MOTION, MOST_MOTION)
        if np.abs(step_23).max() < 1e-3:
            break
    return _move(second_hw, motion_23, cv2.INTER_CUBIC)


def _move(image_hw: np.ndarray, motion_23: np.ndarray, interpolation: int) -> np.ndarray:
    """`motion_23` is an affine map less the identity, about the centre and in shares of the side."""
    side = len(image_hw)
    (xx, xy, x), (yx, yy, y) = motion_23.tolist()
    centre = (side - 1) / 2
    warp_23 = np.array([[1 + xx, xy, x * side - (xx + xy) * centre], [yx, 1 + yy, y * side - (yx + yy) * centre]])
    flags = interpolation | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image_hw, warp_23, (side, side), flags=flags, borderMode=cv2.BORDER_REFLECT)


def varied_share(thumbnail_hw: np.ndarray) -> float:
    """The share of the picture that is not one plain background."""
    return 1 - np.convolve(np.bincount(thumbnail_hw.ravel()), np.ones(3)).max() / thumbnail_hw.size


def detail_spectrum(image_hw: np.ndarray) -> np.ndarray:
    """Only the phases of the Fourier transform, so that no pattern counts for more by being strong."""
    window_hw, weights_hw = _tapers(len(image_hw))
    spectrum_hw = fft.rfft2(_local_contrast(image_hw, 1.5, 2) * window_hw)
    return spectrum_hw * (weights_hw / (np.abs(spectrum_hw) + 1e-6))


def match_details(first_hw: np.ndarray, second_hw: np.ndarray) -> float:
    """The phase correlation of two detail spectra at the best shift: 1 for the same picture, near 0 for two others."""
    return float(fft.irfft2(first_hw * second_hw.conj()).max())


def _local_contrast(image_hw: np.ndarray, detail_sigma: float, contrast_sigma: float) -> np.ndarray:
    detail_hw = image_hw - _blur(image_hw, detail_sigma)
    return detail_hw / np.sqrt(_blur(detail_hw * detail_hw, contrast_sigma) + 0.1)


def _blur(image_hw: np.ndarray, sigma: float) -> np.ndarray:
    width = 2 * round(2 * sigma) + 1
    return cv2.GaussianBlur(image_hw, (width, width), sigma)


@cache
def _tapers(side: int) -> tuple[np.ndarray, np.ndarray]:
    """Towards the picture's border, which a new crop changes, and towards the finest detail, which is mostly noise."""
    ramp = np.minimum(1, (np.minimum(np.arange(side), np.arange(side)[::-1]) + 0.5) / (side / 8))
    weights_hw = np.exp(-4 * (fft.fftfreq(side)[:, None] ** 2 + fft.rfftfreq(side) ** 2))
    weights_hw /= np.sqrt(fft.irfft2(weights_hw**2)[0, 0])
    return np.outer(ramp, ramp).astype(np.float32), weights_hw.astype(np.float32)
