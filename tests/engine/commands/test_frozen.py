"""knn, linear, embed and predict, on one rank and on three."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from test_scores import sklearn_knn
from test_weights import make_run

from conftest import make_images, monitor_of, rows, run_main, run_ranks, score
from diptych import embed, knn, linear, predict
from diptych.configs.errors import UserError
from diptych.models.backbones.encoders import get_encoder

CLASSES = ["a", "b", "c"]
MEAN, STD = (0.5, 0.4, 0.6), (0.2, 0.3, 0.25)
SETTINGS = {"input_size": 16, "mean": MEAN, "std": STD, "pixel_range": None}
COSTS = ("runtime", "samples_per_second", "peak_memory_mb")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """40 + 19 files, one of each side unreadable. In batches of 9, the last leaves two of three ranks nothing."""
    folder = tmp_path_factory.mktemp("data")
    make_images(folder / "train", 13, classes=CLASSES)
    make_images(folder / "val", 6, classes=CLASSES, seed=1)
    for side in ("train", "val"):
        (folder / side / "b" / "cut.png").write_bytes((folder / side / "b" / "000.png").read_bytes()[:90])
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A classifier's run folder, its encoder and its head."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("run")
    return folder, *make_run(folder, classes=CLASSES, **SETTINGS)


def call(command, data_path, init_weight, **flags):
    return command(data_path=data_path, init_weight=init_weight, **{"precision": "fp32"} | flags)


def by_hand(encoder, folder, paths):
    pixels = np.stack([np.asarray(Image.open(folder / path)) for path in paths]) / 255
    with torch.no_grad():
        return encoder(torch.tensor((pixels - MEAN) / STD).float().permute(0, 3, 1, 2))


def table(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def everything(data, run, out):
    """Each command, and the scores of a training run. In fp64, so that only a real difference shows."""
    flags = {"precision": "fp64", "bs": 9, "exp_dir": out}
    call(embed, data, run, out=out / "trained.npz", **flags)
    call(embed, data, "random", model="ws_mini4", out=out / "random.npz", **flags)
    call(predict, data, run, out=out / "labels.csv", **flags)
    call(knn, data, run, **flags)
    call(linear, data, run, **flags)
    torch.manual_seed(0)
    monitor = monitor_of(data, **SETTINGS, precision="fp64")
    found = [score(monitor, get_encoder("mini4").double(), step) for step in (0, 1)]
    return found[0] | found[1]


def test_three_ranks_give_what_one_does(data, model, tmp_path):
    one, three = tmp_path / "one", tmp_path / "three"
    alone = everything(data, model[0], one)
    assert {"knn_top1", "gain", "effective_rank"} < set(alone)
    assert run_ranks(everything, 3, data, model[0], three) == [pytest.approx(alone)] * 3
    for name in ("trained.npz", "random.npz"):
        first, second = np.load(one / name), np.load(three / name)
        assert first["paths"].tolist() == second["paths"].tolist() and len(set(first["paths"])) == 57
        np.testing.assert_array_equal(first["labels"], second["labels"])
        np.testing.assert_allclose(first["features"], second["features"], atol=1e-10, rtol=0)
    assert table(one / "labels.csv") == table(three / "labels.csv")
    first, second = (
        [{k: v for k, v in row.items() if k != "out" and not k.endswith(COSTS)} for row in rows(folder, "command")]
        for folder in (one, three)
    )
    assert len(first) == 5 and second == [pytest.approx(row) for row in first]


def test_embed_gives_each_readable_image_the_encoders_features(data, model, tmp_path):
    out = tmp_path / "new" / "vectors.npz"
    flags = ("--init_weight", model[0], "--out", out, "--precision", "fp32", "--dataloader_workers", 1, "--bs", 7)
    output = run_main("embed", "--data_path", data, *flags, ranks=2).output
    assert output.count("Skipped val/b/cut.png") == 1 and list(out.parent.iterdir()) == [out]
    saved = np.load(out)
    assert saved["paths"].tolist() == sorted(str(path.relative_to(data)) for path in data.glob("*/*/0*.png"))
    assert saved["classes"][saved["labels"]].tolist() == [path.split("/")[1] for path in saved["paths"]]
    np.testing.assert_allclose(saved["features"], by_hand(model[1], data, saved["paths"]), atol=1e-4)
    call(embed, data / "val" / "a", model[0], out=out)
    assert "labels" not in np.load(out) and np.load(out)["paths"][0] == "000.png"


@pytest.mark.parametrize(("asked", "k"), [(None, 3), (25, 25), (999, 39)])
def test_the_knn_command_agrees_with_scikit_learn(asked, k, data, model, tmp_path):
    call(knn, data, model[0], exp_dir=tmp_path, knn_k=asked)
    (train_nd, train_n), (val_nd, val_n) = (
        (by_hand(model[1], data, paths).numpy(), [path.parent.name for path in paths])
        for paths in (sorted(data.glob(f"{side}/*/0*.png")) for side in ("train", "val"))
    )
    [row] = rows(tmp_path, "knn_top1")
    assert row["knn_top1"] == pytest.approx(100 * sklearn_knn(k).fit(train_nd, train_n).score(val_nd, val_n))
    assert (row["k"], row["train_images"], row["val_images"]) == (k, 39, 18)
    assert all(row[f"knn_{cost}"] > 0 for cost in COSTS)


def test_linear_learns_and_chooses_its_decay_blind_to_the_scored_images(data, tmp_path):
    swapped = shutil.copytree(data, tmp_path / "swapped")
    for old, new in ("ax", "ba", "cb", "xc"):
        (swapped / "val" / old).rename(swapped / "val" / new)
    for folder in (data, swapped):
        call(linear, folder, "random", model="mini32", stem="small", exp_dir=tmp_path)
    call(linear, data, "pixels", exp_dir=tmp_path, labels_per_class=1)
    honest, scrambled, few = rows(tmp_path, "linear_top1")
    assert honest["linear_top1"] > 85 and scrambled["linear_top1"] < 15 and honest["rate"] == scrambled["rate"]
    assert (few["train_images"], few["val_images"]) == (3, 18)
    assert (tmp_path / "eval_results.txt").read_text().count("== linear, 20") == 3


def test_a_score_added_to_a_run_folder_leaves_its_rows_whole(data, tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 7, "loss": 1.0}\n{"step": 8, "lo')
    call(knn, data / "train", "pixels", exp_dir=tmp_path)
    first, _, last = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert first == '{"step": 7, "loss": 1.0}' and json.loads(last)["step"] == 7


def test_predict_gives_the_heads_label_and_probability(data, model, tmp_path):
    folder, encoder, head = model
    call(predict, data / "val", folder, out=tmp_path / "p.csv")
    found = table(tmp_path / "p.csv")
    confidence, label = head(by_hand(encoder, data / "val", [row["path"] for row in found])).softmax(1).max(1)
    assert len(found) == 18 and list(found[0]) == ["path", "label", "confidence"]
    assert [row["label"] for row in found] == [CLASSES[number] for number in label]
    assert [float(row["confidence"]) for row in found] == pytest.approx(confidence.tolist(), abs=1e-5)


def test_a_finetuned_classifier_predicts_what_it_scored_and_names_stay_text(tmp_path):
    classes = {"=1+1": "'=1+1", 'Größe, "XL"': 'Größe, "XL"', "-2": "-2"}
    files = {"@sum.png": "./@sum.png", "a,\nb.png": "a,\nb.png", "猫.png": "猫.png"}
    data, run, new = tmp_path / "data", tmp_path / "run", tmp_path / "new"
    make_images(data / "train", 16, classes=list(classes))
    make_images(data / "val", 5, classes=list(classes), seed=1)
    flags = ("--model", "mini8", "--stem", "small", "--bs", 16, "--max_steps", 40, "--precision", "fp32")
    flags += ("--base_lr", 0.2, "--opt", "adamw", "--auto_augment", "none", "--flip_p", 0, "--crop", 0.9, 1)
    run_main("finetune", "--exp_dir", run, "--data_path", data, "--init_weight", "random", *flags)
    last = rows(run, "val_top1")[-1]["val_top1"]
    call(predict, data / "val", run, out=tmp_path / "val.csv", exp_dir=tmp_path)
    assert rows(tmp_path, "predict_top1")[0]["predict_top1"] == pytest.approx(last) and last > 90

    new.mkdir()
    for label, name in zip(classes, files):
        shutil.copy(data / "train" / label / "000.png", new / name)
    call(predict, new, run, out=tmp_path / "new.csv")
    found = {row["path"]: row["label"] for row in table(tmp_path / "new.csv")}
    assert found == dict(zip(files.values(), classes.values()))


def test_bad_requests_are_refused_and_nothing_is_written(data, model, tmp_path):
    run, out = model[0], tmp_path / "out" / "file"
    make_run(tmp_path / "pretrained", **SETTINGS)
    for command, data_path, weights, flags, message in [
        (predict, data, tmp_path / "pretrained", {"out": out}, "no classifier .* finetune"),
        (predict, data, "pixels", {"out": out}, "no classifier"),
        (embed, data, run, {"out": tmp_path}, "is a folder"),
        (embed, data, run / "encoder.pth", {"out": run / "encoder.pth"}, "inputs"),
        (embed, data, run, {"out": run / "checkpoint.pth"}, "inputs"),
        (embed, data, run, {"out": run / "encoder.pth" / "f.npz"}, "Cannot write"),
        (embed, data, run, {"out": out, "std": [1e-44] * 3}, "NaN or infinity for train/a/000.png"),
        (embed, data, run, {"out": out, "mean": [0.5, 0.5]}, "each of the 3 channels"),
        (embed, data / "val" / "b" / "cut.png", run, {"out": out}, "readable"),
        (knn, data / "val" / "a", run, {"exp_dir": out}, "two classes"),
    ]:
        with pytest.raises(UserError, match=message):
            call(command, data_path, weights, **flags)
        assert not out.parent.exists()


def test_a_deep_image_has_one_vector_whatever_its_neighbours(model, tmp_path, capsys):
    dim, bright = (np.random.default_rng(0).integers(top, size=(16, 16), dtype=np.uint16) for top in (4000, 60000))
    alone, together = (call(embed, images, model[0]).features[0] for images in ([dim], [dim, bright]))
    np.testing.assert_allclose(alone, together, atol=1e-5)
    assert "--pixel_range" in capsys.readouterr().err
    assert not np.allclose(alone, call(embed, [dim], model[0], pixel_range=(0, 60000)).features[0], atol=1e-3)
