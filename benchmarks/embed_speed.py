"""How much of the bare forward pass's speed does `embed` keep, from JPEG files to the written archive?

    python benchmarks/embed_speed.py PHOTOS

The bare pass is the same network, precision, memory layout and batch on a tensor that is already in memory. It is
timed before and after, because a machine's speed drifts. The photos are copied until they last about --seconds.
"""

import argparse
import itertools
import json
import shutil
import tempfile
import time
from pathlib import Path

import measure
import torch

import dist
from configs.schema import Config
from data.pixels import PixelFormat
from data.sources import open_data
from engine.evaluation import Evaluator
from models.encoders import get_encoder
from utils import hardware

WARM_UP_BATCHES = 3


@torch.inference_mode()
def bare_speed(encoder: torch.nn.Module, evaluator: Evaluator, seconds: float) -> float:
    images_bchw = torch.randn(evaluator.batch_size, 3, *evaluator.size, device=evaluator.device)
    images_bchw = images_bchw.contiguous(memory_format=torch.channels_last)
    with hardware.autocast(evaluator.precision, evaluator.device):
        for _ in range(WARM_UP_BATCHES):
            encoder(images_bchw).cpu()
        started, count = time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            count += len(encoder(images_bchw).cpu())
    return count / (time.perf_counter() - started)


def copy_photos(photos: Path, folder: Path, count: int) -> None:
    source = open_data([str(photos)]).all
    folder.mkdir()
    for number, index in zip(range(count), itertools.cycle(range(len(source)))):
        file = photos / source.name(index)
        shutil.copyfile(file, folder / f"{number:06}{file.suffix}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, help="a folder of photographs")
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--input_size", type=int, default=224)
    parser.add_argument("--seconds", type=float, default=36, help="of embedding; the bare pass gets half as many")
    args = parser.parse_args()

    dist.initialize()
    hardware.configure()
    config = Config.from_dict({"input_size": args.input_size, "mean": [0.5] * 3, "std": [0.25] * 3})
    evaluator = Evaluator(config, PixelFormat(3, None))  # for the batch and the precision that embed will choose
    encoder = get_encoder(args.model, input_size=evaluator.size).eval()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        torch.save(encoder.state_dict(), folder / "weights.pth")
        encoder.to(evaluator.device, memory_format=torch.channels_last)
        before = bare_speed(encoder, evaluator, args.seconds / 4)
        copy_photos(args.photos, folder / "photos", max(1, round(before * args.seconds)))
        command = measure.run(
            *(*measure.MAIN, "embed", "--data_path", folder / "photos", "--init_weight", folder / "weights.pth"),
            *("--model", args.model, "--input_size", args.input_size, "--exp_dir", folder, "--out", folder / "f.npz"),
        )
        after = bare_speed(encoder, evaluator, args.seconds / 4)
        row = json.loads((folder / "metrics.jsonl").read_text())

    bare, embed = (before + after) / 2, row["embed_samples_per_second"]
    print(measure.hardware())
    print(f"{args.model} at {args.input_size} px, {evaluator.precision}, batch {evaluator.batch_size}")
    print(f"bare forward pass: {bare:.1f} images/s ({before:.1f} before, {after:.1f} after)")
    print(f"embed: {embed:.1f} images/s on {row['images']:,} files, {embed / bare:.0%} of the bare pass")
    print(
        f"start-up and exit, not counted above: {command.seconds - row['embed_runtime']:.1f} s; with them, "
        f"{row['images'] / command.seconds / bare:.0%}. Peak memory {command.peak_mb:,.0f} MB"
    )


if __name__ == "__main__":
    main()
