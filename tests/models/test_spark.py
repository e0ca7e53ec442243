"""The SparK method in one process."""

import copy
import json
import math
import zlib
from pathlib import Path

import numpy as np
import pytest
import timm
import torch

from conftest import run_ranks
from diptych.configs.errors import UserError
from diptych.configs.settings import UserFlags
from diptych.models.backbones.description import describe
from diptych.models.backbones.encoders import get_encoder
from diptych.models.layers.norms import group_batch_norms
from diptych.models.methods.base import Inputs, RunSize
from diptych.models.methods.spark.method import SparK, SparKSettings, decoder_width_for

KNOWN = json.loads(Path(__file__).with_name("spark_known_answer.json").read_text())


def build(model="ws_mini4", **settings):
    torch.manual_seed(0)
    flags = {"input_size": "24x32", "channels": 3} | settings
    encoder = get_encoder(model, channels=flags["channels"], drop_path=flags.get("dp", 0.0))
    flags["decoder_width"] = decoder_width_for(encoder.feature_width)
    method = SparK(encoder, UserFlags(flags).section(SparKSettings))
    group_batch_norms(method, flags.get("bn_group_size"))
    return method.to(memory_format=torch.channels_last)


def draw(method, batch=4, channels=3, seed=0):
    size = [extent * method.patch for extent in method.grid]
    images = torch.randn(batch, channels, *size, generator=torch.Generator().manual_seed(seed))
    return method.prepare([images], torch.zeros(batch), np.random.default_rng(seed))


def loss_of(method, inputs):
    return method.loss(method(inputs.tensors), inputs)[0]


def gradients(method):
    return {name: parameter.grad for name, parameter in method.named_parameters() if parameter.requires_grad}


def test_the_known_answer_of_the_authors_code():
    method = build("resnet50", input_size=128)
    outside = {key: list(v.shape) for key, v in method.state_dict().items() if not key.startswith("sparse_encoder.")}
    assert outside == KNOWN["shapes_outside_the_encoder"]
    for name, parameter in method.named_parameters():
        x = np.random.default_rng([KNOWN["seed"], zlib.crc32(name.encode())]).standard_normal(parameter.shape)
        is_weight = name.endswith("weight")
        x = x / math.sqrt(x[0].size) if is_weight and x.ndim == 4 else is_weight + 0.1 * x
        parameter.data.copy_(torch.from_numpy(x))
    images = torch.from_numpy(np.random.default_rng([KNOWN["seed"], 0]).standard_normal((4, 3, 128, 128))).float()
    visible = KNOWN["visible_patches"]
    hidden = [sorted(set(range(16)) - set(row)) for row in visible]
    assert method.keep == len(visible[0])

    loss = loss_of(method, Inputs([images, torch.tensor(visible), torch.tensor(hidden)]))
    loss.backward()
    assert loss.item() == pytest.approx(KNOWN["loss"], abs=1e-4)
    norms = {name: method.get_parameter(name).grad.norm().item() for name in KNOWN["gradient_norms"]}
    assert norms == pytest.approx(KNOWN["gradient_norms"], rel=0.01)


def test_masks_split_the_cells_evenly_at_random():
    method = build()
    _, visible, hidden = draw(method, batch=600).tensors
    assert visible.shape == (600, round(12 * 0.4))
    assert torch.equal(torch.cat([visible, hidden], 1).sort().values, torch.arange(12).expand(600, 12))
    assert visible.flatten().bincount().tolist() == pytest.approx([250] * 12, abs=50)


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_hidden_pixels_reach_only_the_target(channels):
    method = build(channels=channels, bn_group_size=2)
    inputs = draw(method, channels=channels)
    images, *cells = inputs.tensors
    hidden = method.pictures(inputs)["masked"] == 0
    assert hidden.float().mean() == pytest.approx(7 / 12)
    spoiled = [images.masked_fill(hidden, math.nan), *cells]
    assert torch.equal(method(spoiled)["rebuilt"], method(inputs.tensors)["rebuilt"])
    assert loss_of(method, inputs).item() == pytest.approx(1.0, abs=0.05)


def test_a_perfect_guess_has_no_loss_and_rebuilds_the_input(monkeypatch):
    method = build().eval()
    inputs = draw(method)
    images = inputs.tensors[0]
    perfect = torch.empty_like(images)
    for i, y, x in np.ndindex(4, 3, 4):
        where = np.s_[i, :, 8 * y : 8 * y + 8, 8 * x : 8 * x + 8]
        perfect[where] = (images[where] - images[where].mean()) / (images[where].var() + 1e-6).sqrt()
    monkeypatch.setattr(method, "encode", lambda _: {"rebuilt": perfect})
    assert loss_of(method, inputs) < 1e-10
    torch.testing.assert_close(method.pictures(inputs)["rebuilt"], images)


def saved_bytes_and_gradients(method):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t.detach(), lambda t: t):
        # Two masks are in flight at once, so a recomputation that took the latest one would be wrong.
        loss = loss_of(method, draw(method, seed=1)) + loss_of(method, draw(method, seed=2))
    loss.backward()
    return sum(sizes), gradients(method)


def test_recomputing_saves_memory_and_changes_no_gradient():
    plain_bytes, plain = saved_bytes_and_gradients(build(dp=0.3, bn_group_size=2))
    method = build(dp=0.3, bn_group_size=2, grad_checkpoint=True)
    method.encoder.set_grad_checkpointing()
    fewer_bytes, recomputed = saved_bytes_and_gradients(method)
    torch.testing.assert_close(recomputed, plain, rtol=0, atol=0)
    assert fewer_bytes < plain_bytes / 2


def compare_with_compiled():
    method = build(bn_group_size=2)
    twin, inputs = copy.deepcopy(method), draw(method)
    loss_of(method, inputs).backward()
    compiled = torch.compile(twin, fullgraph=True, backend="eager")
    twin.loss(compiled(inputs.tensors), inputs)[0].backward()
    torch.testing.assert_close(gradients(twin), gradients(method), rtol=1e-3, atol=1e-5)


def test_it_compiles_to_one_graph():
    run_ranks(compare_with_compiled, 1)  # in a new process, since tracing takes minutes in one that has run other tests


def test_convnext_under_autocast_trains_all_but_its_head():
    encoder = timm.create_model("convnext_tiny", num_classes=0, depths=(1, 1, 1, 1), dims=(8, 16, 24, 32))
    method = SparK(encoder, SparKSettings(0.6, 32, (64, 96), 3, False))
    inputs = draw(method)
    with torch.autocast("cpu", torch.bfloat16):
        rebuilt = method(inputs.tensors)["rebuilt"]
    loss = method.loss({"rebuilt": rebuilt.float()}, inputs)[0]
    loss.backward()
    assert rebuilt.dtype == torch.bfloat16
    assert loss.item() == pytest.approx(loss_of(method, inputs).item(), abs=1e-2)
    assert all(gradient.abs().sum() > 0 for gradient in gradients(method).values())
    assert [name for name, p in encoder.named_parameters() if not p.requires_grad] == [
        "head.norm.weight",
        "head.norm.bias",
    ]
    # As in the authors' ConvNeXt-S: LayerNorm, and no projection where the widths agree.
    assert {"densify_norms.0.running_mean", "densify_projs.0.weight"}.isdisjoint(method.state_dict())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "regnetx_002", "input_size": 32}, "too small to mask.*--input_size 64x64"),
        ({"input_size": "8x64"}, "too small to mask.*--input_size 16x64"),
        ({"input_size": 30}, "does not divide.*--input_size 32x32"),
        ({"mask": 0.99}, "hides all of the 12"),
        ({"mask": 0.01}, "hides none of the 12"),
    ],
)
def test_an_input_that_cannot_be_masked_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        build(**settings)


@pytest.mark.parametrize(
    ("model", "width", "drop_path"),
    [("ws_mini4", 32, 0), ("ws_resnet18", 256, 0), ("ws_resnet50_gn", 768, 0.05), ("timm:convnext_small", 768, 0.2)],
)
def test_defaults_follow_the_model(model, width, drop_path):
    assert SparK.resolve(RunSize(100, 10, 4, describe(model)))["decoder_width"][0] == width
    assert SparK.backbone_defaults(describe(model))["dp"] == drop_path


@pytest.mark.parametrize(
    ("model", "stem"), [("resnet18", "standard"), ("resnet18", "small"), ("mini4", "standard"), ("mini4", "small")]
)
def test_a_fitted_input_size_is_made_of_the_patches_that_are_masked(model, stem):
    unit, least = SparK.size_rule(describe(model, stem))
    method = SparK(get_encoder(model, stem=stem), SparKSettings(0.6, 32, (least + unit, least), 3, False))
    assert unit == method.patch
