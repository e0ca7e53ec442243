"""What images show about themselves, and what decides which views keep their meaning."""

from dataclasses import dataclass

import numpy as np

from diptych.data.loader import sample_images
from diptych.data.pixels import PixelFormat
from diptych.data.sources.source import Source
from diptych.data.views.maker import EvalTransform

SAMPLE_IMAGES = 256
SIDE = 32
# Satellite tiles and blood cells have a mirror ratio of 1.00 to 1.03, solar cells 1.15, photographs 1.2 to 1.4.
LEAST_RATIO_WITH_UP = 1.1
# Stained cells have a hue agreement of 0.98, satellite tiles 0.6, photographs 0.4 to 0.7.
LEAST_AGREEMENT_OF_ONE_HUE = 0.85


@dataclass(frozen=True)
class Appearance:
    mirror_ratio: float  # how much more turning an image upside down changes it than mirroring it left to right
    hue_agreement: float  # 1 if all images have the same mean hue, 0 if their hues cancel out

    @property
    def is_upright(self) -> bool:
        return not 1 / LEAST_RATIO_WITH_UP < self.mirror_ratio < LEAST_RATIO_WITH_UP

    @property
    def has_one_hue(self) -> bool:
        """As with one stain or one material, where a small difference in colour means something."""
        return self.hue_agreement > LEAST_AGREEMENT_OF_ONE_HUE


def measure_appearance(source: Source, pixel_format: PixelFormat) -> Appearance:
    shrink = EvalTransform((SIDE, SIDE))
    _, images = sample_images(source, pixel_format, SAMPLE_IMAGES, seed=0, transform=shrink)
    images_nhwc = np.stack([image / 255 if image.dtype == np.uint8 else image for image in images])
    grey_nhw = images_nhwc.mean(3)
    upside_down = np.abs(grey_nhw - grey_nhw[:, ::-1]).mean()
    mirrored = np.abs(grey_nhw - grey_nhw[:, :, ::-1]).mean()
    chroma_nc = images_nhwc.mean((1, 2)) - grey_nhw.mean((1, 2))[:, None]
    agreement = np.linalg.norm(chroma_nc.mean(0)) / (np.linalg.norm(chroma_nc, axis=1).mean() + 1e-6)
    return Appearance(float((upside_down + 1e-6) / (mirrored + 1e-6)), float(agreement))


@dataclass(frozen=True)
class Symmetry:
    """Whether every class could as well have been seen that way."""

    allows_mirroring: bool
    allows_turning: bool


def measure_symmetry(source: Source, pixel_format: PixelFormat) -> Symmetry:
    """Each measure changes its sign in a mirror or in a turn. A class in which it keeps one sign has a direction."""
    shrink = EvalTransform((2 * SIDE, 2 * SIDE), "squash")
    indices, images = sample_images(source, pixel_format, 2 * SAMPLE_IMAGES, seed=0, transform=shrink)
    grey_nhw = np.stack([(image / 255 if image.dtype == np.uint8 else image).mean(2) for image in images])
    down_nhw, across_nhw = np.gradient(grey_nhw, axis=(1, 2))
    edges_nhw = np.hypot(down_nhw, across_nhw)
    ramp_w = np.linspace(-1, 1, 2 * SIDE)
    labels_n = source.labels[indices]

    def has_a_direction(*measures_nhw: np.ndarray) -> bool:
        values_nm = np.stack([measure_nhw.mean((1, 2)) for measure_nhw in measures_nhw], axis=1)
        classes = (values_nm[labels_n == label] for label in np.unique(labels_n))
        return any(
            (np.abs(own_nm.mean(0)) > max(1, 4 / np.sqrt(len(own_nm))) * own_nm.std(0, ddof=1) + 1e-9).any()
            for own_nm in classes
            if len(own_nm) > 2
        )

    return Symmetry(
        allows_mirroring=not has_a_direction(grey_nhw * ramp_w, edges_nhw * ramp_w, down_nhw * across_nhw),
        allows_turning=not has_a_direction(
            grey_nhw * ramp_w[:, None], edges_nhw * ramp_w[:, None], down_nhw**2 - across_nhw**2
        ),
    )
