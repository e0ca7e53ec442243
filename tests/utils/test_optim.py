"""Schedules and optimizers."""

import pytest
import torch

from diptych.models.backbones.encoders import get_encoder
from diptych.models.parameter_groups import parameter_groups
from diptych.utils.optim.optimizers import make_optimizer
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
