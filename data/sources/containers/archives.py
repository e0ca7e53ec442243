"""Listing tar and zip archives, also inside each other. Only headers and label files are read; nothing is extracted."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import BinaryIO

from diptych.configs.errors import UserError
from diptych.data.decoding.formats import is_clutter, suffix_of
from diptych.data.sources.containers import members
from diptych.data.sources.containers.folders import name_order, relative_name
from diptych.data.sources.containers.kinds import FORMATS, HEAD_BYTES, IMAGE, TABLE_SUFFIXES, is_archive
from diptych.data.sources.containers.listing import CLASS_LISTS, METADATA_FILES, OUTPUT_NAMES, Listing, is_output_folder
from diptych.data.sources.containers.members import NOWHERE, STORED, Member, Unsupported, read_member
from diptych.data.sources.containers.sidecars import Sidecars
from diptych.data.sources.index import TRAIN, IndexBuilder
from diptych.data.sources.options import Options
from diptych.data.sources.tables.cells import Labels, Sides

MAX_NESTING = 4  # archives, counting the outermost. ImageNet's download has two
_MAX_COVERS = 2  # so few images beside inner archives are cover pictures
_ZIP_COLUMNS = ("methods", "packed_sizes", "checksums")


def list_archives(root: str, paths: Sequence[str], options: Options) -> Listing:
    """An image is named by its archive's path from `root`, then its path inside."""
    scan = _Scan(root, options)
    for number, path in enumerate(paths):
        scan.builder.watch(path)
        try:
            with open(path, "rb") as file:
                whole = Member(relative_name(path, root), 0, os.fstat(file.fileno()).st_size)
                scan.add_archive(file, number, whole, depth=1)
        except Unsupported as error:
            raise UserError(f"{path} {error}") from None
        except OSError as error:
            scan.builder.note(f"Cannot read {path}: {error.strerror}.")
    if not scan.metadata:  # which may have the column instead
        scan.sidecars.check_columns()
    index = scan.builder.finish()
    index.meta |= {"shards": list(paths), **scan.labels.stated()}
    for note in [*scan.labels.describe(), *scan.sides.describe()]:
        index.note(f"{paths[0]}: {note}")
    if (index.arrays["checksums"] < 0).all():
        for key in _ZIP_COLUMNS:
            del index.arrays[key]
    return Listing(
        index,
        labels_from="the label file beside each image" if index.meta["classes"] else "",
        splits_from=scan.splits_from,
        groups_from=f"the field '{scan.sidecars.group_key}'" if scan.sidecars.group_key else "the samples' keys",
        groups_may_be_labels=scan.sidecars.group_may_be_label,
        containers=scan.containers,
        metadata={name: partial(_read, paths[number], member) for name, (number, member) in scan.metadata.items()},
        other_tables=scan.other_tables,
        class_lists={name: partial(_read, paths[at], member) for name, (at, member) in scan.class_lists.items()},
    )


def is_cluttered(name: str) -> bool:
    return any(is_clutter(part) for part in name.split("/") if part != "..")


def describe_damage(path: str, error: Exception, count: int) -> str:
    reason = getattr(error, "strerror", None) or error
    return f"{path} is damaged or cut short ({reason}); using the {count:,} images before that point."


def _read(path: str, member: Member) -> bytes:
    with open(path, "rb") as file:
        return read_member(file, member, member.size)


class _Scan:
    def __init__(self, root: str, options: Options) -> None:
        self.root, self.encoding = root, options.encoding
        self.builder = IndexBuilder("shards", root, ("shards", "offsets", "companions", *_ZIP_COLUMNS))
        self.sidecars, self.labels, self.sides = Sidecars(options), Labels(), Sides()
        self.splits_from = ""
        self.containers: set[str] = set()
        self.metadata: dict[str, tuple[int, Member]] = {}
        self.other_tables: list[str] = []
        self.class_lists: dict[str, tuple[int, Member]] = {}
        self.entered: set[tuple[int, int]] = set()  # links could otherwise make one inner archive count many times

    def add_archive(self, file: BinaryIO, number: int, archive: Member, depth: int) -> None:
        """`archive` is the whole of `file`, or a member of it; its name is the one from the root."""
        path = os.path.join(self.root, archive.name)
        if depth > MAX_NESTING:
            raise UserError(f"{path}: archives are nested over the limit of {MAX_NESTING} deep. Unpack the outer ones.")
        self.containers.add(archive.name)
        found, damage = self.read_members(file, archive)
        images, inner = [], []
        self.sidecars.fields.clear()
        for member in self.without_our_folders(found, archive.name):
            name, suffix = f"{archive.name}/{member.name}", suffix_of(member.name)
            if name.rpartition("/")[2].lower() in CLASS_LISTS:
                self.class_lists[name] = number, member
            try:
                if member.offset == NOWHERE:
                    self.builder.leave_out(1, "file", "stored as sparse, or as a link out of the archive", name)
                elif suffix in FORMATS.image_suffixes:
                    images.append(member)
                elif is_archive(name):
                    inner.append(member._replace(name=name))
                elif name.rpartition("/")[2] in METADATA_FILES:
                    self.metadata[name] = number, member
                elif self.sidecars.wants(member.name, member.size):
                    self.sidecars.add(path, member.name, read_member(file, member, member.size))
                elif suffix in TABLE_SUFFIXES:
                    self.other_tables.append(name)
                elif (kind := FORMATS.kind(name, partial(read_member, file, member, HEAD_BYTES))) == IMAGE:
                    images.append(member)
                elif kind:
                    self.builder.add_foreign(name, kind)
            except ValueError:
                self.builder.leave_out(1, "file", "damaged in the archive", name)
        self.sidecars.find_group_key()
        samples = list(self.sidecars.samples([member.name for member in images]))
        if self.sides.understands(self.sidecars.split_key, (sample.split for sample in samples)):
            self.splits_from = f"the field '{self.sidecars.split_key}'"
        for member, sample in zip(images, samples):
            place = {
                "shards": number,
                "offsets": member.offset,
                "methods": member.method,
                "companions": sample.is_companion,
            }
            place |= {"packed_sizes": member.packed_size, "checksums": member.checksum}
            label = self.labels.clean(sample.label)
            group = sample.group or (sample.shared_key and f"{archive.name}/{sample.shared_key}")
            side = self.sides.of(sample.split) if self.splits_from else TRAIN
            self.builder.add(f"{archive.name}/{member.name}", member.size, label, side, group, **place)
        if damage:
            self.builder.note(describe_damage(path, damage, len(images)))
        self.add_inner_archives(file, number, archive, inner, len(images), depth)

    def add_inner_archives(
        self, file: BinaryIO, number: int, outer: Member, inner: list[Member], images: int, depth: int
    ) -> None:
        # As in a folder, an archive beside many images is what they were unpacked from.
        if inner and images >= max(len(inner), _MAX_COVERS + 1):
            self.builder.note(
                f"Leaving out {len(inner):,} archives that lie beside images, such as {inner[0].name}. Unpack the "
                "outer archive to use them."
            )
            return
        for member in inner:
            if (number, member.offset) in self.entered:
                continue
            self.entered.add((number, member.offset))
            size = max(0, min(member.size, outer.offset + outer.size - member.offset))
            try:
                if member.method != STORED:
                    raise Unsupported("is compressed inside its archive, so it cannot be read in place. Unpack that.")
                self.add_archive(file, number, member._replace(size=size), depth + 1)
            except Unsupported as error:
                raise UserError(f"{os.path.join(self.root, member.name)} {error}") from None

    def read_members(self, file: BinaryIO, archive: Member) -> tuple[list[Member], Exception | None]:
        """A tar's are in its own order, in which it streams. A zip's are in the order of the unpacked folder."""
        file.seek(archive.offset)
        is_zip = members.is_zip(file.read(members.BLOCK)) or archive.name.lower().endswith(".zip")
        read = partial(members.zip_members, encoding=self.encoding) if is_zip else members.tar_members
        found, damage = list[Member](), None
        try:
            for member in read(file, archive.offset, archive.offset + archive.size):
                found.append(member)
        except (OSError, ValueError) as error:
            damage = error
        found = members.follow_links(found)
        if is_zip:
            found.sort(key=_folder_order)
        return found, damage

    def without_our_folders(self, found: list[Member], archive: str) -> list[Member]:
        signs = defaultdict(set)
        for member in found:
            folder, _, base = member.name.rpartition("/")
            if folder and base in OUTPUT_NAMES:
                signs[f"{folder}/"].add(base)
        ours = tuple(folder for folder, names in signs.items() if is_output_folder(names))
        for folder in ours:
            self.builder.leave_out(1, "folder", "written by Diptych", f"{archive}/{folder}")
        return [member for member in found if not member.name.startswith(ours) and not is_cluttered(member.name)]


def _folder_order(member: Member) -> tuple[str, ...]:
    folder, _, base = member.name.rpartition("/")
    return *name_order(folder.replace("/", "\0")), *name_order(base)
