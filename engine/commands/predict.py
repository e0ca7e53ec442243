"""The predict command: a model's answer for each image, in the file or folder that its task writes."""

from pathlib import Path
from typing import Any

from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.configs.settings import UserFlags, fill
from diptych.data.images import open_images
from diptych.engine.commands import eval_results
from diptych.engine.inference.building import open_weights
from diptych.engine.store import written_tables
from diptych.engine.store.outputs import Output
from diptych.engine.tasks import task_of


def outputs(asked: UserFlags) -> list[Output]:
    """Only the weights tell whether --out may be a folder, so one is checked when they have been read.

    A table that someone has corrected holds that person's labels, and is no longer sealed.
    """
    is_table = "out" in asked and not Path(asked["out"]).is_dir()
    table = [Output(Path(asked["out"]), written_tables.is_own)] if is_table else []
    return table + eval_results.outputs(asked)


def run(asked: UserFlags) -> Any:
    weights = open_weights(asked["init_weight"])
    task = task_of(weights)
    if asked.get("overlays") and not task.draws_overlays:
        raise UserError(f"--overlays is for masks and heat maps, and {weights.origin} gives neither. Leave it out.")
    source = open_images(fill(DataSettings, {"target": task.target, **asked})).all
    found = task.predict(task.load_model(asked, weights, source), source, asked)
    eval_results.record("predict", asked, found.scores, {"images": len(found.paths), "out": asked.get("out")})
    return found
