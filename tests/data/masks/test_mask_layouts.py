"""The same masks give the same class maps in every layout that is read, in folders, archives and packed copies."""

import dataclasses

import numpy as np
import pytest
from mask_layouts import BLURRED, NAMED, NAMES, ONE_CLASS, UNNAMED, draw_scenes, encode, write_tree
from trees import as_folder, tar_bytes, zip_bytes

import diptych
from diptych.data.masks.legend import Legend
from diptych.data.masks.survey import survey_masks
from diptych.data.sources.opening import open_data

LAYOUTS = NAMED | UNNAMED | BLURRED | ONE_CLASS


def assert_read_as_drawn(path, scenes, layout):
    """The images are told apart by their pixels, since each layout names them in its own way."""
    source = open_data([path]).all
    assert len(source) == len(scenes) and source.has_mask().all() and not source.classes
    legend, size = survey_masks([source], None)
    legend = Legend(**dataclasses.asdict(legend))
    assert len(legend.names) == (2 if layout in ONE_CLASS else 3)
    assert legend.names == NAMES or layout not in NAMED
    for index in range(len(source)):
        image = source.read(index).astype(int)
        _, drawn = min(scenes.values(), key=lambda scene: np.abs(scene[0] - image).mean())
        wrong = legend.read(source, index, size) != (drawn > 0 if layout in ONE_CLASS else drawn)
        assert wrong.mean() <= (0.004 if layout in BLURRED else 0), source.name(index)
    return legend


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_masks_that_were_drawn(layout, tmp_path):
    seed = list(LAYOUTS).index(layout)
    scenes = draw_scenes(seed)
    assert_read_as_drawn(as_folder(write_tree(LAYOUTS[layout], scenes), tmp_path / "folder"), scenes, layout)

    scenes = draw_scenes(seed + 101)
    name, to_bytes = [("x.tar", tar_bytes), ("x.zip", zip_bytes)][seed % 2]
    as_folder({name: to_bytes(write_tree(LAYOUTS[layout], scenes))}, tmp_path)
    assert_read_as_drawn(tmp_path / name, scenes, layout)


@pytest.mark.parametrize(
    "layout", ["labelme's folders", "CVAT", "Label Studio", "16 bits", "EXIF 6, as stored", "colours as JPEG", "BUSI"]
)
def test_a_packed_copy_and_predicted_masks_are_read_as_the_originals(layout, tmp_path):
    scenes = draw_scenes(0)
    data = as_folder(write_tree(LAYOUTS[layout], scenes), tmp_path / "data")
    legend = assert_read_as_drawn(data, scenes, layout)
    diptych.pack(data_path=data, out=tmp_path / "packed", dataloader_workers=0)
    packed = assert_read_as_drawn(tmp_path / "packed", scenes, layout)
    assert (packed.codes, packed.names) == (legend.codes, legend.names)

    source, packed_source = (open_data([path]).all for path in (data, tmp_path / "packed"))
    written = {"masks/classes.csv": legend.to_class_list().encode()}
    for index in range(len(source)):
        classes = legend.read(source, index, source.read(index).shape)
        np.testing.assert_array_equal(legend.read(packed_source, index, classes.shape), classes)
        image = legend.to_image(classes)
        assert packed.to_image(classes).convert("RGB") == image.convert("RGB")
        written[f"images/{index}.png"] = encode(source.read(index))
        written[f"masks/{index}.png.png"] = encode(np.asarray(image), palette=image.getpalette())
    assert assert_read_as_drawn(as_folder(written, tmp_path / "written"), scenes, layout).names == legend.names
