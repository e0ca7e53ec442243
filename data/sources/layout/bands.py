"""Noticing that each band or channel of an image is a file of its own."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from diptych.data.sources.layout.pairing import stem_of
from diptych.data.sources.layout.tree import Folder

_BAND = re.compile(
    r"(?:(?<![a-z0-9])(?:b\d\d?a?|[rgb]|red|green|blue|yellow|nir|swir\d?|vv|vh|dapi|hoechst|gfp|rfp|fitc|tritc|cy[35])"
    r"|(?<![a-z])(?:band|ch|chan|channel)[-_ ]?\d\d?|(?<=[-_\d])[cw]\d\d?)(?![a-z0-9])"
    r"|(?<=-)ch\d(?=sk)",  # as Opera Phenix names them
    re.IGNORECASE,
)
_COLOURS = {"red", "green", "blue", "yellow", "b"}  # which are classes, unless another band is among them
_FOLDERS, _FILES = 100, 120  # looked at, and in each


@dataclass(frozen=True)
class BandFiles:
    bands: list[str]
    example: str
    folders_are_no_classes: bool

    def describe(self) -> str:
        return (
            f"Each band or channel seems to be a file of its own ({', '.join(self.bands[:13])}, as in {self.example}), "
            "and each file is read as an image of its own. Stack the bands into one TIFF for each image, or choose one "
            f"with --include, such as --include '*{self.bands[0]}*'."
            + " The folders are not taken as classes; --label_pattern can give labels."
            * self.folders_are_no_classes
        )


def is_band_name(name: str) -> bool:
    return _BAND.fullmatch(name) is not None


def find_band_files(folders: list[Folder], labels: dict[Folder, str]) -> BandFiles | None:
    """Looks at a sample: most files must be in sets whose paths differ only in a band's name."""
    classes = {name.lower() for name in labels.values()}
    by_band_folder = all(map(is_band_name, classes)) and not classes <= _COLOURS
    sets: dict[tuple[Folder | None, str], set[str]] = defaultdict(set)
    looked, example = 0, ""
    for folder in folders[:: 1 + len(folders) // _FOLDERS]:
        for file in sorted(folder.files)[:_FILES]:
            looked += 1
            stem = stem_of(file)
            if by_band_folder and folder in labels:
                sets[None, stem.replace(labels[folder], "")].add(labels[folder])
            elif matches := list(_BAND.finditer(stem)):
                band = matches[-1]
                is_snapshot = file.lower().endswith(("jpg", "jpeg")) and len(band[0]) == 2  # b1.jpg and b2.jpg
                if is_snapshot:
                    continue
                sets[folder, f"{stem[: band.start()]}/{stem[band.end() :]}"].add(band[0])
            else:
                continue
            example = example or f"{folder.path}/{file}".removeprefix("/")
    kinds = Counter(frozenset(bands) for bands in sets.values() if len(bands) > 1)
    if not kinds:
        return None
    ((bands, count),) = kinds.most_common(1)
    if count < 2 or 2 * sum(len(kind) * number for kind, number in kinds.items()) <= looked:
        return None
    sets_in_folder = Counter(folder for folder, _ in sets)
    is_patch = [folder in labels and _is_named_after_patch(folder, labels) for folder in sets_in_folder if folder]
    one_set_each = max(sets_in_folder.values()) == 1
    return BandFiles(sorted(bands), example, by_band_folder or (one_set_each and any(is_patch)))


def _is_named_after_patch(folder: Folder, labels: dict[Folder, str]) -> bool:
    """patch_7/B02.tif and 000017/spring/B02.tif are. forest/patch_7/B02.tif has a class."""
    return labels[folder] == folder.parts[-1] or any(char.isdecimal() for char in labels[folder])
