"""The run folder: who may write in it, and its files."""

import contextlib
import json
import logging
import os
import secrets
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import yaml

from diptych import dist
from diptych.configs.arguments import SETTINGS_VERSION
from diptych.configs.errors import UserError
from diptych.configs.schema import Config
from diptych.data.sources.index import stamp
from diptych.engine.run.checkpoint import NEWEST, PREVIOUS, read_newest, save_checkpoint
from diptych.utils.files import PARTIAL, atomic_write, remove_partial_files, write_error

log = logging.getLogger("diptych")

Row = dict[str, Any]
LOCK_SECONDS = 5.0  # a launch that was just told to stop may still be saving


class RunFolder:
    """The master writes. So does the first rank of a node that cannot see the master's folder, in its own copy.

    All but `append`, `add_row` and `close` is collective.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.writes, self.claimed = path, False, False
        self.lock: filelock.BaseFileLock | None = None
        self.newest_is_whole = True
        self.step: int | None = None  # of the checkpoint that was read
        self.stamp = self._stamp()

    def read_checkpoint(self) -> dict[str, Any] | None:
        """The furthest checkpoint on any node."""
        self.stamp = self._stamp()
        found = dist.together(lambda: self._read() if dist.is_local_master() else None)
        steps = dist.gather_object(found.get("step", 0) if found else -1)
        self.step = max(steps)
        return dist.broadcast_object(found, steps.index(self.step))

    def holds(self, state: dict[str, Any]) -> bool:
        return self.step == state["step"]

    def _read(self) -> dict[str, Any] | None:
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise UserError(f"--exp_dir {self.path} is not a folder. Choose another.")
        try:
            found = read_newest(self.path)
        except OSError as error:
            raise UserError(f"Cannot read --exp_dir {self.path}: {error.strerror}. Choose another.") from None
        if found:
            self.newest_is_whole = found[1].name == NEWEST
            return found[0]
        if kept := [name for name in ("encoder.pth", "best.pth", "last.pth") if (self.path / name).exists()]:
            raise UserError(
                f"{self.path} holds {kept[0]} but no checkpoint, and a new run would overwrite it. "
                "Choose another --exp_dir, or remove that file."
            )
        return None

    def _stamp(self) -> tuple[int, ...]:
        return stamp(str(self.path / NEWEST))

    def claim(self) -> bool:
        """Lock the folder for this launch. True if its checkpoint has changed since it was read."""
        if self.claimed:
            return False
        self._elect_writers()
        self.write(self._lock)
        self.claimed = True
        return any(dist.gather_object(self.writes and self.stamp != self._stamp()))

    def _elect_writers(self) -> None:
        """Each node leaves a mark, and writes if it sees none from a lower rank."""
        token = dist.broadcast_object(secrets.token_hex(4))
        marks = [self.path / f".{token}-{rank}{PARTIAL}" for rank in range(dist.get_rank() + 1)]

        def leave_mark() -> None:
            if dist.is_local_master():
                with self._writing(self.path):
                    self.path.mkdir(parents=True, exist_ok=True)
                    marks[-1].touch()

        dist.together(leave_mark)
        self.writes = dist.is_local_master() and not any(mark.exists() for mark in marks[:-1])
        dist.barrier()
        marks[-1].unlink(missing_ok=True)

    def _lock(self) -> None:
        """The system drops this kind of lock with its process, so a dead run's never blocks."""
        self.lock = filelock.FileLock(self.path / ".lock", timeout=LOCK_SECONDS)
        try:
            self.lock.acquire()
        except filelock.Timeout:
            raise UserError(f"Another run is using {self.path}. Stop it first, or choose another --exp_dir.") from None
        except (NotImplementedError, OSError) as error:
            log.warning(f"{self.path} cannot be locked ({error}), so a second launch into it would go unnoticed.")
        remove_partial_files(self.path)

    def close(self) -> None:
        if self.lock:
            self.lock.release()

    def write(self, work: Callable[[], object]) -> None:
        """Do `work` on the writers. If it fails on one, all ranks stop."""

        def guarded() -> None:
            if self.writes:
                with self._writing(self.path):
                    work()

        dist.together(guarded)

    def write_text(self, name: str, text: str) -> None:
        self.write(lambda: self._replace(name, text.encode(errors="backslashreplace")))

    def write_config(self, config: Config) -> None:
        values = {"format_version": SETTINGS_VERSION} | config.replace(
            resume_from=None, stop_after_steps=None
        ).to_dict()
        self.write_text("config.yaml", yaml.safe_dump(values, sort_keys=False, default_flow_style=None))

    def save_checkpoint(self, state: dict[str, Any], snapshot: bool = False) -> None:
        def save() -> None:
            with open(self.path / "metrics.jsonl", "a") as file:  # no checkpoint may be ahead of the rows
                os.fsync(file.fileno())
            if snapshot:
                save_checkpoint(state, self.path / f"checkpoint-{state['step']:08d}.pth")
            save_checkpoint(state, self.path / NEWEST, keep_previous=self.newest_is_whole)
            self.newest_is_whole = True
            if state["step"] == 0:
                (self.path / PREVIOUS).unlink(missing_ok=True)

        self.write(save)

    def rewind_rows(self, step: int, scores: Sequence[Row]) -> None:
        """Drop the rows that a killed launch logged after its last checkpoint, which itself holds the scores."""

        def rewind() -> None:
            rows, path = [], self.path / "metrics.jsonl"
            for line in path.read_bytes().splitlines() if path.exists() else []:
                with contextlib.suppress(ValueError, KeyError, TypeError):  # a line that the kill cut short
                    row = json.loads(line)
                    if "command" in row or ("loss" in row and row["step"] <= step):
                        rows.append(row)
            rows = sorted([*rows, *scores], key=lambda row: (row.get("step", 0), "command" in row))
            self._replace(path.name, "".join(json.dumps(row) + "\n" for row in rows).encode())

        self.write(rewind)

    def add_row(self, row: Row) -> None:
        self.append("metrics.jsonl", json.dumps(row))

    def append(self, name: str, line: str) -> None:
        if self.writes:
            with self._writing(self.path / name), open(self.path / name, "a", encoding="utf-8") as file:
                file.write(line + "\n")

    def _replace(self, name: str, content: bytes) -> None:
        with atomic_write(self.path / name) as file:
            file.write(content)

    @staticmethod
    @contextlib.contextmanager
    def _writing(path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise write_error(path, error) from None
