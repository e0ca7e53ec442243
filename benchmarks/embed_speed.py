"""How much of the bare forward pass's speed does `embed` keep, from JPEG files to the written archive?

    python benchmarks/embed_speed.py PHOTOS [--images 1000]

The bare pass is the same network, precision, layout and batch on a tensor that is already in memory. A machine's speed
drifts, so one bare pass follows each of embed's batches, and its time is taken off embed's. That suits a CPU, where
embed has no loader processes that would work on in the meantime; with any, the share is flattered.
"""

import argparse
import itertools
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import measure
import torch

from diptych import dist, embed
from diptych.data.loader import Batch
from diptych.data.sources.source import Source
from diptych.engine.inference.predictor import Predictor
from diptych.engine.store.feature_cache import FeatureCache
from diptych.models.backbones.encoders import get_encoder
from diptych.utils import hardware


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, help="a flat folder of photographs")
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--images", type=int, default=1000, help="the photographs are copied up to this count")
    args = parser.parse_args()
    dist.initialize()
    hardware.configure()
    encoder, bare_seconds, batches = get_encoder(args.model, input_size=(224, 224)).eval(), [], Predictor.batches

    def taking_turns(predictor: Predictor, source: Source) -> Iterator[Batch]:
        images_bchw = torch.randn(predictor.batch_size, 224, 224, 3, device=predictor.device).permute(0, 3, 1, 2)
        for batch in batches(predictor, source):
            yield batch
            started = time.perf_counter()
            with torch.inference_mode(), hardware.autocast(predictor.precision, predictor.device):
                encoder(images_bchw[: len(batch.indices)]).cpu()
            bare_seconds.append(time.perf_counter() - started)

    Predictor.batches = taking_turns
    FeatureCache.get = lambda cache, key: None  # or each copy of a photograph would cost nothing
    with tempfile.TemporaryDirectory() as folder:
        torch.save(encoder.state_dict(), f"{folder}/weights.pth")
        encoder.to(dist.get_device(), memory_format=torch.channels_last)
        Path(folder, "photos").mkdir()
        for number, file in zip(range(args.images), itertools.cycle(sorted(args.photos.iterdir()))):
            shutil.copyfile(file, f"{folder}/photos/{number:06}{file.suffix}")
        paths = {"data_path": f"{folder}/photos", "init_weight": f"{folder}/weights.pth", "out": f"{folder}/f.npz"}
        started = time.perf_counter()
        embed(**paths, model=args.model, input_size=224)
        bare = sum(bare_seconds)
        own = time.perf_counter() - started - bare
    print(f"{measure.hardware()}\n{args.model} at 224 px, {args.images:,} files, with embed's scan and set-up")
    print(f"bare {args.images / bare:.1f} images/s, embed {args.images / own:.1f}: {bare / own:.0%}")


if __name__ == "__main__":
    main()
