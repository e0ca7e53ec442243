"""The views that suit the images."""

from diptych import dist
from diptych.data.pixels import DataStats, PixelFormat
from diptych.data.sources.source import Source
from diptych.data.views.appearance import measure_appearance
from diptych.data.views.params import PRESETS
from diptych.engine.resolve.draft import Draft


def choose_views_by_appearance(draft: Draft, stats: DataStats, source: Source) -> None:
    """Rotations where the images allow them, and no change of colour where colour is likely the signal. Collective."""
    if "views" in draft or stats.channels not in (1, 3):
        return
    found = dist.on_master(lambda: measure_appearance(source, PixelFormat(stats.channels, stats.value_range)))
    change = f"upside down they change {found.mirror_ratio:.2f} times as much as mirrored"
    if stats.grey:
        draft.choose("views", "grey", "the images have no colour")
        if not found.is_upright:
            draft.choose("rotate_p", 1.0, f"the images look the same at any rotation: {change}")
    elif not found.is_upright:
        reason = f"the images look the same at any rotation ({change}), and in such images colour is usually the signal"
        draft.choose("views", "microscopy", reason)
    else:
        draft.choose("views", "photos", f"the images are upright: {change}")
        if found.has_one_hue:
            draft.choose("hue", 0.0, "the images share one hue, so a difference in colour is likely the signal")
            draft.choose("saturation", 0.0, "likewise")
            draft.choose("grey_p", 0.0, "likewise")


def resolve_views(draft: Draft, stats: DataStats, patch: int = 1) -> None:
    """Small views get whole patches."""
    height, width = draft["input_size"]
    if stats.grey:
        draft.choose("views", "grey", "the images have no colour")
    elif stats.channels != 3:
        draft.choose("views", "overhead", "bands are not colours, and such images are seldom upright")
    draft.choose("views", "photos", "the images have colour; see also overhead, microscopy and grey")
    preset = PRESETS[draft["views"]]
    if min(height, width) <= 64 and preset["blur_p"]:
        draft.choose("blur_p", 0.0, "blur leaves too little of so small an image")
    for name, value in preset.items():
        draft.choose(name, value)
    draft.choose("large_views", 2)
    draft.choose("small_views", 0)
    if draft["small_views"]:
        draft.choose("small_size", max(4, patch, height // 2 // patch * patch), "half the input size")
        draft.choose("small_crop", draft["crop"])
    draft.choose("views_on", "device" if dist.get_device().type == "cuda" else "loader")
