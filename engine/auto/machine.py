"""What the ranks can do, measured, and how far a search can reach with that in its time.

Work is counted in forward passes of one image through DINOv2-S at 224 px. No rule here has been tuned beyond two CPU
cores and minutes. The larger steps keep the ratios that were found there.
"""

import math
import time
from typing import Any, NamedTuple

import torch
from timm.models.vision_transformer import Block

from diptych import dist
from diptych.engine.store.run.search_file import Reach
from diptych.utils import hardware, memory

TIMED_SECONDS = 0.3
PATCH, USUAL_SIZE = 14, 224


class Backbone(NamedTuple):
    source: str
    width: int
    depth: int

    def work(self, size: int) -> float:
        return (self.width / SMALL.width) ** 2 * self.depth / SMALL.depth * (size / USUAL_SIZE) ** 2

    def training_bytes(self, crop: int, views: int) -> float:
        """With a third of its blocks learning by AdamW, and activations in full precision."""
        weights = 12 * self.width**2 * self.depth
        return 4 * 2 * weights + ACTIVATION_BYTES * views * (crop / PATCH) ** 2 * self.width * self.depth / 3


SMALL = Backbone("hf:facebook/dinov2-small", 384, 12)
LARGER = (Backbone("hf:facebook/dinov2-base", 768, 12), Backbone("hf:facebook/dinov2-large", 1024, 24))
LARGER_SIZES = (336, 448)  # at which a network is used; it is continued on crops of half the size
BATCHES = (32, 64, 128, 256)

ACTIVATION_BYTES = 100  # for each token and channel of a block that learns
MEMORY_SHARE = 0.6  # that a plan may count on
TRAINING_SHARE = 0.5  # of the budget, for continuing
PASSES_FOR_AN_IMAGE = 2 * 5 / 3  # two views, and a backward pass through a third of the blocks
ENOUGH_STEPS = 2000  # that must remain with a larger network, size or batch
WORK_FOR_SCRATCH_SIZE = {32: 0, 64: 60_000, 128: 1_000_000}
PROBE_SHARE = 0.025  # of the work, for each candidate of the usual cost
LEAST_PROBE_PER_MINUTE, LARGEST_PROBE = 32, 2000  # images


class Machine(NamedTuple):
    images_per_sec: float  # of all ranks together
    memory_bytes: int  # of one rank
    ranks: int = 1


def measure_machine(precision: str) -> Machine:
    """On one block of DINOv2-S, so it needs no download. Collective."""
    device = dist.get_device()
    batch = 256 if device.type == "cuda" else 4
    block: Any = Block(SMALL.width, num_heads=6).to(device).eval()
    block.attn.fused_attn = device.type != "cpu"  # see FixedGridViT
    tokens_bnd = torch.ones(batch, (USUAL_SIZE // PATCH) ** 2, SMALL.width, device=device)

    def seconds_for_a_batch() -> float:
        before = time.perf_counter()
        block(tokens_bnd)[0, 0, 0].item()  # waits for the device
        return time.perf_counter() - before

    with torch.inference_mode(), hardware.autocast(hardware.pick_precision(precision, device), device):
        times = [seconds_for_a_batch()]  # the first also loads and tunes the kernels
        while sum(times[1:]) < TIMED_SECONDS:
            times.append(seconds_for_a_batch())
    speeds, memories = zip(*dist.gather_object((batch / SMALL.depth / min(times), memory.device_bytes(device))))
    return Machine(len(speeds) * min(speeds), min(memories), len(speeds))


def plan_reach(machine: Machine, seconds: float, side: int) -> Reach:
    """`side` is the images' own size. First the network grows, then the pixels, and last the batch."""
    work = machine.images_per_sec * seconds

    def affords(backbone: Backbone, size: int, batch: int) -> bool:
        needed_work = ENOUGH_STEPS * batch * PASSES_FOR_AN_IMAGE * backbone.work(size // 2)
        needed_bytes = backbone.training_bytes(size // 2, 2 * math.ceil(batch / machine.ranks))
        return needed_work <= TRAINING_SHARE * work and needed_bytes <= MEMORY_SHARE * machine.memory_bytes

    backbone = [SMALL, *(larger for larger in LARGER if affords(larger, USUAL_SIZE, BATCHES[0]))][-1]
    sizes = (larger for larger in LARGER_SIZES if larger <= side and affords(backbone, larger, BATCHES[0]))
    size = max(sizes, default=USUAL_SIZE)
    probe = max(LEAST_PROBE_PER_MINUTE * seconds / 60, PROBE_SHARE * work / backbone.work(size))
    return Reach(
        larger_download=None if backbone is SMALL else backbone.source,
        size=size,
        batch=max((larger for larger in BATCHES if affords(backbone, size, larger)), default=BATCHES[0]),
        scratch_size=max(own for own, least in WORK_FOR_SCRATCH_SIZE.items() if least <= work and own <= max(side, 32)),
        probe_images=min(LARGEST_PROBE, int(probe)),
    )
