import itertools

import pytest
import torch
import torch.nn.functional as F

from diptych.models.layers import winograd
from diptych.models.layers.convolutions import Conv2d


def with_gradients(convolve, x, weight):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = convolve(x, weight).relu_()  # in place, as in a ResNet
    probe = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype)
    return y, *torch.autograd.grad(y, (x, weight), probe)


def plain(x, weight):
    return F.conv2d(x, weight, padding=1)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_every_shape_gives_torchs_result_and_gradients(layout, monkeypatch):
    monkeypatch.setattr(winograd, "TILES_FOR_A_THREAD", 3)  # so that a batch has several chunks, and a short last one
    torch.manual_seed(0)
    for height, width, batch in itertools.product(range(1, 14), (1, 3, 4, 7, 10), (1, 7)):
        x = torch.randn(batch, 3, height, width, dtype=torch.float64).contiguous(memory_format=layout)
        weight = torch.randn(5, 3, 3, 3, dtype=torch.float64).contiguous(memory_format=layout)
        torch.testing.assert_close(with_gradients(winograd.Winograd.apply, x, weight), with_gradients(plain, x, weight))


def test_in_fp32_a_layer_uses_it_while_it_trains_and_loses_few_digits():
    torch.manual_seed(0)
    layer, x = Conv2d(64, 96, 3, padding=1, bias=False), torch.randn(8, 64, 12, 7).relu()
    y, exact = layer(x), plain(x.double(), layer.weight.double())
    assert "Winograd" in y.grad_fn.name()
    assert (y - exact).abs().max() < 3e-5 * exact.std()
    with torch.autocast("cpu", torch.bfloat16):
        assert "Winograd" not in layer(x).grad_fn.name()
    assert "Winograd" not in layer.eval()(x).grad_fn.name()
