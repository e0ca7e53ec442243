"""Images that have a file for each band or channel: files whose paths differ only in a band's name."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from diptych.data.sources.layout.content import are_bands
from diptych.data.sources.layout.pairing import stem_of
from diptych.data.sources.layout.tree import Folder, Parts
from diptych.data.sources.stores import Store
from diptych.data.sources.words import is_mask_name

_BAND = re.compile(
    r"(?:(?<![a-z0-9])(?:b\d\d?a?|[rgb]|red|green|blue|yellow|nir|swir\d?|vv|vh|hh|hv"
    r"|dapi|hoechst|gfp|rfp|fitc|tritc|cy[35])"
    r"|(?<![a-z])(?:band|ch|chan|channel)[-_ ]?\d\d?|(?<=[-_\d])[cw]\d\d?)(?![a-z0-9])"
    r"|(?<=-)ch\d(?=sk)",  # as Opera Phenix names them
    re.IGNORECASE,
)
_VAGUE = re.compile(r"b\d|[cw]\d\d?", re.IGNORECASE)  # also batches, cameras and weeks: so in folders and JPEGs
_COLOURS = ("r", "red", "g", "green", "b", "blue", "yellow")  # in the order of the bands
_FOLDERS, _FILES = 100, 120  # glanced at, and in each
_LEAST_SHARE = 0.1  # of those, that name a band
_LOOKS = 3  # images whose pixels are looked at


@dataclass(frozen=True)
class BandFiles:
    names: list[str]
    images: list[list[int]]  # the rows of each image's bands, in the order of `names`
    left_over: list[int]  # the rows of bands that make no whole image
    folders: list[Folder]  # as if each image were one file, with the row of its first band and no band in its path


@dataclass(frozen=True)
class _Image:
    """What the files of one image share. Files that a list gives different labels or splits are different images."""

    parts: Parts
    stem: str
    side: int | None
    stated: tuple[int, int]


def is_band_name(name: str) -> bool:
    return _BAND.fullmatch(name) is not None


def find_band_files(folders: list[Folder], store: Store) -> BandFiles | None:
    """Most files, masks aside, must be in sets of the same bands, and must hold one band each."""
    glanced = [(folder, file) for folder in folders[:: 1 + len(folders) // _FOLDERS] for file in folder.files[:_FILES]]
    if sum(bool(_band_of(folder.parts, file)) for folder, file in glanced) <= _LEAST_SHARE * len(glanced):
        return None
    labels, sides = (store.index.arrays[key] for key in ("labels", "is_val"))
    files_of: dict[_Image, dict[str, int]] = defaultdict(dict)
    others = 0
    for folder in folders:
        for file, row in zip(folder.files, folder.rows):
            if any(map(is_mask_name, (*folder.parts[-1:], stem_of(file)))):
                continue
            if (band := _band_of(folder.parts, file)) is None:
                others += 1
                continue
            parts = tuple(filter(None, (_without(band, part) for part in folder.parts)))
            image = _Image(parts, _without(band, stem_of(file)), folder.side, (labels.item(row), sides.item(row)))
            others += files_of[image].setdefault(band, row) != row

    kinds = Counter(frozenset(files) for files in files_of.values() if len(files) > 1)
    names = sorted(max(kinds, key=lambda kind: kinds[kind] * len(kind), default=()), key=_band_order)
    whole = {image: [files[name] for name in names] for image, files in files_of.items() if files.keys() >= set(names)}
    if not names or 2 * len(whole) * len(names) <= others + sum(map(len, files_of.values())):
        return None
    if len({name[0].lower() for name in names if re.fullmatch(r"[a-zA-Z]\d+", name)}) > 1:  # B02 and C02 are wells
        return None
    if len(whole) < 2 and all(_VAGUE.fullmatch(name) or name.lower() in _COLOURS for name in names):
        return None
    images = sorted(whole.values())
    may_be_tinted = not any(name.lower() in _COLOURS for name in names)  # a red picture may just show a red thing
    if not all(are_bands(store, rows, may_be_tinted) for rows in images[:: 1 + len(images) // _LOOKS]):
        return None
    band_rows = {row for files in files_of.values() for row in files.values()}
    left_over = sorted(band_rows.difference(*images))
    return BandFiles(names, images, left_over, _as_one_file_each(folders, band_rows, whole))


def _band_of(parts: Parts, file: str) -> str | None:
    """The last band that the file's name mentions, or else its folders'."""
    is_jpeg = file.lower().endswith(("jpg", "jpeg"))
    if bands := _BAND.findall(stem_of(file)):
        return None if is_jpeg and _VAGUE.fullmatch(bands[-1]) else bands[-1]
    in_folders = [band for part in parts[-2:] for band in _BAND.findall(part) if not _VAGUE.fullmatch(band)]
    return in_folders[-1] if in_folders else None


def _without(band: str, name: str) -> str:
    """`p7_B02_10m` is `p7_10m`."""
    found = [match for match in _BAND.finditer(name) if match[0].lower() == band.lower()]
    if not found:
        return name
    return (name[: found[-1].start()].rstrip("-_. ") + name[found[-1].end() :]).lstrip("-_. ")


def _band_order(name: str) -> tuple[int, list[int], str]:
    """Red, green and blue come first, and B8A between B08 and B09."""
    colour = _COLOURS.index(name.lower()) if name.lower() in _COLOURS else len(_COLOURS)
    return colour, [int(number) for number in re.findall(r"\d+", name)], name.lower().replace("0", "")


def _as_one_file_each(folders: list[Folder], band_rows: set[int], whole: dict[_Image, list[int]]) -> list[Folder]:
    by_place: dict[tuple[Parts, int | None], Folder] = {}

    def add(parts: Parts, side: int | None, file: str, row: int) -> None:
        folder = by_place.setdefault((parts, side), Folder("/".join(parts), parts=parts, side=side))
        folder.files.append(file)
        folder.rows.append(row)

    for image, rows in whole.items():
        add(image.parts, image.side, f"{image.stem or 'image'}.tif", rows[0])
    for folder in folders:
        for file, row in zip(folder.files, folder.rows):
            if row not in band_rows:
                add(folder.parts, folder.side, file, row)
    return list(by_place.values())
