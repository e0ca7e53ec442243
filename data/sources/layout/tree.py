"""A source's names as folders. Archives take their place in that tree, as a folder, a split or nothing."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from diptych.data.decoding.formats import suffix_of
from diptych.data.sources.containers.kinds import ARCHIVE_SUFFIXES, PARQUET_SUFFIX
from diptych.data.sources.index import TRAIN, UNUSED
from diptych.data.sources.words import (
    SHARD_WORDS,
    SPLIT_WORDS,
    is_image_name,
    is_mask_name,
    split_named,
    split_of_path,
    words_of,
)

MAX_DEPTH = 64  # levels of folders that are interpreted; images below that are still read
Parts = tuple[str, ...]
_HUB_SHARD = re.compile(r"-\d{5}-of-\d{5}.*")


@dataclass(eq=False, slots=True)
class Folder:
    """The images that lie directly in one folder."""

    path: str  # as in the images' names
    files: list[str] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    parts: Parts = ()  # the path as the rules see it
    side: int | None = None  # its split, once known
    split_depth: int | None = None  # which of `parts` names that split, if one does
    is_spare: bool = False  # it is neither in train nor in val, and has no say in what the classes are

    def drop(self, rows: Collection[int]) -> None:
        kept = [at for at, row in enumerate(self.rows) if row not in rows]
        self.files = [self.files[at] for at in kept]
        self.rows = [self.rows[at] for at in kept]


def make_folders(names: Sequence[str], rows: Iterable[int], containers: Collection[str]) -> list[Folder]:
    by_path: dict[str, Folder] = {}
    for row in rows:
        path, _, file = names[row].rpartition("/")
        folder = by_path.get(path)
        if folder is None:
            folder = by_path[path] = Folder(path, parts=_parts(path))
        folder.files.append(file)
        folder.rows.append(row)
    folders = list(by_path.values())
    if containers:
        _place_containers(folders, containers)
    return folders


def children(folders: Iterable[Folder], depth: int) -> dict[str, list[Folder]]:
    """The folders by their name at this depth. Those that end above it are not among them."""
    found = defaultdict(list)
    for folder in folders:
        if len(folder.parts) > depth:
            found[folder.parts[depth]].append(folder)
    return dict(found)


def common_depth(paths: Collection[Parts]) -> int:
    """How many levels all of these share: wrappers, as unpacking an archive leaves them."""
    first, last = min(paths, default=()), max(paths, default=())
    return next((at for at, (one, other) in enumerate(zip(first, last)) if one != other), len(first))


def count_images(folders: Iterable[Folder]) -> int:
    return sum(len(folder.rows) for folder in folders)


def _parts(path: str) -> Parts:
    return tuple(part for part in path.split("/") if part not in ("", ".", ".."))[:MAX_DEPTH]


def _is_bundle(name: str) -> bool:
    return suffix_of(name) in (*ARCHIVE_SUFFIXES, PARQUET_SUFFIX)


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if _is_bundle(name) else name


def _place_containers(folders: list[Folder], containers: Collection[str]) -> None:
    contents: dict[str, list[Folder]] = defaultdict(list)
    for folder in folders:
        container = folder.path
        while container and container not in containers:
            container = container.rpartition("/")[0]
        folder.parts = _parts(folder.path[len(container) :])
        contents[container].append(folder)
    sides = _sides_by_name([container for container in contents if _is_bundle(container)])
    series = Counter(re.sub(r"\d+", "", container) for container in contents)
    one_holds_masks = any(is_mask_name(container.rpartition("/")[2]) for container in contents)
    outer_archives = {name[:at] for name in contents for at, char in enumerate(name) if char == "/"}
    # Where /a/train and /b/val lie does not matter. For cat/train and dog/train it does.
    names = [container.rpartition("/")[2] for container in contents]
    have_roles = len(set(names)) == len(names) and all(map(_has_role, names))
    for container, inside in contents.items():
        outer = _parts(container)
        if sides.get(container) == UNUSED and split_of_path(container) is None and _name_splits(inside):
            del sides[container]  # it has splits of its own
        if not _is_bundle(container):
            outer = outer[-1:] if have_roles else outer
        elif container in outer_archives:
            outer = ()
        else:
            in_series = series[re.sub(r"\d+", "", container)] > 1
            outer = _bundle_as_folders(outer, inside, in_series, one_holds_masks)
            outer = tuple(part for part in outer if not sides or split_named(part) is None or is_mask_name(part))
        for folder in inside:
            folder.parts = outer + folder.parts
            folder.side = sides.get(container)


def _name_splits(folders: list[Folder]) -> bool:
    return any(part.lower() in SPLIT_WORDS for folder in folders for part in folder.parts)


def _has_role(name: str) -> bool:
    return split_named(name) is not None or is_mask_name(name) or is_image_name(name)


def _bundle_as_folders(outer: Parts, inside: list[Folder], in_series: bool, one_holds_masks: bool) -> Parts:
    """`cat.tar` with loose images is the folder `cat`. A numbered shard is no folder, and neither is an archive that
    has folders of its own, unless its name is what tells images from masks."""
    *above, name = outer
    stem = _stem(name)
    if len(stem) > 1 and all(folder.parts[:1] == (stem,) and len(folder.parts) > 1 for folder in inside):
        for folder in inside:
            folder.parts = folder.parts[1:]
    has_folders = all(folder.parts for folder in inside)
    if suffix_of(name) == PARQUET_SUFFIX or (has_folders and not one_holds_masks):
        return ()
    nested = any(map(_is_bundle, above))
    numbered = re.search(r"(^|[-_. ])\d+$", stem) is not None or (in_series and not nested)
    is_shard = numbered or not SHARD_WORDS.isdisjoint(words_of(stem))
    names_class = re.fullmatch(r"n\d{8}|class[-_ ]?\d+", stem) is not None  # as in ImageNet
    folders = tuple(part for part in above if not _is_bundle(part))
    return folders if is_shard and not names_class and not is_mask_name(stem) else (*folders, stem)


def _sides_by_name(bundles: list[str]) -> dict[str, int]:
    """The splits that archives or Parquet files are named after; none, unless one of them is held out."""
    words = {bundle: [word for part in bundle.split("/") for word in words_of(part)] for bundle in bundles}
    sides = {}
    mentioned = {bundle: [SPLIT_WORDS[word] for word in own if word in SPLIT_WORDS] for bundle, own in words.items()}
    counts = [Counter(own) for own in mentioned.values()]
    shared = Counter({side: min(count[side] for count in counts) for side in SPLIT_WORDS.values() if counts})
    for bundle, own in mentioned.items():
        if telling := Counter(own) - shared:  # test-train-0.tar beside test-val-0.tar is train
            last = bundle.rpartition("/")[2]
            both = {SPLIT_WORDS.get(word) for word in words_of(last)} & telling.keys()
            sides[bundle] = TRAIN if TRAIN in both else next(side for side in reversed(own) if side in telling)
    sides |= dict.fromkeys(_other_splits(bundles, sides), UNUSED)
    return sides if set(sides.values()) - {TRAIN} else {}


def _other_splits(bundles: list[str], sides: dict[str, int]) -> list[str]:
    """A split may have any name: `ood` beside `train` is one, and so is `test_ood` beside `test`."""
    trained = [bundle for bundle, side in sides.items() if side == TRAIN]
    if not trained:
        return []
    usual = set(map(_qualifiers, trained))
    has_usual = {side for bundle, side in sides.items() if _qualifiers(bundle) in usual}
    homes = set(map(_home_of_splits, trained)) - {None}
    has_held_out = len(trained) < len(sides)

    def is_other(bundle: str) -> bool:
        if bundle in sides:
            return sides[bundle] in has_usual and _qualifiers(bundle) not in usual
        return has_held_out or _home_of_splits(bundle) in homes

    return list(filter(is_other, bundles))


def _qualifiers(bundle: str) -> frozenset[str]:
    """What stands beside the word for the split, in the last part of the path that has one."""
    parts = [_HUB_SHARD.sub("", _stem(part)) for part in bundle.split("/")]
    named = next((part for part in reversed(parts) if not SPLIT_WORDS.keys().isdisjoint(words_of(part))), "")
    return frozenset(words_of(named)).difference(SPLIT_WORDS, SHARD_WORDS)


def _home_of_splits(bundle: str) -> str | None:
    """The folder that holds `SPLIT-00000-of-00004.parquet`, `SPLIT-000.tar` or `SPLIT/0000.parquet`."""
    folder, _, name = bundle.rpartition("/")
    if _stem(name).isdecimal():
        return folder.rpartition("/")[0]
    return folder if _HUB_SHARD.search(name) or re.search(r"-\d{3,}$", _stem(name)) else None
