"""Schedules and optimizers."""

import copy

import pytest
import timm.optim
import torch

from diptych.models.backbones.encoders import get_encoder
from diptych.models.parameter_groups import parameter_groups
from diptych.utils.optim.muon import orthogonalize
from diptych.utils.optim.optimizers import load_optimizer, make_optimizer, step_if
from diptych.utils.optim.schedules import Schedule


def test_the_schedule_warms_up_then_follows_torchs_cosine():
    schedule = Schedule(steps=25, warmup_steps=4, peak_lr=2.0, wd=0.04, wd_end=0.2)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2.0)
    cosine, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20, 0.002), [0.5, 1.0, 1.5, 2.0]
    for _ in range(21):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step(), cosine.step()
    assert [schedule.lr(step) for step in range(1, 26)] == pytest.approx(expected)
    assert [schedule.weight_decay(step) for step in (1, 13, 25)] == pytest.approx([0.04, 0.12, 0.2])


def test_layer_decay_and_the_heads_warm_up_reach_the_optimizer():
    model = torch.nn.ModuleDict({"encoder": get_encoder("resnet18"), "head": torch.nn.Linear(2, 2)})
    optimizer = make_optimizer("adamw", parameter_groups(model, model.encoder, 0.5))
    schedule = Schedule(10**6, 2, 1.0, 0.1, 0.1, backbone_scale=0.1, head_only_steps=3)

    def setting(key, name, step):
        schedule.apply(optimizer, step)
        return next(g[key] for g in optimizer.param_groups if any(p is model.get_parameter(name) for p in g["params"]))

    names = ("head.weight", "encoder.layer4.1.conv2.weight", "encoder.layer4.0.conv2.weight")
    assert [setting("lr", name, 3) for name in names] == [1, 0, 0]
    assert [setting("lr", name, 9) for name in names] == pytest.approx([1, 0.1, 0.05])
    assert [setting("weight_decay", name, 9) for name in ("head.weight", "head.bias")] == [0.1, 0]


@pytest.mark.parametrize("shape", [(6, 4, 3, 3), (20, 5)])
def test_muon_maps_the_singular_values_by_its_polynomial_and_leaves_vectors_to_adamw(shape):
    layer = torch.nn.ParameterList(torch.zeros(size, dtype=torch.float64) for size in (shape, 3))
    optimizer = make_optimizer("muon", parameter_groups(layer, layer))
    Schedule(1, 0, 0.5, 0.0, 0.0).apply(optimizer, 1)
    layer[0].grad, layer[1].grad = gradients = [torch.randn_like(parameter) for parameter in layer]
    optimizer.step()
    left, values, right = torch.linalg.svd(gradients[0].flatten(1), full_matrices=False)
    values = values / values.norm()
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = -0.5 * 0.2 * max(len(left), right.shape[1]) ** 0.5 * (left * values) @ right
    torch.testing.assert_close(
        [layer[0].flatten(1), layer[1]], [expected, -0.5 * gradients[1].sign()], rtol=0, atol=1e-4
    )


def small_network():
    """With two filters of one shape, a matrix of zeros, and vectors."""
    torch.manual_seed(0)
    network = torch.nn.Sequential(*(torch.nn.Conv2d(4, 4, 3) for _ in range(2)), torch.nn.Linear(3, 7))
    torch.nn.init.zeros_(network[2].weight)
    return network.to(torch.float64, memory_format=torch.channels_last)


def take_steps(network, optimizer, steps, is_finite=True):
    for step in steps:
        torch.manual_seed(step)
        Schedule(9, 2, 0.3, 0.05, 0.1).apply(optimizer, step)
        for parameter in network.parameters():
            parameter.grad = torch.randn_like(parameter) * (1 if is_finite else torch.nan)
        step_if(optimizer, torch.tensor(is_finite))


TIMM = {
    "lars": lambda groups: timm.optim.Lars(groups, momentum=0.9, trust_coeff=0.02, trust_clip=True),
    "lamb": lambda groups: timm.optim.Lamb(groups, betas=(0.9, 0.95), max_grad_norm=None),
}


@pytest.mark.parametrize("name", TIMM)
@pytest.mark.parametrize("steps_by_timm", [0, 3])
def test_lars_and_lamb_equal_timms_and_go_on_from_their_state(name, steps_by_timm):
    theirs = small_network()
    reference = TIMM[name](parameter_groups(theirs, theirs))
    take_steps(theirs, reference, range(1, steps_by_timm + 1))
    ours = copy.deepcopy(theirs)
    optimizer = make_optimizer(name, parameter_groups(ours, ours), beta2=0.95)
    load_optimizer(optimizer, copy.deepcopy(reference.state_dict()))
    take_steps(theirs, reference, range(steps_by_timm + 1, 8))
    take_steps(ours, optimizer, range(steps_by_timm + 1, 8))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-12)


def test_muon_equals_its_rule_applied_to_each_matrix_alone():
    network = small_network()
    expected = copy.deepcopy(network)
    take_steps(network, make_optimizer("muon", parameter_groups(network, network)), range(1, 5))
    schedule = Schedule(9, 2, 0.3, 0.05, 0.1)
    momenta = dict.fromkeys(expected.parameters(), 0)
    for step in range(1, 5):
        torch.manual_seed(step)
        for weight in expected.requires_grad_(False).parameters():
            grad = torch.randn_like(weight)
            if weight.ndim > 1:
                momenta[weight] = 0.9 * momenta[weight] + 0.1 * grad
                ahead = (0.1 * grad + 0.9 * momenta[weight]).flatten(1)
                update = 0.2 * max(ahead.shape) ** 0.5 * orthogonalize(ahead[None]).reshape(weight.shape)
                weight -= schedule.lr(step) * (update + schedule.weight_decay(step) * weight)
    torch.testing.assert_close([layer.weight for layer in network], [layer.weight for layer in expected])


@pytest.mark.parametrize("name", ["sgd", "adamw", "lars", "lamb", "muon", "muon_light"])
@pytest.mark.parametrize("skipped_before", [1, 3])
def test_a_skipped_step_leaves_no_trace(name, skipped_before):
    ends = []
    for skips in ([], [skipped_before]):
        network = small_network()
        optimizer = make_optimizer(name, parameter_groups(network, network))
        take_steps(network, optimizer, range(1, skipped_before))
        take_steps(network, optimizer, skips, is_finite=False)
        take_steps(network, optimizer, range(skipped_before, 5))
        ends.append((network.state_dict(), optimizer.state_dict()["state"]))
    torch.testing.assert_close(*ends, rtol=0, atol=0)


def test_muon_goes_on_from_a_state_of_unfused_kernels():
    ends = []
    for kernels in ({}, {"fused": None, "foreach": True}):
        network = small_network()
        optimizer = make_optimizer("muon", parameter_groups(network, network))
        take_steps(network, optimizer, [1, 2])
        state = optimizer.state_dict()
        load_optimizer(optimizer, state | {"param_groups": [group | kernels for group in state["param_groups"]]})
        take_steps(network, optimizer, [3])
        ends.append(network.state_dict())
    torch.testing.assert_close(*ends, rtol=0, atol=0)
