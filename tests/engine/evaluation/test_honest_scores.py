"""The commands' scores, on data where a careless split would score 100%."""

import shutil

import numpy as np
import pytest
from PIL import Image

import diptych
from conftest import TINY, make_images, run_main

PATIENTS, SLICES = 24, 4


def scans(noise):
    """Each patient has a picture of their own, and a class that nothing in it tells."""
    rng = np.random.default_rng(0)
    for patient in range(PATIENTS):
        own = np.asarray(Image.fromarray(rng.uniform(30, 220, (6, 6)).astype(np.float32)).resize((32, 32), 2))
        for number in range(SLICES):
            pixels = (own + rng.normal(0, noise, own.shape)).clip(0, 255).astype(np.uint8)
            yield patient, number, ("sick", "well")[patient % 2], pixels


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def as_near_copies(folder):
    for patient, number, label, pixels in scans(noise=3):
        save(folder / label / f"{patient * SLICES + number}.png", pixels)
    return {"data_path": folder}, "near-copies"


def as_a_list(folder):
    lines = ["patient_id,path,label"]
    for patient, number, label, pixels in scans(noise=25):
        save(folder / (name := f"{patient * SLICES + number}.png"), pixels)
        lines.append(f"{patient},{name},{label}")
    (folder / "list.csv").write_text("\n".join(lines))
    return {"data_path": folder / "list.csv"}, "patient_id"


def as_names(folder):
    for patient, number, label, pixels in scans(noise=25):
        save(folder / label / f"case{patient}-{number}.png", pixels)
    return {"data_path": folder, "group_pattern": r"case(\d+)"}, "--group_pattern"


def as_dicom(folder):
    pydicom = pytest.importorskip("pydicom")
    for patient, number, label, pixels in scans(noise=25):
        file = pydicom.Dataset()
        file.file_meta = pydicom.dataset.FileMetaDataset()
        file.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
        file.SOPClassUID, file.SOPInstanceUID = pydicom.uid.MRImageStorage, f"2.25.{patient + 1}.{number + 1}"
        file.PatientID = f"P{patient}"
        file.set_pixel_data(pixels, "MONOCHROME2", 8, generate_instance_uid=False)
        (folder / label).mkdir(exist_ok=True)
        file.save_as(folder / label / f"{patient * SLICES + number}.dcm", enforce_file_format=True)
    return {"data_path": folder}, "PatientID"


@pytest.mark.parametrize("layout", [as_near_copies, as_a_list, as_names, as_dicom])
def test_a_patient_stays_on_one_side_and_the_report_says_how_they_were_found(layout, tmp_path):
    (data := tmp_path / "data").mkdir()
    flags, way = layout(data)
    found = diptych.linear(**flags, init_weight="pixels", exp_dir=tmp_path / "scores")
    assert (found.images, found.constant_top1) == (PATIENTS * SLICES, 50)
    assert PATIENTS <= found.groups <= PATIENTS + 4 * (layout is as_near_copies)  # the search misses a few in a hundred
    assert found.top1_low < 50 and found.top1 < 75 and found.top1_high - found.top1_low > 25
    page = found.report.read_text()
    assert way in page and f"{found.top1:.1f}% (95% interval {found.top1_low:.1f} to {found.top1_high:.1f})" in page
    assert diptych.knn(**flags, init_weight="pixels").groups < PATIENTS / 3


def test_without_the_groups_those_scores_would_mislead(tmp_path):
    flags, _ = as_a_list(tmp_path)
    assert diptych.linear(**flags, init_weight="pixels", group_column="none").top1_low > 80


def test_a_packed_copy_keeps_its_patients(tmp_path):
    (data := tmp_path / "data").mkdir()
    diptych.pack(**as_dicom(data)[0], out=tmp_path / "packed")
    assert diptych.linear(data_path=tmp_path / "packed", init_weight="pixels").groups == PATIENTS


def test_images_of_val_that_stand_in_train_are_not_scored(images, teacher, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    shutil.copy(data / "train/a/000.png", data / "val/a/again.png")
    Image.open(data / "train/b/001.png").save(data / "val/b/saved_anew.tif")
    assert diptych.linear(data_path=data, init_weight=teacher).images == 12
    run = diptych.finetune(data_path=data, init_weight=teacher, exp_dir=tmp_path / "run", max_steps=1, bs=8)
    assert run.scores["val_images"] == 12 and "2 of the 14" in (run.path / "report.html").read_text()


def test_where_no_honest_score_exists_there_is_a_model_and_no_score(teacher, tmp_path):
    flags = {"data_path": make_images(tmp_path / "data"), "init_weight": teacher, "group_pattern": "^(.)"}
    found = diptych.linear(**flags, out=tmp_path / "c.pth")
    assert found.top1 is None and "No honest score exists" in found.report.read_text()
    assert diptych.load_model(found.path).classes == ["a", "b"]
    with pytest.raises(diptych.UserError, match="No honest score exists: the 24 labelled images form 2 groups"):
        diptych.knn(**flags)
    words = ("--data_path", flags["data_path"], "--group_pattern", "^(.)", "--exp_dir", tmp_path / "run")
    output = run_main("finetune", *TINY, *words, "--max_steps", 2).output
    assert "No honest score exists" in output and "val_top1" not in output


def test_large_images_keep_their_detail_beside_many_small_ones(tmp_path):
    make_images(tmp_path / "data", 8, size=40)
    for path in sorted(tmp_path.glob("data/*/00[0-2].png")):
        Image.open(path).resize((400, 400)).save(path)
    out = diptych.linear(data_path=tmp_path / "data", init_weight="random", model="mini4", out=tmp_path / "c.pth").path
    assert diptych.load_model(out).inputs.input_size == (224, 224)
