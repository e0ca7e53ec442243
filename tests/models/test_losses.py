"""Each loss against lightly's or a formula, in value and gradient, on one rank and on two."""

import math

import pytest
import torch
import torch.nn.functional as F

from conftest import run_ranks
from diptych import dist
from diptych.models import losses
from diptych.models.methods.barlowtwins import barlow_twins_loss

T = 0.2


def embeddings():
    generator = torch.Generator().manual_seed(0)
    first, second, third, queue = torch.randn(4, 8, 12, dtype=torch.float64, generator=generator) * 0.7
    return first, first + second, first + third, F.normalize(queue, dim=1)


def ours(name, a, b, c, queue):
    return {
        "moco": lambda: losses.queue_loss(a, b.detach(), queue, T),
        "eqco": lambda: losses.queue_loss(a, b.detach(), queue, T, 3),
        "mocov3": lambda: losses.batch_infonce(a, b.detach(), T),
        "byol": lambda: losses.cosine_loss(a, b.detach()),
        "simclr": lambda: losses.nt_xent([a, b], T),
        "simclr, three views": lambda: losses.nt_xent([a, b, c], T),
        "vicreg": lambda: losses.vicreg_loss([a, b]),
        "barlowtwins": lambda: barlow_twins_loss([a, b], 0.03),
        "barlowtwins, three views": lambda: barlow_twins_loss([a, b, c], 0.03),
    }[name]()


def reference(name, a, b, c, queue):
    from lightly.loss import BarlowTwinsLoss, NegativeCosineSimilarity, NTXentLoss, VICRegLoss

    if name in ("moco", "eqco"):  # EqCo's weight of 3 is a queue that holds every negative three times
        negatives = queue.repeat(3 if name == "eqco" else 1, 1)
        loss = NTXentLoss(T, memory_bank_size=tuple(negatives.shape)).double()
        loss.memory_bank.bank = negatives.clone()
        return loss(a, b.detach())
    if name == "mocov3":
        return -2 * T * (F.cosine_similarity(a[:, None], b.detach()[None], dim=2) / T).log_softmax(1).diag().mean()
    if name == "byol":
        return 2 + 2 * NegativeCosineSimilarity()(a, b.detach())
    if name == "simclr, three views":
        z = F.normalize(torch.cat([a, b, c]), dim=1)
        weights, pairs = (
            (z @ z.T / T).exp(),
            [(i, j) for i in range(24) for j in range(24) if i != j and i % 8 == j % 8],
        )
        return sum(-(weights[i, j] / (weights[i].sum() - weights[i, i])).log() for i, j in pairs) / len(pairs)
    if name == "barlowtwins, three views":
        return sum(BarlowTwinsLoss(0.03)(*pair) for pair in [(a, b), (a, c), (b, c)]) / 3
    return {"simclr": NTXentLoss(T), "vicreg": VICRegLoss(), "barlowtwins": BarlowTwinsLoss(0.03)}[name](a, b)


NAMES = ("moco", "eqco", "mocov3", "byol", "simclr", "simclr, three views", "vicreg")
NAMES += ("barlowtwins", "barlowtwins, three views")


def value_and_gradient(function, name):
    """Averaged over ranks, as the logs and DDP do."""
    *views, queue = embeddings()
    whole = torch.stack(views).requires_grad_()
    loss = function(name, *whole.chunk(dist.get_world_size(), 1)[dist.get_rank()], queue)
    loss.backward()
    return [dist.allreduce(tensor) / dist.get_world_size() for tensor in (loss.detach(), whole.grad)]


def all_of_ours():
    return {name: value_and_gradient(ours, name) for name in NAMES}


@pytest.mark.parametrize("ranks", [1, 2])
def test_values_and_gradients_match_the_references(ranks):
    expected = {name: value_and_gradient(reference, name) for name in NAMES}
    for found in run_ranks(all_of_ours, ranks):
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize(("log_factor", "neg_factor"), [(1, 1), (0.5, 16), (2, 0.01), (1, 0)])
def test_log_softmax_with_factors_follows_its_formula_and_does_not_overflow(log_factor, neg_factor):
    x = (3 * embeddings()[0]).requires_grad_()
    expected = x - log_factor * (x.exp() + neg_factor * (x.exp().sum(1, keepdim=True) - x.exp())).log()
    found = losses.log_softmax_with_factors(x, log_factor, neg_factor)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (found, expected)))
    hot = torch.tensor([[1000.0, 0.0, -1000.0]], requires_grad=True)
    result = losses.log_softmax_with_factors(hot, 1, neg_factor or 1)
    assert result[0].tolist() == pytest.approx(
        [0, -1000 - math.log(neg_factor or 1), -2000 - math.log(neg_factor or 1)]
    )
    assert torch.autograd.grad(result.sum(), hot)[0].isfinite().all()


def test_cosines_are_the_means_on_and_off_the_diagonal():
    a, b, *_ = embeddings()
    matrix = F.cosine_similarity(a[:, None], b[None], dim=2)
    expected = {"pos_cos": matrix.diag().mean(), "neg_cos": (matrix.sum() - matrix.trace()) / 56}
    torch.testing.assert_close(losses.cosines(a, b), expected)
