"""One 640 x 480 frame through `load_model`, against the exported file in ONNX Runtime.

    python benchmarks/one_frame.py MODEL [MODEL ...] [--images FOLDER]

A model is the file of `linear --out`, or the folder of `finetune` or `segment`. Both sides get the frame as an array
and resize it themselves. They take turns, since a machine's speed drifts, and the medians are compared. With
`--images`, a classifier's answers for those are also compared with `predict`'s.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import measure
import numpy as np

import diptych

TURNS, CALLS = 5, 8
PAUSE = 0.3  # seconds, in which the other library's threads stop spinning


def median_milliseconds(*contenders: Callable[[], Any]) -> list[float]:
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(TURNS):
        for contender, own in zip(contenders, times):
            time.sleep(PAUSE)
            for _ in range(CALLS):
                started = time.perf_counter()
                contender()
                own.append(1000 * (time.perf_counter() - started))
    return [statistics.median(own) for own in times]


def compare_speed(weights: Path) -> str:
    printed: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "model.onnx")
        exec(diptych.export(init_weight=weights, format="onnx", with_preprocessing=True, out=out).usage, printed)
    model, session = diptych.load_model(weights), printed["session"]
    frame_hwc = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)
    ours, theirs = median_milliseconds(lambda: model(frame_hwc), lambda: session.run(None, {"image": frame_hwc}))
    return f"load_model {ours:.1f} ms, ONNX Runtime {theirs:.1f} ms: {ours / theirs:.2f} times"


def compare_answers(weights: Path, images: Path) -> str:
    found = diptych.predict(data_path=images, init_weight=weights, probabilities=True)
    answers = diptych.load_model(weights)([images / path for path in found.paths])
    differing = sum(answer.label != label for answer, label in zip(answers, found.labels))
    largest = np.abs([list(answer.probabilities.values()) for answer in answers] - found.probabilities).max()
    return f"{differing} of {len(answers):,} labels differ, and probabilities by at most {largest:.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--images", type=Path)
    args = parser.parse_args()
    lines = [f"{weights}: {compare_speed(weights)}" for weights in args.models]
    lines += [f"{weights}: {compare_answers(weights, args.images)}" for weights in args.models if args.images]
    print(*lines, measure.hardware(), sep="\n")


if __name__ == "__main__":
    main()
