"""The one split: which images are learned from, and which are scored. No patient, part or scene is on both sides."""

import dataclasses
import logging
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.configs.settings import Values, fill
from diptych.data.groups import find_groups
from diptych.data.skipped import printable
from diptych.data.sources.source import Source, Splits
from diptych.data.targets import TooFewLabels
from diptych.engine.evaluation.sampling import FOLDS, SPLIT_SEED, fold_masks, hold_out, place_in_class
from diptych.utils import hardware

log = logging.getLogger("diptych")

FEWEST_TO_HOLD_OUT = 250  # groups; a fifth of fewer gives a score that is uncertain by over 10 points
MOST_TO_CROSS_VALIDATE = 2000  # images, by default, since each fold is trained anew
FEWEST_SCORED_GROUPS = 2  # one says nothing of how the score varies


@dataclass(frozen=True)
class ScoringSplit(Splits):
    """Each side's `groups` has a number for every image. The score comes from `val`, or else from the `folds`."""

    folds: list[np.ndarray] = field(default_factory=list)  # masks of the training images that each one leaves out
    notes: list[str] = field(default_factory=list)  # the groups that were found, and what followed from them
    no_score: str = ""  # with neither `val` nor `folds`: why no honest score exists

    def cross_validated_rows(self) -> np.ndarray:
        """The training images that the folds score: all but those that a model picked."""
        return np.flatnonzero(np.any(self.folds, axis=0) & ~self.train.is_picked())

    def held_out(self) -> Source:
        """For a command that gives nothing but a score."""
        if self.val is None:
            raise TooFewLabels(self.no_score)
        return self.val


def data_settings(flags: Values) -> DataSettings:
    """Whoever gives --val_fraction wants a held-out side, however few the labels."""
    return fill(DataSettings, {"folds": 0, **flags} if "val_fraction" in flags else flags)


def groups_of(source: Source) -> np.ndarray:
    """Of a side of a split."""
    assert source.groups is not None
    return source.groups


def with_groups(sources: list[Source], data: DataSettings) -> tuple[list[Source], list[str]]:
    """The sources with their groups numbered alike, and sentences on what was found. Collective."""
    found = find_groups(sources, data, hardware.usable_cores())
    return [dataclasses.replace(source, groups=numbers) for source, numbers in zip(sources, found.numbers)], found.found


def split_for_scoring(
    labelled: Splits, data: DataSettings, seed: int, may_cross_validate: bool = False, learned: Collection[str] = ()
) -> ScoringSplit:
    """`labelled` comes from `data/targets.py`. Only --labels_per_class follows the seed. Collective.

    `learned` has the names of the images that a resumed run has trained on so far, which are never scored.
    """
    given = {name: side for name in ("train", "val", "test", "pool") if (side := getattr(labelled, name))}
    # Its rows are kept for now if they may tell the labelled images' groups, or if some of those will lose their label.
    if labelled.pool and labelled.pool.groups is None and not data.labels_per_class:
        given["pool"] = without_files_of(labelled.pool, labelled.train)
    grouped, notes = with_groups(list(given.values()), data)
    sides = dict(zip(given, grouped))
    train, val, test = sides["train"], sides.get("val"), sides.get("test")
    val, test = (side and _without_picked(side, notes) for side in (val, test))
    if test:
        test = _without_groups_of(test, [train, *filter(None, [val])], "test images", notes)
    if val:
        val = _without_groups_of(val, [train], "held-out images", notes)
    if val and (unseen := [train.classes[label] for label in np.setdiff1d(val.labels, train.labels)]):
        notes.append(f"{len(unseen)} held-out classes have no training image and count as errors: {unseen[:5]}")

    cross_validates = val is None and may_cross_validate and _wants_folds(train, data.folds)
    if val is None and not cross_validates:
        train, val = _hold_some_out(train, data.val_fraction, learned, notes)
    if data.labels_per_class:
        train = train.subset(
            np.flatnonzero(place_in_class(train.labels, seed, _among(train, learned)) < data.labels_per_class)
        )
        notes.append(
            f"Keeping at most {data.labels_per_class} labels a class, chosen by seed {seed}: {len(train)} images."
        )
    folds = _make_folds(train, data.folds or FOLDS, notes) if cross_validates else []
    pool = _usable_pool(sides["pool"], train, [val, test], notes) if "pool" in sides else None
    for note in notes:
        log.info(printable(note))
    no_score = "" if val or folds else _explain_no_score(train)
    return ScoringSplit(train, val, labelled.all, labelled.unsupported, test, pool, folds, notes, no_score)


def _usable_pool(pool: Source, train: Source, scored: list[Source | None], notes: list[str]) -> Source | None:
    """Without the labelled files, and without anything that a score rests on."""
    pool = without_files_of(pool, train)
    is_scored = np.isin(groups_of(pool), np.concatenate([[], *(groups_of(side) for side in scored if side)]))
    pool = pool.subset(np.flatnonzero(~is_scored))
    left_out = f" {is_scored.sum():,} more show what is scored, and are left out." if is_scored.any() else ""
    notes.append(f"{len(pool):,} other images of --data_path are there to learn from without labels.{left_out}")
    return pool or None


def without_files_of(source: Source, other: Source) -> Source:
    known = set(filter(None, other.files()))
    return source.subset([index for index, file in enumerate(source.files()) if file not in known])


def _without_picked(scored: Source, notes: list[str]) -> Source | None:
    if picked := int(scored.is_picked().sum()):
        notes.append(f"{picked:,} held-out images are not scored, since a model picked them for labelling.")
    return scored.subset(np.flatnonzero(~scored.is_picked())) or None


def _without_groups_of(scored: Source, seen: list[Source], what: str, notes: list[str]) -> Source | None:
    is_seen = np.isin(groups_of(scored), np.concatenate([groups_of(side) for side in seen]))
    if not is_seen.any():
        return scored if _count_groups(scored) >= FEWEST_SCORED_GROUPS else None
    notes.append(
        f"{is_seen.sum():,} of the {len(scored):,} {what} are not scored, since the same picture, patient or part is "
        f"among those that are learned from. One is {scored.name(int(is_seen.argmax()))}."
    )
    rest = scored.subset(np.flatnonzero(~is_seen))
    return rest if _count_groups(rest) >= FEWEST_SCORED_GROUPS else None


def _wants_folds(source: Source, asked: int | None) -> bool:
    if asked == 1:
        raise UserError("--folds 1 leaves nothing to learn from. Give 2 or more, or 0 to hold images out.")
    if asked is not None:
        return asked > 0
    groups = len(np.unique(groups_of(source)[~source.is_picked()]))
    return groups < FEWEST_TO_HOLD_OUT and len(source) <= MOST_TO_CROSS_VALIDATE


def _hold_some_out(
    source: Source, fraction: float, learned: Collection[str], notes: list[str]
) -> tuple[Source, Source | None]:
    if source.is_picked().any():
        return _hold_out_unpicked(source, fraction, learned, notes)
    groups_n = groups_of(source)
    enough = min(FEWEST_SCORED_GROUPS / _count_groups(source), 0.5)
    held = hold_out(source.labels, groups_n, max(fraction, enough))
    if (held & (is_learned := _among(source, learned))).any():  # a resumed run, whose groups or images have changed
        by_image = hold_out(source.labels, np.arange(len(source)), fraction)
        held = held & ~is_learned if (by_image & is_learned).any() else by_image
        train, val = source.subset(np.flatnonzero(~held)), source.subset(np.flatnonzero(held))
        return train, _without_groups_of(val, [train], "held-out images", notes)
    if len(np.unique(groups_n[held])) < FEWEST_SCORED_GROUPS:
        return source, None
    notes.append(f"Holding out {held.sum():,} of {len(source):,} images for scoring, the same for every --seed.")
    return source.subset(np.flatnonzero(~held)), source.subset(np.flatnonzero(held))


def _hold_out_unpicked(
    source: Source, fraction: float, learned: Collection[str], notes: list[str]
) -> tuple[Source, Source | None]:
    """Up to `fraction` of the images, of those that no model picked. Their groups' other images go unused."""
    groups_n = groups_of(source)
    is_free = ~source.is_picked() & ~np.isin(groups_n, groups_n[_among(source, learned)])
    candidates = np.random.default_rng(SPLIT_SEED).permutation(np.unique(groups_n[is_free]))
    sizes = np.bincount(groups_n)[candidates]
    held_groups = candidates[np.cumsum(sizes) <= fraction * len(source)]
    if len(held_groups) < FEWEST_SCORED_GROUPS:
        return source, None
    is_held = np.isin(groups_n, held_groups)
    val = source.subset(np.flatnonzero(is_held & is_free))
    notes.append(f"Holding out {len(val):,} of {len(source):,} images for scoring. None was picked by a model.")
    return source.subset(np.flatnonzero(~is_held)), val


def folds_of_unpicked(groups_n: np.ndarray, is_picked_n: np.ndarray, count: int) -> list[np.ndarray]:
    """Each fold leaves out some of the images that no model picked, with their groups. All others always teach."""
    candidates = np.random.default_rng(SPLIT_SEED).permutation(np.unique(groups_n[~is_picked_n]))
    if len(candidates) < FEWEST_SCORED_GROUPS:
        return []
    return [np.isin(groups_n, candidates[fold::count]) for fold in range(min(count, len(candidates)))]


def _make_folds(source: Source, count: int, notes: list[str]) -> list[np.ndarray]:
    """None at all if most images are of a class that their fold's training images would lack."""
    if (is_picked_n := source.is_picked()).any():
        if folds := folds_of_unpicked(groups_of(source), is_picked_n, count):
            notes.append(
                f"All {len(source):,} labelled images are learned from. A model picked {is_picked_n.sum():,} of them, "
                f"which are no fair sample, so the score is cross-validated on the other {(~is_picked_n).sum():,}."
            )
        return folds
    folds = fold_masks(source.labels, groups_of(source), count)
    learnable = sum(np.isin(source.labels[scored], source.labels[~scored]).sum() for scored in folds)
    if 2 * learnable <= len(source):
        return []
    notes.append(
        f"All {len(source):,} labelled images are learned from, and the score is cross-validated in {len(folds)} "
        "folds. --folds 0 holds some out instead."
    )
    return folds


def _explain_no_score(source: Source) -> str:
    groups = _count_groups(source)
    if source.is_picked().any():
        return (
            "No honest score exists: too few of the labelled images were drawn at random, and those that a model "
            "picked are no fair sample. Label more with select or label, or give --eval_path."
        )
    if groups == len(source):
        return f"No honest score exists: of {groups:,} labelled images, too few can be held out. Label more images."
    return (
        f"No honest score exists: the {len(source):,} labelled images form {groups:,} group{'s' * (groups > 1)}, and "
        "too few of those can be held out. Label other patients, parts or scenes. If these are no groups, give "
        "--group_column none."
    )


def _among(source: Source, names: Collection[str]) -> np.ndarray:
    return np.array([source.name(index) in names for index in range(len(source))] if names else [False] * len(source))


def _count_groups(source: Source) -> int:
    return len(np.unique(groups_of(source)))
