"""`check` shows masks, `pack` keeps them, and both read an image from a file for each band."""

import json

import numpy as np
import pytest
import tifffile
from mask_layouts import NAMED, NAMES, SHAPE, draw_scenes, encode, one_file, write_tree
from PIL import Image
from trees import as_folder, tar_bytes

import diptych
from diptych.configs.errors import UserError
from diptych.data.masks.survey import survey_masks
from diptych.data.sources.opening import open_data

SCENES = draw_scenes(0)
DRAWN = np.stack([classes for _, classes in SCENES.values()])


def test_check_gives_the_classes_and_shows_the_masks_on_their_images(tmp_path):
    data = as_folder(write_tree(NAMED["labelme's folders"], SCENES), tmp_path / "data")
    diptych.check(data_path=data, out=tmp_path / "out", dataloader_workers=0)
    classes = json.loads((tmp_path / "out/report.json").read_text())["masks"]["classes"]
    assert list(classes) == NAMES and [entry["images"] for entry in classes.values()] == [9, 6, 6]
    shares = [entry["share"] for entry in classes.values()]
    assert shares == pytest.approx(np.bincount(DRAWN.ravel()) / DRAWN.size, abs=1e-5)

    sheet = np.asarray(Image.open(tmp_path / "out/masks.png")).astype(float)
    tints = (sheet[170:338, :224] - 0.55 * sheet[:168, :224]) / 0.45
    colours = np.array([list(bytes.fromhex(entry["colour"][1:])) for entry in classes.values()])
    assert np.abs(tints - colours[np.asarray(Image.fromarray(DRAWN[0]).resize((224, 168), 0))]).max() < 3


def test_masks_that_cannot_be_used_stop_pack_with_a_way_out(tmp_path):
    data = as_folder(write_tree(one_file(lambda classes: encode(classes[::2, ::2])), SCENES), tmp_path / "data")
    with pytest.raises(UserError, match=r"is 40 x 30.*To pack the images alone"):
        diptych.pack(data_path=data, out=tmp_path / "packed")
    assert diptych.pack(data_path=data, out=tmp_path / "packed", exclude=["masks"], dataloader_workers=0).images == 9


def test_pack_keeps_masks_labels_groups_and_splits_and_segment_learns_from_the_copy(tmp_path):
    tree = write_tree(NAMED["classes.txt"], SCENES)
    rows = ["image,mask,label,split,patient_id"]
    for number, name in enumerate(SCENES):
        mask, split = f"masks/{name}.png" * (number != 1), ("train", "train", "val", "val", "test")[number // 2]
        rows.append(f"images/{name}.png,{mask},{'ab'[number % 2]},{split},{number}")
    del tree["masks/p01.png"]
    data = as_folder(tree | {"list.csv": "\n".join(rows).encode()}, tmp_path / "data") / "list.csv"
    original = open_data([data])

    diptych.pack(data_path=data, out=tmp_path / "small", pack_size=20, dataloader_workers=0)
    packed = open_data([tmp_path / "small"])
    for facts in (lambda s: s.sides(), lambda s: s.all.labels, lambda s: s.all.groups, lambda s: s.all.has_mask()):
        np.testing.assert_array_equal(facts(packed), facts(original))
    legend, size = survey_masks([packed.all], None)
    assert legend.names == NAMES and size == (20, 27)
    np.testing.assert_array_equal(legend.read(packed.all, 2, size), Image.fromarray(DRAWN[2]).resize((27, 20), 0))

    diptych.pack(data_path=data, out=tmp_path / "tiles", tile=32, dataloader_workers=0)
    tiles = open_data([tmp_path / "tiles"], include=["p03*"]).all
    assert tiles.name(4) == "images/p03.png/y28_x32" and len(tiles) == 6
    np.testing.assert_array_equal(legend.read(tiles, 4, (32, 32)), DRAWN[3, 28:, 32:64])

    run = diptych.segment(
        exp_dir=tmp_path / "run", data_path=tmp_path / "tiles", model="mini4", max_steps=2, dataloader_workers=0
    )
    assert "val_iou_apple" in run.scores


@pytest.mark.parametrize("archive", [False, True])
def test_a_file_for_each_band_gives_one_image_with_its_bands_in_order(archive, tmp_path):
    bands = np.random.default_rng(0).integers(4000, size=(3, *SHAPE, 4), dtype=np.uint16)
    bands[..., 3] = 1234
    for number, image in enumerate(bands):
        (tmp_path / f"data/p{number}").mkdir(parents=True)
        for band, name in enumerate(("B02", "B08", "B8A", "B11")):
            step = 2 if name == "B11" else 1  # as Sentinel-2 has coarser bands
            tifffile.imwrite(tmp_path / f"data/p{number}/p{number}_{name}.tif", image[::step, ::step, band])
    data = tmp_path / "data"
    if archive:
        tree = {str(path.relative_to(data)): path.read_bytes() for path in data.rglob("*.tif")}
        data = as_folder({"x.tar": tar_bytes(dict(sorted(tree.items())))}, tmp_path / "archive") / "x.tar"
    diptych.pack(data_path=data, out=tmp_path / "packed", dataloader_workers=0)
    for path in (data, tmp_path / "packed"):
        source = open_data([path]).all
        np.testing.assert_array_equal([source.read(index) for index in range(len(source))], bands)
    assert open_data([data], include=["*B08*"]).all.read(0).shape == (*SHAPE, 1)
    assert len(open_data([data], include=["*", "*B08*"]).all) == 12
