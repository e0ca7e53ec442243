"""The rules of the search: what is tried, at which sizes, and for how long. None of them is about one data set."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from diptych import dist
from diptych.configs.yaml_files import read_recipe
from diptych.data.views.params import PRESETS
from diptych.engine.auto.machine import PASSES_FOR_AN_IMAGE, SMALL
from diptych.engine.auto.selection import Repeats, may_join, to_repeats
from diptych.engine.auto.speed import STUDENTS, Student
from diptych.engine.store.run.search_file import Candidate, Reach
from diptych.engine.store.weights import Weights
from diptych.models.backbones.description import Description, describe

DOWNLOADS = (SMALL.source, "timm:resnet18.a1_in1k")  # the likeliest to win first
SIZES = (112, 224)
# For continuing: each size of crop, and the steps that must remain with it.
# Up to 84 px, larger crops gain more than further steps do.
STEPS_FOR_CROP = {56: 0, 70: 200, 84: 250, 112: 800, 168: 1500, 224: 1500}
# The network is then used at twice the crop. After small crops it gains from more, up to a size at which a join with
# its start is still about as fast as that start alone at 224 px.
LARGEST_ZOOM, MOST_ZOOMED_SIZE = 2.6, 182
USEFUL_ENLARGEMENT = 2  # of the images' own size; more shows nothing new
HEAD_START = 3.0  # points, about the noise of a score on a few hundred labels
LEAST_COLOUR_SHARE = 0.2  # see Trials.colour_share; from here on, colour counts as the signal

# Shares of the budget.
FROZEN_SHARE = 0.15  # the most for trying frozen networks
ENLARGED_SHARE = 0.02  # the most for trying a further size that is beyond USEFUL_ENLARGEMENT
SCRATCH_SHARE = 0.2  # for the small network, beside a network to continue
LEAST_TRAINING_SECONDS = 20.0  # a shorter run is all start-up
MODEL_SHARE = 0.25  # with --labels, the most for the encoder's pass over the pool
STUDENT_SHARE = 0.3  # with a --min_speed that no frozen network has
FIRST_LOOK = 0.35  # of a run's steps, after which its speed is known, and the small network is scored
# A schedule is planned this much longer than its time. Cutting a cosine's tail costs less than leaving time unused.
SCHEDULE_STRETCH = 1.2

PASSES_FOR_MODEL = 3  # the encoder costs about so many times the best frozen network
FITTING_SECONDS = 10.0  # for a head, once the features are there
FEWEST_IN_POOL, USEFUL_POOL = 300, 5000  # images: however short the time, and as many as are worth a weaker network
STUDENT_IMAGES = 40_000  # that a student should see. For that it is made smaller, down to the usual size
USUAL_STUDENT_SIZE = 64

# The small network is dropped at its first look if it is this many points under the best candidate, which leaves its
# time for continuing. It starts from nothing, and still has far to go then.
DROP_MARGIN = 14.0
HOPELESS_MARGIN = 12.0  # points under the best, at which a frozen network is not tried at a larger size
# Without labels, the weights of the parts. The small network helps much on some images and harms a little on others.
BLIND_WEIGHTS = {"frozen": 1.0, "continued": 1.0, "scratch": 0.5}


def backbone_of(weights: Weights) -> Description:
    return describe(weights.settings["model"], weights.settings.get("stem", "standard"))


def downloads(reach: Reach) -> list[str]:
    return [*filter(None, [reach.larger_download]), *DOWNLOADS]


def sizes_to_try(weights: Weights, reach: Reach) -> list[int]:
    """A network that was made for small images is tried at its own size alone."""
    own_size = min(weights.settings.get("input_size", SIZES))
    if own_size < SIZES[0]:
        return [own_size]
    return [in_whole_patches(size, weights) for size in sorted({*SIZES, reach.size})]


def in_whole_patches(size: int, weights: Weights) -> int:
    backbone = backbone_of(weights)
    return backbone.stride * max(2, round(size / backbone.stride)) if backbone.family == "vit" else size


def network_to_continue(frozen: Sequence[Candidate]) -> Candidate | None:
    """The best form of the first network, which is the likeliest to gain, unless another is clearly ahead."""

    def standing(candidate: Candidate) -> float:
        return (candidate.score or 0.0) + HEAD_START * (candidate.source == frozen[0].source)

    return max(frozen, key=standing, default=None)


def is_hopeless(source: str, frozen: Sequence[Candidate]) -> bool:
    own = [candidate.score for candidate in frozen if candidate.source == source and candidate.score is not None]
    return bool(own) and max(own) < max(candidate.score or 0.0 for candidate in frozen) - HOPELESS_MARGIN


def scratch_flags(reach: Reach, images: int) -> dict[str, Any]:
    flags: dict[str, Any] = {"config": "scratch_fast", **_batch("scratch_fast", images)}
    if reach.scratch_size > read_recipe("scratch_fast")["input_size"][0]:
        flags |= {"input_size": reach.scratch_size, "small_size": reach.scratch_size // 2}
    return flags


def continuing_flags(
    start: Candidate, weights: Weights, reach: Reach, seconds: float, images: int, side: int
) -> dict[str, Any]:
    """The largest crops with which the time still gives enough steps, by the speed of `start`, which is frozen.

    `side` is the images' own size.
    """
    recipe = read_recipe("continue_fast")
    flags: dict[str, Any] = {"config": "continue_fast", "init_weight": start.source}
    flags |= _batch("continue_fast", images, reach.batch)
    batch = flags.get("bs", recipe["bs"])
    if batch > recipe["bs"]:  # AdamW's rate grows with the root of the batch, and --base_lr is multiplied by all of it
        flags["base_lr"] = round(recipe["base_lr"] * math.sqrt(recipe["bs"] / batch), 5)
    crop = max(
        size
        for size, steps in STEPS_FOR_CROP.items()
        if steps * batch * PASSES_FOR_AN_IMAGE * seconds_per_image(start, size) <= max(seconds, 0)
    )
    largest = max(32, *sizes_to_try(weights, reach))
    crop = min(crop, largest // 2)
    size = max(2 * crop, min(int(LARGEST_ZOOM * crop), MOST_ZOOMED_SIZE, largest, USEFUL_ENLARGEMENT * side))
    flags |= {"input_size": in_whole_patches(size, weights), "small_size": in_whole_patches(crop, weights)}
    backbone = backbone_of(weights)
    return flags | {"train_blocks": math.ceil(backbone.depth / 3)} if backbone.blocks else flags


def first_look(steps: int) -> int:
    return max(1, round(FIRST_LOOK * steps))


def students_for(side: int, has_download: bool) -> list[Student]:
    """From the slowest on. `side` is the images' own size."""
    fitting = (student for student in STUDENTS[:-1] if student.size <= USEFUL_ENLARGEMENT * side)
    return [*(student for student in fitting if has_download or not student.is_pretrained), STUDENTS[-1]]


def speed_to_learn(seconds: float) -> float:
    """The images a second that a student must read, if training costs three times as much."""
    return 3 * STUDENT_IMAGES / max(seconds, 1.0)


def student_flags(student: Student, views: Mapping[str, Any], images: int) -> dict[str, Any]:
    """A cached target describes the image as it is, so of the search's views only the rotations are kept."""
    flags: dict[str, Any] = {"input_size": student.size, **_batch("distill_fast", images)}
    if rotate_p := views.get("rotate_p", PRESETS[views["views"]]["rotate_p"]):
        flags["rotate_p"] = rotate_p
    return flags if student.is_pretrained else flags | {"opt": "muon", "base_lr": 0.1}


def seconds_per_image(known: Candidate, size: int) -> float:
    """Of a forward pass at another size."""
    return (size / known.size) ** 2 / known.images_per_sec


def blind_choice(candidates: Sequence[Candidate]) -> Repeats:
    """The best plan on the benchmark: all that was trained, and the first frozen network at its largest size."""
    weights = {part.name: BLIND_WEIGHTS[part.source] for part in candidates if part.features == "both"}
    frozen = [part for part in candidates if part.kind != "trained" and part.features == "layers"]
    if frozen := [part for part in frozen if part.source == frozen[0].source]:
        continued = [part for part in candidates if part.source == "continued"]
        largest = max((part for part in frozen if may_join(part, continued)), key=lambda part: part.size, default=None)
        weights |= {largest.name: BLIND_WEIGHTS["frozen"]} if largest else {}
    return to_repeats(weights, candidates)


def _batch(recipe: str, images: int, wanted: int | None = None) -> dict[str, int]:
    """The wanted batch or the recipe's, unless the images are too few for it or the ranks do not divide it."""
    usual = read_recipe(recipe)["bs"]
    unit = 2 * dist.get_world_size()
    batch = max(unit, min(wanted or usual, images) // unit * unit)
    return {} if batch == usual else {"bs": batch}
