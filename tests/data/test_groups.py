"""A patient, part or scene becomes one group, however the data tells of it, and across all the sources."""

import os
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian

from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.data import groups, groups_cache
from diptych.data.groups import find_groups
from diptych.data.images import open_images
from diptych.data.sources.arrays import from_arrays
from diptych.data.sources.bundled import open_bundled


def noise(seed):
    return np.random.default_rng(seed).integers(0, 255, (32, 32), np.uint8)


def save(folder, images):
    for name, image in images.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / name)
    return folder


def save_dicom(path, seed, private_bytes=0, **tags):
    file = Dataset()
    file.file_meta = FileMetaDataset()
    file.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    file.SOPClassUID, file.SOPInstanceUID = CTImageStorage, f"2.25.{seed + 1}"
    file.update(tags)
    if private_bytes:
        file.private_block(0x0009, "vendor", create=True).add_new(1, "OB", bytes(private_bytes))
    file.set_pixel_data(noise(seed), "MONOCHROME2", 8, generate_instance_uid=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)


def find(*paths, **flags):
    data = DataSettings(**flags)
    found = find_groups([open_images(data, [str(path)], quiet=True).all for path in paths], data, workers=0)
    return [numbers.tolist() for numbers in found.numbers], found.found


def test_unrelated_images_stand_alone_and_a_source_may_be_empty():
    source = from_arrays([noise(seed)[..., None] for seed in range(3)]).all
    found = find_groups([source.subset([0]), source.subset([]), source.subset([1, 2])], DataSettings())
    assert [numbers.tolist() for numbers in found.numbers] == [[0], [], [1, 2]] and found.found == []


def test_a_column_joins_across_lists_and_chains_with_copies(tmp_path):
    save(tmp_path, {f"{number}.png": noise(seed) for number, seed in enumerate([0, 1, 2, 3, 4, 1, 5])})
    (tmp_path / "a.csv").write_text("path,patient_id,label\n0.png,p1,a\n1.png,p2,a\n2.png,,b\n3.png,,b\n")
    (tmp_path / "b.csv").write_text("path,patient_id,label\n4.png,p1,a\n5.png,p3,a\n6.png,p3,b\n")
    numbers, found = find(tmp_path / "a.csv", tmp_path / "b.csv")
    assert numbers == [[0, 1, 2, 3], [0, 1, 1]]
    assert found == [
        "4 images form 2 groups of up to 2 by the column 'patient_id', such as 0.png and 4.png.",
        "2 images form one group as exact copies, such as 1.png and 5.png.",
    ]


def test_an_empty_slice_does_not_join_patients(tmp_path):
    blank = np.zeros((32, 32), np.uint8)
    save(tmp_path, {"p1_0.png": blank, "p1_1.png": noise(0), "p2_0.png": blank, "p2_1.png": noise(1)})
    assert find(tmp_path, group_pattern=r"(p\d)_")[0] == [[0, 0, 1, 1]]
    assert find(tmp_path)[0] == [[0, 1, 0, 2]]


def test_a_pattern_need_match_only_some_paths(tmp_path):
    first = save(tmp_path / "first", {"a_1.png": noise(0), "a_2.png": noise(1), "b_1.png": noise(2)})
    second = save(tmp_path / "second", {"x.png": noise(3), "y.png": noise(4)})
    for pattern in (r"(\w)_\d", r"(?P<group>\w)_(\d)"):
        numbers, [sentence] = find(first, second, group_pattern=pattern, group_column="none")
        assert numbers == [[0, 0, 1], [2, 3]] and "no group to 2, such as x.png" in sentence
    for pattern, message in {"(z)": "matches no path.*a_1.png", "(": "not a regular", "a_": "has 0 groups"}.items():
        with pytest.raises(UserError, match=f"--group_pattern .*{message}"):
            find(first, second, group_pattern=pattern)


def test_none_turns_off_near_copies_but_not_exact_ones(tmp_path):
    rng = np.random.default_rng(0)
    images = {}
    for patient in range(16):
        smooth = cv2.resize(rng.random((6, 6)) * 220, (32, 32))
        for number in range(5):
            images[f"{patient:02}_{number}.png"] = rng.normal(smooth, 6).clip(0, 255).astype(np.uint8)
    folder, other = save(tmp_path / "a", images), save(tmp_path / "b", {"copy.bmp": images["01_0.png"]})
    numbers, found = find(folder, other)
    assert numbers == [np.repeat(range(16), 5).tolist(), [1]] and "16 groups of up to 5 as near-copies" in found[1]
    assert find(folder, other, group_column="None")[0] == [list(range(80)), [5]]


def test_unreadable_images_stand_alone(tmp_path):
    save(tmp_path, {"0.png": noise(0), "3.png": noise(0)})
    for name in ("1.png", "2.png"):
        (tmp_path / name).write_bytes((tmp_path / "0.png").read_bytes()[:60])
    assert find(tmp_path)[0] == [[0, 1, 2, 0]]


def test_look_alike_clothes_stay_apart():
    [numbers] = find_groups([open_bundled().val.subset(slice(600))], DataSettings(), workers=2).numbers
    assert numbers.max() >= 597


@pytest.mark.parametrize("ending", [".dcm", ""])
def test_dicom_files_are_joined_by_patient_also_in_an_archive(tmp_path, ending):
    folder = tmp_path / "scans"
    for number, patient in enumerate("AABBC"):
        tags = {"PatientID": patient, "SeriesInstanceUID": f"2.25.{(number + 1) // 2 + 1}"}
        save_dicom(folder / f"IM{number}{ending}", number, private_bytes=300_000 * (number == 1), **tags)
    for path in (folder, *(shutil.make_archive(folder, kind, folder) for kind in ("zip", "tar"))):
        data = DataSettings()
        source = open_images(data, [str(path)], quiet=True).all
        found = find_groups([source.subset(np.argsort([source.name(index) for index in range(5)]))], data)
        assert found.numbers[0].tolist() == [0, 0, 1, 1, 2] and "by DICOM's PatientID, such" in found.found[0]
    assert find(folder, group_column="PatientID")[0] == [[0, 0, 1, 1, 2]]
    assert find(folder, group_column="series_instance_uid")[0] == [[0, 1, 1, 2, 2]]
    assert find(folder, group_column="none") == ([[0, 1, 2, 3, 4]], [])
    for column, message in {"Patient": "no tag of that name", "StudyID": "has a value for StudyID"}.items():
        with pytest.raises(UserError, match=message):
            find(folder, group_column=column)


@pytest.mark.parametrize("patients", [[""] * 4, ["0001"] * 4, ["Anonymous"] * 3 + ["P7"]])
def test_a_placeholder_for_the_patient_gives_way_to_the_series(tmp_path, patients):
    for number, patient in enumerate(patients):
        tags = {"PatientID": patient, "StudyInstanceUID": "2.25.9", "SeriesInstanceUID": f"2.25.{max(number, 1)}"}
        save_dicom(tmp_path / f"{number}.dcm", number, **tags)
    numbers, [sentence] = find(tmp_path)
    assert numbers == [[0, 0, 1, 2]] and "SeriesInstanceUID (where PatientID is empty" in sentence


def test_a_column_and_a_header_name_the_same_patient_unless_one_image_has_both(tmp_path):
    for number, patient in enumerate("123"):
        save_dicom(tmp_path / f"scans/{number}.dcm", number, PatientID=patient)
    save(tmp_path, {"photo.png": noise(9)})
    (tmp_path / "photos.csv").write_text("path,patient_id,label\nphoto.png,2,a\n")
    assert find(tmp_path / "photos.csv", tmp_path / "scans")[0] == [[0], [1, 0, 2]]
    (tmp_path / "renumbered.csv").write_text("path,patient_id\nscans/0.dcm,2\nscans/1.dcm,3\nscans/2.dcm,4\n")
    assert find(tmp_path / "renumbered.csv", group_column="patient_id")[0] == [[0, 1, 2]]


def test_the_cache_spares_the_reading_until_a_file_is_edited(tmp_path, monkeypatch):
    cache, readings, look_at = tmp_path / "cache", [], groups._look_at
    monkeypatch.setattr(groups_cache, "cache_folder", lambda: cache)
    monkeypatch.setattr(groups_cache, "CACHE_FROM", 2)
    monkeypatch.setattr(groups_cache, "SETTLING_NS", 0)
    monkeypatch.setattr(groups, "_look_at", lambda *arguments: readings.append(1) or look_at(*arguments))
    folder = save(tmp_path / "data", {"0.bmp": noise(0), "1.bmp": noise(1), "2.bmp": noise(0)})
    first = find(folder)
    assert find(folder) == first and first[0] == [[0, 1, 0]] and len(readings) == 3
    [file] = cache.iterdir()
    file.write_bytes(file.read_bytes()[:-40])
    assert find(folder) == first and len(readings) == 6
    assert find(folder, group_pattern="(bmp)")[0] == [[0, 0, 0]]

    save(folder, {"2.bmp": noise(1)})  # of the same size
    os.utime(folder / "2.bmp", (1, 1))
    assert find(folder)[0] == [[0, 1, 1]]
    shutil.rmtree(cache)
    cache.write_text("a file, where no folder can be made")
    assert find(folder)[0] == [[0, 1, 1]]
