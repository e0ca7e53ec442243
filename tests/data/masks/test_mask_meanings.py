"""What the values of masks mean, what is refused as ambiguous, and the flags that settle it."""

import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from mask_layouts import (
    COLOURS,
    NAMED,
    NAMES,
    SHAPE,
    draw_scene,
    draw_scenes,
    either,
    encode,
    file_for_each_class,
    geotiff,
    grey,
    one_file,
    turned_photo,
    white,
    write_tree,
)
from PIL import Image
from scipy import ndimage
from trees import as_folder

from diptych.configs.errors import UserError
from diptych.data.decoding.formats import Unreadable
from diptych.data.masks.legend import VOID, Legend
from diptych.data.masks.survey import survey_masks
from diptych.data.sources import cache
from diptych.data.sources.opening import open_data

RELEASE = Path(__file__).parents[2] / "fixtures/d9fa6f7"
SCENES = draw_scenes(0)
DRAWN = np.stack([classes for _, classes in SCENES.values()])


def read(path, void=None, exclude=(), **flags):
    """The legend, and all class maps."""
    source = open_data([path], exclude=exclude).all
    legend, size = survey_masks([source], void, **flags)
    return legend, np.stack([legend.read(source, index, size) for index in range(len(source))])


def write(path, layout, scenes=SCENES):
    return as_folder(write_tree(layout, scenes), path)


def cells(least, most, count=12):
    rng = np.random.default_rng(1)
    return {f"w{number:02}": draw_scene(rng, [1], least, most) for number in range(count)}


def numbered(classes):
    return ndimage.label(classes)[0]


@pytest.mark.parametrize(
    "to_bytes",
    [
        lambda classes: encode(numbered(classes).astype(np.uint16)),
        lambda classes: encode(numbered(classes).astype(np.uint8), palette=np.arange(60)),
        lambda classes: encode((numbered(classes) + (classes > 0) * classes.sum()).astype(np.uint16)),
        lambda classes: encode(
            np.random.default_rng(classes.sum()).integers(1, 256, (13, 3), "u1")[numbered(classes)] * classes[..., None]
        ),
    ],
)
def test_numbered_objects_are_one_class(to_bytes, tmp_path):
    scenes = cells(4, 10)
    legend, found = read(write(tmp_path, one_file(to_bytes), scenes))
    assert legend.names == ["background", "object"]
    np.testing.assert_array_equal(found, [classes for _, classes in scenes.values()])


def test_objects_are_told_from_classes_of_one_piece_and_a_few_alike_ones_need_the_flag(tmp_path):
    rng = np.random.default_rng(2)
    organs = {f"{n:02}": draw_scene(rng, [1, 2][: 1 + n % 2], 1, 1) for n in range(12)}
    assert read(write(tmp_path / "organs", one_file(encode), organs))[0].names == ["0", "1", "2"]
    few = write(tmp_path / "few", one_file(lambda classes: encode(numbered(classes).astype("u1"))), cells(1, 3))
    with pytest.raises(UserError, match="--mask_values objects"):
        read(few)
    assert [len(read(few, mask_values=meaning)[0].names) for meaning in ("objects", "classes")] == [2, 4]


def test_more_objects_than_there_can_be_classes_are_read_however_small(tmp_path):
    mask = np.zeros(SHAPE, np.uint16)
    mask[::3, ::3] = np.arange(1, 541).reshape(20, 27)
    for dtype in (np.uint16, np.uint8):
        numbers = (mask * (mask <= np.iinfo(dtype).max)).astype(dtype)
        _, found = read(write(tmp_path / dtype.__name__, one_file(lambda _, numbers=numbers: encode(numbers))))
        assert (found == (numbers > 0)).all()


@pytest.mark.parametrize(
    ("dtype", "no_data"), [("i2", -100), ("u2", 65535), ("f4", np.nan), ("u1", 99), ("f4", -3.4e38)]
)
def test_the_no_data_value_is_void(dtype, no_data, tmp_path, caplog):
    is_missing = np.arange(SHAPE[1]) < 20
    data = write(
        tmp_path,
        one_file(lambda c: geotiff(np.where(is_missing, no_data, c.astype(int)).astype(dtype), no_data), "tif"),
    )
    for void in (None, str(no_data) if isinstance(no_data, int) else "none"):
        np.testing.assert_array_equal(read(data, void)[1], np.where(is_missing, VOID, DRAWN))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def two_people(name, image, classes):
    masks = {"masks/anna": classes > 0, "masks/ben": np.roll(classes > 0, 1, axis=1)}
    return {f"images/{name}.png": encode(image)} | {f"{k}/{name}.png": encode(white(v)) for k, v in masks.items()}


def two_schemes(name, image, classes):
    masks = {"parts": classes, "material": grey(0, 2, 1)(classes)}
    return {f"{name}.png": encode(image)} | {f"{name}_{kind}.png": encode(mask) for kind, mask in masks.items()}


def featureless(name, image, classes):
    return turned_photo(3, is_stored=True)(name, np.full_like(image, 90), classes)


def rimmed(classes):
    return encode(np.asarray(Image.fromarray(classes[::2, ::2]).resize(SHAPE[::-1], Image.Resampling.BILINEAR)))


@pytest.mark.parametrize(
    ("layout", "cause", "way_out", "classes"),
    [
        (two_people, "not parts of one.*--exclude", {"exclude": ["ben"]}, 2),
        (two_schemes, "p00_material.png and p00_parts.png", {"exclude": ["*_material.png"]}, 3),
        (featureless, "EXIF.*--mask_orientation stored", {"mask_orientation": "stored"}, 3),
        (one_file(lambda c: geotiff(c.astype("i2"), 0), "tif"), "no-data tag is 0", {"void": "none"}, 3),
        (either(one_file(encode), one_file(lambda c: encode(grey(0, 100, 200)(c)))), "in two ways", None, None),
        (one_file(rimmed), "nearest neighbour", {"mask_values": "classes"}, None),
        (one_file(lambda c: encode(grey(0, 12, 255)(c), "JPEG"), "jpg"), "is a JPEG", None, None),
        (either(one_file(encode), one_file(lambda c: encode(white(c > 0)))),
         "only 0 and 255.*--void 255", {"mask_values": "objects"}, 2),
    ],
)  # fmt: skip
def test_what_is_ambiguous_is_refused_with_a_way_out_that_works(layout, cause, way_out, classes, tmp_path):
    with pytest.raises(UserError, match=cause):
        read(write(tmp_path, layout))
    found = way_out and read(tmp_path, **way_out)[1]
    if classes:
        np.testing.assert_array_equal(found, DRAWN if classes == 3 else DRAWN > 0)


def test_thin_classes_and_void_beside_ones_stay_as_they_are(tmp_path):
    lines = np.zeros(SHAPE, np.uint8)
    lines[::12], lines[3::12], lines[6::12], lines[9::12] = 60, 120, 180, 255
    legend, _ = read(write(tmp_path / "lines", one_file(lambda _: encode(lines))))
    assert legend.codes == [0, 60, 120, 180, 255]
    legend, found = read(write(tmp_path / "void", one_file(lambda c: encode(grey(0, 1, 255)(c)))))
    np.testing.assert_array_equal(found, grey(0, 1, VOID)(DRAWN))


def test_a_smaller_class_covers_the_one_that_it_lies_in(tmp_path):
    def layout(name, image, classes):
        masks = {"cell": ndimage.binary_dilation(classes, iterations=3), "a_nucleus": classes > 0}
        return {f"{name}.png": encode(image)} | {f"{name}_{k}.png": encode(white(v)) for k, v in masks.items()}

    legend, found = read(write(tmp_path, layout))
    assert legend.names == ["background", "a nucleus", "cell"]
    np.testing.assert_array_equal(found == 1, DRAWN > 0)


@pytest.mark.parametrize("layout", ["labelme's folders", "Label Studio", "CVAT"])
def test_void_takes_the_name_of_a_class(layout, tmp_path):
    data = write(tmp_path, NAMED[layout])
    for void, classes in (("Apple", (0, VOID, 1)), ("background", (VOID, 0, 1))):
        legend, found = read(data, void)
        assert legend.names == [name for name in NAMES if name != void.lower()]
        np.testing.assert_array_equal(found, grey(*classes)(DRAWN))


def test_a_class_that_is_called_void_is_void(tmp_path):
    table = "name,r,g,b\nSky,0,160,0\nVoid,0,0,0\nRoad,200,0,0\n"
    data = write(tmp_path, one_file(lambda c: encode(COLOURS[c]), class_dict__csv=table))
    np.testing.assert_array_equal(read(data)[1], grey(VOID, 0, 1)(DRAWN))
    assert read(data, "none")[0].names == ["Void", "Sky", "Road"]


def test_new_masks_are_read_by_the_names_of_their_classes(tmp_path):
    legend, _ = read(write(tmp_path / "learned", NAMED["classes.txt"]))
    swapped = one_file(lambda c: encode(grey(0, 2, 1)(c)), classes__txt="background\nLeaf\napple")
    source = open_data([write(tmp_path / "new", swapped)]).all
    np.testing.assert_array_equal(legend.read(source, 0, SHAPE), DRAWN[0])
    (tmp_path / "new/classes.txt").write_text("background\nleaf\npear")
    with pytest.raises(Unreadable, match="the class 'pear'"):
        legend.read(open_data([tmp_path / "new"]).all, 0, SHAPE)


def test_an_edited_list_of_classes_is_noticed_in_spite_of_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CACHE_FROM", 1)
    monkeypatch.setattr(cache, "SETTLING_NS", 0)
    assert read(write(tmp_path, NAMED["classes.txt"]))[0].names == NAMES
    (tmp_path / "classes.txt").write_text("背景\n苹果\n叶\n", "gbk")
    with pytest.raises(UserError, match=r"classes\.txt: it is not in UTF-8"):
        read(tmp_path)


@pytest.mark.parametrize(("file", "has_labels"), [("list.csv", False), ("list.csv", True), ("metadata.csv", False)])
def test_the_rows_of_a_list_join_their_masks(file, has_labels, tmp_path):
    tree = write_tree(file_for_each_class("i/{name}.png", "m/{name}_{label}{number}.png", each_object=True), SCENES)
    rows = [(f"i/{mask[2:5]}.png", mask, NAMES[int(mask[6])]) for mask in tree if mask.startswith("m/")]
    lines = [",".join(row[: 2 + has_labels]) for row in [("file_name", "mask", "label"), *rows]]
    as_folder(tree | {file: "\n".join(lines).encode()}, tmp_path)
    legend, found = read(
        tmp_path / file if file == "list.csv" else tmp_path, mask_values=None if has_labels else "objects"
    )
    np.testing.assert_array_equal(found, DRAWN if has_labels else DRAWN > 0)
    assert legend.names == NAMES or not has_labels


def test_a_list_may_have_a_column_of_masks_for_each_class(tmp_path):
    tree = write_tree(file_for_each_class("i/{name}.png", "{title}/{name}.png"), SCENES)
    rows = [[f"{folder}/{name}.png" for folder in ("i", "apple", "leaf")] for name in SCENES]
    lines = ["image,apple_mask,leaf_mask", *(",".join(file * (file in tree) for file in row) for row in rows)]
    legend, found = read(as_folder(tree | {"list.csv": "\n".join(lines).encode()}, tmp_path) / "list.csv")
    assert legend.names == NAMES and (found == DRAWN).all()


def test_a_mask_whose_image_is_missing_is_not_joined_to_another(tmp_path):
    image, classes = SCENES["p00"]
    tree = {f"images/{name}.png": encode(image) for name in ("1", "1_1")}
    tree |= {f"masks/{name}.png": encode(classes) for name in ("1", "1_1", "1_2")}
    assert open_data([as_folder(tree, tmp_path)]).all.mask_name(0) == "masks/1.png"


def test_the_legend_of_an_earlier_release_reads_and_writes_as_it_did():
    stored = torch.load(RELEASE / "segment/last.pth", weights_only=True)["extras"]["legend"]
    legend, source = Legend(**stored), open_data([RELEASE / "masked"]).all
    for index in range(len(source)):
        mask = Image.open(RELEASE / "masked" / source.mask_name(index))
        written = legend.to_image(legend.read(source, index, source.read(index).shape))
        assert (written.mode, written.tobytes()) == (mask.mode, mask.tobytes())
    assert legend.names == list(map(str, stored["codes"]))
