"""From a few labels to a model in use: linear --out, finetune, predict, and ONNX with its preprocessing."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import diptych
from conftest import ROOT, TINY, assert_same_run, checkpoint, make_images, rows, run_main
from diptych import UserError
from diptych.engine.store.weights import read_weights

RANDOM = {"init_weight": "random", "model": "mini16", "stem": "small", "input_size": 32}


def make_strips(folder, count, seed):
    """Long noisy strips. A spot near either end is all that sets the bad ones apart."""
    rng = np.random.default_rng(seed)
    for name in ("bad", "good"):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = rng.normal(110, 15, (32, rng.integers(150, 220), 3))
            if name == "bad":
                pixels[8:24, slice(2, 22) if number % 2 else slice(-22, -2)] = 240
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / name / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def strips(tmp_path_factory):
    """Labelled strips, new ones, and a classifier of them."""
    folder = tmp_path_factory.mktemp("strips")
    labelled, new = make_strips(folder / "labelled", 20, 0), make_strips(folder / "new", 20, 1)
    found = diptych.linear(data_path=labelled, out=folder / "head.pth", **RANDOM)
    assert found.top1 >= 95 and found.recalls.keys() == {"bad", "good"}
    return labelled, new, found.path


def test_linear_and_finetune_see_evidence_at_the_ends_unless_they_are_told_to_crop(strips, teacher, tmp_path):
    labelled, new, classifier = strips
    assert diptych.predict(data_path=new, init_weight=classifier).scores["predict_top1"] >= 95
    assert diptych.linear(data_path=labelled, resize="crop", **RANDOM).top1 < 75
    run = diptych.finetune(exp_dir=tmp_path, data_path=labelled, eval_path=new, init_weight=teacher, max_steps=20)
    assert run.scores["val_top1"] >= 95 and checkpoint(tmp_path)["args"]["crop"] == [1, 1]
    assert diptych.load_encoder(teacher).inputs.resize == "crop"


@pytest.mark.parametrize("features", ["last", "layers"])
def test_the_saved_classifier_predicts_what_was_scored(features, teacher, tmp_path):
    data = tmp_path / "data"
    make_images(data / "train", 6, classes="abcdef")
    make_images(data / "val", 8, classes="abcdef", seed=1)
    scored = diptych.linear(data_path=data, init_weight=teacher, features=features, out=tmp_path / "head.pth")
    found = diptych.predict(data_path=data / "val", init_weight=scored.path)
    assert 20 < scored.top1 == found.scores["predict_top1"]
    with pytest.raises(UserError, match="--features would change"):
        diptych.predict(
            data_path=data, init_weight=scored.path, features={"last": "layers", "layers": "last"}[features]
        )


def test_predict_writes_probabilities_and_flags_what_is_unlike_the_training_images(strips, tmp_path):
    _, new, classifier = strips
    data = shutil.copytree(new / "bad", tmp_path / "data")
    Image.new("RGB", (180, 32), (0, 200, 0)).save(data / "green.png")
    flags = ("--data_path", data, "--init_weight", classifier, "--out", tmp_path / "p.csv")
    run_main("predict", *flags, "--probabilities", "--distance", ranks=2)
    with open(tmp_path / "p.csv") as file:
        table = {row["path"]: row for row in csv.DictReader(file)}
    assert list(table["0.png"]) == ["path", "label", "confidence", "distance", "unlike", "p_bad", "p_good"]
    assert all(row["confidence"] == row[f"p_{row['label']}"] for row in table.values())
    assert table.pop("green.png")["unlike"] == "yes" and sum(row["unlike"] == "yes" for row in table.values()) <= 3
    run_main("predict", *flags)  # over its own file


@pytest.mark.parametrize("resize", ["squash", "pad", "crop"])
def test_onnx_with_preprocessing_agrees_with_predict_on_files_of_every_kind(resize, tmp_path):
    labelled = make_images(tmp_path / "labelled", 8, size=40, classes="abc")
    diptych.linear(data_path=labelled, out=tmp_path / "head.pth", resize=resize, folds=0, **RANDOM)
    rng = np.random.default_rng(0)
    (tmp_path / "new").mkdir()
    for number, path in enumerate(sorted(labelled.glob("*/*"))):
        image = Image.open(path).resize(rng.integers(9, 200, 2).tolist())
        image.putalpha(Image.linear_gradient("L").resize(image.size))
        mode, suffix = [("RGB", "png"), ("L", "png"), ("RGBA", "png"), ("RGB", "jpg"), ("L", "bmp")][number % 5]
        image.convert(mode).save(tmp_path / "new" / f"{number}.{suffix}")
    ours = diptych.predict(data_path=tmp_path / "new", init_weight=tmp_path / "head.pth", probabilities=True)
    flags = {"init_weight": tmp_path / "head.pth", "format": "onnx", "out": tmp_path / "m.onnx"}
    printed = {}
    exec(diptych.export(**flags, with_preprocessing=True).usage, printed)
    assert printed["classes"] == ours.classes == list("abc")
    for name, expected in zip(ours.paths, ours.probabilities):
        path = tmp_path / "new" / name
        for image in (printed["read"](path), np.atleast_3d(Image.open(path))):
            [probabilities] = printed["session"].run(["probabilities"], {"image": image})
            np.testing.assert_allclose(probabilities[0], expected, atol=0.1 if resize == "crop" else 1e-3)


def test_every_export_carries_its_classes_and_a_function_that_reads_grey_files(images, tmp_path):
    flags = {"init_weight": "random", "model": "resnet18", "input_size": 32}
    classifier = diptych.linear(data_path=images, out=tmp_path / "head.pth", **flags).path
    Image.open(images / "val/a/000.png").convert("L").resize((70, 23)).save(tmp_path / "grey.png")
    [expected] = diptych.predict(
        data_path=tmp_path / "grey.png", init_weight=classifier, probabilities=True
    ).probabilities
    for target in ("timm", "torchvision"):
        printed = {}
        exec(diptych.export(init_weight=classifier, format=target, out=tmp_path / target).usage, printed)
        logits = printed["model"](printed["preprocess"](tmp_path / "grey.png")).detach()
        np.testing.assert_allclose(logits.softmax(1)[0], expected, atol=1e-3)
        assert printed["classes"] == ["a", "b"]
    assert read_weights(str(tmp_path / "timm")).settings["resize"] == "squash"
    with pytest.raises(UserError, match="Only --format onnx"):
        diptych.export(init_weight=classifier, format="timm", out=tmp_path / "other", with_preprocessing=True)


def test_finetuning_starts_as_linear_ends_and_keeps_that_if_training_spoils_it(teacher, tmp_path):
    data = tmp_path / "data"
    make_images(data / "train", 8, classes="abcd")
    make_images(data / "val", 10, classes="abcd", seed=1)
    flags = {"data_path": data, "init_weight": teacher, "precision": "fp32"}
    linear = diptych.linear(**flags)
    run = diptych.finetune(**flags, exp_dir=tmp_path / "run", max_steps=3, base_lr=100, clip=0, ema=0)
    assert rows(run.path, "linear_top1")[0]["linear_top1"] == linear.top1 == run.scores["val_top1"]
    assert rows(run.path, "val_top1")[-1]["val_top1"] < linear.top1 and f"{linear.top1:.1f}%" in run.verdict
    assert diptych.predict(data_path=data / "val", init_weight=run.path).scores["predict_top1"] == linear.top1
    page = (run.path / "report.html").read_text()
    assert "The worst mistakes" in page and "training did not beat it" in page
    settings = checkpoint(run.path)["args"]
    assert settings["freeze_bn"] and not settings["flip_p"] and not settings["rotate_p"]  # the classes are directions


def test_with_few_labels_finetuning_learns_from_all_and_is_cross_validated(teacher, tmp_path):
    data = make_images(tmp_path / "data", 24, classes=None)
    (data / "list.csv").write_text("path,label\n" + "".join(f"{i:03}.png,{'xy'[i % 2]}\n" for i in range(24)))
    flags = ("finetune", *TINY, "--data_path", data / "list.csv", "--init_weight", teacher, "--max_steps", 6)
    flags += ("--folds", 3, "--precision", "fp64", "--features", "layers")
    assert "cross-validated in 3 folds" in run_main(*flags, "--exp_dir", tmp_path / "whole").output
    assert (
        "Too early to tell" in run_main(*flags, "--exp_dir", tmp_path / "cut", "--stop_after_steps", 2, ranks=2).output
    )
    run_main(*flags, "--exp_dir", tmp_path / "cut")
    assert_same_run(tmp_path / "whole", tmp_path / "cut", 1e-6)
    whole, cut = (rows(tmp_path / name, "val_top1")[-1] for name in ("whole", "cut"))
    assert whole["val_top1"] == cut["val_top1"] < 80  # the labels mean nothing
    report = json.loads((tmp_path / "whole/report_data.json").read_text())
    assert report["images"] == report["queries"] == 24
    assert "reference" in torch.load(tmp_path / "whole/last.pth")["extras"]


@pytest.mark.parametrize("rate", [1e-9, 30.0])
def test_finetuning_a_joined_encoder_is_never_worse_than_linear(rate, tmp_path):
    stored = ROOT / "tests/fixtures/d9fa6f7"
    flags = {"data_path": stored / "images", "init_weight": stored / "joined.pth"}
    linear = diptych.linear(**flags)
    run = diptych.finetune(**flags, exp_dir=tmp_path, max_steps=4, bs=8, base_lr=rate)
    shipped = diptych.predict(data_path=stored / "images/val", init_weight=tmp_path).scores["predict_top1"]
    assert shipped == pytest.approx(run.scores["val_top1"]) and shipped >= linear.top1
    assert rate < 1 or rows(tmp_path, "val_top1")[-1]["val_top1"] < shipped
