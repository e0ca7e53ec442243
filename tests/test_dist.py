"""The distributed layer, on real ranks and in one plain process."""

import pytest
import torch

from conftest import run_ranks
from diptych import dist
from diptych.utils.meters import SmoothedValue


def exercise():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    whole = torch.arange(ranks * 24, dtype=torch.int16).view(-1, 3, 2)
    mine = whole.chunk(ranks)[rank]
    strided = mine.clone().transpose(1, 2)
    assert torch.equal(dist.concat_all_gather(strided), whole.transpose(1, 2))
    assert torch.equal(dist.broadcast(strided.clone(), ranks - 1), whole[-4:].transpose(1, 2))
    assert torch.equal(dist.allreduce(strided), sum(whole.chunk(ranks)).transpose(1, 2))

    shuffled, order = dist.BatchShuffleDDP.shuffle(mine, 7)
    assert torch.equal(dist.concat_all_gather(shuffled), whole[order])
    assert torch.equal(dist.BatchShuffleDDP.unshuffle(shuffled, order), mine)

    share = torch.arange(2).tensor_split(ranks)[rank]  # the third rank has nothing
    gathered = dist.gather_for_metrics({"rows": share, "inner": {"names": [str(n) for n in share.tolist()]}})
    assert gathered["rows"].tolist() == [0, 1] and gathered["inner"] == {"names": ["0", "1"]}

    meter = SmoothedValue(window=3)
    for value in (10, 1, 2, 6):
        meter.update(value + rank)
    meter.synchronize_between_processes()
    assert (meter.median, meter.avg, meter.max, meter.value) == (2 + rank, 3 + rank, 6 + rank, 6 + rank)
    assert meter.global_avg == 4.75 + (ranks - 1) / 2
    return order.tolist()


@pytest.mark.parametrize("ranks", [1, 3])
def test_collectives_keep_every_value_in_order(ranks):
    orders = run_ranks(exercise, ranks)
    assert orders == [orders[0]] * ranks and orders[0] != sorted(orders[0]) == list(range(4 * ranks))
