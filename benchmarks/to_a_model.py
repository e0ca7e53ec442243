"""`linear` against `finetune`, and ONNX against `predict`.

    python benchmarks/to_a_model.py OUT EUROSAT BLOOD [--only finetune onnx] [--init_weight W] [--input_size N]

A set is a folder with train/ and val/. Every score is the top-1 on val/. A finetuning run's is that of its last step,
which chose nothing.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import measure
import numpy as np
from few_label_score import RESNET
from PIL import Image

import diptych

ONNX_IMAGES = 300


def finetune_against_linear(data: Path, folder: Path, weights: dict[str, Any]) -> list[str]:
    lines = []
    for labels in (10, 100):
        flags = {"data_path": data, "labels_per_class": labels, **weights}
        linear = diptych.linear(**flags)
        started = time.monotonic()
        top1 = diptych.finetune(exp_dir=folder / f"finetune{labels}", **flags).scores["val_top1"]
        seconds = time.monotonic() - started
        lines.append(f"{labels} labels a class: linear {linear.top1:.1f}, finetune {top1:.1f} in {seconds:.0f} s")
    return lines


def onnx_against_predict(data: Path, folder: Path, weights: dict[str, Any]) -> list[str]:
    """On images of val/ that were resized to 32 to 400 px a side. A third are grey, and half are JPEGs."""
    rng = np.random.default_rng(0)
    (folder / "mixed").mkdir(exist_ok=True)
    for number, path in enumerate(rng.permutation(sorted(data.glob("val/*/*")))[:ONNX_IMAGES]):
        image = Image.open(path).convert("RGB" if number % 3 else "L").resize(rng.integers(32, 400, 2).tolist())
        image.save(folder / "mixed" / f"{number}.{'png' if number % 2 else 'jpg'}")
    classifier = diptych.linear(
        data_path=data, labels_per_class=30, out=folder / "classifier.pth", overwrite=True, **weights
    ).path
    ours = diptych.predict(data_path=folder / "mixed", init_weight=classifier, probabilities=True)
    exported = diptych.export(init_weight=classifier, format="onnx", out=folder / "m.onnx", with_preprocessing=True)
    printed: dict[str, Any] = {}
    exec(exported.usage, printed)
    images = (np.atleast_3d(Image.open(folder / "mixed" / path)) for path in ours.paths)
    theirs_nc = np.concatenate([printed["session"].run(["probabilities"], {"image": image})[0] for image in images])
    differing = np.count_nonzero(theirs_nc.argmax(1) != ours.probabilities.argmax(1))
    largest = np.abs(theirs_nc - ours.probabilities).max()
    return [f"ONNX: {differing} of {len(theirs_nc)} labels differ, and probabilities by at most {largest:.1e}"]


PARTS = {"finetune": finetune_against_linear, "onnx": onnx_against_predict}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("sets", type=Path, nargs="+")
    parser.add_argument("--only", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument("--init_weight", default=RESNET)
    parser.add_argument("--input_size", type=int)
    args = parser.parse_args()
    weights = {"init_weight": args.init_weight, "input_size": args.input_size}
    lines = []
    for data in args.sets:
        folder = args.out.resolve() / data.name
        folder.mkdir(parents=True, exist_ok=True)
        lines += [f"{data.name}, {line}" for part in args.only for line in PARTS[part](data.resolve(), folder, weights)]
    print("\n".join([*lines, measure.hardware()]))


if __name__ == "__main__":
    main()
