"""The loader processes of macOS and Windows."""

import contextlib
import math
import os
import pickle
import shutil
import signal

import numpy as np
import psutil
import pytest

from conftest import TINY, assert_same_run, make_images, make_masked, run_main
from diptych.configs.errors import UserError
from diptych.data import workers
from diptych.data.sources.opening import open_data


def never_fork():
    workers.CAN_FORK = False
    workers.ForkedWorker = None


@pytest.mark.parametrize("command", ["pretrain", "segment"])
def test_a_run_with_spawned_workers_has_the_bits_of_one_without_workers(command, images, tmp_path):
    data = make_masked(tmp_path / "data") if command == "segment" else images
    flags = (command, *TINY, "--init_weight", "random", "--data_path", data, "--max_steps", 7)
    run_main(*flags, "--exp_dir", tmp_path / "alone", "--dataloader_workers", 0)
    run_main(*flags, "--exp_dir", tmp_path / "spawned", "--dataloader_workers", 1, before=never_fork)
    assert_same_run(tmp_path / "alone", tmp_path / "spawned")


def test_an_archive_and_a_packed_copy_are_sent_without_open_files_or_pixels(tmp_path):
    folder = make_images(tmp_path / "data", size=64)
    run_main("pack", "--data_path", folder, "--out", tmp_path / "packed")
    for path in (shutil.make_archive(tmp_path / "shard", "tar", folder), tmp_path / "packed"):
        source = open_data([str(path)]).all
        expected, sent = source.read(3).copy(), pickle.dumps(source)
        del source  # closes its files
        assert len(sent) < expected.nbytes
        np.testing.assert_array_equal(pickle.loads(sent).read(3), expected)


def test_spawned_workers_keep_the_order_ignore_stop_signals_and_report_failures(monkeypatch):
    monkeypatch.setattr(workers, "CAN_FORK", False)
    with contextlib.closing(workers.Workers(math.isqrt, 2)) as pool:
        assert list(pool.map(number**2 for number in range(9))) == list(range(9))
        pids = [worker.process.pid for worker in pool.workers]
        os.kill(pids[0], signal.SIGTERM)
        assert list(pool.map([4, 9])) == [2, 3]
        os.kill(pids[1], signal.SIGKILL)
        with pytest.raises(UserError, match="A loader process died"):
            list(pool.map([4, 9]))
        with pytest.raises(RuntimeError, match="ValueError"):
            list(pool.map([-1]))
    assert not any(map(psutil.pid_exists, pids))
