"""What a run is for. Each task is a folder, and `configs/tasks.py` lists those that learn from labels."""

import importlib
from pathlib import Path

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.tasks import TASK_OF_COMMAND, TASKS
from diptych.engine.report.history import RunHistory, read_history
from diptych.engine.report.run_page import TaskReport
from diptych.engine.results import Run
from diptych.engine.store.weights import Weights
from diptych.engine.tasks.pretraining import report as pretraining_report
from diptych.engine.tasks.pretraining.task import Distillation, Pretraining
from diptych.engine.tasks.shared.model_task import ModelTask
from diptych.engine.training.task import Task
from diptych.models.methods import get_method

NOT_SCORES = ("step", "seconds", "format_version", "best_step", "joined")


def get_task(method: str) -> Task:
    """Stored settings name a task's command in the place of a method."""
    if method in TASK_OF_COMMAND:
        return _model_task(TASK_OF_COMMAND[method])
    return Distillation(method) if get_method(method).needs_teacher else Pretraining(method)


def task_of(weights: Weights) -> ModelTask:
    """The one that the head of these weights is for."""
    if not weights.task or not weights.head:
        raise UserError(
            f"There is no classifier in {weights.origin}. Make one with linear --out or finetune, or a segmenter with "
            "segment, and give that."
        )
    if weights.task not in TASKS:
        raise UserError(f"{weights.origin} is a model for '{weights.task}', which this Diptych lacks. Upgrade Diptych.")
    return _model_task(weights.task)


def report_of(history: RunHistory) -> TaskReport:
    method = history.settings.get("method")
    return get_task(method).report if method in TASK_OF_COMMAND else pretraining_report.REPORT


def summarise_run(folder: Path) -> Run:
    """What Python is told of a run, from the master's copy of its folder. Collective."""
    return dist.on_master(lambda: _summarise(folder))


def _model_task(name: str) -> ModelTask:
    task: ModelTask = importlib.import_module(f"diptych.engine.tasks.{name}.task").TASK()
    task.name, task.command = name, TASKS[name]
    return task


def _summarise(folder: Path) -> Run:
    try:
        history = read_history(folder)
    except UserError as error:  # the weights are whole without the logs, so this is no failure
        return Run(folder, {}, str(error), "cannot tell", step=0, finished=False)
    report, last = report_of(history), history.last_scores
    verdict = report.judge(history)
    scores = {name: value for name, value in history.headline_row(report.best_by).items() if name not in NOT_SCORES}
    for row, prefix in ((history.scores[0] if last else {}, "raw_pixel_"), (last, "test_")):
        scores |= {name: value for name, value in row.items() if name.startswith(prefix)}
    finished = bool(last) and last["step"] == history.settings.get("max_steps")
    return Run(folder, scores, verdict.headline, verdict.kind, history.step, finished)
