"""`segment`: reading masks, learning, scoring, predicting and exporting."""

import csv
import re
import shlex
import shutil
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import jaccard_score

import diptych
from conftest import ROOT, TINY_VIT, assert_same_run, draw_boxes, make_images, make_masked, refused, resolved, run_main
from diptych import UserError
from diptych.__main__ import main
from diptych.data.masks.survey import survey_masks
from diptych.data.pixels import PixelFormat
from diptych.data.sources.opening import open_data
from diptych.engine.inference.tiles import tile_side
from diptych.engine.tasks.masks.mixing import UNLABELLED, MixedViewMaker
from diptych.engine.tasks.masks.network import mask_losses, with_answers
from diptych.engine.tasks.shared import pool as pool_rules
from diptych.engine.tasks.shared.pool import Partners

COLOURS = np.array([(0, 0, 0), (0, 128, 0), (128, 0, 0)], np.uint8)


def indexed(classes):
    image = Image.fromarray(classes)
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    return image


def with_void(classes):
    return Image.fromarray(np.where(np.arange(classes.shape[1]) < 2, 255, classes).astype(np.uint8))


def mapped(values, dtype=np.uint8):
    return lambda classes: Image.fromarray(np.array(values, dtype)[classes])


@pytest.mark.parametrize(
    ("to_mask", "suffix", "void", "names"),
    [
        (Image.fromarray, "png", None, "0 1 2"),
        (indexed, "png", None, "0 1 2"),
        (indexed, "gif", None, "0 1 2"),
        (with_void, "png", None, "0 1 2"),
        (with_void, "png", "none", "0 1 2 255"),
        (Image.fromarray, "png", "0", "1 2"),
        (mapped([0, 255, 255]), "png", None, "0 255"),
        (mapped([0, 1, 1], bool), "png", None, "0 255"),
        (mapped([0, 128, 255]), "bmp", None, "0 128 255"),
        (mapped([0, 300, 7], np.uint16), "tif", None, "0 7 300"),
        (mapped(COLOURS), "png", None, "#000000 #008000 #800000"),
        (mapped(COLOURS), "png", "128, 0, 0", "#000000 #008000"),
        (mapped([(0, 0, 0), (1, 1, 1), (2, 2, 2)]), "png", None, "0 1 2"),
    ],
)
def test_masks_are_read_and_written_back_as_they_were(to_mask, suffix, void, names, tmp_path):
    source = open_data([str(make_masked(tmp_path, 4, to_mask, f"masks/{{}}.{suffix}"))]).all
    legend, size = survey_masks([source], void)
    assert legend.names == names.split() and size == (24, 32)
    classes = legend.read(source, 0, size)
    stored, counted = Image.open(tmp_path / f"masks/000.{suffix}"), classes != 255
    written = legend.to_image(np.where(counted, classes, 0))
    np.testing.assert_array_equal(np.array(written.convert(stored.mode))[counted], np.array(stored)[counted])
    assert counted.all() != bool(legend.void)


def test_palettes_that_disagree_are_read_by_colour_and_jpeg_masks_by_half(tmp_path):
    make_masked(tmp_path / "palettes", 4, indexed)
    other = Image.open(tmp_path / "palettes/masks/001.png").remap_palette([2, 0, 1])
    other.save(tmp_path / "palettes/masks/001.png")
    assert survey_masks([open_data([str(tmp_path / "palettes")]).all], None)[0].is_coloured
    source = open_data([str(make_masked(tmp_path / "jpeg", 4, mapped([0, 255, 255]), "masks/{}.jpg"))]).all
    legend, size = survey_masks([source], None)
    np.testing.assert_array_equal(legend.read(source, 0, size), draw_boxes(np.random.default_rng(0))[1] > 0)


def test_what_cannot_be_learned_from_is_refused_by_its_cause(tmp_path):
    Image.new("L", (16, 12)).save(make_masked(tmp_path / "sizes") / "masks/003.png")
    for data, flags, message in [
        (tmp_path / "sizes", {}, "images/003.png: it is 32 x 24 pixels, and its mask masks/003.png is 16 x 12"),
        (make_images(tmp_path / "none"), {}, "None of the 24 images of --data_path has a mask"),
        (make_masked(tmp_path / "blank", 4, mapped([0, 0, 0])), {}, "fewer than two values"),
        (make_masked(tmp_path / "jpeg", 4, Image.fromarray, "masks/{}.jpg"), {}, "is a JPEG"),
        (make_masked(tmp_path / "good"), {"void": "black"}, "--void cannot be"),
        (tmp_path / "good", {"resize": "crop"}, "Leave out --resize"),
    ]:
        with pytest.raises(UserError, match=message):
            diptych.segment(exp_dir=tmp_path / "run", data_path=data, model="mini4", **flags)
        assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Masks beside their images, in the values 0, 5 and 9, with void. One image has none."""
    folder = tmp_path_factory.mktemp("segment")
    names = {"mask_name": "{}_mask.png", "image_name": "{}.png"}
    data = make_masked(folder / "data", 30, lambda classes: with_void(np.array([0, 5, 9])[classes]), **names)
    (data / "029_mask.png").unlink()
    flags = ("--data_path", data, "--model", "mini8", "--stem", "small", "--max_steps", 60, "--precision", "fp32")
    output = run_main("segment", "--exp_dir", folder / "run", *flags).output
    assert "1 of 30 images have no mask" in output and "grey values. 3 classes" in output and "Void: 255" in output
    return data, folder / "run"


def test_it_learns_and_its_score_is_that_of_the_masks_that_predict_writes(trained, tmp_path):
    data, run = trained
    assert (
        diptych.report(exp_dir=run).scores["val_miou"] > 80 and "IoU of each class" in (run / "report.html").read_text()
    )
    found = diptych.predict(data_path=data, init_weight=run, out=tmp_path / "masks")
    assert [path.name for path in found.masks] == [f"{number:03}.png.png" for number in range(30)]
    true, predicted = (
        np.stack([Image.open(path) for path in paths]) for paths in (sorted(data.glob("*_mask.png")), found.masks[:-1])
    )
    ious = 100 * jaccard_score(true[true != 255], predicted[true != 255], average=None)
    assert [found.scores[f"predict_iou_{name}"] for name in (0, 5, 9)] == pytest.approx(ious)
    assert found.scores["predict_miou"] == pytest.approx(ious.mean())

    row = next(csv.DictReader((tmp_path / "masks/areas.csv").read_text().splitlines()))
    areas = [np.count_nonzero(predicted[0] == value) for value in (0, 5, 9)]
    assert row["path"] == "000.png" and [int(row[f"pixels_{n}"]) for n in (0, 5, 9)] == areas == found.areas[0].tolist()
    assert float(row["share_5"]) == pytest.approx(areas[1] / (24 * 32), abs=1e-6)

    corrected = Image.open(found.masks[0])
    corrected.putpixel((0, 0), 77)
    corrected.save(found.masks[0])
    with pytest.raises(UserError, match="--overwrite"):
        diptych.predict(data_path=data, init_weight=run, out=tmp_path / "masks")
    assert "with `segment`" in refused("--exp_dir", run)


def test_a_large_image_is_predicted_in_tiles_on_any_number_of_ranks(trained, tmp_path):
    pixels, classes = draw_boxes(np.random.default_rng(1), (150, 333), boxes=40)
    (tmp_path / "data").mkdir()
    Image.fromarray(pixels).save(tmp_path / "data/large.png")
    Image.fromarray(pixels[:20, :25]).save(tmp_path / "data/small.png")
    run_main(
        "predict",
        "--data_path",
        tmp_path / "data",
        "--init_weight",
        trained[1],
        "--out",
        tmp_path / "o",
        "--bs",
        9,
        ranks=3,
    )
    assert (np.array(Image.open(tmp_path / "o/large.png.png")) == np.array([0, 5, 9])[classes]).mean() > 0.93
    assert Image.open(tmp_path / "o/small.png.png").size == (25, 20)


def test_tiles_cover_every_side_exactly():
    for side, window in np.random.default_rng(0).integers(1, 300, (300, 2)).tolist():
        tiles = tile_side(side, window)
        assert [pixel for _, kept in tiles for pixel in range(side)[kept]] == list(range(side))
        assert all(0 <= shown.start <= kept.start and kept.stop <= shown.stop <= side for shown, kept in tiles)


def test_onnx_gives_the_mask_that_predict_writes(trained, tmp_path):
    data, run = trained
    (tmp_path / "new").mkdir()
    Image.open(data / "000.png").resize((41, 19)).save(tmp_path / "new/a.png")
    [mask] = diptych.predict(data_path=tmp_path / "new", init_weight=run, out=tmp_path / "masks").masks
    printed = {}
    exec(
        diptych.export(init_weight=run, format="onnx", out=tmp_path / "m.onnx", with_preprocessing=True).usage, printed
    )
    [found] = printed["session"].run(["mask"], {"image": printed["read"](tmp_path / "new/a.png")})
    np.testing.assert_array_equal(found, Image.open(mask))


@pytest.mark.parametrize("model", ["ws_mini4", TINY_VIT])
def test_it_resumes_on_other_ranks_and_from_an_archive(model, tmp_path):
    archive = shutil.make_archive(tmp_path / "data", "zip", make_masked(tmp_path / "data", 11, indexed))
    flags = ("segment", "--data_path", archive, "--model", model, "--max_steps", 4, "--bn_group_size", 2)
    flags += ("--precision", "fp64", "--log_every", 1)
    run_main(*flags, "--exp_dir", tmp_path / "whole")
    run_main(*flags, "--exp_dir", tmp_path / "cut", "--stop_after_steps", 2, ranks=2)
    run_main(*flags, "--exp_dir", tmp_path / "cut", "--accum_steps", 2, "--dataloader_workers", 1)
    assert_same_run(tmp_path / "whole", tmp_path / "cut", 1e-7)
    if model == TINY_VIT:
        assert diptych.export(init_weight=tmp_path / "cut", format="onnx", out=tmp_path / "m.onnx").error < 1e-4


def test_the_losses_equal_their_definitions_and_ignore_void():
    torch.manual_seed(0)
    logits, masks = torch.randn(1, 4, 6, 5), torch.tensor([0, 1, 3, 255])[torch.randint(4, (1, 6, 5))]
    cross_entropy, dice = mask_losses(logits, masks)
    weights = torch.stack([((masks == c).float().mean() + 0.002) ** -0.5 for c in range(4)])
    torch.testing.assert_close(cross_entropy, F.cross_entropy(logits, masks, weights, ignore_index=255))
    soft = logits.softmax(1)[0] * (masks != 255)
    scores = [2 * soft[c][masks[0] == c].sum() / (soft[c].sum() + (masks == c).sum()) for c in (0, 1, 3)]
    torch.testing.assert_close(dice, 1 - torch.stack(scores).mean())
    assert mask_losses(logits, torch.full_like(masks, 255)) == (0, 0)


def test_predicted_masks_keep_their_names_and_a_finished_run_notices_edited_masks(tmp_path):
    data = make_masked(tmp_path / "data")
    (data / "classes.txt").write_text("background\napple\nplum\n")
    flags = {"exp_dir": tmp_path / "run", "data_path": data, "model": "mini4", "max_steps": 1, "bs": 4}
    assert "val_iou_plum" in diptych.segment(**flags).scores
    for _ in range(2):
        diptych.predict(data_path=data / "images", init_weight=tmp_path / "run", out=tmp_path / "out")
    assert (tmp_path / "out/classes.csv").read_text() == "value,name\n0,background\n1,apple\n2,plum\n"
    for path in data.glob("masks/*"):
        Image.open(path).transpose(Image.FLIP_LEFT_RIGHT).save(path)
    with pytest.raises(diptych.UserError, match="some masks were edited"):
        diptych.segment(**flags)


def test_a_mixed_view_shows_each_image_where_its_mask_says(tmp_path):
    source = open_data([str(make_masked(tmp_path / "masked", 4))]).all
    legend, window = survey_masks([source], None)
    partners = Partners(open_data([str(make_images(tmp_path / "pool", 3, size=70))]).all, PixelFormat(3, None))
    maker = MixedViewMaker(
        resolved(views="crop", jitter_p=0, grey_p=0, blur_p=0).views, (16, 20), legend, window, partners, 0
    )
    images, indices = [np.dstack([source.read(i), legend.read(source, i, window)]) for i in range(4)], np.arange(4)
    mixed, partner, masks = maker(images, indices, 0, 0)
    own, own_masks = super(MixedViewMaker, maker).__call__(images, indices, 0, 0)
    is_partner = masks == UNLABELLED
    assert all(0.2 < one.mean() < 0.8 for one in is_partner) and (masks == own_masks)[~is_partner].all()
    np.testing.assert_array_equal(mixed, np.where(is_partner[..., None], partner, own))
    assert (maker(images, indices, 0, 1)[1] != partner).any()


def test_the_teacher_fills_only_the_unlabelled_pixels_of_which_it_is_sure():
    teacher = torch.tensor([[0.0, 0.0, 0.0, 0.0], [9.0, 9.0, 9.0, 0.1], [0.0, 0.0, 0.0, 0.0]])[None, :, None]
    assert with_answers(torch.tensor([[[0, 255, UNLABELLED, UNLABELLED]]]), teacher).tolist() == [[[0, 255, 1, 255]]]


def with_an_early_pool():
    pool_rules.POOL_FROM_EPOCH = pool_rules.POOL_FROM_STEP = 0


def test_with_a_pool_it_resumes_on_other_ranks_and_never_sees_what_is_scored(tmp_path):
    pool, masked = make_masked(tmp_path / "pool", 7, seed=1) / "images", make_masked(tmp_path / "masked", 8)
    shutil.copy(make_masked(tmp_path / "val", 3, seed=2) / "images/000.png", pool / "scored.png")
    (pool / "broken.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(50))
    flags = ("segment", "--data_path", pool, "--labels", masked, "--eval_path", tmp_path / "val", "--model", "mini4")
    flags += ("--max_steps", 12, "--bn_group_size", 2, "--precision", "fp64", "--log_every", 1)
    run = partial(run_main, before=with_an_early_pool)
    output = run(*flags, "--exp_dir", tmp_path / "whole").output
    assert "1 more show what is scored" in output and "learned from after step 6" in output
    run(*flags, "--exp_dir", tmp_path / "cut", "--stop_after_steps", 8, ranks=2)
    run("segment", "--exp_dir", tmp_path / "cut", "--accum_steps", 2, "--dataloader_workers", 1)
    assert_same_run(tmp_path / "whole", tmp_path / "cut", 1e-7)


def test_the_commands_of_its_page_learn_from_few_masks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_masked(tmp_path / "masked", 10)
    make_masked(tmp_path, 6, mask_name="truth/{}.png", seed=1)
    small = "--model mini8 --stem small --max_steps 60 --precision fp32"
    page = (ROOT / "docs/masks.md").read_text().replace("--init_weight timm:resnet18.a1_in1k", small)
    assert [main(shlex.split(line)) for line in re.findall(r"^diptych (.*)", page, re.MULTILINE)] == [0, 0, 0]
    found, truth, image, overlay = (
        np.array(Image.open(name), int)
        for name in ("found/000.png.png", "truth/000.png", "images/000.png", "found_overlays/000.png.png")
    )
    assert (found == truth).mean() > 0.9
    tints = [(overlay - 0.55 * image)[found == number] for number in range(3)]
    assert max(np.ptp(tint, axis=0).max() for tint in tints) < 1.01  # one tint for each class, to the rounding
    assert len({tuple(tint[0].round()) for tint in tints}) == 3
