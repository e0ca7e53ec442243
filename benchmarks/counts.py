"""What a step would cost on a GPU, in operators and in bytes moved, beside plain PyTorch. It needs no GPU.

    python benchmarks/counts.py [PHOTOS] [--profile]

ResNet-50 at 224 px, batch 256, channels-last, in bf16. An operator on a list of tensors counts once, as does one that
is several kernels. Its bytes are those of its arguments and results. The count stops at an operator that would make the
host wait. With a folder of photographs, the cost of loading follows.
"""

import argparse
import copy
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import measure  # noqa: F401 (it makes the checkout importable)

# isort: split
import fake_gpu
import loading
import timm.optim
import torch
import torch.nn.functional as F
import torchvision
from fake_gpu import DEVICE, Counts
from torch import nn

import diptych
from diptych.configs.settings import Settings, UserFlags
from diptych.engine.resolve.resume import resumed_settings
from diptych.engine.store.run.checkpoint import load_checkpoint
from diptych.engine.tasks import get_task
from diptych.engine.training import build
from diptych.models.backbones.encoders import get_encoder
from diptych.models.layers import norms
from diptych.models.parameter_groups import parameter_groups
from diptych.utils.optim.optimizers import make_optimizer, step_if

BATCH, SIZE, QUEUE = 256, 224, 65536
Work = Callable[[], object]


def images() -> torch.Tensor:
    return torch.empty(BATCH, 3, SIZE, SIZE, device=DEVICE, memory_format=torch.channels_last)


def on_device(network: nn.Module) -> nn.Module:
    return network.to(DEVICE, memory_format=torch.channels_last)


def plain_resnet() -> nn.Module:
    network = torchvision.models.resnet50()
    network.fc = nn.Identity()
    return on_device(network)


def our_resnet(group_size: int | None) -> nn.Module:
    network = get_encoder("resnet50", input_size=(SIZE, SIZE))
    norms.group_batch_norms(network, group_size)
    return on_device(network).train()


def forward_and_backward(network: nn.Module) -> Work:
    images_bchw = images()

    def work() -> None:
        network.zero_grad()
        with fake_gpu.autocast("bf16"):
            network(images_bchw).sum().backward()

    return work


def plain_moco_step() -> Work:
    """As in the paper's pseudocode, with torch's grouped kernels for the moving average and the optimizer."""
    query = on_device(nn.Sequential(plain_resnet(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 128)))
    key = copy.deepcopy(query).requires_grad_(False)
    optimizer = torch.optim.SGD(query.parameters(), momentum=0.9, fused=True)
    first, second, queue = images(), images(), torch.empty(QUEUE, 128, device=DEVICE)

    def work() -> None:
        with fake_gpu.autocast("bf16"):
            queries, keys = F.normalize(query(first).float()), F.normalize(key(second).float())
        logits = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ queue.T], 1) / 0.2
        F.cross_entropy(logits, torch.zeros(BATCH, dtype=torch.long, device=DEVICE)).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(list(key.parameters()), list(query.parameters()), 0.001)
        queue[:BATCH] = keys

    return work


def settings_of_a_small_run() -> Settings:
    with tempfile.TemporaryDirectory() as folder:
        diptych.pretrain(exp_dir=folder, model="ws_mini4", opt="sgd", stop_after_steps=0, eval_images=100)
        return resumed_settings(load_checkpoint(Path(folder, "checkpoint.pth")), UserFlags({}))


def our_moco_step(small_run: Settings, model: str, group_size: int) -> Work:
    sizes = {"input_size": SIZE, "channels": 3, "mean": [0.5] * 3, "std": [0.25] * 3, "bs": BATCH, "queue_size": QUEUE}
    network = {"model": model, "stem": "standard", "bn_group_size": group_size, "precision": "bf16"}
    settings = Settings.from_values(UserFlags(small_run.values() | sizes | network))
    task = get_task("moco")
    method = build.build_method(settings, task, build.build_encoder(settings, task))
    stepper = build.build_stepper(settings, method, images=10**6)
    views, labels = [images(), images()], torch.empty(BATCH, device=DEVICE)
    return lambda: stepper.train_step(1, views, labels)


def optimizer_step(name: str, is_ours: bool) -> Work:
    network = plain_resnet()
    groups = [group | {"weight_decay": 0.1 * group["decays"]} for group in parameter_groups(network, network)]
    peers = {"lars": timm.optim.Lars, "lamb": timm.optim.Lamb, "muon": timm.optim.Muon}
    grouped = {} if name == "muon" else {"foreach": True}  # as timm would choose on CUDA
    optimizer = make_optimizer(name, groups) if is_ours else peers[name](groups, **grouped)
    ok = torch.empty((), dtype=torch.bool, device=DEVICE)

    def work() -> None:
        for parameter in network.parameters():
            parameter.grad = torch.empty_like(parameter)
        step_if(optimizer, ok)

    return work


def count(work: Work) -> Counts:
    """Of its second call, since the first makes the optimizer's state."""
    for _ in range(2):
        with Counts() as counts:
            work()
    return counts


def count_passes() -> dict[str, tuple[Counts, Counts]]:
    def ours(group_size: int | None) -> Counts:
        return count(forward_and_backward(our_resnet(group_size)))

    plain = count(forward_and_backward(plain_resnet()))
    rows = {
        "forward and backward, one BatchNorm group": (ours(BATCH), plain),
        "the same in 8 groups": (ours(BATCH // 8), plain),
    }
    with mock.patch.object(norms, "LARGE_GROUP_BYTES", math.inf):
        rows["those, if every layer copied its groups side by side"] = (ours(BATCH // 8), plain)
    synchronized = nn.SyncBatchNorm.convert_sync_batchnorm(plain_resnet())
    with fake_gpu.as_one_of_several(8):
        rows["`--sbn`, against `SyncBatchNorm`"] = (ours(None), count(forward_and_backward(synchronized)))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, nargs="?", help="a flat folder of photographs")
    parser.add_argument("--profile", action="store_true", help="also the most frequent operators of each row")
    args = parser.parse_args()
    small_run = settings_of_a_small_run()
    with fake_gpu.as_the_device():
        plain_step = count(plain_moco_step())
        rows = count_passes() | {
            "a MoCo step, `resnet50`, one group": (count(our_moco_step(small_run, "resnet50", BATCH)), plain_step),
            "the same with `ws_resnet50`": (count(our_moco_step(small_run, "ws_resnet50", BATCH)), plain_step),
            "that in 8 groups": (count(our_moco_step(small_run, "ws_resnet50", BATCH // 8)), plain_step),
        }
        for name in ("lars", "lamb", "muon"):
            rows[f"`--opt {name}`, against timm's"] = tuple(count(optimizer_step(name, ours)) for ours in (True, False))
    print("| work | operators | plain | ratio | GB | plain | ratio |\n|---|---|---|---|---|---|---|")
    for title, (ours, plain) in rows.items():
        operators = ours.operators.total(), plain.operators.total()
        gigabytes = ours.bytes.total() / 1e9, plain.bytes.total() / 1e9
        print(
            f"| {title} | {operators[0]:,} | {operators[1]:,} | {operators[0] / operators[1]:.2f} "
            f"| {gigabytes[0]:.1f} | {gigabytes[1]:.1f} | {gigabytes[0] / gigabytes[1]:.2f} |"
        )
    for title, (ours, _) in rows.items() if args.profile else ():
        print(f"{title}: {', '.join(f'{name} {calls}' for name, calls in ours.operators.most_common(12))}")
    if args.photos:
        loading.print_table(args.photos)


if __name__ == "__main__":
    main()
