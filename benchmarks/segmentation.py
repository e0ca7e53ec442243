"""`segment` against segmentation_models_pytorch's U-Net, from the same ImageNet ResNet-18 and in the same time.

    pip install segmentation_models_pytorch
    python benchmarks/segmentation.py OUT POLYPS CAMVID [--minutes 2] [--only segment pool unet pretrained]

A set has train/ and val/, each with images/ and masks/. Both train on the same masks, and are scored by the same code
on val/, at the masks' size. `segment` has its whole command timed, with reading the files and scoring. The U-Net gets
that time for training alone. It has the same input size, batch, precision, memory layout, crops, flips and colours,
with cross-entropy plus Dice, AdamW at 0.001, a warm-up and a cosine. `pretrained` first continues the ResNet for as
long again on the images of train/. `pool` is `segment --labels` with the same few masks and the same time, and the
other images of train/ unlabelled. Run it on an idle machine. Results are kept in OUT, and only missing ones are run.
"""

import argparse
import contextlib
import json
import math
import time
from pathlib import Path

import measure
import numpy as np
import torch
import torch.nn.functional as F
from few_label_score import RESNET
from PIL import Image
from sklearn.metrics import confusion_matrix

import diptych
from diptych.configs.settings import UserFlags
from diptych.data.masks.legend import VOID
from diptych.engine.resolve.resume import resumed_settings
from diptych.engine.store.run.checkpoint import load_checkpoint
from diptych.engine.store.weights import read_weights
from diptych.engine.tasks import get_task
from diptych.engine.training import build
from diptych.utils import hardware

FEW = 20
CONTENDERS = ("segment", "pool", "unet", "pretrained")
CONTINUING = "--config continue_fast --train_blocks 3 --input_size 128 --small_size 64"


def miou(data: Path, predicted: dict[str, np.ndarray], values: list[int]) -> float:
    """`predicted` has a mask in the files' own values for each stem in val/. Other values than these are void."""
    true = [np.array(Image.open(path).convert("L")) for path in sorted(data.glob("val/masks/*"))]
    ours = [predicted[path.stem] for path in sorted(data.glob("val/masks/*"))]
    counts_cc = confusion_matrix(
        *(np.concatenate([mask.ravel() for mask in side]) for side in (true, ours)), labels=values
    )
    return 100 * float(np.mean(counts_cc.diagonal() / (counts_cc.sum(0) + counts_cc.sum(1) - counts_cc.diagonal())))


def run_segment(
    data: Path, folder: Path, weights: str | Path, masks: int | None, minutes: float, pool: bool = False
) -> dict[str, float]:
    started = time.monotonic()
    images = {"data_path": data / "train/images", "labels": data} if pool else {"data_path": data}
    run = diptych.segment(exp_dir=folder, init_weight=weights, labels_per_class=masks, budget_minutes=minutes, **images)
    seconds = time.monotonic() - started
    found = diptych.predict(data_path=data / "val/images", init_weight=folder / "last.pth", out=folder / "masks")
    predicted = {Path(path).stem: np.array(Image.open(mask)) for path, mask in zip(found.paths, found.masks)}
    values = [int(name) for name in read_weights(str(folder)).classes]
    return {"miou": miou(data, predicted, values), "seconds": seconds, "steps": run.step}


def run_unet(data: Path, ours: Path, seconds: float) -> dict[str, float]:
    """It is fed by the loader of our run in the folder `ours`, so that only the networks and their training differ."""
    import segmentation_models_pytorch as smp

    checkpoint = load_checkpoint(ours / "checkpoint.pth")
    settings, task = resumed_settings(checkpoint, UserFlags({"method": "segment"})), get_task("segment")
    train = task.open_splits(settings.data, settings.run.seed).train
    task.resume(checkpoint, settings, train)
    feed = build.build_feed(settings, task)
    torch.manual_seed(0)
    unet = smp.Unet("resnet18", encoder_weights=None, classes=len(checkpoint.classes))
    unet.encoder.load_state_dict(dict(read_weights(RESNET).backbone))
    unet.to(feed.device, memory_format=torch.channels_last)
    dice = smp.losses.DiceLoss("multiclass", ignore_index=VOID)
    optimizer = torch.optim.AdamW(unet.parameters(), fused=True)
    started, steps = time.monotonic(), 0
    with contextlib.closing(build.build_loader(settings, task, train)) as loader:
        for steps, batch in enumerate(loader):  # noqa: B007 (it is reported)
            if (progress := (time.monotonic() - started) / seconds) >= 1:
                break
            optimizer.param_groups[0]["lr"] = 0.001 * min(progress / 0.05, (1 + math.cos(math.pi * progress)) / 2)
            [images_bchw], masks_bhw = feed(batch)
            with hardware.autocast(settings.compute.precision, feed.device):
                logits_bchw = unet(images_bchw).float().contiguous()
            (F.cross_entropy(logits_bchw, masks_bhw, ignore_index=VOID) + dice(logits_bchw, masks_bhw)).backward()
            optimizer.step()
            optimizer.zero_grad()

    values, preprocess = [int(name) for name in checkpoint.classes], diptych.load_encoder(ours).preprocess
    predicted = {}
    with torch.no_grad():
        for path in data.glob("val/images/*"):
            logits_1chw = unet.eval()(preprocess(path)[None].to(feed.device))
            classes_hw = F.interpolate(logits_1chw, Image.open(path).size[::-1], mode="bilinear")[0].max(0).indices
            predicted[path.stem] = np.array(values, np.uint8)[classes_hw.cpu()]
    return {"miou": miou(data, predicted, values), "seconds": seconds, "steps": steps}


def run_contender(contender: str, data: Path, folder: Path, masks: int | None, minutes: float) -> dict[str, float]:
    ours = folder / f"segment_{masks or 'all'}"
    if contender == "segment":
        return run_segment(data, ours, RESNET, masks, minutes)
    if contender == "pool":
        return run_segment(data, folder / f"pool_{masks}", RESNET, masks, minutes, pool=True)
    if contender == "unet":
        with hardware.configured():
            return run_unet(data, ours, max(60 * minutes, json.loads(ours.with_suffix(".json").read_text())["seconds"]))
    flags = (*CONTINUING.split(), "--init_weight", RESNET, "--budget_minutes", minutes)
    measure.run(*measure.MAIN, *flags, "--exp_dir", folder / "encoder", "--data_path", data / "train/images")
    return run_segment(data, folder / f"pretrained_{masks or 'all'}", folder / "encoder", masks, minutes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("sets", type=Path, nargs="+")
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--masks", type=int, nargs="+", default=[FEW, 0], help="0 means all")
    parser.add_argument("--only", nargs="+", default=CONTENDERS, choices=CONTENDERS)
    args = parser.parse_args()
    for data in args.sets:
        folder = args.out.resolve() / data.name
        for masks in args.masks:
            for contender in (name for name in args.only if masks or name != "pool"):
                if not (path := folder / f"{contender}_{masks or 'all'}.json").exists():
                    path.write_text(
                        json.dumps(run_contender(contender, data.resolve(), folder, masks or None, args.minutes))
                    )
    for path in sorted(args.out.glob("*/*.json")):
        print(
            "{}, {}: mIoU {miou:.1f}, {steps} steps in {seconds:.0f} s".format(
                path.parent.name, path.stem, **json.loads(path.read_text())
            )
        )
    print(measure.hardware())


if __name__ == "__main__":
    main()
