"""Lists and metadata files: which column says what, and where the images are."""

import json
import os
import time

import pytest
from trees import as_folder, make_tree, meaning, summary, tar_bytes, zip_bytes

from diptych.configs.errors import UserError
from diptych.data.sources.opening import open_data
from diptych.data.sources.tables.text import MAX_CELL, MAX_COLUMNS
from diptych.data.targets import kind_of


def read(tmp_path, text, photos="#.png", masks="", name="list.csv", saved_as="utf-8", **options):
    as_folder(make_tree(photos, masks) | {name: text.encode(saved_as)}, tmp_path)
    return open_data([tmp_path / name], **options)


def labelled(*labels):
    return "path,label\n" + "".join(f'{number}.png,"{label}"\n' for number, label in enumerate(labels))


def json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    ("header", "words", "sides"),
    [
        ("split", "train dev Train", "train val train"),
        ("split", "train test dev", "train test val"),
        ("split", "train_1 hold-out spare", "train val unused"),
        ("Data Set", "training testing training", "train val train"),
        ("fold", "train query val", "train unused val"),
        ("is_valid", "False True False", "train val train"),
        ("split", "0 1 2", "train train train"),
    ],
)
def test_a_split_column_is_read_in_its_own_words(header, words, sides, tmp_path):
    rows = "".join(f"{number}.png,{word}\n" for number, word in enumerate(words.split()))
    found = meaning(read(tmp_path, f"path,{header}\n{rows}"))
    assert [found[f"{number}.png"][0] for number in range(3)] == sides.split()
    assert {label for _, label, _ in found.values()} == {None}


@pytest.mark.parametrize(("words", "message"), [("train spare", "split 'spare'"), ("0 1", "not used for splits")])
def test_a_split_word_that_is_not_understood_is_named(words, message, tmp_path, caplog):
    read(tmp_path, "path,split\n0.png,{}\n1.png,{}\n".format(*words.split()))
    assert message in caplog.text


def test_lists_named_after_splits_are_splits(tmp_path):
    lists = {f"{split}.txt": f"{n}.png a\n1{n}.png b\n".encode() for n, split in enumerate(("train", "val", "test"))}
    as_folder(make_tree("{,1}#.png") | lists, tmp_path)
    splits = open_data([tmp_path / name for name in lists])
    assert summary(splits) == (2, 2, "a b", 0) and splits.val.name(0) == "1.png"
    assert splits.test.name(0) == "2.png" and len(splits.all) == 6


@pytest.mark.parametrize("above", ["", "Survey,of,March,2024\n"])
@pytest.mark.parametrize("units", ["", ",,mm,-\n", "text,text,mm,kg\n"])
def test_the_header_is_found_between_a_title_and_units(above, units, tmp_path):
    splits = read(tmp_path, f"{above}path,label,width,weight\n{units}0.png,a,3,1.5\n1.png,b,4,2.5\n")
    assert summary(splits) == (2, 0, "a b", 0)


@pytest.mark.parametrize("header", ["file,finding\n", ""])
def test_labels_may_start_late(header, tmp_path):
    rows = "".join(f"{number}.png{',' + 'ab'[number % 2] if number > 400 else ''}\n" for number in range(403))
    assert read(tmp_path, header + rows).all.labels.tolist() == [-1] * 401 + [1, 0]


@pytest.mark.parametrize(
    ("labels", "several"),
    [
        (["A", "B|C", "D"], True),
        (["a", "b", "a, b"], True),
        (["x y", "x z", "y z", "x y z"], True),
        (["0", "16", "0 16"], True),
        (["['a', 'b']", "['a']", "['c']"], True),
        (["tench, Tinca tinca", "red fox", "grey fox"], False),
        (["0", "5", "0,5"], False),
    ],
)
def test_several_labels_in_a_cell_are_never_one_class_in_silence(labels, several, tmp_path):
    source = read(tmp_path, labelled(*labels)).all
    assert (kind_of(source) == "labels" or "several labels" in source.target_doubt) == several


@pytest.mark.parametrize(
    ("labels", "encoding"),
    [
        (["crème", "niño", "Größe"], "cp1252"),
        (["河", "后", "森林"], "gbk"),
        (["猫", "表", "ソ"], "shift_jis"),
        (["кошка", "собака", "птица"], "cp1251"),
        (["cat", "dog", "x"], "utf-16-le"),
        (["кошка", "собака", "птица"], "utf-16"),
    ],
)
@pytest.mark.parametrize(("name", "given"), [("list.csv", "list.csv"), ("metadata.csv", "")])
def test_a_list_that_is_not_utf_8_is_refused_until_its_encoding_is_given(labels, encoding, name, given, tmp_path):
    as_folder(make_tree("#.png") | {name: labelled(*labels).encode(encoding)}, tmp_path)
    with pytest.raises(UserError, match=r"ave it as UTF-8.* --encoding"):
        open_data([tmp_path / given])
    assert open_data([tmp_path / given], encoding=encoding).all.classes == sorted(labels)
    (tmp_path / name).write_bytes(labelled(*labels).encode("utf-8-sig"))
    assert open_data([tmp_path / given], encoding=encoding).all.classes == sorted(labels)


@pytest.mark.parametrize("encoding", ["chinese-ish", "hex"])
def test_an_unknown_encoding_is_refused(encoding, tmp_path):
    with pytest.raises(UserError, match=f"--encoding {encoding} is not known"):
        read(tmp_path, labelled("a", "b"), encoding=encoding)


def test_a_list_finds_files_whose_names_are_not_utf_8(tmp_path):
    splits = read(tmp_path, "é.png\n", os.fsdecode(b"\xe9.png"), saved_as="cp1252", encoding="cp1252")
    assert splits.all.read(0).shape == (12, 12, 3)


def test_an_escaped_zero_in_an_address_does_not_shift_the_rows(tmp_path):
    splits = read(tmp_path, "file://a/%000.png\nb/0.png\n", "{a,b}/0.png")
    assert meaning(splits) == {"a/0.png": ("train", "a", None), "b/0.png": ("train", "b", None)}


def test_a_long_cell_is_read_up_to_a_limit_and_refused_at_once_beyond(tmp_path):
    text = "path,label,pixels\n0.png,a,{}\n1.png,b,1\n"
    assert summary(read(tmp_path, text.format("7 3 " * 500_000))) == (2, 0, "a b", 0)
    started = time.process_time()
    with pytest.raises(UserError, match="line 2: over the limit"):
        read(tmp_path, text.format("7" * MAX_CELL))
    with pytest.raises(UserError, match=r"line 2: .* columns, over the limit"):
        read(tmp_path, text.format("7," * MAX_COLUMNS))
    assert time.process_time() - started < 1


@pytest.mark.parametrize(
    ("name", "photos", "masks", "first"),
    [
        ("labels.csv", "images/#.jpg", "", "images/0.jpg"),
        ("labels.csv", "images/#.jpg", "masks/#.png", "images/0.jpg"),
        ("train_labels.csv", "{test,train}/#.tif", "", "train/0.tif"),
        ("labels.csv", "part1/0.jpg part2/{1,2}.png", "", "part1/0.jpg"),
        ("ImageSets/Main/a.csv", "JPEGImages/#.jpg", "SegmentationClass/#.png", "../../JPEGImages/0.jpg"),
        ("labels.csv", "scans/#", "", "scans/0"),
    ],
)
def test_ids_without_endings_are_found(name, photos, masks, first, tmp_path):
    splits = read(tmp_path, "id,grade\n0,1\n1,0\n2,1\n", photos, masks, name)
    assert splits.all.name(0) == first and splits.all.labels.tolist() == [1, 0, 1]


def test_an_ambiguous_id_is_refused_until_a_flag_settles_it(tmp_path):
    with pytest.raises(UserError, match=r"'a0' may mean large/a0.jpg or small/a0.jpg.*--exclude 'small/\*'"):
        read(tmp_path, "id,label\na0,x\na1,y\n", "{large,small}/a#.jpg")
    assert open_data([tmp_path / "list.csv"], exclude=["small/*"]).all.name(0) == "large/a0.jpg"


def test_a_column_of_masks_is_paired_with_that_of_the_images(tmp_path):
    text = "mask,image\nb/1.png,a/0.png\n,a/1.png\nb/1.png,a/0.png\n"
    found = meaning(read(tmp_path, text, "a/#.png", "b/#.png"))
    assert found == {"a/0.png": ("train", None, "b/1.png"), "a/1.png": ("train", None, None)}


@pytest.mark.parametrize("kind", ["folder", "pattern", "tar", "zip"])
@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.csv"])
def test_metadata_files_label_the_images_beside_them(kind, name, tmp_path):
    records = [{"file_name": "0.png", "text": "a cat", "label": "a"}, {"label": "b", "file_name": "./1.png"}]
    content = json_lines(*records) if name.endswith("jsonl") else "file_name,label\n0.png,a\n1.png,b\n"
    tree = make_tree("{train,val}/#.png") | {f"{split}/{name}": content.encode() for split in ("train", "val")}
    as_folder({"x.tar": tar_bytes(tree), "x.zip": zip_bytes(tree)}, tmp_path)
    paths = {"folder": as_folder(tree, tmp_path / "plain"), "pattern": tmp_path / "plain/*/*.png"}
    splits = open_data([paths.get(kind, tmp_path / f"x.{kind}")])
    assert summary(splits) == (3, 3, "a b", 0) and splits.all.labels.tolist() == [0, 1, -1] * 2


def test_captions_are_no_labels(tmp_path):
    tree = make_tree("{a,b}/#.png")
    tree["metadata.jsonl"] = json_lines(*({"file_name": name, "text": f"about {name}"} for name in tree)).encode()
    assert open_data([as_folder(tree, tmp_path)]).all.classes == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "photos", "expected"),
    [
        ("file_name,sex\na/0.png,m\na/1.png,f\nb/0.png,m\n", "{a,b}/#.png", (6, 0, "a b", 0)),
        ("file_name,sex\n0.png,m\n1.png,f\n2.png,m\n", "#.png", (3, 0, "f m", 0)),
        ("file_name,tag\na/0.png,x\na/0.png,y\na/1.png,x\na/2.png,x\n", "{a,b}/#.png", (6, 0, "a b", 0)),
        ("file_name,mask_file_name\na/0.png,b/0.png\n", "{a,b}/0.png", (1, 0, "", 1)),
        ("file_name,mask_file_name\na/0.png,b/0.png\na/0.png,b/1.png\n", "a/0.png b/{0,1}.png", (1, 0, "", 1)),
        ("file_name,split\n0.png,val\n1.png,spare\n", "#.png", (1, 1, "", 0)),
    ],
)
def test_what_a_metadata_file_overrules_and_what_it_does_not(text, photos, expected, tmp_path):
    assert summary(open_data([as_folder(make_tree(photos) | {"metadata.csv": text.encode()}, tmp_path)])) == expected


def test_a_metadata_file_that_contradicts_itself_is_refused_unless_excluded(tmp_path):
    as_folder(make_tree("{a,b}/#.png") | {"metadata.csv": b"file_name,label\na/0.png,x\na/0.png,y\n"}, tmp_path)
    with pytest.raises(UserError, match=r"line 3: a/0.png has the label 'y' here and 'x' .*--exclude metadata.csv"):
        open_data([tmp_path])
    assert open_data([tmp_path], exclude=["metadata.csv"]).all.classes == ["a", "b"]


def test_a_metadata_file_about_something_else_may_have_any_encoding(tmp_path):
    as_folder(make_tree("{a,b}/#.png") | {"metadata.csv": "author\nJosé\n".encode("cp1252")}, tmp_path)
    assert open_data([tmp_path]).all.classes == ["a", "b"]


def test_json_lines_are_a_list_and_other_json_is_refused(tmp_path):
    text = json_lines({"file": "0.png", "label": 1, "box": {"x": 1}}, {"file": "1.png", "label": 0})
    assert read(tmp_path, text, name="list.jsonl").all.labels.tolist() == [1, 0]
    with pytest.raises(UserError, match="line 1: not a JSON object"):
        read(tmp_path, "// exported\n" + text, name="list.jsonl")
    with pytest.raises(UserError, match="only JSON Lines"):
        read(tmp_path, json.dumps([{"file": "0.png"}], indent=1), name="list.json")


def test_a_table_among_unlabelled_images_is_pointed_out(tmp_path, caplog):
    open_data([as_folder(make_tree("#.png") | {"train.csv": b""}, tmp_path)])
    assert "If train.csv holds them, give that file as --data_path" in caplog.text
