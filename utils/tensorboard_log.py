"""TensorBoard, from the master alone."""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diptych import dist

log = logging.getLogger("diptych")


class TensorboardLogger:
    """Tags are prefixed by `phase`. What an earlier launch logged after `resumed_step` is hidden."""

    def __init__(self, folder: Path, phase: str, every: int = 1, resumed_step: int = 0) -> None:
        self.phase, self.every, self.step = phase, every, resumed_step
        self.writer: Any = None
        if dist.is_master():
            from torch.utils.tensorboard import SummaryWriter  # slow, and most commands do without

            try:
                self.writer = SummaryWriter(str(folder), purge_step=resumed_step + 1 if resumed_step else None)
            except OSError as error:
                log.warning(f"TensorBoard cannot write in {folder} ({error}). The run goes on without it.")
            except UnicodeError:
                log.warning(
                    f"TensorBoard cannot write in {folder}, since that path is not UTF-8. The run goes on without it. "
                    "To have it, give --tb_lg_dir."
                )

    def set_step(self, step: int) -> None:
        self.step = step

    def update(self, head: str = "train", *, per_step: bool = True, **values: float | None) -> None:
        """Values that come at every step are kept only at every `every`-th."""
        if not per_step or self.step % self.every == 0:
            for name, value in values.items():
                if value is not None:
                    self._call("add_scalar", f"{self.phase}_{head}/{name}", value, self.step)

    def log_distribution(self, name: str, values: Tensor) -> None:
        if self.writer and len(finite := values.detach()[values.isfinite()]):
            self._call("add_histogram", f"{self.phase}_distribution/{name}", finite.float().cpu(), self.step, bins=64)

    def log_image(self, name: str, images_bchw: Tensor) -> None:
        """Side by side. They are uint8, or floats in 0-1."""
        self._call("add_image", f"{self.phase}_image/{name}", torch.cat(list(images_bchw), 2), self.step)

    def close(self) -> None:
        self._call("close")
        self.writer = None

    def _call(self, method: str, *arguments: Any, **options: Any) -> None:
        try:
            if self.writer:
                getattr(self.writer, method)(*arguments, **options)
        except OSError as error:
            log.warning(f"TensorBoard cannot write ({error}). The run goes on without it.")
            self.writer = None
