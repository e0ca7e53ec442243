"""Runs every method and task on this machine's GPU, and writes a page to send to us. It needs no network.

    python benchmarks/check_gpu.py [--out runs/check_gpu.html] [--rehearse]

Each trains a small network, is stopped, and must resume to the bits of an unbroken run. Then come loader workers,
--compile, and the speed beside lightly. A failed check is shown with its traceback, and the others still run.
`--rehearse` does the same on a CPU, with fewer images and without generating code, to check this program.
"""

import argparse
import contextlib
import functools
import math
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import drawn_images
import jinja2
import measure
import speed
import torch

import diptych
from diptych.models.methods import METHODS
from diptych.utils import hardware

SMALL_RUN = {"model": "ws_mini4", "input_size": 32, "bs": 8, "bn_group_size": 4, "max_steps": 4, "log_every": 1}
SMALL_RUN |= {"init_weight": "random", "deterministic": True, "dataloader_workers": 0}
SMALL_VIT = "vit_tiny_patch16_224,embed_dim=48,depth=2,patch_size=8"
VARIANTS = ({"precision": "fp16"}, {"opt": "lars"}, {"opt": "lamb"}, {"opt": "muon"}, {"accum_steps": 2})
PAGE = jinja2.Template(
    """<!doctype html><html lang="en"><meta charset="utf-8"><title>Diptych: GPU check</title>
<style>body { font: 15px system-ui; margin: 2em } td { padding: 4px 12px; vertical-align: top }
pre { margin: 0; white-space: pre-wrap } .failed { color: #b00020 }</style>
<h1>{{ headline }}</h1><p>{{ machine }}</p><table>
{% for check in checks %}<tr class="{{ check.outcome }}"><td>{{ check.title }}</td><td>{{ check.outcome }}</td>
<td>{{ check.seconds | round(1) }}&nbsp;s</td><td><pre>{{ check.detail }}</pre></td></tr>
{% endfor %}</table></html>
""",
    autoescape=True,
)


@dataclass(frozen=True)
class Check:
    title: str
    outcome: str
    seconds: float
    detail: str


def run_check(title: str, work: Callable[[], str]) -> Check:
    started = time.monotonic()
    try:
        outcome, detail = "passed", work()
    except (Exception, SystemExit):
        outcome, detail = "failed", traceback.format_exc()
    return Check(title, outcome, time.monotonic() - started, detail)


def trains_and_resumes(command: Callable[..., Any], folder: Path, **flags: Any) -> str:
    flags = SMALL_RUN | flags
    command(exp_dir=folder / "whole", **flags)
    command(exp_dir=folder / "parts", **flags, stop_after_steps=2)
    command(exp_dir=folder / "parts", **flags)
    measure.require_same_run(folder / "whole", folder / "parts")
    loss = measure.training_rows(folder / "whole")[-1]["loss"]
    if flags.get("precision") != "fp16" and not math.isfinite(loss):  # fp16 may skip its first steps
        raise SystemExit("The loss is not finite.")
    return "resumed to the same bits"


def reads_what_workers_wrote(folder: Path, data: Path) -> str:
    """These batches are large enough to stay in the workers' memory, which must not be filled again too soon."""
    flags = SMALL_RUN | {"data_path": data, "bs": 32, "max_steps": 12, "log_every": 12}
    for workers in (0, 2):
        diptych.pretrain(exp_dir=folder / str(workers), **flags | {"dataloader_workers": workers})
    measure.require_same_run(folder / "0", folder / "2")
    return "the same bits as without"


def compiles(folder: Path, data: Path, is_rehearsal: bool) -> str:
    flags = SMALL_RUN | {"data_path": data, "precision": "fp64", "max_steps": 2}
    diptych.pretrain(exp_dir=folder / "eager", **flags)
    with torch.compiler.set_stance(force_backend="eager") if is_rehearsal else contextlib.nullcontext():
        diptych.pretrain(exp_dir=folder / "compiled", **flags, compile=True)
    losses = ([row["loss"] for row in measure.training_rows(folder / name)] for name in ("eager", "compiled"))
    torch.testing.assert_close(*losses, rtol=0, atol=1e-6)
    return "the same losses as without"


def speed_beside_lightly(folder: Path, is_rehearsal: bool) -> str:
    size, batch, seconds = (32, 16, 0.1) if is_rehearsal else (224, 256, 20)
    data, _ = drawn_images.draw(folder, 16 * batch, size)
    has_bf16 = hardware.has_native_bf16(torch.device("cpu" if is_rehearsal else "cuda"))
    flags = ("--size", size, "--batch", batch, "--minutes", seconds / 60, "--tuned", *["--bf16"] * has_bf16)
    theirs = speed.last_line(speed.HERE / "lightly_moco.py", data, *flags)["images_per_sec"]
    steps = min(99, max(5, round(seconds * theirs / batch)))
    ours = speed.train_ours(data, "resnet18", size, batch, steps, folder / "run")["images_per_sec"]
    return f"MoCo, ResNet-18, {size} px: {ours:,.0f} images/s, {ours / theirs:.2f} times tuned lightly's {theirs:,.0f}"


def list_checks(top: Path, is_rehearsal: bool) -> dict[str, Callable[[], str]]:
    classes, masked = drawn_images.draw(top, 40, 32)
    needs = {"mae": {"model": SMALL_VIT}, "distill": {"teacher": top / "moco/whole"}}
    runs = {name: (diptych.pretrain, {"method": name, **needs.get(name, {})}) for name in METHODS}
    runs |= {f"moco {name} {value}": (diptych.pretrain, each) for each in VARIANTS for name, value in each.items()}
    runs |= {"finetune": (diptych.finetune, {}), "segment": (diptych.segment, {"data_path": masked})}
    checks: dict[str, Callable[[], str]] = {
        title: functools.partial(trains_and_resumes, command, top / title, **{"data_path": classes, **flags})
        for title, (command, flags) in runs.items()
    }
    checks["loader workers"] = functools.partial(reads_what_workers_wrote, top / "workers", classes)
    checks["--compile"] = functools.partial(compiles, top / "compile", classes, is_rehearsal)
    checks["speed"] = functools.partial(speed_beside_lightly, top / "speed", is_rehearsal)
    return checks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/check_gpu.html"))
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    if not args.rehearse and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU here. Use --rehearse to try the checks on the CPU.")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as top:
        checks = [run_check(title, work) for title, work in list_checks(Path(top), args.rehearse).items()]
    failed = [check.title for check in checks if check.outcome == "failed"]
    headline = f"{len(checks) - len(failed)} of {len(checks)} checks passed{' in a rehearsal' * args.rehearse}."
    args.out.write_text(PAGE.render(headline=headline, machine=measure.hardware(), checks=checks), encoding="utf-8")
    print(f"{headline} The page is {args.out}")
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
