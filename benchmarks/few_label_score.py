"""The few-label score of raw pixels, the frozen downloads, the methods, `auto`, and a student of its encoder.

    pip install elpv-dataset
    python benchmarks/few_label_score.py OUT EUROSAT BLOOD elpv [--seeds 0 1 2] [--only pixels auto ...]

A set is a folder with train/ and val/; `elpv` is built from its package. Training sees train/ without its labels. Each
seed takes 30 labelled images a class from train/, which is all that `auto` may choose by. The features are standardised
on those, scikit-learn's logistic regression (C = 100 / width) is fitted on 10 of them a class, and the score is the
mean top-1 on val/ over 10 such draws.

The budgets are wall-clock time, so run it on an idle machine. Results are kept in OUT, and only missing ones are run.
"""

import argparse
import csv
import functools
import json
import math
import statistics
import sys
import timeit
from collections import defaultdict
from importlib.resources import files
from pathlib import Path

import measure
import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import diptych
from diptych.engine.inference.building import prepare_for_inference
from diptych.utils import hardware

LABELLED, FITTED, DRAWS = 30, 10, 10
NATIVE_PRECISION = hardware.pick_precision("auto", torch.device("cpu"))
RESNET, DINOV2 = "timm:resnet18.a1_in1k", "hf:facebook/dinov2-small"
DOWNLOADS = {"resnet18": (RESNET, 128), "dinov2": (DINOV2, 224), "dinov2_112": (DINOV2, 112)}
CONTINUED = f"--init_weight {DINOV2} --input_size 112"
# For each run: its row in the table, and its flags. {few} lists the labelled images, and {auto} is auto's folder.
RUNS = {
    "default": ("the default, 5 minutes", "--budget_minutes 5"),
    "dino": ("`dino` from scratch, 2 minutes", "--method dino --budget_minutes 2"),
    "lejepa": ("`lejepa` from scratch, 2 minutes", "--method lejepa --budget_minutes 2"),
    "mae": ("`mae` from scratch, 2 minutes", "--method mae --budget_minutes 2"),
    "simclr": ("`scratch_fast`, 2 minutes", "--config scratch_fast --views microscopy --budget_minutes 2"),
    "simclr_3": (
        "DINOv2-S at 112 px, continued by `continue_fast`, 3 minutes",
        f"--config continue_fast --views microscopy --train_blocks 4 {CONTINUED} --budget_minutes 3",
    ),
    "dino_3": ("the same by `dino`, 3 minutes", f"--method dino {CONTINUED} --budget_minutes 3"),
    "dino_10": ("the same by `dino`, 10 minutes", f"--method dino {CONTINUED} --budget_minutes 10"),
    "auto": ("`auto`, 10 minutes", "auto --budget_minutes 10 --eval_path {few}"),
    "auto_5": ("`auto`, 5 minutes", "auto --budget_minutes 5 --eval_path {few}"),
    "released": ("`auto` of --release, 10 minutes", "auto --budget_minutes 10 --eval_path {few}"),
    "blind": ("`auto` without labels, 10 minutes", "auto --budget_minutes 10"),
    "student": ("ResNet-18 taught by `auto`'s encoder", "--config distill_fast --teacher {auto}"),
}
ROWS = {
    "pixels": "raw pixels",
    "resnet18 last": "frozen ImageNet ResNet-18 at 128 px, last",
    "resnet18 layers": "the same, layers",
    "dinov2 last": "frozen DINOv2-S at 224 px, last",
    "dinov2 layers": "the same, layers",
    "dinov2_112 last": "frozen DINOv2-S at 112 px, last",
    "dinov2_112 layers": "the same, layers",
    **{name: title for name, (title, _) in RUNS.items()},
}
CONTENDERS = ("pixels", *DOWNLOADS, *RUNS)


def build_elpv(folder: Path) -> Path:
    """Solar cells in four levels of defect, with a stratified 30% as val/."""
    root = Path(str(files("elpv_dataset") / "data"))
    rows = [line.split()[:2] for line in (root / "labels.csv").read_text().splitlines()]
    sides = train_test_split(rows, test_size=0.3, random_state=0, stratify=[level for _, level in rows])
    for side, members in zip(("train", "val"), sides):
        for name, level in members:
            link = folder / side / f"{float(level):.2f}" / Path(name).name
            link.parent.mkdir(parents=True, exist_ok=True)
            if not link.is_symlink():
                link.symlink_to(root / name)
    return folder


def write_list(path: Path, images: list[Path], with_labels: bool) -> Path:
    """Without labels the column is empty, since a list that lacks it takes its labels from the folders."""
    with path.open("w", newline="") as file:
        rows = [[image, image.parent.name if with_labels else ""] for image in images]
        csv.writer(file).writerows([["path", "label"], *rows])
    return path


def few_label_score(features_nd: np.ndarray, labels_n: np.ndarray, labelled: int, seed: int) -> float:
    """The first `labelled` rows are the labelled images, and the rest are val/."""
    features_nd = StandardScaler().fit(features_nd[:labelled]).transform(features_nd)
    rng = np.random.default_rng(seed)
    classes = [np.flatnonzero(labels_n[:labelled] == label) for label in np.unique(labels_n)]
    scores = []
    for _ in range(DRAWS):
        drawn = np.concatenate([rng.permutation(rows)[:FITTED] for rows in classes])
        model = LogisticRegression(C=100 / features_nd.shape[1], max_iter=1000).fit(features_nd[drawn], labels_n[drawn])
        scores.append(model.score(features_nd[labelled:], labels_n[labelled:]))
    return 100 * statistics.fmean(scores)


@functools.cache
def last_and_layers(weights: str, size: int, images: tuple[Path, ...]) -> dict[str, torch.Tensor]:
    """Both from one pass over the whole images on the CPU, in its fastest precision."""
    encoder = diptych.load_encoder(weights, input_size=size, features="layers", crop_share=1)
    cpu = torch.device("cpu")
    parts = np.array_split(images, math.ceil(len(images) / 16))
    with torch.inference_mode(), hardware.configured(), hardware.autocast(NATIVE_PRECISION, cpu):
        batches = (torch.stack([encoder.preprocess(image) for image in part]) for part in parts)
        last, layers = zip(*(encoder.network.forward_both(batch) for batch in batches))
    return {"last": torch.cat(last).float(), "layers": torch.cat(layers).float()}


def forward_speeds(weights: Path) -> dict[str, float]:
    """Images a second through the encoder alone, as `embed` computes, and in turns through DINOv2-S at 224 px."""
    cpu, times = torch.device("cpu"), defaultdict(list)
    encoders = {
        "images_per_sec": diptych.load_encoder(weights),
        "dinov2_images_per_sec": diptych.load_encoder(DINOV2, input_size=224),
    }
    networks = {name: prepare_for_inference(encoder.network, cpu) for name, encoder in encoders.items()}
    with torch.inference_mode(), hardware.configured():
        for name in 4 * list(encoders):
            images_bchw = torch.randn(8, encoders[name].inputs.channels, *encoders[name].inputs.input_size)
            times[name].append(timeit.timeit(functools.partial(networks[name], images_bchw), number=1))
    return {name: 8 / statistics.median(own[1:]) for name, own in times.items()}


def run_contender(contender: str, data: Path, seed: int, folder: Path, release: Path) -> dict[str, dict[str, float]]:
    rng = np.random.default_rng(seed)
    classes = sorted((data / "train").iterdir())
    labelled = [image for each in classes for image in rng.permutation(sorted(each.iterdir()))[:LABELLED]]
    held_out = sorted(data.glob("val/*/*"))
    scored = [*labelled, *held_out]
    labels_n = np.array([image.parent.name for image in scored])

    def result(features_nd: np.ndarray) -> dict[str, float]:
        return {"score": few_label_score(features_nd, labels_n, len(labelled), seed)}

    if contender in DOWNLOADS:
        few, val = (last_and_layers(*DOWNLOADS[contender], tuple(side)) for side in (labelled, held_out))
        return {f"{contender} {form}": result(torch.cat([few[form], val[form]]).numpy()) for form in few}
    weights, timing = "pixels", {}
    if contender != "pixels":
        weights = folder / contender
        unlabelled = write_list(folder / "unlabelled.csv", sorted(data.glob("train/*/*")), with_labels=False)
        paths = {"few": write_list(folder / "few.csv", labelled, with_labels=True), "auto": folder / "auto"}
        flags = [word.format(**paths) for word in RUNS[contender][1].split()]
        main = (sys.executable, release / "main.py") if contender == "released" else measure.MAIN
        ran = measure.run(*main, *flags, "--exp_dir", weights, "--data_path", unlabelled, "--seed", seed)
        timing = {"seconds": ran.seconds}
    scored_list = write_list(folder / f"scored_{contender}.csv", scored, with_labels=False)
    found = diptych.embed(data_path=scored_list, init_weight=weights, precision=NATIVE_PRECISION)
    assert [Path(path).name for path in found.paths] == [image.name for image in scored]
    if contender in ("auto", "auto_5", "released", "student"):
        timing |= forward_speeds(weights)
    return {contender: result(found.features) | timing}


def print_table(out: Path, sets: list[str]) -> None:
    results = defaultdict(list)
    for path in sorted(out.glob("*/seed*/*.json")):
        for row, values in json.loads(path.read_text()).items():
            results[row, path.parents[1].name].append(values)

    def cell(runs: list[dict[str, float]]) -> str:
        if not runs:
            return "not run"
        text = f"{statistics.fmean(run['score'] for run in runs):.1f}"
        if len(runs) > 1:
            text += f" ({', '.join(format(run['score'], '.1f') for run in runs)})"
        if "seconds" in runs[0]:
            text += f", in {max(run['seconds'] for run in runs):.0f} s"
        if "images_per_sec" in runs[-1]:
            ratios = (run["images_per_sec"] / run["dinov2_images_per_sec"] for run in runs)
            text += f", at least {min(ratios):.2f} times DINOv2-S's speed"
        return text

    print(f"| encoder | {' | '.join(sets)} |\n|---|{'---|' * len(sets)}")
    for row, title in ROWS.items():
        print(f"| {title} | {' | '.join(cell(results[row, name]) for name in sets)} |")
    print(measure.hardware())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("sets", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", default=CONTENDERS, choices=CONTENDERS)
    parser.add_argument("--release", type=Path, default=measure.ROOT, help="a checkout to compare auto with")
    args = parser.parse_args()
    out = args.out.resolve()
    for given in args.sets:
        data = build_elpv(out / "elpv/data") if str(given) == "elpv" else given.resolve()
        for seed in args.seeds:
            folder = out / given.name / f"seed{seed}"
            folder.mkdir(parents=True, exist_ok=True)
            for contender in args.only:
                if not (path := folder / f"{contender}.json").exists():
                    path.write_text(json.dumps(run_contender(contender, data, seed, folder, args.release)))
    print_table(out, [given.name for given in args.sets])


if __name__ == "__main__":
    main()
