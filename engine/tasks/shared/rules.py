"""Defaults that the tasks with labels share."""

from diptych import dist
from diptych.data.pixels import PixelFormat
from diptych.data.sources.source import Source
from diptych.data.views.appearance import measure_appearance
from diptych.engine.resolve.continuing import freeze_first_blocks
from diptych.engine.resolve.draft import Draft
from diptych.engine.store.weights import Weights


def rotate_if_any_rotation_fits(draft: Draft, source: Source, pixel_format: PixelFormat) -> None:
    if not dist.on_master(lambda: measure_appearance(source, pixel_format)).is_upright:
        draft.choose("rotate_p", 1.0, "the images look the same at any rotation")


def choose_batch(draft: Draft, wanted: int | None, images: int) -> None:
    unit = dist.get_world_size() * draft["accum_steps"] * (draft["bn_group_size"] or 2)
    if wanted and images >= unit:
        draft.choose("bs", max(unit, min(wanted, images) // unit * unit), "few labels need small batches")


def choose_batch_of_views(draft: Draft, view_pixels: int, images: int, on_a_gpu: int) -> None:
    """On a CPU, more steps gain more than a larger batch, as long as BatchNorm's groups have enough positions."""
    on_a_cpu = 4 if view_pixels >= 128 * 128 else 8
    choose_batch(draft, on_a_gpu if dist.get_device().type == "cuda" else on_a_cpu, images)


def choose_for_new_head(draft: Draft, weights: Weights) -> None:
    """For a convolutional head, of masks or boxes, on a trained backbone."""
    freeze_first_blocks(draft, weights, 3 / 4, "the first quarter stays as it is, which also makes a step faster")
    if weights.module is None:  # a download. The statistics of a short run of one's own are not worth keeping
        draft.choose("freeze_bn", True, "the batches are too small for new statistics")
    draft.choose("opt", "muon_light", "the new head learns most in a step by Muon")
    draft.rate_share = 0.3 * ((draft["bs"] or 4) / 4) ** 0.25
    share = 0.1 if draft.backbone.family == "vit" else 0.6
    draft.choose("backbone_lr_scale", share, "the trained backbone learns more slowly than the new head")
