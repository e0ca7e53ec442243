"""The journal beside a list: each change that the page has confirmed, so that an older copy of the list loses none.

A spreadsheet saves the list as it was when it was opened, with its user's edits. The journal tells which version that
was, and so which changes are missing. The first line has the format's version, and each other line is one action:
{"changes": [[path, label before, label after, chosen], ...]}, where a label is null if the list has no such row.
"""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from diptych.configs.errors import UserError
from diptych.data.sources.spelling import spelling_key
from diptych.engine.labelling.label_list import Entry, LabelList
from diptych.utils.files import write_error

FORMAT_VERSION = 1


class Change(NamedTuple):
    path: str  # absolute
    before: str | None
    after: str | None
    chosen: str


def path_beside(list_path: Path) -> Path:
    return list_path.with_name(f"{list_path.stem}_journal.jsonl")


def is_own(path: Path) -> bool:
    with path.open("rb") as file:
        return _version(file.readline(1000)) is not None or not path.stat().st_size


@contextlib.contextmanager
def recording(path: Path, changes: Sequence[Change]) -> Iterator[None]:
    """The action is on the disk before the block runs, and is taken back if that fails."""
    folder = os.path.join(os.path.abspath(path.parent), "")
    line = json.dumps({"changes": [[change.path.removeprefix(folder), *change[1:]] for change in changes]})
    try:
        with open(path, "a+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - 1, 0))
            if not size:
                line = json.dumps({"format_version": FORMAT_VERSION, "journal_of": "labels"}) + "\n" + line
            elif file.read(1) != b"\n":  # a kill cut the last line short
                line = "\n" + line
            try:
                rest = f"{line}\n".encode()
                while rest:
                    rest = rest[file.write(rest) :]
                os.fsync(file.fileno())
                yield
            except Exception:
                file.truncate(size)
                raise
    except OSError as error:
        raise write_error(path, error) from None


def put_aside(path: Path) -> Path | None:
    """For a list that starts anew. Returns the journal's new name, if there was one."""
    if not path.exists():
        return None
    others = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return path.rename(next(other for other in others if not os.path.lexists(other)))


def missing_from(labels: LabelList, path: Path) -> dict[str, Entry | None]:
    """The changes that `labels` lacks because it is an older copy. Where it has an edit of its own, that stays."""
    actions = _read(path)
    first: dict[str, Change] = {}
    last: dict[str, Change] = {}
    for change in itertools.chain.from_iterable(actions[_count_known(labels, actions) :]):
        file = labels.file_of(change.path)
        first.setdefault(file, change)
        last[file] = change
    missing: dict[str, Entry | None] = {}
    for file, change in last.items():
        now = labels.entries.get(file, Entry())
        if _alike(now.label, first[file].before) and now.label != (change.after or "") and os.path.exists(file):
            missing[change.path] = None if change.after is None else Entry(change.after, change.chosen)
    return missing


def _count_known(labels: LabelList, actions: Sequence[Sequence[Change]]) -> int:
    """How many actions the list has seen: the version from which the fewest edits lead to it, and the oldest of those.

    A row that an action added shows that the list has seen it. So what is deleted from before that stays deleted.
    """
    known, edits, fewest = len(actions), 0, 0
    for number in reversed(range(len(actions))):
        for change in actions[number]:
            now = labels.entries.get(labels.file_of(change.path))
            if change.before is None and now is not None:
                return known
            label = now.label if now else ""
            edits += _alike(label, change.after) - _alike(label, change.before)
        if edits <= fewest:
            known, fewest = number, edits
    return known


def _alike(label: str, other: str | None) -> bool:
    """A spreadsheet turns 007 into 7, and true into TRUE."""
    return len({re.sub(r"^0+(?=\d+$)", "", spelling_key(name or "")) for name in (label, other)}) == 1


def _read(path: Path) -> list[list[Change]]:
    try:
        first, *lines = path.read_bytes().split(b"\n")
    except FileNotFoundError:
        return []
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    if (_version(first) or 0) > FORMAT_VERSION:
        raise UserError(f"{path} was written by a later release of Diptych. Upgrade, or move that file away.")
    folder, actions = os.path.abspath(path.parent), []
    for line in lines:
        with contextlib.suppress(ValueError, KeyError, TypeError):  # a line that a kill cut short was never confirmed
            actions.append([Change(os.path.join(folder, name), *rest) for name, *rest in json.loads(line)["changes"]])
    return actions


def _version(line: bytes) -> int | None:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        head = json.loads(line)
        return int(head["format_version"]) if head["journal_of"] == "labels" else None
    return None
