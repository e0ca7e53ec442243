"""WebDataset's samples: files that share a name up to its first dot, such as `KEY.jpg`, `KEY.cls` and `KEY.json`."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from diptych.configs.errors import UserError, suggest
from diptych.data.decoding.formats import suffix_of
from diptych.data.sources.index import Index
from diptych.data.sources.options import Options
from diptych.data.sources.tables.cells import NO_LABEL, as_text
from diptych.data.sources.tables.class_columns import flag_value
from diptych.data.sources.tables.header import SPLIT_HEADERS
from diptych.data.sources.tables.identities import find_group_column, names_identity
from diptych.data.sources.tables.text import decode_text
from diptych.data.sources.values.labels import Flags
from diptych.data.sources.words import is_image_name, is_mask_name, words_of

MAX_SIDECAR = 1 << 20  # bytes
LABEL_KEYS = ("cls", "label", "class", "labels")
_NO_PICTURES = {"depth", "disparity", "normal", "normals", "flow", "output", "target"}


class Sample(NamedTuple):
    """What is known of one image."""

    label: str | Flags
    group: str
    split: str  # in lower case
    shared_key: str  # if the sample has several pictures, as `0.left.jpg` and `0.right.jpg`
    is_companion: bool  # it only goes with the sample's picture, as `0.depth.png` goes with `0.jpg`


class Sidecars:
    """The fields of one archive's samples at a time."""

    def __init__(self, options: Options) -> None:
        self.encoding = options.encoding
        self.columns = [("--label_column", column) for column in options.label_columns]
        self.columns += [("--group_column", column) for column in filter(None, [options.named_group_column])]
        self.label_keys = tuple(column.lower() for column in options.label_columns) or LABEL_KEYS
        self.has_flags = len(options.label_columns) > 1  # a field of 0 or 1 for each label
        self.group_key = (options.named_group_column or "").lower()
        self.finds_groups, self.group_may_be_label = not options.group_column, False
        self.suffixes = {"json", *LABEL_KEYS, *SPLIT_HEADERS, *(column.lower() for _, column in self.columns)}
        self.fields: dict[str, dict[str, str]] = {}  # by the file's name without its last ending
        self.known_fields: set[str] = set()

    def wants(self, name: str, size: int) -> bool:
        suffix = suffix_of(name)
        is_field = suffix in self.suffixes or _endings(name) in self.suffixes or names_identity(suffix)
        return is_field and size < MAX_SIDECAR

    def add(self, archive: str, name: str, content: bytes) -> None:
        """Raises ValueError if a JSON file is damaged."""
        if suffix_of(name) == "json":
            fields = _json_fields(content)
        else:
            text = as_text(decode_text(f"{archive}/{name}", content, self.encoding))
            names = {suffix_of(name)} | ({_endings(name)} & self.suffixes)
            fields = dict.fromkeys(names, text) if text else {}
        self.fields.setdefault(_stem(name), {}).update(fields)
        self.known_fields.update(fields)

    def find_group_key(self) -> None:
        """A field that was found in one archive holds for the others."""
        if self.finds_groups and not self.group_key:
            keys = sorted(self.known_fields.difference(self.label_keys))
            found = find_group_column(keys, lambda at: (fields.get(keys[at], "") for fields in self.fields.values()))
            if found is not None:
                self.group_key, self.group_may_be_label = keys[found], not names_identity(keys[found])

    def samples(self, images: Sequence[str]) -> Iterator[Sample]:
        """Outside WebDataset, names have dots too: `a.1.cls` beside `a.1.jpg` is about that image alone."""
        own_names = {*images, *map(_stem, images)}
        shared: dict[str, dict[str, str]] = defaultdict(dict)
        for stem, fields in self.fields.items():
            if stem == _key(stem) or not (stem in own_names or re.search(r"\d", _endings(stem))):
                shared[_key(stem)] |= fields

        def own_fields(image: str) -> dict[str, str]:
            return self.fields.get(image) or ({} if _stem(image) == _key(image) else self.fields.get(_stem(image), {}))

        members = defaultdict(list)
        for image in images:
            if self.label_in(shared.get(_key(image), {})) and not self.label_in(own_fields(image)):
                members[_key(image)].append(image)
        pictures = {key: _pictures(own) for key, own in members.items()}
        companions = {image for key, own in members.items() for image in own if image not in pictures[key]}
        split_key = self.split_key
        for image in images:
            key = _key(image)
            fields = shared.get(key, {}) | own_fields(image)
            has_several = self.finds_groups and len(pictures.get(key, ())) > 1
            group, split = fields.get(self.group_key, ""), fields.get(split_key, "").lower()
            yield Sample(self.label_in(fields), group, split, key * has_several, image in companions)

    @property
    def split_key(self) -> str:
        return next((name for name in SPLIT_HEADERS if name in self.known_fields and name not in self.label_keys), "")

    def label_in(self, fields: dict[str, str]) -> str | Flags:
        if not self.has_flags:
            return next((fields[name] for name in self.label_keys if name in fields), "")
        filled = {name: fields[name] for name in self.label_keys if fields.get(name, "").lower() not in NO_LABEL}
        for name, text in filled.items():
            if flag_value(text) not in (0, 1):
                raise UserError(f"A sample has '{text}' as its '{name}'. Several fields of labels must hold 0 or 1.")
        return {name: flag_value(text) == 1 for name, text in filled.items()}

    def check_columns(self) -> None:
        for flag, column in self.columns:
            if self.known_fields and column.lower() not in self.known_fields:
                raise UserError(f"{flag} {column}: the shards have no such field. {suggest(column, self.known_fields)}")


def drop_companions(index: Index, options: Options) -> None:
    """Those that the layout rules have not taken for masks, unless --include has chosen the files."""
    is_companion = index.arrays.pop("companions", np.zeros(0)) > 0
    if is_companion.any() and not (options.include or is_companion.all()):
        reason = "that only go with a sample's picture (--include '*' reads them as images)"
        index.leave_out(int(is_companion.sum()), "file", reason, index.name(int(is_companion.argmax())))
        index.keep(~is_companion)


def _pictures(images: list[str]) -> set[str]:
    """Of one sample: `0.jpg`, else such as `0.rgb.png`, else all that are no depth maps, masks or the like."""
    fields = {image: _stem(image)[len(_key(image)) + 1 :] for image in images}
    others = {
        image for image, name in fields.items() if is_mask_name(name) or _NO_PICTURES.intersection(words_of(name))
    }
    bare = {image for image, name in fields.items() if not name}
    named = {image for image, name in fields.items() if is_image_name(name)}
    return bare or named - others or set(images) - others or set(images)


def _key(name: str) -> str:
    folder, slash, base = name.rpartition("/")
    return folder + slash + base.partition(".")[0]


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if name != _key(name) else name


def _endings(name: str) -> str:
    """The name of a file's field, such as `cls` or `output.cls`."""
    return name[len(_key(name)) + 1 :].lower()


def _json_fields(content: bytes) -> dict[str, str]:
    try:
        record = json.loads(content)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    items = record.items() if isinstance(record, dict) else ()
    texts = {key.lower(): as_text(value) for key, value in items}
    return {key: text for key, text in texts.items() if text.strip("|")}
