"""From good images to a memory of their patches, and to the score of each by a memory that has not seen its group."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import Size
from diptych.data.decoding.formats import Unreadable
from diptych.data.progress import with_progress
from diptych.data.sources.source import Source
from diptych.engine.evaluation.sampling import place_in_class
from diptych.engine.inference import tiles
from diptych.engine.inference.model import Model
from diptych.engine.inference.predictor import Predictor, log_skipped, not_finite
from diptych.engine.tasks.anomalies.memory import (
    SAMPLED_PATCHES,
    Memory,
    PatchFeatures,
    cluster,
    cluster_means,
    count_prototypes,
)
from diptych.engine.tasks.anomalies.threshold import conformal_threshold, find_suspects, require_enough
from diptych.utils import hardware

T = TypeVar("T")
Sample = tuple[Tensor, int]  # some of an image's patches, and how many one tile has

FOLDS = 10
MOST_SAMPLED_IMAGES = 500  # for the memory. All are scored for the threshold
KEPT_BYTES = 1 << 30  # of features, between the two passes; the rest is computed again
LEAST_THRESHOLD = 1e-2  # for good images that are all but identical. Patches are unit vectors


@dataclass(frozen=True)
class Fitted:
    memory: Memory  # whose scores are 1 at the threshold
    scores: dict[int, float]  # of the readable good images, by index, each from a memory without its group
    suspects: list[int]


class PatchReader:
    """The patch features of a source's images, tile by tile, as `predict` computes them."""

    def __init__(self, model: Model, source: Source, window: Size, kept_bytes: float = KEPT_BYTES) -> None:
        self.network, self.predictor = PatchFeatures(model.encoder), model.predictor
        self.source, self.window = source, window
        self.kept: dict[int, list[tuple[tiles.Tile, Tensor]]] = {}
        self.room = kept_bytes

    def __call__(self, index: int) -> list[tuple[tiles.Tile, Tensor]]:
        """Each tile with its (D, h, w) features. Raises Unreadable."""
        if index in self.kept:
            return self.kept[index]
        image_hwc = self.predictor.pixel_format.convert(self.source.read(index))
        found: list[Any] = []
        for batch in tiles.batches_of_tiles(self.predictor, image_hwc, self.window):
            features_bdhw = tiles.tile_logits(self.network, self.predictor, batch).cpu()
            if not features_bdhw.isfinite().all():
                raise not_finite(self.source.name(index))
            found += zip(batch, features_bdhw)
        if (size := sum(features.nbytes + tile.pixels_hwc.nbytes for tile, features in found)) <= self.room:
            self.kept[index], self.room = found, self.room - size
        return found

    def score(self, index: int, memory: Memory) -> float:
        """The highest value of the heat map that `predict` would draw with this memory."""
        device, patches = self.predictor.device, self(index)
        with torch.inference_mode(), hardware.autocast(self.predictor.precision, device):
            scores = [(tile, memory(features_dhw[None].to(device))[0]) for tile, features_dhw in patches]
        return max(float(tiles.kept_part(tile, scores_1hw).max()) for tile, scores_1hw in scores)


def each_image(work: Callable[[int], T], indices: Iterable[int], source: Source, predictor: Predictor) -> dict[int, T]:
    """By index, on every rank. Unreadable images go to `predictor.skipped`. Collective."""
    indices, skipped = list(indices), dict[str, str]()

    def own_share() -> Iterator[tuple[int, T]]:
        for index in with_progress(indices[dist.get_rank() :: dist.get_world_size()], "Comparing patches"):
            try:
                yield index, work(index)
            except Unreadable as error:
                skipped[source.name(index)] = str(error)

    parts = dist.gather_object((dist.together(lambda: dict(own_share())), skipped))
    predictor.skipped.update(sorted(pair for _, part in parts for pair in part.items()))
    results = {index: result for part, _ in parts for index, result in part.items()}
    return dict(sorted(results.items()))


def fit(read: PatchReader, indices_n: np.ndarray, groups_n: np.ndarray, false_alarms: float, seed: int) -> Fitted:
    """`indices_n` are the good images of the reader's source, and `groups_n` has the group of each. Collective."""
    require_enough(groups_n, false_alarms)
    group_of = dict(zip(indices_n.tolist(), groups_n.tolist()))
    shuffled_g = np.random.default_rng(seed).permutation(np.unique(groups_n))
    fold_of_group = {group: place % FOLDS for place, group in enumerate(shuffled_g.tolist())}
    fold_of = {index: fold_of_group[group] for index, group in group_of.items()}

    samples = _sample_patches(read, indices_n, groups_n, seed)
    if len({fold_of[index] for index in samples}) < 2:  # nearly all are unreadable
        log_skipped(read.predictor.skipped)
        raise UserError(f"Only {len(samples):,} of {len(indices_n):,} good images are readable, which is too few.")

    patches_nd = torch.cat([patches for patches, _ in samples.values()])
    image_of_patch = np.repeat([*samples], [len(patches) for patches, _ in samples.values()])
    count = count_prototypes(next(iter(samples.values()))[1])
    clusters_n = dist.on_master(lambda: cluster(patches_nd, count, seed))

    def remember(images: list[int], threshold: float = 1.0) -> Memory:
        rows_n = torch.from_numpy(np.isin(image_of_patch, images))
        return Memory(cluster_means(patches_nd[rows_n], clusters_n[rows_n], count), threshold).to(read.predictor.device)

    memories = {fold: remember([i for i in samples if fold_of[i] != fold]) for fold in set(fold_of.values())}
    scores = each_image(lambda i: read.score(i, memories[fold_of[i]]), group_of, read.source, read.predictor)

    readable_n, scores_n = np.array(list(scores)), np.array(list(scores.values()))
    groups_n = np.array([group_of[index] for index in scores])
    require_enough(groups_n, false_alarms)
    is_kept_n = np.ones(len(scores_n), bool)
    is_kept_n[suspects := find_suspects(scores_n)] = False
    threshold = max(conformal_threshold(scores_n[is_kept_n], groups_n[is_kept_n], false_alarms), LEAST_THRESHOLD)
    memory = remember(readable_n[is_kept_n].tolist(), threshold)
    return Fitted(memory, {index: score / threshold for index, score in scores.items()}, readable_n[suspects].tolist())


def _sample_patches(read: PatchReader, indices_n: np.ndarray, groups_n: np.ndarray, seed: int) -> dict[int, Sample]:
    """Equally many from each image. Where there are many images, every group gives one before any gives a second."""
    shuffle_n = np.random.default_rng(seed).permutation(len(indices_n))
    chosen = np.sort(np.lexsort((shuffle_n, place_in_class(groups_n, seed)))[:MOST_SAMPLED_IMAGES])

    def sample(index: int) -> Sample:
        by_tile = [features_dhw.flatten(1).T for _, features_dhw in read(index)]
        patches_nd = torch.cat(by_tile)
        return patches_nd[np.random.default_rng([seed, index]).permutation(len(patches_nd))[:count]], len(by_tile[0])

    count = -(-SAMPLED_PATCHES // len(chosen))
    return each_image(sample, indices_n[chosen].tolist(), read.source, read.predictor)
