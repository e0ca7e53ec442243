"""The report's curves, as SVG that sits in the page. No text of the user's goes into them."""

import io
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from diptych.engine.report.history import Row, RunHistory, column

COLOURS = ("#2563eb", "#d97706", "#059669", "#db2777", "#7c3aed", "#0891b2", "#854d0e", "#65a30d")
GREY = "#6b7280"
MOST_POINTS = 300


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    svg: str


@dataclass(frozen=True)
class Curves:
    """The plan of one chart."""

    title: str
    caption: str
    names: Mapping[str, str]  # by key in metrics.jsonl, the name of its curve
    levels: Mapping[str, str] = field(default_factory=dict)  # likewise, for a dashed line at the latest value
    from_zero: bool = False


ACCURACY = Curves(
    "Accuracy (%)",
    "On the same held-out images each time. kNN labels an image by its nearest neighbours in feature space.",
    {"knn_top1": "kNN", "val_top1": "classifier"},
    {"raw_pixel_knn_top1": "raw pixels"},
)
OF_EVERY_RUN = (
    Curves(
        "Loss",
        "It should fall, but a falling loss alone does not show that the features are useful.",
        {"loss": "loss"},
        {"chance_loss": "chance"},
    ),
    Curves(
        "Effective rank",
        "How many directions the features use. An early fall is normal; near 1 is collapse.",
        {"effective_rank": "effective rank"},
        from_zero=True,
    ),
    Curves(
        "Cosine similarity",
        "The curves should part. If both approach 1, every image gets the same embedding.",
        {"pos_cos": "views of one image", "neg_cos": "different images"},
    ),
    Curves("Learning rate", "The schedule as it was applied.", {"lr": "rate"}),
    Curves(
        "Images per second",
        "Without scoring and saving. Dips are usually slow storage or a busy machine.",
        {"images_per_sec": ""},
        from_zero=True,
    ),
)


def draw_charts(run: RunHistory, of_task: Sequence[Curves]) -> list[Chart]:
    """Those that the run has figures for."""
    rows = [*run.training, *run.scores]
    charts = []
    for plan in (*of_task, *OF_EVERY_RUN):
        curves = {name: _curve(rows, key) for key, name in plan.names.items() if column(rows, key)}
        levels = {name: values[-1] for key, name in plan.levels.items() if (values := column(rows, key))}
        if curves:
            charts.append(Chart(plan.title, plan.caption, _plot(curves, levels, run.step, plan.from_zero)))
    return charts


def _curve(rows: Sequence[Row], key: str) -> np.ndarray:
    """Steps and values. A long run is averaged in bins, which keeps the page small and quick to draw."""
    points_n2 = np.array([(row["step"], row[key]) for row in rows if row.get(key) is not None], dtype=float)
    bins = np.array_split(points_n2, math.ceil(len(points_n2) / math.ceil(len(points_n2) / MOST_POINTS)))
    return np.stack([points.mean(0) for points in bins]).T


def draw_label_curves(curves: Sequence[Mapping[int, float]], colours: Sequence[str]) -> str:
    """Scores by the number of labels a class. The page gives the legend, since the names are the user's."""

    def draw(axes: Any) -> None:
        for curve, colour in zip(curves, colours):
            axes.plot(list(curve), list(curve.values()), color=colour, lw=1.7, marker="o", ms=3.5)
        axes.set_xscale("log")
        axes.set_xticks(list(curves[0]), [str(count) for count in curves[0]])
        axes.minorticks_off()

    return _render(draw, "labels a class")


def draw_score_against_speed(
    models: Sequence[tuple[float, ...]], candidates: Sequence[tuple[float, float]], min_speed: float | None
) -> str:
    """A model is its speed, its score and the ends of its interval. The last one is the result."""

    def draw(axes: Any) -> None:
        if candidates:
            axes.plot(*zip(*candidates), "o", color="#c4c9d1", ms=4, label="candidates")
        for (speed, score, low, high), name, colour in zip(reversed(models), ("result", "slow model"), COLOURS):
            axes.errorbar(speed, score, [[score - low], [high - score]], fmt="o", color=colour, capsize=3, label=name)
        if min_speed:
            axes.axvline(min_speed, color=GREY, lw=1, ls=(0, (4, 3)))
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(lambda speed, _: f"{speed:,g}")
        axes.xaxis.set_minor_formatter(lambda speed, _: f"{speed:,g}" if f"{speed:e}"[0] in "25" else "")
        axes.legend(loc="lower left", bbox_to_anchor=(-0.02, 1), ncols=3, frameon=False, borderaxespad=0)

    return _render(draw, "images a second")


def _plot(curves: Mapping[str, np.ndarray], marks: Mapping[str, float], last_step: int, from_zero: bool) -> str:
    def draw(axes: Any) -> None:
        for (name, (steps, values)), colour in zip(curves.items(), COLOURS):
            axes.plot(steps, values, color=colour, lw=1.7, marker="o" if len(steps) <= 25 else "", ms=3.5, label=name)
        for name, value in marks.items():
            axes.axhline(value, color=GREY, lw=1, ls=(0, (4, 3)), label=name)
        axes.set_xlim(-0.02 * max(last_step, 1), 1.02 * max(last_step, 1))
        if from_zero:
            axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.locator_params("x", nbins=5, integer=True)
        if len(curves) + len(marks) > 1:
            axes.legend(loc="lower left", bbox_to_anchor=(-0.02, 1), ncols=3, frameon=False, borderaxespad=0)

    return _render(draw, "step")


def _render(draw: Callable[[Any], None], x_label: str) -> str:
    """The SVG of what `draw` puts on matplotlib's axes."""
    import matplotlib  # here, because it takes a second that no other command should wait for
    from matplotlib.figure import Figure

    style = {"svg.fonttype": "none", "svg.hashsalt": "diptych", "font.size": 9, "axes.edgecolor": "#d1d5db"}
    with matplotlib.rc_context(style):  # type: ignore[arg-type]
        figure = Figure(figsize=(4.2, 2.5))
        axes = figure.add_axes((0.13, 0.16, 0.84, 0.72))
        draw(axes)
        axes.locator_params("y", nbins=5)
        axes.set_xlabel(x_label, color=GREY, labelpad=2)
        axes.tick_params(which="both", length=0, pad=3.5, colors=GREY)
        axes.grid(axis="y", color="#eef0f3")
        axes.spines[["top", "right", "left"]].set_visible(False)
        buffer = io.StringIO()
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    svg = buffer.getvalue()
    return svg[svg.index("<svg") :]
