"""That the flags of a step, and of the method in it, have the effect that their help promises."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from conftest import resolved
from diptych.engine.tasks import get_task
from diptych.engine.training.build import build_encoder, build_method, build_stepper
from diptych.models import losses
from diptych.models.methods.barlowtwins import barlow_twins_loss

LABELS = torch.zeros(8, dtype=torch.long)


def make_stepper(method="moco", **flags):
    settings = resolved(**{"method": method, "momentum": 0.9, "queue_size": 16, "precision": "fp64"} | flags)
    task = get_task(method)
    return build_stepper(settings, build_method(settings, task, build_encoder(settings, task)), 64)


def make_views(count=2):
    return list(torch.randn(count, 8, 3, 16, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0)))


def trained_weights(stepper):
    return torch.cat([p.detach().flatten() for p in stepper.method.parameters() if p.requires_grad])


def test_clip_shortens_the_update_to_that_norm_and_keeps_its_direction():
    updates, norms = [], []
    for clip in (0, 0.01):
        stepper = make_stepper(opt="sgd", clip=clip)
        before = trained_weights(stepper)
        norms.append(stepper.train_step(1, make_views(), LABELS)["grad_norm"])
        updates.append(trained_weights(stepper) - before)
    assert norms[0] == norms[1] > 0.1 and updates[0].norm() > 1e-4
    torch.testing.assert_close(updates[1], updates[0] * 0.01 / norms[0], rtol=1e-4, atol=1e-12)


def test_shuffles_and_global_generators_change_with_the_step_and_the_seed_and_nothing_else():
    def draws(seed, step):
        inputs = make_stepper(seed=seed).prepare(step, make_views(), LABELS)
        return tuple(inputs.orders[0].tolist()), torch.rand(()).item(), np.random.rand()

    assert draws(0, 1) == draws(0, 1)
    assert [len(set(kind)) for kind in zip(draws(0, 1), draws(0, 2), draws(1, 1))] == [3, 3, 3]


def test_the_momentum_follows_a_cosine_to_its_end():
    stepper = make_stepper(momentum=0.5, momentum_end=0.9)
    method = stepper.method
    nn.init.zeros_(method.key_encoder.conv1.weight)
    stepper.train_step(2, make_views(), LABELS)  # of 8
    momentum = 0.9 - 0.4 * (1 + math.cos(math.pi / 4)) / 2
    torch.testing.assert_close(method.key_encoder.conv1.weight, (1 - momentum) * method.encoder.conv1.weight)


def test_grad_checkpoint_keeps_fewer_activations():
    def kept(**flags):
        sizes, method = [], make_stepper(**flags).method
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x):
            method.encoder(make_views()[0])
        return sum(sizes)

    assert kept(grad_checkpoint=True) < kept() / 2


def expected_loss(name, method, views):
    """From the networks and the loss functions alone, without the method's own pairing of views."""
    projected = [method.projector(method.encoder(view)) for view in views]
    if name == "simclr":
        return losses.nt_xent(projected, 0.3)
    if name == "vicreg":
        return losses.vicreg_loss(projected)
    if name == "barlowtwins":
        return barlow_twins_loss(projected, 0.07)
    keys = [method.key_projector(method.key_encoder(view)) for view in views[:2]]
    if name == "moco":  # an EqCo alpha of 48 makes the queue of 16 count three times
        return sum(losses.queue_loss(projected[i], keys[1], method.queue.repeat(3, 1), 0.3) for i in (0, 2)) / 2
    pairs = [(method.predictor(projected[i]), keys[j]) for i, j in [(0, 1), (1, 0), (2, 0), (2, 1)]]
    if name == "byol":
        return sum(2 - 2 * F.cosine_similarity(query, key).mean() for query, key in pairs) / 4
    return sum(losses.batch_infonce(query, key, 0.3) for query, key in pairs) / 2


@pytest.mark.parametrize("name", ["moco", "mocov3", "byol", "simclr", "vicreg", "barlowtwins"])
def test_a_method_pairs_three_views_as_documented_and_reads_its_flags(name):
    flags = {"temperature": 0.3, "eqco_alpha": 48, "barlow_lambda": 0.07, "bn_group_size": 8}  # one group to a view
    stepper = make_stepper(name, **flags)
    for parameter in stepper.method.projector.parameters():  # so that the key network differs
        nn.init.normal_(parameter)
    expected = expected_loss(name, stepper.method, make_views(3)).detach()
    torch.testing.assert_close(stepper.train_step(1, make_views(3), LABELS)["loss"], expected)
