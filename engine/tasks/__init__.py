"""What a run is for. Each task is a folder, and `configs/tasks.py` lists those that learn from labels."""

import importlib
from pathlib import Path

from diptych import dist
from diptych.configs.errors import UserError
from diptych.configs.settings import UserFlags
from diptych.configs.tasks import ALL_TASKS, TASK_OF_COMMAND, TASK_OF_TARGET
from diptych.data.targets import target_kind
from diptych.engine.evaluation.splits import data_settings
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


def get_task(method: str, target: str | None = None) -> Task:
    """Stored settings name a task's command in the place of a method. Where several share it, `target` chooses."""
    if target and _serves_targets(method):
        return task_for_target(target)
    if method in TASK_OF_COMMAND:
        return _model_task(TASK_OF_COMMAND[method])
    return Distillation(method) if get_method(method).needs_teacher else Pretraining(method)


def task_for_target(target: str) -> ModelTask:
    return _model_task(TASK_OF_TARGET[target])


def with_target(asked: UserFlags) -> UserFlags:
    """For a new run of a command that serves several tasks, --target is told from the data. Collective."""
    if not _serves_targets(asked.or_default("method")):
        return asked
    return UserFlags({**asked, "target": target_kind(data_settings(asked))})


def task_of(weights: Weights) -> ModelTask:
    """The one that the head of these weights is for."""
    if not weights.task or not weights.head:
        raise UserError(
            f"There is no classifier in {weights.origin}. Make one with linear --out or finetune, or another model "
            "with segment, detect or anomaly, and give that."
        )
    if weights.task not in ALL_TASKS:
        raise UserError(f"{weights.origin} is a model for '{weights.task}', which this Diptych lacks. Upgrade Diptych.")
    return _model_task(weights.task)


def report_of(history: RunHistory) -> TaskReport:
    method = history.settings.get("method")
    if method not in TASK_OF_COMMAND:
        return pretraining_report.REPORT
    # A config.yaml that the user wrote may lack --target, which the scores then show.
    reports = (get_task(method, target).report for target in TASK_OF_TARGET)
    usual = get_task(method, history.settings.get("target")).report
    return next((report for report in reports if report.best_by in history.last_scores), usual)


def summarise_run(folder: Path) -> Run:
    """What Python is told of a run, from the master's copy of its folder. Collective."""
    return dist.on_master(lambda: _summarise(folder))


def _serves_targets(command: str) -> bool:
    return TASK_OF_COMMAND.get(command) in TASK_OF_TARGET.values()


def _model_task(name: str) -> ModelTask:
    task: ModelTask = importlib.import_module(f"diptych.engine.tasks.{name}.task").TASK()
    task.name, task.command = name, ALL_TASKS[name]
    task.target = next((target for target, own in TASK_OF_TARGET.items() if own == name), None)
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
