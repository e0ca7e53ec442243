"""Whether the values of masks are classes, or number the objects of each image, as cell counters write them."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from scipy import ndimage, special

_FEWEST_IMAGES = 6  # with fewer, a likeness between small numbers says nothing
_SEVERAL = 5  # objects in one image
_MANY = 40  # values in all
_MOST_REGIONS = 100  # that are looked at in one mask, the lowest codes first


@dataclass(frozen=True)
class Region:
    """The pixels of one value in one mask."""

    code: int
    is_one_piece: bool
    look: list[float]  # its area, and the mean and spread of the image's bands in it
    place: list[float]


def find_regions(codes_hw: np.ndarray, image_hwc: np.ndarray, void: Sequence[int]) -> list[Region]:
    codes, numbers = np.unique(codes_hw, return_inverse=True)
    numbers_hw = numbers.reshape(codes_hw.shape) + 1
    regions: list[Region] = []
    for number, (code, box) in enumerate(zip(codes.tolist(), ndimage.find_objects(numbers_hw)), 1):
        if code <= 0 or code in void:
            continue
        if len(regions) == _MOST_REGIONS:
            break
        inside_hw = numbers_hw[box] == number
        areas = cv2.connectedComponentsWithStats(inside_hw.view(np.uint8))[2][1:, cv2.CC_STAT_AREA]
        values_nc = np.nan_to_num(image_hwc[box][inside_hw][:, [0, image_hwc.shape[2] // 2, -1]].astype(np.float64))
        look = [np.log(areas.sum()), *values_nc.mean(axis=0), values_nc.std(axis=0).mean()]
        place = [(part.start + part.stop) / side for part, side in zip(box, codes_hw.shape)]
        regions.append(Region(code, bool(areas.max() >= 0.95 * areas.sum()), look, place))
    return regions


def number_objects(images: list[list[Region]], value_count: int) -> bool | None:
    """None where the evidence is open. Numbered objects are one piece each, count up from 1 to a number that varies,
    and look alike whatever their number. A class keeps its look, or at least its place."""
    images = [own for own in images if own]
    regions = [region for own in images for region in own]
    counts = [len(own) for own in images]
    if max(counts, default=0) < 2 or np.mean([region.is_one_piece for region in regions]) < 0.85:
        return False
    if value_count <= 255 and _differ_by_code(regions, [region.look for region in regions]):
        return False
    if value_count > _MANY and np.median(counts) >= 3:
        return True
    count_up = np.mean([own[-1].code == len(own) for own in images]) >= 0.9
    count_varies = np.bincount(counts).max() < 0.8 * len(counts)
    if count_up and count_varies and max(counts) >= _SEVERAL:
        return True
    if np.median(counts) >= _SEVERAL:
        if _differ_by_code(regions, [region.place for region in regions]):  # teeth, or cells counted from the top
            return None if count_up else False
        return True if count_up and len(images) >= _FEWEST_IMAGES else None
    return None if count_up and count_varies and len(images) >= _FEWEST_IMAGES else False


def differ_in_colour(regions: list[Region]) -> bool:
    return bool(regions) and _differ_by_code(regions, [region.look[1:] for region in regions])


def _differ_by_code(regions: list[Region], features: list[list[float]]) -> bool:
    """Whether the code explains a good part of some feature, beyond chance: a one-way analysis of variance."""
    features_nf = np.array(features)
    _, groups_n, sizes_k = np.unique([region.code for region in regions], return_inverse=True, return_counts=True)
    between_dof, within_dof = len(sizes_k) - 1, len(regions) - len(sizes_k)
    if not between_dof or not within_dof:
        return False
    for values_n in features_nf.T:
        if np.ptp(values_n) < 1e-6:
            continue
        means_k = np.bincount(groups_n, values_n) / sizes_k
        explained = min(1 - np.var(values_n - means_k[groups_n]) / np.var(values_n), 1 - 1e-9)
        ratio = (explained / between_dof) / ((1 - explained) / within_dof)
        if explained > 0.3 and special.fdtrc(between_dof, within_dof, ratio) < 1e-4:
            return True
    return False
