"""The files beside masks that name their classes, such as labelme's label_names.txt and CVAT's labelmap.txt."""

import csv
import json
import os
import posixpath
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from diptych.data.sources.containers.kinds import FORMATS
from diptych.data.sources.containers.listing import CLASS_LISTS, Listing
from diptych.data.sources.words import split_named

_LEVELS = 4  # of folders in which a list is looked for, from the mask's own upwards
_MOST_LINES = 4096
_NAME_HEADERS = {"name", "names", "class", "classes", "class_name", "class_names", "class name", "label", "category"}
_NUMBER_HEADERS = {"id", "index", "idx", "value", "pixel value", "pixel_value", "class_id", "class id", "label_id"}
_BACKGROUNDS = {"background", "bg", "unlabeled", "unlabelled"}


class ClassEntry(TypedDict):
    name: str
    number: int
    colour: list[int] | None


class ClassList(TypedDict):
    file: str
    entries: list[ClassEntry]
    is_numbered: bool  # else it is bare names, which may start at 0 or, leaving out the background, at 1
    problem: str  # why it cannot be read, which matters only to those who use the masks


def is_background(name: str) -> bool:
    return name.casefold() in _BACKGROUNDS


def find_class_lists(listing: Listing, masks: list[str]) -> tuple[list[ClassList], np.ndarray]:
    """The different lists, and for each mask the number of the nearest one, or -1."""
    finder = _Finder(listing)
    numbers = [finder.nearest(posixpath.dirname(mask), _LEVELS) for mask in masks]
    listing.index.watch(finder.watched)
    return finder.lists, np.array(numbers, np.int32)


class _Finder:
    def __init__(self, listing: Listing) -> None:
        self.root = listing.index.meta["root"]
        self.is_on_disk = listing.index.meta["kind"] == "files"
        self.lists: list[ClassList] = []
        self.watched: list[str] = []
        self.by_content: dict[bytes, int] = {}
        self.by_folder: dict[str, int] = {}
        self.in_archives: dict[str, dict[str, Callable[[], bytes]]] = {}
        for name, read in listing.class_lists.items():
            self.in_archives.setdefault(posixpath.dirname(name), {})[posixpath.basename(name)] = read

    def nearest(self, folder: str, levels: int) -> int:
        """Above the data's own folder it looks only if that is one split of a data set."""
        if folder not in self.by_folder:
            self.by_folder[folder] = self._list_in(folder)
        if self.by_folder[folder] >= 0 or levels == 1 or folder.endswith(".."):
            return self.by_folder[folder]
        if not folder:
            return -1 if split_named(os.path.basename(self.root)) is None else self.nearest("..", 1)
        return self.nearest(posixpath.dirname(folder), levels - 1)

    def _list_in(self, folder: str) -> int:
        files = self._files_in(folder)
        for name in sorted(files, key=lambda name: CLASS_LISTS.index(name.lower())):
            file = posixpath.join(folder, name)
            try:
                content = files[name]()
                if content not in self.by_content:
                    self.by_content[content] = self._add(parse_class_list(file, content))
            except (OSError, ValueError) as error:
                problem = "it is not in UTF-8" if isinstance(error, UnicodeError) else str(error)
                return self._add(ClassList(file=file, entries=[], is_numbered=False, problem=problem))
            if self.by_content[content] >= 0:
                return self.by_content[content]
        return -1

    def _add(self, class_list: ClassList | None) -> int:
        if class_list is None:
            return -1
        self.lists.append(class_list)
        return len(self.lists) - 1

    def _files_in(self, folder: str) -> dict[str, Callable[[], bytes]]:
        if not self.is_on_disk:
            return self.in_archives.get(folder, {})
        path = os.path.join(self.root, folder)
        try:
            found = [Path(path, name) for name in os.listdir(path) if name.lower() in CLASS_LISTS]
        except (OSError, ValueError):
            return {}
        self.watched += [path, *map(str, found)]
        return {file.name: file.read_bytes for file in found if file.is_file()}


def parse_class_list(file: str, content: bytes) -> ClassList | None:
    """None if the file is about something else, as a labels.txt that lists images is. Raises UnicodeError."""
    text = content.decode("utf-8-sig")
    rows = _rows_of_json(text) if file.lower().endswith(".json") else _rows_of_text(text)
    if not 0 < len(rows) <= _MOST_LINES:
        return None
    entries, is_numbered = [], False
    first = -1 if rows[0] == ["__ignore__"] else 0  # as in labelme's labels.txt
    for position, cells in enumerate(rows, first):
        numbers = [int(cell) for cell in cells if re.fullmatch(r"-?\d{1,9}", cell)]
        hexes = [cell for cell in cells if re.fullmatch(r"#[0-9a-fA-F]{6}", cell)]
        names = [cell for cell in cells if cell not in hexes and not re.fullmatch(r"-?\d{1,9}", cell)] or cells[-1:]
        if not names or FORMATS.has_ending(names[0]):
            return None
        colour = list(bytes.fromhex(hexes[0][1:])) if hexes else numbers[-3:] if len(numbers) in (3, 4) else None
        if colour and not all(0 <= byte <= 255 for byte in colour):
            return None
        states_number = len(numbers) in (1, 2, 4) and len(cells) > 1
        is_numbered |= states_number or colour is not None
        name = unicodedata.normalize("NFC", names[0].strip("_") or names[0])
        entries.append(ClassEntry(name=name, number=numbers[0] if states_number else position, colour=colour))
    is_numbered |= is_background(entries[0]["name"]) or first < 0
    return ClassList(file=file, entries=entries, is_numbered=is_numbered, problem="")


def _rows_of_text(text: str) -> list[list[str]]:
    """`apple`, `1,apple`, `apple:255,0,0::`, `1 apple` and `255 0 0 apple` all become cells, less any header."""
    lines = [line.strip() for line in text.splitlines() if line.strip() and not re.match(r"\s*#(?!\w{6}\b)", line)]
    rows = []
    for quoted in csv.reader(re.sub(r"[:;=\t]", ",", line) for line in lines[: _MOST_LINES + 1]):
        rows.append([cell for part in quoted if (cell := part.strip(" ()[]'\""))])
    for splitter in (r"((?:-?\d+ +)+)(\D.*)", r"(.*?\D)((?: +\d+){3})"):  # blanks divide only if all lines agree
        matches = [re.fullmatch(splitter, row[0]) if row else None for row in rows]
        if all(matches):
            parts = [match.groups() for match in matches if match]
            rows = [
                [*_split_numbers(left), *_split_numbers(right), *row[1:]] for (left, right), row in zip(parts, rows)
            ]
    rows = [[piece for cell in row for piece in _split_numbers(cell)] for row in rows]
    header = {cell.lower() for cell in rows[0]} if rows else set()
    has_numbers = any(cell.isdecimal() for cell in header)
    return rows[1:] if len(header) > 1 and not has_numbers and header & (_NAME_HEADERS | _NUMBER_HEADERS) else rows


def _split_numbers(cell: str) -> list[str]:
    return cell.split() if re.fullmatch(r"[-\d ]+", cell) else [cell.strip()]


def _rows_of_json(text: str) -> list[list[str]]:
    """A list of names, or a mapping between names and numbers or colours, perhaps under `labels` or `classes`."""
    try:
        found: Any = json.loads(text)
    except (ValueError, RecursionError):
        return []
    if isinstance(found, dict):
        found = next((found[key] for key in ("labels", "classes", "id2label") if key in found), found)
    if isinstance(found, list):
        return [[name] for name in found] if all(isinstance(name, str) for name in found) else []
    if not isinstance(found, dict):
        return []
    rows = [[key, *map(str, value if isinstance(value, list) else [value])] for key, value in found.items()]
    return rows if all(any(re.fullmatch(r"\d+|#\w{6}", cell) for cell in row) for row in rows) else []
