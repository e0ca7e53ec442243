"""Every speed target, with its ratio to lightly in the same run, on a CPU or a GPU.

    python benchmarks/speed.py CIFAR10 PHOTOS [--seconds 20] [--rounds 3] [--only cifar photos views]

Training is timed from files to optimizer step, each contender in a process of its own, after its first steps. They take
turns, and figures are means. Ours is `main.py` as plain MoCo v2. Views are timed on one core, from the file to two
normalised tensors.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import measure

HERE = Path(__file__).parent
PHOTO_COUNT = 3200
WARM_STEPS = 3


def row(work: str, ours: float, other: float, against: str, target: float, unit: str = "images/s") -> None:
    met = ours / other <= target if unit == "MB" else ours / other >= target
    verdict = f"{target}: {'met' if met else 'MISSED'}" if target else ""
    cells = (work, f"{ours:,.0f} {unit}", f"{other:,.0f} {against}", f"{ours / other:.2f}", verdict)
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def last_line(*command: object) -> dict:
    result = measure.run(sys.executable, *command)
    return json.loads(result.output.strip().splitlines()[-1]) | {"peak_mb": result.peak_mb}


def train_ours(data: Path, model: str, size: int, batch: int, steps: int, folder: Path) -> dict:
    flags = ("--exp_dir", folder, "--data_path", data, "--model", model, "--input_size", size, "--bs", batch)
    flags += ("--blur_p", 0.5, "--queue_size", 4096, "--eval_images", 500)  # lightly's blur and queue
    flags += ("--opt", "adamw", "--resnet_start", "timm", "--temperature", 0.2)
    flags += ("--symmetric", "false", "--batch_negatives", "false", "--proj_out_bn", "false")  # plain MoCo v2
    result = measure.run(*measure.MAIN, *flags, "--max_steps", steps + WARM_STEPS, "--log_every", max(1, steps // 50))
    speed = measure.images_per_sec(measure.training_rows(folder), WARM_STEPS)
    return {"images_per_sec": speed, "peak_mb": result.peak_mb}


def time_contenders(data: Path, size: int, batch: int, seconds: float, top: Path) -> list[dict]:
    native = last_line(__file__, data, data, "--part", "hardware")
    peer = (HERE / "lightly_moco.py", data, "--size", size, "--batch", batch, "--minutes", seconds / 60)
    documented, tuned = last_line(*peer), last_line(*peer, "--tuned", *["--bf16"] * native["bf16"])
    steps = max(5, round(seconds * 1.5 * tuned["images_per_sec"] / batch))
    with tempfile.TemporaryDirectory(dir=top) as runs:
        ours = train_ours(data, "resnet18", size, batch, steps, Path(runs, "plain"))
        config = Path(runs, "plain/config.yaml")
        bare = last_line(__file__, data, data, "--seconds", seconds, "--part", "bare", "--config", config)
        standardized = train_ours(data, "ws_resnet18", size, batch, steps, Path(runs, "standardized"))
    return [native, documented, tuned, ours, bare, standardized]


def compare_training(name: str, data: Path, size: int, batch: int, seconds: float, rounds: int, top: Path) -> None:
    timings = zip(*(time_contenders(data, size, batch, seconds, top) for _ in range(rounds)))
    means = [{key: statistics.fmean(run[key] for run in runs) for key in runs[0]} for runs in timings]
    native, documented, tuned, ours, bare, standardized = means

    work, speed = f"MoCo, resnet18, {name} at {size} px, batch {batch}", ours["images_per_sec"]
    targets = (2.5, 3) if size == 32 else (2.5 if native["bf16"] else 1.3, 2.5 if native["bf16"] else 1.6)
    row(work, speed, documented["images_per_sec"], "lightly as documented", targets[0])
    row(work, speed, tuned["images_per_sec"], "lightly tuned", targets[1])
    row(work, speed, bare["images_per_sec"], "our step on ready tensors", 0.9 if size != 32 else 0)
    row("the same with ws_resnet18", standardized["images_per_sec"], speed, "resnet18", 0.9)
    row("its step alone, the two taking turns", bare["with_ws"], bare["images_per_sec"], "resnet18", 0.9)
    least = min(documented["peak_mb"], tuned["peak_mb"])
    row("peak memory, all processes", ours["peak_mb"], least, "lightly, the lesser", 1, "MB")
    done = speed * bare["flops_per_image"] / 1e9
    row("arithmetic done", done, native["peak_gflops"], "matrix-multiply peak", 0, "GFLOP/s")


def rate(work: Callable[[], int], seconds: float) -> float:
    work()
    started, count = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        count += work()
    return count / (time.perf_counter() - started)


def time_hardware() -> dict:
    import torch

    from diptych import dist
    from diptych.utils import hardware

    dist.initialize()
    hardware.configure()
    device = dist.get_device()
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(hardware.pick_precision("auto", device), torch.float32)
    side = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    images = torch.randn(side // 64, 256, 16, 16, dtype=dtype, device=device).contiguous(
        memory_format=torch.channels_last
    )
    kernel = torch.randn(256, 256, 3, 3, dtype=dtype, device=device).contiguous(memory_format=torch.channels_last)

    def product(multiply: Callable[[], torch.Tensor], inner: int) -> int:
        result = multiply()
        result[(0,) * result.ndim].item()
        return 2 * inner * result.numel()

    # The better of two libraries' kernels, since a BLAS may be slow on another maker's CPU.
    by_blas = rate(lambda: product(lambda: matrix @ matrix, side), 1.5)
    by_convolution = rate(lambda: product(lambda: torch.conv2d(images, kernel), 256 * 9), 1.5)
    return {"peak_gflops": max(by_blas, by_convolution) / 1e9, "bf16": hardware.has_native_bf16(device)}


def time_bare_step(path: str, seconds: float) -> dict:
    from torch.utils.flop_counter import FlopCounterMode

    from diptych import dist
    from diptych.configs.settings import Settings
    from diptych.configs.yaml_files import read_recipe
    from diptych.engine.tasks import get_task
    from diptych.engine.training import build
    from diptych.engine.training.step import Stepper
    from diptych.utils import hardware

    dist.initialize()
    hardware.configure()
    values = read_recipe(path)
    settings = Settings.from_values(values)
    task = get_task(settings.run.method)
    source, feed = task.open_splits(settings.data, 0).train, build.build_feed(settings, task)

    def stepper_for(model: str) -> Stepper:
        changed = Settings.from_values(values | {"model": model})
        method = build.build_method(changed, task, build.build_encoder(changed, task))
        return build.build_stepper(changed, method, len(source))

    stepper, standardized = stepper_for(values["model"]), stepper_for(f"ws_{values['model']}")
    with contextlib.closing(build.build_loader(settings, task, source)) as loader:
        views, labels = feed(next(iter(loader)))
    with FlopCounterMode(display=False) as counter:
        stepper.train_step(1, views, labels)

    def time_step(step: Stepper) -> float:
        started = time.perf_counter()
        bool(step.train_step(1, views, labels)["ok"])  # waits for the device
        return time.perf_counter() - started

    times = [(time_step(stepper), time_step(standardized))]  # the first pair does not count
    while sum(plain for plain, _ in times[1:]) < seconds:
        times.append((time_step(stepper), time_step(standardized)))
    speed, with_ws = (settings.schedule.bs / statistics.fmean(column) for column in zip(*times[1:]))
    return {
        "images_per_sec": speed,
        "with_ws": with_ws,
        "flops_per_image": counter.get_total_flops() / settings.schedule.bs,
    }


def compare_views(cifar: Path, photos: Path, seconds: float, top: Path) -> None:
    import numpy as np
    import torch
    from lightly_moco import lightly_dataset

    from diptych.data.loader import make_loader
    from diptych.data.pixels import PixelFormat
    from diptych.data.sources.opening import open_data
    from diptych.data.views.maker import ViewMaker, normalize

    torch.set_num_threads(1)
    measure.run(*measure.MAIN, "pack", "--data_path", photos, "--out", top / "packed")
    rng = np.random.default_rng(0)
    for work, theirs, path, size, target in (
        ("two views from JPEG at 224 px", photos, photos, 224, 4),
        ("two views from JPEG at 32 px", cifar, cifar, 32, 12),
        ("two views from a packed copy at 224 px", photos, top / "packed", 224, 6),
    ):
        for file in filter(Path.is_file, {*theirs.rglob("*"), *path.rglob("*")}):
            file.read_bytes()  # into the system's cache, so that the core is timed and not the disk
        dataset, maker = lightly_dataset(str(theirs), size), ViewMaker.from_config({}, (size, size))
        batch = 8 if size > 32 else 256
        batches = iter(make_loader(open_data([path]).all, PixelFormat(3, None), maker, batch_size=batch, train=True))

        def ours(batches=batches) -> int:
            first, _ = (normalize(view, [0.5] * 3, [0.25] * 3, torch.float32) for view in next(batches).views)
            return len(first)

        def lightly(dataset=dataset) -> int:
            return len([dataset[int(index)] for index in rng.integers(len(dataset), size=8)])

        rounds = [(rate(ours, seconds / 10), rate(lightly, seconds / 10)) for _ in range(10)]
        row(work + ", one core", *(statistics.fmean(speeds) for speeds in zip(*rounds)), "lightly", target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar", type=Path, help="with a train/ of class folders")
    parser.add_argument("photos", type=Path, help="a flat folder of photographs")
    parser.add_argument("--seconds", type=float, default=20, help="for each timing")
    parser.add_argument("--rounds", type=int, default=3, help="in which the contenders take turns at training")
    parser.add_argument("--only", nargs="+", default=["cifar", "photos", "views"])
    parser.add_argument("--part", help=argparse.SUPPRESS)
    parser.add_argument("--config", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.part:
        print(json.dumps(time_hardware() if args.part == "hardware" else time_bare_step(args.config, args.seconds)))
        return
    print("| work | Diptych | against | ratio | target |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        top = Path(temporary)
        if "cifar" in args.only:
            compare_training("CIFAR-10", args.cifar / "train", 32, 256, args.seconds, args.rounds, top)
        if "photos" in args.only:
            files = sorted(shutil.copytree(args.photos, top / "photos").iterdir())
            for number in range(len(files), PHOTO_COUNT):
                os.link(files[number % len(files)], top / f"photos/copy{number}{files[number % len(files)].suffix}")
            compare_training("photos", top / "photos", 96, 128, args.seconds, args.rounds, top)
        if "views" in args.only:
            compare_views(args.cifar / "train", args.photos, args.seconds, top)
    print(measure.hardware())


if __name__ == "__main__":
    main()
