"""Reading boxes as tools export them, packing them, and their training views."""

import io
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from box_files import (
    COLOURS,
    coco_content,
    make_scenes,
    voc_text,
    write,
    write_coco,
    write_images,
    write_voc,
    write_yolo,
    yolo_text,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import diptych
from conftest import resolved
from diptych.configs.sections import DataSettings
from diptych.data.boxes.opening import open_with_boxes, problems_of
from diptych.data.boxes.stored import CROWD, DIFFICULT, PLAIN, STEPS, boxes_of
from diptych.data.loader import make_loader
from diptych.data.pixels import PixelFormat
from diptych.data.targets import read_boxes
from diptych.data.views.with_boxes import BoxViewMaker, Framing

SCENES, OTHERS = make_scenes(6), make_scenes(3, seed=1)
FIRST = next(iter(SCENES))


def data(*paths, **flags):
    return DataSettings(data_path=tuple(map(str, paths)), **flags)


def contents(source):
    """By stem, the boxes of each image that has known ones."""
    known = {Path(source.name(index)).stem: boxes_of(source, index) for index in range(len(source))}
    return {
        stem: [(name, *corners) for name, corners in zip(boxes.names, boxes.corners_n4.tolist())]
        for stem, boxes in known.items()
        if boxes
    }


def expected(scenes):
    return {stem: boxes for stem, (_, boxes) in scenes.items()}


def read(*paths, **flags):
    return contents(open_with_boxes(data(*paths, **flags)).all)


@st.composite
def scenes_and_classes(draw):
    classes = draw(st.permutations(["cat", "no", "007", "red blood cell", "猫"]))
    scenes = {}
    for stem in draw(st.sets(st.sampled_from(["a", "b.1", "b.2", "c d", "é", "12"]), min_size=1, max_size=4)):
        height, width = draw(st.integers(2, 3000)), draw(st.integers(2, 40))
        height, width = draw(st.permutations([height, width]))

        def span(side):
            return st.integers(0, side - 2).flatmap(lambda at: st.tuples(st.just(at), st.integers(at + 2, side)))

        spans = draw(st.lists(st.tuples(st.sampled_from(classes), span(width), span(height)), max_size=4, unique=True))
        scenes[stem] = np.zeros((height, width), np.uint8), [(name, x[0], y[0], x[1], y[1]) for name, x, y in spans]
    return scenes, classes


@settings(max_examples=40, deadline=None, derandomize=True)
@given(scenes_and_classes())
def test_the_same_boxes_in_the_three_formats_give_the_same_data_set(drawn):
    scenes, classes = drawn
    with tempfile.TemporaryDirectory() as top:
        folders = [
            write_coco(Path(top, "a"), scenes, classes=classes),
            write_yolo(Path(top, "b"), scenes, classes=classes[::-1]),
            write_voc(Path(top, "c"), scenes),
        ]
        sources = [read_boxes(data(folder)).train for folder in folders]
    assert [contents(source) for source in sources] == [expected(scenes)] * 3
    assert len({source.column("box_checksums").tobytes() for source in sources}) == 1
    assert not any(map(problems_of, sources))


def darknet(folder):
    for scenes, split in ((SCENES, "train"), (OTHERS, "valid")):
        write_yolo(folder, scenes, "obj_data", "obj_data", names="obj.names")
        write(folder / f"{split}.txt", "".join(f"data/obj_data/{stem}.png\r\n" for stem in scenes))


def yolo_by_yaml(folder):
    write_yolo(folder, SCENES, "images/monday", "labels/monday")
    write_yolo(folder, OTHERS, "images/friday", "labels/friday")
    write(
        folder / "data.yaml", "path: /a/b\ntrain: [../set/images/monday]\nval: images/friday\nnames: {0: red, 1: blue}"
    )


def voc_by_lists(folder, splits=("train", "val")):
    for scenes, split in zip((SCENES, OTHERS), splits):
        write_voc(folder, scenes)
        write(folder / f"ImageSets/Main/{split}.txt", "\n".join(scenes))
    write(folder / "ImageSets/Main/red_train.txt", f"{next(iter(OTHERS))}  1")


def by_split(writer, *patterns, names=("train", "val"), **options):
    def make(folder):
        for scenes, split in zip((SCENES, OTHERS), names):
            writer(folder, scenes, *(pattern.format(split) for pattern in patterns), **options)

    return make


LAYOUTS = {
    "coco": by_split(write_coco, "{}2017", "annotations/instances_{}2017.json"),
    "coco from roboflow": by_split(write_coco, "{}", "{}/_annotations.coco.json", names=("train", "valid")),
    "coco in one folder": by_split(write_coco, "images", "{}.json", prefix="C:\\data\\images\\"),
    "yolo": by_split(write_yolo, "images/{}", "labels/{}"),
    "yolo from roboflow": by_split(write_yolo, "{}/images", "{}/labels", names=("train", "test")),
    "darknet": darknet,
    "yolo by its yaml": yolo_by_yaml,
    "voc": voc_by_lists,
    "voc with trainval": lambda folder: voc_by_lists(folder, ("trainval", "test")),
    "voc beside its images": by_split(write_voc, "{}", "{}"),
    "voc in one folder": by_split(write_voc, "{}", "xmls"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_its_boxes_and_splits_as_a_folder_a_zip_and_a_packed_copy(layout, tmp_path):
    LAYOUTS[layout](tmp_path / "set")
    archive = shutil.make_archive(tmp_path / "export", "zip", tmp_path / "set")
    packed = diptych.pack(data_path=tmp_path / "set", out=tmp_path / "packed", dataloader_workers=0).path
    for path in (tmp_path / "set", archive, packed):
        splits = read_boxes(data(path))
        assert (contents(splits.train), contents(splits.val)) == (expected(SCENES), expected(OTHERS))


def test_a_part_of_a_data_set_finds_its_boxes_and_a_stranger_does_not(tmp_path):
    for name in ("coco", "yolo from roboflow", "voc"):
        LAYOUTS[name](tmp_path / name)
    write(tmp_path / "few.txt", "".join(f"voc/JPEGImages/{stem}.png\n" for stem in OTHERS))
    parts = ("coco/val2017", "coco/annotations/instances_val2017.json", "yolo from roboflow/test/images", "few.txt")
    assert [read(tmp_path / part) for part in parts] == [expected(OTHERS)] * 4
    assert read(tmp_path / "yolo from roboflow/data.yaml") == expected(SCENES | OTHERS)
    for folder in ("coco/new", "yolo from roboflow/test/new_images", "voc/new"):  # with the same names
        write_images(tmp_path / folder, OTHERS)
        assert read(tmp_path / folder) == {}


def test_images_of_the_same_name_in_two_splits_keep_their_own_boxes(tmp_path):
    renamed = dict(zip(SCENES, OTHERS.values()))
    write_coco(tmp_path, SCENES, "train", "annotations/train.json")
    write_coco(tmp_path, renamed, "val", "annotations/val.json")
    splits = read_boxes(data(tmp_path))
    assert (contents(splits.train), contents(splits.val)) == (expected(SCENES), expected(renamed))


def test_only_an_image_that_is_known_to_show_nothing_is_a_negative(tmp_path, caplog):
    write_yolo(tmp_path / "yolo", SCENES)
    write_images(tmp_path / "yolo/images", OTHERS)
    assert read(tmp_path / "yolo") == expected(SCENES) | {stem: [] for stem in OTHERS}
    write_images(tmp_path / "yolo/images", make_scenes(9, seed=2))  # now most have no file
    write_images(write_voc(tmp_path / "voc", SCENES) / "JPEGImages", OTHERS)
    write_images(write_coco(tmp_path / "coco", SCENES) / "images", OTHERS)
    assert [read(tmp_path / name) for name in ("yolo", "voc", "coco")] == [expected(SCENES)] * 3
    assert "taken to be unlabelled" in caplog.text


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("labels/{}.txt", "0 0.5 0.5 0.2", "4 numbers on line 1"),
        ("labels/{}.txt", "0 20 10 8 8", "shares of the image's sides"),
        ("labels/{}.txt", "0 .5 .5 .2 .2\n2 .5 .5 .2 .2", "class 2 on line 2"),
        ("labels/{}.txt", "red 0.5 0.5 0.2 0.2", "other than numbers"),
        ("labels/{}.txt", b"\xff\xd8\xff", "not UTF-8"),
        ("labels/{}.txt", bytes(40), "other than numbers"),
        ("labels/{}.txt", "0 0.5 0.5 0 0.2", "no other box"),
        ("Annotations/{}.xml", "", "not valid XML"),
        ("Annotations/{}.xml", voc_text([("red", 1, 1, 9, 9)], (32, 48))[:-30], "not valid XML"),
        ("Annotations/{}.xml", voc_text([("red", 1, 1, 9, 9)], (32, 48)).replace("ymax", "y"), "no <bndbox>"),
        ("Annotations/{}.xml", voc_text([("red", 1, 1, 9, 9)], (100, 48)), "48x32 and the file states 48x100"),
        ("Annotations/{}.xml", '<!DOCTYPE a [<!ENTITY b "c">]><annotation>&b;</annotation>', "entities"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_and_never_taken_for_an_empty_one(file, content, cause, tmp_path, caplog):
    (write_yolo if "txt" in file else write_voc)(tmp_path, SCENES)
    write(tmp_path / file.format(FIRST), content)
    assert contents(read_boxes(data(tmp_path)).train).keys() == SCENES.keys() - {FIRST}
    assert file.format(FIRST) in caplog.text and cause in caplog.text
    for stem in list(SCENES)[:3]:
        write(tmp_path / file.format(stem), content)
    with pytest.raises(diptych.UserError, match="3 of 6 images"):
        read_boxes(data(tmp_path))


def test_files_on_which_many_images_depend_are_refused_when_they_are_damaged_or_disagree(tmp_path):
    whole = json.dumps(coco_content(SCENES))
    write_coco(tmp_path, SCENES)
    write(tmp_path / "annotations/copy.json", whole)
    assert read(tmp_path) == expected(SCENES)
    for content, cause in ((whole[:-50], "not valid JSON"), (whole.replace('"bbox": [', '"bbox": [1'), "different")):
        write(tmp_path / "annotations/copy.json", content)
        with pytest.raises(diptych.UserError, match=cause):
            read(tmp_path)
        assert read(tmp_path, exclude=("copy.json",)) == expected(SCENES)
    write_images(tmp_path / "captioned", SCENES)
    write(tmp_path / f"captioned/{FIRST}.txt", "2 rectangles on grey")
    with pytest.raises(diptych.UserError, match="None of the 6 images of --data_path has boxes"):
        read_boxes(data(tmp_path / "captioned"))


def test_check_names_the_boxes_that_cannot_be_right_and_shows_the_others(tmp_path):
    wrong = [(5, 5, 5, 9), (9, 9, 4, 12), (60, 1, 70, 9), (float("nan"), 1, 4, 4), SCENES[FIRST][1][0][1:]]
    boxes = [*SCENES[FIRST][1], *(("blue", *corners) for corners in wrong), ("red", 40, 20, 58, 32.5)]
    write_coco(tmp_path / "set", SCENES | {FIRST: (SCENES[FIRST][0], boxes)})
    assert read(tmp_path / "set")[FIRST] == [*SCENES[FIRST][1], ("red", 40, 20, 48, 32)]
    found = diptych.check(data_path=tmp_path / "set", out=tmp_path / "out", dataloader_workers=0).report["boxes"]
    causes = ("no area", "no area", "outside", "no number", "repeats", "clipped")
    assert len(found["problems"]) == 6 and found["classes"]["red"] == {"boxes": 7, "images": 6}
    for number, (problem, cause) in enumerate(zip(found["problems"], causes), 3):
        assert f"annotation {number} " in problem["problem"] and cause in problem["problem"]
    sheet = np.array(Image.open(tmp_path / "out/boxes.png")).astype(int)
    _, x1, y1, x2, y2 = np.array(SCENES[FIRST][1][0], object)
    outline = sheet[int(y2 * 400 / 48), int(x1 * 400 / 48) + 2 : int(x2 * 400 / 48) - 2]
    assert y1 < y2 and (outline == outline[0]).all()  # one colour, where the image is noisy


def test_other_ways_to_write_the_same_box(tmp_path):
    pixels, box = SCENES[FIRST][0], ("blue", 12, 8, 36, 24)
    row = yolo_text([box], pixels.shape, ["red", "blue"])
    files = {
        "polygon.txt": "1 0.25 0.25 0.75 0.3 0.5 0.75",
        "confidence.txt": f"{row.strip()} 0.93",
        "windows.txt": f"\ufeff{row.strip()}\r\n\r\n".replace(".", ",").replace(" ", "\t"),
        "powershell.txt": row.encode("utf-16"),
        "no size.xml": voc_text([box], (0, 0), "<difficult>1</difficult>"),
        "resized.xml": voc_text([("blue", 24, 16, 72, 48)], (64, 96)),
        "swapped.xml": voc_text([("Blue", *box[1:])], (48, 32)),
        "declared.xml": f'<?xml version="1.0" encoding="gbk"?><!--猫-->{voc_text([box], (32, 48))}'.encode("gbk"),
    }
    for name, content in files.items():
        write(tmp_path / name, content)
        Image.fromarray(pixels).save((tmp_path / name).with_suffix(".png"))
    write(tmp_path / "classes.txt", "red\nblue\n")
    source = open_with_boxes(data(tmp_path)).all
    assert contents(source) == {Path(name).stem: [box] for name in files}
    assert [boxes_of(source, index).kinds_n[0] for index in range(8)].count(DIFFICULT) == 1


def test_boxes_follow_a_photograph_that_an_exif_tag_turns(tmp_path):
    pixels, boxes = SCENES[FIRST]
    for orientation in range(1, 9):
        tags = Image.Exif()
        tags[0x0112] = orientation
        Image.fromarray(pixels).save(content := io.BytesIO(), "JPEG", quality=95, subsampling=0, exif=tags)
        write(tmp_path / f"{orientation}.jpg", content.getvalue())
        write(tmp_path / f"{orientation}.xml", voc_text(boxes, pixels.shape))
    source = read_boxes(data(tmp_path)).train
    assert len(source) == 8
    for index in range(8):
        for name, (x1, y1, x2, y2) in zip(
            boxes_of(source, index).names, boxes_of(source, index).corners_n4.astype(int)
        ):
            assert source.read(index)[y1:y2, x1:x2].mean((0, 1)) == pytest.approx(COLOURS[name], abs=15)


def test_pack_shrinks_boxes_with_their_images_and_refuses_to_cut_them(tmp_path):
    flags = {"data_path": write_coco(tmp_path / "set", SCENES), "out": tmp_path / "out", "dataloader_workers": 0}
    with pytest.raises(diptych.UserError, match="cut through the boxes"):
        diptych.pack(**flags, tile=16)
    halved = {stem: [(name, *np.divide(box, 2)) for name, *box in own] for stem, own in expected(SCENES).items()}
    assert read(diptych.pack(**flags, pack_size=16).path) == halved


@pytest.mark.parametrize(("window", "size"), [((64, 96), (64, 96)), ((64, 96), (32, 48)), ((24, 24), (48, 48))])
def test_a_views_boxes_lie_on_its_objects(window, size, tmp_path):
    source = read_boxes(data(write_yolo(tmp_path, make_scenes(8, shape=(64, 96), objects=5)))).train
    views = resolved(views="crop", jitter_p=0, grey_p=0, blur_p=0, rotate_p=1, crop=(0.4, 1)).views
    maker = BoxViewMaker(views, (40, 40), size, Framing(window, 13), sorted(COLOURS), [20, 20])
    loader, kinds = make_loader(source, PixelFormat(3, None), maker, batch_size=8, train=True), []
    for batch, _ in zip(loader, range(5)):
        for view, targets in zip(*(tensor.numpy() for tensor in batch.views)):
            is_object = np.abs(view[..., 0].astype(int) - view[..., 2]) > 90
            for *corners, label, kind in targets[targets[:, 5] >= 0]:
                x1, y1, x2, y2 = np.rint(np.divide(corners, STEPS)).astype(int)
                is_object[max(0, y1 - 1) : y2 + 1, max(0, x1 - 1) : x2 + 1] = False
                kinds.append(kind)
                if kind == PLAIN and min(x2 - x1, y2 - y1) > 3:
                    inside = view[y1 + 1 : y2 - 1, x1 + 1 : x2 - 1].mean((0, 1))
                    assert inside == pytest.approx(COLOURS[sorted(COLOURS)[label]], abs=25)
            assert not is_object.any()
    assert kinds.count(PLAIN) > 25 and CROWD in kinds


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.tuples(*[st.integers(1, 900)] * 2), st.tuples(*[st.integers(40, 200)] * 2), st.integers(1, 150), st.data())
def test_every_box_within_reach_lies_in_a_tile_that_keeps_it(shape, window, longest, drawn):
    framing = Framing(window, longest)
    assert framing.has_overview or framing.reach >= longest - 1e-9
    sides = [min(framing.reach - 1, side) for side in shape[::-1]]
    starts = np.array([drawn.draw(st.floats(0, side - own)) for side, own in zip(shape[::-1], sides)])
    near, far = np.hsplit(np.array(framing.tiles(shape)), 2)
    holds = ((near == 0) | (starts >= near + framing.rim)) & (
        (far == shape[::-1]) | (starts + sides <= far - framing.rim)
    )
    assert holds.all(1)[: -1 if framing.has_overview and len(near) > 1 else None].any()
