"""Models in transformers' layout give transformers' features. They are small, random, and saved by transformers."""

import json
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from test_weights import opened

import diptych
from conftest import assert_same_run, run_main
from diptych.configs.errors import UserError
from diptych.engine.export import to_onnx, to_timm
from diptych.engine.export.base import Exportable
from diptych.engine.store.weights import DownloadFailed, read_weights

VIT = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "image_size": 40, "patch_size": 8}
MODELS = {
    "dinov2": ("Dinov2Model", VIT),
    "dinov2 gated": ("Dinov2ForImageClassification", VIT | {"use_swiglu_ffn": True, "layer_norm_eps": 0.01}),
    "registers": ("Dinov2WithRegistersModel", VIT | {"num_register_tokens": 2, "mlp_ratio": 3}),
    "dinov3": ("DINOv3ViTModel", VIT | {"intermediate_size": 100, "rope_theta": 30.0, "query_bias": False}),
    "dinov3 gated": (
        "DINOv3ViTModel",
        VIT | {"intermediate_size": 70, "use_gated_mlp": True, "num_register_tokens": 4, "mlp_bias": False},
    ),
    "vit": ("ViTForImageClassification", VIT | {"intermediate_size": 70, "hidden_act": "relu", "qkv_bias": False}),
    "resnet": ("ResNetModel", {"embedding_size": 8, "hidden_sizes": [8, 12], "depths": [2, 1], "layer_type": "basic"}),
    "bottleneck": ("ResNetForImageClassification", {"embedding_size": 6, "hidden_sizes": [8, 16, 24, 32]}),
}


def save_model(kind, folder, **changes):
    """Every tensor is disturbed, so that a misplaced one shows. Returns the model without a classifier."""
    torch.manual_seed(0)
    name, settings = MODELS[kind]
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**settings | changes)).eval()
    for value in model.state_dict().values():
        if value.is_floating_point():
            value += 0.1 * torch.randn_like(value)
    model.save_pretrained(folder, max_shard_size="100KB" if kind == "vit" else "1GB")
    return model.base_model if "Classification" in name else model


def their_features(model, images):
    if model.config.model_type == "vit":
        return model(images, interpolate_pos_encoding=True).last_hidden_state[:, 0]
    return model(images).pooler_output.flatten(1)


@pytest.mark.parametrize("kind", MODELS)
def test_one_encoder_gives_transformers_features_at_every_size(kind, tmp_path):
    theirs = save_model(kind, tmp_path)
    encoder, _ = opened(tmp_path, input_size=32)
    for size in ((40, 40), (32, 32), (16, 16), (24, 64)):
        images = torch.randn(2, 3, *size)
        torch.testing.assert_close(encoder(images), their_features(theirs, images), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("processor", "size", "mean", "std"),
    [
        (None, (40, 40), 0.5, 0.5),
        ({"size": {"shortest_edge": 64}, "crop_size": {"height": 48, "width": 32}}, (48, 32), 0.5, 0.5),
        ({"size": 24, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}, (24, 24), 0.1, 0.4),
        ({"size": {"height": 16, "width": 16}, "do_normalize": False, "image_mean": 0.3}, (16, 16), 0, 1),
        ({"do_rescale": False, "image_mean": 51, "image_std": 102}, (40, 40), 0.2, 0.4),
    ],
)
def test_the_processor_gives_size_and_normalisation(processor, size, mean, std, tmp_path):
    save_model("vit", tmp_path)
    if processor:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    settings = read_weights(str(tmp_path)).settings
    assert (settings["input_size"], settings["mean"][0], settings["std"][0]) == (size, mean, std)


@pytest.mark.parametrize(
    ("processor", "resize", "share"),
    [
        ({"size": {"shortest_edge": 256}, "crop_size": {"height": 224, "width": 224}}, "crop", 0.875),
        ({"size": 224, "crop_pct": 0.9}, "crop", 0.9),
        ({"size": {"height": 224, "width": 224}}, "squash", 1),
    ],
)
def test_a_downloads_own_crop_is_honoured(processor, resize, share, tmp_path):
    save_model("vit", tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    encoder = diptych.load_encoder(tmp_path)
    assert (encoder.inputs.resize, encoder.inputs.crop_share) == (resize, share)
    framed = torch.zeros(400, 400, dtype=torch.uint8)
    framed[15:-15, 15:-15] = 255
    assert (encoder.preprocess(framed.numpy()).min() > 0) == (resize == "crop")


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("resnet", {"downsample_in_first_stage": True}, "downsample_in_first_stage"),
        ("dinov3", {"key_bias": True}, "keys have a bias"),
        ("vit", {"hidden_act": "tanh"}, "activation is tanh"),
    ],
)
def test_what_cannot_be_rebuilt_is_refused(kind, changes, message, tmp_path):
    save_model(kind, tmp_path, **changes)
    with pytest.raises(UserError, match=message):
        read_weights(str(tmp_path))


def test_other_types_missing_weights_and_a_contradicting_model_are_refused(tmp_path):
    save_model("dinov2", tmp_path)
    with pytest.raises(UserError, match=r"holds vit_small_patch14_dinov2,embed_dim=48.*leave it out"):
        opened(tmp_path, model="vit_small_patch14_dinov2")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(UserError, match="has no weights"):
        read_weights(str(tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "swin"}')
    with pytest.raises(UserError, match=r"type swin.*timm:NAME"):
        read_weights(str(tmp_path))


def test_without_a_network_the_cache_serves_and_the_rest_fails_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--lab--tiny", "0" * 40
    theirs = save_model("dinov2", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    with pytest.raises(DownloadFailed):  # its normalisation is not in the cache, and must not be guessed
        read_weights("hf:lab/tiny")
    (repository / "snapshots" / commit / "preprocessor_config.json").write_text('{"image_mean": 0.3, "image_std": 2}')
    encoder, settings = opened("hf:lab/tiny")
    images = torch.randn(1, 3, 40, 40)
    assert settings["mean"] == (0.3, 0.3, 0.3)
    torch.testing.assert_close(encoder(images), their_features(theirs, images), atol=1e-4, rtol=0)

    for spec in ("hf:lab/other", "timm:resnet18.a1_in1k"):
        with pytest.raises(DownloadFailed, match="give that folder's path"):
            read_weights(spec)


def exportable(folder, features="last"):
    """At another size than the model's own, so that its positions must be resized."""
    encoder, settings = opened(folder, input_size=(16, 24))
    stated = {"mean": list(settings["mean"]), "std": list(settings["std"]), "size": settings["input_size"]}
    unstated = {"head": None, "pixel_range": None, "method": None}
    return Exportable(settings["model"], encoder, stem="standard", channels=3, features=features, **stated, **unstated)


@pytest.mark.parametrize("kind", ["dinov2", "registers", "dinov3"])
def test_timm_holds_the_vits_and_they_come_back(kind, tmp_path):
    images, out = torch.randn(2, 3, 16, 24), tmp_path / "timm"
    expected = their_features(save_model(kind, tmp_path), images)
    model = exportable(tmp_path)
    assert to_timm.obstacle(model) is None
    to_timm.write(model, out)
    torch.testing.assert_close(to_timm.open_written(model, out)(images)["features"], expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(opened(out)[0](images), expected, atol=1e-4, rtol=0)

    config = json.loads((out / "config.json").read_text())
    del config["diptych"]  # as anyone's timm folder, whose heads only its model_args tell
    (out / "config.json").write_text(json.dumps(config))
    torch.testing.assert_close(opened(out)[0](images), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", MODELS)
def test_an_export_opens_in_transformers_and_comes_back(kind, tmp_path):
    images, out = torch.randn(2, 3, 32, 32), tmp_path / "out"
    expected = their_features(save_model(kind, tmp_path / "source"), images)
    exported = diptych.export(init_weight=tmp_path / "source", input_size=32, format="transformers", out=out)
    printed = {}
    exec(exported.usage, printed)
    assert printed["features"].shape == (1, expected.shape[1])
    torch.testing.assert_close(their_features(printed["model"], images), expected, atol=1e-4, rtol=1e-5)
    encoder, settings = opened(out)
    assert settings["input_size"] == (32, 32)
    torch.testing.assert_close(encoder(images), expected, atol=1e-4, rtol=1e-5)


def test_a_run_with_low_rank_updates_exports_as_a_plain_model(images, tmp_path):
    start = save_model("dinov2", tmp_path / "source")
    flags = ("--init_weight", tmp_path / "source", "--method", "dino", "--lora_rank", 2, "--bs", 8, "--max_steps", 4)
    run_main("--exp_dir", tmp_path / "run", "--data_path", images, *flags, "--backbone_lr_scale", 1)
    diptych.export(init_weight=tmp_path / "run", format="transformers", out=tmp_path / "out")
    theirs, batch = transformers.AutoModel.from_pretrained(tmp_path / "out"), torch.randn(2, 3, 40, 40)
    assert theirs.state_dict().keys() == start.state_dict().keys()
    torch.testing.assert_close(their_features(theirs, batch), opened(tmp_path / "run")[0](batch), atol=1e-4, rtol=0)
    assert not torch.allclose(their_features(theirs, batch), their_features(start, batch), atol=1e-3)


def test_transformers_refuses_other_families_and_names_a_format_that_will_do(tmp_path):
    with pytest.raises(UserError, match=r"transformers cannot hold convnext_atto.*--format .*timm"):
        diptych.export(init_weight="random", model="convnext_atto", format="transformers", out=tmp_path / "out")


def test_onnx_holds_joined_layers(tmp_path):
    images, out = torch.randn(3, 3, 16, 24), tmp_path / "model.onnx"
    theirs = save_model("registers", tmp_path)
    tokens = [theirs.layernorm(hidden) for hidden in theirs(images, output_hidden_states=True).hidden_states[1:]]
    expected = torch.cat([vector for block in tokens for vector in (block[:, 0], block[:, 3:].mean(1))], 1)
    model = exportable(tmp_path, "layers")
    to_onnx.write(model, out)
    torch.testing.assert_close(to_onnx.open_written(model, out)(images)["features"], expected, atol=1e-4, rtol=0)


def test_a_run_continued_from_a_folder_resumes_on_other_ranks_without_that_folder(images, tmp_path):
    save_model("dinov2", source := tmp_path / "source")
    start = read_weights(str(source)).backbone
    flags = ("--data_path", images, "--init_weight", source, "--method", "simclr", "--train_blocks", 1)
    flags += ("--input_size", 24, "--small_views", 1, "--small_size", 16, "--bs", 8, "--bn_group_size", 4)
    flags += ("--max_steps", 4, "--log_every", 1, "--eval_images", 16, "--precision", "fp64")
    run_main("--exp_dir", tmp_path / "whole", *flags)
    run_main("--exp_dir", tmp_path / "cut", *flags, "--stop_after_steps", 2)
    shutil.rmtree(source)
    run_main("--exp_dir", tmp_path / "cut", *flags, "--grad_checkpoint", "true", ranks=2)
    assert_same_run(tmp_path / "whole", tmp_path / "cut", tolerance=1e-8)

    trained = opened(tmp_path / "cut" / "encoder.pth")[0].state_dict()
    changed = {key for key, value in trained.items() if not torch.equal(value, start[key])}
    assert "blocks.1.mlp.fc1.weight" in changed and all(key.startswith(("blocks.1.", "norm.")) for key in changed)
