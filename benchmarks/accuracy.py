"""Accuracy against time on CIFAR-10: lightly's MoCo and Diptych's recipes, one after another on an idle machine.

    python benchmarks/accuracy.py CIFAR10 OUT [--only lightly fast_1]

CIFAR10 has train/ and val/. The score is kNN with k 200 and all training images as the bank. A time is that of the
whole command for Diptych, and of the training steps alone for lightly. Runs that OUT already holds are not repeated.
"""

import argparse
import json
import sys
from pathlib import Path

import measure

# name: (label, flags). A tenth of lightly's time is a minute; the budget leaves room for the imports and for drift.
RUNS = {
    "fast_1": ("cifar10_fast", "--config cifar10_fast --budget_minutes 0.75"),
    "fast_10": ("cifar10_fast", "--config cifar10_fast --budget_minutes 9.85"),
    "resnet18_1": ("resnet18, fast recipe", "--config cifar10_fast --model resnet18 --budget_minutes 0.75"),
    "moco_10": ("plain MoCo, ws_resnet18", "--opt adamw --budget_minutes 9.85"),
    "default_10": ("the default", "--budget_minutes 9.85"),
}


def knn(data: Path, weights: object, scratch: Path, *flags: object) -> float:
    measure.run(*measure.MAIN, "knn", "--exp_dir", scratch, "--data_path", data, "--init_weight", weights, *flags)
    return json.loads((scratch / "metrics.jsonl").read_text().splitlines()[-1])["knn_top1"]


def run_lightly(data: Path, out: Path) -> dict:
    script = Path(__file__).with_name("lightly_moco.py")
    result = measure.run(sys.executable, script, data / "train", "--minutes", 10, "--snapshots", out / "lightly")
    return json.loads(result.output.strip().splitlines()[-1]) | {"peak_mb": result.peak_mb}


def run_ours(data: Path, folder: Path, flags: str) -> dict:
    if folder.exists():
        raise SystemExit(f"{folder} is left from an unfinished benchmark. Remove it.")
    result = measure.run(*measure.MAIN, "--exp_dir", folder, "--data_path", data, *flags.split())
    rows = measure.training_rows(folder)
    speed = measure.images_per_sec(rows)
    return {"steps": rows[-1]["step"], "images_per_sec": speed, "peak_mb": result.peak_mb, "seconds": result.seconds}


def score(name: str, record: dict, data: Path, out: Path) -> list[tuple[float, float]]:
    if name != "lightly":
        return [(record["seconds"], knn(data, out / name, out / "scores"))]
    # The untrained snapshot has no BatchNorm statistics, so it would score at chance.
    times = sorted(int(path.stem) for path in (out / name).glob("*.pth"))[1:]
    return [(seconds, knn(data, out / name / f"{seconds}.pth", out / "scores")) for seconds in times]


def plot(records: dict, pixels: float, path: Path) -> None:
    from matplotlib.figure import Figure

    curves: dict[str, list] = {}
    for name, record in records.items():
        curves.setdefault(RUNS[name][0] if name in RUNS else "lightly MoCo, resnet18", []).extend(record["knn"])
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, points in curves.items():
        axes.plot(
            [seconds / 60 for seconds, _ in sorted(points)], [top1 for _, top1 in sorted(points)], "o-", label=label
        )
    axes.axhline(pixels, color="grey", linestyle=":", label="raw pixels")
    axes.set(xlabel="minutes", ylabel="kNN top-1 on CIFAR-10 (%)", xlim=(0, None))
    axes.legend(fontsize=8)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=["lightly", *RUNS], default=["lightly", *RUNS])
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    records = {}
    for name in args.only:
        path = args.out / f"{name}.json"
        if not path.exists():
            ours = name in RUNS
            record = run_ours(args.data, args.out / name, RUNS[name][1]) if ours else run_lightly(args.data, args.out)
            path.write_text(json.dumps(record))
        records[name] = record = json.loads(path.read_text())
        if "knn" not in record:
            record["knn"] = score(name, record, args.data, args.out)
            path.write_text(json.dumps(record))
        print(name, record, flush=True)
    pixels = knn(args.data, "pixels", args.out / "scores")
    print(f"raw pixels {pixels:.1f}\n{measure.hardware()}")
    plot(records, pixels, args.out / "accuracy.png")


if __name__ == "__main__":
    main()
