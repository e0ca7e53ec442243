"""DINO, LeJEPA, MAE and distillation: their losses against lightly's and SciPy's, and what each step may see."""

import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F
from lightly.loss import DINOLoss, IBOTPatchLoss, KoLeoLoss, LeJEPALoss, SIGReg
from lightly.models.utils import get_at_index, normalize_mean_var, patchify

from conftest import TINY_VIT, resolved
from diptych.configs.errors import UserError
from diptych.engine.tasks import get_task
from diptych.engine.tasks.pretraining.teacher import main_axes
from diptych.engine.training.build import build_encoder, build_method, build_stepper
from diptych.models import losses
from diptych.models.methods.patches import shuffled_with_rectangles_first

LABELS = torch.zeros(8, dtype=torch.long)
DINO = {"momentum": 0.9, "prototypes": 12, "freeze_prototypes": 0.0, "temperature": 0.1, "proj_hidden": 16}
MAE = {"mask": 0.75, "decoder_width": 32, "decoder_depth": 1}


def make_stepper(method, **flags):
    settings = resolved(**{"method": method, "model": TINY_VIT, "precision": "fp64", "bn_group_size": 8} | flags)
    task = get_task(method)
    return build_stepper(settings, build_method(settings, task, build_encoder(settings, task)), 64)


def random(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def test_dino_with_multi_crop_equals_lightlys_loss_and_centre_over_three_steps():
    stepper = make_stepper("dino", **DINO, teacher_temperature_end=0.07, koleo=0.1)
    method, theirs = stepper.method, DINOLoss(output_dim=12, student_temp=0.1).double()
    for step, temperature in enumerate([0.04, 0.04 + 0.03 * (1 / 8) / 0.3, 0.04 + 0.03 * (2 / 8) / 0.3], start=1):
        views = [*random(2, 8, 3, 16, 16, seed=step), *random(3, 8, 3, 8, 8, seed=step)]
        with torch.no_grad():
            teachers, students = [method.key(view) for view in views[:2]], [method.project(view) for view in views]
            expected = theirs(teachers, students, teacher_temp=temperature)
            expected += 0.1 * sum(KoLeoLoss()(method.encoder(view)) for view in views[:2])
        torch.testing.assert_close(stepper.train_step(step, views, LABELS)["loss"], expected)
        torch.testing.assert_close(method.centre[0], theirs.center.flatten())


def test_ibot_equals_lightlys_loss_and_the_student_cannot_see_masked_pixels():
    stepper = make_stepper("dino", **DINO, ibot=1.0, proj_norm="none")
    method, views = stepper.method, list(random(2, 8, 3, 16, 16))
    inputs = stepper.prepare(1, views, LABELS)
    numbers, weights = inputs.tensors[-2][:, 0], inputs.tensors[-1][:, 0]
    masked = torch.zeros(8, 16, dtype=torch.bool).scatter(1, numbers, weights > 0)
    assert 1 <= masked.sum(1).min() < masked.sum(1).max() <= 8

    vit = method.encoder  # by hand: the token replaces patches before the positions are added
    patches = torch.where(masked.view(8, 4, 4, 1), method.mask_token, vit.patch_embed(views[0]))
    student = method.projector(vit.norm(vit.blocks(vit._pos_embed(patches)))[:, 1:][masked])
    teacher = method.key_projector(method.key_encoder.forward_features(views[0])[:, 1:][masked])
    theirs = IBOTPatchLoss(output_dim=12, student_temp=0.1).double()
    all_crops = torch.cat([masked, torch.zeros_like(masked)]).view(16, 4, 4)
    expected = theirs(teacher, student, all_crops, teacher_temp=0.04).detach()

    pixels = F.interpolate(masked.view(8, 1, 4, 4).double(), 16)
    seen, changed = (method.encode([views[0] + shift, *inputs.tensors[1:]]) for shift in (0, pixels))
    assert torch.equal(seen["s0"], changed["s0"]) and not torch.equal(seen["t0"], changed["t0"])
    torch.testing.assert_close(stepper.train_step(1, views, LABELS)["ibot_loss"], expected)
    torch.testing.assert_close(method.centre[1], theirs.center.value.flatten())


@pytest.mark.parametrize("grid", [(1, 2), (4, 4), (3, 17), (16, 16)])
def test_rectangles_give_every_patch_once(grid):
    rng = np.random.default_rng(0)
    for count in range(1, grid[0] * grid[1] // 2 + 1):
        assert sorted(shuffled_with_rectangles_first(grid, count, rng)) == list(range(grid[0] * grid[1]))


def test_prototypes_wait_for_their_share_of_the_run():
    stepper = make_stepper("dino", **DINO | {"freeze_prototypes": 0.25})
    moved = []
    for step in (1, 2, 3):
        before = stepper.method.projector.prototypes.detach().clone()
        stepper.train_step(step, list(random(2, 8, 3, 16, 16)), LABELS)
        moved.append(not torch.equal(before, stepper.method.projector.prototypes))
    assert moved == [False, False, True]


def their_directions(seed, width, count):
    """lightly draws them from the global generator."""
    torch.manual_seed(seed)
    directions = F.normalize(torch.randn(width, count), dim=0)
    torch.manual_seed(seed)
    return directions


@pytest.mark.parametrize("seed", range(3))
def test_sigreg_and_lejepa_equal_lightlys(seed):
    z_vbd = random(5, 32, 6, seed=seed).float() * (1 + seed)
    ours = losses.sigreg_loss(z_vbd.transpose(0, 1), their_directions(seed, 6, 64))
    torch.testing.assert_close(ours, SIGReg(num_vectors=64)(z_vbd))
    theirs = LeJEPALoss(lambda_param=0.05, sigreg_num_vectors=64)
    ours, _ = losses.lejepa_loss(list(z_vbd), 2, their_directions(seed, 6, 64), 0.05)
    torch.testing.assert_close(ours, theirs(local_proj=z_vbd[2:], global_proj=z_vbd[:2]))


def test_sigreg_has_its_known_values():
    directions = F.normalize(random(64, 256), dim=0)
    assert losses.sigreg_loss(random(500, 8, 64, seed=1), directions) == pytest.approx(1.05, abs=0.1)
    assert losses.sigreg_loss(0 * random(500, 1, 64), directions) == pytest.approx(0.402 * 500, rel=0.01)


def test_maes_loss_equals_that_of_lightlys_parts():
    stepper = make_stepper("mae", **MAE)
    inputs = stepper.prepare(1, [random(8, 3, 16, 16)], LABELS)
    images, visible, hidden = inputs.tensors
    assert visible.shape == (8, 4) and (torch.cat([visible, hidden], 1).sort().values == torch.arange(16)).all()
    guess = stepper.method.encode(inputs.tensors)["rebuilt"]
    in_their_order = guess.unflatten(2, (3, 16)).mT.flatten(2)
    expected = F.mse_loss(in_their_order, normalize_mean_var(get_at_index(patchify(images, 4), hidden)))
    torch.testing.assert_close(stepper.method.loss({"rebuilt": guess}, inputs)[0], expected)


@pytest.mark.parametrize("options", ["", ",grid=5", ",reg_tokens=2"])
def test_maes_hidden_pixels_cannot_reach_the_encoder_and_visible_ones_all_do(options):
    stepper = make_stepper("mae", **MAE, model=TINY_VIT + options, input_size=(16, 24))
    images, visible, hidden = stepper.prepare(1, [random(8, 3, 16, 24)], LABELS).tensors
    is_hidden = torch.zeros(8, 24).scatter(1, hidden, 1).view(8, 1, 4, 6)
    is_hidden = F.interpolate(is_hidden, (16, 24)).bool().expand_as(images)
    tokens = stepper.method.encode_visible(images.requires_grad_(), visible)
    assert torch.equal(tokens, stepper.method.encode_visible(images.masked_fill(is_hidden, torch.nan), visible))
    (gradient,) = torch.autograd.grad((tokens * random(*tokens.shape)).sum(), images)
    assert torch.equal(gradient == 0, is_hidden)


@pytest.mark.parametrize(("method", "flags"), [("mae", MAE), ("dino", DINO | {"ibot": 1.0})])
def test_masking_a_convolutional_network_is_refused(method, flags):
    with pytest.raises(UserError, match=r"plain ViTs.*spark"):
        make_stepper(method, **flags, model="mini4")


def test_the_similarity_loss_is_scipys_divergence():
    student, teacher, queue = (F.normalize(random(count, 5, seed=count)) for count in (6, 7, 20))
    p, q = (scipy.special.softmax((side[:6] @ queue.T / 0.07).numpy(), axis=1) for side in (teacher, student))
    found = losses.similarity_loss(3 * student, 2 * teacher[:6], queue, 0.07)
    assert found == pytest.approx(scipy.special.rel_entr(p, q).sum(1).mean())


def test_a_teachers_targets_keep_the_distances_of_its_standardised_features():
    features = random(10, 30) * torch.arange(1, 31) + 5
    mean, axes = main_axes(features, 16)
    targets = (features - mean) @ axes
    assert targets.square().mean() == pytest.approx(1) and not targets[:, 9:].any()
    ratios = F.pdist(targets) / F.pdist(features / features.std(0))
    assert ratios.std() < 0.01 * ratios.mean()
