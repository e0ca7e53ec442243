"""`auto --min_speed` beside a linear head on DINOv2-S's joined layers at 224 px, from the same random labels.

    python benchmarks/fast_model.py OUT EUROSAT BLOOD

A set is a folder with train/ and val/. auto gets train/ and the labels, and is asked for 20 times the peer's speed.
Both are then scored on val/, and timed in turns as `load_model` answers lists of its files.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

import diptych

PEER = {"init_weight": "hf:facebook/dinov2-small", "input_size": 224, "features": "layers"}
TURNS, SECONDS = 5, 1.0


def draw_labels(train: Path, per_class: int, seed: int, out: Path) -> None:
    rng = np.random.default_rng(seed)
    drawn = [rng.permutation(sorted(map(str, folder.iterdir())))[:per_class] for folder in sorted(train.iterdir())]
    out.write_text("path,label\n" + "".join(f"{path},{Path(path).parent.name}\n" for paths in drawn for path in paths))


def images_per_second(model, files: list[Path]) -> float:
    batch, count, started = model.predictor.batch_size, 0, time.perf_counter()
    while time.perf_counter() - started < SECONDS:
        count += len(model([files[(count + place) % len(files)] for place in range(batch)]))
    return count / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("sets", type=Path, nargs="+")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--per_class", type=int, default=10)
    parser.add_argument("--times", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for data in args.sets:
        (folder := args.out / data.name).mkdir(parents=True, exist_ok=True)
        labels, files = folder / "labels.csv", sorted(data.glob("val/*/*"))
        draw_labels(data.resolve() / "train", args.per_class, args.seed, labels)
        diptych.linear(data_path=labels, out=folder / "peer.pth", overwrite=True, **PEER)
        peer = diptych.load_model(folder / "peer.pth")
        flags = {"data_path": data / "train", "labels": labels, "budget_minutes": args.minutes}
        if not (folder / "auto").exists():
            flags["min_speed"] = round(args.times * max(images_per_second(peer, files) for _ in range(TURNS)))
        started = time.monotonic()
        found = diptych.auto(exp_dir=folder / "auto", **flags)
        minutes = (time.monotonic() - started) / 60

        own = diptych.load_model(found.path)
        speeds = [[images_per_second(model, files) for model in (own, peer)] for _ in range(TURNS)]
        own_top1, peer_top1 = (
            diptych.predict(data_path=data / "val", init_weight=weights).scores["predict_top1"]
            for weights in (found.path, folder / "peer.pth")
        )
        print(
            f"{data.name}: auto {own_top1:.1f}% after {minutes:.1f} minutes, the peer {peer_top1:.1f}%. "
            f"{statistics.median(own / peer for own, peer in speeds):.1f} times as fast; images a second: "
            f"{np.median(speeds, axis=0).round(1)}. auto said: {found.verdict}",
            flush=True,
        )


if __name__ == "__main__":
    main()
