"""The search, stage by stage. Each stage saves what it found, so a launch goes on where the last one stopped."""

import contextlib
import logging
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from diptych import dist
from diptych.configs.errors import OutOfMemory, UserError
from diptych.configs.settings import UserFlags, Values, to_plain
from diptych.data.sources.source import Source
from diptych.engine.auto import plan, runs
from diptych.engine.auto.clock import Clock
from diptych.engine.auto.trials import Trials
from diptych.engine.resolve.continuing import SHORT_RUN, backbone_share
from diptych.engine.store.run.folder import RunFolder
from diptych.engine.store.run.search_file import TRAINED_TITLES, Candidate, Search, Training, write_search
from diptych.engine.store.weights import DownloadFailed, Weights, read_weights, single_network
from diptych.utils import memory
from diptych.utils.console import quiet

log = logging.getLogger("diptych")

# The flags about this launch that a search hands on to its runs.
LAUNCH_FLAGS = ("precision", "dataloader_workers", "timeout", "timezone", "overwrite")
CLOSING_SECONDS = 8.0  # for saving, the report and Python's exit
FORMS_OF_TRAINED = 3  # the candidates that one trained network gives


class Searcher:
    """Everything here is collective."""

    def __init__(
        self,
        search: Search,
        asked: UserFlags,
        folder: RunFolder,
        clock: Clock,
        trials: Trials,
        images: Source,
        pretrain: runs.Pretrain,
        data_flags: Values,
    ) -> None:
        """`data_flags` give a run the `images`."""
        self.data_flags = to_plain(data_flags)
        self.reserved_seconds = 0.0  # for what comes after the encoder
        self.search = search
        self.asked = asked
        self.folder = folder
        self.clock = clock
        self.trials = trials
        self.images = images
        self.pretrain = pretrain
        self._weights: dict[str, Weights] = {}

    def keep_colours_if_they_tell_classes(self) -> None:
        """Views that change hue teach a network to ignore it. Labels show better than pixels whether that is a loss."""
        changes_hue = self.search.views["views"] == "photos" and "hue" not in self.search.views
        if not changes_hue or "views" in self.asked or self.search.trainings:
            return
        if (share := self.trials.colour_share()) >= plan.LEAST_COLOUR_SHARE:
            self.search.views |= {"hue": 0.0, "saturation": 0.0, "grey_p": 0.0}
            self.note(
                f"Chose --hue 0 --saturation 0 --grey_p 0: colour alone goes {share:.0%} of the way from chance to a "
                "perfect score on the labelled images."
            )

    def try_frozen_networks(self, pool_images: int) -> None:
        """The given weights and the downloads, at the sizes that the budget affords, also for a pass over the pool."""
        if self.search.frozen_done:
            return
        self._add([self.trials.try_pixels()])
        sources = dict.fromkeys(plan.downloads(self.search.reach), "download")
        if self.asked.get("init_weight", "random") != "random":
            sources = {self.asked["init_weight"]: "given", **sources}
        time_is_up = self.clock.spent + plan.FROZEN_SHARE * self.clock.budget
        for source, kind in sources.items():
            if self.frozen() and self.trials.known is None:  # nothing could tell that another is better
                break
            if (weights := self.fetch(source, kind)) is None:
                continue
            with self._giving_up_without_memory(source):
                self._try_at_each_size(source, kind, weights, time_is_up, pool_images)
        self.search.frozen_done = True
        self.save()

    def _try_at_each_size(self, source: str, kind: str, weights: Weights, time_is_up: float, pool_images: int) -> None:
        for size in plan.sizes_to_try(weights, self.search.reach):
            if self._has_tried(source, size):
                continue
            if plan.is_hopeless(source, self.frozen()):
                self.note(f"{source} at {size} px was not tried: it was far behind at a smaller size.")
                return
            with quiet():
                seconds = self.trials.seconds_for(weights, size)
            if seconds > self._seconds_for_trial(source, size, time_is_up):
                self.note(f"{source} at {size} px was not tried: it would take {seconds:.0f} s of the budget.")
                return
            pool_seconds = seconds / len(self.trials.names) * min(pool_images, plan.USEFUL_POOL)
            if self.frozen() and pool_seconds > plan.MODEL_SHARE * self.clock.budget / 2:
                self.note(f"{source} at {size} px was not tried: it would be too slow for the unlabelled images.")
                return
            self._try(source, kind, size)

    def _seconds_for_trial(self, source: str, size: int, time_is_up: float) -> float:
        if not self.frozen():  # the first network is worth more of the budget than any training that it would displace
            return 0.7 * self._seconds_left()
        seconds = time_is_up - self.clock.spent
        is_further_size = any(known.source == source for known in self.frozen())
        if is_further_size and size > plan.USEFUL_ENLARGEMENT * self.trials.side:
            return min(seconds, plan.ENLARGED_SHARE * self.clock.budget)
        return seconds

    def _has_tried(self, source: str, size: int) -> bool:
        return any(known.source == source and known.size == size for known in self.search.candidates)

    @contextlib.contextmanager
    def _giving_up_without_memory(self, source: str) -> Iterator[None]:
        """Among several ranks, only where all of them have been told. Otherwise the others would be left waiting."""
        try:
            yield
        except Exception as error:
            is_known_to_all = isinstance(error, OutOfMemory) or dist.get_world_size() == 1
            if not (memory.is_out_of_memory(error) and is_known_to_all):
                raise
            traceback.clear_frames(error.__traceback__)  # they hold its tensors
            memory.free_unused(dist.get_device())
            self.note(f"Memory ran out for {TRAINED_TITLES.get(source, source)}, and the search goes on.")
            if source in TRAINED_TITLES:  # its weights have moved on since any score
                self.search.candidates = [known for known in self.search.candidates if known.source != source]
            if source in self.search.trainings:
                self.search.trainings[source].state = "dropped"
            self.save()

    def train_networks(self) -> None:
        """The small network first, so that the time saved by dropping it goes to continuing the best frozen one."""
        start = plan.network_to_continue(self.frozen())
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
            is_new = flags["init_weight"] == "random"
            weights = Weights("random weights") if is_new else self.weights_of(flags["init_weight"], "download")
            images = self.images.at_most(flags["max_images"])
            steps = runs.steps_within(seconds, flags | self._flags_of_this_launch(name), weights, images)
            self.search.trainings[name] = Training(flags | {"max_steps": steps})
            self.save()
        training = self.search.trainings[name]
        if training.state == "running":
            log.info(f"Training the {name}. Its plain command:\n\n  {runs.plain_command(training.flags)}\n")
            flags = training.flags | self._flags_of_this_launch(name) | {"teacher": chosen["teacher"]}
            if runs.progress(self.folder.path / name)[0] < (first_look := plan.first_look(flags["max_steps"])):
                runs.train_until(self.pretrain, first_look, flags)
            self._train_to_deadline(name, flags, deadline)
            training.state = "done"
            self.save()

    def weights_of(self, source: str, kind: str) -> Weights:
        """A run's weights are read anew each time, since they change."""
        if kind == "trained":
            return dist.together(lambda: read_weights(str(self.folder.path / source)))
        if (weights := self.fetch(source, kind)) is None:
            raise UserError(f"This search has scored {source}, which cannot be fetched now. Resume it with a network.")
        return weights

    def note(self, sentence: str) -> None:
        """Say it now, and keep it for the report."""
        if sentence not in self.search.notes:
            self.search.notes.append(sentence)
            log.info(sentence)

    def save(self) -> None:
        self.search.seconds = self.clock.spent
        self.folder.write(lambda: write_search(self.folder.path, self.search))

    def _train(self, name: str, start: Candidate | None, seconds: float) -> None:
        with self._giving_up_without_memory(name):
            self._train_and_try(name, start, seconds)

    def _train_and_try(self, name: str, start: Candidate | None, seconds: float) -> None:
        deadline = self.clock.spent + seconds
        if name not in self.search.trainings:
            self.search.trainings[name] = Training(self._plan_run(name, start, seconds))
            self.save()
        training = self.search.trainings[name]
        if training.state != "running":
            return
        log.info(f"Training the {name} network. Its plain command:\n\n  {runs.plain_command(training.flags)}\n")
        flags = training.flags | self._flags_of_this_launch(name)
        first_look = plan.first_look(flags["max_steps"])
        folder = self.folder.path / name
        if runs.progress(folder)[0] <= first_look:
            runs.train_until(self.pretrain, first_look, flags)
            self.save()
            if start is None and self._is_losing(name, flags):
                training.state = "dropped"
                self.save()
                return
        self._train_to_deadline(name, flags, deadline)
        size = runs.with_recipe(flags)["input_size"][0]
        self._try(name, "trained", size)
        if start and not self._has_tried(start.source, size):  # at this size, joining it costs only its last blocks
            self._try(start.source, start.kind, size)
        training.state = "done"
        self.save()

    def _train_to_deadline(self, name: str, flags: dict[str, Any], deadline: float) -> None:
        """A machine's speed drifts, so the steps that still fit are counted again on the way."""
        for share_of_time in (0.75, 1.0):
            step, images_per_sec = runs.progress(Path(flags["exp_dir"]))
            seconds = share_of_time * (deadline - self.clock.spent) - runs.RESUMING_SECONDS
            affordable = int(seconds * images_per_sec / runs.with_recipe(flags)["bs"])
            if affordable > 0 and step < flags["max_steps"]:
                runs.train_until(self.pretrain, min(flags["max_steps"], step + affordable), flags)
                self.save()
        if (last_step := runs.progress(Path(flags["exp_dir"]))[0]) < flags["max_steps"]:
            self.search.trainings[name].flags["stop_after_steps"] = last_step
            self.note(f"The {name} network's time was up at step {last_step:,}, so add --stop_after_steps {last_step}.")

    def _plan_run(self, name: str, start: Candidate | None, seconds: float) -> dict[str, Any]:
        if start is None:
            weights = Weights("random weights")
            flags = plan.scratch_flags(self.search.reach, len(self.images))
        else:
            weights = self.weights_of(start.source, start.kind)
            flags = plan.continuing_flags(
                start, weights, self.search.reach, seconds, len(self.images), self.trials.side
            )
        flags = self._with_data(name, flags | self.search.views)
        recipe = runs.with_recipe(flags)
        self.note(
            f"Chose crops of {recipe['small_size']} px for the {name} network, which is then used at "
            f"{recipe['input_size'][0]} px: larger ones would leave too few steps in {seconds:.0f} s."
        )
        timed_flags = flags | self._flags_of_this_launch(name)
        steps = runs.steps_within(plan.SCHEDULE_STRETCH * seconds, timed_flags, weights, self.images)
        if start and steps > SHORT_RUN:
            flags["backbone_lr_scale"] = backbone_share(steps)
        return flags | {"max_steps": steps}

    def _with_data(self, name: str, flags: Values) -> dict[str, Any]:
        pixel_range = {"pixel_range": list(ends)} if (ends := self.trials.inputs.pixel_range) else {}
        return {"exp_dir": str(self.folder.path / name), **self.data_flags, **flags, **pixel_range}

    def _flags_of_this_launch(self, name: str) -> dict[str, Any]:
        """The folders may have moved since a run was planned."""
        flags = {flag: self.asked[flag] for flag in LAUNCH_FLAGS if flag in self.asked}
        return flags | {"data_path": self.data_flags["data_path"], "exp_dir": str(self.folder.path / name)}

    def _is_losing(self, name: str, flags: dict[str, Any]) -> bool:
        rival = self._best(self.frozen())
        if rival is None or rival.score is None:
            return False
        own = self._best(self._try(name, "trained", runs.with_recipe(flags)["input_size"][0]))
        score = own.score if own and own.score is not None else 0.0
        if score >= rival.score - plan.DROP_MARGIN:
            return False
        self.note(f"Dropped the {name} network early: it scored {score:.1f}, and {rival.title} {rival.score:.1f}.")
        return True

    def _try(self, source: str, kind: str, size: int) -> list[Candidate]:
        with quiet():
            found = self.trials.try_network(source, kind, self.weights_of(source, kind), size)
        for candidate in found if source in self.search.trainings else ():
            candidate.start = self.search.trainings[source].flags.get("init_weight")
        if not found:
            self.note(f"{source} gives features that are not finite, and is left out.")
        self.search.candidates = [
            known for known in self.search.candidates if (known.source, known.size) != (source, size)
        ]
        self._add(found)
        return found

    def _add(self, found: list[Candidate]) -> None:
        names = {candidate.name for candidate in found}
        self.search.candidates = [known for known in self.search.candidates if known.name not in names] + found
        self.save()
        for candidate in found:
            score = "" if candidate.score is None else f"score {candidate.score:.1f}, "
            speed = f"{candidate.images_per_sec:,.0f} images/s" if candidate.images_per_sec else "no network"
            log.info(f"[{self.search.seconds:.0f} of {self.clock.budget:.0f} s] {candidate.title}: {score}{speed}")

    def fetch(self, source: str, kind: str) -> Weights | None:
        """None for a download that is out of reach on any rank."""

        def read() -> Weights | DownloadFailed:
            try:
                return read_weights(source)
            except DownloadFailed as error:
                if kind != "download":
                    raise
                return error

        if source not in self._weights:
            with self.clock.paused():
                found = dist.together(read)
            if any(dist.gather_object(isinstance(found, DownloadFailed))) or isinstance(found, DownloadFailed):
                self.note(f"{source} is not in the cache and could not be downloaded, so the search goes without it.")
                return None
            self._weights[source] = single_network(found, "the search starts from one")
        return self._weights[source]

    def frozen(self) -> list[Candidate]:
        return [candidate for candidate in self.search.candidates if candidate.kind in ("given", "download")]

    def _seconds_left(self) -> float:
        """Until the search must begin to close."""
        networks = len(self.frozen()) + 2 * FORMS_OF_TRAINED
        return self.clock.left - CLOSING_SECONDS - self.reserved_seconds - self.trials.seconds_to_choose(networks)

    def _seconds_for_training(self, start: Candidate | None) -> float:
        """What is left, less the time to score the result and its start at the same size."""
        seconds = self._seconds_left()
        if start is None:
            return seconds
        weights = self.weights_of(start.source, start.kind)
        flags = plan.continuing_flags(start, weights, self.search.reach, seconds, len(self.images), self.trials.side)
        return seconds - 2 * len(self.trials.names) * plan.seconds_per_image(start, flags["input_size"])

    @staticmethod
    def _best(candidates: list[Candidate]) -> Candidate | None:
        """Without scores, the first."""
        return max(candidates, key=lambda candidate: candidate.score or 0.0, default=None)
