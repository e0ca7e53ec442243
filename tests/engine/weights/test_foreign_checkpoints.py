"""Other trainers' checkpoints: the right network is found and named, and a ViT never gets the wrong heads."""

import argparse
import logging
import os
import re
import sys
import types

import pytest
import timm
import torch
from test_folding import difference, lived_in, pictures
from test_weights import opened, prefixed, saved

from diptych.configs.errors import UserError
from diptych.engine.store.weights import read_weights
from diptych.models.backbones.encoders import get_encoder


@pytest.fixture(autouse=True)
def seeded(caplog, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(logging.getLogger("diptych"), "propagate", True)
    caplog.set_level(logging.INFO, "diptych")


def sharp_vit(name, **options):
    """One block of timm's model, with attention sharp enough for the number of heads to show."""
    vit = timm.create_model(name, num_classes=0, depth=1, **options).eval()
    for value in vit.state_dict().values():
        value += 0.1 * torch.randn_like(value)
    return vit


# Each holds the network to take, and before it one to pass over.
LAYOUTS = {
    "teacher.backbone": lambda take, other: {
        "student": prefixed("module.backbone.", other),
        "teacher": prefixed("backbone.", take) | {"head.mlp.0.weight": torch.ones(1, 1)},
    },
    "state_dict.teacher_backbone": lambda take, other: {
        "state_dict": prefixed("student_backbone.", other) | prefixed("teacher_backbone.", take)
    },
    "state_dict.encoder_q.net": lambda take, other: {
        "state_dict": prefixed("encoder_k.net.", other) | prefixed("encoder_q.net.", take)
    },
    "state_dict.backbone": lambda take, other: {
        "state_dict": prefixed("teacher.", other) | prefixed("backbone.", take)  # distillation's product
    },
    "model": lambda take, other: {"model_ema": other, "model": take},
    "classy.base.trunk._feature_blocks": lambda take, other: {
        "target": other,
        "classy": {"base": {"trunk": prefixed("_feature_blocks.", take)}},
    },
}


@pytest.mark.parametrize("taken", LAYOUTS)
def test_the_network_that_its_trainer_hands_on_is_taken_and_named(taken, tmp_path, caplog):
    take, other = (lived_in(get_encoder("quick4")) for _ in range(2))
    path = saved(LAYOUTS[taken](take.state_dict(), other.state_dict()), tmp_path / "w.pth")
    assert torch.equal(opened(path)[0](pictures()), take(pictures()))
    assert f"Taking '{taken}'" in caplog.text
    advised = re.search(r"For another, give '(.*)'", caplog.text)[1]
    assert torch.equal(opened(advised)[0](pictures()), other(pictures()))
    with pytest.raises(UserError, match=f"no tensors under 'nobody'.*{taken}"):
        read_weights(f"{path}#nobody")


def test_another_family_is_found_by_the_keys_of_its_model(tmp_path, caplog):
    take, other = (lived_in(timm.create_model("test_efficientnet", num_classes=0)) for _ in range(2))
    state = prefixed("target.net.", other.state_dict()) | prefixed("online.net.", take.state_dict())
    encoder, _ = opened(saved({"run": state}, tmp_path / "w.pth"), model="test_efficientnet", input_size=32)
    assert difference(encoder(pictures()), take(pictures())) < 1e-5 and "under 'run.online.net'" in caplog.text


def test_mocov3s_vit_small_gets_12_heads_and_dinos_6(tmp_path):
    moco = sharp_vit("vit_small_patch16_224", num_heads=12, img_size=32)
    dino = timm.create_model("vit_small_patch16_224", num_classes=0, depth=1, img_size=32).eval()
    dino.load_state_dict(state := moco.state_dict())
    assert difference(moco(pictures()), dino(pictures())) > 0.1

    path = saved({"arch": "vit_small", "state_dict": prefixed("module.base_encoder.", state)}, tmp_path / "moco.pth")
    assert difference(opened(path)[0](pictures()), moco(pictures())) < 1e-5
    with pytest.raises(UserError, match=r"6 attention heads.*with 12. Use --model \S+num_heads=12"):
        opened(path, model="vit_small_patch16_224,depth=1", input_size=32)

    content = {"teacher": prefixed("backbone.", state), "args": argparse.Namespace(arch="vit_small"), "dino_loss": {}}
    assert difference(opened(saved(content, tmp_path / "dino.pth"))[0](pictures()), dino(pictures())) < 1e-5

    unsure = saved(prefixed("base_encoder.", state), tmp_path / "unsure.pth")
    for flags in ({}, {"model": "vit_small_patch16_224,depth=1"}):
        with pytest.raises(UserError, match=r"may be MoCo v3's.*Name it with --model"):
            opened(unsure, **flags)
    encoder, _ = opened(unsure, model="vit_small_patch16_224,depth=1,num_heads=12", input_size=32)
    assert difference(encoder(pictures()), moco(pictures())) < 1e-5


def test_dinov2s_chunked_blocks_and_registers(tmp_path):
    source = timm.create_model("vit_small_patch14_reg4_dinov2", depth=2, img_size=28, init_values=0.5).eval()
    state = {re.sub(r"^blocks\.(\d)", r"blocks.\1.\1", key): value for key, value in source.state_dict().items()}
    class_position = torch.randn(1, 1, 384)
    state["register_tokens"] = state.pop("reg_token")
    state["cls_token"] = state["cls_token"] - class_position
    state["pos_embed"] = torch.cat([class_position, state["pos_embed"]], 1)
    state["mask_token"] = torch.zeros(1, 384)
    path = saved({"model": prefixed("teacher.backbone.", state)}, tmp_path / "w.pth")
    assert difference(opened(path)[0](pictures(size=28)), source(pictures(size=28))) < 1e-4
    with pytest.raises(UserError, match=r"no place for .*reg"):
        opened(path, model="vit_small_patch14_dinov2,depth=2", input_size=28)


def test_dinov3_as_released_keeps_its_biases(tmp_path):
    source = sharp_vit("vit_small_patch16_dinov3_qkvb", global_pool="token")
    state = {re.sub(r"gamma_(\d)", r"ls\1.gamma", key): value for key, value in source.state_dict().items()}
    query, value = (state.pop(f"blocks.0.attn.{part}_bias") for part in "qv")
    state["blocks.0.attn.qkv.bias"] = torch.cat([query, torch.zeros(384), value])
    state |= {"storage_tokens": state.pop("reg_token"), "mask_token": torch.zeros(1, 384)}
    path = saved(state, tmp_path / "w.pth")
    assert difference(opened(path, input_size=32)[0](pictures()), source(pictures())) < 1e-5
    with pytest.raises(UserError, match="no place for the biases"):
        opened(path, model="vit_small_patch16_dinov3,depth=1", input_size=32)


def test_a_trainers_objects_are_skipped_without_running_their_code(tmp_path, monkeypatch):
    ran = []

    def note(self, *args):
        ran.append(self)

    module = types.ModuleType("mmengine")
    module.HistoryBuffer = type("HistoryBuffer", (), {"__module__": "mmengine", "__setstate__": note})
    module.ConfigDict = type("ConfigDict", (dict,), {"__module__": "mmengine", "__setitem__": note})
    monkeypatch.setitem(sys.modules, "mmengine", module)
    history, source = module.HistoryBuffer(), lived_in(get_encoder("quick4"))
    history.values = [1.0]
    content = {"state_dict": prefixed("backbone.", source.state_dict()), "log": history, "cfg": module.ConfigDict(a=1)}
    assert torch.equal(opened(saved(content, tmp_path / "w.pth"))[0](pictures()), source(pictures()))
    assert not ran


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


def test_a_file_that_would_run_code_is_refused(tmp_path):
    path = saved({"w": torch.ones(1), "extra": Payload(tmp_path / "ran")}, tmp_path / "w.pth")
    with pytest.raises(UserError, match=r"mkdir.*could run code"):
        read_weights(str(path))
    assert not (tmp_path / "ran").exists()
