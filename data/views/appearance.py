"""Two things that images show about themselves without any label, and that decide which views keep their meaning."""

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
    def has_up(self) -> bool:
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
