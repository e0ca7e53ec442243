"""wandb and mlflow behind one small interface. Building one opens its run: the earlier one, or else a new one."""

import os
import re
import time
import zlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Protocol

from diptych.engine.store.run.tracked_runs import TrackedRun

PROJECT = "diptych"  # unless the tracker's own environment variables name another
LONGEST_MLFLOW_NAME = 200  # its keys have at most 250 characters

Outcome = Literal["finished", "stopped", "failed"]  # of a launch; a stopped run is saved and can be resumed
Points = list[tuple[int, dict[str, float]]]  # steps, each with its figures


class Service(Protocol):
    tracked: TrackedRun

    def log(self, points: Points) -> None: ...

    def finish(self, outcome: Outcome) -> None: ...


class Wandb:
    def __init__(self, folder: Path, name: str, settings: dict[str, Any], earlier: TrackedRun) -> None:
        import wandb

        options: dict[str, Any] = {
            "project": os.environ.get("WANDB_PROJECT") or PROJECT,
            "dir": os.environ.get("WANDB_DIR") or str(folder),
            "config": settings,
            "allow_val_change": True,  # some flags may change when a run resumes
            "settings": wandb.Settings(console="off"),
        }
        if earlier.id:
            try:
                self.run = wandb.init(id=earlier.id, resume="must", **options)
            except wandb.errors.UsageError:  # it was deleted, or is in another project
                earlier = TrackedRun()  # the new run lacks every row
        if not earlier.id:
            self.run = wandb.init(name=os.environ.get("WANDB_NAME") or name, resume="allow", **options)
        # wandb's own step counts the calls of `log`, and one training step can have a training row and a score.
        self.run.define_metric("step", hidden=True)
        self.run.define_metric("*", step_metric="step")
        self.tracked = replace(earlier, id=self.run.id)

    def log(self, points: Points) -> None:
        for step, figures in points:
            self.run.log({"step": step, **figures})

    def finish(self, outcome: Outcome) -> None:
        self.run.finish(exit_code=int(outcome == "failed"))


class Mlflow:
    def __init__(self, folder: Path, name: str, settings: dict[str, Any], earlier: TrackedRun) -> None:
        import mlflow
        from mlflow.entities import Param

        # The default database is in the working directory, and a run may be resumed from another.
        store = None if mlflow.is_tracking_uri_set() else earlier.store or mlflow.get_tracking_uri()
        self.client = mlflow.MlflowClient(store)
        run = self._find_run(earlier.id) if earlier.id else None
        if run is None:
            run = self.client.create_run(self._experiment_id(), run_name=name)
            earlier = TrackedRun()  # the new run lacks every row
        self.run_id = run.info.run_id
        self.tracked = replace(earlier, id=self.run_id, store=store)
        self.client.update_run(self.run_id, status="RUNNING")
        # mlflow refuses to change a parameter, so a flag that changes on resuming keeps its first value there.
        new = {key: value for key, value in settings.items() if key not in run.data.params}
        params = [Param(key, str(value).encode(errors="replace").decode()) for key, value in new.items()]
        self.client.log_batch(self.run_id, params=params)
        print(f"mlflow: run {self.run_id} of experiment {run.info.experiment_id}", flush=True)

    def _find_run(self, run_id: str) -> Any:
        """None if it was deleted, or is in another store."""
        from mlflow.exceptions import MlflowException

        try:
            run = self.client.get_run(run_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run.info.lifecycle_stage == "active" else None

    def _experiment_id(self) -> str:
        if chosen := os.environ.get("MLFLOW_EXPERIMENT_ID"):  # as `mlflow.set_experiment` leaves it
            return chosen
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or PROJECT
        candidate, number = name, 1
        while experiment := self.client.get_experiment_by_name(candidate):
            if experiment.lifecycle_stage == "active":
                return experiment.experiment_id
            number += 1  # a deleted experiment takes no runs, and keeps its name
            candidate = f"{name}-{number}"
        return self.client.create_experiment(candidate)

    def log(self, points: Points) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        batch = [
            Metric(_mlflow_key(key), value, now, step) for step, figures in points for key, value in figures.items()
        ]
        self.client.log_batch(self.run_id, metrics=batch, synchronous=True)

    def finish(self, outcome: Outcome) -> None:
        status = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}[outcome]
        self.client.set_terminated(self.run_id, status)


def _mlflow_key(key: str) -> str:
    """A figure may be named after a class, and mlflow refuses a whole batch for one name with other characters."""
    group, _, name = key.partition("/")
    allowed = re.sub(r"[^\w.\- ]|[. ]$", "_", name)[:LONGEST_MLFLOW_NAME]
    if allowed == name:
        return key
    return f"{group}/{allowed}_{zlib.crc32(name.encode(errors='replace')):08x}"  # which keeps A+ and A* apart


SERVICES: dict[str, Callable[[Path, str, dict[str, Any], TrackedRun], Service]] = {"wandb": Wandb, "mlflow": Mlflow}
