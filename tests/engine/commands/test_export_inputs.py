"""An export sees an image as `predict` does: deep files, wide scenes and padded ones, and in a model of any size."""

import numpy as np
import pytest
import torch
from PIL import Image
from test_folding import difference
from test_weights import make_run

import diptych
from conftest import make_images


def usage_of(weights, target, out, **flags):
    names = {}
    exec(diptych.export(init_weight=weights, format=target, out=out, **flags).usage, names)
    return names


def test_onnx_reads_sixteen_bit_files_by_the_stored_range_and_an_eight_bit_model_refuses_them(
    images, teacher, tmp_path
):
    for path in make_images(tmp_path / "deep").glob("*/*.png"):
        Image.fromarray(np.array(Image.open(path).convert("L"), np.uint16) * 12 + 500).save(path)
    deep = diptych.linear(data_path=tmp_path / "deep", init_weight=teacher, out=tmp_path / "deep.pth").path
    expected = diptych.predict(data_path=tmp_path / "deep", init_weight=deep, probabilities=True)
    onnx = usage_of(deep, "onnx", tmp_path / "deep.onnx", with_preprocessing=True)
    inputs = [{"image": onnx["read"](tmp_path / "deep" / path)} for path in expected.paths]
    found_nc = np.concatenate([onnx["session"].run(["probabilities"], one)[0] for one in inputs])
    np.testing.assert_allclose(found_nc, expected.probabilities, atol=2e-3)
    assert set(expected.labels) == {"a", "b"}

    plain = diptych.linear(data_path=images, init_weight=teacher, out=tmp_path / "plain.pth").path
    with pytest.raises(ValueError, match="8"):
        usage_of(plain, "onnx", tmp_path / "plain.onnx", with_preprocessing=True)["read"](tmp_path / "deep/a/000.png")


def test_a_large_models_second_file_moves_with_it_and_goes_when_it_is_not_needed(tmp_path, monkeypatch):
    make_run(tmp_path / "run", "mini8", classes=["a", "b"], pixel_range=None)
    with monkeypatch.context() as patch:
        patch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 1000)
        onnx = usage_of(tmp_path / "run", "onnx", tmp_path / "out/m.onnx", with_preprocessing=True)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["m.onnx", "m.onnx.data"]
    expected = diptych.load_model(tmp_path / "run")(onnx["image"]).probabilities
    np.testing.assert_allclose(onnx["probabilities"][0], list(expected.values()), atol=1e-3)
    diptych.export(init_weight=tmp_path / "run", format="onnx", out=tmp_path / "out/m.onnx")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["m.onnx"]


@pytest.mark.parametrize(
    ("resize", "size", "offered_by"),
    [("squash", (48, 32), "timm transformers"), ("crop", (32, 32), "timm transformers"), ("pad", (32, 32), "")],
)
def test_a_librarys_own_preprocessing_is_offered_only_where_it_shows_the_same_picture(
    resize, size, offered_by, tmp_path
):
    make_run(tmp_path / "run", "resnet18", resize=resize, input_size=size, pixel_range=None)
    blotches = np.random.default_rng(0).integers(256, size=(3, 5, 3), dtype=np.uint8)
    image = Image.fromarray(blotches).resize((150, 70), Image.BICUBIC)
    expected_chw = diptych.load_encoder(tmp_path / "run").preprocess(image)
    shown = {}
    if transform := usage_of(tmp_path / "run", "timm", tmp_path / "timm").get("transform"):
        shown["timm"] = transform(image)
    if processor := usage_of(tmp_path / "run", "transformers", tmp_path / "hf").get("processor"):
        shown["transformers"] = torch.as_tensor(processor(image)["pixel_values"][0])
    assert list(shown) == offered_by.split() and (tmp_path / "hf/preprocessor_config.json").exists() == bool(shown)
    assert all(difference(image_chw, expected_chw) < 0.15 for image_chw in shown.values())
