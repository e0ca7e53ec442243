"""How the first release read folders, shards and lists. A run that was started then resumes on these rules, so that
it keeps its images, their order, labels and splits. Nothing here may change what it gives."""

import itertools
import os
import re
from collections.abc import Callable, Sequence

import numpy as np

from diptych.configs.errors import UserError
from diptych.data.decoding.formats import ADDED_IN_RULES_2, suffix_of
from diptych.data.sources.containers.archives import describe_damage, is_cluttered
from diptych.data.sources.containers.folders import Entries, Walk, relative_name
from diptych.data.sources.containers.kinds import FORMATS, IMAGE, TAR_SUFFIXES, Formats
from diptych.data.sources.containers.listing import OUTPUT_MARKER
from diptych.data.sources.containers.members import Member, Unsupported, read_member, tar_members
from diptych.data.sources.containers.sidecars import Sidecars
from diptych.data.sources.index import TEST, TRAIN, VAL, Index, IndexBuilder, stamp
from diptych.data.sources.layout.splits import settle_sides
from diptych.data.sources.scans.options import Options
from diptych.data.sources.tables.cells import Sides
from diptych.data.sources.tables.columns import LABEL_HEADERS, Columns
from diptych.data.sources.tables.lists import add_rows, start_list
from diptych.data.sources.tables.locating import find_base
from diptych.data.sources.tables.rows import Table, read_table_file

FORMATS_1 = Formats(
    set(FORMATS.image_suffixes) - ADDED_IN_RULES_2.keys(),
    {**FORMATS.foreign_suffixes, **ADDED_IN_RULES_2},
    set(FORMATS.supported) - set(ADDED_IN_RULES_2.values()),
)
_TRAIN_NAMES = ("train", "training")
_VAL_NAMES = ("val", "valid", "validation")
_SPLITS = dict.fromkeys(_TRAIN_NAMES, TRAIN) | dict.fromkeys(_VAL_NAMES, VAL) | {"test": TEST}


def kind_of_path(path: str) -> str:
    if os.path.isdir(path):
        return "tree"
    if suffix_of(path) in TAR_SUFFIXES:
        return "archives"
    return "files" if FORMATS_1.kind_of_file(path) else "list"


def scan(kind: str, paths: Sequence[str], options: Options) -> Index:
    if kind == "list":
        return _scan_list(paths[0], options)
    if kind == "tree":
        return _scan_folder(paths[0], options)
    root = os.path.commonpath([os.path.dirname(path) for path in paths])
    if kind == "archives":
        return _scan_shards(root, paths, options)
    builder = IndexBuilder("files", root)
    for path in paths:
        name = relative_name(path, root)
        builder.add(name, stamp(path)[0], name.partition("/")[0] if "/" in name else None, TRAIN)
    return builder.finish()


def _scan_folder(root: str, options: Options) -> Index:
    walk = _Walk(root)
    for start, side in walk.find_splits():
        walk.add_tree(start, side)
    index = walk.builder.finish()
    usable = [path for path in walk.bundles if path.lower().endswith(".tar")]
    if (walk.bundles and not len(index)) or len(usable) > len(index):
        shards = _scan_shards(root, usable or walk.bundles, options)
        shards.also_watch(index)
        return shards
    return index


class _Walk(Walk):
    formats = FORMATS_1
    output_names = (OUTPUT_MARKER, "checkpoint.pth", "pretrain_log.txt", "stdout_backup.txt", "eval_results.txt")

    def __init__(self, root: str) -> None:
        super().__init__(root)
        self.listed: dict[str, Entries] = {}

    def is_bundle(self, name: str) -> bool:
        return suffix_of(name) in TAR_SUFFIXES

    def is_ours(self, names: set[str]) -> bool:
        return bool(names)

    def scope(self, folder: str) -> int:
        return 0

    def label(self, folder: str, start: str) -> str | None:
        return folder[len(start) :].partition("/")[0] or None

    def entries(self, folder: str) -> Entries:
        if folder not in self.listed:
            self.listed[folder] = super().entries(folder)
        return self.listed[folder]

    def holds_images(self, folder: str, depth: int = 8) -> bool:
        files, folders, _ = self.entries(folder)
        if any(suffix_of(name) in TAR_SUFFIXES or FORMATS_1.kind_of_file(self.root + folder + name) for name in files):
            return True
        return depth > 0 and any(self.holds_images(f"{folder}{name}/", depth - 1) for name in folders)

    def has_loose_images(self, folder: str) -> bool:
        return any(FORMATS_1.kind_of_file(self.root + folder + name) == IMAGE for name in self.entries(folder).files)

    def find_splits(self, top: str = "") -> list[tuple[str, int]]:
        names, loose = self.entries(top).folders, self.has_loose_images(top)
        filled = (name for name in names if self.holds_images(f"{top}{name}/"))
        folders = list(filled if any(name.lower() in _TRAIN_NAMES for name in names) else itertools.islice(filled, 2))
        if train := [name for name in folders if name.lower() in _TRAIN_NAMES]:
            val = [name for name in folders if name.lower() in _VAL_NAMES]
            val = val or [name for name in folders if name.lower() == "test"]
            has_others = loose or len(folders) > len(train)
            if val or not has_others or self.entries(f"{top}{train[0]}/").folders:
                return [(f"{top}{name}/", VAL if name in val else TRAIN) for name in train + val]
        if len(folders) == 1 and not loose and not self.has_loose_images(f"{top}{folders[0]}/"):
            return self.find_splits(f"{top}{folders[0]}/")
        return [(top, TRAIN)]


def _scan_shards(root: str, paths: Sequence[str], options: Options) -> Index:
    builder, sidecars = IndexBuilder("shards", root, ("shards", "offsets")), Sidecars(options)
    builder.meta["shards"] = list(paths)
    for number, path in enumerate(paths):
        builder.watch(path)
        shard = relative_name(path, root)
        shard_is_val = not set(re.split(r"[^a-z]+", shard.lower())).isdisjoint(_VAL_NAMES)
        for name, offset, size, *_ in _read_shard(path, shard, sidecars, builder):
            folders = name.split("/")[:-1]
            split = next((at for at, part in enumerate(folders) if part.lower() in _TRAIN_NAMES + _VAL_NAMES), None)
            is_val = shard_is_val or (split is not None and folders[split].lower() in _VAL_NAMES)
            classes = folders[-1:] if split is None else folders[split + 1 :]
            label, group = sidecars.label_and_group(name)
            if label is None and classes and not options.label_column:
                label = classes[0]
            builder.add(f"{shard}/{name}", size, label, is_val, group, shards=number, offsets=offset)
    sidecars.check_columns()
    return builder.finish()


def _read_shard(path: str, shard: str, sidecars: Sidecars, builder: IndexBuilder) -> list[Member]:
    images = []
    sidecars.fields.clear()
    try:
        with open(path, "rb") as file:
            for member in tar_members(file, 0, os.fstat(file.fileno()).st_size):
                suffix = suffix_of(member.name)
                if is_cluttered(member.name):
                    continue
                if suffix in FORMATS_1.image_suffixes:
                    images.append(member)
                elif suffix in FORMATS_1.foreign_suffixes:
                    builder.add_foreign(f"{shard}/{member.name}", FORMATS_1.foreign_suffixes[suffix])
                elif sidecars.wants(suffix, member.size):
                    sidecars.add(member.name, suffix, read_member(file, member, member.size))
    except Unsupported as error:
        raise UserError(f"{path} {error}") from None
    except (OSError, ValueError) as error:
        builder.note(describe_damage(path, error, len(images)))
    return images


def _scan_list(path: str, options: Options) -> Index:
    builder = start_list(path)
    table = _Table(path, read_table_file(path))
    columns = _Columns(table, FORMATS_1.has_ending, options, Sides(_SPLITS, loosely=False))
    index = add_rows(builder, columns, find_base(path, columns.sampled_paths()), FORMATS_1)
    kept = np.ones(len(index), bool)
    settle_sides(index, index.arrays["is_val"], kept)
    index.keep(kept)
    return index


class _Table(Table):
    def later_lines(self, start: int, is_key: Callable[[str], bool]) -> list[str]:
        return []


class _Columns(Columns):
    def choose_header(self, nearest_first: list[list[str]]) -> list[str]:
        return nearest_first[0] if nearest_first else []

    def look_further(self) -> None:
        """Only the first rows counted."""

    def find_images(self) -> tuple[int, int | None, set[int]]:
        counts = [sum(map(self.is_key, cells)) for cells in self.values]
        return counts.index(max(counts)), None, {column for column, count in enumerate(counts) if count}

    def find_split(self) -> int | None:
        return self.find_column_of_split_words()

    def find_label(self) -> int | None:
        named = self.named(LABEL_HEADERS)
        return super().find_label() if named is None else named
