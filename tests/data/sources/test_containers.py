"""What tar, zip, WebDataset and Parquet allow, beyond what is usual."""

import io
import json
import stat
import tarfile
import zipfile

import numpy as np
import pytest
from trees import as_folder, make_tree, mask, meaning, parquet_bytes, photo, summary, tar_bytes, zip_bytes

from diptych.configs.errors import UserError
from diptych.data.decoding.decode import decode
from diptych.data.sources.opening import open_data

FLAT = make_tree("#.jpg")
LONG = "long" * 40


def entry(name, kind=tarfile.REGTYPE, link="", size=0):
    found = tarfile.TarInfo(name)
    found.type, found.linkname, found.size = kind, link, size
    return found


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_links_in_a_tar_lead_to_their_images(form, tmp_path, caplog):
    caplog.set_level("INFO")
    with tarfile.open(tmp_path / "x.tar", "w", format=form) as archive:
        archive.addfile(entry("b/soft.jpg", tarfile.SYMTYPE, f"../a/{LONG}.jpg"))
        archive.addfile(entry(f"./a/{LONG}.jpg", size=len(FLAT["0.jpg"])), io.BytesIO(FLAT["0.jpg"]))
        archive.addfile(entry("b/hard.jpg", tarfile.LNKTYPE, f"./a/{LONG}.jpg"))
        for name, link in (("c", "a"), ("a/loop", ".."), ("b/gone.jpg", "/elsewhere/0.jpg")):
            archive.addfile(entry(name, tarfile.SYMTYPE, link))
    splits = open_data([tmp_path / "x.tar"])
    assert list(meaning(splits)) == ["b/soft.jpg", f"a/{LONG}.jpg", "b/hard.jpg", f"c/{LONG}.jpg"]
    assert all(np.array_equal(splits.all.read(index), decode(FLAT["0.jpg"])) for index in range(4))
    assert "link out of the archive, such as x.tar/b/gone.jpg" in caplog.text


def test_a_link_in_a_zip_leads_to_its_image(tmp_path):
    (tmp_path / "x.zip").write_bytes(zip_bytes(FLAT))
    with zipfile.ZipFile(tmp_path / "x.zip", "a") as archive:
        link = zipfile.ZipInfo("9.jpg")
        link.external_attr = (stat.S_IFLNK | 0o777) << 16
        archive.writestr(link, "1.jpg")
    assert np.array_equal(open_data([tmp_path / "x.zip"]).all.read(3), decode(FLAT["1.jpg"]))


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_images_behind_a_member_of_over_8_gib_are_found(form, tmp_path, caplog):
    with open(tmp_path / "x.tar", "wb") as file:
        file.write(entry("video.txt", size=9 << 30).tobuf(form))
        file.seek(9 << 30, io.SEEK_CUR)  # a hole, which takes no room
        file.write(tar_bytes(FLAT))
    assert np.array_equal(open_data([tmp_path / "x.tar"]).all.read(2), decode(FLAT["2.jpg"])) and not caplog.text


def test_joined_tars_are_read_and_a_damaged_header_is_named(tmp_path, caplog):
    joined = tar_bytes(FLAT) + tar_bytes(make_tree("1#.jpg"))
    assert len(open_data([as_folder({"x.tar": joined}, tmp_path)]).all) == 6 and not caplog.text
    assert len(open_data([as_folder({"x.tar": joined.replace(b"11.jpg", b"xx.jpg")}, tmp_path)]).all) == 4
    assert "is damaged" in caplog.text


@pytest.mark.parametrize(
    ("pictures", "label", "expected"),
    [
        ("#.input.png", "#.output.cls", "#.input.png"),
        ("#.jpg #.depth.png", "#.cls", "#.jpg"),
        ("#.depth.png #.rgb.png", "#.cls", "#.rgb.png"),
        ("#.left.png #.right.png", "#.cls", "#.left.png #.right.png"),
        ("scan.#.png", "scan.#.cls", "scan.#.png"),
        ("scan.#.png", "scan.#.png.cls", "scan.#.png"),
    ],
)
def test_the_files_of_a_sample_share_their_name_up_to_the_first_dot(pictures, label, expected, tmp_path):
    labels = {label.replace("#", str(number)): f"c{number}".encode() for number in range(3)}
    splits = open_data([as_folder({"x.tar": tar_bytes(make_tree(pictures) | labels)}, tmp_path)])
    truth = {name.replace("#", str(n)): ("train", f"c{n}", None) for name in expected.split() for n in range(3)}
    assert meaning(splits) == truth
    assert splits.all.groups is None if len(truth) == 3 else len(set(splits.all.groups)) == 3


def test_a_sample_keeps_its_mask_and_its_label_file_is_not_garbled(tmp_path):
    labels = {f"{number}.cls": name.encode("gbk") for number, name in enumerate(["河", "后", "森林"])}
    masks = {f"{number}.seg.png": mask(str(number)) for number in range(3)}
    as_folder({"x.tar": tar_bytes(FLAT | masks | labels)}, tmp_path)
    with pytest.raises(UserError, match=r"0\.cls is not UTF-8"):
        open_data([tmp_path])
    assert summary(open_data([tmp_path], encoding="gbk")) == (3, 0, "后 森林 河", 3)


def test_classes_that_share_a_name_stay_apart(tmp_path):
    as_folder({"x.parquet": parquet_bytes(FLAT, ["crane", "cat", "crane"], label=[0, 1, 2])}, tmp_path)
    assert open_data([tmp_path]).all.classes == ["cat", "crane (0)", "crane (2)"]


@pytest.mark.parametrize("is_declared", [True, False])
def test_a_column_of_sound_is_not_taken_for_the_images(is_declared, tmp_path):
    import pyarrow.parquet

    sound, picture = {"bytes": b"RIFF....WAVEfmt ", "path": "0.wav"}, {"bytes": photo("0.png"), "path": None}
    table = pyarrow.table({"audio": [sound], "spectrogram": [picture]})
    features = {"audio": {"_type": "Audio"}, "spectrogram": {"_type": "Image"}} if is_declared else {}
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, tmp_path / "x.parquet")
    assert np.array_equal(open_data([tmp_path]).all.read(0), decode(photo("0.png")))


def test_parquet_may_have_a_column_for_each_class(tmp_path):
    as_folder({"x.parquet": parquet_bytes(FLAT, a=[1, 0, 0], b=[False, True, True], age=[30, 1, 0])}, tmp_path)
    assert open_data([tmp_path]).all.labels.tolist() == [0, 1, 1]
