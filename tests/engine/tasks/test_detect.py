"""`detect`: its scores against pycocotools, what it learns, its answers, and its page of the docs."""

import csv
import json
import re
import shlex
import shutil

import numpy as np
import pytest
import torch
from box_files import boxes_in, draw_scene, make_boxed, make_scenes, write, write_coco, write_images, write_yolo
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy import ndimage
from torchvision.ops import box_iou

import diptych
from conftest import ROOT, TINY_VIT, assert_same_run, losses, resolved, run_main
from diptych.__main__ import main
from diptych.data.boxes.stored import CROWD, DIFFICULT, PLAIN, Boxes
from diptych.data.views.with_boxes import UNLABELLED, Framing
from diptych.engine.inference.boxes import BoxHead, Detections
from diptych.engine.inference.predictor import Predictor
from diptych.engine.tasks.boxes import loss, network, rules, scoring
from diptych.engine.tasks.shared import pool

PAGE = (ROOT / "docs/boxes.md").read_text()


def by_pycocotools(true, results):
    evaluation = COCOeval(true, true.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return 100 * evaluation.stats[:2]


def random_image(rng, count):
    """Objects on a coarse grid, so that overlaps tie, and boxes near them whose confidences tie too."""
    starts = rng.integers(0, 6, (objects := rng.integers(7), 2)) * 8.0
    corners = np.hstack([starts, starts + rng.integers(1, 5, (objects, 2)) * 8])
    kinds = rng.choice([PLAIN, PLAIN, PLAIN, DIFFICULT, CROWD], objects)
    true = Boxes(corners, list(rng.choice(list("abc"), objects)), kinds, (100, 100))
    near = np.vstack([corners, [[0, 0, 9, 9]]])[rng.integers(objects + 1, size=count)] + rng.integers(-2, 3, (count, 4))
    return true, Detections(near, rng.integers(2, size=count), np.sort(rng.integers(1, 30, count) / 32)[::-1])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 2**32))
def test_ap_agrees_with_pycocotools(seed):
    rng = np.random.default_rng(seed)
    images = [random_image(rng, count) for count in (0, 3, 9, 9, 20, 250)]

    def entry(image, label, corners):
        return {"image_id": image, "category_id": int(label), "bbox": [*corners[:2], *(corners[2:] - corners[:2])]}

    objects = [  # pycocotools ignores an object whose area is out of range, as Pascal VOC does a difficult one
        entry(image, label, corners) | {"iscrowd": int(kind == CROWD), "area": -1 if kind == DIFFICULT else 1}
        for image, (true, _) in enumerate(images)
        for label, corners, kind in zip(true.labels("abc"), true.corners_n4, true.kinds_n)
    ]
    reference = COCO()
    reference.dataset = {"images": [{"id": at} for at in range(6)], "categories": [{"id": at} for at in range(3)]}
    reference.dataset["annotations"] = [own | {"id": number} for number, own in enumerate(objects, 1)]
    reference.createIndex()
    results = [
        entry(image, label, corners) | {"score": confidence}
        for image, (_, found) in enumerate(images)
        for corners, label, confidence in zip(*found)
    ]
    matches = [scoring.match(found, true, "abc") for true, found in images]
    scores = scoring.score_matches(matches, "abc", np.arange(6), 0.5)
    assert [scores["ap"], scores["ap50"]] == pytest.approx(by_pycocotools(reference, results), abs=1e-9)


def test_the_interval_is_over_groups_and_guessing_scores_only_where_objects_keep_their_place():
    rng = np.random.default_rng(0)
    images = [random_image(rng, 9) for _ in range(12)]
    matches = [scoring.match(found, true, "abc") for true, found in images for _ in range(9)]
    alone, grouped = (scoring.score_matches(matches, "abc", np.arange(108) // size, 0.5) for size in (1, 9))
    assert grouped["ap50_high"] - grouped["ap50"] > 2 * (alone["ap50_high"] - alone["ap50"]) > 0
    truths = [true for true, _ in images]
    fixed = Boxes(np.array([[10.0, 10, 30, 40]]), ["a"], np.array([PLAIN]), (100, 100))
    assert scoring.score_guessing([fixed] * 6, "abc")["constant_ap"] == 100
    assert scoring.score_guessing(truths, "abc")["constant_ap"] < 5


@pytest.fixture(scope="module")
def home(teacher, tmp_path_factory):
    """Where the commands of docs/boxes.md have run as they are printed. Only the weights and the run are small."""
    folder = tmp_path_factory.mktemp("boxes")
    write_coco(folder / "cells", make_scenes(32, shape=(48, 64), objects=3), "train", "annotations/train.json")
    write_coco(folder / "cells", make_scenes(12, 1, shape=(48, 64), objects=3), "val", "annotations/val.json")
    new = make_scenes(2, 2, shape=(48, 64), objects=3) | make_scenes(1, 3, shape=(48, 64), objects=0)
    write_images(folder / "new", new)
    shutil.copy(folder / "new/2_000.png", folder / "smear.png")
    commands = [shlex.split(line) for line in re.findall(r"^diptych (.*)", PAGE, re.MULTILINE)]
    assert [words[0] for words in commands] == ["check", "detect", "predict", "export", "detect"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(rules, "SMALL_ON_CPU", 9)
        patch.setattr(rules, "LEAST_VIEW", 40)
        write_images(folder / "all_images", make_scenes(6, 4))
        for words in commands:
            patch.setattr(rules, "LEAST_STEPS", 2 if "--labels" in words else 150)
            patch.setattr(rules, "EPOCHS", 0)
            assert main([str(teacher) if word.startswith("timm:") else word for word in words]) == 0
        exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names := {})
    assert names["answer"].counts == {"blue": 2, "red": 1}
    return folder


def test_it_learns_and_reports_its_hits_misses_and_false_boxes(home):
    run = diptych.report(exp_dir=home / "runs/cells")
    assert run.outcome == "better" and run.scores["val_ap50"] > 90 and run.scores["val_ap"] > 35
    assert run.scores["val_hits"] + run.scores["val_misses"] == 36 and run.scores["val_constant_ap50"] < 10
    page = (run.path / "report.html").read_text()
    assert f"gives {run.scores['val_false_boxes']} false boxes" in page and page.count('alt="val/') >= 6
    assert diptych.load_model(run.path).head.min_confidence == run.scores["val_min_confidence"]


def test_predict_gives_a_row_for_each_box_and_counts_and_replaces_only_its_own_files(home, tmp_path):
    flags = {"data_path": home / "new", "init_weight": home / "runs/cells", "out": tmp_path / "boxes.csv"}
    for _ in range(2):
        found = diptych.predict(**flags)
    table, counts = (list(csv.reader(path.read_text().splitlines())) for path in (found.path, found.counts_path))
    assert table[0] == ["path", "label", "confidence", "x1", "y1", "x2", "y2"]
    assert len(table) == 8 and table[-1] == ["3_000.png", "", "", "", "", "", ""]
    assert [row[1:3] for row in counts] == [["blue", "red"], ["2", "1"], ["2", "1"], ["0", "0"]]
    write(found.path, found.path.read_text().replace("red", "blue", 1))
    with pytest.raises(diptych.UserError, match="may hold work of yours"):
        diptych.predict(**flags)
    none, many = (diptych.predict(**flags | {"out": None}, min_confidence=least).answers[0] for least in (1, 0.001))
    assert len(none.labels) == 0 and len(many.labels) > 3


def test_pycocotools_scores_the_json_file_as_the_run_did(home, tmp_path):
    for _ in range(2):
        found = diptych.predict(data_path=home / "cells/val", init_weight=home / "runs/cells", out=tmp_path / "r.json")
    theirs = by_pycocotools(COCO(home / "cells/annotations/val.json"), json.loads(found.path.read_text()))
    scores = diptych.report(exp_dir=home / "runs/cells").scores
    assert [scores["val_ap"], scores["val_ap50"]] == pytest.approx(theirs, abs=0.1)


class Oracle(BoxHead):
    """Its network gives the box around each bright patch of a tile, also of one that the tile cuts."""

    framing, min_confidence, answer = Framing((48, 64), longest_box=60), 0.5, None

    def network(self, encoder):
        def find(images_bchw):
            cells = torch.zeros(len(images_bchw), 100, 5)
            for own, image in zip(cells, images_bchw):
                for cell, (rows, columns) in zip(own, ndimage.find_objects(ndimage.label(image[0] > 0)[0])):
                    cell[:] = torch.tensor([columns.start, rows.start, columns.stop, rows.stop, 0.9])
            return cells

        return find


def test_tiles_give_each_object_once_and_the_overview_those_that_no_tile_holds():
    pixels, boxes = draw_scene(np.random.default_rng(0), (150, 330), objects=40)
    pixels = np.pad(pixels, [(0, 100), (0, 0), (0, 0)])
    pixels[:], boxes = 0, [*boxes, ("solid", 20, 200, 33, 213), ("long", 100, 170, 220, 230)]
    for name, x1, y1, x2, y2 in boxes:
        pixels[y1:y2, x1:x2] = 255 if name in ("solid", "long") else 129  # faint ones do not merge in the overview
    settings = resolved(input_size="48x64", resize="pad", precision="fp32")
    found = Oracle().infer(None, Predictor(settings.inputs, settings.compute), pixels)["boxes"]
    ious = box_iou(found, torch.tensor([box[1:] for box in boxes]).double())
    assert len(found) == 42 and (ious.amax(0)[:41] == 1).all() and ious.amax(0)[41] > 0.85


def test_a_large_image_gets_the_same_boxes_from_predict_and_from_onnx(home, tmp_path):
    import onnxruntime

    large = make_scenes(1, 5, shape=(250, 330), objects=60)
    [(pixels, _)] = large.values()
    found = diptych.predict(
        data_path=write_yolo(tmp_path / "large", large), init_weight=home / "runs/cells", out=tmp_path / "boxes.csv"
    )
    assert found.scores["predict_hits"] >= 40
    [boxes] = onnxruntime.InferenceSession(home / "cells.onnx").run(["boxes"], {"image": pixels})
    for own in (found.answers[0].boxes, boxes_in(found.path, found.paths[0])):
        np.testing.assert_allclose(np.sort(boxes, axis=0), np.sort(own, axis=0), atol=0.02)

    small = diptych.load_model(home / "runs/cells")(home / "smear.png")
    enlarged = Image.open(home / "smear.png").resize((256, 192), Image.Resampling.NEAREST)
    whole = diptych.load_model(home / "runs/cells", tile=256)(enlarged)
    overlaps = box_iou(torch.as_tensor(whole.boxes) / 4, torch.as_tensor(small.boxes))  # resizing blurs a little
    assert overlaps.shape == (3, 3) and overlaps.amax(0).min() > 0.75


def with_an_early_pool():
    pool.POOL_FROM_EPOCH = pool.POOL_FROM_STEP = 0
    loss.TEACHERS_NOISE = 0.005


def test_the_cells_of_a_mirrored_view_are_put_back_in_their_places():
    centres = network.cell_centres((2, 3), torch.zeros(1))
    mirrored = torch.cat([centres - torch.tensor([1, 2]), centres + torch.tensor([5, 3]), centres[:, :1]], 1)[None]
    expected = torch.cat([centres - torch.tensor([5, 2]), centres + torch.tensor([1, 3]), 24 - centres[:, :1]], 1)[None]
    assert torch.equal(network.mirrored_cells(mirrored, 24), expected)


def test_an_unlabelled_view_has_no_loss_where_the_model_agrees_with_its_teacher():
    centres = network.cell_centres((2, 3), torch.zeros(1))
    corners, logits = torch.cat([centres - 3, centres + 4], 1)[None], torch.linspace(-2, 2, 12).view(1, 6, 2)
    unlabelled, teacher = torch.tensor([[[0.0, 0, 0, 0, 0, UNLABELLED]]]), torch.cat([corners, logits.sigmoid()], 2)
    assert max(loss.box_losses(corners, logits, centres, unlabelled, 8, teacher)) < 1e-6
    assert min(loss.box_losses(corners + 2, -logits, centres, unlabelled, 8, teacher)) > 0.05


def test_unlabelled_images_join_a_run_that_resumes_exactly_on_other_ranks(home, tmp_path):
    labelled = write_yolo(tmp_path / "labelled", make_scenes(10, 6, shape=(48, 64), objects=3))
    flags = ("--init_weight", home / "runs/cells", "--max_steps", 8, "--bs", 4, "--bn_group_size", 2, "--log_every", 1)
    words = ("detect", *flags, "--precision", "fp64", "--input_size", "48x64", "--view_size", 32, "--data_path")
    with_pool = (*words, home / "cells", "--labels", labelled)
    assert "are not used" in run_main(*with_pool, "--exp_dir", tmp_path / "alone").output
    assert "32 other images" in run_main(*with_pool, "--exp_dir", tmp_path / "whole", before=with_an_early_pool).output
    run_main(*with_pool, "--exp_dir", tmp_path / "resumed", "--stop_after_steps", 7, ranks=2, before=with_an_early_pool)
    run_main("detect", "--exp_dir", tmp_path / "resumed", before=with_an_early_pool)
    assert_same_run(tmp_path / "whole", tmp_path / "resumed", 1e-6)
    alone, whole = losses(tmp_path / "alone"), losses(tmp_path / "whole")
    assert alone[:2] == whole[:2] and alone[-1] != whole[-1]


def test_a_vit_trains_and_its_plain_graph_gives_the_final_boxes_of_a_batch(tmp_path):
    data = make_boxed(tmp_path / "data")
    run = diptych.detect(exp_dir=tmp_path / "run", data_path=data, model=TINY_VIT, max_steps=12, input_size="32x48")
    flags, paths = {"min_confidence": 0.015}, sorted(data.glob("images/*"))[:2]
    exec(diptych.export(init_weight=run.path, format="onnx", out=tmp_path / "m.onnx", **flags).usage, printed := {})
    images = np.concatenate([printed["preprocess"](path) for path in paths])
    boxes, numbers = printed["session"].run(["boxes", "image_numbers"], {"images": images})
    for number, answer in enumerate(diptych.load_model(run.path, **flags)(paths)):
        assert len(answer.boxes)
        np.testing.assert_allclose(np.sort(boxes[numbers == number], 0), np.sort(answer.boxes, 0), atol=0.01)

    write(data / f"labels/{paths[0].stem}.txt", "0 0.5 0.5 0.3 0.3")
    write(data / f"labels/{paths[1].stem}.txt", "0 0.5 0.5 0.3 0.3")
    with pytest.raises(diptych.UserError, match="some boxes were edited"):
        diptych.detect(exp_dir=run.path, data_path=data)
