"""Exports, opened by the lines that the command prints, in the libraries that they are for."""

import json
import pickle

import numpy as np
import pytest
import timm
import torch
import torchvision
import yaml
from PIL import Image
from test_folding import difference, pictures
from test_weights import RUN, make_run, opened
from torch import nn

from conftest import checkpoint, run_main
from diptych import export
from diptych.configs.errors import UserError
from diptych.engine.export import to_onnx, to_timm
from diptych.engine.store.weights import read_weights
from diptych.models.backbones.encoders import get_encoder

CLASSES = ["cat", 'it\'s "a" dog', "鳥"]


@pytest.fixture(autouse=True)
def without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def exported():
    """Exports, and returns the lines that the command gives for loading the result."""
    return lambda weights, target, out: export(init_weight=weights, format=target, out=out).usage


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("classifier")
    return folder, *make_run(folder, "ws_resnet18", CLASSES)


def executed(lines):
    names = {}
    exec(lines, names)
    return names


def test_a_runs_encoder_pth_loads_strictly_and_gives_the_trained_features(images, tmp_path):
    flags = ("--model", "ws_resnet18", "--input_size", 32, "--bs", 8, "--max_steps", 3, "--eval_images", 16)
    run_main("--exp_dir", tmp_path, "--data_path", images, *flags, "--precision", "fp32")
    trained, module = get_encoder("ws_resnet18").eval(), checkpoint(tmp_path)["module"]
    trained.load_state_dict({key: module[f"encoder.{key}"] for key in trained.state_dict()})
    assert trained.bn1.num_batches_tracked >= 3
    state, theirs = torch.load(tmp_path / "encoder.pth", weights_only=True), torchvision.models.resnet18()
    theirs.fc = nn.Identity()
    for key, usual in theirs.state_dict().items():
        assert state[key].abs().max() < 100 and (usual.ndim < 4 or 0.5 < state[key].std() / usual.std() < 2), key
    for network in (theirs, timm.create_model("resnet18", num_classes=0)):
        network.load_state_dict(state, strict=True)
        assert difference(network.eval()(pictures(size=64)), trained(pictures(size=64))) < 1e-4


def test_torchvision_gives_a_classifiers_logits_and_features(classifier, exported, tmp_path):
    folder, encoder, head = classifier
    names = executed(exported(folder, "torchvision", tmp_path / "it's.pth"))
    model = names["model"]
    assert type(model) is torchvision.models.ResNet and names["classes"] == CLASSES
    assert difference(model(pictures()), head(encoder(pictures()))) < 1e-4
    model.fc = nn.Identity()
    assert difference(model(pictures()), encoder(pictures())) < 1e-4


def test_timm_gives_the_features_the_classes_and_the_preprocessing(classifier, exported, tmp_path):
    (folder, encoder, head), out = classifier, tmp_path / "hub"
    names = executed(exported(folder, "timm", out))
    assert sorted(path.name for path in out.iterdir()) == ["README.md", "config.json", "model.safetensors"]
    assert names["model"].pretrained_cfg["label_names"] == CLASSES
    assert difference(names["model"](pictures()), head(encoder(pictures()))) < 1e-4
    headless = timm.create_model(f"local-dir:{out}", pretrained=True, num_classes=0).eval()
    assert difference(headless(pictures()), encoder(pictures())) < 1e-4
    pixels = np.random.default_rng(0).integers(256, size=(*RUN["input_size"], 3), dtype=np.uint8)
    expected = (pixels / 255 - RUN["mean"]) / RUN["std"]
    np.testing.assert_allclose(names["transform"](Image.fromarray(pixels)).permute(1, 2, 0), expected, atol=1e-5)

    again, config = opened(out)
    assert {key: config[key] for key in RUN} == RUN and read_weights(str(out)).classes == CLASSES
    assert difference(again(pictures()), encoder(pictures())) < 1e-4


@pytest.mark.parametrize(
    ("model", "target", "channels"),
    [
        ("ws_resnet18_gn", "torchvision", 3),
        ("ws_resnet18_gn", "timm", 5),
        ("test_vit", "timm", 3),
        ("torchvision:shufflenet_v2_x0_5", "torchvision", 3),
    ],
)
def test_other_backbones_load_by_the_printed_lines(model, target, channels, exported, tmp_path):
    settings = {"input_size": (32, 32), "channels": channels, "mean": [0.5] * channels, "std": [0.2] * channels}
    encoder, _ = make_run(tmp_path, model, **settings)
    loaded = executed(exported(tmp_path, target, tmp_path / "out"))["model"]
    assert difference(loaded(pictures(channels)), encoder(pictures(channels))) < 1e-3


def test_onnxruntime_gives_features_and_logits_at_any_batch_and_size(exported, tmp_path):
    encoder, head = make_run(tmp_path, classes=CLASSES, stem="small")
    session = executed(exported(tmp_path, "onnx", tmp_path / "model.onnx"))["session"]
    for images_bchw in (torch.randn(1, 3, 24, 32), torch.randn(5, 3, 41, 17)):
        features, logits = session.run(["features", "logits"], {"images": images_bchw.numpy()})
        assert difference(torch.tensor(features), encoder(images_bchw)) < 1e-4
        assert difference(torch.tensor(logits), head(encoder(images_bchw))) < 1e-4
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == CLASSES and json.loads(metadata["mean"]) == list(RUN["mean"])
    assert b"site-packages" not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize(("depth", "blocks", "convolutions"), [(18, (2, 2, 2, 2), 2), (50, (3, 4, 6, 3), 3)])
def test_detectron2_gets_its_documented_names_and_settings(depth, blocks, convolutions, exported, tmp_path):
    """The layout of detectron2's tools/convert-torchvision-to-d2.py, spelled out instead of derived by renaming."""
    source = get_encoder(f"resnet{depth}").state_dict()
    source = {key: 0.1 * torch.rand_like(value) + 0.5 if value.ndim == 1 else value for key, value in source.items()}
    torch.save(source, tmp_path / "w.pth")
    settings = yaml.safe_load(exported(tmp_path / "w.pth", "detectron2", tmp_path / "d2.pkl"))

    layers = {"stem.conv1": ("conv1", "bn1")}
    for stage, count in enumerate(blocks, 1):
        for block in range(count):
            theirs, ours = f"res{stage + 1}.{block}", f"layer{stage}.{block}"
            layers |= {f"{theirs}.conv{n}": (f"{ours}.conv{n}", f"{ours}.bn{n}") for n in range(1, convolutions + 1)}
            if block == 0 and (stage > 1 or depth == 50):
                layers[f"{theirs}.shortcut"] = (f"{ours}.downsample.0", f"{ours}.downsample.1")
    expected = {f"{name}.weight": source[f"{conv}.weight"] for name, (conv, _) in layers.items()}
    for part in ("weight", "bias", "running_mean", "running_var"):
        expected |= {f"{name}.norm.{part}": source[f"{norm}.{part}"] for name, (_, norm) in layers.items()}
    saved = pickle.loads((tmp_path / "d2.pkl").read_bytes())
    assert saved["matching_heuristics"] is True and saved["__author__"] and saved["model"].keys() == expected.keys()
    assert all(np.array_equal(saved["model"][key], value.numpy()) for key, value in expected.items())
    resnets = settings["MODEL"]["RESNETS"]
    assert (resnets["DEPTH"], resnets["STRIDE_IN_1X1"], settings["INPUT"]["FORMAT"]) == (depth, False, "RGB")
    assert settings["MODEL"]["PIXEL_MEAN"] == [123.675, 116.28, 103.53]


@pytest.mark.parametrize(
    ("flags", "target", "message"),
    [
        ({"model": "ws_mini4"}, "torchvision", "no such architecture. Use --format onnx"),
        ({"model": "resnet18", "stem": "small"}, "timm", "no small stem. Use --format onnx"),
        ({"model": "resnet18", "channels": 5}, "detectron2", "3 channels.* timm or transformers or onnx"),
        ({"model": "test_vit", "input_size": (32, 32)}, "detectron2", "only resnet18.* Use --format timm or"),
    ],
)
def test_a_target_that_cannot_hold_the_model_names_one_that_can(flags, target, message, tmp_path):
    with pytest.raises(UserError, match=message):
        export(init_weight="random", format=target, out=tmp_path / "o", **flags)
    assert not list(tmp_path.iterdir())


def test_an_export_that_fails_its_check_leaves_the_earlier_one(exported, tmp_path, monkeypatch):
    run, out = tmp_path / "run", tmp_path / "out"
    make_run(run, "test_vit", input_size=(32, 32))
    exported(run, "timm", out)
    exported(run, "timm", out)
    before, write = (out / "model.safetensors").read_bytes(), to_timm.write

    def write_wrongly(model, path):
        model.encoder.norm.bias.add_(0.01)
        write(model, path)

    monkeypatch.setattr(to_timm, "write", write_wrongly)
    with pytest.raises(UserError, match="differs from the encoder"):
        exported(run, "timm", out)
    assert (out / "model.safetensors").read_bytes() == before and sorted(tmp_path.iterdir()) == [out, run]


def test_nothing_of_the_users_is_overwritten_and_a_missing_package_is_named(exported, tmp_path, monkeypatch):
    make_run(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(to_onnx, "PACKAGES", ("onnx", "onnx_absent"))
    for target, out, message in [
        ("torchvision", tmp_path / "encoder.pth", "would overwrite"),
        ("onnx", tmp_path / "config.yaml", "would overwrite"),
        ("timm", tmp_path, "would overwrite"),
        ("onnx", tmp_path.parent, "is a folder"),
        ("onnx", tmp_path / "config.yaml" / "m.onnx", "Cannot write"),
        ("onnx", tmp_path / "m.onnx", "needs onnx_absent.* pip install"),
    ]:
        with pytest.raises(UserError, match=message):
            exported(tmp_path, target, out)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
