"""The console: lines from the master, errors from every rank, each with its time, file and line."""

import contextlib
import logging
import sys
from datetime import datetime, tzinfo
from pathlib import Path

import pytz
from tqdm import tqdm

from diptych import dist
from diptych.configs.errors import UserError, suggest


class Console(logging.Handler):
    """Also appends to the run folder's two backup files, with whatever was said before that folder existed."""

    def __init__(self) -> None:
        super().__init__()
        self.zone: tzinfo | None = None
        self.folder: Path | None = None
        self.waiting: list[tuple[str, str]] = []
        for name in ("diptych", "py.warnings"):
            logger = logging.getLogger(name)
            logger.handlers, logger.propagate = [self], False
            logger.setLevel(logging.INFO)
        logging.captureWarnings(True)

    def set_timezone(self, name: str | None) -> None:
        try:
            self.zone = pytz.timezone(name) if name else None
        except pytz.UnknownTimeZoneError:
            raise UserError(f"There is no time zone '{name}'. {suggest(str(name), pytz.all_timezones)}") from None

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
        try:
            tqdm.write(line.encode(file.encoding or "utf-8", "backslashreplace").decode(file.encoding or "utf-8"), file)
            file.flush()
        except OSError:  # a closed terminal or pipe must not end the run
            pass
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
