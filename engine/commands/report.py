"""The report command: report.html, drawn from the run folder alone."""

import json
import logging
import math
import statistics
from datetime import timedelta
from pathlib import Path
from typing import Any

import yaml

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.schema import Config
from diptych.engine.report.charts import draw_charts
from diptych.engine.report.page import render_page
from diptych.engine.report.report_data import load_evidence
from diptych.engine.report.verdict import Run, column, judge
from diptych.utils.files import atomic_write

log = logging.getLogger("diptych")


def run(config: Config) -> None:
    if not config.exp_dir:
        raise UserError("Name the run's folder with --exp_dir.")
    run_dir = Path(config.exp_dir)
    log.info(dist.on_master(lambda: write_report(run_dir)))
    log.info(f"Wrote {run_dir / 'report.html'}")


def write_report(run_dir: Path) -> str:
    """Write report.html and return the verdict's first sentence. Call it on one rank."""
    run_dir = Path(run_dir)
    rows = read_rows(run_dir)
    if not rows:
        raise UserError(
            f"{run_dir} holds no metrics of a training run. Give --exp_dir a pretraining or finetuning folder."
        )
    evidence = load_evidence(run_dir)
    record = Run(
        training=[row for row in rows if "loss" in row],
        scores=[row for row in rows if "effective_rank" in row],
        settings=_read_settings(run_dir / "config.yaml"),
        images=evidence.get("images"),
        queries=evidence.get("queries"),
        commonest_share=evidence.get("commonest_share"),
    )
    verdict = judge(record)
    name = record.settings.get("exp_name") or run_dir.resolve().name
    page = render_page(name, verdict, _facts(record), draw_charts(record), evidence, record.settings)
    with atomic_write(run_dir / "report.html") as file:
        file.write(page.encode(errors="backslashreplace"))  # a file name need not be valid Unicode
    return verdict.headline


def read_rows(run_dir: Path) -> list[dict[str, Any]]:
    """The training run's own rows: not those that knn or linear added, nor a line that a kill cut short."""
    rows, path = [], run_dir / "metrics.jsonl"
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and "step" in row and "command" not in row:
            rows.append({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()})
    return rows


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load(path.read_bytes()))
    except (OSError, yaml.YAMLError, TypeError, ValueError) as error:
        raise UserError(f"Cannot read the run's settings from {path}. Restore that file.") from error


def _facts(record: Run) -> dict[str, str]:
    seconds, speeds = column(record.training, "seconds"), column(record.training, "images_per_sec")
    facts = {
        "method": record.settings.get("method"),
        "model": record.settings.get("model"),
        "training images": record.images and f"{record.images:,}",
        "held-out images scored": record.queries and f"{record.queries:,}",
        "steps": f"{record.step:,}",
        "time": seconds and str(timedelta(seconds=round(seconds[-1]))),
        "images per second": speeds and f"{statistics.median(speeds):,.0f}",
    }
    return {name: str(value) for name, value in facts.items() if value}
