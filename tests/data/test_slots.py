"""Results of forked workers are read where they were written, and stay as they are for as long as they are held."""

import contextlib
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from diptych.data.workers import CAN_FORK, PREFETCH, Workers
from diptych.data.workers.slots import LARGE_BYTES, MOST_LENT

pytestmark = pytest.mark.skipif(not CAN_FORK, reason="slots serve forked workers")


def result_of(job):
    """Two large arrays, whose sizes are odd and differ from job to job, and a small one."""
    length = LARGE_BYTES + 4099 * (job * 7 % 11) + 1
    return np.full(length, job % 256, np.uint8), np.full(length, job, np.float64), np.array([job])


def assert_whole(result, job):
    for array, expected in zip(result, result_of(job), strict=True):
        np.testing.assert_array_equal(array, expected)
        assert array.flags.aligned and array.flags.writeable


def lies_in_a_slot(array, workers):
    return any(np.shares_memory(array, slot.memory.numpy()) for slot in workers.slots.all)


def test_large_arrays_are_not_copied_and_keeping_small_ones_keeps_no_slot():
    small = []
    with contextlib.closing(Workers(result_of, 2)) as workers:
        for job, result in enumerate(workers.map(range(40))):
            assert_whole(result, job)
            assert [lies_in_a_slot(array, workers) for array in result] == [True, True, False]
            small.append(result[2])
        assert len(workers.slots.all) <= 2 * PREFETCH + 2


@pytest.mark.parametrize("seed", range(4))
def test_whatever_is_held_stays_whole_in_a_bounded_number_of_slots(seed):
    rng, held = np.random.default_rng(seed), {}
    open_files = len(os.listdir("/proc/self/fd"))
    with contextlib.closing(Workers(result_of, 1 + seed % 3)) as workers:
        for job, result in enumerate(workers.map(range(80))):
            held[job] = torch.from_numpy(result[1])[5:9]  # a view of a view
            held = {job: part for job, part in held.items() if rng.random() > 0.1 * seed}
            assert all((part == job).all() for job, part in held.items())
        assert len(workers.slots.all) <= workers.count * PREFETCH + MOST_LENT + 1
    assert all((part == job).all() for job, part in held.items())
    assert len(os.listdir("/proc/self/fd")) <= open_files


@pytest.fixture
def driver(monkeypatch):
    """The few calls of CUDA that slots make. Its copies end only when `is_idle` is set."""
    driver = SimpleNamespace(pinned=set(), is_idle=False, error=0)
    driver.cudaHostRegister = lambda address, size, flags: driver.error or driver.pinned.add(address) or 0
    driver.cudaHostUnregister = driver.pinned.remove
    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(query=lambda: driver.is_idle))
    monkeypatch.setattr(torch.cuda, "cudart", lambda: driver)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    return driver


def test_a_pinned_slot_is_not_filled_again_while_the_gpu_may_be_reading_it(driver):
    with contextlib.closing(Workers(result_of, 1, pin=True)) as workers:
        results = workers.map(range(60))
        next(results)
        (first,) = workers.slots.lent
        content = first.memory.clone()
        assert first.memory.data_ptr() in driver.pinned
        for job in range(1, 20):
            assert_whole(next(results), job)
        assert torch.equal(first.memory, content)
        driver.is_idle = True
        next(results)
        assert first not in workers.slots.lent
    assert not driver.pinned


def test_slots_work_unpinned_where_the_driver_refuses(driver, monkeypatch):
    def next_kernel(*args, **kwargs):
        raise RuntimeError("CUDA error: operation not supported")

    driver.error = 801
    monkeypatch.setattr(torch, "ones", next_kernel)
    with contextlib.closing(Workers(result_of, 1, pin=True)) as workers:
        for job, result in enumerate(workers.map(range(10))):
            assert_whole(result, job)
        assert not any(slot.is_pinned for slot in workers.slots.all)
