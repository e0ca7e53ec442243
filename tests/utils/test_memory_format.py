"""Channels-last is used only where torch computes it correctly."""

import pytest
import torch
from torch.torch_version import TorchVersion

from diptych.models.backbones.encoders import skeleton
from diptych.models.layers.norms import GroupedBatchNorm
from diptych.utils import hardware


@pytest.mark.parametrize(
    ("model", "pools_with_padding"),
    [
        ("ws_resnet18", False),
        ("resnet10t", False),
        ("poolformer_s12", True),
        ("resnest14d", True),
        ("inception_v3", True),
    ],
)
def test_channels_last_is_avoided_where_it_is_wrong(model, pools_with_padding, monkeypatch):
    network = skeleton(model)

    def is_channels_last(device, version):
        monkeypatch.setattr(torch, "__version__", TorchVersion(version))
        return hardware.memory_format(network, torch.device(device)) == torch.channels_last

    assert is_channels_last("cuda", "2.13.1+cu128") != pools_with_padding
    assert is_channels_last("cuda", "2.14.0+cu130") and is_channels_last("cpu", "2.11.0")
    assert not is_channels_last("mps", "2.14.0")


@pytest.mark.parametrize("way", ["_group_by_group", "_side_by_side", "_by_formula"])
def test_batch_norm_does_not_bring_channels_last_back(way, monkeypatch):
    norm = GroupedBatchNorm(torch.nn.BatchNorm2d(3), 2)
    monkeypatch.setattr(norm, "_choose_way", lambda *_: getattr(norm, way))
    assert norm(torch.randn(4, 3, 5, 5)).is_contiguous()
