"""The distributed layer, on real ranks and in one plain process."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from conftest import Launch, run_ranks
from diptych import dist
from diptych.utils import peers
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


def outlast_the_timeout():
    dist.initialize(timeout=3)
    assert dist.on_master(lambda: time.sleep(5) or "done") == "done"


def test_the_masters_work_may_take_longer_than_the_timeout():
    result = Launch(outlast_the_timeout, (), ranks=2).wait()
    assert result.code == 0, result.output


def test_each_attempt_agrees_on_a_new_prefix_whatever_earlier_ones_left_in_the_store():
    store, prefixes = torch.distributed.HashStore(), []
    for order in ((0, 1, 2), (2, 1, 0), (1, 0, 2)):
        with ThreadPoolExecutor(3) as threads:
            ranks = [time.sleep(0.05) or threads.submit(dist._agree_on_prefix, store, rank, 3) for rank in order]
        prefixes += {rank.result() for rank in ranks}
    assert len(prefixes) == len(set(prefixes)) == 3


def test_an_nccl_error_keeps_its_cause(monkeypatch):
    monkeypatch.setattr(peers, "ROLL_CALL_SECONDS", 0.01)
    with pytest.raises(dist.PeerError, match="No space left on device"), peers.naming_lost_peers():
        raise RuntimeError(
            "NCCL error in: NCCLUtils.cpp:77, unhandled system error\nLast error:\nNo space left on device"
        )


def as_with_virtual_local_ranks():
    os.environ.update(LOCAL_RANK="0", GROUP_RANK=str(int(os.environ["RANK"]) // 2))
    dist.initialize()
    assert dist.gather_object(dist.is_local_master()) == [True, False, True]


def test_each_node_has_one_local_master_even_if_all_local_ranks_are_0():
    result = Launch(as_with_virtual_local_ranks, (), ranks=3).wait()
    assert result.code == 0, result.output
