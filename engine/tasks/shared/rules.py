"""Defaults that the tasks with labels share."""

from diptych import dist
from diptych.data.pixels import PixelFormat
from diptych.data.sources.source import Source
from diptych.data.views.appearance import measure_appearance
from diptych.engine.resolve.draft import Draft


def rotate_if_any_rotation_fits(draft: Draft, source: Source, pixel_format: PixelFormat) -> None:
    if not dist.on_master(lambda: measure_appearance(source, pixel_format)).is_upright:
        draft.choose("rotate_p", 1.0, "the images look the same at any rotation")


def choose_batch(draft: Draft, wanted: int | None, images: int) -> None:
    unit = dist.get_world_size() * draft["accum_steps"] * (draft["bn_group_size"] or 2)
    if wanted and images >= unit:
        draft.choose("bs", max(unit, min(wanted, images) // unit * unit), "few labels need small batches")
