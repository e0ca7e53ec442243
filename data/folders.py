"""Finding the images in a folder: with or without class folders, with or without train/ and val/."""

import os
import unicodedata
from collections import deque
from collections.abc import Sequence

from configs.errors import UserError
from data.formats import FOREIGN_SUFFIXES, IMAGE_SUFFIXES, SUPPORTED, identify, is_clutter, suffix_of
from data.index import TRAIN_NAMES, VAL_NAMES, Index, IndexBuilder, stamp

OUTPUT_MARKER = ".diptych-output"
ARCHIVE_SUFFIXES = ("tar", "tgz")
_OURS = {OUTPUT_MARKER, "checkpoint.pth", "pretrain_log.txt", "stdout_backup.txt", "eval_results.txt"}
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


class _Walk:
    """Names are relative to the root, with forward slashes; those of folders end in one."""

    def __init__(self, root: str) -> None:
        self.root = os.path.join(root, "")
        self.builder = IndexBuilder("files", root)
        self.builder.meta["archives"] = []
        self.seen: set[str] = set()  # real paths of folders, and of files reached by a link

    def entries(self, folder: str) -> list[os.DirEntry[str]]:
        """In the same order on every file system. Our own output folders look empty."""
        self.builder.watch(self.root + folder)
        try:
            with os.scandir(self.root + folder) as listing:
                entries = list(listing)
        except OSError as error:
            if not folder:
                raise UserError(f"Cannot list {self.root}: {error.strerror}.") from None
            self.builder.note(f"Cannot list {self.root}{folder}: {error.strerror}.")
            return []
        if folder and any(entry.name in _OURS for entry in entries):
            return []
        entries = [entry for entry in entries if not is_clutter(entry.name)]
        return sorted(entries, key=lambda entry: (unicodedata.normalize("NFC", entry.name), entry.name))

    def holds_images(self, folder: str, depth: int = 8) -> bool:
        entries = self.entries(folder)
        if any(not _is_folder(e) and (suffix_of(e.name) in ARCHIVE_SUFFIXES or kind_of(e.path)) for e in entries):
            return True
        inner = [f"{folder}{entry.name}/" for entry in entries if _is_folder(entry) and not self.leads_up(entry)]
        return depth > 0 and any(self.holds_images(name, depth - 1) for name in inner)

    def leads_up(self, entry: os.DirEntry[str]) -> bool:
        if not entry.is_symlink():
            return False
        target = os.path.join(os.path.realpath(entry.path), "")
        starts = (os.path.dirname(entry.path), self.root)
        return any(os.path.join(os.path.realpath(start), "").startswith(target) for start in starts)

    def find_splits(self, top: str = "") -> list[tuple[str, bool]]:
        entries = self.entries(top)
        folders = [e.name for e in entries if _is_folder(e) and not self.leads_up(e)]
        folders = [name for name in folders if self.holds_images(f"{top}{name}/")]
        loose = any(not _is_folder(entry) and kind_of(entry.path) == "image" for entry in entries)
        train = [name for name in folders if name.lower() in TRAIN_NAMES]
        if train:
            val = [name for name in folders if name.lower() in VAL_NAMES]
            if not val and (val := [name for name in folders if name.lower() == "test"]):
                self.builder.note(f"{self.root}{top} has no val/, so {val[0]}/ takes its place.")
            others = [f"{name}/" for name in folders if name not in train + val] + ["the loose images"] * loose
            # Beside a train/ of plain images and without a val/, other folders are classes: train/, truck/, ...
            if val or not others or any(_is_folder(entry) for entry in self.entries(f"{top}{train[0]}/")):
                if others:
                    used = " and ".join(f"{name}/" for name in train + val)
                    self.builder.note(f"In {self.root}{top}, using {used} and leaving out {', '.join(others[:10])}.")
                return [(f"{top}{name}/", name in val) for name in train + val]
        if len(folders) == 1 and not loose:  # a wrapper, as unpacking an archive leaves
            inner = self.entries(f"{top}{folders[0]}/")
            if not any(not _is_folder(entry) and kind_of(entry.path) == "image" for entry in inner):
                return self.find_splits(f"{top}{folders[0]}/")
        return [(top, False)]

    def add_tree(self, start: str, is_val: bool) -> None:
        """Links come last, so that an image reachable in two ways is listed where it really is."""
        folders, linked_folders, linked_files = [start], deque[str](), []
        while folders or linked_folders:
            folder = folders.pop() if folders else linked_folders.popleft()
            real = os.path.realpath(self.root + folder)
            if real in self.seen:
                continue
            self.seen.add(real)
            label, inner = folder[len(start) :].partition("/")[0] or None, list[str]()
            for entry in self.entries(folder):
                name = folder + entry.name
                if _is_folder(entry):
                    if not self.leads_up(entry):
                        (linked_folders if entry.is_symlink() else inner).append(name + "/")
                elif entry.is_symlink():
                    linked_files.append((name, label))
                elif entry.is_file():
                    self.add_file(name, label, is_val)
            folders += reversed(inner)
        for name, label in linked_files:
            real = os.path.realpath(self.root + name)
            folder, target = os.path.split(real)
            listed = folder in self.seen and not is_clutter(target) and os.path.isfile(real) and kind_of(real)
            if not listed and real not in self.seen:
                self.seen.add(real)
                self.add_file(name, label, is_val)

    def add_file(self, name: str, label: str | None, is_val: bool) -> None:
        path = self.root + name
        suffix = suffix_of(name)
        if suffix in ARCHIVE_SUFFIXES:
            self.builder.meta["archives"].append(path)
        elif suffix in IMAGE_SUFFIXES or (kind := kind_of(path)) == "image":
            self.builder.add(name, stamp(path)[0], label, is_val)
        elif kind:
            self.builder.add_foreign(name, kind)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False
