"""The classifier that the page saves beside its list."""

import itertools
import logging
import os
import threading
from pathlib import Path

from diptych.configs.errors import UserError
from diptych.data.sources.cache import release_freed_memory
from diptych.engine.labelling.learner import Learner
from diptych.engine.labelling.learning import Labels
from diptych.engine.store.weights import Weights
from diptych.engine.store.weights.model_file import write_model

log = logging.getLogger("diptych")


class ModelSaver:
    """It replaces only what it saved itself. If the name is taken, the file gets a number."""

    def __init__(self, list_path: Path, learner: Learner, encoder: Weights | None) -> None:
        self.wanted = list_path.with_name(f"{list_path.stem}_classifier.pth")
        self.learner, self.encoder = learner, encoder
        self.saved: Path | None = None
        self._saved_at: int | None = None
        self._lock = threading.Lock()

    def save(self, labels: Labels) -> Path:
        if self.encoder is None:
            raise UserError("Raw pixels have no network to save. Give other weights as --init_weight.")
        if len(labels.classes) < 2:
            raise UserError("A classifier needs labelled images of at least two classes.")
        with self._lock:
            weights = self.learner.classifier(labels.labels_n, labels.is_picked_n, labels.classes).on(self.encoder)
            write_model(path := self._free_path(), weights)
            self.saved, self._saved_at = path, path.stat().st_mtime_ns
        release_freed_memory()
        log.info(f"Wrote the classifier to {path}. Give it to predict, export or load_model.")
        return path

    def _free_path(self) -> Path:
        if self.saved and self.saved.exists() and self.saved.stat().st_mtime_ns == self._saved_at:
            return self.saved
        numbered = (self.wanted.with_stem(f"{self.wanted.stem}-{number}") for number in itertools.count(2))
        return next(path for path in itertools.chain([self.wanted], numbered) if not os.path.lexists(path))
