"""The rules of the search: what is tried, at which sizes, and for how long. None of them is about one data set."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from diptych import dist
from diptych.configs.yaml_files import read_recipe
from diptych.data.views.params import PRESETS
from diptych.engine.auto.selection import Repeats, to_repeats
from diptych.engine.auto.speed import STUDENTS, Student
from diptych.engine.store.run.search_file import Candidate
from diptych.engine.store.weights import Weights
from diptych.models.backbones.description import Description, describe

DOWNLOADS = ("hf:facebook/dinov2-small", "timm:resnet18.a1_in1k")  # the likeliest to win first
SIZES = (112, 224)
# For continuing: each size of crop, and the steps that must remain with it. The network is then used at twice the size.
# Up to 84 px, larger crops gain more than further steps do.
STEPS_FOR_CROP = {56: 0, 70: 200, 84: 250, 112: 800}
HEAD_START = 3.0  # points, about the noise of a score on a few hundred labels
LEAST_COLOUR_SHARE = 0.2  # see Trials.colour_share; from here on, colour counts as the signal

# Shares of the budget.
FROZEN_SHARE = 0.15  # the most for trying frozen networks
SCRATCH_SHARE = 0.2  # for the small network, beside a network to continue
LEAST_TRAINING_SECONDS = 20.0  # a shorter run is all start-up
MODEL_SHARE = 0.25  # with --labels, the most for the encoder's pass over the pool
STUDENT_SHARE = 0.3  # with a --min_speed that no frozen network has
FIRST_LOOK = 0.35  # of a run's steps, after which it is scored and may be dropped
# A schedule is planned this much longer than its time. Cutting a cosine's tail costs less than leaving time unused.
SCHEDULE_STRETCH = 1.2

PASSES_FOR_MODEL = 3  # the encoder costs about so many times the best frozen network
FITTING_SECONDS = 10.0  # for a head, once the features are there
FEWEST_IN_POOL, USEFUL_POOL = 300, 5000  # images: however short the time, and as many as are worth a weaker network
STUDENT_IMAGES = 40_000  # that a student should see. For that it is made smaller, down to the usual size
USUAL_STUDENT_SIZE = 64

# A run is dropped at its first look if it is this many points under the best candidate so far. The small network
# starts from nothing and still has far to go then. The continued one starts from that candidate's level.
DROP_MARGINS = {"scratch": 14.0, "continued": 8.0}
# Without labels, the weights of the parts. The small network helps much on some images and harms a little on others.
BLIND_WEIGHTS = {"frozen": 1.0, "continued": 1.0, "scratch": 0.5}


def backbone_of(weights: Weights) -> Description:
    return describe(weights.settings["model"], weights.settings.get("stem", "standard"))


def sizes_to_try(weights: Weights) -> list[int]:
    """A network that was made for small images is tried at its own size alone."""
    own_size = min(weights.settings.get("input_size", SIZES))
    return [own_size] if own_size < SIZES[0] else [in_whole_patches(size, weights) for size in SIZES]


def in_whole_patches(size: int, weights: Weights) -> int:
    backbone = backbone_of(weights)
    return backbone.stride * max(2, round(size / backbone.stride)) if backbone.family == "vit" else size


def network_to_continue(frozen: Sequence[Candidate]) -> Candidate | None:
    """The best form of the first network, which is the likeliest to gain, unless another is clearly ahead."""

    def standing(candidate: Candidate) -> float:
        return (candidate.score or 0.0) + HEAD_START * (candidate.source == frozen[0].source)

    return max(frozen, key=standing, default=None)


def scratch_flags(seconds: float, side: int, images: int) -> dict[str, Any]:
    """`side` is the images' own size. Ten minutes of a CPU, or any time on a GPU, afford twice the recipe's size."""
    flags: dict[str, Any] = {"config": "scratch_fast", **_batch("scratch_fast", images)}
    if side >= 64 and (dist.get_device().type == "cuda" or seconds * dist.get_world_size() >= 600):
        flags |= {"input_size": 64, "small_size": 32}
    return flags


def continuing_flags(start: Candidate, weights: Weights, seconds: float, images: int) -> dict[str, Any]:
    """The largest crops with which the time still gives enough steps, by the speed of `start`, which is frozen."""
    recipe = read_recipe("continue_fast")
    passes_per_step = recipe["bs"] * recipe["small_views"] * 5 / 3  # a third of the blocks have a backward pass
    crop = max(
        size
        for size, steps in STEPS_FOR_CROP.items()
        if steps * passes_per_step * seconds_per_image(start, size) <= max(seconds, 0)
    )
    crop = min(crop, max(16, max(sizes_to_try(weights)) // 2))
    flags = {"config": "continue_fast", "init_weight": start.source, **_batch("continue_fast", images)}
    flags |= {"input_size": in_whole_patches(2 * crop, weights), "small_size": in_whole_patches(crop, weights)}
    backbone = backbone_of(weights)
    return flags | {"train_blocks": math.ceil(backbone.depth / 3)} if backbone.blocks else flags


def first_look(steps: int) -> int:
    return max(1, round(FIRST_LOOK * steps))


def students_for(side: int, has_download: bool) -> list[Student]:
    """From the slowest on. `side` is the images' own size, and more than twice that shows nothing new."""
    fitting = (student for student in STUDENTS[:-1] if student.size <= 2 * side)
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
    """The best plan on the benchmark: the first frozen network at its largest size, and all that was trained."""
    weights = {part.name: BLIND_WEIGHTS[part.source] for part in candidates if part.features == "both"}
    if frozen := [part for part in candidates if part.kind != "trained" and part.features == "layers"]:
        largest = max((other for other in frozen if other.source == frozen[0].source), key=lambda other: other.size)
        weights[largest.name] = BLIND_WEIGHTS["frozen"]
    return to_repeats(weights, candidates)


def _batch(recipe: str, images: int) -> dict[str, int]:
    """The recipe's batch, unless the images are too few for it or the ranks do not divide it."""
    wanted = read_recipe(recipe)["bs"]
    unit = 2 * dist.get_world_size()
    batch = max(unit, min(wanted, images) // unit * unit)
    return {} if batch == wanted else {"bs": batch}
