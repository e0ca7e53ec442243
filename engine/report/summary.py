"""What Python is told of a run."""

from pathlib import Path

from diptych import dist
from diptych.configs.errors import UserError
from diptych.engine.report.page import read_history
from diptych.engine.report.verdict import judge
from diptych.engine.results import Run

NOT_SCORES = ("step", "seconds", "format_version")


def summarise_run(folder: Path) -> Run:
    """From the master's copy of the folder. Collective."""
    return dist.on_master(lambda: _summarise(folder))


def _summarise(folder: Path) -> Run:
    try:
        history = read_history(folder)
    except UserError as error:  # the weights are whole without the logs, so this is no failure
        return Run(folder, {}, str(error), "cannot tell", step=0, finished=False)
    verdict = judge(history)
    latest = history.scores[-1] if history.scores else {}
    scores = {name: value for name, value in latest.items() if name not in NOT_SCORES}
    if history.scores and "raw_pixel_knn_top1" in history.scores[0]:
        scores["raw_pixel_knn_top1"] = history.scores[0]["raw_pixel_knn_top1"]
    finished = bool(latest) and latest["step"] == history.settings.get("max_steps")
    return Run(folder, scores, verdict.headline, verdict.kind, history.step, finished)
