"""Lists as people keep them: in rounds, through a spreadsheet, in a workbook, with a column for each class."""

import csv
import io
import json
import os
import random

import openpyxl
import pytest
from trees import as_folder, make_tree, meaning, parquet_bytes, photo, summary, tar_bytes

from diptych.configs.errors import UserError
from diptych.data.sources.group_ids import group_id
from diptych.data.sources.opening import open_data
from diptych.data.sources.options import Options
from diptych.data.sources.scans.lists import list_table
from diptych.data.targets import with_classes

PIXELS = photo("x.png")


def read(tmp_path, photos, *lists, **options):
    """Each list is its name and its rows, set apart by spaces."""
    files = {name: "\n".join(rows).encode() for name, *rows in map(str.split, lists)}
    as_folder(make_tree(photos) | files, tmp_path)
    return open_data([tmp_path / name for name in files], **options)


def labels_of(splits):
    return {os.path.basename(name): label for name, (_, label, _) in meaning(splits).items()}


def workbook(sheets, merged=None):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    if merged:
        sheet.merge_cells(merged)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("first", "second", "classes"),
    [
        ("cat dog", "Cat DOG", "cat dog"),
        ("1 2", "1.0 2.0", "1 2"),
        ("7 10", "007 010", "007 010"),
        ("A b", "a b", "A a b"),
    ],
)
def test_two_lists_have_the_classes_that_one_would(first, second, classes, tmp_path):
    rows = [f"{number}.png,{label}" for number, label in enumerate(f"{first} {second}".split())]
    two = read(tmp_path, "{0,1,2,3}.png", f"a.csv {rows[0]} {rows[1]}", f"b.csv {rows[2]} {rows[3]}")
    assert two.all.classes == classes.split()
    assert meaning(two) == meaning(read(tmp_path, "", f"one.csv {' '.join(rows)}"))


def test_a_list_for_scoring_has_the_classes_of_the_list_for_learning(tmp_path):
    learned = read(tmp_path, "{0,1,2,3}.png", "a.csv 0.png,cat 1.png,7")
    found = with_classes(learned, read(tmp_path, "", "b.csv 2.png,Cat 3.png,007"))
    assert found.val.classes == ["7", "cat"] and found.val.labels.tolist() == found.train.labels.tolist() == [1, 0]


def test_codes_that_differ_in_their_zeros_stay_apart(tmp_path):
    assert read(tmp_path, "#.png", "a.csv 0.png,1 1.png,01 2.png,001").all.classes == ["001", "01", "1"]


def test_a_class_folder_with_a_capital_in_one_split_is_the_same_class(tmp_path):
    splits = open_data([as_folder(make_tree("train/{cat,dog}/0.png {val,test}/{Cat,dog}/0.png"), tmp_path)])
    assert splits.all.classes == ["cat", "dog"] and splits.all.labels.tolist() == [0, 1] * 3


def test_an_image_in_two_lists_counts_once_with_the_label_that_either_gives(tmp_path, caplog):
    caplog.set_level("INFO")
    (tmp_path / "link").symlink_to(tmp_path / "i")
    splits = read(tmp_path, "i/#.png", "a.csv i/0.png,x i/1.png, i/2.png,y", "in/b.csv ../link/1.png,Y2 ../i/0.png,x")
    assert len(splits.all) == 3 and labels_of(splits) == {"0.png": "x", "1.png": "Y2", "2.png": "y"}
    assert "2 rows with an image that another of the data paths names too" in caplog.text
    assert labels_of(read(tmp_path, "", "c.csv i/0.png, i/1.png,y i/0.png,x")) == {"0.png": "x", "1.png": "y"}


def test_contradicting_lists_are_named(tmp_path):
    with pytest.raises(UserError, match=r"1.png has the label 'y' in .*a.csv and 'x' in .*b.csv"):
        read(tmp_path, "#.png", "a.csv 0.png,x 1.png,y", "b.csv 1.png,x")


def test_an_image_that_is_trained_on_is_not_held_out_too(tmp_path, caplog):
    splits = read(tmp_path, "#.png", "val.csv 0.png,x 2.png,y", "train.csv 0.png,x 1.png,y")
    assert summary(splits) == (2, 1, "x y", 0) and splits.val.name(0) == "2.png" and "two splits" in caplog.text


def test_a_list_beside_its_folder_gives_the_labels_and_the_folder_the_splits(tmp_path):
    read(tmp_path, "d/{train,val,test}/{a,b}/0.png", "fix.csv d/test/a/0.png,b")
    splits = open_data([tmp_path / "fix.csv", tmp_path / "d"])
    assert len(splits.all) == 6 and meaning(splits)["d/test/a/0.png"] == ("test", "b", None)


@pytest.mark.parametrize("spell", ["{}", "{}.0", "i/{}.png", "I/{:03}.PNG", '="{:03}"'])
def test_ids_that_a_spreadsheet_changed_are_found(spell, tmp_path):
    as_folder({f"i/{number:03}.png": PIXELS for number in range(120)}, tmp_path)
    rows = [f"{row},{spell.format(number)},{'ab'[number % 2]}" for row, number in enumerate(range(90, 120), 1)]
    splits = read(tmp_path, "", f"a.csv no,id,finding {' '.join(rows)}")
    assert labels_of(splits) == {f"{number:03}.png": "ab"[number % 2] for number in range(90, 120)}


@pytest.mark.parametrize(
    "text",
    [
        "label,scan 1,000 2,001 0,002",
        "label,scan 1,0 2,1 0,2",
        "grade,scan 1,000 2,001 0,002",
        "patient_id,scan,grade 2,0,1 0,1,2 1,2,0",
        "image,0,1,2 0,0,1,0 1,0,0,1 2,1,0,0",
    ],
)
def test_other_numbers_that_happen_to_fit_the_files_are_no_ids(text, tmp_path):
    assert labels_of(read(tmp_path, "00#.png", f"a.csv {text}")) == {"000.png": "1", "001.png": "2", "002.png": "0"}


@pytest.mark.parametrize(
    ("photos", "cell", "message"),
    [("{07,007}.png", "7", "may mean 007.png or 07.png"), ("1234567890123.png", "1.23457E+12", "rounded an id")],
)
def test_an_id_that_cannot_be_restored_is_refused(photos, cell, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path, photos, f"a.csv id,label {cell},a")


@pytest.mark.parametrize(("header", "line"), [("id,finding", 2), ("", 1)])
def test_rows_above_the_first_image_are_neither_a_header_nor_lost_in_silence(header, line, tmp_path, caplog):
    missing = " ".join(f"q{number},a" for number in range(6))
    splits = read(tmp_path, "p#.png", f"a.csv {header} {missing} p0,a #N/A,b p1,b")
    assert labels_of(splits) == {"p0.png": "a", "p1.png": "b"} and "column 'a'" not in caplog.text
    assert f"7 rows that name no image, the first on line {line}" in caplog.text


@pytest.mark.parametrize(("one", "zero"), [("1.0", "0.0"), ("1E+00", "０．０"), ("TRUE", "FALSE"), ("x", "")])
def test_a_column_for_each_class(one, zero, tmp_path):
    rows = [f"{n}.png,4{n}," + ",".join(one if n == k else zero for k in range(4)) for n in range(3)]
    splits = read(
        tmp_path, "{0,1,2,3}.png", f"a.csv image,age,MEL,NV,BCC,UNK {' '.join(rows)} 3.png,50,,,, Total,,1,1,1,0"
    )
    assert labels_of(splits) == {"0.png": "MEL", "1.png": "NV", "2.png": "BCC", "3.png": None}


@pytest.mark.parametrize(
    ("last", "message"), [("1,1,70", "row 4 has a 1 under both 'a' and 'b'"), ("0,0", "a column too")]
)
def test_columns_of_0_and_1_that_are_not_one_class_for_each_image_give_no_labels(last, message, tmp_path, caplog):
    assert read(tmp_path, "#.png", f"a.csv image,a,b,age 0.png,1,0 1.png,0,1 2.png,{last}").all.classes == []
    assert message in caplog.text


@pytest.mark.parametrize(
    ("labels", "is_typo"),
    [
        ("melanoma " * 8 + "melanmoa", True),
        ("cat " * 8 + "cats", True),
        ("red_fox redfox", True),
        ("cat bat " * 4, False),
        ("grade_1 " * 8 + "grade_2", False),
        ("type_a " * 8 + "type_b", False),
        ("HER+ " * 8 + "HER-", False),
    ],
)
def test_a_class_that_looks_like_a_typo_is_pointed_out_and_kept(labels, is_typo, tmp_path, caplog):
    rows = " ".join(f"{number}.png,{label}" for number, label in enumerate(labels.split()))
    assert len(read(tmp_path, "0.png", f"a.csv {rows}").all.classes) == 2
    assert ("looks like a typo of" in caplog.text) == is_typo


def test_a_workbook_is_read_sheet_by_sheet(tmp_path, caplog):
    sheets = {"Counts": [["class", "count"], ["a", 1]], "val": [["id", "label"], [2, "b"]]}
    sheets["train"] = [["Round 1"], [], ["id", "label"], [0, "a"], [1, None]]
    as_folder(make_tree("00#.png") | {"a.xlsx": workbook(sheets, merged="B4:B5")}, tmp_path)
    found = meaning(open_data([tmp_path / "a.xlsx"]))
    assert found == {"000.png": ("train", "a", None), "001.png": ("train", "a", None), "002.png": ("val", "b", None)}
    assert "sheet 'Counts' is not read" in caplog.text
    (tmp_path / "a.xlsx").write_bytes(workbook(sheets)[:-40])
    with pytest.raises(UserError, match="cannot be read as a workbook"):
        open_data([tmp_path / "a.xlsx"])


@pytest.mark.parametrize(
    "text",
    [
        "path;weight;label\n0.png;1,5;a,x\n1.png;2,5;b\n",
        'Survey; March\npath,note,label\n0.png,"it\'s; so","a,x"\n1.png,,b\nTotal: 2; fine\n',
        "0.png a,x\n1.png b\n",
        "sep=|\n# path|label\n0.png|a,x\n1.png|b\n",
    ],
)
def test_other_marks_do_not_hide_the_separator(text, tmp_path):
    as_folder(make_tree("#.png") | {"a.csv": text.encode()}, tmp_path)
    assert labels_of(open_data([tmp_path / "a.csv"])) == {"0.png": "a,x", "1.png": "b"}


def test_the_rows_of_an_image_keep_all_its_masks(tmp_path):
    read(tmp_path, "{i,m}/#.png", "a.csv image,mask i/0.png,m/0.png i/1.png,m/1.png i/0.png,m/2.png i/0.png,m/0.png")
    index = list_table(str(tmp_path / "a.csv"), Options()).index
    assert [index.name(row) for row in range(len(index))] == ["i/0.png", "m/0.png", "m/2.png", "i/1.png", "m/1.png"]
    assert index.arrays["is_mask"].tolist() == [0, 1, 1, 0, 1]


def as_text(rows, separator=","):
    csv.writer(buffer := io.StringIO(), delimiter=separator).writerows(rows)
    return buffer.getvalue().encode()


def in_every_layout(records, classes, rng):
    """By layout, its files. A record is a number, a label, a split and a patient."""
    header = ["file_name", "label", "split", "patient_id"]
    rows = [[f"i/{number:04}.png", *rest] for number, *rest in records]
    order, cut = rng.sample(range(4), 4), rng.randrange(1, len(rows))
    by_split = {side: [row[:2] + row[3:] for row in rows if row[2] == side] for side in ("train", "val", "test")}
    one_hot = [[row[0], *row[2:], *(int(row[1] == name) for name in classes)] for row in rows]
    columns = {name: [row[at] for row in rows] for at, name in enumerate(header)}
    shouted = [[path, label.upper(), *rest] for path, label, *rest in rows[cut - 1 :]]
    known = {row[1] for row in rows[:cut]}
    shouted = [loud if row[1] in known else row for loud, row in zip(shouted, rows[cut - 1 :])]
    return {
        "csv": {"a.csv": as_text([[row[at] for at in order] for row in [header, *rows]], rng.choice(",;\t|"))},
        "ids": {"a.csv": as_text([["id", *header[1:]], *records])},
        "json lines": {"a.jsonl": "\n".join(json.dumps(dict(zip(header, row))) for row in rows).encode()},
        "workbook": {"a.xlsx": workbook({"all": [header, *rows]})},
        "a sheet a split": {"a.xlsx": workbook({s: [header[:2] + header[3:], *own] for s, own in by_split.items()})},
        "a list a split": {f"{s}.csv": as_text([header[:2] + header[3:], *own]) for s, own in by_split.items()},
        "two rounds": {"1.csv": as_text([header, *rows[:cut]]), "2.csv": as_text([header, *shouted])},
        "a column a class": {"a.csv": as_text([[header[0], *header[2:], *classes], *one_hot])},
        "metadata": {"metadata.csv": as_text([header, *rows])},
        "metadata in Parquet": {"metadata.parquet": parquet_table(columns)},
        "metadata in a tar": {
            "a.tar": tar_bytes({row[0]: PIXELS for row in rows} | {"metadata.csv": as_text([header, *rows])})
        },
        "Parquet": {"a.parquet": parquet_bytes({row[0]: PIXELS for row in rows}, **columns)},
    }


def parquet_table(columns):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table(columns), buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize("seed", range(8))
def test_the_same_labels_splits_and_groups_come_back_from_every_layout_of_lists(seed, tmp_path):
    rng = random.Random(seed)
    classes = rng.sample(["cat", "crème", "two words", "a, b", "森林", "12", "it's"], rng.randint(2, 4))
    sides = ["train"] * len(classes) + ["val", "test", *rng.choices(["train", "val", "test"], k=rng.randint(2, 20))]
    labels = classes + rng.choices(classes, k=len(sides))
    numbers = rng.sample(range(20, 2000), len(sides))
    records = [[n, label, side, f"p{rng.randrange(6)}"] for n, label, side in zip(numbers, labels, sides)]
    rng.shuffle(records)
    truth = {f"{number:04}.png": (side, label, group_id(patient)) for number, label, side, patient in records}
    for layout, files in in_every_layout(records, classes, rng).items():
        top = as_folder({f"i/{name}": PIXELS for name in truth} | files, tmp_path / layout)
        splits = open_data([top] if min(files).startswith("metadata") else [top / name for name in files])
        found = zip(meaning(splits).items(), splits.all.groups.tolist())
        assert {os.path.basename(name): (*about[:2], group) for (name, about), group in found} == truth, layout
        assert len(splits.all) == len(truth) and splits.all.classes == sorted(classes), layout
