"""Folders and files as timm and safetensors write them."""

import json

import pytest
import safetensors.torch
import timm
import torch
from test_weights import opened
from timm.models._hub import save_for_hf

from diptych.configs.errors import UserError
from diptych.engine.store.weights import read_weights
from diptych.engine.store.weights.files import read_file


def save(folder, name, **arguments):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=3, **arguments).eval()
    save_for_hf(model, folder)
    return model


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("test_resnet", {}),
        ("test_resnet", {"in_chans": 1, "output_stride": 32, "drop_path_rate": 0.1}),
        ("test_vit", {"num_heads": 4, "img_size": 32, "qkv_bias": True}),
        ("test_vit", {"global_pool": "avg", "img_size": 32}),
    ],
)
def test_a_folder_as_timm_saves_it_gives_timms_features(name, arguments, tmp_path):
    model = save(tmp_path, name, **arguments)
    assert (tmp_path / "pytorch_model.bin").exists()
    encoder, settings = opened(tmp_path)
    images = torch.randn(2, settings["channels"], *settings["input_size"])
    torch.testing.assert_close(encoder(images), model.forward_head(model.forward_features(images), pre_logits=True))


def test_model_args_may_be_null(tmp_path):
    save(tmp_path, "test_resnet")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_args": None}))
    assert read_weights(str(tmp_path)).settings["model"] == "test_resnet"


@pytest.mark.parametrize("arguments", [{"output_stride": 16}, {"act_layer": "silu"}, {"global_pool": "max"}])
def test_an_argument_that_changes_the_features_and_no_shape_is_refused_by_name(arguments, tmp_path):
    save(tmp_path, "test_resnet", **arguments)
    with pytest.raises(UserError, match=f"model_args {next(iter(arguments))},"):
        read_weights(str(tmp_path))


def test_a_safetensors_file_may_start_like_a_zip(tmp_path):
    tensors = {"weight": torch.ones(2)}
    header = int.from_bytes(safetensors.torch.save(tensors, {"note": ""})[:8], "little")
    content = safetensors.torch.save(tensors, {"note": "x" * (int.from_bytes(b"PK", "little") - header)})
    (tmp_path / "model.safetensors").write_bytes(content)
    assert content.startswith(b"PK") and read_file(tmp_path / "model.safetensors")["weight"].tolist() == [1, 1]
