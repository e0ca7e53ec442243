"""From what the user typed to the scans that are needed."""

import glob
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from diptych.configs.errors import UserError
from diptych.data.decoding.formats import is_clutter, suffix_of
from diptych.data.sources.containers.kinds import FORMATS, PARQUET_SUFFIX, TABLE_SUFFIXES, is_archive
from diptych.data.sources.containers.listing import METADATA_FILES
from diptych.data.sources.index import TRAIN
from diptych.data.sources.packed import INDEX_FILE
from diptych.data.sources.words import is_image_name, is_mask_name, splits_among

_MANY = ("archives", "parquet", "files")  # all paths of such a kind make one index
_LISTS = (*TABLE_SUFFIXES, "txt", "lst", "list")


class Plan(NamedTuple):
    """One index to build."""

    kind: str  # packed, list, tree (folders, perhaps with images beside them), or one of _MANY
    paths: list[str]


def expand(pattern: str) -> list[str]:
    """Wildcards and WebDataset's `{000..127}`, for patterns that no shell has seen."""
    path = os.path.abspath(os.path.expanduser(pattern))
    if os.path.exists(path):
        return [path]
    if span := re.search(r"\{(\d{1,18})\.\.(\d{1,18})\}", path):
        numbers = (f"{number:0{len(span[1])}d}" for number in range(int(span[1]), int(span[2]) + 1))
        found = [hit for n in numbers for hit in expand(path[: span.start()] + n + path[span.end() :])]
    else:
        found = _glob(path)
    if not found:
        remote = " Addresses are not fetched: download or mount the data first." if "://" in pattern else ""
        raise UserError(f"The data path {pattern} does not exist.{remote}")
    return found


def _glob(pattern: str) -> list[str]:
    """`**` stands for any number of folders. A wildcard passes over clutter, as the scan of a folder does."""
    found = glob.glob(pattern, recursive=True) if "\0" not in pattern else []
    if pattern.endswith(("**", f"**{os.sep}*")):  # which matches the folders as well as what is in them
        found = list(filter(os.path.isfile, found))
    start = len(re.split(r"[*?\[]", pattern)[0].rpartition(os.sep)[0])
    return sorted(path for path in found if not any(map(is_clutter, path[start:].split(os.sep))))


def make_plans(patterns: Sequence[str]) -> list[Plan]:
    if not patterns or not all(str(pattern).strip() for pattern in patterns):
        raise UserError("The data path is empty. Give a folder, a list of paths, archives, Parquet or a packed copy.")
    unique: dict[str, str] = {}
    by_wildcard: set[str] = set()
    for pattern in map(os.fspath, patterns):
        found = expand(pattern)
        by_wildcard.update(found if len(found) > 1 else ())
        for path in found:
            unique.setdefault(os.path.realpath(path), path)
    kinds = {path: _kind_of(path) for path in unique.values()}
    _refuse_nested({real: path for real, path in unique.items() if kinds[path] in ("tree", "packed")})
    kinds = _without_strays(kinds, by_wildcard)

    plans, together = [], dict[str, list[str]]()
    joined = _parts_of_one_tree(kinds, by_wildcard)
    for path, kind in kinds.items():
        if path in joined:
            if "tree" not in together:
                plans.append(Plan("tree", together.setdefault("tree", [])))
            together["tree"].append(path)
        elif kind in _MANY:
            together.setdefault(kind, []).append(path)
        else:
            plans.append(Plan(kind, [path]))
    return plans + [Plan(kind, paths) for kind, paths in together.items() if kind in _MANY]


def _kind_of(path: str) -> str:
    is_folder = os.path.isdir(path)
    if is_folder and os.path.isfile(os.path.join(path, INDEX_FILE)):
        return "packed"
    if is_folder:
        return "tree"
    if is_archive(path):
        return "archives"
    if suffix_of(path) == PARQUET_SUFFIX:
        return "list" if os.path.basename(path) in METADATA_FILES else "parquet"
    return "files" if FORMATS.kind_of_file(path) else "list"


def _refuse_nested(folders: dict[str, str]) -> None:
    for real, path in folders.items():
        above = real
        while above != (above := os.path.dirname(above)):
            if above in folders:
                raise UserError(f"{path} lies inside {folders[above]}, so its images would count twice. Give only one.")


def _without_strays(kinds: dict[str, str], by_wildcard: set[str]) -> dict[str, str]:
    """`D/*` also matches the README and the label files, which a scan of D would not take for lists. Where a shell has
    expanded it, a table or a text file cannot be told from one that was meant, and stays a list."""
    with_data = {os.path.dirname(path) for path, kind in kinds.items() if kind != "list"}
    kept = {}
    for path, kind in kinds.items():
        if kind != "list" or os.path.dirname(path) not in with_data:
            kept[path] = kind
        elif os.path.basename(path) in METADATA_FILES and {"files", "tree"} & set(kinds.values()):
            kept[path] = "files"
        elif path not in by_wildcard and (suffix_of(path) in _LISTS or not _all_given(os.path.dirname(path), kinds)):
            kept[path] = kind
    return kept


def _all_given(folder: str, paths: dict[str, str]) -> bool:
    """Whether a shell may have expanded `folder/*` into these."""
    try:
        return all(os.path.join(folder, name) in paths for name in os.listdir(folder) if not is_clutter(name))
    except OSError:
        return False


def _parts_of_one_tree(kinds: dict[str, str], by_wildcard: set[str]) -> set[str]:
    """`D/train D/val`, `D/images D/masks` and `D/*` mean what D does. Other folders are data sets of their own."""
    folders = [path for path, kind in kinds.items() if kind == "tree"]
    names = {os.path.basename(path) for path in folders}
    sides = splits_among(names)
    roles = set(sides) if TRAIN in sides.values() and len(set(sides.values())) > 1 else set()
    if any(map(is_mask_name, names)) and (roles or any(map(is_image_name, names))):
        roles |= {name for name in names if is_mask_name(name) or is_image_name(name)}

    parents = {os.path.dirname(path) for path in folders}
    loose = {path for path, kind in kinds.items() if kind == "files"}
    loose = {path for path in loose if path in by_wildcard or os.path.dirname(path) in parents}
    by_shell = len(folders) + len(loose) > len(parents) and all(_all_given(parent, kinds) for parent in parents)
    is_whole = len(folders) + len(loose) > 1 and (by_shell or by_wildcard.issuperset(folders))
    if folders and is_whole and (roles or loose or not any(map(_has_folders, folders))):
        return {*folders, *loose}
    return {path for path in folders if os.path.basename(path) in roles}


def _has_folders(path: str) -> bool:
    try:
        with os.scandir(path) as entries:
            return any(entry.is_dir() and not is_clutter(entry.name) for entry in entries)
    except OSError:
        return False
