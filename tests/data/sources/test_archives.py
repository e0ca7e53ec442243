"""Tar, zip and Parquet: what their names say, what they may hold, and how they are read."""

import itertools
import sys
import time
import zipfile

import numpy as np
import pytest
from trees import as_folder, make_tree, mask, meaning, parquet_bytes, photo, summary, tar_bytes, zip_bytes

from diptych.configs.errors import UserError
from diptych.data import order
from diptych.data.decoding.decode import decode
from diptych.data.decoding.formats import Unreadable
from diptych.data.loader import make_loader
from diptych.data.pixels import PixelFormat
from diptych.data.sources import stores
from diptych.data.sources.containers.archives import MAX_NESTING
from diptych.data.sources.opening import open_data
from diptych.data.views.maker import EvalTransform

FLAT, CLASSES = make_tree("#.jpg"), make_tree("{a,b}/#.jpg")
LABELLED = FLAT | {f"{number}.cls": b"%d" % (number % 2) for number in range(3)}
MASKS = make_tree("", "#.png")


def tars(names, tree):
    return {f"{name}.tar": tar_bytes(tree) for name in names.split()}


BUNDLES = {
    "numbered shards": (tars("shard-000 shard-001", FLAT), (6, 0, "", 0)),
    "shards with class folders": (tars("one two", CLASSES), (12, 0, "a b", 0)),
    "a test shard": (tars("x-train-0 x-train-1 x-validation-0 x-test-0", LABELLED), (6, 3, "0 1", 0)),
    "test in place of val": (tars("x-train-0 x-test-0", FLAT), (3, 3, "", 0)),
    "a word that all names share": (tars("test-train-0 test-val-0", FLAT), (3, 3, "", 0)),
    "shards in split folders": (tars("train/0 train/1 val/0", LABELLED), (6, 3, "0 1", 0)),
    "an archive for each class": (tars("car ship train", FLAT), (9, 0, "car ship train", 0)),
    "a tar of tars": (
        {"img_train.tar": tar_bytes(tars("n01 n02", FLAT)), "img_val.tar": tar_bytes(FLAT)},
        (6, 3, "n01 n02", 0),
    ),
    "and a cover picture": ({"x.tar": tar_bytes(tars("y", CLASSES) | {"c.png": photo("c.png")})}, (7, 0, "a b", 0)),
    "a tar of shards": ({"all.tar": tar_bytes(tars("part-0 part-1", FLAT))}, (6, 0, "", 0)),
    "zips in a tar": ({"all.tar": tar_bytes({"a.zip": zip_bytes(FLAT), "b.zip": zip_bytes(FLAT)})}, (6, 0, "a b", 0)),
    "masks in an archive of their own": ({"images.zip": zip_bytes(FLAT), "masks.zip": zip_bytes(MASKS)}, (3, 0, "", 3)),
    "masks in each shard": (tars("0 1", FLAT | MASKS), (6, 0, "", 6)),
    "a zip for each split": (
        {f"{split}.zip": zip_bytes(make_tree(f"{split}/{{a,b}}/#.jpg")) for split in ("train", "val")},
        (6, 6, "a b", 0),
    ),
    "subsets in Parquet": ({f"{name}/train-0.parquet": parquet_bytes(FLAT) for name in "xy"}, (6, 0, "", 0)),
    "a preview beside a zip": ({"x.zip": zip_bytes(CLASSES), "cover.png": photo("cover.png")}, (6, 0, "a b", 0)),
    "the zip beside its contents": ({"x.zip": zip_bytes(CLASSES)} | CLASSES, (6, 0, "a b", 0)),
}


@pytest.mark.parametrize("name", BUNDLES)
def test_a_folder_of_archives_is_understood(name, tmp_path):
    files, expected = BUNDLES[name]
    splits = open_data([as_folder(files, tmp_path)])
    assert summary(splits) == expected
    assert all(splits.all.read(index).shape == (12, 12, 3) for index in range(len(splits.all)))


def nested(depth):
    return tar_bytes(FLAT if depth == 1 else {"inner.tar": nested(depth - 1)})


def encrypted():
    content = bytearray(zip_bytes(FLAT))
    content[content.index(b"PK\1\2") + 8] |= 1
    return bytes(content)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.tar", nested(200), f"nested over the limit of {MAX_NESTING}"),
        ("x.tar", tar_bytes({"a.tgz": tar_bytes(FLAT, "w:gz")}), "x.tar/a.tgz is compressed"),
        ("x.zip", zip_bytes({"a.zip": zip_bytes(FLAT)}), "x.zip/a.zip is compressed inside"),
        ("x.tar.xz", tar_bytes(FLAT, "w:xz"), "Decompress it first"),
        ("x.zip", encrypted(), "is encrypted"),
        ("x.zip", zip_bytes(FLAT)[:-30], "x.zip is damaged or cut short"),
        ("x.parquet", b"PAR1 and no more", "x.parquet is damaged"),
    ],
    ids=range(7),
)
def test_an_archive_that_cannot_be_read_is_refused_at_once_with_the_cause(name, content, message, tmp_path):
    started = time.process_time()
    with pytest.raises(UserError, match=message):
        open_data([as_folder({name: content}, tmp_path) / name])
    assert time.process_time() - started < 1


def test_archives_may_be_nested_up_to_the_limit(tmp_path):
    assert len(open_data([as_folder({"x.tar": nested(MAX_NESTING)}, tmp_path)]).all) == 3


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_is_read_in_the_order_of_its_folder_and_a_changed_byte_is_noticed(method, tmp_path):
    tree = dict(reversed(make_tree("a/{z,é}.png a/in/0.png a-b/0.png __MACOSX/a/._z.png").items()))
    path = as_folder({"x.zip": zip_bytes(tree, method)}, tmp_path) / "x.zip"
    splits = open_data([path])
    assert list(meaning(splits)) == list(meaning(open_data([as_folder(tree, tmp_path / "plain")])))
    assert np.array_equal(splits.all.read(0), decode(tree["a/z.png"]))
    content = bytearray(path.read_bytes())
    content[splits.all.column("offsets")[0] + 100] ^= 1
    path.write_bytes(content)
    with pytest.raises(Unreadable, match="zip"):
        splits.all.read(0)


def test_a_repository_of_the_hub_gives_its_class_names_and_splits(tmp_path):
    files = {
        f"data/{split}-0000{number}-of-00002.parquet": parquet_bytes(FLAT, ["dog", "cat"], label=labels)
        for split, labels in {"train": [0, 1, 1], "validation": [1, 0, -1], "test": [-1] * 3}.items()
        for number in range(2)
    }
    splits = open_data([as_folder(files | {"README.md": b"#", "teaser.png": photo("x.png")}, tmp_path)])
    assert summary(splits) == (6, 6, "cat dog", 0)
    assert [label for _, label, _ in meaning(splits).values()][3:9] == ["dog", "cat", "cat", "cat", "dog", None]


def test_parquet_columns_give_masks_groups_and_other_labels(tmp_path):
    import pyarrow.parquet

    def pictures(make):
        return [{"bytes": make(f"{number}.png"), "path": None} for number in range(3)]

    columns = {"annotation": pictures(mask), "img": pictures(photo), "site": list("xxy"), "grade": [1, 2, 1]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "x.parquet")
    splits = open_data([tmp_path], label_column="grade", group_column="site")
    assert summary(splits) == (3, 0, "1 2", 3)
    assert splits.all.groups[0] == splits.all.groups[1] != splits.all.groups[2]
    assert list(meaning(splits)) == ["000000", "000001", "000002"]
    assert np.array_equal(splits.all.read(2), decode(photo("2.png")))
    [(store, row)] = splits.all.locate_masks(2)
    assert store.head(row, 1000) == mask("2.png")
    with pytest.raises(UserError, match="Did you mean 'grade'"):
        open_data([tmp_path], label_column="grad")


def test_without_pyarrow_the_message_names_its_install_command(tmp_path, monkeypatch):
    as_folder({"x.parquet": parquet_bytes(FLAT), "teaser.png": photo("x.png")}, tmp_path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    for path in (tmp_path / "x.parquet", tmp_path):
        with pytest.raises(UserError, match="pip install pyarrow"):
            open_data([path])


def test_a_shuffled_epoch_reads_each_row_group_once_and_resumes_exactly(tmp_path, monkeypatch):
    tree = {f"{number}.png": photo(f"{number}.png") for number in range(96)}
    source = open_data([as_folder({"x.parquet": parquet_bytes(tree, group_rows=4)}, tmp_path)]).train
    window = int(source.blocks()[1][:4].sum())
    monkeypatch.setattr(order, "WINDOW_BYTES", window)
    groups_read, read_block = [], stores.read_block
    monkeypatch.setattr(stores, "read_block", lambda *place: groups_read.append(place[1]) or read_block(*place))

    def visit(batches, **options):
        loader = make_loader(source, PixelFormat(3, None), EvalTransform((8, 8)), batch_size=8, train=True, **options)
        seen = [batch.indices.tolist() for batch in itertools.islice(loader, batches)]
        loader.close()
        return seen

    first = visit(12)
    assert sorted(groups_read) == list(range(24))
    assert sorted(itertools.chain(*first)) == list(range(96))
    assert all(len({index // 4 for index in batch}) > 2 for batch in first)
    both = visit(24)
    assert both[:12] == first != both[12:]
    assert visit(10, consumed=56, workers=1) == both[7:17]
