"""The views that suit the images."""

from diptych import dist
from diptych.data.pixels import DataStats
from diptych.data.views.params import PRESETS
from diptych.engine.resolve.draft import Draft


def resolve_views(draft: Draft, stats: DataStats) -> None:
    height, width = draft["input_size"]
    if stats.grey:
        draft.choose("views", "grey", "the images have no colour")
    elif stats.channels != 3:
        draft.choose("views", "overhead", "bands are not colours, and such images seldom have an up")
    draft.choose("views", "photos", "the images have colour; see also overhead, microscopy and grey")
    preset = PRESETS[draft["views"]]
    if min(height, width) <= 64 and preset["blur_p"]:
        draft.choose("blur_p", 0.0, "blur leaves too little of so small an image")
    for name, value in preset.items():
        draft.choose(name, value)
    draft.choose("large_views", 2)
    draft.choose("small_views", 0)
    if draft["small_views"]:
        draft.choose("small_size", max(4, height // 2), "half the input size")
        draft.choose("small_crop", draft["crop"])
    draft.choose("views_on", "device" if dist.get_device().type == "cuda" else "loader")
