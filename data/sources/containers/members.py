"""The files inside a tar or zip archive, each with its place, so that it can later be read without the others."""

import bisect
import contextlib
import io
import itertools
import os
import posixpath
import stat
import struct
import tarfile
import zipfile
from collections.abc import Generator, Iterator
from typing import BinaryIO, NamedTuple

BLOCK = tarfile.BLOCKSIZE
NOWHERE = -1  # the offset of a member whose content cannot be read in place
_MAX_LINKS, _MAX_LINK_GROWTH = 4, 100  # in a chain, and by how much they may multiply the members
_MAX_LINK_BYTES = 4096
MAX_UNPACKED = 2 << 30  # bytes in one compressed member of a zip, which must be unpacked in memory
STORED = zipfile.ZIP_STORED
_ZIP_METHODS = (STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # a zip member's signature, and the lengths of its name and extra field
_UTF8_FLAG, _ENCRYPTED_FLAG = 0x800, 0x1
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


class Member(NamedTuple):
    name: str
    offset: int  # of its content, in the outermost file
    size: int
    method: int = STORED  # these three are for zip
    packed_size: int = 0
    checksum: int = -1
    link: str = ""  # where a symbolic link leads


class Unsupported(Exception):
    """An archive that is whole, but cannot be read in place. The message follows the archive's name."""


def is_zip(head: bytes) -> bool:
    return head.startswith((b"PK\3\4", b"PK\5\6")) and head[257:262] != b"ustar"


def tar_members(file: BinaryIO, start: int, end: int) -> Iterator[Member]:
    """Raises ValueError where the archive is damaged."""
    if start == end:
        raise ValueError("it is empty")
    file.seek(start)
    head = file.read(BLOCK)
    if head.startswith(_COMPRESSED) and head[257:262] != b"ustar":
        raise Unsupported("is compressed, so its images cannot be reached by offset. Decompress it first.")
    # tarfile ends without a word at padding or at a damaged header. Archives joined with `cat` go on after padding.
    at = start
    while at < end:
        file.seek(at)
        if file.read(min(BLOCK, end - at)).strip(b"\0"):
            at = yield from _members_of_one_tar(file, at, end)
        else:
            at += BLOCK


def _members_of_one_tar(file: BinaryIO, start: int, end: int) -> Generator[Member, None, int]:
    """Returns where it ends."""
    files: dict[str, Member] = {}
    at = start
    try:
        archive = tarfile.TarFile(fileobj=_Span(file, start, end))
        while (entry := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]
            if entry.size < 0 or start + archive.offset <= at:
                raise tarfile.ReadError("a size is negative")
            at, name = start + archive.offset, _tidy(entry.name)
            if entry.issym():
                yield Member(name, NOWHERE, 0, link=entry.linkname)
            elif entry.islnk():  # a hard link names an earlier member
                yield files.get(_tidy(entry.linkname), Member(name, NOWHERE, 0))._replace(name=name)
            elif entry.issparse():
                yield Member(name, NOWHERE, 0)
            elif entry.isreg():
                files[name] = Member(name, start + entry.offset_data, min(entry.size, end - start))
                yield files[name]
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError) as error:
        raise ValueError("it ends inside a file" if at > end else f"{error} at byte {at:,}") from None
    if at == start:
        raise ValueError(f"no tar header at byte {at:,}")
    return at


def _tidy(name: str) -> str:
    return name.partition("\0")[0].removeprefix("./").lstrip("/")


def follow_links(members: list[Member]) -> list[Member]:
    """A symbolic link becomes what it leads to: a file, or those under a folder. Any other stays NOWHERE."""
    if not any(member.link for member in members):
        return members
    by_name = {member.name: member for member in members}
    names = sorted(by_name)

    def follow(member: Member, name: str, steps: int) -> Iterator[Member]:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(member.name), member.link))
        if not member.link or not steps:
            yield member._replace(name=name)
        elif target in by_name:
            yield from follow(by_name[target], name, steps - 1)
        elif target != "." and not member.name.startswith(f"{target}/"):  # which would be a loop
            inside = names[bisect.bisect_left(names, f"{target}/") : bisect.bisect_left(names, f"{target}0")]
            for inner in inside:
                yield from follow(by_name[inner], name + inner[len(target) :], steps // 2)
            if not inside:
                yield member._replace(name=name)

    limit = _MAX_LINK_GROWTH * len(members)
    found = list(itertools.islice((own for one in members for own in follow(one, one.name, _MAX_LINKS)), limit + 1))
    if len(found) > limit:
        raise Unsupported("has too many links to folders. Unpack it first.")
    return found


def zip_members(file: BinaryIO, start: int, end: int, encoding: str | None) -> Iterator[Member]:
    """Raises ValueError where the archive is damaged."""
    try:
        with zipfile.ZipFile(_Span(file, start, end)) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, struct.error, OverflowError) as error:
        raise ValueError(f"its table of contents is unreadable: {error}") from None
    for entry in entries:
        name = _zip_name(entry, encoding)
        if not name or name.endswith("/"):
            continue
        if entry.flag_bits & _ENCRYPTED_FLAG:
            raise Unsupported("is encrypted. Unpack it first.")
        if entry.compress_type not in _ZIP_METHODS:
            method = zipfile.compressor_names.get(entry.compress_type, entry.compress_type)  # type: ignore[attr-defined]
            raise Unsupported(f"uses the compression method {method}, which Python cannot read. Unpack it first.")
        at = start + entry.header_offset
        if not start <= at <= end - _LOCAL_HEADER.size or max(entry.file_size, entry.compress_size) >= 1 << 62:
            raise ValueError(f"{name} lies outside it")
        file.seek(at)
        signature, *lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        if signature != b"PK\3\4":
            raise ValueError(f"no zip header at byte {at:,}")
        offset = at + _LOCAL_HEADER.size + sum(lengths)
        member = Member(name, offset, entry.file_size, entry.compress_type, entry.compress_size, entry.CRC)
        if stat.S_ISLNK(entry.external_attr >> 16 & 0xFFFF):
            member = Member(name, NOWHERE, 0, link=os.fsdecode(read_member(file, member, _MAX_LINK_BYTES)))
        yield member


def _zip_name(entry: zipfile.ZipInfo, encoding: str | None) -> str:
    """Windows tools write backslashes, and those of macOS and Linux write UTF-8 without saying so."""
    name = entry.filename
    if not entry.flag_bits & _UTF8_FLAG and not name.isascii():
        for other in filter(None, (encoding, "utf-8")):
            with contextlib.suppress(UnicodeError):
                name = entry.filename.encode("cp437").decode(other)
    return _tidy(name.replace("\\", "/"))


def read_member(file: BinaryIO, member: Member, count: int) -> bytes:
    """Up to `count` bytes of its content. Raises ValueError if they are damaged."""
    file.seek(member.offset)
    if member.checksum < 0:
        return file.read(min(count, member.size))
    if min(count, member.size) > MAX_UNPACKED:
        raise ValueError(f"it unpacks to {member.size:,} bytes, over the limit of {MAX_UNPACKED >> 30} GiB")
    entry = zipfile.ZipInfo("this file")
    entry.compress_type, entry.compress_size = member.method, member.packed_size
    entry.file_size, entry.CRC = member.size, member.checksum
    try:
        return zipfile.ZipExtFile(file, "r", entry).read(min(count, member.size))
    except Exception as error:  # each method's library has errors of its own
        raise ValueError(str(error) or "the archive ends inside it") from None


class _Span(io.RawIOBase):
    """A part of a file as a file of its own, for an archive that lies inside another."""

    def __init__(self, file: BinaryIO, start: int, end: int) -> None:
        self.file, self.start, self.size = file, start, end - start
        self.position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self.position, self.size)[whence]
        if position < 0:
            raise OSError("a place before the start of the archive")
        self.position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = max(0, self.size - self.position)
        self.file.seek(self.start + min(self.position, self.size))
        data = self.file.read(left if size < 0 else min(size, left))
        self.position += len(data)
        return data
