"""Writing a file whole or not at all, and appending to one."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from diptych.configs.errors import UserError

PARTIAL = ".partial"
_UNDECODED_BYTE = "[\udc80-\udcff]"  # how Python holds a byte of a path that is not UTF-8


@contextlib.contextmanager
def atomic_write(path: str | Path, previous: Path | None = None) -> Iterator[BinaryIO]:
    """Write beside `path`, sync, then take its name. What had that name moves to `previous`, if given."""
    path = Path(path)
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if previous and path.exists():
            _keep_as(path, previous)
        os.replace(partial, path)
        _sync_folder(path.parent)
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save hides a failed write
        if not isinstance(cause, OSError):
            raise
        raise write_error(path, cause) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def append_text(path: Path, text: str) -> None:
    """The text starts on a line of its own, also after one that a kill cut short."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            cut_short = file.read(1) not in (b"", b"\n")
            file.write(b"\n" * cut_short + text.encode(errors="backslashreplace"))
    except OSError as error:
        raise write_error(path, error) from None


def writable_folder(folder: str | Path) -> Path:
    """The nearest folder that exists at or above `folder`. Nothing is created until there are results to write."""
    found = next(path for path in (Path(folder).absolute(), *Path(folder).absolute().parents) if os.path.lexists(path))
    if not found.is_dir():
        raise UserError(f"Cannot write in {folder}: {found} is not a folder. Choose another.")
    if not os.access(found, os.W_OK):
        raise UserError(f"Cannot write in {folder}: Permission denied, or {found} is read-only. Choose another.")
    return found


def write_error(path: str | Path, error: OSError) -> UserError:
    return UserError(
        f"Cannot write {path}: {error.strerror or error}. What was saved before is whole. "
        "Free some space or choose a folder that can be written, then run the command again."
    )


@contextlib.contextmanager
def explaining_odd_paths(paths: Iterable[str]) -> Iterator[None]:
    """A path on Linux may be any bytes. Libraries in C++ and Rust take only UTF-8, and each fails in its own way."""
    try:
        yield
    except Exception as error:
        odd = [path for path in map(os.path.abspath, paths) if re.search(_UNDECODED_BYTE, path)]
        is_about_text = isinstance(error, UnicodeError) or re.search("UTF-8|incompatible .* arguments", str(error))
        if isinstance(error, UserError) or not (odd and is_about_text):
            raise
        shown = os.fsencode(odd[0]).decode(errors="backslashreplace")
        raise UserError(
            f"The path {shown} is not UTF-8, and a library that this command needs cannot use such a path. "
            "Rename it, or choose another."
        ) from error


def remove_partial_files(folder: Path) -> None:
    """Clear what a killed writer left."""
    for path in folder.glob(f".*{PARTIAL}"):
        path.unlink()


def _keep_as(path: Path, other: Path) -> None:
    """By a hard link where the file system has them, so that `path` never goes missing."""
    other.unlink(missing_ok=True)
    try:
        os.link(path, other)
    except OSError:
        os.replace(path, other)


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
