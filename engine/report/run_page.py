"""A run's report.html, drawn from its folder alone."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from diptych.engine.evaluation.verdict import Verdict
from diptych.engine.report import page
from diptych.engine.report.charts import Curves, draw_charts
from diptych.engine.report.history import RunHistory, column, read_history
from diptych.engine.store.run import report_data


@dataclass(frozen=True)
class TaskReport:
    """A task's part of the report."""

    judge: Callable[[RunHistory], Verdict]
    curves: Sequence[Curves] = ()  # of its scores
    best_by: str | None = None  # the score in the headline, of a task that learns from labels
    folder: Path | None = None  # which has a report.html with the task's own sections


def write_report(folder: Path, task: TaskReport) -> Verdict:
    """Call it on one rank."""
    history = read_history(folder)
    verdict = task.judge(history)
    page.write_page(
        folder / page.FILE_NAME,
        "run.html",
        verdict,
        task.folder,
        name=history.settings.get("exp_name") or folder.resolve().name,
        facts=_facts(history),
        charts=draw_charts(history, task.curves),
        data=report_data.load(folder),
        latest=history.last_scores,
        settings=history.settings,
    )
    return verdict


def _facts(history: RunHistory) -> dict[str, str]:
    seconds = column(history.training, "seconds")
    speeds = column(history.training, "images_per_sec")
    facts = {
        "method": history.settings.get("method"),
        "model": history.settings.get("model"),
        "training images": history.images and f"{history.images:,}",
        "held-out images scored": history.queries and f"{history.queries:,}",
        "steps": f"{history.step:,}",
        "time": seconds and str(timedelta(seconds=round(seconds[-1]))),
        "images per second": speeds and f"{statistics.median(speeds):,.0f}",
    }
    return {name: str(value) for name, value in facts.items() if value}
