"""A run's score beside what the user could have had without it: raw pixels, the starting weights, a download."""

import math
import shlex
from dataclasses import dataclass, replace

from diptych.configs.settings import FLAGS, IN_MEMORY
from diptych.engine.evaluation.intervals import student
from diptych.engine.evaluation.verdict import FEWEST_IMAGES, Outcome, Verdict, images_needed, judge_difference
from diptych.engine.report.history import Row, RunHistory, column

PIXELS = "raw pixels"
START = "the starting weights"
DOWNLOAD = "hf:facebook/dinov2-small"
LABELS_PLACEHOLDER = "LABELLED_IMAGES"
READING_FLAGS = (
    "include", "exclude", "label_pattern", "label_column", "target", "group_column", "group_pattern", "encoding",
    "val_fraction",
)  # fmt: skip
WORST_FIRST = ("worse", "no better", "too few labels", "better")


@dataclass(frozen=True)
class Baseline:
    """`gain` is the run's score minus the baseline's, and `margin` the half-width of its 95% interval."""

    name: str
    score: float
    gain: float
    margin: float
    images: int | None  # None if the run was killed before it wrote the count down
    how: str = "by kNN"

    @property
    def outcome(self) -> Outcome:
        return judge_difference(self.gain, self.margin, self.images or FEWEST_IMAGES)

    @property
    def figures(self) -> str:
        return f"{self.score:.1f}% for {self.name} ({self.gain:+.1f} ± {self.margin:.1f} points)"

    @property
    def images_needed(self) -> int | None:
        return images_needed(self.gain, self.margin, self.images) if self.images else None


def latest_score(last: Row) -> float | None:
    return last.get("val_top1", last.get("knn_top1"))


def find_baselines(run: RunHistory, last: Row) -> dict[str, Baseline]:
    """Those that the latest score can be set beside."""
    score = latest_score(last)
    if score is None or not last.get("step"):
        return {}
    gains = {}
    if "pixel_gain" in last:
        gains[PIXELS] = last["pixel_gain"], last["pixel_gain_margin"]
    elif pixels := column(run.scores, "raw_pixel_knn_top1"):  # an older run's: the scores are known, but not paired
        count = run.queries or FEWEST_IMAGES
        variance = sum(percent * (100 - percent) / count for percent in (score, pixels[0]))
        gains[PIXELS] = score - pixels[0], student(count - 1) * math.sqrt(variance)
    if "gain" in last:
        gains[START] = last["gain"], last["gain_margin"]
    found = {name: Baseline(name, score - gain, gain, margin, run.queries) for name, (gain, margin) in gains.items()}
    if START in found and run.has_linear_start:
        found[START] = replace(found[START], how="with a linear head")
    return found


def describe_baseline(baseline: Baseline) -> str:
    relation = "Too close to tell from" if baseline.outcome == "too few labels" else f"{baseline.outcome} than"
    return (
        f"{relation.capitalize()} {baseline.name}, which score {baseline.score:.1f}% {baseline.how} on the same images "
        f"({baseline.gain:+.1f} ± {baseline.margin:.1f} points)."
    )


def hardest(baselines: dict[str, Baseline]) -> Baseline:
    """The one that the run does worst against, which decides the verdict. Among equals, raw pixels."""
    return min(baselines.values(), key=lambda baseline: WORST_FIRST.index(baseline.outcome))


def too_few_labels(baseline: Baseline, figures: str) -> Verdict:
    """`figures` are the scores in words."""
    headline = f"Too few labels to tell this run from {baseline.name}: {figures}."
    if baseline.images_needed:
        headline += f" About {baseline.images_needed:,} scored images would do; there are {baseline.images:,}."
    advice = (
        "If you have more labelled images than were scored, run compare, as below, or raise --eval_images in the next "
        "run. If not, label more."
    )
    return Verdict("too few labels", headline, advice=[advice])


def compare_command(run: RunHistory, learns_from_labels: bool) -> dict[str, str]:
    """The command that sets this run beside a download, under a line on what it is for."""
    settings = run.settings
    folder = str(run.folder or settings.get("exp_dir") or ".")
    # A classifier learns from --data_path, and --eval_path is only its held-out side.
    separate = settings.get("eval_path")
    paths = [separate] if separate and not learns_from_labels else settings.get("data_path") or []
    paths = [paths] if isinstance(paths, str) else list(paths)
    purpose = "Is it better than a download? This command fetches DINOv2 and scores both on the same labels"
    if not paths or IN_MEMORY in paths or not column(run.scores, "knn_top1"):
        paths = [LABELS_PLACEHOLDER]
        purpose += f". Put a folder of labelled images in the place of {LABELS_PLACEHOLDER}"
    words = ["diptych", "compare", "--data_path", *paths, "--init_weight", folder, DOWNLOAD]
    for name in (*READING_FLAGS, *(["eval_path"] if learns_from_labels else [])):
        value = settings.get(name)
        if value and value != FLAGS[name].default:  # with "=", since a pattern may begin with a dash
            words += [f"--{name}={item}" for item in (value if isinstance(value, list | tuple) else [value])]
    return {purpose + ":": shlex.join([*words, "--out", f"{folder}/compare.html"])}
