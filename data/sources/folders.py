"""Finding the images in a folder: with or without class folders, with or without train/ and val/."""

import itertools
import os
import unicodedata
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from diptych.configs.errors import UserError
from diptych.data.decoding.formats import FOREIGN_SUFFIXES, IMAGE_SUFFIXES, SUPPORTED, identify, is_clutter, suffix_of
from diptych.data.sources.index import TRAIN_NAMES, VAL_NAMES, Index, IndexBuilder, stamp

OUTPUT_MARKER = ".diptych-output"
ARCHIVE_SUFFIXES = ("tar", "tgz")
_OURS = {OUTPUT_MARKER, "checkpoint.pth", "pretrain_log.txt", "stdout_backup.txt", "eval_results.txt"}
_AT_ONCE = 500  # files, so that progress still shows on slow storage
_NEVER_IMAGES = {"txt", "json", "xml", "csv", "tsv", "yaml", "yml", "md", "py", "cls", "html", "zip", "npz", "pth"}


def scan_folder(root: str) -> Index:
    """Tar files met on the way are listed in `meta["archives"]`."""
    walk = _Walk(root)
    for start, is_val in walk.find_splits():
        walk.add_tree(start, is_val)
    return walk.builder.finish()


def scan_files(paths: Sequence[str]) -> Index:
    """Images named one by one, as a shell's wildcard gives them."""
    builder = IndexBuilder("files", os.path.commonpath([os.path.dirname(path) for path in paths]))
    for path in paths:
        name = os.path.relpath(path, builder.meta["root"]).replace(os.sep, "/")
        builder.add(name, stamp(path)[0], name.partition("/")[0] if "/" in name else None, False)
    return builder.finish()


def kind_of(path: str) -> str | None:
    """ "image", a format that cannot be read, or None. Only files with an unfamiliar suffix are opened."""
    suffix = suffix_of(os.path.basename(path))
    if suffix in IMAGE_SUFFIXES:
        return "image"
    if suffix in _NEVER_IMAGES or suffix in FOREIGN_SUFFIXES or not os.path.isfile(path):
        return FOREIGN_SUFFIXES.get(suffix)
    try:
        with open(path, "rb") as file:
            kind = identify(file.read(256))
    except OSError:
        return None
    return "image" if kind in SUPPORTED else kind


class _Listing(NamedTuple):
    """Bare names, which weigh a quarter of what a million `DirEntry` would."""

    files: list[str]
    folders: list[str]
    links: set[str]  # which of both


class _Walk:
    """Names are relative to the root, with forward slashes; those of folders end in one."""

    def __init__(self, root: str) -> None:
        self.root = os.path.join(root, "")
        self.builder = IndexBuilder("files", root)
        self.builder.meta["archives"] = []
        self.seen: set[str] = set()  # real paths of folders, and of files reached by a link
        self.listed: dict[str, _Listing] = {}  # until their files are added, so that none is listed twice

    def peek(self, folder: str) -> _Listing:
        if folder not in self.listed:
            self.listed[folder] = self.list_folder(folder)
        return self.listed[folder]

    def list_folder(self, folder: str) -> _Listing:
        """In the same order on every file system. Our own output folders look empty."""
        self.builder.watch(self.root + folder)
        files, folders, links = listing = _Listing([], [], set())
        try:
            with os.scandir(self.root + folder) as entries:
                for entry in entries:
                    name = entry.name
                    if folder and name in _OURS:
                        return _Listing([], [], set())
                    if is_clutter(name):
                        continue
                    if entry.is_symlink():
                        links.add(name)
                        if not os.path.isdir(entry.path):
                            files.append(name)
                        elif not self.leads_up(entry.path):
                            folders.append(name)
                    elif entry.is_file():
                        files.append(name)
                    elif entry.is_dir():
                        folders.append(name)
        except OSError as error:
            if not folder:
                raise UserError(f"Cannot list {self.root}: {error.strerror}.") from None
            self.builder.note(f"Cannot list {self.root}{folder}: {error.strerror}.")
            return _Listing([], [], set())
        for names in (files, folders):
            plain = all(map(str.isascii, names))  # macOS and the rest spell accents differently
            names.sort(key=None if plain else lambda name: (unicodedata.normalize("NFC", name), name))
        return listing

    def leads_up(self, link: str) -> bool:
        target = os.path.join(os.path.realpath(link), "")
        starts = (os.path.dirname(link), self.root)
        return any(os.path.join(os.path.realpath(start), "").startswith(target) for start in starts)

    def holds_images(self, folder: str, depth: int = 8) -> bool:
        files, folders, _ = self.peek(folder)
        if any(suffix_of(name) in ARCHIVE_SUFFIXES or kind_of(self.root + folder + name) for name in files):
            return True
        return depth > 0 and any(self.holds_images(f"{folder}{name}/", depth - 1) for name in folders)

    def has_loose_images(self, folder: str) -> bool:
        return any(kind_of(self.root + folder + name) == "image" for name in self.peek(folder).files)

    def find_splits(self, top: str = "") -> list[tuple[str, bool]]:
        names, loose = self.peek(top).folders, self.has_loose_images(top)
        filled = (name for name in names if self.holds_images(f"{top}{name}/"))
        # Without a train/, all that matters is whether there are several.
        folders = list(filled if any(name.lower() in TRAIN_NAMES for name in names) else itertools.islice(filled, 2))
        train = [name for name in folders if name.lower() in TRAIN_NAMES]
        if train:
            val = [name for name in folders if name.lower() in VAL_NAMES]
            if not val and (val := [name for name in folders if name.lower() == "test"]):
                self.builder.note(f"{self.root}{top} has no val/, so {val[0]}/ takes its place.")
            others = [f"{name}/" for name in folders if name not in train + val] + ["the loose images"] * loose
            # Beside a train/ of plain images and without a val/, other folders are classes: train/, truck/, ...
            if val or not others or self.peek(f"{top}{train[0]}/").folders:
                if others:
                    used = " and ".join(f"{name}/" for name in train + val)
                    self.builder.note(f"In {self.root}{top}, using {used} and leaving out {', '.join(others[:10])}.")
                return [(f"{top}{name}/", name in val) for name in train + val]
        if len(folders) == 1 and not loose and not self.has_loose_images(f"{top}{folders[0]}/"):
            return self.find_splits(f"{top}{folders[0]}/")  # a wrapper, as unpacking an archive leaves
        return [(top, False)]

    def add_tree(self, start: str, is_val: bool) -> None:
        """Links come last, so that an image reachable in two ways is listed where it really is."""
        waiting, linked_folders, linked_files = [start], deque[str](), []
        while waiting or linked_folders:
            folder = waiting.pop() if waiting else linked_folders.popleft()
            real = os.path.realpath(self.root + folder)
            if real in self.seen:
                continue
            self.seen.add(real)
            label = folder[len(start) :].partition("/")[0] or None
            files, folders, links = self.peek(folder)
            del self.listed[folder]
            if links:
                linked_files += [(folder + name, label) for name in files if name in links]
                linked_folders += [f"{folder}{name}/" for name in folders if name in links]
                files = [name for name in files if name not in links]
            for at in range(0, len(files), _AT_ONCE):
                self.add_files([folder + name for name in files[at : at + _AT_ONCE]], label, is_val)
            waiting += [f"{folder}{name}/" for name in reversed(folders) if name not in links]
        for name, label in linked_files:
            real = os.path.realpath(self.root + name)
            folder, target = os.path.split(real)
            listed = folder in self.seen and not is_clutter(target) and os.path.isfile(real) and kind_of(real)
            if not listed and real not in self.seen:
                self.seen.add(real)
                self.add_files([name], label, is_val)

    def add_files(self, names: list[str], label: str | None, is_val: bool) -> None:
        images = []
        for name in names:
            suffix = suffix_of(name)
            if suffix in ARCHIVE_SUFFIXES:
                self.builder.meta["archives"].append(self.root + name)
            elif suffix in IMAGE_SUFFIXES or (kind := kind_of(self.root + name)) == "image":
                images.append(name)
            elif kind:
                self.builder.add_foreign(name, kind)
        self.builder.add_many(images, [stamp(self.root + name)[0] for name in images], label, is_val)
