"""Which image a mask belongs to, by what their paths share once words such as `images` and `mask` are set aside."""

import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace

from diptych.data.sources.layout.tree import Folder, Parts
from diptych.data.sources.words import IMAGE_WORDS, MASK_WORDS, is_image_name, is_mask_name, split_named

# Besides the words for images and masks, these say what kind of file it is, and not what it shows.
_ROLE_WORDS = MASK_WORDS | IMAGE_WORDS | {"sat", "cp", "ground", "color", "colour", "leftimg"}
_ROLE_WORDS |= {"jpg", "jpeg", "png", "tif", "tiff", "bmp"}  # 7.jpg.png is the mask of 7.jpg
_TOKENS = re.compile(r"[^\W\d_]+|\d+")
_AMBIGUOUS = -1
_MAX_TAIL = 8  # tokens that a mask's name may add, as in x_L.png, x_mask_1.png and x-by-3-tag-traffic light-0.png
_MAX_HEAD = 3  # words that it may put first, as in apple_x.png


def stem_of(file: str) -> str:
    return file.rpartition(".")[0] or file


def tokens_of(stem: str) -> list[str]:
    return _TOKENS.findall(stem.lower().replace("leftimg8bit", "leftimg"))


def sample_key(stem: str) -> Parts:
    """`img_07`, `07_mask` and `mask07` are all sample 07."""
    return tuple(token for token in tokens_of(stem) if token not in _ROLE_WORDS)


def shape_of(key: Parts) -> Parts:
    """What the names of one series share."""
    return tuple("#" if token.isdecimal() else token for token in key)


def keys_of_image(key: Parts, image_shapes: Container[Parts]) -> Iterator[Parts]:
    """What the image of a mask with this key may be called, the likeliest first. Where images are named like the mask
    itself, as 1_1.jpg is like 1_2.png, nothing was added: its image is missing, and 1.jpg is another."""
    for tail in range(max(1, min(_MAX_TAIL + 1, len(key)))):
        yield (shorter := key[: len(key) - tail])
        if shape_of(shorter) in image_shapes:
            return
    for head in range(1, min(_MAX_HEAD + 1, len(key))):
        if key[head - 1].isdecimal():
            return
        yield from (key[head : len(key) - tail] for tail in (0, 1) if head + tail < len(key))


class Pairing:
    """Finds an image by its folders and name, by the same without its split, or by its name alone."""

    def __init__(self, images: Iterable[Folder], known_masks: Container[int]) -> None:
        self.rows: dict[tuple[object, Parts], int] = {}
        self.shapes: set[Parts] = set()
        self.only_images: dict[Parts, int] = {}  # by a sample's folder, which holds it directly or in images/
        for folder in images:
            places = set(_places(folder, None))
            sample = folder.parts[:-1] if folder.parts and is_image_name(folder.parts[-1]) else folder.parts
            for file, row in zip(folder.files, folder.rows):
                if row in known_masks:
                    continue
                key = sample_key(stem_of(file))
                self.shapes.add(shape_of(key))
                self.only_images[sample] = _AMBIGUOUS if sample in self.only_images else row
                for place in places:
                    self.rows[place, key] = _AMBIGUOUS if (place, key) in self.rows else row

    def pairs(self, folders: dict[Folder, int]) -> list[tuple[int, int]]:
        """(mask, image) rows for folders, each with the depth of the part that says that it holds masks."""
        by_file: list[tuple[int, int]] = []  # masks/apple/7.png
        by_folder: list[tuple[int, int]] = []  # masks/7/apple.png, or 7/masks/apple.png beside 7/images/
        for folder, role_depth in folders.items():
            places = _places(folder, role_depth)
            found = ((row, self._find(places, stem_of(file))) for file, row in zip(folder.files, folder.rows))
            by_file += [(mask, image) for mask, image in found if image is not None]
            if (owner := self._owner_of(folder, role_depth)) is not None:
                by_folder += [(mask, owner) for mask in folder.rows]
        return max(by_file, by_folder, key=lambda pairs: (len({image for _, image in pairs}), len(pairs)))

    def has_namesake(self, file: str) -> bool:
        return (None, sample_key(stem_of(file))) in self.rows

    def _owner_of(self, folder: Folder, role_depth: int) -> int | None:
        only_image = self.only_images.get(folder.parts[:role_depth], _AMBIGUOUS)
        if only_image != _AMBIGUOUS and role_depth:
            return only_image
        for depth in range(role_depth, len(folder.parts)):
            if not sample_key(folder.parts[depth]):
                continue
            places = _places(replace(folder, parts=folder.parts[:depth]), role_depth)
            if (image := self._find(places, folder.parts[depth])) is not None:
                return image
        return None

    def _find(self, places: list[object], stem: str) -> int | None:
        for key in keys_of_image(sample_key(stem), self.shapes):
            for place in places:
                if (row := self.rows.get((place, key), _AMBIGUOUS)) != _AMBIGUOUS:
                    return row
        return None


def _places(folder: Folder, role_depth: int | None) -> list[object]:
    """From the most exact to the least. train_masks/ is in the same place as train/."""
    side = next((named for part in reversed(folder.parts) if (named := split_named(part)) is not None), folder.side)
    names = tuple(
        part
        for depth, part in enumerate(folder.parts)
        if depth != role_depth and split_named(part) is None and not is_image_name(part) and not is_mask_name(part)
    )
    return [(side, names), ("any split", names), (side, None), None]
