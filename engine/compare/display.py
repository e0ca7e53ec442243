"""A comparison as a table for the console, and as a page."""

from pathlib import Path

from diptych.configs.contenders import PIXELS
from diptych.data.skipped import printable
from diptych.engine.compare.scoring import Ranking
from diptych.engine.evaluation.verdict import Verdict
from diptych.engine.report.charts import COLOURS, GREY, draw_label_curves
from diptych.engine.report.page import write_page
from diptych.engine.results import ComparedWeights

HEADINGS = ("weights", "top-1", "95% interval", "behind the best", "standing", "over raw pixels", "images/s", "width")


def format_table(ranking: Ranking) -> str:
    counts = list(ranking.entries[0].curve)
    scores = [list(HEADINGS), *map(_cells, ranking.entries)]
    curves = [["labels a class", *map(str, counts)]]
    curves += [[printable(entry.name), *(f"{entry.curve[count]:.1f}" for count in counts)] for entry in ranking.entries]
    groups = f" in {ranking.scored_groups:,} groups" * (ranking.scored_groups < ranking.scored_images)
    title = (
        f"Top-1 in percent on {ranking.scored_images:,} images{groups}, with {ranking.labels_per_class} labels a "
        f"class. Always guessing the commonest class scores {ranking.constant_top1:.1f}."
    )
    return "\n\n".join([title, _aligned(scores), _aligned(curves)]) + "\n"


def write_comparison(path: Path, ranking: Ranking, verdict: Verdict, data_name: str) -> None:
    entries = ranking.entries
    colours = [GREY if entry.name == PIXELS else COLOURS[place % len(COLOURS)] for place, entry in enumerate(entries)]
    write_page(
        path,
        "compare.html",
        verdict,
        name=data_name,
        facts={
            "classes": ranking.classes,
            "labels a class": ranking.labels_per_class,
            "draws of labels": ranking.draws,
            "images scored": f"{ranking.scored_images:,}",
            "their groups": f"{ranking.scored_groups:,}",
            "always guessing the commonest class": f"{ranking.constant_top1:.1f}%",
        },
        headings=HEADINGS,
        rows=[(entry, _cells(entry), colour) for entry, colour in zip(entries, colours)],
        chart=draw_label_curves([entry.curve for entry in entries], colours),
    )


def _cells(entry: ComparedWeights) -> list[str]:
    return [
        printable(entry.name),
        f"{entry.top1:.1f}",
        f"{entry.top1_low:.1f} to {entry.top1_high:.1f}",
        "" if entry.standing == "best" else f"{entry.behind_best:.1f} ± {entry.margin:.1f}",
        entry.standing,
        "" if entry.name == PIXELS else f"{entry.over_pixels:+.1f} ± {entry.over_pixels_margin:.1f}",
        f"{entry.images_per_second:,.{0 if entry.images_per_second >= 10 else 1}f}",
        f"{entry.width:,}",
    ]


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
