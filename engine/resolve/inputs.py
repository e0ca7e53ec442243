"""The backbone, and its input's size, channels and normalisation. Every command resolves them here."""

import logging

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.sections import InputSettings
from diptych.data.pixels import DataStats, PixelFormat, measure
from diptych.data.sources.source import Source
from diptych.engine.resolve.draft import Draft
from diptych.models.methods.base import SizeRule

log = logging.getLogger("diptych")

DEFAULT_MODEL = "ws_resnet18"
LARGEST_SIDE = 224
GLANCE = 16  # images


def resolve_backbone(draft: Draft) -> None:
    draft.choose("model", DEFAULT_MODEL, "the default")
    draft.choose("stem", "standard")
    draft.choose("features", "last")


def measure_images(draft: Draft, source: Source, glance: bool = False) -> DataStats:
    """Collective. A glance is enough to tell the files' depth, where all else is known."""
    sample = source.subset(slice(None, None, 1 + len(source) // GLANCE)) if glance else source
    return dist.on_master(lambda: measure(sample, 0, channels=draft["channels"], value_range=draft["pixel_range"]))


def resolve_inputs(draft: Draft, stats: DataStats | None, size_rule: SizeRule) -> InputSettings:
    """What the flags and the weights leave open follows from the images. Without images, it has its usual value."""
    unit, least = size_rule
    if stats is None:
        draft.choose("input_size", LARGEST_SIDE // unit * unit)
        draft.choose("channels", 3)
        draft.choose("mean", 0.0)
        draft.choose("std", 1.0)
    else:
        # The larger images decide, since enlarging loses nothing. A crop shows the short side, and the others both.
        short, long = stats.large_sides
        side = max(least, min(short if draft["resize"] == "crop" else long, LARGEST_SIDE) // unit * unit)
        reason = f"the larger images are about {short}x{long}; {least} to {LARGEST_SIDE}"
        draft.choose("input_size", side, reason if unit == 1 else f"{reason}, in whole patches of {unit}")
        draft.choose("channels", stats.channels, "" if stats.channels == 3 else "the images have that many bands")
        draft.choose("pixel_range", stats.value_range, "nearly all values of the deep images lie there")
        draft.choose("mean", stats.mean, f"measured on {stats.sampled:,} images")
        draft.choose("std", stats.std, "likewise")
    for name in ("mean", "std"):
        if len(draft[name]) == 1:
            draft.replace(name, draft[name] * draft["channels"])
        if len(draft[name]) != draft["channels"]:
            raise UserError(f"--mean and --std need one number, or one for each of the {draft['channels']} channels.")
    return draft.section(InputSettings)


def pixel_format(inputs: InputSettings) -> PixelFormat:
    return PixelFormat(inputs.channels, inputs.pixel_range)


def log_notes(stats: DataStats) -> None:
    """What had to be assumed about the files' bands."""
    for note in stats.notes:
        log.warning(note)


def log_pixels(pixels: PixelFormat) -> None:
    """The last line of the account of the data."""
    if pixels.value_range:
        ends = pixels.value_range
        ranges = ", ".join(f"from {low:g} to {high:g}" for low, high in zip(ends[::2], ends[1::2]))
        scaled = f"values of deep files {ranges} are scaled to 0-1" + (", band by band" if len(ends) > 2 else "")
    else:
        scaled = "8-bit values from 0 to 255 are scaled to 0-1, and any deeper image by its own range"
    log.info(f"Channels: {pixels.channels}. Range: {scaled}.")
