"""The peer: MoCo v2 on ResNet-18 with lightly, as its documentation shows it, or hand-tuned.

    python benchmarks/lightly_moco.py CIFAR10/train --minutes 10 --snapshots OUT

Prints one JSON line. Snapshots of the backbone are taken off the clock, to be scored like any other weights.
"""

import argparse
import copy
import itertools
import json
import math
import os
import time
from pathlib import Path

import torch
import torchvision
from lightly.data import LightlyDataset
from lightly.loss import NTXentLoss
from lightly.models.modules import MoCoProjectionHead
from lightly.models.utils import deactivate_requires_grad, update_momentum
from lightly.transforms.moco_transform import MoCoV2Transform
from torch import nn

SNAPSHOT_SHARES = (0.0, 0.1, 0.3, 0.6)
UNTIMED_STEPS = 2


def lightly_dataset(folder: str, size: int) -> LightlyDataset:
    return LightlyDataset(folder, transform=MoCoV2Transform(input_size=size))


def train(args: argparse.Namespace) -> dict[str, float]:
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    layout = torch.channels_last if args.tuned else torch.contiguous_format
    backbone = torchvision.models.resnet18()
    backbone.fc = nn.Identity()
    query = nn.Sequential(backbone, MoCoProjectionHead(512, 512, 128)).to(device, memory_format=layout)
    key = copy.deepcopy(query)
    deactivate_requires_grad(key)
    criterion = NTXentLoss(temperature=0.1, memory_bank_size=(4096, 128)).to(device)
    optimizer = torch.optim.SGD(query.parameters(), lr=0.06, momentum=0.9, weight_decay=5e-4)
    loader = torch.utils.data.DataLoader(
        lightly_dataset(args.folder, args.size),
        batch_size=args.batch,
        shuffle=True,
        drop_last=True,
        num_workers=min(8, os.cpu_count() or 1) if args.tuned else 8,
        persistent_workers=args.tuned,
        pin_memory=args.tuned and device.type == "cuda",
    )

    def snapshot(seconds: float) -> None:
        if args.snapshots:
            args.snapshots.mkdir(parents=True, exist_ok=True)
            torch.save(backbone.state_dict(), args.snapshots / f"{round(seconds)}.pth")

    budget, due, clock = args.minutes * 60, list(SNAPSHOT_SHARES), [0.0]
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    while clock[-1] < budget or len(clock) < UNTIMED_STEPS + 3:
        if due and clock[-1] >= due[0] * budget:
            snapshot(due.pop(0) * budget)
        started = time.perf_counter()
        first, second = (view.to(device, memory_format=layout) for view in next(batches)[0])
        optimizer.param_groups[0]["lr"] = 0.03 * (1 + math.cos(math.pi * min(1, clock[-1] / budget)))
        update_momentum(query, key, m=0.99)
        with torch.autocast(device.type, torch.bfloat16, enabled=args.bf16):
            queries, keys = query(first), key(second).detach()
        loss = criterion(queries.float(), keys.float())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        clock.append(clock[-1] + time.perf_counter() - started)
    snapshot(budget)
    steps = len(clock) - 1
    return {"steps": steps, "images_per_sec": args.batch * (steps - UNTIMED_STEPS) / (clock[-1] - clock[UNTIMED_STEPS])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--tuned", action="store_true", help="channels-last, workers fitted to the cores and kept")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--snapshots", type=Path)
    print(json.dumps(train(parser.parse_args())))
