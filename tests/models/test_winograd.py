import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import diptych
from conftest import assert_same_run
from diptych.models.layers import winograd
from diptych.models.layers.convolutions import Conv2d


def with_gradients(convolve, x, weight):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    y = convolve(x, weight).relu_()  # in place, as in a ResNet
    probe = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype)
    return y, *torch.autograd.grad(y, (x, weight), probe)


def plain(x, weight, stride):
    return F.conv2d(x, weight, stride=stride, padding=1)


def fast(x, weight, stride):
    return winograd.Winograd.apply(x, weight, stride)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_every_shape_gives_torchs_result_and_gradients(layout, stride, monkeypatch):
    monkeypatch.setattr(winograd, "TILES_FOR_A_THREAD", 3)  # so that a batch has several chunks, and a short last one
    torch.manual_seed(0)
    for height, width, batch in itertools.product(range(1, 14), (1, 2, 3, 4, 7, 10), (1, 7)):
        x = torch.randn(batch, 3, height, width, dtype=torch.float64).contiguous(memory_format=layout)
        weight = torch.randn(4, 3, 3, 3, dtype=torch.float64).contiguous(memory_format=layout)
        ours, theirs = (with_gradients(partial(way, stride=stride), x, weight) for way in (fast, plain))
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("learning", [0, 1], ids=["input", "weight"])
def test_either_gradient_alone(learning):
    torch.manual_seed(0)
    arguments = [torch.randn(2, 3, 5, 6, dtype=torch.float64), torch.randn(4, 3, 3, 3, dtype=torch.float64)]
    arguments[learning].requires_grad_()
    assert torch.autograd.gradcheck(partial(fast, stride=1), arguments)


@pytest.mark.parametrize(("size", "stride"), [((12, 7), 1), ((2, 2), 1), ((16, 15), 2)])
def test_in_fp32_a_layer_uses_it_while_it_trains_and_loses_few_digits(size, stride):
    torch.manual_seed(0)
    layer, x = Conv2d(128, 160, 3, stride, padding=1, bias=False), torch.randn(32, 128, *size).relu()
    assert "Winograd" in layer(x).grad_fn.name()
    ours = with_gradients(partial(fast, stride=stride), x, layer.weight.abs())  # no output is near ReLU's corner
    exact = with_gradients(partial(plain, stride=stride), x.double(), layer.weight.abs().double())
    for found, right in zip(ours, exact):
        assert (found - right).abs().max() < 3e-5 * right.square().mean().sqrt()
    with torch.autocast("cpu", torch.bfloat16):
        assert "Winograd" not in layer(x).grad_fn.name()
    assert "Winograd" not in layer.eval()(x).grad_fn.name()


def test_an_images_result_does_not_depend_on_the_others():
    torch.manual_seed(0)
    x, weight = torch.randn(4, 64, 8, 8), torch.randn(64, 64, 3, 3)
    spoilt = torch.cat([x[:3], torch.full_like(x[:1], torch.nan)])
    assert torch.equal(fast(spoilt, weight, 1)[:3], fast(x, weight, 1)[:3])


def test_a_run_through_it_resumes_to_the_same_bits(images, tmp_path, monkeypatch):
    strides, transform = set(), winograd._transform
    monkeypatch.setattr(
        winograd, "_transform", lambda shape, *rest: strides.add(shape.stride) or transform(shape, *rest)
    )
    monkeypatch.setattr(winograd, "LEAST", {1: (64, 1), 2: (64, 1)})
    flags = {"data_path": images, "model": "resnet18", "resnet_start": "timm", "input_size": 32, "bs": 8}
    flags |= {"max_steps": 3, "precision": "fp32"}
    diptych.pretrain(exp_dir=tmp_path / "whole", **flags)
    diptych.pretrain(exp_dir=tmp_path / "parts", stop_after_steps=1, **flags)
    transform.cache_clear()
    diptych.pretrain(exp_dir=tmp_path / "parts")
    assert strides == {1, 2}
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
