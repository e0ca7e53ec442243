"""A search's candidates, and the trials that score them. Each is saved, so a launch goes on where the last stopped."""

import contextlib
import logging
import traceback
from collections.abc import Iterator

from diptych import dist
from diptych.configs.errors import OutOfMemory, UserError
from diptych.configs.settings import UserFlags
from diptych.data.sources.source import Source
from diptych.engine.auto import plan
from diptych.engine.auto.clock import Clock
from diptych.engine.auto.trials import Trials
from diptych.engine.store.run.folder import RunFolder
from diptych.engine.store.run.search_file import TRAINED_TITLES, Candidate, Search, write_search
from diptych.engine.store.weights import DownloadFailed, Weights, read_weights, single_network
from diptych.utils import memory
from diptych.utils.console import quiet

log = logging.getLogger("diptych")

CLOSING_SECONDS = 8.0  # for saving, the report and Python's exit
FORMS_OF_TRAINED = 3  # the candidates that one trained network gives


class Searcher:
    """Everything here is collective."""

    def __init__(
        self, search: Search, asked: UserFlags, folder: RunFolder, clock: Clock, trials: Trials, images: Source
    ) -> None:
        self.reserved_seconds = 0.0  # for what comes after the encoder
        self.search = search
        self.asked = asked
        self.folder = folder
        self.clock = clock
        self.trials = trials
        self.images = images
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
            with self.giving_up_without_memory(source):
                self._try_at_each_size(source, kind, weights, time_is_up, pool_images)
        self.search.frozen_done = True
        self.save()

    def _try_at_each_size(self, source: str, kind: str, weights: Weights, time_is_up: float, pool_images: int) -> None:
        for size in plan.sizes_to_try(weights, self.search.reach):
            if self.has_tried(source, size):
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
            self.try_network(source, kind, size)

    def _seconds_for_trial(self, source: str, size: int, time_is_up: float) -> float:
        if not self.frozen():  # the first network is worth more of the budget than any training that it would displace
            return 0.7 * self.seconds_left()
        seconds = time_is_up - self.clock.spent
        is_further_size = any(known.source == source for known in self.frozen())
        if is_further_size and size > plan.USEFUL_ENLARGEMENT * self.trials.side:
            return min(seconds, plan.ENLARGED_SHARE * self.clock.budget)
        return seconds

    def has_tried(self, source: str, size: int) -> bool:
        return any(known.source == source and known.size == size for known in self.search.candidates)

    @contextlib.contextmanager
    def giving_up_without_memory(self, source: str) -> Iterator[None]:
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

    def try_network(self, source: str, kind: str, size: int) -> list[Candidate]:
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

    def seconds_left(self) -> float:
        """Until the search must begin to close."""
        networks = len(self.frozen()) + 2 * FORMS_OF_TRAINED
        return self.clock.left - CLOSING_SECONDS - self.reserved_seconds - self.trials.seconds_to_choose(networks)
