"""The registry of the tasks that learn from labels. Each is a folder in `engine/tasks/`."""

from pathlib import Path

TASKS = {  # by folder, the command that trains it. A run's stored settings name that command as their `method`
    "classes": "finetune",
    "labels": "finetune",
    "numbers": "finetune",
    "masks": "segment",
    "boxes": "detect",
}
# Of several tasks that share a command, the first declares its flags, and --target or else the data chooses among them.
TASK_OF_TARGET = {"class": "classes", "labels": "labels", "number": "numbers"}
TASK_OF_COMMAND = {command: next(task for task in TASKS if TASKS[task] == command) for command in TASKS.values()}
FITTED_TASKS = {"anomalies": "anomaly"}  # those that a file in engine/commands/ fits in one go, without the loop
ALL_TASKS = TASKS | FITTED_TASKS


def task_folder(task: str) -> Path:
    return Path(__file__).parents[1] / "engine" / "tasks" / task
