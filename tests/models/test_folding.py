"""Folding, against torchvision's and timm's own networks."""

from functools import partial

import pytest
import timm
import torch
import torchvision
from torch import nn

from diptych.models.backbones.encoders import get_encoder
from diptych.models.backbones.names import plain_name
from diptych.models.weights.folding import fold, plain_state_dict, unfold


def lived_in(encoder, channels=3, size=32):
    """As after training: gains, biases and filter means are off their starts, and the statistics are real."""
    with torch.no_grad():
        for parameter in encoder.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.3 * torch.randn_like(parameter))
            elif parameter.ndim == 4:
                parameter.add_(0.01 * torch.randn(len(parameter), 1, 1, 1))
        for layer in encoder.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1.0
        encoder.train()(torch.randn(8, channels, size, size))
    return encoder.eval()


def difference(actual, expected):
    return float(((actual - expected).norm() / expected.norm()).detach())


def pictures(channels=3, size=32):
    return torch.randn(3, channels, size, size, generator=torch.Generator().manual_seed(5))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", ["ws_resnet18", "ws_resnet50", "ws_resnet18_gn"])
def test_folded_weights_load_strictly_and_give_the_same_features_at_an_ordinary_scale(name):
    encoder = lived_in(get_encoder(name), size=64)
    state, expected = plain_state_dict(encoder), encoder(pictures(size=64))
    base, gn = plain_name(name).removesuffix("_gn"), name.endswith("_gn")
    theirs = torchvision.models.get_model(base, norm_layer=partial(nn.GroupNorm, 32) if gn else None)
    theirs.fc = nn.Identity()
    usual = {key: value.clone() for key, value in theirs.state_dict().items()}
    for network in (theirs, timm.create_model(base, num_classes=0, norm_layer="groupnorm" if gn else None)):
        network.load_state_dict(state, strict=True)
        assert difference(network.eval()(pictures(size=64)), expected) < 1e-4
    for key, value in state.items():
        assert value.abs().max() < 1000, key
        if value.ndim == 4:
            assert 0.5 < value.std() / usual[key].std() < 5, key


def test_a_dead_filter_and_a_channel_that_never_varied_survive():
    encoder = lived_in(get_encoder("ws_mini4"))
    with torch.no_grad():
        encoder.conv1.weight[0] = 0
        encoder.bn1.running_var[:2] = 0
    plain = get_encoder("mini4").eval()
    plain.load_state_dict(plain_state_dict(encoder))
    assert difference(plain(pictures()), encoder(pictures())) < 1e-5


@pytest.mark.parametrize("name", ["ws_mini4", "mini4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_result_is_a_contiguous_float32_copy(name, dtype):
    encoder = lived_in(get_encoder(name)).to(dtype, memory_format=torch.channels_last)
    before = {key: value.clone() for key, value in encoder.state_dict().items()}
    for key, value in plain_state_dict(encoder).items():
        assert value.is_contiguous() and value.dtype == (torch.int64 if "num_batches" in key else torch.float32)
        value.zero_()
    torch.testing.assert_close(dict(encoder.state_dict()), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["ws_mini8", "ws_quick8", "ws_resnet18_gn"])
def test_unfolding_undoes_folding_and_refuses_other_weights(name):
    encoder = lived_in(get_encoder(name))
    with torch.no_grad():
        encoder.conv1.weight[:4] *= 1e-3  # decayed until the epsilon of standardization matters
    again = get_encoder(name).eval()
    again.load_state_dict(unfold(plain_state_dict(encoder)))
    assert difference(again(pictures()), encoder(pictures())) < 1e-5
    assert unfold(encoder.state_dict()) is None


def test_group_norm_cannot_take_centred_filters_of_unequal_scale():
    state = fold(get_encoder("ws_resnet18_gn").state_dict())
    state["conv1.weight"][0] *= 2
    assert unfold(state) is None
