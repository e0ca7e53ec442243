"""From a cell of a list to the file that it means."""

import contextlib
import os
import posixpath
import re
import unicodedata
import urllib.parse
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from diptych.configs.errors import UserError
from diptych.data.sources.containers.folders import Entries, Walk
from diptych.data.sources.index import IndexBuilder, encode_name, strings
from diptych.data.sources.layout.pairing import stem_of
from diptych.data.sources.layout.selection import matching
from diptych.data.sources.options import Options
from diptych.data.sources.words import is_mask_name, split_named, split_of_path

ID_DEPTH = 4  # levels of folders below a list in which its ids are looked for
_ROUNDED = re.compile(r"\d([.,]\d+)?[eE]\+\d\d")  # as a spreadsheet shows a number of 12 digits or more
_LIST_FOLDERS = ("meta", "imagesets", "splits", "lists", "annotations", "labels")


def find_base(path: str, cells: list[str], respeller: "Respeller", encoding: str | None) -> Callable[[str], str]:
    """A function from a cell to a path relative to the list's folder. Relative paths may start at that folder, the
    working directory, the folder above, or a folder beside the list. A list in another `encoding` may come from a disk
    whose names are in it too."""
    root = os.path.dirname(path)
    prefix = os.path.join(root, "")

    def locate(base: str, cell: str) -> str:
        if cell.startswith("file://"):
            cell = urllib.parse.unquote(cell[7:]).replace("\0", "")  # a zero ends a name in the index
        name = cell.replace("\\", "/")
        name = os.path.expanduser(name) if name.startswith("~") else name
        name = os.path.normpath(os.path.join(base, name) if base else name).removeprefix(prefix)
        if not name.isascii():  # macOS and the rest spell accents differently
            spellings = (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD")))
            as_bytes = [*map(encode_name, spellings), name.encode(encoding or "utf-8", "replace")]
            forms = [os.fsdecode(form) for form in as_bytes]
            return next((form for form in forms if os.path.exists(os.path.join(root, form))), forms[0])
        return name

    def has_some(base: str) -> bool:
        return any(os.path.isfile(os.path.join(root, locate(base, cell))) for cell in cells)

    def has_some_respelled(base: str) -> bool:
        return any(respeller.find(locate(base, cell)) for cell in cells)

    beside = sorted(entry.name for entry in os.scandir(root) if entry.is_dir())[:200]
    stem = os.path.splitext(os.path.basename(path))[0]
    for fits in (has_some, has_some_respelled):
        near = next(filter(fits, ("", os.path.relpath(os.getcwd(), root), "..")), None)
        fitting = list(filter(fits, beside)) if near is None else [near]
        if fitting := [name for name in fitting if name.startswith(stem)] or fitting:
            break
    if len(fitting) != 1:
        found = f"They exist under each of {', '.join(fitting)}" if fitting else f"Looked in {root}, among others"
        raise UserError(
            f"{path}: cannot find the listed images, such as {cells[0]}. {found}. "
            "Write paths that are absolute, or relative to the list's folder."
        )
    return lambda cell: locate(fitting[0], cell)


def _loosely(name: str) -> str:
    """A name as a spreadsheet or Windows may leave it: 070, 70.0 and 70 are alike, and so are A.JPG and a.jpg."""
    if re.fullmatch(r"[1-9]\d{0,2}([,.' \xa0\u202f]\d{3})+", name):
        return re.sub(r"\D", "", name)
    return re.sub(r"^0*(\d+)(?:[.,]0+)?(?=$|\.[a-z])", r"\1", unicodedata.normalize("NFC", name).casefold())


class Respeller:
    """Finds the only file that a path can mean, if none has exactly its name."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.entries: dict[str, dict[str, list[str]]] = {}  # by folder and loose spelling

    def find(self, name: str) -> str | None:
        folder, slash, file = name.rpartition("/")
        if file in ("", ".", ".."):
            return None
        if folder and not os.path.isdir(os.path.join(self.root, folder)):
            folder = self.find(folder) or folder
        if folder not in self.entries:
            self.entries[folder] = defaultdict(list)
            with contextlib.suppress(OSError, ValueError):
                for entry in os.listdir(os.path.join(self.root, folder)):
                    self.entries[folder][_loosely(entry)].append(entry)
        found = self.entries[folder].get(_loosely(file), [])
        return folder + slash + found[0] if len(found) == 1 else None


class _ShallowWalk(Walk):
    def entries(self, folder: str) -> Entries:
        found = super().entries(folder)
        return found if folder.count("/") < ID_DEPTH else found._replace(folders=[])


class Ids:
    """The images around a list that names them without their endings, as Kaggle's lists do."""

    def __init__(self, path: str, options: Options, builder: IndexBuilder) -> None:
        self.path = path
        root = _data_folder(os.path.dirname(path))
        self.way_up = os.path.relpath(root, os.path.dirname(path))
        walk = _ShallowWalk(root)
        walk.add_tree("")
        found = walk.builder.finish()
        for folder in strings(found.arrays["watched"]):
            builder.watch(folder)
        names = strings(found.arrays["names"])
        included = [matching(pattern, names, root) for pattern in options.include]
        excluded = [matching(pattern, names, root) for pattern in options.exclude]
        self.files: dict[str, list[str]] = defaultdict(list)  # by the last part of an id
        for at, name in enumerate(names):
            if (not included or any(rows[at] for rows in included)) and not any(rows[at] for rows in excluded):
                file = unicodedata.normalize("NFC", name.rpartition("/")[2])
                for key in {file, stem_of(file)}:
                    self.files[key].append(name)
        self.home = ""
        self.has_long_numbers = any(key.isdecimal() and len(key) > 11 for key in self.files)
        self.by_loose_key: dict[str, list[str]] = defaultdict(list)
        for key, own in self.files.items():
            self.by_loose_key[_loosely(key)] += own

    def candidates(self, cell: str) -> list[str]:
        folder, _, key = unicodedata.normalize("NFC", cell).replace("\\", "/").rpartition("/")
        found = self.files.get(key) or self.by_loose_key.get(_loosely(key), [])
        ending = "/" + folder.removeprefix("./") if folder.strip(".") else ""
        return [name for name in found if f"/{name}".rpartition("/")[0].endswith(ending)]

    def is_key(self, cell: str) -> bool:
        return bool(self.candidates(cell)) or (self.has_long_numbers and _ROUNDED.fullmatch(cell) is not None)

    def choose_home(self, cells: Sequence[str], list_name: str) -> None:
        """train/ and test/ may both have an image 17. The list belongs to the folder that it is named after, or else to
        the only one that has all of its images."""
        homes = Counter(home for cell in cells for home in {_home(name) for name in self._pictures(cell)})
        best = [home for home, count in homes.items() if count == max(homes.values())]
        side = split_named(list_name)
        best = [home for home in homes if side is not None and split_of_path(home) == side] or best
        self.home = best[0] if len(best) == 1 else ""

    def locate(self, cell: str) -> str:
        if _ROUNDED.fullmatch(cell) and cell not in self.files:
            raise UserError(
                f"{self.path}: a spreadsheet has rounded an id to {cell}, and its last digits are lost. Make the list "
                "again, with that column formatted as text."
            )
        found = self._pictures(cell)
        found = [name for name in found if self.home and _home(name) == self.home] or found
        if len(found) > 1:
            raise UserError(
                f"{self.path}: '{cell}' may mean {found[0]} or {found[1]}. Choose with --include or --exclude, such as "
                f"--exclude '{_pattern_for(found[1], found[0])}', or write whole paths."
            )
        return posixpath.normpath(f"{self.way_up}/{found[0]}") if found else ""

    def _pictures(self, cell: str) -> list[str]:
        found = self.candidates(cell)
        return [name for name in found if not is_mask_name(name.rpartition("/")[0])] or found


def _data_folder(folder: str) -> str:
    """A list in meta/ or ImageSets/Main/ is about the images beside that folder."""
    for holder in (os.path.dirname(folder), folder):
        if os.path.basename(holder).lower() in _LIST_FOLDERS:
            return os.path.dirname(holder)
    return folder


def _home(name: str) -> str:
    return name.rpartition("/")[0] + "/"


def _pattern_for(name: str, other: str) -> str:
    return f"*.{name.rpartition('.')[2]}" if _home(name) == _home(other) else f"{_home(name)}*"
