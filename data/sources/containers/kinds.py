"""Which files are images, archives or tables, told by their ending or else by their first bytes."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from diptych.data.decoding import formats
from diptych.data.decoding.formats import identify, suffix_of

IMAGE = "image"
HEAD_BYTES = 256
TAR_SUFFIXES = ("tar", "tgz")
ARCHIVE_SUFFIXES = (*TAR_SUFFIXES, "zip")
PARQUET_SUFFIX = "parquet"
TABLE_SUFFIXES = ("csv", "tsv", "jsonl", "xlsx")
_NEVER_IMAGES = {"txt", "json", "xml", "csv", "tsv", "yaml", "yml", "md", "py", "cls", "html", "zip", "npz", "pth"}


@dataclass(frozen=True)
class Formats:
    """The formats that count as images under one version of the rules."""

    image_suffixes: Collection[str]
    foreign_suffixes: Mapping[str, str]  # of images that cannot be read, with their format's name
    supported: Collection[str]

    def kind(self, name: str, read_head: Callable[[], bytes]) -> str | None:
        """IMAGE, a format that cannot be read, or None. Only a file with an unfamiliar ending is opened."""
        suffix = suffix_of(name)
        if suffix in self.image_suffixes:
            return IMAGE
        if suffix in _NEVER_IMAGES or suffix in self.foreign_suffixes:
            return self.foreign_suffixes.get(suffix)
        kind = identify(read_head())
        return IMAGE if kind in self.supported else kind

    def kind_of_file(self, path: str) -> str | None:
        return self.kind(os.path.basename(path), lambda: _head_of_file(path))

    def has_ending(self, name: str) -> bool:
        suffix = suffix_of(name)
        return suffix in self.image_suffixes or suffix in self.foreign_suffixes


FORMATS = Formats(formats.IMAGE_SUFFIXES, formats.FOREIGN_SUFFIXES, formats.SUPPORTED)


def is_archive(name: str) -> bool:
    """Also one that is compressed, so that a message can say so."""
    return suffix_of(name) in ARCHIVE_SUFFIXES or name.lower().endswith((".tar.xz", ".tar.bz2", ".tar.zst"))


def _head_of_file(path: str) -> bytes:
    if not os.path.isfile(path):  # opening a pipe would block
        return b""
    try:
        with open(path, "rb") as file:
            return file.read(HEAD_BYTES)
    except OSError:
        return b""
