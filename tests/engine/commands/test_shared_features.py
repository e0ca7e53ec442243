"""An image goes through a network once, whichever commands ask for its features."""

import shutil

import numpy as np
import pytest
from PIL import Image

import diptych
from diptych.engine.inference.predictor import Predictor


@pytest.fixture
def computed(monkeypatch, tmp_path):
    """Gives the number of images that went through a network since it was last called."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    counts, forward = [], Predictor.forward

    def counting(predictor, network, images_bhwc):
        counts.append(len(images_bhwc))
        return forward(predictor, network, images_bhwc)

    monkeypatch.setattr(Predictor, "forward", counting)
    return lambda: sum(counts.pop() for _ in range(len(counts)))


def test_commands_share_them_and_a_changed_image_is_computed_anew(images, teacher, computed, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    flags = {"data_path": data, "init_weight": teacher}
    diptych.knn(**flags, resize="squash")
    assert computed() >= 56
    classifier = diptych.linear(**flags, out=tmp_path / "c.pth").path
    diptych.select(**flags, count=2)
    diptych.predict(data_path=data, init_weight=classifier)
    before = diptych.embed(**flags, resize="squash").features
    assert computed() < 10  # each pass checks one image against the cache

    Image.open(data / "val/b/005.png").rotate(90).save(data / "val/b/005.png")
    after = diptych.embed(**flags, resize="squash").features
    assert computed() == 2 and np.flatnonzero((before != after).any(1)).tolist() == [55]


@pytest.mark.parametrize("start", [0, 20_000])
def test_a_damaged_cache_costs_only_time(start, images, teacher, computed, tmp_path):
    expected = diptych.embed(data_path=images, init_weight=teacher).features
    [path] = tmp_path.glob("cache/diptych/features/*")
    content = np.fromfile(path, np.uint8)
    content[start::97] ^= 0x55
    content.tofile(path)
    np.testing.assert_allclose(diptych.embed(data_path=images, init_weight=teacher).features, expected, atol=1e-5)
