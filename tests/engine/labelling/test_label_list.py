"""The list of labels: it reads as every command reads it, keeps what its user wrote, and loses no confirmed label."""

import codecs
import csv
import io
import json
import os
import stat

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conftest import make_images
from diptych import UserError
from diptych.data.sources.opening import open_data
from diptych.data.sources.options import Options
from diptych.engine.labelling import list_file
from diptych.engine.labelling.label_list import Entry, LabelList
from diptych.engine.labelling.list_file import ListFile


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.setattr(list_file, "SETTLING_SECONDS", 0)
    make_images(tmp_path / "i", 8, size=4, classes=())
    return tmp_path / "list.csv"


def give(file, label, *numbers, chosen="model"):
    entry = None if label is None else Entry(label, chosen)
    return file.update(lambda labels: {str(file.path.parent / f"i/{number:03}.png"): entry for number in numbers})


def as_others_read(path, **options):
    """For each image's number, its class or None, with a star if a model picked it."""
    source = open_data([str(path)], quiet=True, target="class", **options).all
    names = [
        source.classes[label] + "*" * picked if label >= 0 else None
        for label, picked in zip(source.labels, source.is_picked().tolist())
    ]
    return {int(source.name(row)[-7:-4]): name for row, name in enumerate(names)}


def as_we_read(path, **options):
    entries = LabelList(path, path.read_bytes(), Options(**options)).entries
    return {
        int(file[-7:-4]): e.label + "*" * (e.chosen == "model") if e.has_class else None for file, e in entries.items()
    }


SAVED = {
    "semicolons, a mark, notes": (
        '\ufeffNote;Label;Path\r\n"a; b\r\nc";cat;i/000.png\r\nlater;;i/001.png\r\n',
        '\ufeffNote;Label;Path;chosen\r\n"a; b\r\nc";cat;i/000.png\r\n'
        "later;dög;i/001.png;model\r\n;dög;i/002.png;model\r\n",
    ),
    "tabs and no last line end": (
        "chosen\tpath\tlabel\n\ti/000.png\tcat\nmodel\ti/001.png",
        "chosen\tpath\tlabel\n\ti/000.png\tcat\nmodel\ti/001.png\tdög\nmodel\ti/002.png\tdög\n",
    ),
    "a title, quotes and blank lines": (
        'My images\n\n"file","class"\n"i\\000.png","cat"\n\n"i/001.png",""\n',
        'My images\n\nfile,class,chosen\n"i\\000.png","cat"\n\ni/001.png,dög,model\ni/002.png,dög,model\n',
    ),
    "no header": (
        "i/000.png,cat\ni/001.png,NA\n",
        "path,label,chosen\ni/000.png,cat\ni/001.png,dög,model\ni/002.png,dög,model\n",
    ),
    "paths that start at another folder": (
        "image,species\n000.png,cat\n001.png,\n",
        "image,species,chosen\n000.png,cat\n001.png,dög,model\n002.png,dög,model\n",
    ),
}


@pytest.mark.parametrize(("before", "after"), SAVED.values(), ids=SAVED)
def test_a_users_list_keeps_its_form(out, before, after):
    out.write_bytes(before.encode())
    out.chmod(0o640)
    give(ListFile(out, Options()), "dög", 1, 2)
    assert out.read_bytes().decode() == after and stat.S_IMODE(out.stat().st_mode) == 0o640
    assert as_we_read(out) == as_others_read(out) == {0: "cat", 1: "dög*", 2: "dög*"}


@pytest.mark.parametrize(
    ("encoding", "mark", "codec"),
    [("cp1252", b"", "cp1252"), ("utf-16", codecs.BOM_UTF16_BE, "utf-16-be"), ("cp1252", codecs.BOM_UTF8, "utf-8")],
)
def test_a_list_keeps_its_encoding(out, encoding, mark, codec):
    out.write_bytes(before := mark + "path,label,chosen\ni/000.png,é,\n".encode(codec))
    file = ListFile(out, Options(encoding=encoding))
    give(file, "ö", 1)
    assert out.read_bytes() == before + "i/001.png,ö,model\n".encode(codec)
    assert as_others_read(out, encoding=encoding) == {0: "é", 1: "ö*"}
    if codec == "cp1252":
        with pytest.raises(UserError, match="would not be read back"):
            file.labels.class_name("猫", [])


@pytest.mark.parametrize("start", ["", "label;path\n", "path\ni/000.png\n", "i/000.png\n"])
def test_a_list_without_labels_gets_its_columns(out, start):
    out.write_text(start)
    give(ListFile(out, Options()), "cat", 0, chosen="random")
    assert as_we_read(out) == {0: "cat"}
    give(ListFile(out, Options()), "dog", 1)
    assert as_we_read(out) == as_others_read(out) == {0: "cat", 1: "dog*"}


def test_spellings_are_one_class_as_for_every_command(out):
    labels = ["Cat", "cat", " CAT ", "007", "7", "NA", "?", "1.0"]
    out.write_text("path,label\n" + "".join(f"i/{number:03}.png,{label}\n" for number, label in enumerate(labels)))
    assert as_we_read(out) == as_others_read(out)
    found = ListFile(out, Options()).labels
    assert found.classes() == ["Cat", "007", "1.0"]
    assert [found.class_name(name, found.classes()) for name in ("cAT", "7", "1", "dog")] == [*found.classes(), "dog"]


ODD_NAMES = ["=SUM(1)", "@a", "-", "NA", "007", "7", "a,b", '"a"', "'=x'", "# a", "a.png", "train", "<b>", "a|b", "-1"]


def test_any_name_is_refused_or_read_back_and_never_a_formula(out):
    @settings(max_examples=60, deadline=None, derandomize=True, database=None)
    @given(
        st.lists(st.sampled_from(ODD_NAMES) | st.text("aA0=+-@'\";,.# \n\té", max_size=5), min_size=1, max_size=5),
        st.sampled_from(["", "label;path\n"]),
    )
    def check(typed, start):
        labels, expected = LabelList(out, start.encode(), Options()), {}
        for number, text in enumerate(typed):
            try:
                expected[number] = labels.class_name(text, labels.classes())
            except UserError:
                continue
            labels.change({str(out.parent / f"i/{number:03}.png"): Entry(expected[number], "random")})
        if len(labels.classes()) > 1:  # with one, other commands see no labels
            out.write_bytes(labels.content())
            assert as_others_read(out) == as_we_read(out) == expected
            cells = csv.reader(io.StringIO(out.read_text()), delimiter=";" if start else ",")
            assert not [cell for row in cells for cell in row if cell.startswith(("=", "@"))]

    check()
    assert LabelList(out, b"", Options()).class_name("=SUM(1)", []) == "=SUM(1)"
    with pytest.raises(UserError, match="several labels"):
        LabelList(out, b"", Options()).class_name("cat;dog", ["cat", "dog"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a user's own work\n", "no list that can grow"),
        ("id,label\n000,cat\n001,dog\n", "with their endings"),
        ("i/000.png cat\ni/001.png dog\n", "no commas"),
        ('{"path": "i/000.png", "label": "cat"}\n', "no commas"),
        ("path,cat,dog\ni/000.png,1,1\ni/001.png,0,1\n", "one class an image"),
        ("path,label\ni/000.png,cat\ni/000.png,dog\n", "one class an image"),
        ("path,label,chosen\ni/000.png,cat,yes\n", "another name"),
        ("path,label\ni/000.png,cat\ni/001.png,cat\ni/002.png,a,b\n", "3 fields"),
        ("path,label\ni/000.png,\xe9\n", "--encoding"),
    ],
)
def test_what_cannot_grow_is_refused_and_left_alone(out, content, cause):
    out.write_bytes(content.encode("latin-1"))
    with pytest.raises(UserError, match=cause):
        ListFile(out, Options())
    assert out.read_bytes() == content.encode("latin-1")


@pytest.mark.parametrize("is_running", [True, False])
def test_an_older_copy_that_is_saved_over_the_list_loses_nothing_and_keeps_its_edits(out, is_running):
    file = ListFile(out, Options())
    give(file, "cat", 0, 1, 2)
    give(file, "007", 3)
    opened = out.read_text()
    give(file, "dog", 1)
    give(file, "dog", 4, 5)
    give(file, "bond", 3)
    give(file, None, 2)
    out.write_text(opened.replace("000.png,cat", "000.png,owl").replace(",007,", ",7,").replace(",", ";"))
    file = file if is_running else ListFile(out, Options())
    file.refresh()
    assert as_others_read(out) == {0: "owl*", 1: "dog*", 3: "bond*", 4: "dog*", 5: "dog*"}
    assert out.read_text().startswith("path;label") and "older copy" in file.notices[0]


def test_edits_to_the_newest_copy_stand(out):
    file = ListFile(out, Options())
    give(file, "cat", 0, 1)
    give(file, "dog", 0)
    give(file, "dog", 2, 3, 4)
    give(file, "owl", 5, 6)
    edited = out.read_text().replace("i/002.png,dog,model\n", "").replace("003.png,dog", "003.png,")
    out.write_text(edited := edited.replace("000.png,dog", "000.png,cat").replace("i/006.png,owl,model\n", ""))
    file.refresh()
    assert out.read_text() == edited and not file.notices and file.labels.counts["dog"] == 1


def test_a_copy_from_before_waiting_rows_were_labelled_is_known_too(out):
    out.write_text(opened := "path,label,chosen\n" + "".join(f"i/{number:03}.png,,random\n" for number in range(4)))
    file = ListFile(out, Options())
    for number in range(3):
        give(file, "cat", number, chosen="random")
    out.write_text(opened.replace("002.png,", "002.png,cat").replace("003.png,", "003.png,dog"))
    file.refresh()
    assert as_others_read(out) == {0: "cat", 1: "cat", 2: "cat", 3: "dog"}


def test_a_save_in_the_middle_of_a_change_is_kept(out):
    file, calls = ListFile(out, Options()), []
    give(file, "cat", 0)

    def decide(labels):
        if not calls:
            calls.append(out.write_text(out.read_text() + "i/007.png,owl\n"))
        return {str(out.parent / "i/001.png"): Entry("dog")}

    file.update(decide)
    assert as_others_read(out) == {0: "cat*", 7: "owl", 1: "dog"}


def test_a_list_that_vanishes_comes_back_only_while_it_is_in_use(out):
    file = ListFile(out, Options())
    give(file, "cat", 0)
    out.unlink()
    give(file, "dog", 1)
    assert as_others_read(out) == {0: "cat*", 1: "dog*"}
    out.unlink()
    give(ListFile(out, Options()), "owl", 2)
    assert as_we_read(out) == {2: "owl*"} and "cat" in (out.parent / "list_journal-2.jsonl").read_text()


def test_a_journal_has_a_version_and_survives_a_line_that_was_cut_short(out):
    file = ListFile(out, Options())
    give(file, "cat", 0)
    opened = out.read_text()
    with file.journal.open("a") as journal:
        journal.write('{"changes": [["i/005.png", null, "ow')
    give(file, "dog", 1)
    out.write_text(opened)
    ListFile(out, Options())
    assert as_others_read(out) == {0: "cat*", 1: "dog*"}
    assert json.loads(file.journal.read_text().splitlines()[0])["format_version"] == 1
    file.journal.write_text(file.journal.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(UserError, match="later release"):
        ListFile(out, Options())


def test_a_link_to_the_list_stays_a_link(out):
    (out.parent / "real.csv").write_text("path,label\n")
    out.symlink_to("real.csv")
    give(ListFile(out, Options()), "cat", 0)
    assert os.path.islink(out) and as_we_read(out.parent / "real.csv") == {0: "cat*"}
