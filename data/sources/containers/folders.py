"""Listing the image files under a folder: each once, in the same order on every file system."""

import os
import unicodedata
from collections import deque
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from diptych.configs.errors import UserError
from diptych.data.decoding.formats import is_clutter, suffix_of
from diptych.data.sources.containers.kinds import FORMATS, IMAGE, PARQUET_SUFFIX, TABLE_SUFFIXES, is_archive
from diptych.data.sources.containers.listing import METADATA_FILES, OUTPUT_NAMES, Listing, is_output_folder
from diptych.data.sources.index import TRAIN, VAL, IndexBuilder, stamp
from diptych.data.sources.words import split_of_path

_AT_ONCE = 500  # files, so that progress still shows on slow storage


def list_tree(root: str, paths: Sequence[str]) -> tuple[Listing, list[str]]:
    """The images among and under `paths`, named from `root`, and the archives and Parquet files met on the way."""
    walk = Walk(root)
    given, single_files = set(), []
    for path in paths:
        name = relative_name(path, root)
        if os.path.isdir(path):
            walk.add_tree(name and f"{name}/")
            given.add(name)
        else:
            single_files.append(name)
    walk.add_files([name for name in single_files if os.path.basename(name) not in METADATA_FILES], None, TRAIN)
    # A wildcard that picks a folder's images passes over the metadata file that labels them.
    for folder in sorted(_folders_above(single_files)):
        for name in METADATA_FILES:
            walk.builder.watch(walk.root + folder + name)
            if os.path.isfile(walk.root + folder + name):
                walk.tables.append(folder + name)

    metadata = [name for name in walk.tables if os.path.basename(name) in METADATA_FILES]
    for name in metadata:
        walk.builder.watch(walk.root + name)
    listing = Listing(
        walk.builder.finish(),
        containers=given - {""},
        metadata={name: Path(walk.root + name).read_bytes for name in metadata},
        other_tables=[name for name in walk.tables if os.path.basename(name) not in METADATA_FILES],
    )
    return listing, walk.bundles


def relative_name(path: str, root: str) -> str:
    """`path` is absolute and normal, and is `root` or lies under it."""
    return path[len(root) :].replace(os.sep, "/").strip("/")


def name_order(name: str) -> tuple[str, str]:
    """A sorting key, since macOS and the rest spell accents differently."""
    return unicodedata.normalize("NFC", name), name


def _folders_above(names: Sequence[str]) -> set[str]:
    folders = {name.rpartition("/")[0] for name in names}
    above = {folder[: at + 1] for folder in folders for at, char in enumerate(folder) if char == "/"}
    return above | {f"{folder}/" for folder in folders if folder} | ({""} if names else set())


class Entries(NamedTuple):
    """Bare names, which weigh a quarter of what a million `DirEntry` would."""

    files: list[str]
    folders: list[str]
    links: set[str]  # which of both


class Walk:
    """Names are relative to the root, with forward slashes; those of folders end in one."""

    formats = FORMATS
    output_names: Collection[str] = OUTPUT_NAMES

    def __init__(self, root: str, quiet: bool = False) -> None:
        self.root = os.path.join(root, "")
        self.builder = IndexBuilder("files", root, quiet=quiet)
        self.bundles: list[str] = []  # paths of the files that hold many images
        self.tables: list[str] = []
        self.seen: set[tuple[int, str]] = set()  # scope and real path of folders, and of files reached by a link

    def is_bundle(self, name: str) -> bool:
        return is_archive(name) or suffix_of(name) == PARQUET_SUFFIX

    def is_ours(self, names: set[str]) -> bool:
        return is_output_folder(names)

    def scope(self, folder: str) -> int:
        """An image is listed once in each scope. People build train/ and val/ from links into a folder beside them,
        which the layout rules will leave out, so the links must not count as repeats of it."""
        split = split_of_path(folder)
        return -1 if split is None else TRAIN if split in (TRAIN, VAL) else split

    def label(self, folder: str, start: str) -> str | None:
        """The layout rules give the labels, later."""
        return None

    def entries(self, folder: str) -> Entries:
        """Our own output folders look empty."""
        self.builder.watch(self.root + folder)
        files, folders, links = found = Entries([], [], set())
        signs = set()
        try:
            with os.scandir(self.root + folder) as entries:
                for entry in entries:
                    name = entry.name
                    if name in self.output_names:
                        signs.add(name)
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
            return Entries([], [], set())
        if folder and self.is_ours(signs):
            self.builder.leave_out(1, "folder", "written by Diptych", folder)
            return Entries([], [], set())
        for names in (files, folders):
            names.sort(key=None if all(map(str.isascii, names)) else name_order)
        return found

    def leads_up(self, link: str) -> bool:
        target = os.path.join(os.path.realpath(link), "")
        starts = (os.path.dirname(link), self.root)
        return any(os.path.join(os.path.realpath(start), "").startswith(target) for start in starts)

    def add_tree(self, start: str, side: int = TRAIN) -> None:
        """Links come last, so that an image reachable in two ways is listed where it really is."""
        waiting, linked_folders, linked_files = [start], deque[str](), []
        while waiting or linked_folders:
            folder = waiting.pop() if waiting else linked_folders.popleft()
            scope = self.scope(folder)
            identity = scope, os.path.realpath(self.root + folder)
            if identity in self.seen:
                continue
            self.seen.add(identity)
            label = self.label(folder, start)
            files, folders, links = self.entries(folder)
            if links:
                linked_files += [(folder + name, label, scope) for name in files if name in links]
                linked_folders += [f"{folder}{name}/" for name in folders if name in links]
                files = [name for name in files if name not in links]
            for at in range(0, len(files), _AT_ONCE):
                self.add_files([folder + name for name in files[at : at + _AT_ONCE]], label, side)
            waiting += [f"{folder}{name}/" for name in reversed(folders) if name not in links]
        for name, label, scope in linked_files:
            real = os.path.realpath(self.root + name)
            folder, target = os.path.split(real)
            visited = (scope, folder) in self.seen and not is_clutter(target) and os.path.isfile(real)
            if not (visited and self.formats.kind_of_file(real)) and (scope, real) not in self.seen:
                self.seen.add((scope, real))
                self.add_files([name], label, side)

    def add_files(self, names: list[str], label: str | None, side: int) -> None:
        images, image_suffixes = [], self.formats.image_suffixes
        for name in names:
            suffix = suffix_of(name)
            if suffix in image_suffixes:
                images.append(name)
            elif suffix in TABLE_SUFFIXES or os.path.basename(name) in METADATA_FILES:
                self.tables.append(name)
            elif self.is_bundle(name):
                self.bundles.append(self.root + name)
            elif (kind := self.formats.kind_of_file(self.root + name)) == IMAGE:
                images.append(name)
            elif kind:
                self.builder.add_foreign(name, kind)
        self.builder.add_many(images, [stamp(self.root + name)[0] for name in images], label, side)
