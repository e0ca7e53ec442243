"""Coffee leaves: four diseases as several labels, and their severity as a number, beside scikit-learn.

    python benchmarks/coffee.py DATA OUT [--finetune] [--ep N] [--weights W] [--input_size S] [--splits N]

DATA has the dataset.csv and the leaf/ of Esgario, Krohling and Ventura (esgario/lara2018). Each split draws 60% of the
leaves to learn from, 15% as val and 25% as test. scikit-learn gets the features that `linear` reads, and all figures
are scikit-learn's own, on the test leaves. `finetune` runs on the first split.
"""

import argparse
import csv
import time
import warnings
from collections import defaultdict
from pathlib import Path

import measure  # noqa: F401 (it makes this checkout the package diptych)
import numpy as np
from sklearn import linear_model, metrics
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import diptych

DISEASES = ["miner", "rust", "phoma", "cercospora"]
TARGETS = {"labels": DISEASES, "number": ["severity"]}
PEERS = {
    "LogisticRegression, Ridge": (linear_model.LogisticRegression(max_iter=1000), linear_model.Ridge()),
    "LogisticRegressionCV, RidgeCV": (
        linear_model.LogisticRegressionCV(Cs=np.logspace(-4, 1, 6), scoring="neg_log_loss", max_iter=1000),
        linear_model.RidgeCV(np.logspace(-1, 5, 19)),
    ),
}


def write_list(path: Path, leaves: list[dict[str, str]], sides: np.ndarray) -> Path:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["path", *DISEASES, "severity", "split"], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(leaf | {"split": side} for leaf, side in zip(leaves, sides))
    return path


def label_scores(has_nk: np.ndarray, probabilities_nk: np.ndarray, given_nk: np.ndarray) -> dict[str, float]:
    return {
        "mAP": 100 * metrics.average_precision_score(has_nk, probabilities_nk),
        "macro F1": 100 * metrics.f1_score(has_nk, given_nk, average="macro"),
    }


def number_scores(grades_n: np.ndarray, values_n: np.ndarray) -> dict[str, float]:
    kappa = metrics.cohen_kappa_score(grades_n, values_n.round().astype(int), weights="quadratic")
    return {"MAE": metrics.mean_absolute_error(grades_n, values_n), "kappa": kappa}


def ours(models: dict[str, Path], test_list: Path, has_nk: np.ndarray, grades_n: np.ndarray) -> dict[str, float]:
    labels = diptych.predict(data_path=test_list, init_weight=models["labels"], probabilities=True)
    numbers = diptych.predict(data_path=test_list, init_weight=models["number"])
    given_nk = np.array([[name in own for name in DISEASES] for own in labels.labels])
    inside = {"within the intervals": 100 * np.mean((numbers.lows <= grades_n) & (grades_n <= numbers.highs))}
    return label_scores(has_nk, labels.probabilities, given_nk) | number_scores(grades_n, numbers.values) | inside


def compare(options: argparse.Namespace) -> None:
    with (options.data / "dataset.csv").open() as file:
        leaves = [row | {"path": str(options.data.resolve() / f"leaf/{row['id']}.jpg")} for row in csv.DictReader(file)]
    has_nk = np.array([[int(leaf[name]) for name in DISEASES] for leaf in leaves])
    grades_n = np.array([int(leaf["severity"]) for leaf in leaves])
    options.out.mkdir(parents=True, exist_ok=True)
    encoder = {"init_weight": options.weights, "input_size": options.input_size, "resize": "squash"}
    everything = write_list(options.out / "all.csv", leaves, np.full(len(leaves), "train"))
    features_nd = np.array(diptych.embed(data_path=everything, **encoder).features)

    found: dict[str, list[dict[str, float]]] = defaultdict(list)
    for seed in range(options.splits):
        place_n = np.random.default_rng(seed).permutation(len(leaves)) / len(leaves)
        sides = np.select([place_n < 0.6, place_n < 0.75], ["train", "val"], "test")
        train, test = sides == "train", sides == "test"
        whole = write_list(options.out / f"split{seed}.csv", leaves, sides)
        test_list = write_list(options.out / f"new{seed}.csv", list(np.array(leaves)[test]), sides[test])

        for name, (logistic, ridge) in PEERS.items():
            labeller = make_pipeline(StandardScaler(), OneVsRestClassifier(logistic))
            probabilities_nk = labeller.fit(features_nd[train], has_nk[train]).predict_proba(features_nd[test])
            grader = make_pipeline(StandardScaler(), ridge).fit(features_nd[train], grades_n[train])
            values_n = grader.predict(features_nd[test]).clip(grades_n.min(), grades_n.max())
            of_labels = label_scores(has_nk[test], probabilities_nk, probabilities_nk > 0.5)
            found[name].append(of_labels | number_scores(grades_n[test], values_n))

        for command in ["linear"] + ["finetune"] * (options.finetune and seed == 0):
            models, started = {}, time.process_time()
            for target, columns in TARGETS.items():
                models[target] = options.out / f"{command}_{target}{seed}{'.pth' * (command == 'linear')}"
                place = (
                    {"out": models[target], "overwrite": True}
                    if command == "linear"
                    else {"exp_dir": models[target], "ep": options.ep}
                )
                flags = {"label_column": columns, "target": target, "dataloader_workers": 0}
                getattr(diptych, command)(data_path=whole, **encoder, **flags, **place)
            seconds = {"CPU s": time.process_time() - started}
            found[command].append(ours(models, test_list, has_nk[test], grades_n[test]) | seconds)

    for name, rows in found.items():
        print(name)
        for score in rows[0]:
            values = [row[score] for row in rows]
            print(f"  {score}: {np.mean(values):.3f}, by split {', '.join(f'{value:.3f}' for value in values)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--finetune", action="store_true")
    parser.add_argument("--ep", type=float, help="the epochs of finetune, if not its default")
    parser.add_argument("--weights", default="timm:resnet18.a1_in1k")
    parser.add_argument("--input_size", default="96x192")
    parser.add_argument("--splits", type=int, default=3)
    warnings.simplefilter("ignore", FutureWarning)  # of defaults that scikit-learn will change
    compare(parser.parse_args())
