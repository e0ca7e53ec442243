"""--profile: a trace of a few steps."""

import contextlib
import logging
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from diptych import dist
from diptych.utils.files import atomic_write

log = logging.getLogger("diptych")


@contextlib.contextmanager
def tracing(path: Path, enabled: bool) -> Iterator[Any]:
    """Call `step()` on the result after each step. The master traces this launch's third to fifth."""
    if not (enabled and dist.is_master()):
        yield SimpleNamespace(step=lambda: None)
        return

    def write(profiler: torch.profiler.profile) -> None:
        with tempfile.TemporaryDirectory() as folder:  # the profiler takes only paths that are UTF-8
            trace = Path(folder, "trace.json")
            profiler.export_chrome_trace(str(trace))
            with trace.open("rb") as written, atomic_write(path) as file:
                shutil.copyfileobj(written, file)
        order = "self_device_time_total" if dist.get_device().type == "cuda" else "self_cpu_time_total"
        table = profiler.key_averages().table(sort_by=order, row_limit=15, max_name_column_width=40)
        log.info(f"Wrote {path}; open it in Perfetto or chrome://tracing.\n{table}")

    warnings.filterwarnings("ignore", message=".*Profiler clears events")  # there is only one cycle
    schedule = torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=write) as profiler:
        yield profiler
