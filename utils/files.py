"""Writing a file whole or not at all, never over what someone has just saved, and appending to one."""

import contextlib
import glob
import itertools
import os
import platform
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import psutil

from diptych.configs.errors import UserError

PARTIAL = ".partial"
_UNDECODED_BYTE = "[\udc80-\udcff]"  # how Python holds a byte of a path that is not UTF-8


@dataclass
class _Watched:
    state: tuple[int, ...] | None  # as the command first found it, or last left it
    may_replace: Callable[[Path], bool]  # asked only if someone else has changed it since


_watched: dict[str, _Watched] = {}  # the outputs of the command that is running, by their absolute paths


@contextlib.contextmanager
def watching_outputs() -> Iterator[None]:
    """What `watch` is told inside this block is forgotten at its end."""
    earlier = set(_watched)
    try:
        yield
    finally:
        for path in _watched.keys() - earlier:
            del _watched[path]


def watch(path: Path, may_replace: Callable[[Path], bool]) -> None:
    """Have `put_in_place` look at this output again, since someone may save it while the command runs."""
    _watched.setdefault(os.path.abspath(path), _Watched(_state(path), may_replace))


def put_in_place(written: Path, path: Path) -> None:
    """Rename a whole file. If that would replace what someone has just saved, both are kept, and it is a UserError."""
    watched = _watched.get(os.path.abspath(path))
    if watched and _state(path) not in (None, watched.state) and not watched.may_replace(path):
        others = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
        os.replace(written, other := next(other for other in others if not os.path.lexists(other)))
        raise UserError(
            f"{path} was saved by someone else while this command ran, and is left as it is. "
            f"The command's result is in {other} instead."
        )
    os.replace(written, path)
    if watched:
        watched.state = _state(path)


def _state(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def atomic_write(path: str | Path, previous: Path | None = None) -> Iterator[BinaryIO]:
    """Write beside `path`, sync, then take its name. What had that name moves to `previous`, if given."""
    path = Path(path)
    partial = path.with_name(f"{_partial_prefix(path)}{os.getpid()}{PARTIAL}")  # so two writers never share a file
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if previous and path.exists():
            _keep_as(path, previous)
        put_in_place(partial, path)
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


def remove_partial_files_of(path: Path) -> None:
    """Clear what killed writers of one file left, where other writers may be alive."""
    prefix = _partial_prefix(path)
    with contextlib.suppress(OSError, ValueError):
        for partial in path.parent.glob(f"{glob.escape(prefix)}*{PARTIAL}"):
            if not psutil.pid_exists(int(partial.name.removeprefix(prefix).removesuffix(PARTIAL))):
                partial.unlink()


def _partial_prefix(path: Path) -> str:
    """It names the machine, so that the number of a process can follow."""
    return f".{path.name[:50]}.{platform.node()[:64]}."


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
