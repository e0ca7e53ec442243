"""The console: lines from the master, errors from every rank, each with its time, file and line."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator
from datetime import datetime, tzinfo
from pathlib import Path

import pytz
from tqdm import tqdm

from diptych import dist
from diptych.configs.errors import UserError, suggest


class Console(logging.Handler):
    """Can also append to two backup files, which then get whatever was said before their folder existed."""

    def __init__(self) -> None:
        super().__init__()
        self.zone: tzinfo | None = None
        self.folder: Path | None = None
        self.waiting: list[tuple[str, str]] = []

    def set_timezone(self, name: str | None) -> None:
        self.zone = find_timezone(name)

    def back_up_to(self, folder: Path | None) -> None:
        self.folder = folder
        for stream in ("stdout", "stderr") if folder else ():
            with contextlib.suppress(OSError):
                Path(folder or "", f"{stream}_backup.txt").touch()
        self._back_up()

    def emit(self, record: logging.LogRecord) -> None:
        is_error = record.levelno >= logging.ERROR
        if not (is_error or dist.is_master()):
            return
        stream = "stderr" if record.levelno >= logging.WARNING else "stdout"
        rank = f" on rank {dist.get_rank()}" if is_error and dist.get_world_size() > 1 else ""
        level = f"{record.levelname.capitalize()}{rank}: " if stream == "stderr" else ""
        now = datetime.now().astimezone(self.zone)
        line = f"[{now:%m-%d %H:%M:%S} {record.filename}:{record.lineno}] {level}{self.format(record)}"
        file = getattr(sys, stream)
        if file is not None:
            encoding = getattr(file, "encoding", None) or "utf-8"
            with contextlib.suppress(OSError, ValueError):  # a closed terminal or pipe must not end the run
                tqdm.write(line.encode(encoding, "backslashreplace").decode(encoding), file)
                file.flush()
        self.waiting.append((stream, line))
        self._back_up()

    def _back_up(self) -> None:
        while self.folder and self.waiting:
            stream, line = self.waiting.pop(0)
            try:
                with open(self.folder / f"{stream}_backup.txt", "a", encoding="utf-8", errors="replace") as file:
                    file.write(line + "\n")
            except OSError:  # the next checkpoint reports a full disk
                pass


def find_timezone(name: str | None) -> tzinfo | None:
    try:
        return pytz.timezone(name) if name else None
    except pytz.UnknownTimeZoneError:
        raise UserError(f"There is no time zone '{name}'. {suggest(str(name), pytz.all_timezones)}") from None


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Only errors are said, for a step whose other lines would repeat what is said elsewhere."""
    log = logging.getLogger("diptych")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


@contextlib.contextmanager
def attached_console() -> Iterator[Console]:
    """Send Diptych's log and Python's warnings to the console. Inside another such block, it is the same console."""
    log = logging.getLogger("diptych")
    for handler in log.handlers:
        if isinstance(handler, Console):
            yield handler
            return

    def show_warning(message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: object) -> None:
        log.warning(f"{filename}:{lineno}: {category.__name__}: {message}")

    console = Console()
    level = log.level
    propagate = log.propagate
    log.addHandler(console)
    log.setLevel(level or logging.INFO)  # a level that the user has set stays
    log.propagate = False
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning  # type: ignore[assignment]
            yield console
    finally:
        log.removeHandler(console)
        log.setLevel(level)
        log.propagate = propagate
