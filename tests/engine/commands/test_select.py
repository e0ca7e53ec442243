"""`select`: spread, copies, existing labels, rounds, doubts, and the lists that it writes."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from served import read_rows

import diptych
from conftest import run_main
from diptych import UserError

KINDS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200), "pale": (220, 220, 220)}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Four kinds in one folder, of which one has most of the images."""
    folder, rng = tmp_path_factory.mktemp("pool"), np.random.default_rng(0)
    for kind, colour in KINDS.items():
        for number in range(40 if kind == "red" else 8):
            pixels = (colour + rng.normal(0, 10, (16, 16, 3))).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / f"{kind}_{number}.png")
    return folder


def kinds(paths):
    return sorted(Path(path).name.partition("_")[0] for path in paths)


def fill_in(path):
    with path.open(newline="") as file:
        names = [row["path"] for row in csv.DictReader(file)]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["path", "label"], *([name, *kinds([name])] for name in names)])


@pytest.mark.parametrize("seed", range(3))
def test_every_kind_gets_a_label_however_rare(pool, seed):
    chosen = diptych.select(data_path=pool, init_weight="pixels", count=5, seed=seed).paths  # one is random
    assert set(kinds(chosen)) == set(KINDS)


def test_existing_labels_count_and_a_filled_list_is_data_that_is_never_replaced(pool, tmp_path):
    first = tmp_path / "first.csv"
    run_main("select", "--data_path", pool, "--init_weight", "pixels", "--count", 2, "--out", first, ranks=2)
    assert (tmp_path / "first_sheet.html").read_text().count("<img") == 2
    fill_in(first)
    labelled = diptych.embed(data_path=first, init_weight="pixels")
    chosen = diptych.select(data_path=pool, eval_path=first, init_weight="pixels", count=2).paths
    assert sorted(labelled.classes + kinds(chosen)) == sorted(KINDS)
    with pytest.raises(UserError, match="--overwrite"):
        diptych.select(data_path=pool, init_weight="pixels", count=2, out=first)
    with pytest.raises(UserError, match="only 64 images"):
        diptych.select(data_path=pool, init_weight="pixels", count=65)


def test_near_copies_are_chosen_once_and_images_in_an_archive_get_files(tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "data").mkdir()
    for number in range(6):
        picture = Image.fromarray(rng.integers(200, size=(10, 10, 3), dtype=np.uint8)).resize((64, 64))
        picture.save(tmp_path / f"data/{number}_a.png")
        picture.resize((48, 48)).save(tmp_path / f"data/{number}_b.jpg")
        picture.point(lambda value: value + 40).save(tmp_path / f"data/{number}_c.png")
    archive = shutil.make_archive(tmp_path / "data", "zip", tmp_path / "data")
    found = diptych.select(data_path=archive, init_weight="pixels", count=6, out=tmp_path / "next.csv")
    assert kinds(found.paths) == list("012345")
    assert len(diptych.embed(data_path=found.path, init_weight="pixels").paths) == 6


def test_a_list_grows_in_rounds_and_keeps_what_its_user_wrote(pool, tmp_path):
    out = tmp_path / "new/list.csv"
    flags = {"data_path": pool, "init_weight": "pixels", "labels": out, "out": out}
    first = diptych.select(**flags, count=20)
    rows = read_rows(out)
    assert [row["chosen"] for row in rows].count("random") == 4 and not first.scores
    lines = [f"{row['chosen']};{row['path']};seen;{kinds([row['path']])[0]}\r\n" for row in rows]
    lines[0] = lines[0].rpartition(";")[0] + ";\r\n"  # one is left for later
    out.write_bytes(saved := ("\ufeffchosen;path;note;label\r\n" + "".join(lines)).encode())

    words = [word for name, value in flags.items() for word in (f"--{name}", value)]
    said = run_main("select", *words, "--count", 10, ranks=2).output
    added = out.read_bytes().removeprefix(saved).decode().splitlines()
    assert len(added) == 10 and not {Path(line.split(";")[1]).name for line in added} & set(first.paths)
    assert "19 images have a label" in said and "Another 19 labels" in said and "the 1 that were waiting" in said
    sheet = first.sheet.read_text()
    assert sheet.count("<img") == 11 and f"<b>22</b> {Path(added[0].split(';')[1]).name}" in sheet
    assert diptych.select(**flags, count=34).scores["images"] == 4
    with pytest.raises(UserError, match="only 0 images"):
        diptych.select(**flags, count=1)


def test_labels_from_elsewhere_are_left_as_they_are(pool, tmp_path):
    for kind in ("red", "green"):
        (tmp_path / f"sorted/{kind}").mkdir(parents=True)
        for number in range(3):
            shutil.copy(pool / f"{kind}_{number}.png", tmp_path / f"sorted/{kind}")
    flags = {"data_path": pool, "init_weight": "pixels", "count": 2, "out": tmp_path / "next.csv"}
    assert kinds(diptych.select(**flags, labels=tmp_path / "sorted").paths) == ["blue", "pale"]
    diptych.select(**flags, labels=[tmp_path / "sorted", flags["out"]])
    assert len(read_rows(flags["out"])) == 4 and len(list(tmp_path.glob("sorted/*/*"))) == 6


def test_the_rounds_of_an_archive_know_their_copies_and_a_column_of_groups_is_no_obstacle(pool, tmp_path):
    archive = shutil.make_archive(tmp_path / "data", "zip", pool)
    table = tmp_path / "all.csv"
    table.write_text("path,part\n" + "".join(f"{path},{path.stem}\n" for path in pool.iterdir()))
    for number, data in enumerate([{"data_path": archive}, {"data_path": table, "group_column": "part"}]):
        flags = {"init_weight": "pixels", "labels": tmp_path / f"{number}.csv", "out": tmp_path / f"{number}.csv"}
        assert len({path for _ in range(2) for path in diptych.select(**data, **flags, count=32).paths}) == 64


def test_doubtful_labels_come_first_in_a_list_that_is_the_users_once_corrected(pool, tmp_path):
    labels, out = tmp_path / "labels.csv", tmp_path / "doubts.csv"
    given = {path: "=" + kinds([path])[0] for path in sorted(pool.iterdir())} | {pool / "red_7.png": "=blue"}
    labels.write_text("path,label\n" + "".join(f"{path},{label}\n" for path, label in given.items()))
    flags = {"data_path": pool, "init_weight": "pixels", "labels": labels, "doubtful": True}
    assert diptych.select(**flags, count=1, out=out).paths == ["red_7.png"]
    found = diptych.select(**flags, out=out)
    first, *others = read_rows(out)
    assert (first["label"], first["likelier"]) == ("'=blue'", "'=red'") and float(first["doubt"]) > 0.5
    assert (
        len(others) == 63
        and not any(row["likelier"] for row in others)
        and "=blue, or =red?" in found.sheet.read_text()
    )
    assert diptych.embed(data_path=out, init_weight="pixels").classes == sorted(set(given.values()))

    out.write_bytes(out.read_bytes().replace(b"'=blue'", b"'=red'", 1))
    with pytest.raises(UserError, match="--overwrite"):
        diptych.select(**flags, out=out)
    with pytest.raises(UserError, match="one of this command's inputs"):
        diptych.select(**flags, out=labels, overwrite=True)


def test_what_select_cannot_serve_is_said(pool, tmp_path):
    flags = {"data_path": pool, "init_weight": "pixels"}
    with pytest.raises(UserError, match="needs --count"):
        diptych.select(**flags)
    with pytest.raises(UserError, match="at least two classes"):
        diptych.select(**flags, doubtful=True)
    (tmp_path / "sizes.csv").write_text("path,label\n" + "".join(f"{pool}/red_{n}.png,{n}.25\n" for n in range(20)))
    with pytest.raises(UserError, match="one class an image"):
        diptych.select(**flags, labels=tmp_path / "sizes.csv", count=1)
    assert diptych.select(**flags, labels=tmp_path / "sizes.csv", count=1, target="class").paths
