"""The registry of the tasks that learn from labels. Each is a folder in `engine/tasks/`."""

from pathlib import Path

TASKS = {  # by folder, the command that trains it. A run's stored settings name that command as their `method`
    "classes": "finetune",
    "masks": "segment",
}
TASK_OF_COMMAND = {command: task for task, command in TASKS.items()}


def task_folder(task: str) -> Path:
    return Path(__file__).parents[1] / "engine" / "tasks" / task
