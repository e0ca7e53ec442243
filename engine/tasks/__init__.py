"""What a run is for: pretraining, classes or masks. The loop is the same for all."""

from diptych.engine.tasks.classes.task import Classification
from diptych.engine.tasks.masks.task import Segmentation
from diptych.engine.tasks.pretraining.task import Distillation, Pretraining
from diptych.engine.training.task import RunStart, Task
from diptych.models.methods import get_method

__all__ = ["RunStart", "Task", "get_task"]


def get_task(method: str) -> Task:
    """Stored settings name a task with labels in the place of its method."""
    if method == Classification.name:
        return Classification()
    if method == Segmentation.name:
        return Segmentation()
    return Distillation(method) if get_method(method).needs_teacher else Pretraining(method)
