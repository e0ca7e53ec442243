"""Without workers, threads decode ahead. Nothing but the time may show it."""

import itertools
import os
import threading
import warnings

import pytest
import torch

from conftest import make_images
from diptych.configs.errors import UserError
from diptych.data.loader import make_loader
from diptych.data.pixels import PixelFormat
from diptych.data.sources.opening import open_data
from diptych.data.sources.source import Source
from diptych.data.views.maker import EvalTransform, ViewMaker


@pytest.fixture
def source(tmp_path):
    files = sorted(make_images(tmp_path, 24, size=160, classes=()).iterdir())
    for file in files[::7]:
        file.write_bytes(file.read_bytes()[:-4000])
    return open_data([tmp_path]).all


def batches_with(threads, source, train, monkeypatch):
    transform = ViewMaker.from_config({}, (16, 16)) if train else EvalTransform((16, 16))
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    return list(itertools.islice(make_loader(source, PixelFormat(3, None), transform, batch_size=12, train=train), 6))


@pytest.mark.parametrize("train", [True, False])
def test_threads_give_the_same_batches_and_leave_stderr_and_warnings_as_they_were(train, source, monkeypatch, capfd):
    expected, filters = batches_with(1, source, train, monkeypatch), list(warnings.filters)
    readers, read = set(), Source.read
    monkeypatch.setattr(Source, "read", lambda *args: readers.add(threading.current_thread()) or read(*args))
    found = batches_with(3, source, train, monkeypatch)
    assert warnings.filters == filters
    assert len(readers) > 1 and any(batch.skipped for batch in found)
    for batch, other in zip(found, expected, strict=True):
        torch.testing.assert_close((batch.views, batch.indices), (other.views, other.indices), rtol=0, atol=0)
        assert batch.skipped == other.skipped
    os.write(2, b"heard")
    assert capfd.readouterr().err == "heard"


def test_a_threads_error_reaches_the_caller(source, tmp_path, monkeypatch, capfd):
    for file in tmp_path.glob("*.png"):
        file.unlink()
    with pytest.raises(UserError, match="Is the data still there"):
        batches_with(3, source, True, monkeypatch)
    os.write(2, b"heard")
    assert capfd.readouterr().err == "heard"
