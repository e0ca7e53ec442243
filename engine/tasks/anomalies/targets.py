"""Which images are good, which of them are learned from, and which are scored."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from diptych.configs.errors import UserError, suggest
from diptych.configs.sections import DataSettings
from diptych.data.images import open_images
from diptych.data.skipped import printable
from diptych.data.sources.source import Source
from diptych.data.sources.spelling import spelling_key
from diptych.data.sources.values.table import CLASS
from diptych.data.targets import labelled, open_eval_path, require_classes
from diptych.engine.evaluation.splits import groups_of, with_groups

log = logging.getLogger("diptych")

# Names that can mean nothing else. `0`, `negative` and `no` can.
GOOD_NAMES = ("good", "ok", "normal", "healthy", "pass", "defect_free", "no_defect", "non_defective")


@dataclass(frozen=True)
class GoodAndDefective:
    """All sides have their groups. Every image of `val` and `test` has a class."""

    good: Source  # what is learned from
    val: Source | None
    test: Source | None
    good_classes: list[str]
    notes: list[str]


def read_good_images(data: DataSettings, named: Sequence[str]) -> GoodAndDefective:
    """`named` is --good_class. Without a held-out side, the defective images of --data_path are scored. Collective."""
    data = dataclasses.replace(data, target=CLASS)
    splits, other = open_images(data), open_eval_path(data)
    require_classes(splits.all, "anomaly")
    held_out = [other.val or other.train, None] if other else [splits.val, splits.test]
    val, test = (side and (labelled(side) or None) for side in held_out)
    classes = [_classes_in(side) for side in (splits.train, val, test)]
    good_classes = _choose_good_classes(classes[0], [*classes[1], *classes[2]], named)

    train, notes = splits.train, []
    if classes[0]:
        train = labelled(train)
        is_defective_n = is_defective(train, good_classes)
        if is_defective_n.all():
            raise UserError(printable(f"No training image of --data_path is of the class {' or '.join(good_classes)}."))
        val = val or train.subset(np.flatnonzero(is_defective_n)) or None
        train = train.subset(np.flatnonzero(~is_defective_n))
        others = len(splits.train) - len(train)
        notes.append(f"The {len(train):,} training images of the class {' or '.join(good_classes)} are the good ones.")
        notes[-1] += f" The other {others:,} are not learned from." * bool(others)
    else:
        notes.append(f"All {len(train):,} training images are taken for good.")
        notes[-1] += f" Of those that are scored, the class {' or '.join(good_classes)} is good." * bool(good_classes)

    given = {name: side for name, side in {"good": train, "val": val, "test": test}.items() if side}
    grouped, found = with_groups(list(given.values()), data)
    sides = dict(zip(given, grouped))
    notes += found
    val, test = (_without_seen(sides.get(name), sides["good"], good_classes, notes) for name in ("val", "test"))
    for note in notes:
        log.info(printable(note))
    return GoodAndDefective(sides["good"], val, test, good_classes, notes)


def is_defective(source: Source, good_classes: Sequence[str]) -> np.ndarray:
    """For each image, whether it has a class and that is not a good one."""
    good = set(map(_key, good_classes))
    return np.array([*(_key(name) not in good for name in source.classes), False])[source.labels]


def plainly_good(classes: Sequence[str]) -> list[str]:
    return [name for name in classes if _key(name) in GOOD_NAMES]


def _classes_in(source: Source | None) -> list[str]:
    return [source.classes[label] for label in np.unique(source.labels) if label >= 0] if source else []


def _choose_good_classes(trained: list[str], scored: list[str], named: Sequence[str]) -> list[str]:
    classes = list({_key(name): name for name in (*scored, *trained)}.values())
    for name in named:
        if _key(name) not in map(_key, classes):
            hint = suggest(name, classes) if classes else "The images have no classes, so leave it out."
            raise UserError(printable(f"--good_class {name} is no class of these images. {hint}"))
    if good := list(named) or plainly_good(classes):
        return good
    if not classes:
        return []
    shown = ", ".join(sorted(classes)[:8]) + ", ..." * (len(classes) > 8)
    raise UserError(
        printable(f"It is not plain which of the classes {shown} is good. Name it, or several, with --good_class.")
    )


def _without_seen(scored: Source | None, good: Source, good_classes: list[str], notes: list[str]) -> Source | None:
    """A good image would be flattered by its twin in the memory. A defective one is only made harder, and stays."""
    if scored is None:
        return None
    is_seen_n = np.isin(groups_of(scored), groups_of(good)) & ~is_defective(scored, good_classes)
    if is_seen_n.any():
        notes.append(
            f"{is_seen_n.sum():,} held-out good images are not scored, since the same picture or part is among those "
            f"that are learned from. One is {scored.name(int(is_seen_n.argmax()))}."
        )
    return scored.subset(np.flatnonzero(~is_seen_n)) or None


def _key(name: str) -> str:
    return spelling_key(name).replace("-", "_").replace(" ", "_")
