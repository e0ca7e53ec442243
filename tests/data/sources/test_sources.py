"""Folders, lists, shards and packed copies: which images they hold, under which names and labels."""

import io
import os
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import tifffile

from conftest import ROOT, make_images, refused, run_main
from diptych.configs.errors import UserError
from diptych.data.decoding import tiles
from diptych.data.progress import progress_bar
from diptych.data.sources import cache
from diptych.data.sources import opening as sources
from diptych.data.sources.fingerprint import describe_changes, fingerprint
from diptych.data.sources.opening import open_data

CLEAN = {"a/000.png": "a", "a/001.png": "a", "b/000.png": "b", "b/001.png": "b"}
ROWS = [("path", "label"), *CLEAN.items()]


def listing(source):
    return {source.name(i): source.classes[n] if n >= 0 else None for i, n in enumerate(source.labels)}


def table(rows=ROWS, separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def write_shards(folder, out, count=3):
    """WebDataset's layout: each image beside its KEY.cls."""
    out.mkdir(exist_ok=True)
    files = sorted(folder.rglob("*.png"))
    for number in range(count):
        with tarfile.open(out / f"shard-{number:03}.tar", "w") as tar:
            for file in files[number::count]:
                key = f"{file.parent.name}{file.stem}"
                tar.add(file, f"{key}.png")
                label = tarfile.TarInfo(f"{key}.cls")
                label.size = len(file.parent.name)
                tar.addfile(label, io.BytesIO(file.parent.name.encode()))
    return out


@pytest.fixture
def folder(tmp_path):
    return make_images(tmp_path / "data", 2)


def test_clutter_is_ignored_odd_names_are_read_and_other_formats_are_named(folder):
    image = folder / "a/000.png"
    for name in ("a/._000.png", ".DS_Store", "a/Thumbs.db", ".ipynb_checkpoints/x.png", "__MACOSX/a/x.png"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(image, folder / name)
    odd = {"a/png inside.JPEG": "a", "b/größe 日本.JPG": "b", "b/no_suffix": "b"}
    for name in odd:
        shutil.copy(image, folder / name)
    (folder / "a/phone.AVIF").write_bytes(b"\0\0\0\x18ftypavif")
    (folder / "b/scan").write_bytes(b"\0\0\0\x0cJXL ")
    splits = open_data([folder])
    assert listing(splits.all) == CLEAN | odd
    assert dict(splits.unsupported) == {"a/phone.AVIF": "AVIF is not supported", "b/scan": "JPEG XL is not supported"}
    for index, name in enumerate(listing(splits.all)):
        assert np.array_equal(splits.all.read(index), splits.all.read(0)) == (name in (*odd, "a/000.png"))


def test_links_and_loops_give_each_image_once(folder, tmp_path):
    (folder / "a/loop").symlink_to(folder)
    (folder / "a/self").symlink_to("self")
    (folder / "b/again.png").symlink_to(folder / "b/000.png")
    (folder / "c").symlink_to(make_images(tmp_path / "elsewhere", 1, classes=()))
    assert listing(open_data([folder]).all) == CLEAN | {"c/000.png": "c"}


def test_a_loop_does_not_turn_a_class_called_train_into_a_split(tmp_path):
    make_images(tmp_path, 1, classes=("train", "truck"))
    (tmp_path / "train/loop").symlink_to(tmp_path)
    assert listing(open_data([tmp_path]).all) == {"train/000.png": "train", "truck/000.png": "truck"}


@pytest.mark.parametrize("inner", ["", "wrapper", "train", "wrapper/train"])
@pytest.mark.parametrize("classes", ["", "abc"])
def test_a_scan_lists_each_folder_once(inner, classes, tmp_path, monkeypatch):
    make_images(tmp_path / inner, 2, classes=classes)
    folders = [tmp_path, *(path for path in tmp_path.rglob("*") if path.is_dir())]
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(Path(path)) or scandir(path))
    assert len(open_data([tmp_path]).all) == 2 * max(1, len(classes))
    assert sorted(listed) == sorted(folders)


def test_a_large_folder_keeps_each_name_with_its_size_in_one_order_for_any_spelling_of_accents(tmp_path):
    names = [*(f"{number:04}.png" for number in range(1100)), "f.png", "e\u0301a.png", "éb.png", "e\u0301c.png"]
    for size in np.random.default_rng(0).permutation(len(names)):
        (tmp_path / names[size]).write_bytes(bytes(int(size)))
    source = open_data([tmp_path]).all
    assert list(listing(source)) == names and source.column("sizes").tolist() == list(range(len(names)))


def test_classes_are_matched_by_name_across_splits_and_paths(tmp_path):
    make_images(tmp_path / "one/train", 1, classes="abc")
    make_images(tmp_path / "one/val", 1, classes="c")
    make_images(tmp_path / "two", 1, classes="bd")
    splits = open_data([tmp_path / "one", tmp_path / "two"])
    assert listing(splits.val) == {"one/val/c/000.png": "c"}
    assert list(listing(splits.train).values()) == list("abcbd")


def test_a_flat_folder_has_no_labels(tmp_path):
    assert listing(open_data([make_images(tmp_path, 2, classes=())]).all) == {"000.png": None, "001.png": None}


VARIANTS = {
    "clean": table().encode(),
    "bom and crlf": table(end="\r\n").encode("utf-8-sig"),
    "cr": table(end="\r").encode(),
    "semicolons": table(separator=";").encode(),
    "tabs": table(separator="\t").encode(),
    "spaces, no header": table(ROWS[1:], "  ").encode(),
    "title and blank rows": ("Étiquettes 2026\n\n" + table(end="\n,\n")).encode(),
    "backslashes": table().replace("/", "\\").encode(),
    "letter case": table([("Path", " LABEL"), *ROWS[1:]]).encode(),
    "quotes": table([(f'"{a}"', f' "{b}"') for a, b in ROWS]).encode(),
    "pandas' index first": table([(str(n - 1) if n else "", b, a) for n, (a, b) in enumerate(ROWS)]).encode(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_of_a_label_table_give_the_clean_result(variant, folder):
    (folder / "labels.csv").write_bytes(VARIANTS[variant])
    assert listing(open_data([folder / "labels.csv"]).all) == CLEAN


def test_a_flag_picks_the_label_column(folder):
    path = folder / "labels.csv"
    path.write_text(table([("file", "site", "grade"), *((a, b, a[4]) for a, b in CLEAN.items())]))
    assert open_data([path]).all.classes == []
    for column in ("Grade", "3"):
        assert list(listing(open_data([path], label_column=column).all).values()) == list("0101")
    with pytest.raises(UserError, match="grade"):
        open_data([path], label_column="grad")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table([*ROWS, ("a/000.png", "b")]), "line 2 and 'b' on line 6"),
        (table([("nowhere/x.png", "a")]), "cannot find the listed images"),
        (table([*ROWS[:2], ("a/001.png", '"a'), *ROWS[3:]]), "quotation mark"),
        ("id,label\n9,a\n", "names no image files"),
        ("id,label\nx,0\ny,1\nz,1\n", "only its labels happen to fit"),
    ],
)
def test_a_table_that_cannot_be_understood_is_refused_with_the_cause(text, message, folder):
    (folder / "labels.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        open_data([folder / "labels.csv"])


def test_shards_are_read_in_place_and_a_cut_one_keeps_its_whole_images(folder, tmp_path, caplog):
    shards = write_shards(folder, tmp_path / "shards", 1)
    plain, source = open_data([folder]).all, open_data([shards / "shard-{000..000}.tar"]).all
    assert list(listing(source).values()) == list(CLEAN.values())
    assert all(np.array_equal(source.read(i), plain.read(i)) for i in range(4))
    os.truncate(shards / "shard-000.tar", source.column("offsets")[3] - 100)
    assert len(open_data([shards]).all) == 3 and "cut short" in caplog.text
    assert os.listdir(shards) == ["shard-000.tar"]


def test_the_cached_index_serves_until_the_folder_changes(folder, monkeypatch):
    monkeypatch.setattr(cache, "CACHE_FROM", 1)
    monkeypatch.setattr(cache, "SETTLING_NS", 0)
    open_data([folder])
    with monkeypatch.context() as patch:
        patch.setattr(sources, "scan", lambda *_: pytest.fail("scanned again"))
        assert listing(open_data([folder]).all) == CLEAN
    shutil.copy(folder / "a/000.png", folder / "b/new.png")
    assert listing(open_data([folder]).all) == CLEAN | {"b/new.png": "b"}


def test_changes_are_told_by_name_and_a_moved_copy_is_no_change(folder, tmp_path):
    before = fingerprint(open_data([folder]).all)
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert describe_changes(before, open_data([copy]).all) is None
    (copy / "a/000.png").rename(copy / "b/moved.png")
    shutil.copy(copy / "b/000.png", copy / "b/001.png")
    told = describe_changes(before, open_data([copy]).all)
    assert told == "1 added (b/moved.png); 1 removed (a/000.png); 1 modified (b/001.png)"


def test_pack_keeps_names_labels_and_splits_and_shrinks(images, tmp_path):
    run_main("pack", "--data_path", images, "--out", tmp_path / "packed", "--pack_size", 8)
    plain, packed = open_data([images]), open_data([tmp_path / "packed"])
    assert listing(packed.train) == listing(plain.train) and listing(packed.val) == listing(plain.val)
    np.testing.assert_allclose(packed.all.read(5), plain.all.read(5).reshape(8, 2, 8, 2, 3).mean((1, 3)), atol=0.51)
    assert "data folder" in refused("pack", "--data_path", images, "--out", images / "packed")
    os.truncate(tmp_path / "packed/pixels.diptych", 100)
    with pytest.raises(UserError, match="incomplete"):
        open_data([tmp_path / "packed"])


def treat_as_slides():
    tiles.WHOLE_VALUES = 0


@pytest.mark.parametrize("before", [None, treat_as_slides])
@pytest.mark.parametrize("layout", [{}, {"tile": (16, 16), "compression": "zlib"}])
def test_pack_cuts_a_deep_scene_into_tiles(layout, before, tmp_path):
    scene = np.random.default_rng(0).integers(4096, size=(40, 50, 5), dtype=np.uint16)
    (tmp_path / "in").mkdir()
    tifffile.imwrite(tmp_path / "in/scene.tif", scene, photometric="minisblack", planarconfig="contig", **layout)
    run_main("pack", "--data_path", tmp_path / "in", "--out", tmp_path / "out", "--tile", 24, before=before)
    source = open_data([tmp_path / "out"]).all
    corners = [(y, x) for y in (0, 16) for x in (0, 24, 26)]
    assert list(listing(source)) == [f"scene.tif/y{y}_x{x}" for y, x in corners]
    for index, (y, x) in enumerate(corners):
        np.testing.assert_array_equal(source.read(index), scene[y : y + 24, x : x + 24])


def test_a_packed_copy_of_format_1_still_opens(tmp_path):
    packed = open_data([ROOT / "tests/fixtures/packed_v1"]).all
    plain = open_data([make_images(tmp_path, 2)]).all
    assert listing(packed) == CLEAN and all(np.array_equal(packed.read(i), plain.read(i)) for i in range(4))


@pytest.mark.parametrize(
    ("total", "line"),
    [(None, r"Reading: 3,000 images \[00:06\]\n"), (9000, r"Reading: 3,000 of 9,000 images, 00:1\d left\n")],
)
def test_progress_in_a_log_is_plain_lines_after_the_first_seconds(total, line, capsys):
    with progress_bar("Around it"), progress_bar("Reading", total) as progress:
        progress.update(1000)
        assert not capsys.readouterr().err
        progress.start_t -= 6
        progress.last_print_t -= 6
        progress.update(2000)
    assert re.fullmatch(line, capsys.readouterr().err)
