"""What a tree of files means: which are masks, splits and classes, whatever kind of source holds it."""

import logging
import os
import random

import numpy as np
import pytest
from trees import as_every_kind, as_folder, make_tree, meaning, photo, summary

from diptych.configs.errors import UserError
from diptych.data.decoding.decode import decode
from diptych.data.sources import cache
from diptych.data.sources.opening import open_data

CITY = "aachen_00000#_000019"
# name: pictures, masks, (train, val, classes, images with a mask)
LAYOUTS = {
    "class folders": ("{a,b}/#.png", "", (6, 0, "a b", 0)),
    "wrappers": ("set/v1/{train,val}/{a,b}/#.png", "", (6, 6, "a b", 0)),
    "folders within classes": ("{a,b}/{x,y}/#.png", "", (12, 0, "a b", 0)),
    "test beside val": ("{train,valid,test}/{a,b}/#.png", "", (6, 6, "a b", 0)),
    "dev before test": ("{train,dev}/{a,b}/#.png test/a/0.png", "", (6, 6, "a b", 0)),
    "Training and Testing": ("{Training,Testing}/{a,b}/#.png", "", (6, 6, "a b", 0)),
    "doubled folders": ("seg_{train,test}/seg_{train,test}/{a,b}/#.jpg seg_pred/#.jpg", "", (6, 6, "a b", 0)),
    "training_set": ("{training,test}_set/{a,b}/#.jpg", "", (6, 6, "a b", 0)),
    "trainval": ("{trainval,test}/{a,b}/#.png", "", (6, 6, "a b", 0)),
    "unlabelled images": ("labeled/{a,b}/#.png unlabeled/#.png", "", (9, 0, "a b", 0)),
    "COCO": ("{train,val,test}2017/#.jpg", "", (3, 3, "", 0)),
    "YOLO": ("images/{train,val}/#.jpg", "", (3, 3, "", 0)),
    "Roboflow": ("{train,valid,test}/images/#.jpg", "", (3, 3, "", 0)),
    "flat val/images": ("train/{a,b}/images/#.jpg val/images/#.jpg", "", (6, 3, "a b", 0)),
    "val with one class": ("train/{a,b}/images/#.jpg val/b/images/#.jpg", "", (6, 3, "a b", 0)),
    "images before the classes": ("{train,val}/images/{a,b}/#.jpg", "", (6, 6, "a b", 0)),
    "splits within classes": ("{a,b}/{train,test}/#.jpg", "", (6, 6, "a b", 0)),
    "splits within sites": ("{x,y}/{train,test}/{a,b}/#.jpg", "", (12, 12, "a b", 0)),
    "val beside the classes": ("{a,b}/#.jpg val/{a,b}/0.jpg", "", (6, 2, "a b", 0)),
    "val beside loose images": ("#.jpg val/#.jpg", "", (3, 3, "", 0)),
    "samples beside the data": ("set/{train,val}/{a,b}/#.jpg docs/figure.png cover.png", "", (6, 6, "a b", 0)),
    "numbered parts": ("images_00{1,2}/images/{x,y}#.png", "", (12, 0, "", 0)),
    "a class called train": ("{car,ship,train}/#.jpg", "", (9, 0, "car ship train", 0)),
    "and in splits": ("{train,val}/{car,train}/#.jpg", "", (6, 6, "car train", 0)),
    "classes with split words": ("{bullet_train,test_tube}/#.jpg", "", (6, 0, "bullet_train test_tube", 0)),
    "a class called valid": ("{valid,invalid}/#.jpg", "", (6, 0, "invalid valid", 0)),
    "a class called mask": ("{cap,mask}/#.png", "", (6, 0, "cap mask", 0)),
    "also beside photo": ("{photo,mask,sketch}/#.png", "", (9, 0, "mask photo sketch", 0)),
    "mask and no_mask": ("{train,val}/{mask,no_mask}/#.jpg", "", (6, 6, "mask no_mask", 0)),
    "with_mask": ("{with,without}_mask/{with,without}_mask_#.jpg", "", (6, 0, "with_mask without_mask", 0)),
    "files named after that class": ("{cap,mask}/{cap,mask}_#.jpg", "", (6, 0, "cap mask", 0)),
    "classes called label_0": ("train/label_{0,1}/#.jpg test/#.jpg", "", (6, 3, "label_0 label_1", 0)),
    "augmented copies": ("{a,b}/#.jpg {a,b}/#_flip.jpg", "", (12, 0, "a b", 0)),
    "same name, other ending": ("{a,b}/Imgs/e#.jpg", "{a,b}/Imgs/e#.png", (6, 0, "a b", 6)),
    "the mask is the TIFF": ("#.png", "#.tif", (3, 0, "", 3)),
    "cellpose": ("w#_img.tif", "w#_masks.tif w#_flows.tif w#_img_seg.npy w9_masks.tif", (3, 0, "", 3)),
    "several masks each": ("{a,b}/{a,b}(#).png", "{a,b}/{a,b}(#)_mask.png a/a(1)_mask_1.png", (6, 0, "a b", 6)),
    "masks of that class": ("{cap,mask}/{cap,mask}_#.jpg", "{cap,mask}/{cap,mask}_#_mask.png", (6, 0, "cap mask", 6)),
    "and of another class only": ("{cap,mask}/{cap,mask}_#.jpg", "cap/cap_#_mask.png", (6, 0, "cap mask", 3)),
    "a prefix": ("img_#.png", "mask_#.png", (3, 0, "", 3)),
    "DeepGlobe": ("train/#_sat.jpg valid/1#_sat.jpg", "train/#_mask.png", (3, 3, "", 3)),
    "an unheard-of marker": ("#.png", "#_lesion.png", (3, 0, "", 3)),
    "two unheard-of markers": ("#.y.png", "#.x.png", (3, 0, "", 3)),
    "WebDataset's keys": ("00#.jpg", "00#.seg.png", (3, 0, "", 3)),
    "images and masks": ("images/#.jpg", "masks/#.png", (3, 0, "", 3)),
    "in splits": ("{train,val}/images/#.jpg", "{train,val}/masks/#.png", (3, 3, "", 6)),
    "in classes": ("{a,b}/images/#.png", "{a,b}/masks/#.png", (6, 0, "a b", 6)),
    "mirroring the classes": ("images/{a,b}/#.jpg", "segmentations/{a,b}/#.png", (6, 0, "a b", 6)),
    "beside the classes": ("{a,b}/{a,b}#.jpg", "masks/{a,b}#.png", (6, 0, "a b", 6)),
    "below loose images": ("#.jpg", "labels/#.png", (3, 0, "", 3)),
    "ADE20K": ("images/{training,validation}/#.jpg", "annotations/{training,validation}/#.png", (3, 3, "", 6)),
    "VOC": ("VOC/JPEGImages/{1,2}#.jpg", "VOC/Segmentation{Class,Object}/1#.png", (6, 0, "", 3)),
    "CamVid": ("{train,val}/#.png", "trainannot/#.png val_labels/#_L.png", (3, 3, "", 6)),
    "Carvana": ("train/#.jpg test/1#.jpg", "train_masks/#_mask.gif", (3, 3, "", 3)),
    "ISIC": ("T1_{Training,Validation}_Input/I_#.jpg", "T1_Training_GroundTruth/I_#_segmentation.png", (3, 3, "", 3)),
    "an unheard-of folder": ("images/#_training.tif", "1st_manual/#_manual1.gif", (3, 0, "", 0)),
    "nnU-Net": ("images{Tr,Ts}/c_#_0000.png", "labelsTr/c_#.png", (3, 3, "", 0)),
    "MVTec": ("train/good/#.png test/{good,bent}/#.png", "ground_truth/bent/#_mask.png", (3, 6, "bent good", 3)),
    "all of MVTec": (
        "{cable,pill}/train/good/#.png {cable,pill}/test/{good,bent}/#.png",
        "{cable,pill}/ground_truth/bent/#_mask.png",
        (6, 12, "cable pill", 6),
    ),
    "Cityscapes": (
        f"leftImg8bit/{{train,val,test}}/aachen/{CITY}_leftImg8bit.png",
        f"gtFine/{{train,val,test}}/aachen/{CITY}_gtFine_{{color,labelIds,instanceIds}}.png",
        (3, 3, "", 9),
    ),
    "a file for each band": ("p_{1,2}/p_{1,2}_B{02,03,8A}.tiff", "", (2, 0, "", 0)),
    "a folder for each band": ("B{02,03}/#.tiff", "", (3, 0, "", 0)),
    "bands in classes": ("{a,b}/#_{red,green}.tiff", "", (6, 0, "a b", 0)),
    "bands in patches in classes": ("{a,b}/p#/B{02,03}.tiff", "", (6, 0, "a b", 0)),
    "bands with masks": ("s#_w{1,2}.tiff", "s#_mask.png", (3, 0, "", 3)),
    "bands with a mask in each patch": ("p#/B{02,03}.tiff", "p#/mask.png", (3, 0, "", 3)),
    "38-Cloud": ("train_{red,nir}/{red,nir}_patch_#.tiff", "train_gt/gt_patch_#.png", (3, 0, "", 3)),
    "an image that lacks a band": ("#_ch{1,2}.tiff 7_ch1.tiff", "", (3, 0, "", 0)),
    "wells are no bands": ("plate#_{A,B,C}0{1,2}.tiff", "", (18, 0, "", 0)),
    "photographs are no bands": ("{a,b}/#_{red,green}.png", "", (12, 0, "a b", 0)),
    "colours as bands": ("{red,green,nir}/#.tiff", "", (3, 0, "", 0)),
    "images/ is no class": ("images/#.png depth/1#.png", "", (6, 0, "", 0)),
    "samples are no classes": ("{a,b,c,d,e}/images/0.png", "", (5, 0, "", 0)),
    "places are no classes": ("train/{bonn,ulm}/#.png val/{kiel,jena}/#.png", "", (6, 6, "", 0)),
    "classes of colours": ("{red,green}/#.png", "", (6, 0, "green red", 0)),
}  # fmt: skip


def read(tmp_path, photos, masks="", **options):
    return open_data([as_folder(make_tree(photos, masks), tmp_path)], **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_understood_alike_in_every_kind_of_source(layout, tmp_path):
    photos, masks, expected = LAYOUTS[layout]
    paths = as_every_kind(make_tree(photos, masks), tmp_path)
    splits = open_data([paths.pop("folder")])
    assert summary(splits) == expected
    assert meaning(splits).keys() <= make_tree(photos).keys()
    for kind, path in paths.items():
        found = open_data([path])
        # A pattern's names start at the deepest folder that its matches share.
        assert summary(found) == expected if kind == "pattern" else meaning(found) == meaning(splits), kind


def random_tree(rng):
    """A tree, and what it means by its construction."""
    wrapper = rng.choice(["", "set/", "set/v2/"])
    splits = rng.choice([[""], ["train/"], ["train/", "val/"], ["Training/", "dev/", "test/"], ["train/", "test/"]])
    classes = rng.choice([[""], rng.sample(["cat", "größe", "mask", "car", "7", "two words"], rng.randint(2, 4))])
    style = rng.choice([None, "suffix", "ending", "folder"])
    tree, truth = {}, {}
    for number, split in enumerate(splits):
        for label in classes if number == 0 else rng.sample(classes, rng.randint(1, len(classes))):
            folder = wrapper + split + (label and f"{label}/")
            for stem in rng.sample(range(12), rng.randint(2, 4)):
                name = f"{folder}{'images/' * (style == 'folder')}{stem}.jpg"
                masks = {"suffix": f"{stem}_mask.png", "ending": f"{stem}.png", "folder": f"masks/{stem}.png"}
                mask = folder + masks[style] if style else None
                tree[name] = photo(name)
                if mask:
                    tree[mask] = make_tree("", "m.png")["m.png"]
                truth[name] = (("train", "val", "test")[number], label or None, mask)
    return dict(rng.sample(sorted(tree.items()), len(tree))), truth


@pytest.mark.parametrize("seed", range(40))
def test_a_random_tree_gives_the_same_images_classes_and_splits_in_every_kind_of_source(seed, tmp_path):
    tree, truth = random_tree(random.Random(seed))
    paths = as_every_kind(tree, tmp_path)
    del paths["pattern"]
    for kind, path in paths.items():
        splits = open_data([path])
        assert meaning(splits) == truth, kind
        for index, (name, (_, _, mask)) in enumerate(meaning(splits).items()):
            assert np.array_equal(splits.all.read(index), decode(tree[name])), kind
            if mask:
                [(store, row)] = splits.all.locate_masks(index)
                assert store.head(row, 1 << 20) == tree[mask], kind


@pytest.mark.parametrize(
    ("layout", "image", "mask"),
    [
        ("MVTec", "test/bent/1.png", "ground_truth/bent/1_mask.png"),
        ("MVTec", "test/good/1.png", None),
        ("VOC", "VOC/JPEGImages/11.jpg", "VOC/SegmentationClass/11.png"),
        ("cellpose", "w1_img.tif", "w1_masks.tif"),
        ("CamVid", "val/1.png", "val_labels/1_L.png"),
        ("several masks each", "a/a(1).png", "a/a(1)_mask.png + a/a(1)_mask_1.png"),
        (
            "Cityscapes",
            "leftImg8bit/val/aachen/aachen_000001_000019_leftImg8bit.png",
            "gtFine/val/aachen/aachen_000001_000019_gtFine_labelIds.png",
        ),
    ],
)
def test_an_image_is_paired_with_its_own_mask_of_classes(layout, image, mask, tmp_path):
    assert meaning(read(tmp_path, *LAYOUTS[layout][:2]))[image][2] == mask


@pytest.mark.parametrize(
    ("photos", "words"),
    [
        ("#.jpg #.png", "--exclude '*.png'"),
        ("{noisy,gt}/#.png", "--exclude 'gt/*'"),
        ("{a,b,c,d,e}/images/0.png", "likely samples"),
        ("train/{bonn,ulm}/#.png val/{kiel,jena}/#.png", "no name in common"),
        ("{train,val,extra}/a/#.png", "3 images such as extra/a/0.png lie beside the splits"),
    ],
)
def test_what_stays_ambiguous_is_caplog_with_its_flag(photos, words, tmp_path, caplog):
    read(tmp_path, photos)
    assert any(words in record.message for record in caplog.records if record.levelno == logging.WARNING)


def test_a_class_that_looks_like_the_masks_of_another_stays_with_a_warning(tmp_path, caplog):
    assert summary(read(tmp_path, "X/#.png", "Y/#.png")) == (6, 0, "X Y", 0)
    assert "--exclude 'Y/*'" in caplog.text


def test_the_account_tells_what_was_understood_and_a_plain_layout_gets_no_warning(tmp_path, caplog):
    caplog.set_level(logging.INFO, "diptych")
    read(tmp_path, "{train,val,test}/{a,b}/#.jpg", "train/a/#_mask.png")
    assert caplog.messages == [
        "Found 18 images, 3 of them with a mask.",
        "Classes: 2 (a, b), from folder names.",
        "Splits: 6 in train, 6 in val and 6 in test, from the folders train/, val/, test/.",
        "Left out: 3 files taken for masks or annotations, such as train/a/0_mask.png. "
        "To read them as images, give --include '*' and a pattern for just them.",
    ]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"exclude": ["c"]}, (6, 6, "a b", 3)),
        ({"exclude": ["*/0*", "**/1*"]}, (3, 3, "a b c", 1)),
        ({"exclude": ["val/*"]}, (9, 9, "a b c", 3)),  # test takes its place
        ({"include": ["test"]}, (9, 0, "a b c", 0)),
        ({"include": "*.jpg"}, (9, 9, "a b c", 0)),
        ({"include": ["train/*"]}, (9, 0, "a b c", 3)),
        ({"include": ["*", "*_mask.png"]}, (12, 9, "a b c", 0)),
        ({"label_pattern": r"(\d)\.jpg"}, (9, 9, "0 1 2", 3)),
    ],
)
def test_patterns_choose_the_images_and_their_labels(options, expected, tmp_path):
    paths = as_every_kind(make_tree("{train,val,test}/{a,b,c}/#.jpg", "train/a/#_mask.png"), tmp_path)
    assert {kind: summary(open_data([path], **options)) for kind, path in paths.items()} == dict.fromkeys(
        paths, expected
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_pattern": "("}, "not a regular expression"),
        ({"label_pattern": "cat"}, "0 groups"),
        ({"label_pattern": "(cat)"}, "matches no path. Paths here look like a/0.png"),
        ({"include": ["*.jpg"]}, "No images found.*6 files not matched by --include"),
    ],
)
def test_a_pattern_that_cannot_work_is_refused(options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path, "{a,b}/#.png", **options)


@pytest.mark.parametrize("paths", [["train", "val"], ["*"], ["*/*/*.jpg"], ["train/", "val/", "test"]])
def test_the_parts_of_a_folder_mean_what_the_folder_does(paths, tmp_path):
    whole = read(tmp_path, "{train,val}/{a,b}/#.jpg" if paths == ["train", "val"] else "{train,val,test}/{a,b}/#.jpg")
    (tmp_path / "README.md").write_text("Cats and dogs.")
    assert meaning(open_data([f"{tmp_path}/{path}" for path in paths])) == meaning(whole)


def test_splits_may_be_links_into_a_folder_beside_them(tmp_path):
    as_folder(make_tree("all/{a,b}#.png"), tmp_path)
    for name in os.listdir(tmp_path / "all"):
        link = tmp_path / ("val" if "0" in name else "train") / name[0] / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(tmp_path / "all" / name)
    assert summary(open_data([tmp_path])) == (4, 2, "a b", 0)


def test_a_stray_results_file_hides_no_class_and_a_run_folder_is_named(tmp_path, caplog):
    caplog.set_level(logging.INFO, "diptych")
    tree = make_tree("{a,b,run}/#.png") | dict.fromkeys(("a/eval_results.txt", "b/checkpoint.pth"), b"")
    tree |= dict.fromkeys(("run/stdout_backup.txt", "run/stderr_backup.txt"), b"")
    paths = as_every_kind(tree, tmp_path)
    for kind in ("folder", "tar", "zip"):
        caplog.clear()
        assert summary(open_data([paths[kind]])) == (6, 0, "a b", 0)
        assert "1 folder written by Diptych" in caplog.text


def test_names_that_are_not_utf_8_are_read_and_shown(tmp_path, caplog):
    caplog.set_level(logging.INFO, "diptych")
    top = tmp_path / os.fsdecode(b"d\xe9")
    odd = os.fsdecode(b"caf\xe9")
    as_folder({f"{label}/{odd}.png": photo("x.png") for label in (odd, "b")}, top)
    splits = open_data([top], exclude=[os.fsdecode(b"\xff")])
    assert splits.all.classes == ["b", odd] and splits.all.read(1).shape == (12, 12, 3)
    assert "caf\\udce9" in caplog.text.encode().decode()


def test_the_cache_tells_options_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "CACHE_FROM", 1)
    monkeypatch.setattr(cache, "SETTLING_NS", 0)
    as_folder(make_tree("images/#.png", "masks/#.png"), tmp_path)
    for _ in range(2):
        assert summary(open_data([tmp_path])) == (3, 0, "", 3)
        assert summary(open_data([tmp_path], exclude=["0.png"])) == (2, 0, "", 2)
        assert summary(open_data([tmp_path], include=["0.png"])) == (1, 0, "", 1)
        assert summary(open_data([tmp_path], label_pattern=r"(\d)")) == (3, 0, "0 1 2", 3)
