"""What `select` and `linear --labels` save, whether their interval holds, and what `--doubtful` finds.

    python benchmarks/label_savings.py OUT EUROSAT BLOOD

A set is a folder with train/ and val/. train/ is the pool, and its folder names stand in for the person who labels.
Every model has frozen DINOv2-S (112 px, layers), and its true score is top-1 on val/. Counts are a class on average.

    plain     the pool as it is
    unequal   its classes thinned to 50 : 1. The true score weighs val/ likewise
    foreign   a third of the pool is of classes that are not wanted. Such a row is left empty, and does not count

`select` runs in two rounds, to 5 and to 10 labels a class. The labels at random are drawn without knowing the classes.
"""

import argparse
import csv
import logging
from collections import defaultdict
from pathlib import Path

import numpy as np

import diptych

ENCODER = {"init_weight": "hf:facebook/dinov2-small", "input_size": 112, "features": "layers"}
COUNTS, TIMES = (5, 10), 3
CHECKED_PER_CLASS, FLIPPED_SHARE, LOOKED_AT_SHARE = 30, 0.1, 0.15


def class_of(path: str | Path) -> str:
    return Path(path).parent.name


def write_rows(path: Path, rows: list[dict[str, str]]) -> Path:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def make_pool(data: Path, kind: str, rng: np.random.Generator) -> tuple[list[str], dict[str, float]]:
    """Its files, and the weight of each class that is wanted."""
    files = {folder.name: sorted(map(str, folder.iterdir())) for folder in sorted((data / "train").iterdir())}
    names = rng.permutation(list(files)).tolist()
    weights = dict(zip(names, np.geomspace(1, 1 / 50 if kind == "unequal" else 1, len(names))))
    if kind == "foreign":
        weights = dict.fromkeys(names[: round(2 / 3 * len(names))], 1.0)
    pool = [file for name, share in weights.items() for file in files[name][: round(share * len(files[name]))]]
    foreign = [file for name in names if name not in weights for file in files[name]]
    wanted = min(len(pool), 2 * len(foreign)) if foreign else len(pool)
    return sorted([*rng.permutation(pool)[:wanted], *rng.permutation(foreign)[: wanted // 2]]), weights


def one_draw(data: Path, kind: str, seed: int, folder: Path) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    files, weights = make_pool(data, kind, rng)
    pool = write_rows(folder / "pool.csv", [{"path": file} for file in files])
    val = diptych.embed(data_path=data / "val", resize="squash", **ENCODER)
    val_classes = np.array(list(map(class_of, val.paths)))

    def fit(**flags) -> tuple[float, diptych.Scores]:
        stated = diptych.linear(out=folder / "model.pth", overwrite=True, **flags, **ENCODER)
        head = diptych.load_model(stated.path).head
        logits = val.features @ head.linear.weight.numpy().T + head.linear.bias.numpy()
        is_right = np.array(head.classes)[logits.argmax(1)] == val_classes
        return 100 * np.average(is_right, weights=[weights.get(name, 0) for name in val_classes]), stated

    found, labels = {}, folder / "labels.csv"
    wanted_files = rng.permutation([file for file in files if class_of(file) in weights])
    for count in COUNTS:
        rows_wanted = round(count * len(weights) * len(files) / len(wanted_files))
        rows_there = len(read_rows(labels)) if labels.exists() else 0
        diptych.select(data_path=pool, labels=labels, out=labels, count=rows_wanted - rows_there, seed=seed, **ENCODER)
        rows = read_rows(labels)
        write_rows(
            labels, [row | {"label": class_of(row["path"]) * (class_of(row["path"]) in weights)} for row in rows]
        )

        true_score, stated = fit(data_path=pool, labels=labels)
        found[f"{count} by select, with the pool"] = true_score
        found[f"{count} by select, without"] = fit(data_path=labels)[0]
        if stated.top1 is not None:
            found[f"{count}: interval holds"] = stated.top1_low <= true_score <= stated.top1_high
            found[f"{count}: width"] = stated.top1_high - stated.top1_low
        drawn = [{"path": file, "label": class_of(file)} for file in wanted_files[: TIMES * count * len(weights)]]
        found[f"{TIMES * count} at random, without"] = fit(data_path=write_rows(folder / "random.csv", drawn))[0]
    if kind == "plain":
        found["flips found"] = share_of_flips_found(pool, files, list(weights), rng, folder)
    return found


def share_of_flips_found(pool: Path, files: list[str], classes: list[str], rng: np.random.Generator, folder: Path):
    rows = [{"path": file, "label": class_of(file)} for file in rng.permutation(files)]
    rows = rows[: CHECKED_PER_CLASS * len(classes)]
    flipped = rows[:: round(1 / FLIPPED_SHARE)]
    for row in flipped:
        row["label"] = rng.choice([name for name in classes if name != row["label"]])
    labels, out = write_rows(folder / "flipped.csv", rows), folder / "doubtful.csv"
    diptych.select(data_path=pool, labels=labels, doubtful=True, out=out, **ENCODER)
    first = {row["path"] for row in read_rows(out)[: round(LOOKED_AT_SHARE * len(rows))]}
    return 100 * np.mean([row["path"] in first for row in flipped])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("sets", type=Path, nargs="+")
    parser.add_argument("--kinds", nargs="+", default=["plain", "unequal", "foreign"])
    parser.add_argument("--draws", type=int, default=5)
    args = parser.parse_args()
    logging.getLogger("diptych").setLevel(logging.ERROR)
    held = []
    for kind in args.kinds:
        for data in args.sets:
            figures = defaultdict(list)
            for seed in range(args.draws):
                (folder := args.out / f"{data.name}_{kind}_{seed}").mkdir(parents=True)
                for name, value in one_draw(data.resolve(), kind, seed, folder).items():
                    figures[name].append(float(value))
            held += [value for name, values in figures.items() if name.endswith("holds") for value in values]
            print(f"{data.name}, {kind}")
            for name, values in figures.items():
                print(f"  {name}: {np.mean(values):.1f} ({', '.join(f'{value:.1f}' for value in values)})", flush=True)
    print(f"The interval held the true score in {sum(held):.0f} of {len(held)} runs.")


if __name__ == "__main__":
    main()
