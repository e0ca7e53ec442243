"""The one verdict: their form, and what a paired difference in accuracy allows one to say."""

import math
from dataclasses import dataclass, field
from typing import Literal

Outcome = Literal["better", "worse", "no better", "too few labels"]

GAIN_THAT_MATTERS = 4.0  # points; "no better" rules out a gain of this size
FEWEST_IMAGES = 10  # under this, the interval itself cannot be trusted
SAFETY = 2.0  # twice the images that would just suffice settle it four times in five, not every other time


@dataclass
class Verdict:
    kind: str  # an Outcome, or collapsed, starved of data or cannot tell
    headline: str
    findings: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    commands: dict[str, str] = field(default_factory=dict)  # lines for a shell, by what they are for


def is_download(weights: str) -> bool:
    return weights.startswith(("hf:", "timm:"))


def judge_difference(difference: float, margin: float, scored_images: int) -> Outcome:
    """The outcome of a difference with the half-width of its 95% interval, both in points."""
    if scored_images < FEWEST_IMAGES:
        return "too few labels"
    if difference > margin:
        return "better"
    if difference < -margin:
        return "worse"
    return "no better" if difference + margin < GAIN_THAT_MATTERS else "too few labels"


def images_needed(difference: float, margin: float, scored_images: int) -> int:
    """About how many scored images would settle it, if the difference stayed as it is.

    The margin shrinks with the root of their number. It must come to exclude either zero or a gain that matters.
    """
    wanted_margin = max(abs(difference), GAIN_THAT_MATTERS - difference)
    needed = SAFETY * max(scored_images * max(margin / wanted_margin, 1) ** 2, FEWEST_IMAGES)
    unit = 10 ** max(1, int(math.log10(needed)) - 1)
    return math.ceil(needed / unit) * unit
