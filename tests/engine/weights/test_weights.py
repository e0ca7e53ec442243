"""--init_weight: every layout gives the source network's features, and what does not fit is refused."""

import argparse
import logging
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import yaml
from test_folding import difference, lived_in, pictures
from torch import nn

from diptych.configs.errors import UserError
from diptych.engine.store.run.checkpoint import save_checkpoint
from diptych.engine.store.weights import apply_settings, initialize_weight, load_backbone, read_weights
from diptych.engine.store.weights.base import known_settings
from diptych.models.backbones.encoders import get_encoder
from diptych.models.weights.folding import plain_state_dict

SHAPE = ("channels", "stem", "input_size")
RUN = {"input_size": (24, 32), "mean": (0.1, 0.2, 0.3), "std": (0.4, 0.5, 0.6), "pixel_range": (0.0, 4095.0)}


@pytest.fixture(autouse=True)
def seeded(caplog, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(logging.getLogger("diptych"), "propagate", True)
    caplog.set_level(logging.INFO, "diptych")


@pytest.fixture(scope="module")
def resnet():
    """torchvision's ResNet-18 with its head's weights, and its features for `pictures()`."""
    torch.manual_seed(0)
    network = lived_in(torchvision.models.resnet18())
    state, network.fc = network.state_dict(), nn.Identity()
    return state, network(pictures())


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def saved(content, path):
    torch.save(content, path)
    return path


def opened(spec, **flags):
    """The encoder that a command would build from W and these flags, and its settings."""
    weights = read_weights(str(spec))
    settings = apply_settings(known_settings(flags), weights)
    encoder = get_encoder(settings["model"], **{name: settings[name] for name in SHAPE if name in settings})
    load_backbone(encoder, weights)
    return encoder.eval(), settings


def make_run(folder, model="ws_mini4", classes=None, name="checkpoint.pth", **settings):
    """A run folder as training leaves it. Returns its encoder and head."""
    settings = {"model": model, "stem": "standard", "channels": 3} | RUN | settings
    stored = {name: list(value) if isinstance(value, tuple) else value for name, value in settings.items()}
    encoder = get_encoder(model, **{name: settings[name] for name in SHAPE})
    lived_in(encoder, settings["channels"])
    head = nn.Linear(encoder.feature_width, len(classes or "ab"))
    module = prefixed("encoder.", encoder.state_dict()) | prefixed("head.", head.state_dict())
    folder.mkdir(exist_ok=True)
    content = {"args": stored, "module": module, "is_pretrain": not classes, "classes": classes}
    save_checkpoint(content, folder / name)
    torch.save(plain_state_dict(encoder), folder / "encoder.pth")
    (folder / "config.yaml").write_text(yaml.safe_dump(stored))
    return encoder, head


def numbered(state):
    network = torchvision.models.resnet18()
    network.load_state_dict(state)
    return nn.Sequential(*list(network.children())[:-1]).state_dict()


def noise(state):
    return {key: torch.zeros_like(state[key]) for key in ("conv1.weight", "bn1.weight")}


CLUTTER = {
    "args": argparse.Namespace(lr=0.1, data=Path("/data")),
    "best": np.float64(1.5),
    "history": np.arange(3),
    "torch": torch.__version__,
}
LAYOUTS = {
    "moco": lambda s: {"state_dict": prefixed("module.encoder_k.", noise(s)) | prefixed("module.encoder_q.", s)},
    "mocov3": lambda s: {"state_dict": prefixed("module.base_encoder.", s)} | CLUTTER,
    "spark": lambda s: {"module": prefixed("sparse_encoder.sp_cnn.", s) | {"config": {"mask_ratio": 0.6}}},
    "solo": lambda s: {"state_dict": prefixed("backbone.", s) | prefixed("momentum_backbone.", noise(s))},
    "lightly": lambda s: {"state_dict": prefixed("backbone._orig_mod.", numbered(s))},
    "compiled, no counters": lambda s: {f"_orig_mod.module.{k}": v for k, v in s.items() if "num_batches" not in k},
}


@pytest.mark.parametrize("layout", [*LAYOUTS, "safetensors", "before zip"])
def test_public_layouts_give_the_source_features_as_the_plain_network(layout, resnet, tmp_path, caplog):
    (state, expected), path = resnet, tmp_path / "weights"
    if layout == "safetensors":
        safetensors.torch.save_file(state, path)
    elif layout == "before zip":
        torch.save({"state_dict": state} | CLUTTER, path, _use_new_zipfile_serialization=False)
    else:
        saved(LAYOUTS[layout](state), path)
    encoder, config = opened(path)
    assert (config["model"], config["stem"], config["channels"], config["mean"][0]) == (
        "resnet18",
        "standard",
        3,
        0.485,
    )
    assert difference(encoder(pictures()), expected) < 1e-5
    assert f"Loaded all 120 backbone tensors from {path}" in caplog.text


@pytest.mark.parametrize(
    ("model", "stem", "channels"),
    [("resnet34", "small", 5), ("resnet50_gn", "standard", 1), ("mini6", None, 3), ("quick6", "standard", 3)],
)
def test_shapes_tell_the_architecture(model, stem, channels, tmp_path):
    state = get_encoder(model, stem=stem or "small", channels=channels).state_dict()
    weights = read_weights(str(saved(state, tmp_path / "w.pth")))
    assert [weights.settings.get(name) for name in ("model", "stem", "channels")] == [model, stem, channels]
    if stem is None:
        with pytest.raises(UserError, match="--stem small"):
            apply_settings({}, weights)


def test_original_convnext_keys_without_a_final_norm(tmp_path, caplog):
    source = timm.create_model("convnext_atto", num_classes=0, ls_init_value=0.5).eval()
    original = {}
    for key, value in source.state_dict().items():
        key = re.sub(r"stages\.(\d)\.downsample", r"downsample_layers.\1", key.replace("stem", "downsample_layers.0"))
        key = key.replace("blocks.", "").replace("conv_dw", "dwconv").replace("mlp.fc", "pwconv")
        if not key.startswith("head"):
            original[key] = value.flatten(1) if "pwconv" in key and value.ndim == 4 else value
    encoder, config = opened(saved({"module": prefixed("sparse_encoder.sp_cnn.", original)}, tmp_path / "w.pth"))
    assert config["model"] == "convnext_atto" and "no final norm" in caplog.text
    assert difference(encoder(pictures()), source(pictures())) < 1e-5


def test_a_transformer_needs_its_name_and_takes_another_size(tmp_path, caplog):
    source = timm.create_model("test_vit", img_size=64)
    path = saved(source.state_dict(), tmp_path / "w.pth")
    with pytest.raises(UserError, match="Name it with --model"):
        opened(path)
    encoder, _ = opened(path, model="test_vit", input_size=32)
    assert "pos_embed resized" in caplog.text
    assert torch.equal(encoder.blocks[0].attn.qkv.weight, source.blocks[0].attn.qkv.weight)


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (lambda s: {k: v for k, v in s.items() if "layer4.1" not in k}, {"model": "resnet18"}, "missing .layer4.1"),
        (lambda s: {f"my_{k}": v for k, v in s.items()}, {"model": "resnet18"}, "Its keys begin my_conv1"),
        (lambda s: s, {"model": "resnet34"}, "use --model resnet18"),
        (lambda s: s, {"model": "resnet18_gn"}, "no place for"),
        (lambda s: s | {"layer1.2.conv1.weight": torch.ones(1)}, {"model": "resnet18"}, "no place for"),
        (lambda s: s | {"bn1.bias": torch.ones(1)}, {"model": "resnet18"}, r"bn1.bias has shape \[1\]"),
        (lambda s: s, {"stem": "small"}, "Use --stem standard"),
        (lambda s: s, {"model": "ws_resnet18"}, "would ruin them. Use --model resnet18"),
        (lambda s: s | {"bn1.bias": torch.full([64], torch.nan)}, {}, "NaN .* bn1.bias"),
    ],
)
def test_weights_that_do_not_fit_are_refused_before_any_model_is_built(change, flags, message, resnet, tmp_path):
    path = saved(change(resnet[0]), tmp_path / "w.pth")
    with pytest.raises(UserError, match=message):
        apply_settings(flags, read_weights(str(path)))


def test_files_that_are_no_whole_checkpoint_are_refused(tmp_path):
    whole = saved({"w": torch.ones(5000)}, tmp_path / "w.pth").read_bytes()
    flipped = bytearray(whole)
    flipped[len(whole) // 2] ^= 1
    cut_safetensors = safetensors.torch.save({"w": torch.ones(99)})[:-8]
    for data in (
        b"",
        b"some notes\n",
        whole[:-100],
        bytes(flipped),
        cut_safetensors,
        np.random.default_rng(0).bytes(99),
    ):
        (tmp_path / "bad").write_bytes(data)
        with pytest.raises(UserError, match=r"not a checkpoint|damaged"):
            read_weights(str(tmp_path / "bad"))
    for spec, message in [
        (saved([1, 2], tmp_path / "list.pth"), "no tensors"),
        (saved({"format_version": 99, "args": {}, "w": torch.ones(1)}, tmp_path / "new.pth"), "Upgrade"),
        (tmp_path, "holds no weights"),
        (tmp_path / "absent", "does not exist"),
        ("timm:resnet18.a1_in1", "resnet18.a1_in1k"),
        ("timm:resnett18", "no model"),
    ]:
        with pytest.raises(UserError, match=message):
            read_weights(str(spec))


@pytest.mark.parametrize(
    ("name", "flags", "model"),
    [
        ("", {}, "ws_mini4"),
        ("checkpoint.pth", {"model": "mini4"}, "mini4"),
        ("encoder.pth", {}, "mini4"),
        ("encoder.pth", {"model": "ws_mini4"}, "ws_mini4"),
    ],
)
def test_a_run_gives_its_features_and_settings_to_either_kind_of_network(name, flags, model, tmp_path):
    source, _ = make_run(tmp_path, stem="small")
    encoder, config = opened(tmp_path / name, **flags)
    assert (config["model"], config["stem"]) == (model, "small") and {key: config[key] for key in RUN} == RUN
    assert difference(encoder(pictures()), source(pictures())) < 1e-5


def test_flags_override_size_and_normalisation_but_not_the_architecture(tmp_path):
    make_run(tmp_path)
    _, config = opened(tmp_path, input_size=64, mean=[0.5, 0.5, 0.5])
    assert (config["input_size"], config["mean"], config["std"]) == ((64, 64), (0.5, 0.5, 0.5), RUN["std"])
    with pytest.raises(UserError, match="Use --model ws_mini4"):
        opened(tmp_path, model="ws_mini8")


def test_another_runs_config_beside_encoder_pth_is_ignored(resnet, tmp_path):
    make_run(tmp_path)
    _, config = opened(saved(resnet[0], tmp_path / "encoder.pth"))
    assert (config["model"], config.get("input_size")) == ("resnet18", None)


def test_ws_prefix_marks_bare_weights_that_were_trained_standardized(tmp_path):
    source = lived_in(get_encoder("ws_mini4"))
    encoder, config = opened(f"ws:{saved(source.state_dict(), tmp_path / 'w.pth')}", stem="standard")
    assert config["model"] == "ws_mini4" and difference(encoder(pictures()), source(pictures())) < 1e-6


def test_a_finetuning_folder_stands_for_its_best_weights(tmp_path):
    _, head = make_run(tmp_path, classes=["cat", "dog"], name="best.pth")
    make_run(tmp_path, classes=["cat", "dog"])
    weights = read_weights(str(tmp_path))
    assert weights.classes == ["cat", "dog"] and torch.equal(weights.head["weight"], head.weight)


@pytest.mark.parametrize("channels", [1, 6])
def test_an_adapted_stem_sees_a_grey_image_as_before(channels, tmp_path):
    source, _ = make_run(tmp_path, "mini4")
    encoder, config = opened(tmp_path, channels=channels)
    grey = pictures(channels=1)
    assert "mean" not in config
    assert difference(encoder(grey.repeat(1, channels, 1, 1)), source(grey.repeat(1, 3, 1, 1))) < 1e-5


def test_folded_weights_take_other_channels_in_a_standardized_model(tmp_path):
    source, _ = make_run(tmp_path)
    encoder, _ = opened(tmp_path / "encoder.pth", model="ws_mini4", channels=5)
    assert encoder.conv1.weight.shape[1] == 5
    torch.testing.assert_close(
        encoder.layer1[0].conv1.effective_weight(), source.layer1[0].conv1.effective_weight(), atol=0.01, rtol=0
    )


def test_timm_name_gives_its_weights_and_preprocessing(resnet, tmp_path, monkeypatch):
    card = timm.get_pretrained_cfg("resnet18.a1_in1k")
    monkeypatch.setitem(timm.models._registry._model_pretrained_cfgs, "resnet18.a1_in1k", card)
    card.file = str(tmp_path / "w.pth")  # timm prefers a file to its hub
    with pytest.raises(UserError, match="Could not fetch"):
        read_weights("timm:resnet18.a1_in1k")
    saved(resnet[0], card.file)
    encoder, config = opened("timm:resnet18.a1_in1k")
    assert (config["model"], config["input_size"], config["std"]) == ("resnet18", (224, 224), (0.229, 0.224, 0.225))
    assert difference(encoder(pictures()), resnet[1]) < 1e-5


@pytest.mark.parametrize(("width", "taken"), [(2, True), (3, False)])
def test_initialize_weight_takes_a_head_only_if_it_is_the_same(width, taken, tmp_path):
    source, head = make_run(tmp_path)
    method = nn.ModuleDict({"encoder": get_encoder("ws_mini4"), "head": nn.Linear(16, width)})
    initialize_weight(method, read_weights(str(tmp_path)))
    assert torch.equal(method.encoder.conv1.weight, source.conv1.weight)
    assert torch.equal(method.head.weight[:2], head.weight) == taken
