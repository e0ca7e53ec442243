"""The words that data sets use in the names of their folders and files."""

import re
from collections.abc import Collection
from functools import lru_cache

from diptych.data.sources.index import DEV, HOLDOUT, TEST, TRAIN, VAL


def _word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


SPLIT_WORDS = {
    word: side
    for side, words in {
        TRAIN: "train training trn trainset",
        VAL: "val valid validation validate validating valset validset",
        DEV: "dev devel development devset",
        TEST: "test testing tst testset",
        HOLDOUT: "eval evaluation holdout heldout",
    }.items()
    for word in words.split()
}
MASK_WORDS = _word_set(
    "mask masks seg segs segm segmentation segmentations segmap segmaps semantic panoptic label labels labelmap "
    "labelmaps lbl labelids instanceids labeltrainids gt gts gtfine gtcoarse groundtruth groundtruths truth ann anno "
    "annos annot annots annotation annotations trimap trimaps matte mattes flows outlines"
)
IMAGE_WORDS = _word_set(
    "image images img imgs jpegimages pngimages leftimg8bit photo photos pictures pics frame frames input inputs "
    "original originals raw rgb scan scans"
)
# Names that say nothing about what a picture shows, so that a folder named only with them is no class.
_PLAIN_WORDS = _word_set(
    "image images img imgs jpegimages pngimages data dataset set sets split files jpg jpeg png tif tiff dicom "
    "unlabeled unlabelled"
)
SHARD_WORDS = frozenset(("shard", "shards", "part", "parts", "chunk", "batch", "of"))
_NEGATIONS = frozenset(("no", "non", "not", "with", "without", "wo"))  # with_mask/ and no_mask/ are classes

_JOINED = re.compile(r"^(train|val|test)(?=annot|val$|masks?$|labels?$|images?$|imgs?$|data$)")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])")
_LETTERS = re.compile(r"[^\W\d_]+")


@lru_cache(maxsize=1 << 14)
def words_of(name: str) -> tuple[str, ...]:
    """`SegmentationClass`, `train2017` and `valannot` give (segmentation, class), (train,) and (val, annot)."""
    if name.lower() in IMAGE_WORDS:
        return (name.lower(),)
    if match := re.fullmatch(r"(images|labels)(Tr|Ts)", name):  # nnU-Net's
        return match[1], {"Tr": "train", "Ts": "test"}[match[2]]
    return tuple(_LETTERS.findall(_JOINED.sub(r"\1 ", _CAMEL_CASE.sub(" ", name).lower())))


def split_named(name: str) -> int | None:
    """The split that a name mentions, if it mentions just one. `trainval` is for training."""
    sides = {SPLIT_WORDS[word] for word in words_of(name) if word in SPLIT_WORDS}
    return min(sides) if len(sides) == 1 or sides == {TRAIN, VAL} else None


def split_of_path(folder: str) -> int | None:
    return next((side for part in folder.split("/") if (side := split_named(part)) is not None), None)


def splits_among(names: Collection[str]) -> dict[str, int]:
    """Which of some neighbouring names are splits. `bullet_train` and `test_tube` are not; `seg_train` beside
    `seg_test` is, and so is `train_images`. Bare words come first: `train` beside `train_extra` is the only train."""
    named = {name: side for name in names if (side := split_named(name)) is not None}
    rests = {name: tuple(word for word in words_of(name) if word not in SPLIT_WORDS) for name in named}
    found = {name: side for name, side in named.items() if name.lower() in SPLIT_WORDS}
    bare = set(found.values())
    settled = {side == TRAIN for side in bare}
    kinds = {(rests[name], side == TRAIN) for name, side in named.items()}
    for name, side in named.items():
        has_partner = (rests[name], side != TRAIN) in kinds
        is_open = (side == TRAIN) not in settled or (side == TEST and TEST not in bare)
        if is_open and (has_partner or _PLAIN_WORDS.issuperset(rests[name])):
            found[name] = side
    return found


def is_mask_name(name: str) -> bool:
    words = words_of(name)
    return not MASK_WORDS.isdisjoint(words) and _NEGATIONS.isdisjoint(words)


def is_image_name(name: str) -> bool:
    """Such as `images`, `JPEGImages` or `train_imgs`."""
    words = words_of(name)
    return not IMAGE_WORDS.isdisjoint(words) and MASK_WORDS.isdisjoint(words)


def is_plain_name(name: str) -> bool:
    """Such as `images`, `images_001` or `data`."""
    words = words_of(name)
    return bool(words) and _PLAIN_WORDS.issuperset(words)


def is_part_name(name: str) -> bool:
    """Such as `images_001` or `HAM10000_images_part_1`: one piece of a data set that was too large for one folder."""
    words = set(words_of(name))
    numbered = name[-1:].isdecimal() and not words.isdisjoint(_PLAIN_WORDS | {"shard", "chunk"})
    return numbered and (words <= _PLAIN_WORDS or not words.isdisjoint(SHARD_WORDS))
