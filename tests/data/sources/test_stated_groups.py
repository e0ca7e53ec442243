"""Patients, parts and scenes that a table names become the groups, with no flag."""

import json
import shutil

import numpy as np
import pytest
from trees import as_folder, make_tree, parquet_bytes, tar_bytes

from diptych.data.sources.index import Index
from diptych.data.sources.opening import open_data
from diptych.data.sources.packed import INDEX_FILE

TREE = make_tree("{0,1,2,3,4,5}.png")
PAIRS, KINDS = "p1 p1 p2 p2 p3 p3", "a b a b a b"


def write(path, columns, names=tuple(TREE)):
    rows = zip(names, *(cells.split() for cells in columns.values()))
    path.write_text("".join(",".join(row) + "\n" for row in [("file_name", *columns), *rows]))
    return path


def read(tmp_path, columns, **options):
    return open_data([write(as_folder(TREE, tmp_path) / "list.csv", columns)], **options).all


def numbered(groups):
    return [groups.tolist().index(group) if group >= 0 else -1 for group in groups]


@pytest.mark.parametrize(
    "header", ["patient_id", "PatientID", "Patient ID", "subject", "case", "Serial No.", "anon_patient_id", "video"]
)
def test_a_column_of_identities_gives_the_groups_and_no_labels(header, tmp_path, caplog):
    caplog.set_level("INFO")
    source = read(tmp_path, {header: PAIRS, "finding": KINDS})
    assert numbered(source.groups) == [0, 0, 2, 2, 4, 4] and source.groups.dtype == np.int64
    assert source.classes == ["a", "b"] and f"Groups: 3, from the column '{header}'." in caplog.text
    without = read(tmp_path, {header: PAIRS, "finding": KINDS}, group_column="none")
    assert (without.groups, without.groups_from, without.classes) == (None, "", ["a", "b"])


@pytest.mark.parametrize(
    "columns",
    [
        *({header: PAIRS, "label": KINDS} for header in ("patient_age", "patient_sex", "body_part", "age_group")),
        {"group": "control control control treated treated treated", "label": KINDS},
        {"lesion": "0 0 0 1 1 1", "label": KINDS},
        {"group": "1 2 3 1 2 3", "label": "a b c a b c"},
        {"subject": KINDS},
        {"patient_id": PAIRS},
    ],
)
def test_labels_and_attributes_are_no_groups(columns, tmp_path):
    source = read(tmp_path, columns)
    assert source.groups is None and source.classes == sorted(set([*columns.values()][-1].split()))


def test_the_coarsest_identity_is_taken(tmp_path):
    source = read(tmp_path, {"lesion_id": "1 2 3 4 5 6", "study_id": "1 1 2 3 4 4", "patient": PAIRS, "dx": KINDS})
    assert source.groups_from == "the column 'patient'" and source.classes == ["a", "b"]


@pytest.mark.parametrize(("name", "given"), [("list.csv", "list.csv"), ("metadata.csv", "")])
def test_class_folders_leave_the_only_column_to_the_groups(name, given, tmp_path):
    tree = make_tree("{a,b}/#.png")
    write(as_folder(tree, tmp_path) / name, {"patient_id": PAIRS}, tree)
    source = open_data([tmp_path / given]).all
    assert source.classes == ["a", "b"] and numbered(source.groups) == [0, 0, 2, 2, 4, 4]


def test_a_patient_has_one_value_in_every_kind_of_source(tmp_path):
    expected = read(tmp_path / "list", {"patient_id": "007 007 8 8 NA x", "label": KINDS}).groups
    assert numbered(expected) == [0, 0, 2, 2, -1, 5]
    patients, labels = ["7", "7.0", "8", "8", "", "X"], KINDS.split()
    fields = [json.dumps({"PatientID": patient, "label": label}).encode() for patient, label in zip(patients, labels)]
    shard = tar_bytes(TREE | {f"{number}.json": content for number, content in enumerate(fields)})
    as_folder({"x.tar": shard, "x.parquet": parquet_bytes(TREE, patient_id=patients, label=labels)}, tmp_path)
    write(as_folder(TREE, tmp_path / "folder") / "metadata.csv", {"patient": "7 7 8 8 - x", "label": KINDS})
    for name in ("x.tar", "x.parquet", "folder"):
        assert open_data([tmp_path / name]).all.groups.tolist() == expected.tolist()
        assert open_data([tmp_path / name], group_column="none").all.groups is None


def test_the_numbered_groups_of_two_old_packed_copies_are_distinct(tmp_path, request):
    for name in "ab":
        copy = shutil.copytree(request.config.rootpath / "tests/fixtures/packed_v1", tmp_path / name)
        index = Index.from_buffer((copy / INDEX_FILE).read_bytes())
        index.arrays["groups"] = np.arange(len(index), dtype=np.int32) // 2
        (copy / INDEX_FILE).write_bytes(index.to_bytes())
    first, second = (open_data([tmp_path / name]).all.groups for name in "ab")
    assert first[0] == first[1] != first[2] and set(first).isdisjoint(second)
