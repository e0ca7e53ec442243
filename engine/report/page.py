"""report.html, drawn from the run folder alone.

A page needs no network and runs no script, and its template escapes everything but the charts.
"""

import statistics
from datetime import timedelta
from pathlib import Path
from typing import Any

import jinja2

from diptych.configs.errors import UserError
from diptych.engine.evaluation.verdict import Verdict
from diptych.engine.report.charts import draw_charts
from diptych.engine.report.history import RunHistory, column
from diptych.engine.report.verdict import judge
from diptych.engine.store.run import metrics, report_data
from diptych.engine.store.run.config_file import read_config
from diptych.utils.files import atomic_write

FILE_NAME = "report.html"
TONES = {"better": "#15803d", "worse": "#b91c1c", "collapsed": "#b91c1c", "cannot tell": "#1d4ed8"}
TONES["too few labels"] = TONES["cannot tell"]
OTHER_TONE = "#b45309"


def write_report(folder: Path) -> Verdict:
    """Call it on one rank."""
    history = read_history(folder)
    verdict = judge(history)
    write_page(
        folder / FILE_NAME,
        "run.html",
        verdict,
        name=history.settings.get("exp_name") or folder.resolve().name,
        facts=_facts(history),
        charts=draw_charts(history),
        data=report_data.load(folder),
        latest=history.scores[-1] if history.scores else {},
        settings=history.settings,
    )
    return verdict


def write_page(path: Path, template: str, verdict: Verdict, **values: Any) -> None:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    page = environment.get_template(template).render(
        verdict=verdict, tone=TONES.get(verdict.kind, OTHER_TONE), **values
    )
    with atomic_write(path) as file:
        file.write(page.encode(errors="backslashreplace"))  # a file name need not be valid Unicode


def is_own(path: Path) -> bool:
    return b": Diptych " in _head(path)


def is_comparison(path: Path) -> bool:
    return _head(path).endswith(b": Diptych comparison")


def _head(path: Path) -> bytes:
    """A page up to the end of its title."""
    with path.open("rb") as file:
        start = file.read(1 << 16)
    return start.partition(b"</title>")[0] if start.startswith(b"<!doctype html>") else b""


def read_history(folder: Path) -> RunHistory:
    rows = metrics.read_run_rows(folder)
    if not rows:
        raise UserError(f"{folder} holds no metrics of a training run. Give --exp_dir the folder of one.")
    data = report_data.load(folder)
    return RunHistory(
        training=[row for row in rows if metrics.is_training_row(row)],
        scores=[row for row in rows if metrics.is_score_row(row)],
        settings=read_config(folder),
        images=data.get("images"),
        queries=data.get("queries"),
        commonest_share=data.get("commonest_share"),
        folder=folder.absolute(),
    )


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
