"""Solar cells with 25 labels a class: which weights give the best linear classifier?

    pip install elpv-dataset
    python benchmarks/few_labels.py OUT

The label is the defect level, one of four. Each seed draws another sample of labels; the scored fifth stays the same.
Pretraining sees all 2,624 images and none of their labels.
"""

import json
import statistics
import sys
from importlib.resources import files
from pathlib import Path

import measure

from diptych.__main__ import main

DATA = ["--data_path", str(files("elpv_dataset") / "data/labels.csv"), "--label_column", "2"]
PUBLIC = "timm:resnet18.a1_in1k"
PRETRAINING = {
    "continued": f"--config continue --init_weight {PUBLIC} --input_size 96 --bs 32 --max_steps 100 --eval_images 600",
    "fast": "--config cifar10_fast --input_size 64 --small_size 32 --bs 32 --max_steps 250 --eval_images 1500",
}


def call(*words: object) -> None:
    if main([*map(str, words), *DATA]):
        raise SystemExit(1)


def compare(out: Path) -> None:
    for name, flags in PRETRAINING.items():
        call("--exp_dir", out / name, *flags.split())
    contenders = {
        "resnet18, random": ["random", "--model", "resnet18", "--input_size", 96],
        "resnet18, ImageNet": [PUBLIC, "--input_size", 96],
        "resnet18, ImageNet, continued": [out / "continued"],
        "ws_quick40, random": ["random", "--model", "ws_quick40", "--input_size", 64],
        "ws_quick40, cifar10_fast's recipe": [out / "fast"],
    }
    table = ["| weights | top-1, by seed | mean | balanced, by seed | mean |", "|---|---|---|---|---|"]
    for name, weights in contenders.items():
        for seed in range(3):
            call("linear", "--exp_dir", out, "--labels_per_class", 25, "--seed", seed, "--init_weight", *weights)
        rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()[-3:]]
        columns = ([row[key] for row in rows] for key in ("linear_top1", "linear_balanced"))
        cells = [f"{', '.join(f'{x:.1f}' for x in scores)} | {statistics.fmean(scores):.1f}" for scores in columns]
        table.append(f"| {name} | {' | '.join(cells)} |")
    print(*table, measure.hardware(), sep="\n")


if __name__ == "__main__":
    compare(Path(sys.argv[1]))
