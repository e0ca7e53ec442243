"""What masking adds to a SparK step: python benchmarks/spark_masking.py [--model resnet50 --input_size 224 --bs 4]

The unmasked step has the same encoder, decoder, loss and optimizer, and runs the backbone densely on the whole image.
The two take turns, so a change in the machine's speed meets both. Memory is measured in a fresh process for each.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import measure
import numpy as np
import torch
from timm.optim import Lamb

from diptych.models.backbones.encoders import get_encoder
from diptych.models.layers.norms import group_batch_norms
from diptych.models.methods.spark.method import SparK, SparKSettings, decoder_width_for
from diptych.utils import hardware
from diptych.utils.memory import peak_memory_mb

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
KINDS = ("unmasked", "masked")


def encode_unmasked(method: SparK, tensors: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    features = method.encoder.forward_intermediates(tensors[0], indices=4, intermediates_only=True)[::-1]
    levels = [proj(norm(x)) for x, norm, proj in zip(features, method.densify_norms, method.densify_projs)]
    return {"rebuilt": method.dense_decoder(levels)}


def make_step(args: argparse.Namespace) -> Callable[[str], float]:
    size = (args.input_size, args.input_size)
    encoder = get_encoder(args.model)
    method = SparK(encoder, SparKSettings(0.6, decoder_width_for(encoder.feature_width), size, 3, False))
    group_batch_norms(method, None)
    method.to(DEVICE, memory_format=torch.channels_last)
    optimizer, rng = Lamb(method.parameters(), 1e-4), np.random.default_rng(0)
    images = torch.randn(args.bs, 3, *size, device=DEVICE).contiguous(memory_format=torch.channels_last)

    def step(kind: str) -> float:
        started = time.perf_counter()
        inputs = method.prepare([images], torch.zeros(args.bs), rng)
        with hardware.autocast(args.precision, DEVICE):
            encodings = method(inputs.tensors) if kind == "masked" else encode_unmasked(method, inputs.tensors)
        method.loss({"rebuilt": encodings.pop("rebuilt").float()}, inputs)[0].backward()
        optimizer.step()
        optimizer.zero_grad()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - started

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet50", help="a ResNet or ConvNeXt of timm's")
    parser.add_argument("--input_size", type=int, default=224)
    parser.add_argument("--bs", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--precision", default="auto", choices=("auto", "fp32", "bf16"))
    parser.add_argument("--memory_of", choices=KINDS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.precision = hardware.pick_precision(args.precision, DEVICE)
    hardware.configure()
    if args.memory_of:
        step = make_step(args)
        for _ in range(2):  # the second has the optimizer's state beside its activations
            step(args.memory_of)
        print(peak_memory_mb(DEVICE))
        return

    # First, while this process is small: a child starts from its parent's peak.
    runs = {kind: measure.run(sys.executable, *sys.argv, "--memory_of", kind) for kind in KINDS}
    step = make_step(args)
    rounds = [{kind: step(kind) for kind in KINDS[:: (-1) ** i]} for i in range(args.rounds + 1)][1:]
    print(f"{measure.hardware()}, {torch.get_num_threads()} threads")
    print(f"{args.model}, {args.input_size} px, batch {args.bs}, {args.precision}, median of {args.rounds} steps\n")
    print("| step | images/s | peak MB |\n|---|---|---|")
    for kind in KINDS:
        speed = args.bs / statistics.median(times[kind] for times in rounds)
        print(f"| {kind} | {speed:.2f} | {float(runs[kind].output.split()[-1]):.0f} |")
    added = [times["masked"] / times["unmasked"] - 1 for times in rounds]
    print(f"\nMasking adds {statistics.median(added):+.0%} to the step ({min(added):+.0%} to {max(added):+.0%}).")


if __name__ == "__main__":
    main()
