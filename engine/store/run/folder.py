"""The run folder: who may write in it, and its checkpoints."""

import contextlib
import logging
import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from diptych import dist
from diptych.configs.errors import UserError
from diptych.data.sources.index import stamp
from diptych.engine.store.run import metrics
from diptych.engine.store.run.checkpoint import NEWEST, PREVIOUS, Checkpoint, read_newest, save_checkpoint
from diptych.utils.files import PARTIAL, atomic_write, remove_partial_files, write_error

log = logging.getLogger("diptych")

LOCK_SECONDS = 5.0  # a launch that was just told to stop may still be saving


class RunFolder:
    """The master writes. So does the first rank of a node that cannot see the master's folder, in its own copy.

    All but `holds` and `close` is collective.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.writes = False  # whether this rank does
        self.locked = False
        self.file_lock: filelock.BaseFileLock | None = None
        self.newest_is_whole = True
        self.step: int | None = None  # of the checkpoint that was read
        self.stamp = self._stamp()

    def read_checkpoint(self) -> Checkpoint | None:
        """The furthest checkpoint on any node."""
        self.stamp = self._stamp()
        found = dist.together(lambda: self._read() if dist.is_local_master() else None)
        steps = dist.gather_object(found.step if found else -1)
        self.step = max(steps)
        return dist.broadcast_object(found, steps.index(self.step))

    def holds(self, checkpoint: Checkpoint) -> bool:
        """False for a checkpoint that came from elsewhere, by --resume_from."""
        return self.step == checkpoint.step

    def _read(self) -> Checkpoint | None:
        if os.path.lexists(self.path) and not self.path.is_dir():
            raise UserError(f"--exp_dir {self.path} is not a folder. Choose another.")
        try:
            found = read_newest(self.path)
        except OSError as error:
            raise UserError(f"Cannot read --exp_dir {self.path}: {error.strerror}. Choose another.") from None
        if found:
            self.newest_is_whole = found[1].name == NEWEST
            return found[0]
        return None

    def _stamp(self) -> tuple[int, ...]:
        return stamp(str(self.path / NEWEST))

    def lock(self) -> None:
        """Keep other launches out until `close`. This creates the folder."""
        if not self.locked:
            self._elect_writers()
            self.write(self._lock)
            self.locked = True

    def has_changed(self) -> bool:
        """Whether another launch has saved since the checkpoint was read."""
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
        self.file_lock = filelock.FileLock(self.path / ".lock", timeout=LOCK_SECONDS)
        try:
            self.file_lock.acquire()
        except filelock.Timeout:
            raise UserError(f"Another run is using {self.path}. Stop it first, or choose another --exp_dir.") from None
        except (NotImplementedError, OSError) as error:
            log.warning(f"{self.path} cannot be locked ({error}), so a second launch into it would go unnoticed.")
        remove_partial_files(self.path)

    def close(self) -> None:
        if self.file_lock:
            self.file_lock.release()

    def write(self, work: Callable[[], object]) -> None:
        """Do `work` on the writers. If it fails on one, all ranks stop."""

        def guarded() -> None:
            if self.writes:
                with self._writing(self.path):
                    work()

        dist.together(guarded)

    def write_text(self, name: str, text: str) -> None:
        def replace() -> None:
            with atomic_write(self.path / name) as file:
                file.write(text.encode(errors="backslashreplace"))

        self.write(replace)

    def save_checkpoint(self, checkpoint: Checkpoint, snapshot: bool = False) -> None:
        def save() -> None:
            metrics.sync(self.path)  # no checkpoint may be ahead of the rows
            if snapshot:
                save_checkpoint(checkpoint.to_dict(), self.path / f"checkpoint-{checkpoint.step:08d}.pth")
            save_checkpoint(checkpoint.to_dict(), self.path / NEWEST, keep_previous=self.newest_is_whole)
            self.newest_is_whole = True
            if checkpoint.step == 0:
                (self.path / PREVIOUS).unlink(missing_ok=True)

        self.write(save)

    @staticmethod
    @contextlib.contextmanager
    def _writing(path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise write_error(path, error) from None
