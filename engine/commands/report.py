"""The report command: report.html, drawn again from the run folder."""

import logging
from pathlib import Path

from diptych import dist
from diptych.configs.settings import UserFlags
from diptych.engine.auto.report import summarise_search, write_search_report
from diptych.engine.report import page
from diptych.engine.report.history import read_history
from diptych.engine.report.run_page import write_report
from diptych.engine.results import BestEncoder, Run
from diptych.engine.store.outputs import Output
from diptych.engine.store.run.search_file import read_search
from diptych.engine.tasks import report_of, summarise_run

log = logging.getLogger("diptych")


def outputs(asked: UserFlags) -> list[Output]:
    return [Output(Path(asked["exp_dir"], page.FILE_NAME), page.is_own, "--exp_dir")]


def run(asked: UserFlags) -> Run | BestEncoder:
    folder = Path(asked["exp_dir"])
    if search := dist.on_master(lambda: read_search(folder)):
        log.info(dist.on_master(lambda: write_search_report(folder, search)).headline)
        return summarise_search(folder, search)
    log.info(dist.on_master(lambda: write_report(folder, report_of(read_history(folder)))).headline)
    log.info(f"Wrote {folder / page.FILE_NAME}")
    return summarise_run(folder)
