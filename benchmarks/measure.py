"""What the benchmarks share: running a command while watching its memory, and naming the hardware."""

import contextlib
import json
import math
import os
import platform
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
MAIN = [sys.executable, str(ROOT / "main.py")]
runpy.run_path(str(ROOT / "checkout.py"))["register_package"]()
os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # or importing lightly asks its server for the latest version


@dataclass(frozen=True)
class Measured:
    output: str
    seconds: float
    memory: list[tuple[float, float]]  # (seconds, megabytes)

    @property
    def peak_mb(self) -> float:
        return max(megabytes for _, megabytes in self.memory)


def tree_megabytes(pid: int) -> float:
    """Proportional set size of a process and its descendants, so that a shared page counts once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                info = process.memory_full_info()
                total += getattr(info, "pss", info.rss)
    return total / 1e6


def allocated_megabytes(pid: int) -> float:
    """The same without mapped files, whose share changes as other programs load the same libraries. Linux only."""
    total = 0
    with contextlib.suppress(psutil.Error, OSError):
        for process in [root := psutil.Process(pid), *root.children(recursive=True)]:
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
            total += sum(1024 * int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
    return total / 1e6


def run(*command: object, every: float = 2.0, limit: float = math.inf, meter: Callable = tree_megabytes) -> Measured:
    """Run a command to its end, or stop it after `limit` seconds, sampling the memory of all its processes."""
    started, memory = time.perf_counter(), []
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([str(word) for word in command], stdout=output, stderr=subprocess.STDOUT)
        while process.poll() is None:
            memory.append((time.perf_counter() - started, meter(process.pid)))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(every)
            if time.perf_counter() - started > limit:
                process.terminate()
        output.seek(0)
        text = output.read()
    if process.returncode and time.perf_counter() - started < limit:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{text}")
    return Measured(text, time.perf_counter() - started, memory)


def hardware() -> str:
    import torch

    name = platform.processor()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    gpu = f"{torch.cuda.get_device_name()}, " if torch.cuda.is_available() else ""
    return f"{gpu}{name}, {os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}"


def training_rows(run_dir: Path | str) -> list[dict]:
    rows = map(json.loads, Path(run_dir, "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if "loss" in row]


def images_per_sec(rows: list[dict], skip: int = 1) -> float:
    """From files to optimizer step, over all steps after the first `skip` rows."""
    spans = [
        (row["step"] - before["step"], row["images_per_sec"]) for before, row in zip(rows[skip - 1 :], rows[skip:])
    ]
    return sum(steps for steps, _ in spans) / sum(steps / speed for steps, speed in spans)


def torchrun(ranks: int, *options: object) -> list[str]:
    """On this machine alone, at a free port."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    return [*launcher, "--nproc_per_node", str(ranks), *map(str, options), MAIN[1]]


def require_same_run(first: Path, second: Path) -> None:
    import torch

    logged = [[(row["step"], row["loss"]) for row in training_rows(run)] for run in (first, second)]
    if not logged[0] or logged[0] != logged[1]:
        raise SystemExit("The logged losses differ.")
    states = (torch.load(run / "checkpoint.pth", weights_only=True) for run in (first, second))
    torch.testing.assert_close(*([state["module"], state["optimizer"]["state"]] for state in states), rtol=0, atol=0)
