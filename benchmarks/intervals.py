"""Does the interval that `linear` states hold the score on new parts, when it is not told what the parts are?

    python benchmarks/intervals.py TILES/parts.csv [--splits 10] [--init_weight W] [--input_size N]

The list has the columns path, label and part. Each split gives `linear` the images of a random half of the parts, with
their labels alone. The classifier then labels the images of the other half.
"""

import argparse
import csv
import statistics
import tempfile
from pathlib import Path

import measure
import numpy as np
from few_label_score import RESNET

import diptych


def write_list(path: Path, rows: list[dict[str, str]], root: Path) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *((root / row["path"], row["label"]) for row in rows)])
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", type=Path)
    parser.add_argument("--splits", type=int, default=10)
    parser.add_argument("--init_weight", default=RESNET)
    parser.add_argument("--input_size", type=int)
    args = parser.parse_args()
    with args.parts.open(newline="") as file:
        rows = list(csv.DictReader(file))
    parts, root = sorted({row["part"] for row in rows}), args.parts.resolve().parent
    lines, held, widths, misses = [], 0, [], []
    for seed in range(args.splits):
        known = set(np.random.default_rng(seed).permutation(parts)[: len(parts) // 2])
        with tempfile.TemporaryDirectory() as folder:
            given = write_list(Path(folder, "given.csv"), [row for row in rows if row["part"] in known], root)
            new = write_list(Path(folder, "new.csv"), [row for row in rows if row["part"] not in known], root)
            weights = {"init_weight": args.init_weight, "input_size": args.input_size}
            stated = diptych.linear(data_path=given, out=Path(folder, "classifier.pth"), **weights)
            true = diptych.predict(data_path=new, init_weight=stated.path).scores["predict_top1"]
        low, high = stated.scores["linear_top1_low"], stated.scores["linear_top1_high"]
        held += low <= true <= high
        widths.append(high - low)
        misses.append(stated.top1 - true)
        lines.append(f"split {seed}: stated {stated.top1:.1f} ({low:.1f} to {high:.1f}), new parts {true:.1f}")
    print(*lines, sep="\n")
    print(f"The interval held {held} of {args.splits} times, and was {min(widths):.1f} to {max(widths):.1f} wide.")
    print(f"The stated score was {statistics.fmean(misses):+.1f} from the new parts' on average.\n{measure.hardware()}")


if __name__ == "__main__":
    main()
