"""The networks that a search trains: each is planned for its share of the budget, and stopped at its deadline."""

import logging
from pathlib import Path
from typing import Any

from diptych.configs.settings import Values, to_plain
from diptych.engine.auto import plan, runs
from diptych.engine.auto.search import Searcher
from diptych.engine.resolve.continuing import SHORT_RUN, backbone_share
from diptych.engine.store.run.search_file import Candidate, Training
from diptych.engine.store.weights import Weights

log = logging.getLogger("diptych")

# The flags about this launch that a search hands on to its runs.
LAUNCH_FLAGS = ("precision", "dataloader_workers", "timeout", "timezone", "overwrite")


class Trainings:
    """Everything here is collective."""

    def __init__(self, searcher: Searcher, pretrain: runs.Pretrain, data_flags: Values) -> None:
        """`data_flags` give a run the searcher's images."""
        self.searcher = searcher
        self.search = searcher.search
        self.clock = searcher.clock
        self.note = searcher.note
        self.path = searcher.folder.path
        self.pretrain = pretrain
        self.data_flags = to_plain(data_flags)

    def train_networks(self) -> None:
        """The small network first, so that the time saved by dropping it goes to continuing the best frozen one."""
        start = plan.network_to_continue(self.searcher.frozen())
        if start is None:
            self.note("There is no trained network to start from, so the whole budget goes to training from scratch.")
            self._train("scratch", None, max(self._seconds_for_training(None), 1.0))
            return
        scratch_seconds = plan.SCRATCH_SHARE * self.clock.budget
        if scratch_seconds >= plan.LEAST_TRAINING_SECONDS or "scratch" in self.search.trainings:
            self._train("scratch", None, min(scratch_seconds, self._seconds_for_training(None)))
        seconds = self._seconds_for_training(start)
        if seconds >= plan.LEAST_TRAINING_SECONDS or "continued" in self.search.trainings:
            self._train("continued", start, seconds)
        else:
            self.note("The budget leaves no time to continue the best frozen network.")

    def train_student(self, name: str, chosen: Values, seconds: float) -> None:
        """`chosen` are the flags that are not about the data."""
        deadline = self.clock.spent + seconds
        if name not in self.search.trainings:
            flags = self._with_data(name, chosen)
            weights = Weights("random weights")
            if flags["init_weight"] != "random":
                weights = self.searcher.weights_of(flags["init_weight"], "download")
            images = self.searcher.images.at_most(flags["max_images"])
            steps = runs.steps_within(seconds, flags | self._flags_of_this_launch(name), weights, images)
            self.search.trainings[name] = Training(flags | {"max_steps": steps})
            self.searcher.save()
        training = self.search.trainings[name]
        if training.state == "running":
            log.info(f"Training the {name}. Its plain command:\n\n  {runs.plain_command(training.flags)}\n")
            flags = training.flags | self._flags_of_this_launch(name) | {"teacher": chosen["teacher"]}
            if runs.progress(self.path / name)[0] < (first_look := plan.first_look(flags["max_steps"])):
                runs.train_until(self.pretrain, first_look, flags)
            self._train_to_deadline(name, flags, deadline)
            training.state = "done"
            self.searcher.save()

    def _train(self, name: str, start: Candidate | None, seconds: float) -> None:
        with self.searcher.giving_up_without_memory(name):
            self._train_and_try(name, start, seconds)

    def _train_and_try(self, name: str, start: Candidate | None, seconds: float) -> None:
        deadline = self.clock.spent + seconds
        if name not in self.search.trainings:
            self.search.trainings[name] = Training(self._plan_run(name, start, seconds))
            self.searcher.save()
        training = self.search.trainings[name]
        if training.state != "running":
            return
        log.info(f"Training the {name} network. Its plain command:\n\n  {runs.plain_command(training.flags)}\n")
        flags = training.flags | self._flags_of_this_launch(name)
        first_look = plan.first_look(flags["max_steps"])
        folder = self.path / name
        if runs.progress(folder)[0] <= first_look:
            runs.train_until(self.pretrain, first_look, flags)
            self.searcher.save()
            if start is None and self._is_losing(name, flags):
                training.state = "dropped"
                self.searcher.save()
                return
        self._train_to_deadline(name, flags, deadline)
        size = runs.with_recipe(flags)["input_size"][0]
        self.searcher.try_network(name, "trained", size)
        # At this size, joining the start costs only its last blocks.
        if start and not self.searcher.has_tried(start.source, size):
            self.searcher.try_network(start.source, start.kind, size)
        training.state = "done"
        self.searcher.save()

    def _train_to_deadline(self, name: str, flags: dict[str, Any], deadline: float) -> None:
        """A machine's speed drifts, so the steps that still fit are counted again on the way."""
        for share_of_time in (0.75, 1.0):
            step, images_per_sec = runs.progress(Path(flags["exp_dir"]))
            seconds = share_of_time * (deadline - self.clock.spent) - runs.RESUMING_SECONDS
            affordable = int(seconds * images_per_sec / runs.with_recipe(flags)["bs"])
            if affordable > 0 and step < flags["max_steps"]:
                runs.train_until(self.pretrain, min(flags["max_steps"], step + affordable), flags)
                self.searcher.save()
        if (last_step := runs.progress(Path(flags["exp_dir"]))[0]) < flags["max_steps"]:
            self.search.trainings[name].flags["stop_after_steps"] = last_step
            self.note(f"The {name} network's time was up at step {last_step:,}, so add --stop_after_steps {last_step}.")

    def _plan_run(self, name: str, start: Candidate | None, seconds: float) -> dict[str, Any]:
        if start is None:
            weights = Weights("random weights")
            flags = plan.scratch_flags(self.search.reach, len(self.searcher.images))
        else:
            weights = self.searcher.weights_of(start.source, start.kind)
            flags = self._continuing_flags(start, seconds)
        flags = self._with_data(name, flags | self.search.views)
        recipe = runs.with_recipe(flags)
        self.note(
            f"Chose crops of {recipe['small_size']} px for the {name} network, which is then used at "
            f"{recipe['input_size'][0]} px: larger ones would leave too few steps in {seconds:.0f} s."
        )
        timed_flags = flags | self._flags_of_this_launch(name)
        steps = runs.steps_within(plan.SCHEDULE_STRETCH * seconds, timed_flags, weights, self.searcher.images)
        if start and steps > SHORT_RUN:
            flags["backbone_lr_scale"] = backbone_share(steps)
        return flags | {"max_steps": steps}

    def _continuing_flags(self, start: Candidate, seconds: float) -> dict[str, Any]:
        weights, side = self.searcher.weights_of(start.source, start.kind), self.searcher.trials.side
        return plan.continuing_flags(start, weights, self.search.reach, seconds, len(self.searcher.images), side)

    def _with_data(self, name: str, flags: Values) -> dict[str, Any]:
        pixel_range = {"pixel_range": list(ends)} if (ends := self.searcher.trials.inputs.pixel_range) else {}
        return {"exp_dir": str(self.path / name), **self.data_flags, **flags, **pixel_range}

    def _flags_of_this_launch(self, name: str) -> dict[str, Any]:
        """The folders may have moved since a run was planned."""
        flags = {flag: self.searcher.asked[flag] for flag in LAUNCH_FLAGS if flag in self.searcher.asked}
        return flags | {"data_path": self.data_flags["data_path"], "exp_dir": str(self.path / name)}

    def _is_losing(self, name: str, flags: dict[str, Any]) -> bool:
        rival = _best(self.searcher.frozen())
        if rival is None or rival.score is None:
            return False
        own = _best(self.searcher.try_network(name, "trained", runs.with_recipe(flags)["input_size"][0]))
        score = own.score if own and own.score is not None else 0.0
        if score >= rival.score - plan.DROP_MARGIN:
            return False
        self.note(f"Dropped the {name} network early: it scored {score:.1f}, and {rival.title} {rival.score:.1f}.")
        return True

    def _seconds_for_training(self, start: Candidate | None) -> float:
        """What is left, less the time to score the result and its start at the same size."""
        seconds = self.searcher.seconds_left()
        if start is None:
            return seconds
        size = self._continuing_flags(start, seconds)["input_size"]
        return seconds - 2 * len(self.searcher.trials.names) * plan.seconds_per_image(start, size)


def _best(candidates: list[Candidate]) -> Candidate | None:
    """Without scores, the first."""
    return max(candidates, key=lambda candidate: candidate.score or 0.0, default=None)
