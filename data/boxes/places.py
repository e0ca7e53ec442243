"""Where the files may lie that describe a folder's images: on the disk, or in the archives that hold the images."""

import contextlib
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from diptych.data.boxes.formats import Malformed
from diptych.data.decoding.formats import is_clutter
from diptych.data.sources.containers import members
from diptych.data.sources.index import Index
from diptych.data.sources.layout.selection import matching
from diptych.data.sources.words import IMAGE_WORDS, SPLIT_WORDS, is_image_name, is_plain_name, split_named, words_of

LARGEST_FILE = 2 << 30  # bytes
_LABEL_WORDS = {
    *("label", "labels", "lbl", "ann", "anns", "anno", "annos", "annot", "annots", "annotation", "annotations", "gt"),
    *("box", "boxes", "bbox", "bboxes", "xml", "xmls", "txt", "txts", "json", "yolo", "voc", "pascal", "coco"),
}


class Entries(NamedTuple):
    files: list[str]
    folders: list[str]


class Places:
    """Paths are absolute, with forward slashes. An archive counts as a folder."""

    def __init__(self, index: Index, exclude: Sequence[str], encoding: str | None) -> None:
        self.root = normal(index.meta["root"])
        self.exclude = exclude
        self._entries: dict[str, Entries] = {}
        self._label_folders: dict[str, list[str]] = {}
        self._members: dict[str, tuple[str, members.Member]] = {}
        self._in_archives = index.meta["kind"] == "shards"
        if self._in_archives:
            self._list_archives(index.meta["shards"], encoding)

    def entries(self, folder: str) -> Entries:
        if folder not in self._entries:
            files, folders = self._entries[folder] = Entries([], [])
            with contextlib.suppress(OSError, ValueError), os.scandir(folder) as found:
                for entry in sorted(found, key=lambda entry: entry.name):
                    if not is_clutter(entry.name):
                        (folders if entry.is_dir() else files).append(entry.name)
        return self._entries[folder]

    def files(self, folder: str, *endings: str) -> list[str]:
        """The paths of those that --exclude leaves."""
        paths = [posixpath.join(folder, name) for name in self.entries(folder).files if name.lower().endswith(endings)]
        for pattern in self.exclude:
            excluded = matching(pattern, [self.title(path) for path in paths], self.root)
            paths = [path for path, is_excluded in zip(paths, excluded) if not is_excluded]
        return paths

    def read(self, path: str) -> bytes:
        archive, member = self._members.get(path, (path, None))
        try:
            if not os.path.isfile(archive):  # opening a pipe would block
                raise Malformed("is no ordinary file, or a link that leads nowhere")
            if (member.size if member else os.path.getsize(path)) > LARGEST_FILE:
                raise Malformed(f"is over the limit of {LARGEST_FILE >> 30} GiB")
            with open(archive, "rb") as file:
                return members.read_member(file, member, member.size) if member else file.read()
        except (OSError, ValueError) as error:
            raise Malformed(f"cannot be read ({getattr(error, 'strerror', None) or error})") from None

    def title(self, path: str) -> str:
        return posixpath.relpath(path, self.root)

    def is_inside(self, path: str) -> bool:
        return f"{path}/".startswith(posixpath.join(self.root, ""))

    def homes(self, folder: str) -> Iterator[str]:
        """The folder and those above it that belong to its data set. Above the path that the user gave, that is
        only so from folders such as `train` and `images`."""
        yield folder
        while (above := posixpath.dirname(folder)) != folder:
            name = posixpath.basename(folder)
            has_role = split_named(name) is not None or is_image_name(name) or is_plain_name(name)
            if not (self.is_inside(above) or has_role) or (self._in_archives and not self.is_inside(above)):
                return
            yield (folder := above)

    def label_folders(self, home: str) -> list[str]:
        """Such as `labels`, `Annotations` or `train_labels`."""
        if home not in self._label_folders:
            names = (name for name in self.entries(home).folders if not _LABEL_WORDS.isdisjoint(words_of(name)))
            self._label_folders[home] = [posixpath.join(home, name) for name in names]
        return self._label_folders[home]

    def mirrors(self, folder: str) -> Iterator[str]:
        """Where there may be a file for each of the folder's images, the nearest first. For `images/train` that is
        itself, `images/train/labels`, `images/labels/train` and `labels/train`, and last `labels`."""
        yield folder
        shared = []
        for home in self.homes(folder):
            below = [part for part in folder[len(home) :].split("/") if part]
            for labels in self.label_folders(home):
                own = _qualifiers(posixpath.basename(labels))
                if not below or own == _qualifiers(below[0]):
                    yield posixpath.join(labels, *below[1:])
                if below and not own:
                    yield posixpath.join(labels, *below)
                    shared += [labels] * (self.is_inside(home) and not self._has_own_images(home, below[0]))
        yield from shared

    def _has_own_images(self, home: str, but: str) -> bool:
        """Whether `home/labels` is the partner of another folder than this one."""
        return any(name != but and is_image_name(name) and not _qualifiers(name) for name in self.entries(home).folders)

    def _list_archives(self, paths: Sequence[str], encoding: str | None) -> None:
        for path in paths:
            with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:  # the scan has told of damage
                is_zip, end = members.is_zip(file.read(members.BLOCK)), os.path.getsize(path)
                found = members.zip_members(file, 0, end, encoding) if is_zip else members.tar_members(file, 0, end)
                for member in found:
                    if member.offset != members.NOWHERE and not any(map(is_clutter, normal(member.name).split("/"))):
                        self._members[normal(f"{path}/{member.name}")] = path, member
        inside: dict[str, dict[str, None]] = defaultdict(dict)
        for path in sorted(self._members):
            while path != self.root and self.is_inside(path):
                path, name = posixpath.split(path)
                inside[path][name] = None
        for folder, names in inside.items():
            folders = [name for name in names if posixpath.join(folder, name) in inside]
            self._entries[folder] = Entries(sorted(names.keys() - folders), folders)


def normal(path: str) -> str:
    return posixpath.normpath(path.replace(os.sep, "/"))


def name_key(name: str) -> str:
    """macOS spells accents in its own way."""
    return unicodedata.normalize("NFC", name)


def stem_key(path: str) -> str:
    return name_key(posixpath.splitext(posixpath.basename(path))[0])


def _qualifiers(name: str) -> frozenset[str | int]:
    """What a folder's name says beside "images" or "labels". Only two folders that agree in it belong together."""
    words = [word for word in words_of(name) if word not in _LABEL_WORDS and word not in IMAGE_WORDS]
    return frozenset([*(SPLIT_WORDS.get(word, word) for word in words), *re.findall(r"\d+", name)])
