"""`anomaly`: which images it learns from, its threshold and scores, and one answer by predict, load_model and ONNX."""

import csv
import re
import shlex
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

import diptych
from conftest import ROOT, TINY_VIT, run_main
from diptych import UserError
from diptych.__main__ import main
from diptych.configs.sections import DataSettings
from diptych.engine.tasks.anomalies import memory, report, scoring, threshold
from diptych.engine.tasks.anomalies.targets import read_good_images

NETWORK = {"init_weight": "random", "model": "mini16", "input_size": "48x64"}
NETWORK_WORDS = " ".join(f"--{name} {value}" for name, value in NETWORK.items())


def draw_cloth(rng, shape=(24, 32), stain=None):
    """Noisy stripes, and the mask of a red stain that has its corner at `stain`."""
    columns = np.arange(shape[1])[:, None]
    pixels = 128 + 50 * np.sin(1.2 * columns + rng.uniform(0, 6.28)) + rng.normal(0, 10, (*shape, 3))
    mask = np.zeros(shape, np.uint8)
    if stain:
        mask[stain[0] : stain[0] + 6, stain[1] : stain[1] + 6] = 255
    pixels[mask > 0] = (250, 10, 10)
    return pixels.clip(0, 255).astype(np.uint8), mask


def make_parts(folder, count, seed, stained=False, masks=None, shape=(24, 32)):
    rng = np.random.default_rng(seed)
    for number in range(count):
        pixels, mask = draw_cloth(rng, shape, rng.integers(2, 16, 2).tolist() if stained else None)
        for place, name, image in ((folder, f"{number:03}.png", pixels), (masks, f"{number:03}_mask.png", mask)):
            if place:
                place.mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(place / name)
    return folder


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """Folders as MVTec AD has them, with one stained image among the good ones."""
    data = tmp_path_factory.mktemp("anomaly") / "cloth"
    make_parts(data / "train/good", 40, 0)
    Image.fromarray(draw_cloth(np.random.default_rng(9), stain=(8, 8))[0]).save(data / "train/good/slip.png")
    make_parts(data / "test/good", 12, 1)
    make_parts(data / "test/stain", 8, 2, stained=True, masks=data / "ground_truth/stain")
    flags = {"data_path": data, **NETWORK, "false_alarms": 0.05}
    return data, flags, diptych.anomaly(out=data.with_name("alarm.pth"), **flags)


def test_it_learns_despite_a_bad_image_and_its_scores_are_those_of_the_saved_model(fitted):
    data, _, found = fitted
    assert found.suspects == ["train/good/slip.png"] and found.outcome == "better"
    assert found.scores["val_caught"] == 100 and found.scores["val_false_alarms"] < 20
    paths = sorted(data.glob("test/*/*.png"))
    answers, truths = diptych.load_model(found.path)(paths), ["stain" in path.parts for path in paths]
    assert found.scores["val_auroc"] == pytest.approx(100 * roc_auc_score(truths, [one.score for one in answers]))
    masks = [np.zeros((24, 32))] * 12 + [Image.open(path) for path in sorted(data.glob("ground_truth/*/*"))]
    of_pixels = 100 * roc_auc_score(np.ravel(masks) > 0, np.ravel([answer.heat_map for answer in answers]))
    assert found.scores["val_pixel_auroc"] == pytest.approx(of_pixels, abs=0.1) and of_pixels > 90
    page = found.report.read_text()
    assert "100.0% (95% interval" in page and page.count("data:image/jpeg") == 36 and "slip.png" in page
    predicted = diptych.predict(data_path=data / "test", init_weight=found.path).scores
    assert all(predicted[f"predict_{name}"] == found.scores[f"val_{name}"] for name in ("auroc_low", "false_alarms"))


def test_ranks_make_the_same_model_and_more_images_no_larger_one(fitted, tmp_path):
    data, flags, found = fitted
    words = (*NETWORK_WORDS.split(), "--false_alarms", 0.05)
    run_main("anomaly", "--data_path", data, *words, "--out", tmp_path / "ranks.pth", ranks=2)
    torch.testing.assert_close(*(torch.load(path)["module"] for path in (found.path, tmp_path / "ranks.pth")))
    for count in (20, 50):
        good = make_parts(tmp_path / str(count), count, 3)
        assert diptych.anomaly(**flags | {"data_path": good}, out=tmp_path / f"{count}.pth").outcome == "cannot tell"
    assert (tmp_path / "20.pth").stat().st_size == (tmp_path / "50.pth").stat().st_size


def test_predict_load_model_and_onnx_agree_and_find_a_small_defect_in_a_large_image(fitted, tmp_path):
    weights, rng = fitted[2].path, np.random.default_rng(4)
    (tmp_path / "new").mkdir()
    for name, shape, stain in [("good", (24, 32), None), ("=odd", (19, 41), (5, 5)), ("large", (130, 201), (99, 150))]:
        image = Image.fromarray(draw_cloth(rng, shape, stain)[0])
        image.convert("L" if name == "=odd" else "RGB").save(tmp_path / f"new/{name}.png")
    for _ in range(2):
        found = diptych.predict(data_path=tmp_path / "new", init_weight=weights, out=tmp_path / "a.csv", overlays=True)
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert list(rows[0]) == ["path", "score", "alarm"] and rows[0]["path"] == "./=odd.png"
    assert [row["alarm"] for row in rows[1:]] == ["no", "yes"]
    model, printed = diptych.load_model(weights), {}
    exec(diptych.export(init_weight=weights, format="onnx", with_preprocessing=True, out=tmp_path / "m").usage, printed)
    for row, overlay in zip(rows, found.overlays, strict=True):
        image = Image.open(path := tmp_path / "new" / row["path"])
        heat, score, alarm = printed["session"].run(["heat_map", "score", "alarm"], {"image": printed["read"](path)})
        for answer in model([path, image, np.array(image)]):
            np.testing.assert_allclose(answer.heat_map, heat, atol=2e-3, rtol=2e-3)
            assert float(row["score"]) == pytest.approx(answer.score, abs=1e-5) == answer.heat_map.max()
            assert answer.score == pytest.approx(score, rel=2e-3) and answer.alarm == alarm == (row["alarm"] == "yes")
        np.testing.assert_array_equal(
            Image.open(overlay), report.overlay(np.array(image.convert("RGB")), answer.heat_map)
        )
    assert np.abs(np.subtract(np.unravel_index(heat.argmax(), heat.shape), (102, 153))).max() < 8
    with pytest.raises(UserError, match="--input_size would change the scores"):
        diptych.load_model(weights, input_size=16)


@pytest.mark.parametrize("kind", ["vit", "joined", "deep"])
def test_any_backbone_and_depth_will_do(kind, teacher, tmp_path):
    make_parts(tmp_path / "data/OK", 20, 0)
    make_parts(tmp_path / "data/NG", 5, 1, stained=True)
    (tmp_path / "data/OK/broken.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(50))
    for path in tmp_path.glob("data/*/0*.png") if kind == "deep" else ():
        Image.fromarray(np.array(Image.open(path))[..., 0].astype(np.uint16) * 16).save(path)
    flags = {
        "vit": {"init_weight": "random", "model": TINY_VIT},
        "joined": {"init_weight": ROOT / "tests/fixtures/d9fa6f7/auto"},
        "deep": {"init_weight": teacher, "channels": 1},
    }[kind]
    found = diptych.anomaly(
        data_path=tmp_path / "data", out=tmp_path / "a.pth", false_alarms=0.1, input_size=48, **flags
    )
    assert (
        found.scores["val_auroc"] > 90 and found.scores["val_images"] == 25 and "val_false_alarms" not in found.scores
    )
    answers = diptych.load_model(found.path)(sorted(tmp_path.glob("data/NG/*")))
    assert 20 * sum(answer.alarm for answer in answers) == found.scores["val_caught"] > 0


def test_the_good_class_is_plain_or_asked_for_and_no_good_part_is_on_both_sides(tmp_path):
    make_parts(tmp_path / "images", 12, 0)
    rows = [f"images/{n:03}.png,{int(n % 4 == 3)},p{n // 2}" for n in range(12)]
    for name, own in (("train", rows[:7]), ("new", rows[5:])):
        (tmp_path / f"{name}.csv").write_text("\n".join(["path,label,part", *own]))
    data = DataSettings(data_path=(str(tmp_path / "train.csv"),), eval_path=str(tmp_path / "new.csv"))
    for named, message in [((), "which of the classes 0, 1 is good.*--good_class"), (["2"], "2 is no class")]:
        with pytest.raises(UserError, match=message):
            read_good_images(data, named)
    found = read_good_images(data, ["0"])
    numbers = [[int(side.name(index)[-7:-4]) for index in range(len(side))] for side in (found.good, found.val)]
    assert numbers == [[0, 1, 2, 4, 5, 6], [7, 8, 9, 10, 11]]


def test_with_too_few_images_it_says_how_many_are_needed(fitted, tmp_path):
    flags = {"data_path": fitted[0], **NETWORK, "out": tmp_path / "a.pth"}
    with pytest.raises(
        UserError, match=r"0.01 needs at least 99 good images, and there are 41. Add 58 more.* 0.024 or"
    ):
        diptych.anomaly(**flags)
    with pytest.raises(UserError, match="at least 19 good images of different parts, and these 41 form 5 groups"):
        diptych.anomaly(**flags, false_alarms=0.05, group_pattern=r"train/good/0(\d)")
    assert not list(tmp_path.iterdir())
    for count in range(2, 300):
        with pytest.raises(UserError) as refusal:
            threshold.require_enough(np.arange(count), 0.001)
        threshold.require_enough(np.arange(count), float(re.findall(r"--false_alarms (\S+)", str(refusal.value))[-1]))


@pytest.mark.parametrize(("groups", "most_in_group"), [(19, 1), (150, 1), (40, 6)])
def test_new_good_parts_raise_no_more_alarms_than_allowed(groups, most_in_group):
    rng, rates = np.random.default_rng(0), []
    new_n = rng.normal(size=20_000) + 0.3 * rng.normal(size=20_000)
    for _ in range(600):
        groups_n = np.repeat(np.arange(groups), rng.integers(1, most_in_group + 1, groups))
        scores_n = rng.normal(size=groups)[groups_n] + 0.3 * rng.normal(size=len(groups_n))
        rates.append(np.mean(new_n > threshold.conformal_threshold(scores_n, groups_n, 0.05)))
    assert 0.03 < np.mean(rates) < 0.055


def test_the_auroc_is_scikit_learns_and_its_interval_covers_the_truth_with_groups():
    rng, groups_n, covered = np.random.default_rng(0), np.arange(240) // 6, []
    truth_n = groups_n < 15
    for _ in range(300):
        scores_n = (1.5 * truth_n + 0.8 * rng.normal(size=40)[groups_n] + 0.6 * rng.normal(size=240)).round(1)
        auroc, low, high = scoring.auroc_interval(scores_n, truth_n, groups_n)
        covered.append(low < 85.56 < high)  # the normal distribution's value at 1.5 over the root of 2
    assert auroc == pytest.approx(100 * roc_auc_score(truth_n, scores_n)) and 0.93 < np.mean(covered) < 0.995
    assert scoring.auroc_interval(truth_n.astype(float), truth_n, groups_n)[1] < 90


def test_a_patch_scores_its_distance_to_the_nearest_mean_of_a_cluster():
    patches_nd, features_1dhw = torch.randn(90, 5, generator=torch.manual_seed(0)), torch.randn(1, 5, 3, 4)
    clusters_n = 2 * (torch.arange(90) % 6)  # every other one is empty
    means_kd = torch.stack([patches_nd[clusters_n == number].mean(0) for number in clusters_n.unique()])
    found = memory.Memory(memory.cluster_means(patches_nd, clusters_n, 12), threshold=2.0)(features_1dhw)
    np.testing.assert_allclose(2 * found.ravel(), cdist(features_1dhw[0].flatten(1).T, means_kd).min(1), rtol=1e-5)


def test_the_commands_of_its_page_run(fitted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_parts(tmp_path / "good", 20, 0)
    for name in ("checked", "new"):
        shutil.copytree(fitted[0] / "test", name)
    shutil.copy("new/stain/000.png", "part.png")
    page = (ROOT / "docs/anomalies.md").read_text().replace("--init_weight hf:facebook/dinov2-small", NETWORK_WORDS)
    commands = [shlex.split(line) for line in re.findall(r"^diptych (.*)", page, re.MULTILINE)]
    assert [words[0] for words in commands] == ["anomaly", "predict", "export"]
    assert [main(words) for words in commands] == [0, 0, 0]
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["answer"].alarm and len(list(tmp_path.glob("alarms_overlays/*/*.png"))) == 20
