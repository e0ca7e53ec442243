"""What auto plans on machines of stated speed and memory, from a laptop to an H100."""

import itertools

import pytest
import torch

from diptych.engine.auto import plan
from diptych.engine.auto.machine import LARGER, SMALL, Machine, measure_machine, plan_reach
from diptych.engine.store.run.search_file import Candidate, Reach
from diptych.engine.store.weights import Weights

GB = 10**9
LAPTOP, SMALL_GPU, T4 = Machine(20, 8 * GB), Machine(1500, 4 * GB), Machine(600, 15 * GB)
H100, EIGHT_H100 = Machine(12_000, 80 * GB), Machine(96_000, 80 * GB, ranks=8)
BACKBONES = {None: SMALL} | {backbone.source: backbone for backbone in LARGER}
BASE, LARGE = (backbone.source for backbone in LARGER)


@pytest.mark.parametrize(
    ("machine", "minutes", "side", "expected"),
    [
        (LAPTOP, 10, 1024, Reach(None, 224, 32, 32, 320)),
        (LAPTOP, 480, 64, Reach(BASE, 224, 32, 64, 2000)),
        (T4, 10, 1024, Reach(None, 336, 32, 64, 2000)),
        (T4, 60, 1024, Reach(LARGE, 224, 32, 128, 2000)),
        (SMALL_GPU, 60, 1024, Reach(BASE, 224, 32, 128, 2000)),  # its memory decides
        (H100, 10, 1024, Reach(LARGE, 448, 32, 128, 2000)),
        (H100, 10, 64, Reach(LARGE, 224, 128, 64, 2000)),  # small images have no more pixels to show
        (EIGHT_H100, 60, 1024, Reach(LARGE, 448, 256, 128, 2000)),
    ],
)
def test_the_reach_follows_the_speed_the_memory_and_the_time(machine, minutes, side, expected):
    assert plan_reach(machine, 60 * minutes, side) == expected


def test_more_time_or_memory_never_gives_a_smaller_network():
    def width(speed, memory):
        return BACKBONES[plan_reach(Machine(speed, memory * GB), 600, 512).larger_download].width

    speeds, memories = (1, 30, 300, 1000, 3000, 30_000), (1, 2, 4, 8, 24, 80)
    widths = torch.tensor([[width(speed, memory) for memory in memories] for speed in speeds])
    assert (widths.diff(dim=0) >= 0).all() and (widths.diff(dim=1) >= 0).all() and len(widths.unique()) == 3


@pytest.mark.parametrize(("machine", "minutes"), list(itertools.product([T4, H100], [10, 60])))
def test_a_gpu_continues_on_crops_of_half_its_size_for_thousands_of_steps(machine, minutes):
    reach = plan_reach(machine, 60 * minutes, 1024)
    backbone = BACKBONES[reach.larger_download]
    speed = machine.images_per_sec / backbone.work(224)
    start = Candidate(backbone.source, "download", 224, "layers", speed, torch.zeros(1), torch.ones(1))
    weights = Weights("a download", {"model": "vit_small_patch14_dinov2", "input_size": (224, 224)})
    flags = plan.continuing_flags(start, weights, reach, 30 * minutes, images=100_000, side=1024)
    assert plan.downloads(reach)[0] == backbone.source and max(plan.sizes_to_try(weights, reach)) == reach.size
    assert (flags["input_size"], flags["small_size"]) == (reach.size, reach.size // 2)
    assert flags.get("bs", 32) == reach.batch
    assert flags.get("base_lr", 0.016) * reach.batch**0.5 == pytest.approx(0.016 * 32**0.5, rel=0.01)


@pytest.mark.parametrize(("side", "size"), [(32, 140), (64, 140), (96, 182), (224, 182)])
def test_small_crops_are_used_at_over_twice_their_size_only_where_the_images_have_the_pixels(side, size):
    start = Candidate("a download", "download", 112, "layers", 44.0, torch.zeros(1), torch.ones(1))
    weights = Weights("a download", {"model": "vit_small_patch14_dinov2", "input_size": (224, 224)})
    flags = plan.continuing_flags(start, weights, plan_reach(LAPTOP, 300, side), 220, images=5000, side=side)
    assert (flags["small_size"], flags["input_size"]) == (70, size)


def test_this_machine_is_measured():
    machine = measure_machine("fp32")
    assert 0.1 < machine.images_per_sec < 5000 and machine.memory_bytes > GB and machine.ranks == 1
