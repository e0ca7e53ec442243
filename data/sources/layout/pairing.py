"""Which image a mask belongs to, by what their paths share once words such as `images` and `mask` are set aside."""

import re
from collections.abc import Container, Iterable

from diptych.data.sources.layout.tree import Folder, Parts
from diptych.data.sources.layout.words import IMAGE_WORDS, MASK_WORDS, is_image_name, is_mask_name, split_named

# Besides the words for images and masks, these say what kind of file it is, and not what it shows.
_ROLE_WORDS = MASK_WORDS | IMAGE_WORDS | {"sat", "cp", "ground", "color", "colour", "leftimg"}
_TOKENS = re.compile(r"[^\W\d_]+|\d+")
_AMBIGUOUS = -1
_MAX_TAIL = 2  # tokens that a mask's name may add, as in x_L.png and x_mask_1.png


def stem_of(file: str) -> str:
    return file.rpartition(".")[0] or file


def tokens_of(stem: str) -> list[str]:
    return _TOKENS.findall(stem.lower().replace("leftimg8bit", "leftimg"))


def sample_key(stem: str) -> Parts:
    """`img_07`, `07_mask` and `mask07` are all sample 07."""
    return tuple(token for token in tokens_of(stem) if token not in _ROLE_WORDS)


def preference(name: str) -> int:
    """Lower for the mask that gives a class for each pixel, where an image has several."""
    name = name.lower()
    is_other = re.search(r"colou?r|instance|object|panoptic|flows|outlines|\.npy$", name) is not None
    return 2 * is_other + (re.search(r"labelids|class", name) is None)


class Pairing:
    """Finds an image by its folders and name, by the same without its split, or by its name alone."""

    def __init__(self, images: Iterable[Folder], known_masks: Container[int]) -> None:
        self.rows: dict[tuple[object, Parts], int] = {}
        for folder in images:
            places = set(_places(folder, None))
            for file, row in zip(folder.files, folder.rows):
                if row in known_masks:
                    continue
                key = sample_key(stem_of(file))
                for place in places:
                    self.rows[place, key] = _AMBIGUOUS if (place, key) in self.rows else row

    def pairs(self, folder: Folder, role_depth: int) -> list[tuple[int, int]]:
        """(mask, image) rows for a folder whose part at `role_depth` says that it holds masks."""
        places = _places(folder, role_depth)
        found = ((row, self._find(places, stem_of(file))) for file, row in zip(folder.files, folder.rows))
        return [(mask, image) for mask, image in found if image is not None]

    def has_namesake(self, file: str) -> bool:
        return (None, sample_key(stem_of(file))) in self.rows

    def _find(self, places: list[object], stem: str) -> int | None:
        key = sample_key(stem)
        for tail in range(max(1, min(_MAX_TAIL + 1, len(key)))):
            for place in places:
                if (row := self.rows.get((place, key[: len(key) - tail]), _AMBIGUOUS)) != _AMBIGUOUS:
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
