"""`detect` against torchvision's FCOS, from the same ImageNet ResNet-18, in the same time and precision.

    pip install pycocotools
    python benchmarks/detection.py OUT BCCD AQUARIUM PCB [--minutes 2] [--only detect fcos pool] [--cpu_time]

Both learn from the same images: the first 50 of a set's train split, or all. Both are scored by pycocotools on its
test split, or else on val. `detect` has its whole command timed, with reading the files, scoring 16 images of val and
saving. FCOS gets that time for training alone, with its images decoded beforehand. It has a pyramid of strides 8 to 32
and width 96, two convolutions in each tower, a long side of 320, batches of 4, flips, and AdamW at 0.001 with a warm-
up and a cosine. `pool` is `detect` with the other training images unlabelled. Results are kept in OUT, and only
missing ones are run.

Run it on an idle machine. On a busy one, --cpu_time uses one thread, and counts only the time that this process gets.
"""

import argparse
import contextlib
import io
import json
import math
import time
from pathlib import Path

import measure
import numpy as np
import timm
import torch
from few_label_score import RESNET
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import IntermediateLayerGetter
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import FeaturePyramidNetwork

import diptych
from diptych.configs.sections import DataSettings
from diptych.data.boxes.stored import CROWD, all_boxes
from diptych.data.pixels import PixelFormat
from diptych.data.sources.source import Source
from diptych.data.targets import read_boxes
from diptych.data.views.resizing import squash
from diptych.engine.store.weights import read_weights
from diptych.utils import hardware

FEW = 50
SCORED_IN_THE_RUN = 16
CONTENDERS = ("fcos", "detect", "pool")
LONG_SIDE, WIDTH, BATCH, RATE = 320, 96, 4, 0.001
LEAST_CONFIDENCE = 0.02


def coco_scores(scored: Source, found: list[tuple[np.ndarray, list[str], np.ndarray]]) -> dict[str, float]:
    """`found` has each image's corners, classes and confidences."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    truths = all_boxes(scored)
    classes = sorted({name for boxes in truths for name in boxes.names}.union(*(names for _, names, _ in found)))

    def entry(image: int, corners_4: np.ndarray, name: str) -> dict:
        x1, y1, x2, y2 = map(float, corners_4)
        box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
        return {"image_id": image, "category_id": classes.index(name), **box}

    objects = [
        entry(image, corners_4, name) | {"iscrowd": int(kind == CROWD)}
        for image, boxes in enumerate(truths)
        for corners_4, name, kind in zip(*boxes[:3])
    ]
    results = [
        entry(image, corners_4, name) | {"score": float(confidence)}
        for image, own in enumerate(found)
        for corners_4, name, confidence in zip(*own)
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        true = COCO()
        true.dataset = {
            "images": [{"id": image} for image in range(len(truths))],
            "categories": [{"id": number} for number in range(len(classes))],
            "annotations": [own | {"id": number} for number, own in enumerate(objects, 1)],
        }
        true.createIndex()
        evaluation = COCOeval(true, true.loadRes(results), "bbox")
        evaluation.params.areaRng, evaluation.params.areaRngLbl = [[0, math.inf]], ["all"]
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {"ap": 100 * evaluation.stats[0], "ap50": 100 * evaluation.stats[1]}


def write_list(path: Path, **sides: Source) -> Path:
    rows = [f'"{file}",{split}\n' for split, source in sides.items() for file in source.files()]
    path.write_text("path,split\n" + "".join(rows))
    return path


def run_detect(folder: Path, sides: dict[str, Source], scored: Source, minutes: float, **flags: object) -> dict:
    """`sides` has train and val, and perhaps a pool."""
    data = {"data_path": write_list(folder.with_suffix(".csv"), train=sides["train"], val=sides["val"])}
    if "pool" in sides:
        data = {
            "labels": data["data_path"],
            "data_path": write_list(folder.with_suffix(".pool.csv"), train=sides["pool"]),
        }
    started = time.monotonic()
    run = diptych.detect(exp_dir=folder, init_weight=RESNET, budget_minutes=minutes, **data, **flags)
    seconds = time.monotonic() - started
    answers = diptych.load_model(folder, min_confidence=LEAST_CONFIDENCE)(scored.files())
    found = [(answer.boxes, answer.labels, answer.confidences) for answer in answers]
    return coco_scores(scored, found) | {"seconds": seconds, "steps": run.step}


class ResNetPyramid(torch.nn.Module):
    out_channels = WIDTH

    def __init__(self) -> None:
        super().__init__()
        resnet = timm.create_model("resnet18", num_classes=0)
        resnet.load_state_dict(dict(read_weights(RESNET).backbone))
        self.body = IntermediateLayerGetter(resnet, {f"layer{stage}": str(stage) for stage in (2, 3, 4)})
        self.pyramid = FeaturePyramidNetwork([128, 256, 512], WIDTH)

    def forward(self, images_bchw: torch.Tensor) -> dict[str, torch.Tensor]:
        return self.pyramid(self.body(images_bchw.contiguous(memory_format=torch.channels_last)))


class FullPrecisionHead(FCOSHead):
    """As in `detect`, the losses and the boxes are not computed in half precision."""

    def forward(self, maps: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: output.float() for name, output in super().forward(maps).items()}


def shrunk(source: Source, index: int) -> torch.Tensor:
    image_hwc = PixelFormat(3, None).convert(source.read(index))
    height, width = (round(side * LONG_SIDE / max(image_hwc.shape[:2])) for side in image_hwc.shape[:2])
    return torch.tensor(squash(image_hwc, (height, width))).permute(2, 0, 1)


def run_fcos(train: Source, scored: Source, seconds: float) -> dict:
    truths, images = all_boxes(train), [shrunk(train, index) for index in range(len(train))]
    classes = sorted({name for boxes in truths for name in boxes.names})
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    precision, rng = hardware.pick_precision("auto", device), np.random.default_rng(0)
    torch.manual_seed(0)
    fcos = FCOS(
        ResNetPyramid(),
        len(classes),
        min_size=LONG_SIDE,
        max_size=LONG_SIDE,
        anchor_generator=AnchorGenerator(((8,), (16,), (32,)), ((1.0,),) * 3),
        head=FullPrecisionHead(WIDTH, 1, len(classes), num_convs=2),
        score_thresh=LEAST_CONFIDENCE,
        detections_per_img=100 * len(classes),
    ).to(device, memory_format=torch.channels_last)
    # Its distances go through a ReLU. From a bias of 0 they can all die in the first steps, and it then finds nothing.
    torch.nn.init.ones_(fcos.head.regression_head.bbox_reg.bias)
    optimizer = torch.optim.AdamW(fcos.parameters(), fused=True)

    def example(index: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        image_chw = images[index]
        corners_n4 = truths[index].at_shape(image_chw.shape[1:]).corners_n4
        if rng.random() < 0.5:
            image_chw = image_chw.flip(2)
            corners_n4[:, [0, 2]] = image_chw.shape[2] - corners_n4[:, [2, 0]]
        target = {"boxes": torch.tensor(corners_n4).float(), "labels": torch.tensor(truths[index].labels(classes))}
        return image_chw.to(device) / 255, {name: values.to(device) for name, values in target.items()}

    started, steps, order = time.monotonic(), 0, []
    while (progress := (time.monotonic() - started) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = RATE * min(progress / 0.05, (1 + math.cos(math.pi * progress)) / 2)
        order = order if len(order) >= BATCH else rng.permutation(len(images)).tolist()
        batch, targets = zip(*(example(order.pop()) for _ in range(BATCH)))
        with hardware.autocast(precision, device):
            losses = fcos(list(batch), list(targets))
        sum(losses.values()).backward()
        optimizer.step()
        optimizer.zero_grad()
        steps += 1

    found = []
    with torch.no_grad():
        for index, true in enumerate(all_boxes(scored)):
            [answer] = fcos.eval()([(image_chw := shrunk(scored, index)).to(device) / 255])
            scale_4 = np.tile(np.divide(true.shape, image_chw.shape[1:])[::-1], 2)
            names = [classes[label] for label in answer["labels"].tolist()]
            found.append((answer["boxes"].cpu().numpy() * scale_4, names, answer["scores"].cpu().numpy()))
    return coco_scores(scored, found) | {"seconds": seconds, "steps": steps}


def run_contender(contender: str, data: Path, folder: Path, count: int, minutes: float) -> dict:
    splits = read_boxes(DataSettings(data_path=(str(data),)))
    sides = {"train": splits.train.subset(slice(count or None)), "val": splits.val.subset(slice(SCORED_IN_THE_RUN))}
    if contender == "fcos":
        with hardware.configured():
            return run_fcos(sides["train"], splits.test or splits.val, 60 * minutes)
    if contender == "pool":
        sides["pool"] = splits.train.subset(slice(count, None))
    return run_detect(folder, sides, splits.test or splits.val, minutes)


def count_cpu_time() -> None:
    torch.set_num_threads(1)
    hardware.usable_cores = lambda: 1
    time.monotonic = time.perf_counter = time.process_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("sets", type=Path, nargs="+")
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--images", type=int, nargs="+", default=[FEW, 0], help="0 means all")
    parser.add_argument("--only", nargs="+", default=CONTENDERS, choices=CONTENDERS)
    parser.add_argument("--cpu_time", action="store_true")
    args = parser.parse_args()
    if args.cpu_time:
        count_cpu_time()
    for data in args.sets:
        for count in args.images:
            for contender in (name for name in args.only if count or name != "pool"):
                folder = args.out.resolve() / data.name / f"{contender}_{count or 'all'}"
                folder.parent.mkdir(parents=True, exist_ok=True)
                if not (path := folder.with_suffix(".json")).exists():
                    path.write_text(json.dumps(run_contender(contender, data.resolve(), folder, count, args.minutes)))
    for path in sorted(args.out.glob("*/*.json")):
        line = "{}, {}: AP {ap:.1f}, AP50 {ap50:.1f}, {steps} steps in {seconds:.0f} s"
        print(line.format(path.parent.name, path.stem, **json.loads(path.read_text())))
    print(measure.hardware())


if __name__ == "__main__":
    main()
