"""Layers, norms, encoders and methods against plain PyTorch."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from conftest import resolved, run_ranks, slow_except
from diptych.engine.tasks import get_task
from diptych.engine.training.build import build_encoder, build_method
from diptych.models.backbones.encoders import get_encoder
from diptych.models.heads import MLP
from diptych.models.layers.convolutions import Conv2d, Linear, StemPool
from diptych.models.layers.norms import GroupedBatchNorm, RunningStatistics
from diptych.models.layers.standardizing import standardized_together

YES, NO = torch.tensor(True), torch.tensor(False)


def tiny_method(name, **settings):
    settings, task = resolved(method=name, momentum=0.9, queue_size=6, **settings), get_task(name)
    return build_method(settings, task, build_encoder(settings, task))


def assert_same_function(found, expected, inputs):
    torch.testing.assert_close(found, expected)
    weights = torch.randn_like(found)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, weights) for y in (found, expected)))


def assert_same_on_whole_numbers(found, expected, inputs):
    assert torch.equal(found.float(), expected)
    weights = torch.randint_like(expected, -1, 2)
    gradients = (torch.autograd.grad(y, inputs, weights.to(y.dtype)) for y in (found, expected))
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (1, 1), (1, 2), (7, 2)])
def test_convolutions_that_skip_padding_or_standardize_follow_the_formula(kernel, stride, layout, standardize):
    plain = nn.Conv2d(5, 6, kernel, stride, kernel // 2, bias=False).double().to(memory_format=layout)
    conv = Conv2d.adopt(plain, standardize)
    for size in [(1, 1), (2, 2), (1, 2), (2, 5), (4, 4)]:
        x, w = torch.randn(3, 5, *size, dtype=torch.float64, requires_grad=True), conv.weight
        if standardize:
            w = (w - w.mean((1, 2, 3), keepdim=True)) / (w.std((1, 2, 3), keepdim=True) + 1e-5)
        assert_same_function(conv(x), F.conv2d(x, w, None, stride, kernel // 2), [x, conv.weight])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("stride", "size"), [(1, (3, 3)), (1, (7, 3)), (1, (9, 7)), (2, (6, 6)), (2, (5, 9)), ((1, 2), (4, 7))]
)
def test_a_convolution_on_short_rows_in_bf16_has_torchs_results_and_gradients(stride, size, layout):
    torch.manual_seed(0)
    conv = Conv2d.adopt(nn.Conv2d(5, 6, 3, stride, 1, bias=False), False).to(memory_format=layout)
    conv.weight.data.random_(-2, 3)  # small whole numbers, on which bf16 is exact
    x = torch.randint(-2, 3, (17, 5, *size)).to(torch.bfloat16, memory_format=layout).requires_grad_()
    with mock.patch.object(F, "conv3d", wraps=F.conv3d) as conv3d:
        found = conv(x)
    assert conv3d.called
    assert_same_on_whole_numbers(found, F.conv2d(x.float(), conv.weight, None, stride, 1), [x, conv.weight])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("side", [2, 6])
def test_standardizing_convolutions_together_changes_no_result_or_gradient(layout, side):
    shapes = [(2, 18, 3), (18, 2, 1), (2, 2, 3), (2, 5, 3), (5, 4, 1)]  # the first four have filters of 18 numbers
    convolutions = [Conv2d.adopt(nn.Conv2d(*shape, padding=shape[2] // 2, bias=False), True) for shape in shapes]
    network = nn.Sequential(*convolutions).double().to(memory_format=layout)
    network[2].requires_grad_(False)
    x = torch.randn(3, 2, side, side, dtype=torch.float64, requires_grad=True)
    with standardized_together(convolutions, torch.float64):
        assert [conv.ready_weight.requires_grad for conv in network] == [True, True, False, True, True]
        together = network(x)
    assert all(conv.ready_weight is None for conv in network)
    assert_same_function(together, network(x), [x, *(p for p in network.parameters() if p.requires_grad)])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("stride", "size"), [(2, (2, 2)), (2, (7, 4)), ((1, 3), (3, 8))])
def test_a_strided_shortcut_in_fp32_is_a_matrix_product_with_torchs_results(stride, size, layout):
    conv = Conv2d.adopt(nn.Conv2d(20, 6, 1, stride, bias=False), False).to(memory_format=layout)
    x = torch.randn(3, 20, *size).contiguous(memory_format=layout).requires_grad_()
    with mock.patch.object(F, "linear", wraps=F.linear) as linear:
        found = conv(x)
    assert linear.called
    assert_same_function(found, F.conv2d(x, conv.weight, None, stride), [x, conv.weight])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("stride", "size"), [(2, (2, 2)), (2, (7, 4)), ((1, 3), (3, 8))])
def test_a_strided_shortcut_in_bf16_is_a_matrix_product_with_torchs_results(stride, size, layout):
    conv = Conv2d.adopt(nn.Conv2d(20, 6, 1, stride, bias=False), False).to(memory_format=layout)
    conv.weight.data.random_(-2, 3)  # small whole numbers, on which bf16 is exact
    x = torch.randint(-2, 3, (3, 20, *size)).to(torch.bfloat16, memory_format=layout).requires_grad_()
    with mock.patch.object(F, "linear", wraps=F.linear) as linear, torch.autocast("cpu", torch.bfloat16):
        found = conv(x)
    assert linear.called and found.dtype == torch.bfloat16
    assert_same_on_whole_numbers(found, F.conv2d(x.float(), conv.weight, None, stride), [x, conv.weight])


def narrow_shortcut_gradients():
    conv = Conv2d.adopt(nn.Conv2d(4, 8, 1, 2, bias=False), False).to(memory_format=torch.channels_last)
    conv.eval()  # in training, the matrix product would stand in
    x = torch.randn(32, 4, 32, 32).contiguous(memory_format=torch.channels_last)
    return [torch.autograd.grad(conv(x).sum(), conv.weight)[0][0].flatten() for _ in range(30)], x


def test_a_narrow_strided_shortcut_does_not_overrun_onednns_buffer():
    ((gradients, x),) = run_ranks(narrow_shortcut_gradients, 1)
    torch.testing.assert_close(gradients, [x[..., ::2, ::2].sum((0, 2, 3))] * 30, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("size", [(1, 1), (2, 5), (8, 8), (9, 6)])
def test_the_stems_pool_is_relu_then_max_pool_even_with_ties_and_keeps_no_large_map(size, layout):
    x = torch.randint(-3, 3, (3, 4, *size)).double().contiguous(memory_format=layout).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape) or tensor, lambda t: t):
        found = StemPool()(x)
    assert set(saved) == {found.shape}
    assert_same_function(found, F.max_pool2d(x.relu(), 3, 2, 1), [x])


@pytest.mark.parametrize("way", ["_group_by_group", "_side_by_side", "_by_formula"])
@pytest.mark.parametrize("shape", [(12, 5), (12, 5, 3, 2)])
def test_each_way_of_grouping_is_batch_norm_on_each_group(way, shape):
    plain = nn.BatchNorm1d(5).double()
    nn.init.normal_(plain.weight), nn.init.normal_(plain.bias)
    norm, x = GroupedBatchNorm(plain, 4), torch.randn(shape, dtype=torch.float64, requires_grad=True)
    means, variances = x.new_ones(3, 5), x.new_ones(3, 5)
    y = getattr(norm, way)(x, means, variances)
    expected = torch.cat([F.batch_norm(part, None, None, plain.weight, plain.bias, True) for part in x.chunk(3)])
    assert_same_function(y, expected, [x, plain.weight, plain.bias])
    groups = x.movedim(1, -1).reshape(3, -1, 5)
    torch.testing.assert_close((means, variances), (groups.mean(1), groups.var(1)))


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize(
    "lay_out",
    [
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.contiguous(memory_format=torch.channels_last)[..., ::2],
        lambda x: x[..., :1, :1].contiguous(memory_format=torch.channels_last),
        lambda x: x[..., :1].contiguous(memory_format=torch.channels_last),
        lambda x: x.transpose(2, 3),
        lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    ],
)
@pytest.mark.parametrize("large", [0, 2**30])
@pytest.mark.parametrize("is_cpu", [True, False])
def test_grouping_holds_for_any_memory_layout_and_an_in_place_activation(lay_out, affine, is_cpu, large, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", is_cpu)
    monkeypatch.setattr(f"diptych.models.layers.norms.LARGE_GROUP_BYTES{'_ON_A_CPU' * is_cpu}", large)
    plain = nn.BatchNorm2d(5, affine=affine).double()
    x = lay_out(torch.randn(12, 5, 3, 4, dtype=torch.float64)).requires_grad_()
    for leave in (torch.Tensor.contiguous, lay_out):  # the gradient arrives in a layout of its own
        expected = torch.cat([plain(part) for part in x.contiguous().chunk(3)]).relu()
        found = GroupedBatchNorm(plain, 4)(x).relu_()
        assert_same_function(leave(found), leave(expected), [x, *plain.parameters()])


def test_running_statistics_move_once_a_step_to_the_mean_over_groups():
    norm, x = GroupedBatchNorm(nn.BatchNorm1d(3), 4), torch.randn(16, 3) + 2
    statistics = RunningStatistics(norm)
    for ok in (NO, YES):
        norm(x[:8]), norm(x[8:])
        assert not norm.running_mean.any()
        statistics.update_running_stats(statistics.collect(), ok)
    torch.testing.assert_close(norm.running_mean, 0.1 * x.mean(0))
    torch.testing.assert_close(norm.running_var, 0.9 + 0.1 * x.view(4, 4, 3).var(1).mean(0))


@pytest.mark.parametrize(
    ("name", "width"),
    [
        ("ws_resnet34", 512), ("ws_resnet50_gn", 2048), ("ws_mini8", 32), ("convnext_atto", 320),
        ("vit_tiny_patch16_224", 192), ("shufflenet_v2_x0_5", 1024), ("torchvision:mobilenet_v3_small", 1024),
    ],
)  # fmt: skip
def test_encoders_are_headless_and_know_their_width(name, width):
    encoder = get_encoder(name, channels=5, input_size=(32, 32))
    assert encoder(torch.randn(2, 5, 32, 32)).shape == (2, width) and encoder.feature_width == width


def test_the_mlp_has_the_layers_asked_for():
    kinds = [[type(layer) for layer in MLP(4, 8, 2, layers, "ln", True)] for layers in range(3)]
    assert kinds == [[], [nn.Linear], [Linear, nn.LayerNorm, nn.ReLU, nn.Linear]]
    assert MLP(4, 8, 2, 0)(torch.ones(1, 4)).tolist() == [[1] * 4]


@pytest.mark.parametrize("symmetric", [False, True])
def test_moco_moves_its_queue_and_average_only_after_a_good_step(symmetric):
    method = tiny_method("moco", symmetric=symmetric)
    nn.init.normal_(method.encoder.conv1.weight)
    before, keys = copy.deepcopy(method.state_dict()), []
    for step in range(2):
        inputs = method.prepare(list(torch.randn(2, 4, 3, 16, 16)), None, np.random.default_rng(step))
        encodings = method(inputs.tensors)
        method.loss(encodings, inputs)
        keys.append(F.normalize(encodings["k1"][inputs.orders[1].argsort()], dim=1))
        method.after_step(0.5, NO)
        if not step:
            torch.testing.assert_close(method.state_dict(), before, rtol=0, atol=0)
        method.after_step(0.5, YES)
    torch.testing.assert_close(method.queue, torch.cat([keys[1][2:], keys[0][2:], keys[1][:2]]))
    expected = 0.81 * before["key_encoder.conv1.weight"] + 0.19 * before["encoder.conv1.weight"]
    torch.testing.assert_close(method.key_encoder.conv1.weight, expected)


def test_each_view_has_its_own_batch_norm_groups():
    inputs = tiny_method("simclr").prepare([torch.arange(64)] * 2, None, np.random.default_rng(0))
    first, second = ({frozenset(group.tolist()) for group in view.chunk(8)} for view in inputs.tensors)
    assert not first & second


@pytest.mark.parametrize("name", slow_except(["moco", "mocov3", "byol", "simclr", "vicreg"], "simclr"))
def test_the_networks_compile_to_one_graph_with_the_same_results(name):
    torch._dynamo.reset()
    method, views = tiny_method(name, precision="fp64"), list(torch.randn(2, 4, 3, 8, 8, dtype=torch.float64))
    compiled = torch.compile(method, fullgraph=True, backend="aot_eager" if name == "moco" else "eager")
    found, expected = (torch.cat(list(model(views).values())) for model in (compiled, method))
    assert_same_function(found, expected, [method.encoder.conv1.weight])
