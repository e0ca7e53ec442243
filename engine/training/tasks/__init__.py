"""What a run is for: pretraining, classes or masks. The loop is the same for all."""

from diptych.engine.training.tasks.base import Given, Task
from diptych.engine.training.tasks.classification import Classification
from diptych.engine.training.tasks.pretraining import Distillation, Pretraining
from diptych.engine.training.tasks.segmentation import Segmentation
from diptych.models.methods import get_method

__all__ = ["Given", "Task", "get_task"]


def get_task(method: str) -> Task:
    """Stored settings name a task with labels in the place of its method."""
    if method == Classification.name:
        return Classification()
    if method == Segmentation.name:
        return Segmentation()
    return Distillation(method) if get_method(method).needs_teacher else Pretraining(method)
