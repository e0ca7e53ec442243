"""The files inside a tar or zip archive, each with its place, so that it can later be read without the others."""

import contextlib
import io
import os
import re
import struct
import tarfile
import zipfile
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

BLOCK = tarfile.BLOCKSIZE
MAX_NAME = 1 << 20  # bytes in the record that holds a long name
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


class Unsupported(Exception):
    """An archive that is whole, but cannot be read in place. The message follows the archive's name."""


def is_zip(head: bytes) -> bool:
    return head.startswith((b"PK\3\4", b"PK\5\6")) and head[257:262] != b"ustar"


def tar_members(file: BinaryIO, start: int, end: int) -> Iterator[Member]:
    """Raises ValueError where the archive is damaged. tarfile takes several times as long over a header, and ends a
    damaged archive without a word."""
    if start == end:
        raise ValueError("it is empty")
    file.seek(start)
    head = file.read(BLOCK)
    if head.startswith(_COMPRESSED) and head[257:262] != b"ustar":
        raise Unsupported("is compressed, so its images cannot be reached by offset. Decompress it first.")
    at, long_name = start, None
    places: dict[bytes, tuple[int, int]] = {}
    while at < end:
        file.seek(at)
        header = file.read(BLOCK)
        at += BLOCK
        if not header:
            break
        if not header.strip(b"\0"):  # padding; archives joined with `cat` go on after it
            continue
        size = _size_in_header(header)
        if size is None:
            raise ValueError(f"no tar header at byte {at - BLOCK:,}")
        kind = header[156:157]
        if kind == tarfile.GNUTYPE_LONGNAME:
            long_name = file.read(min(size, MAX_NAME)).partition(b"\0")[0]
        elif kind == tarfile.XHDTYPE:
            records = file.read(min(size, MAX_NAME))
            if path := re.search(rb"(?:^|\n)\d+ path=([^\n\0]*)\n", records):
                long_name = path[1]
        elif kind != tarfile.GNUTYPE_LONGLINK:
            prefix = header[345:500].partition(b"\0")[0] if header[257:263] == b"ustar\0" else b""
            name = long_name or prefix + b"/" * bool(prefix) + header[:100].partition(b"\0")[0]
            long_name = None
            if kind in (tarfile.REGTYPE, tarfile.AREGTYPE):
                places[name] = at, size
            place = places.get(header[157:257].partition(b"\0")[0] if kind == tarfile.LNKTYPE else name)
            if place:  # a hard link names an earlier member
                yield Member(os.fsdecode(name).removeprefix("./").lstrip("/"), *place)
        at += size + -size % BLOCK
    if at != end:
        raise ValueError("it ends inside a file")


def _size_in_header(header: bytes) -> int | None:
    try:
        size = int(header[124:136].strip(b"\0 ") or b"0", 8)
        intact = int(header[148:156].strip(b"\0 "), 8) == sum(header) - sum(header[148:156]) + 8 * ord(" ")
    except ValueError:
        return None
    return size if intact and len(header) == BLOCK and size >= 0 else None


def zip_members(file: BinaryIO, start: int, end: int) -> Iterator[Member]:
    """Raises ValueError where the archive is damaged."""
    try:
        with zipfile.ZipFile(_Span(file, start, end)) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, struct.error, OverflowError) as error:
        raise ValueError(f"its table of contents is unreadable: {error}") from None
    for entry in entries:
        name = _zip_name(entry)
        if not name or name.endswith("/") or (entry.external_attr >> 28) == 0o12:  # a folder, or a link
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
        yield Member(name, offset, entry.file_size, entry.compress_type, entry.compress_size, entry.CRC)


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """Windows tools write backslashes, and those of macOS and Linux write UTF-8 without saying so."""
    name = entry.filename
    if not entry.flag_bits & _UTF8_FLAG and not name.isascii():
        with contextlib.suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/").removeprefix("./").lstrip("/")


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
    """A part of a file as a file of its own, for a zip that lies inside another archive."""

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
