"""Several labels an image, and a number: telling them from classes, and reading them in every form."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from trees import as_folder, make_tree, tar_bytes

import diptych
from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.data.sources.fingerprint import describe_changes, fingerprint
from diptych.data.sources.opening import open_data
from diptych.data.sources.values.kinds import tell_kind
from diptych.data.sources.values.numbers import read_numbers
from diptych.data.targets import read_classes, read_labels, target_kind

PICTURE = make_tree("0.png")["0.png"]
NAN = np.nan


def write(folder, header, *rows, name="list.csv"):
    """A row is an image's number and its cells."""
    text = "".join("{}.png,{}\n".format(*row.split(",", 1)) for row in rows)
    pictures = {f"{row.partition(',')[0]}.png": PICTURE for row in rows}
    return as_folder(pictures | {name: f"path,{header}\n{text}".encode()}, folder) / name


def column(folder, header, cells, **options):
    return write(folder, header, *(f'{number},"{cell}"' for number, cell in enumerate(cells)), **options)


def table_of(source):
    """By image, what is known of it."""
    return {
        source.name(index).rpartition("/")[2]: {
            name: value for name, value in zip(source.targets.names, values_k.tolist()) if not np.isnan(value)
        }
        for index, values_k in enumerate(source.targets.values_nk)
    }


def settings(*paths, **flags):
    return DataSettings(data_path=tuple(map(str, paths)), **flags)


@pytest.mark.parametrize(
    ("header", "cells", "kind"),
    [
        ("label", [*range(10)] * 3, "class"),
        ("label", [*range(1000)], "class"),
        ("", [*range(0, 900, 9)] * 12, "class"),
        ("target", [0, 1, 2] * 9, "class"),
        ("class_id", [*range(20, 90, 3)], "class"),
        ("label", ["0.0", "0.33", "0.67", "1.0"] * 9, "class"),
        ("grade", [0, 1] * 9, "class"),
        ("label", ["tench, Tinca tinca", "red fox", "grey fox", "n01440764"], "class"),
        ("label", ["red car", "red van", "blue car", "blue van", "grey car", "grey van"], "class"),
        ("target", np.random.default_rng(0).uniform(0, 30, 60).round(4), "number"),
        ("age", [20, 21, 34, 34, 47], "number"),
        ("Weight (kg)", ["1,5", "2", "2,25"], "number"),
        ("cell_count", [0, 1, 2, 3] * 9, "number"),
        ("severity", [*range(5)] * 9, "open"),
        ("label", [*range(20, 48)] * 2, "open"),
        ("cells", np.random.default_rng(0).poisson(6, 400), "open"),
        ("label", ["a|b", "c", "a"], "labels"),
        ("label", ["0 16", "0", "16", "3"], "labels"),
        ("labels", ["1,2", "1", "3"], "open"),
        ("label", ["orange", "juice", "orange juice"], "open"),
        ("label", ["cat", "dog"] * 60 + ["cat|dog"], "open"),
    ],
)
def test_the_kind_of_target_is_told_where_it_is_plain(header, cells, kind):
    values, counts = np.unique([str(cell) for cell in cells], return_counts=True)
    found = tell_kind(dict(zip(values.tolist(), counts.tolist())), header)
    assert ("open" if found.doubt else found.target) == kind


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ("1.5 -2 +.5 1e-3 \u22124 1.250", [1.5, -2, 0.5, 0.001, -4, 1.25]),
        ("1,5 2 1,250 1.234,5", [1.5, 2, 1.25, 1234.5]),
        ("1,250 2.5 1,234,567.5 1'000", [1250, 2.5, 1234567.5, 1000]),
        ("12kg 3.5\xa0kg 7 500g", [12, 3.5, 7, NAN]),
        ("1,250 980", [NAN, 980]),
        ("1.250 2,5", [NAN, 2.5]),
        ("<5 3-4 inf 1e99 1.2.3 mild 2024-01-02 1/3 1", [NAN] * 8 + [1]),
    ],
)
def test_numbers_are_read_as_written_and_never_guessed(cells, values):
    found, problems = read_numbers(cells.split(" "))
    np.testing.assert_array_equal(found, values)
    assert list(problems) == np.flatnonzero(np.isnan(values)).tolist()


def in_every_form(folder, has_nk, names):
    """Pairs of a path and its flags."""
    lists = [[name for name, has in zip(names, own) if has] for own in has_nk]
    flags = [dict(zip(names, own.tolist())) for own in has_nk]
    for number, joined in enumerate(["|".join, "; ".join, ", ".join, str]):
        yield column(folder, "tags", [joined(own) or "none" for own in lists], name=f"joined{number}.csv"), {}
    yield column(folder, "tags", [" ".join(own) or "None" for own in lists], name="blanks.csv"), {"target": "labels"}
    rows = [f"{number},{name}" for number, own in enumerate(lists) for name in own or ["none"]]
    yield write(folder, "label", *sorted(rows, key=lambda row: row[-1]), name="rows.csv"), {}
    yield write(folder / "hub", "label", *rows, name="metadata.csv").parent, {}
    rows = [f"{number},{name},{has}" for number, own in enumerate(flags) for name, has in own.items()]
    yield write(folder, "label,confidence", *rows, name="presence.csv"), {"target": "labels"}
    rows = [",".join(map(str, [number, *own])) for number, own in enumerate(has_nk)]
    yield write(folder, ",".join(names), *rows, name="columns.csv"), {}
    more = write(folder, ",".join([*names, "sex"]), *(f"{row},1" for row in rows), name="more.csv")
    yield more, {"label_column": names}
    rows = [",".join([str(number), *(own or ["none"])]) for number, own in enumerate(lists)]
    yield write(folder, "first,second,third", *rows, name="names.csv"), {"label_column": ["first", "second", "third"]}
    records = [{"file": f"{number}.png", "labels": own} for number, own in enumerate(lists)]
    yield as_folder({"a.jsonl": "\n".join(map(json.dumps, records)).encode()}, folder) / "a.jsonl", {}

    pictures = [{"bytes": PICTURE, "path": f"{number}.png"} for number in range(len(lists))]
    for name, columns in {"lists": {"labels": lists}, "flags": dict(zip(names, has_nk.T))}.items():
        pyarrow.parquet.write_table(pyarrow.table({"image": pictures, **columns}), folder / f"{name}.parquet")
        yield folder / f"{name}.parquet", {}
    members = {f"{number}.png": PICTURE for number in range(len(lists))}
    members |= {f"{n}.json": json.dumps({"labels": lists[n], **flags[n]}).encode() for n in range(len(lists))}
    shard = as_folder({"a.tar": tar_bytes(members)}, folder) / "a.tar"
    yield from [(shard, {}), (shard, {"label_column": names})]


@pytest.mark.parametrize("seed", range(2))
def test_the_same_labels_in_every_form_are_the_same_data(seed, tmp_path):
    names = ["miner", "phoma", "rust"]
    has_nk = np.random.default_rng(seed).integers(2, size=(24, 3))
    expected = {f"{number}.png": dict(zip(names, own.tolist())) for number, own in enumerate(has_nk)}
    for path, flags in in_every_form(tmp_path, has_nk, names):
        source = open_data([path], **flags).all
        assert table_of(source) == expected and source.classes == [], path


def test_an_empty_cell_is_unknown_and_not_zero(tmp_path):
    flags = write(tmp_path, "a,b", "0,1,1", "1,,0", "2,0,NA", "3,,")
    assert list(table_of(open_data([flags]).all).values()) == [{"a": 1, "b": 1}, {"b": 0}, {"a": 0}, {}]
    joined = column(tmp_path, "label", ["a|Bb", "", "none", "bb"])
    assert list(table_of(open_data([joined]).all).values()) == [
        {"a": 1, "Bb": 1},
        {},
        {"a": 0, "Bb": 0},
        {"a": 0, "Bb": 1},
    ]
    named = write(tmp_path, "colour,shape", "0,red,round", "1,blue,", "2,red,flat")
    assert table_of(open_data([named], label_column=["colour", "shape"]).all)["1.png"] == {"blue": 1, "red": 0}
    numbers = column(tmp_path, "age", ["3", "", "0", "12"])
    assert list(table_of(open_data([numbers]).all).values()) == [{"age": 3}, {}, {"age": 0}, {"age": 12}]
    with pytest.raises(UserError, match="No image is known to lack the label 'a': an empty cell is unknown"):
        read_labels(settings(write(tmp_path, "a,b", "0,x,x", "1,,x", "2,x,")))


def test_two_lists_add_up_what_they_know_and_are_refused_where_they_differ(tmp_path):
    first, second = (write(tmp_path, name, "0,1", "1,0", name=f"{name}.csv") for name in "ab")
    assert table_of(open_data([first, second], target="labels").all)["1.png"] == {"a": 0, "b": 0}
    with pytest.raises(UserError, match=r"a.csv and .*c.csv differ on 'a' for .*1.png"):
        open_data([first, write(tmp_path, "a", "1,1", name="c.csv")], target="labels")


def test_scored_images_get_the_labels_of_the_training_images(tmp_path, caplog):
    learned = column(tmp_path / "a", "tags", ["rust miner", "rust", "miner", "none"])
    scored = column(tmp_path / "b", "tags", ["Miner rust", "mould"])
    val = read_labels(settings(learned, eval_path=str(scored))).val
    assert val.targets.names == ["miner", "rust"] and val.targets.values_nk.tolist() == [[1, 1], [0, 0]]
    assert "not learned, nor scored: ['mould']" in caplog.text


@pytest.mark.parametrize(
    ("header", "rows", "flags", "message"),
    [
        ("severity", "0,0 1,1 2,2", {}, "'severity' holds 3 different numbers.*--target number.*--target class"),
        ("label", "0,a 0,b 1,a 2,b", {}, "'a' on line 2 and 'b' on line 3.*--target labels"),
        ("label", "0,a 0,a 1,a 1,b 2,a 2,b 3,b 3,a", {}, "--target labels"),  # two people's answers
        ("label,present", "0,a,1 0,b,0 1,a,0 1,b,1 2,a,1 2,b,1", {}, "--target labels"),
        ("a,b", "0,1,1 0,1,0", {}, "One row gives 0.png the label 'b', and another denies it"),
        ("a,b", "0,1,1 1,-1,0", {"label_column": ("a", "b")}, "row 3 has '-1' under 'a', and not 0 or 1"),
        ("a,b", "0,1,1", {"label_column": ("a", "b"), "target": "number"}, "A model learns one number"),
        ("a,b", "0,1,1", {"label_column": ("a", "b"), "target": "class"}, "a 1 under both"),
        ("age", "0,3 1,4 2,old", {"target": "number"}, "2.png has 'old', which is no number"),
        ("age", "0,3 1,3", {"target": "number"}, "Every labelled image has the number 3"),
        ("age,sex", "0,3,m 1,4,f", {"target": "number"}, "name the column or columns with --label_column"),
        ("age", "0,3 1,4 2,5", {"labels_per_class": 1}, "--labels_per_class needs classes"),
    ],
)
def test_what_is_open_or_wrong_is_refused_with_the_way_out(header, rows, flags, message, tmp_path):
    with pytest.raises(UserError, match=message):
        diptych.linear(data_path=write(tmp_path, header, *rows.split()), init_weight="pixels", **flags)


def test_target_settles_the_kind_and_what_needs_classes_says_so(tmp_path):
    ages = column(tmp_path, "age", [3, 4, 5])
    assert target_kind(settings(ages)) == target_kind(settings(tmp_path, labels=(str(ages),))) == "number"
    with pytest.raises(UserError, match=r"needs a class for each image, and these have a number.*--target class"):
        read_classes(settings(ages))
    assert read_classes(settings(ages, target="class")).train.classes == ["3", "4", "5"]
    one_hot = write(tmp_path, "a,b", "0,1,0", "1,0,1", name="hot.csv")
    assert open_data([one_hot], label_column=["a", "b"]).all.classes == ["a", "b"]
    folders = as_folder(make_tree("{20,35}/0.png"), tmp_path / "folders")
    assert open_data([folders], target="number").all.targets.values_nk.tolist() == [[20], [35]]


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("a,b,split", ["0,1,1,train", "1,,0,train", "2,0,1,val", "3,,,test"]),
        ("tags,split", ['0,"a, b|c",train', "1,none,train", "2,c,val", "3,d,test"]),
        ("weight,split", ["0,1.125,train", "1,,train", "2,1e-7,val", "3,-20.5,test"]),
    ],
)
def test_pack_keeps_the_targets_and_check_describes_them(header, rows, tmp_path):
    path = write(tmp_path / "data", header, *rows)
    before = open_data([path]).all
    after = open_data([diptych.pack(data_path=path, out=tmp_path / "packed", dataloader_workers=0).path]).all
    assert table_of(after) == table_of(before) and table_of(before)["2.png"]
    report = diptych.check(data_path=tmp_path / "packed", out=tmp_path / "check", dataloader_workers=0).report
    expected = {
        "a,b,split": {"a": {"yes": 1, "no": 1, "unknown": 2}, "b": {"yes": 2, "no": 1, "unknown": 1}},
        "tags,split": {
            name: {"yes": yes, "no": 4 - yes, "unknown": 0} for name, yes in [("a, b", 1), ("c", 2), ("d", 1)]
        },
        "weight,split": {"name": "weight", "distinct": 3, "least": -20.5, "median": 1e-7, "most": 1.125},
    }
    assert report[report["target"]] == expected[header]


def test_captions_and_the_names_of_folders_are_no_targets(tmp_path):
    captions = column(tmp_path / "a", "about", [f"a cat {n}|some cat {n}" for n in range(6)], name="metadata.csv")
    assert open_data([captions.parent]).all.targets is None
    assert open_data([as_folder(make_tree("{x,y}/0.png"), tmp_path / "b")], target="number").all.targets is None


def test_a_packed_copy_leaves_open_what_its_list_did(tmp_path):
    diptych.pack(data_path=column(tmp_path / "a", "grade", [0, 1, 2]), out=tmp_path / "b", dataloader_workers=0)
    with pytest.raises(UserError, match="'grade' holds 3 different numbers"):
        target_kind(settings(tmp_path / "b"))


def test_a_changed_number_is_a_change_of_the_data(tmp_path):
    record = fingerprint(open_data([column(tmp_path, "age", [3, 4, 5])]).all)
    assert describe_changes(record, open_data([column(tmp_path, "age", [3, 4, 5])]).all) is None
    assert describe_changes(record, open_data([column(tmp_path, "age", [3, 9, 5])]).all) == "1 relabelled (1.png)"
