"""A test split, and splits of other names: never trained on, and yet among all the images."""

from collections import Counter

import pytest
from trees import as_every_kind, as_folder, make_tree, meaning, parquet_bytes, summary, tar_bytes

from conftest import run_main
from diptych.data.sources.fingerprint import fingerprint
from diptych.data.sources.opening import open_data

FLAT = make_tree("#.jpg")


def sides_of(splits):
    return {name: side for name, (side, _, _) in meaning(splits).items()}


@pytest.mark.parametrize(
    ("names", "sides"),
    [
        ("train val test", "train val test"),
        ("train test", "train val"),
        ("train dev test holdout", "train val test unused"),
        ("train validation dev ood", "train val unused unused"),
        ("train val test test_ood", "train val test unused"),
    ],
)
def test_each_split_has_its_role_in_every_kind_of_source(names, sides, tmp_path):
    roles = dict(zip(names.split(), sides.split()))
    tree = make_tree(" ".join(f"{name}/{{a,b}}/0.png" for name in roles))
    paths = {kind: [path] for kind, path in as_every_kind(tree, tmp_path).items()}
    own = {name: {path: tree[path] for path in tree if path.startswith(f"{name}/")} for name in roles}
    lists = {f"{name}.csv": "".join(f"{path},{path[-7]}\n" for path in own[name]).encode() for name in roles}
    paths["a list each"] = [as_folder(lists, tmp_path / "listed") / name for name in lists]
    shards = {f"{name}-00000-of-00001.parquet": parquet_bytes(own[name], label=["a", "b"]) for name in roles}
    paths["Parquet shards"] = [as_folder(shards, tmp_path / "hub/data").parent]
    paths["tars"] = [as_folder({f"{name}.tar": tar_bytes(own[name]) for name in roles}, tmp_path / "tars")]
    for kind, given in paths.items():
        found = [(name.split("/")[-3], *about[:2]) for name, about in meaning(open_data(given)).items()]
        assert sorted(found) == sorted((*role, label) for role in roles.items() for label in "ab"), kind


@pytest.mark.parametrize("pattern", ["data/{}-00000-of-00001-4f2a.parquet", "default/{}/0000.parquet"])
def test_a_parquet_split_of_any_name_is_not_trained_on_unless_asked(pattern, tmp_path):
    as_folder({pattern.format(name): parquet_bytes(FLAT) for name in ("train", "shifted")}, tmp_path)
    splits = open_data([tmp_path])
    assert (len(splits.train), splits.val, len(splits.all)) == (3, None, 6) and "train" in splits.train.name(0)
    assert len(open_data([tmp_path], include=["*", "*shifted*"]).train) == 6
    assert len(open_data([tmp_path / pattern.format("shifted")]).train) == 3


def test_a_test_split_changes_nothing_about_train(tmp_path):
    before = open_data([as_folder(make_tree("{train,val}/{a,c}/#.png"), tmp_path)])
    after = open_data([as_folder(make_tree("test/{a,b,c}/0.png extra/images/0.png"), tmp_path)])
    assert fingerprint(after.train) == fingerprint(before.train) and summary(after) == summary(before)
    assert after.test.labels.tolist() == [0, -1, 1]


def test_a_packed_copy_keeps_the_splits_and_the_groups(tmp_path):
    sides = ["test", "train", "spare", "val", "train"]
    rows = "".join(f"{number}.png,{side},{'ab'[number % 2]},p{number // 2}\n" for number, side in enumerate(sides))
    as_folder(make_tree("{0,1,2,3,4}.png") | {"a.csv": f"path,split,label,patient\n{rows}".encode()}, tmp_path / "d")
    run_main("pack", "--data_path", tmp_path / "d/a.csv", "--out", tmp_path / "packed", "--dataloader_workers", 0)
    plain, packed = open_data([tmp_path / "d/a.csv"]), open_data([tmp_path / "packed"])
    assert Counter(sides_of(packed).values()) == {"train": 2, "val": 1, "test": 1, "unused": 1}
    assert meaning(packed) == meaning(plain) and packed.all.groups.tolist() == plain.all.groups.tolist()


def test_a_list_named_test_is_held_out_beside_one_of_any_other_name(tmp_path):
    lists = {"labels.csv": b"0.png,a\n1.png,b\n2.png,a\n", "test.csv": b"3.png,a\n4.png,b\n"}
    as_folder(make_tree("{0,1,2,3,4}.png") | lists, tmp_path / "d")
    splits = open_data([tmp_path / "d" / name for name in lists])
    assert (len(splits.train), len(splits.val)) == (3, 2)


@pytest.mark.parametrize(("ending", "content"), [("json", '{{"split": "{}"}}'), ("split", "{}\n")])
def test_a_webdatasets_split_field_holds_its_samples_out(ending, content, tmp_path):
    sides = ["train", "Test", "validation", "train", "spare"]
    fields = {f"{number}.{ending}": content.format(side).encode() for number, side in enumerate(sides)}
    splits = open_data([as_folder({"0.tar": tar_bytes(make_tree("{0,1,2,3,4}.png") | fields)}, tmp_path)])
    assert [side for _, side in sorted(sides_of(splits).items())] == ["train", "test", "val", "train", "unused"]
