"""Which of an image's annotation files make up its mask, by the words that their paths add to the image's.

`7_mask.png` and `7_mask_1.png` are parts of one mask. `7_apple.png` and `leaf/7.png` have titles, which may be classes.
`7_color_mask.png` beside `7_labelIds.png` shows the same in another form, and only the best form is used.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from typing import NamedTuple

from diptych.data.decoding.formats import suffix_of
from diptych.data.sources.layout.content import are_strokes_of
from diptych.data.sources.layout.pairing import sample_key, stem_of
from diptych.data.sources.stores import Store
from diptych.data.sources.words import MASK_WORDS, SPLIT_WORDS, words_of

_BEST, _PLAIN, _OTHER_FORM, _NO_MASK = range(4)
_FORMS = {
    word: form
    for form, words in {
        _BEST: "labelids class classes semantic watershed filled final dense",
        _OTHER_FORM: "color colour colored coloured colors rgb instance instances instanceids inst object objects "
        "panoptic labeltrainids scribble scribbles stroke strokes seeds edge edges boundary boundaries border borders "
        "contour contours coarse gtcoarse",
        _NO_MASK: "viz vis visualization visualisation overlay overlays preview flows outlines weights distance",
    }.items()
    for word in words.split()
}
# These say that a file is a mask, or how it was made, and not what it marks.
_FILLER_WORDS = (
    "png jpg jpeg tif tiff bmp gif npy zip tar parquet bin binary bw map maps pixel pixels id ids index indexed fine "
    "manual target targets output outputs copy new task by tag attribute ref reference annotated labeled "
    "labelled masked segmented roi data set cp tr ts st nd all obj"
)
_FILLERS = MASK_WORDS.union(SPLIT_WORDS, _FILLER_WORDS.split())
_TWO_WORDS = re.compile(r"ground[-_ ]?truth|label[-_ ]?(train)?[-_ ]?ids", re.IGNORECASE)  # which count as one
_NUMBERED_CLASS = re.compile(r"(?:(?<![a-z])(?:class|cls|category)[-_ ]?|^)\d+$", re.IGNORECASE)
_LAST_RESORT = ("npy", "jpg", "jpeg")  # of files that differ only in their ending


class ChosenMask(NamedTuple):
    image: int
    row: int
    title: str
    number: int  # that its name adds last, as in 7_2.png, or -1


class _Kind(NamedTuple):
    title: str
    form: int
    form_words: str


def choose_masks(store: Store, pairs: list[tuple[int, int]]) -> list[ChosenMask]:
    """From (mask, image) rows, in the order of the images."""
    index = store.index
    files_of: dict[int, dict[str, tuple[int, _Kind]]] = defaultdict(dict)  # by image, then by path without its ending
    for mask, image in sorted(pairs, key=lambda pair: (suffix_of(index.name(pair[0])) in _LAST_RESORT, pair[0])):
        name = index.name(mask)
        files_of[image].setdefault(stem_of(name), (mask, _kind_of(name, index.name(image))))
    passed_over = _find_passed_over(store, [list(files.values()) for files in files_of.values()])
    usable = [
        (image, row, kind)
        for image, files in sorted(files_of.items())
        for row, kind in sorted(files.values())
        if kind.form != _NO_MASK and kind not in passed_over
    ]

    # 7_object.png beside 7_hand.png or 7_border.png is no other form of a mask, but a class.
    words = {kind.title or kind.form_words for _, _, kind in usable if kind.title or kind.form == _OTHER_FORM}
    chosen = []
    for image, row, kind in usable:
        title = kind.title or (kind.form_words if kind.form == _OTHER_FORM and len(words) > 1 else "")
        chosen.append(ChosenMask(image, row, title, _added_number(index.name(row), index.name(image))))
    return _without_random_titles(chosen)


def _find_passed_over(store: Store, images: list[list[tuple[int, _Kind]]]) -> set[_Kind]:
    """A form that is passed over for one image is not used for another: strokes alone are an unfinished mask."""
    examples: dict[tuple[_Kind, _Kind], list[tuple[int, int]]] = defaultdict(list)  # by the better kind and the worse
    for files in images:
        best: dict[str, tuple[int, _Kind]] = {}
        for row, kind in sorted(files, key=lambda file: file[1].form):
            best_row, best_kind = best.setdefault(kind.title, (row, kind))
            if kind.form > best_kind.form:
                examples[best_kind, kind].append((best_row, row))
    passed_over = set()
    for (better, worse), pairs in examples.items():
        may_be_filled = better.form == _PLAIN and worse.form_words.startswith("colo")
        passed_over.add(better if may_be_filled and are_strokes_of(store, pairs) else worse)
    return passed_over


def _kind_of(mask: str, image: str) -> _Kind:
    *folders, stem = stem_of(unicodedata.normalize("NFC", mask)).split("/")
    image_parts = stem_of(unicodedata.normalize("NFC", image)).split("/")
    own_folders = [folder for folder in folders if folder not in image_parts]
    words: list[str] = []
    for part in own_folders:
        words += _added_words(part, image_parts[-2:] if re.search(r"\d", part) else image_parts[-2:-1])
    words += _added_words(stem, image_parts[-1:])

    forms = [_FORMS[word] for word in words if word in _FORMS]
    if suffix_of(mask) == "npy":  # a tool's own record, where a picture of the mask lies beside it
        forms.append(_OTHER_FORM)
    title = " ".join(dict.fromkeys(word for word in words if word not in _FORMS and word not in _FILLERS))
    numbered = [_NUMBERED_CLASS.search(part) for part in [*own_folders, "_" + stem.removeprefix(image_parts[-1])]]
    if match := next(filter(None, numbered), None):  # masks/2/7.png and 7_class2.png
        return _Kind(title or match[0], _PLAIN, "")
    return _Kind(title, max(forms, default=_PLAIN), " ".join(word for word in words if word in _FORMS))


def _added_words(part: str, image_parts: list[str]) -> list[str]:
    """The words of one part of a mask's path, less those that the image's name has too."""
    own = Counter(word for name in image_parts for word in words_of(name))
    words = []
    for word in words_of(_TWO_WORDS.sub(lambda match: re.sub(r"[-_ ]", "", match[0].lower()), part)):
        if own[word]:
            own[word] -= 1
        else:
            words.append(word)
    return words


def _added_number(mask: str, image: str) -> int:
    """The last in its name, or else in a folder of its own."""
    image_parts = stem_of(image).split("/")
    *folders, stem = stem_of(mask).split("/")
    own = [part for part in folders if part not in image_parts and sample_key(part) != sample_key(image_parts[-1])]
    own += [stem] * (re.findall(r"\d+", stem) != re.findall(r"\d+", image_parts[-1]))
    numbers = re.findall(r"\d+", "/".join(own))
    return int(numbers[-1]) if numbers and len(numbers[-1]) < 9 else -1


def _without_random_titles(masks: list[ChosenMask]) -> list[ChosenMask]:
    """Where each object's file is named by a hash, hardly a title comes twice."""
    counts = Counter(mask.title for mask in masks if mask.title)
    if 2 * len(counts) <= counts.total() or len(counts) <= 3:
        return masks
    return [mask._replace(title="") for mask in masks]
