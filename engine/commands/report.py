"""The report command: report.html, drawn again from the run folder."""

import logging
from pathlib import Path

from diptych import dist
from diptych.configs.settings import Asked
from diptych.engine.outputs import Output
from diptych.engine.report import page
from diptych.engine.report.summary import summarise_run
from diptych.engine.results import Run

log = logging.getLogger("diptych")


def outputs(asked: Asked) -> list[Output]:
    return [Output(Path(asked["exp_dir"], page.FILE_NAME), page.is_own, "--exp_dir")]


def run(asked: Asked) -> Run:
    folder = Path(asked["exp_dir"])
    log.info(dist.on_master(lambda: page.write_report(folder)).headline)
    log.info(f"Wrote {folder / page.FILE_NAME}")
    return summarise_run(folder)
