"""Every command at its usual size, and at ten times the images, the classes and the pixels.

    python benchmarks/scaling.py OUT [--only linear detect ...] [--axes images classes pixels]
    python benchmarks/scaling.py OUT --stored

The images are drawn: blobs whose colours tell their class, with a mask, a box, two tags and a weight each. The network
is tiny, so that the costs are those of the commands themselves, and a run takes five steps. Each command gets a fresh
process and an empty cache. Its time and the growth of its memory are counted from after the imports. `auto` gets a
minute and its usual downloads, and should keep to that minute. `labelling.py` times `label`.

--stored times whole commands a second time, when their features come from the cache: `compare` at 10 and 100 classes of
120 images, and `select` for 500 and 5,000 of those 12,000 images.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import shutil
import tempfile
import time
from pathlib import Path

import cv2
import measure
import numpy as np
import psutil
import torch

import diptych
from diptych.api import import_command
from diptych.configs.commands import COMMANDS
from diptych.utils.console import quiet
from diptych.utils.memory import peak_memory_mb

USUAL = {"images": 400, "classes": 4, "pixels": 64 * 64}
NETWORK = {"init_weight": "random", "model": "quick8"}
STEPS = {"model": "quick8", "max_steps": 5, "eval_every": 0}
WIDE_NETWORK = ("--init_weight", "random", "--model", "quick64", "--features", "layers")


def draw_set(folder: Path, images: int, classes: int, pixels: int) -> Path:
    if folder.exists():
        return folder
    rng, side = np.random.default_rng(0), round(pixels**0.5)
    patterns = rng.uniform(40, 215, (classes, 4, 4, 3))
    rows = ["path,label,tags,weight"]
    for name in ("images", "masked/images", "masked/masks", "boxes/images", "boxes/labels"):
        (folder / name).mkdir(parents=True)
    for number in range(images):
        label, (top, left) = number % classes, rng.integers(side // 2, size=2)
        pattern_hwc = (patterns[label] + rng.normal(0, 60, (4, 4, 3))).clip(0, 255).astype(np.uint8)
        image_hwc, mask_hw = cv2.resize(pattern_hwc, (side, side)), np.zeros((side, side), np.uint8)
        box = np.s_[top : top + side // 3, left : left + side // 3]
        image_hwc[box], mask_hw[box] = patterns[label, 0, 0], label + 1
        cv2.imwrite(str(folder / f"images/{number}.jpg"), image_hwc)
        cv2.imwrite(str(folder / f"masked/masks/{number}.png"), mask_hw)
        for name in ("masked", "boxes"):
            os.link(folder / f"images/{number}.jpg", folder / name / f"images/{number}.jpg")
        centre = f"{left / side + 1 / 6:.3f} {top / side + 1 / 6:.3f}"
        (folder / f"boxes/labels/{number}.txt").write_text(f"{label} {centre} 0.333 0.333\n")
        rows.append(f"images/{number}.jpg,c{label},t{label}|t{rng.integers(classes)},{image_hwc.mean():.1f}")
    (folder / "boxes/classes.txt").write_text("".join(f"c{label}\n" for label in range(classes)))
    (folder / "all.csv").write_text("\n".join(rows))
    (folder / "few.csv").write_text("\n".join(rows[: 1 + 5 * classes]))
    return folder


def jobs(data: Path, out: Path) -> dict[str, tuple[str, dict]]:
    """By name: the command and its flags. One that uses a model comes after the one that makes it."""
    listed, flat = {"data_path": data / "all.csv", "label_column": "label"}, {"data_path": data / "images"}
    few = flat | {"labels": data / "few.csv", "label_column": "label"}
    found = {
        "check": ("check", listed | {"out": out / "checked"}),
        "pack": ("pack", listed | {"out": out / "packed"}),
        "pretrain": ("pretrain", listed | STEPS | {"exp_dir": out / "pretrain"}),
        "embed": ("embed", flat | NETWORK | {"out": out / "features.npz"}),
        "knn": ("knn", listed | NETWORK),
        "compare": ("compare", listed | NETWORK),
        "select": ("select", few | NETWORK | {"count": 50, "out": out / "chosen.csv"}),
        "linear": ("linear", listed | NETWORK | {"out": out / "linear"}),
        "linear with a pool": ("linear", few | NETWORK),
        "linear, labels": ("linear", listed | NETWORK | {"label_column": "tags", "target": "labels"}),
        "linear, number": ("linear", listed | NETWORK | {"label_column": "weight", "target": "number"}),
        "finetune": ("finetune", listed | STEPS | {"exp_dir": out / "finetune"}),
        "segment": ("segment", STEPS | {"data_path": data / "masked", "exp_dir": out / "segment"}),
        "detect": ("detect", STEPS | {"data_path": data / "boxes", "exp_dir": out / "detect"}),
        "anomaly": ("anomaly", flat | NETWORK | {"input_size": 32, "out": out / "anomaly"}),
        "export": ("export", {"init_weight": out / "linear", "format": "onnx", "out": out / "linear.onnx"}),
        "auto": ("auto", few | {"budget_minutes": 1, "exp_dir": out / "auto"}),
    }
    for model in ("linear", "segment", "detect", "anomaly"):
        answers = out / (f"{model}_answers" + ".csv" * (model != "segment"))
        found[f"predict by {model}"] = ("predict", flat | {"init_weight": out / model, "out": answers})
    return found


def measure_command(command: str, flags: dict, result: Path) -> None:
    os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=result.parent)
    before_mb, started = psutil.Process().memory_info().rss / 1e6, time.perf_counter()
    with quiet():
        getattr(diptych, command)(**flags)
    result.write_text(json.dumps([time.perf_counter() - started, peak_memory_mb(torch.device("cpu")) - before_mb]))


def print_growth(out: Path, only: list[str] | None, axes: list[str]) -> None:
    for command in COMMANDS:
        import_command(command)
    for library in ("sklearn.linear_model", "sklearn.cluster", "matplotlib.figure", "torch._dynamo"):
        importlib.import_module(library)
    shutil.rmtree(out / "runs", ignore_errors=True)
    sizes = {"usual": USUAL} | {axis: USUAL | {axis: 10 * USUAL[axis]} for axis in axes}
    all_jobs = {name: jobs(draw_set(out / name, **size), out / "runs" / name) for name, size in sizes.items()}
    print(f"| seconds, MB | {' | '.join(sizes)} |\n|---|{'---|' * len(sizes)}")
    for job in only or all_jobs["usual"]:
        cells = []
        for name in sizes:
            (result := out / "runs" / name / f"{job}.json").parent.mkdir(parents=True, exist_ok=True)
            process = multiprocessing.get_context("fork").Process(
                target=measure_command, args=(*all_jobs[name][job], result)
            )
            process.start()
            process.join()
            cells.append("{:.1f}, {:.0f}".format(*json.loads(result.read_text())) if result.exists() else "failed")
        print(f"| {job} | {' | '.join(cells)} |", flush=True)


def print_from_stored_features(out: Path) -> None:
    def again(*flags: object) -> float:
        return [measure.run(*measure.MAIN, *flags, *WIDE_NETWORK).seconds for _ in range(2)][1]

    sets = [draw_set(out / f"{classes} classes", 120 * classes, classes, 32 * 32) for classes in (10, 100)]
    few, many = (again("compare", "--data_path", data / "all.csv", "--label_column", "label") for data in sets)
    print(f"compare: {few:.1f} s at 10 classes, {many:.1f} s at 100; {many / few:.1f} times", flush=True)
    choosing = ("select", "--data_path", sets[1] / "images", "--out", out / "chosen.csv", "--overwrite", "--count")
    few, many = (again(*choosing, count) for count in (500, 5000))
    print(f"select: {few:.1f} s for 500, {many:.1f} s for 5,000; {many / few:.1f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--axes", nargs="*", default=list(USUAL), choices=USUAL)
    parser.add_argument("--stored", action="store_true")
    args = parser.parse_args()
    if args.stored:
        print_from_stored_features(args.out.resolve())
    else:
        print_growth(args.out.resolve(), args.only, args.axes)
    print(measure.hardware())


if __name__ == "__main__":
    main()
