"""Memory: what accumulation and recomputing save, and whether a long run grows.

    python benchmarks/memory.py peak PHOTOS
    python benchmarks/memory.py growth CIFAR10 [--minutes 20]

Figures are what all of a run's processes have allocated, without mapped files such as PyTorch's libraries.
"""

import argparse
import statistics
import tempfile

import measure

PEAK = "--method simclr --model resnet18 --input_size 96 --bs 128 --bn_group_size 16 --max_steps 2 --eval_images 16"
GROWTH = "--config cifar10_fast --method moco --dataloader_workers 1 --save_minutes 1"


def peak(data: str) -> None:
    print(f"{PEAK}\n\n| flags | peak MB | last loss |\n|---|---|---|")
    for flags in ("", "--accum_steps 8", "--grad_checkpoint"):
        with tempfile.TemporaryDirectory() as folder:
            words = ("--exp_dir", folder, "--data_path", data, *PEAK.split(), *flags.split())
            result = measure.run(*measure.MAIN, *words, every=0.2, meter=measure.allocated_megabytes)
            rows = measure.training_rows(folder)
        print(f"| `{flags}` | {result.peak_mb:.0f} | {rows[-1]['loss']:.4f} |")


def growth(data: str, minutes: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        words = ("--exp_dir", folder, "--data_path", data, *GROWTH.split(), "--ep", 10_000, "--eval_every", 500)
        result = measure.run(*measure.MAIN, *words, limit=60 * minutes, meter=measure.allocated_megabytes)
        steps = measure.training_rows(folder)[-1]["step"]
    tenths = [[mb for at, mb in result.memory if int(at / 6 / minutes) == tenth] for tenth in range(10)]
    medians = [statistics.median(values) for values in tenths]
    print(f"{GROWTH}: {steps} steps. Median MB in each tenth of {minutes:g} minutes: {[round(mb) for mb in medians]}")
    print(f"From the second tenth to the last: {medians[-1] / medians[1] - 1:+.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("peak", "growth"))
    parser.add_argument("data")
    parser.add_argument("--minutes", type=float, default=20)
    args = parser.parse_args()
    peak(args.data) if args.what == "peak" else growth(args.data, args.minutes)
    print(measure.hardware())
