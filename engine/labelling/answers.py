"""What the page is told: its requests turned into calls, and their results into plain data."""

import io
import threading
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from diptych.configs.errors import UserError
from diptych.data.decoding.formats import Unreadable
from diptych.engine.labelling.batches import MOST_SHOWN, Batch, Batches
from diptych.engine.labelling.label_list import SKIPPED
from diptych.engine.labelling.saving import ModelSaver
from diptych.engine.labelling.server import BadRequest

SIDES = {"small": 384, "large": 1600}  # pixels
LARGEST_PNG = 256  # a JPEG's blocks would show where the browser enlarges a picture

T = TypeVar("T")


class PageAnswers:
    """Until `open` is called, it only tells how far the start has come."""

    batches: Batches
    saver: ModelSaver

    def __init__(self, list_name: str) -> None:
        self.list_name = list_name
        self.finished = threading.Event()
        self._starting: dict[str, Any] | None = {"step": "Finding the images", "done": 0, "total": 0}

    def report(self, step: str, done: int = 0, total: int = 0) -> None:
        self._starting = {"step": step, "done": done, "total": total}

    def open(self, batches: Batches, saver: ModelSaver) -> None:
        self.batches, self.saver = batches, saver
        self.session, self.learning = batches.session, batches.learning
        self._starting = None

    def state(self) -> dict[str, Any]:
        if starting := self._starting:
            return {"list": self.list_name, "starting": starting}
        session, learned = self.session, self.learning.latest
        with session.lock:
            counts = session.file.labels.counts
            rows = np.flatnonzero(session.labels_n != "")[::-1]
            examples = dict(zip(session.labels_n[rows].tolist(), rows.tolist()))
            return {
                "list": self.list_name,
                "version": session.version,
                "images": len(session.pool),
                "left": len(session.pool) - len(rows),
                "labelled": sum(counts[name] for name in session.classes),
                "skipped": counts[SKIPPED],
                "classes": [{"name": n, "count": counts[n], "example": examples.get(n)} for n in session.classes],
                "scores": {name: float(value) for name, value in learned.progress.scores.items()},
                "sentences": learned.progress.sentences,
                "doubts": len(self.batches.doubts()),
                "is_learning": self.learning.is_behind(),
                "problem": session.problem or self.learning.problem,
                "notices": session.file.notices,
                "model": self.saver.saved and str(self.saver.saved),
            }

    def act(self, name: str, body: dict[str, Any]) -> dict[str, Any]:
        self._require_started()
        actions: dict[str, Callable[[], dict[str, Any]]] = {
            "next": lambda: self._describe(self.batches.next(_count(body))),
            "review": lambda: self._describe(self.batches.review(_count(body))),
            "browse": lambda: self._describe(
                self.batches.browse(_field(body, "label", str), max(_field(body, "start", int), 0), _count(body))
            ),
            "label": lambda: asdict(self.session.label(self._seen(body), _field(body, "label", str))),
            "skip": lambda: asdict(self.session.label(self._seen(body), None)),
            "keep": lambda: {"kept": self.batches.keep(self._seen(body))},
            "undo": lambda: {"kept": self.session.undo(_field(body, "action", int))},
            "add_class": lambda: {"label": self.session.add_class(_field(body, "label", str))},
            "remove_class": lambda: {"label": self.session.remove_class(_field(body, "label", str))},
            "rename": lambda: asdict(
                self.session.rename(_field(body, "old", str), _field(body, "new", str), _field(body, "merge", bool))
            ),
            "save": lambda: {"path": str(self.saver.save(self.learning.labels()))},
            "finish": self._finish,
        }
        if name not in actions:
            raise BadRequest("There is no such action.")
        answer = actions[name]() | {"state": self.state()}
        self.learning.wake()  # only now, since learning would slow the answer
        return answer

    def image(self, number: int, size: str) -> tuple[bytes, str]:
        """The file's bytes, and its media type."""
        self._require_started()
        pool = self.session.pool
        if number >= len(pool) or size not in (*SIDES, "input"):
            raise BadRequest("There is no such image.")
        try:
            image = Image.fromarray(pool.picture(number, SIDES[size]) if size in SIDES else pool.model_input(number))
        except Unreadable as error:
            raise UserError(f"{pool.source.name(number)} cannot be read any more: {error}.") from None
        if size in SIDES:
            image.thumbnail((SIDES[size], SIDES[size]))
        file = io.BytesIO()
        if max(image.size) <= LARGEST_PNG:
            image.save(file, "PNG", compress_level=1)
            return file.getvalue(), "image/png"
        image.save(file, "JPEG", quality=92, subsampling=0)
        return file.getvalue(), "image/jpeg"

    def _finish(self) -> dict[str, Any]:
        self.finished.set()
        return {}

    def _require_started(self) -> None:
        if self._starting:
            raise UserError("The images are still being read.")

    def _describe(self, batch: Batch) -> dict[str, Any]:
        with self.session.lock:
            labels = self.session.labels_n[batch.rows].tolist() if batch.shows_labels else [""] * len(batch.rows)
        tiles = [
            {"id": row, "name": self.session.pool.source.name(row), "label": label, "hint": batch.hints.get(row)}
            for row, label in zip(batch.rows, labels)
        ]
        return {"kind": batch.kind, "tiles": tiles, "suggestion": batch.suggestion, "total": batch.total}

    def _seen(self, body: dict[str, Any]) -> dict[int, str]:
        """The images that an action is about, each with the label that the page shows for it."""
        tiles = _field(body, "images", list)
        seen = {_field(tile, "id", int): _field(tile, "label", str) for tile in tiles}
        if not 0 < len(seen) <= MOST_SHOWN or not all(0 <= row < len(self.session.pool) for row in seen):
            raise BadRequest(f"Name 1 to {MOST_SHOWN} images by their numbers.")
        return seen


def _field(body: Any, name: str, kind: type[T]) -> T:
    if not isinstance(body, dict) or type(body.get(name)) is not kind:
        raise BadRequest(f"'{name}' must be of the type {kind.__name__}.")
    return body[name]


def _count(body: dict[str, Any]) -> int:
    return min(max(_field(body, "count", int), 1), MOST_SHOWN)
