"""Which folders are classes: the first level at which a split's folders differ."""

from collections import defaultdict
from collections.abc import Iterable

from diptych.data.sources.index import TRAIN
from diptych.data.sources.layout.tree import Folder, Parts, children, common_depth, count_images
from diptych.data.sources.spelling import unify
from diptych.data.sources.words import is_part_name, is_plain_name, split_named

_STRAY_SHARE = 0.05  # so few loose images beside a folder, such as a preview, do not stop it from being a wrapper
_UNLABELLED = {"unlabeled", "unlabelled"}


def find_classes(folders: list[Folder]) -> dict[Folder, str]:
    """The class of each folder that has one."""
    folders = [folder for folder in folders if _UNLABELLED.isdisjoint(map(str.lower, folder.parts[-2:]))]
    splits: dict[tuple[int | None, Parts], list[Folder]] = defaultdict(list)
    for folder in folders:
        splits[folder.side, folder.parts[: 0 if folder.split_depth is None else folder.split_depth + 1]].append(folder)

    # Names that stand beside others are classes for sure. They tell a split's only class from a wrapper.
    levels = {key: _first_fork(inside, len(key[1])) for key, inside in splits.items()}
    forks = {key: children(splits[key], depth) for key, depth in levels.items()}
    trained = {name for (side, _), named in forks.items() if side == TRAIN for name in named}
    known = {name for named in forks.values() if len(named) > 1 for name in named}

    labels: dict[Folder, str] = {}
    for (side, root), inside in splits.items():
        named = forks[side, root]
        deepest = max(inside, key=lambda folder: len(folder.parts))
        wrappers = deepest.parts[len(root) : levels[side, root]]
        if own := next((name for name in wrappers if name in known and name not in named), None):
            named = {own: inside}  # val/cat/images/, where val/ has no other class
        elif len(named) == 1 and not _is_class(next(iter(named)), known, trained):
            named = {}
        labels |= {folder: name for name, members in named.items() for folder in members}

    places = {root[:-1] for _, root in splits if root}
    if len(places) > 1 and not _share_classes(splits, labels):  # cat/train/, cat/val/, dog/train/, ...
        depth = common_depth(places)
        labels = {folder: folder.parts[depth] for folder in folders if len(folder.parts) > depth}
        labels = {folder: name for folder, name in labels.items() if folder.split_depth != depth}
    if all(map(is_part_name, set(labels.values()))):
        return {}
    by_side = defaultdict(list)
    for folder, name in labels.items():
        by_side[folder.side or TRAIN].append(name)
    spelled = unify((name for side in sorted(by_side) for name in by_side[side]), by_side.values())
    return {folder: spelled[name] for folder, name in labels.items()}  # train/cat/ and val/Cat/


def find_spare_classes(folders: list[Folder], classes: Iterable[str]) -> dict[Folder, str]:
    """A folder outside train and val has a class if its path names one of theirs, best below its split's folder."""
    known = set(classes)
    spelled = unify([*known, *(part for folder in folders for part in folder.parts)], [known])
    meant = {spelled[name]: name for name in known}
    labels = {}
    for folder in folders:
        depth = folder.split_depth
        parts = folder.parts if depth is None else folder.parts[depth + 1 :] + folder.parts[:depth][::-1]
        if name := next((meant[spelled[part]] for part in parts if spelled[part] in meant), None):
            labels[folder] = name
    return labels


def _first_fork(folders: list[Folder], depth: int) -> int:
    """The depth below the wrappers. A folder that holds images itself is no wrapper."""
    total = count_images(folders)
    while len(named := children(folders, depth)) == 1:
        (inside,) = named.values()
        deeper = count_images(folder for folder in inside if len(folder.parts) > depth + 1)
        if deeper < (1 - _STRAY_SHARE) * total:
            break
        folders = inside
        depth += 1
    return depth


def _is_class(name: str, known: set[str], trained: set[str]) -> bool:
    """For a split's only folder. val/cat/ is a class if train/ has it too, and val/images/ is none."""
    return name in known or (name in trained and not is_plain_name(name) and split_named(name) is None)


def _share_classes(splits: dict[tuple[int | None, Parts], list[Folder]], labels: dict[Folder, str]) -> bool:
    """Whether each train/ has the same classes inside, as those of several sites or folds do."""
    trains = [inside for (side, root), inside in splits.items() if side == TRAIN and root]
    classes = {frozenset(labels[folder] for folder in inside if folder in labels) for inside in trains}
    return len(classes) == 1 and len(classes.pop()) > 1
