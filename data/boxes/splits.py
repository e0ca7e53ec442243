"""The splits that a data set of boxes states in files, where its images lie in one folder."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator

from diptych.data.boxes import formats
from diptych.data.boxes.finding import Finder
from diptych.data.boxes.places import name_key, normal, stem_key
from diptych.data.sources.index import TRAIN
from diptych.data.sources.words import SPLIT_WORDS

Split = tuple[int, str, list[int]]  # the side, the file that states it, and its rows


def stated_sides(finder: Finder) -> tuple[dict[int, int], str]:
    """By row, and where they come from. Empty unless there is a train and another split."""
    homes = dict.fromkeys(home for folder in finder.folders for home in finder.places.homes(folder))
    inside = [home for home in homes if finder.places.is_inside(home)]
    by_coco = [(side, finder.described[row].file, [row]) for row, side in finder.coco_sides.items()]
    for splits in (by_coco, _by_yaml(finder, inside), _by_lists(finder, inside)):
        sides: dict[int, int] = {}
        files: dict[int, str] = {}
        for side, file, rows in sorted(splits, key=lambda split: -split[0]):  # an image in two splits is trained on
            sides |= dict.fromkeys(rows, side)
            files |= {side: finder.places.title(file)} if rows else {}
        if TRAIN in sides.values() and len(set(sides.values())) > 1:
            return sides, ", ".join(dict.fromkeys(files[side] for side in sorted(files)))
    return {}, ""


def _by_yaml(finder: Finder, homes: list[str]) -> Iterator[Split]:
    """A path in a `data.yaml` often starts on another machine, or above the file. So only its end must fit."""
    for home in homes:
        for path in finder.places.files(home, ".yaml", ".yml"):
            with finder.refusing(path):
                content = formats.read_yolo_yaml(formats.to_text(finder.places.read(path), finder.encoding)) or {}
            for word in sorted(content.keys() & SPLIT_WORDS.keys()):
                for entry in content[word] if isinstance(content[word], list) else [content[word]]:
                    yield SPLIT_WORDS[word], path, _rows_at(finder, home, str(entry))


def _rows_at(finder: Finder, home: str, entry: str) -> list[int]:
    parts = [part for part in entry.replace("\\", "/").split("/") if part not in ("", ".", "..")]
    for start in range(len(parts)):
        place = posixpath.join(home, *parts[start:])
        if place in finder.places.files(posixpath.dirname(place), ".txt"):
            return _listed(finder, home, place)
        if rows := [row for folder, own in finder.folders.items() if _is_under(folder, place) for row in own]:
            return rows
    return []


def _by_lists(finder: Finder, homes: list[str]) -> Iterator[Split]:
    """Pascal VOC's `ImageSets/Main/train.txt`, and Darknet's `train.txt`."""
    for home in homes:
        for folder in (f"{home}/ImageSets/Main", f"{home}/ImageSets", home):
            paths = {stem_key(path).lower(): path for path in finder.places.files(normal(folder), ".txt")}
            if "train" not in paths and "trainval" in paths:
                paths["train"] = paths["trainval"]
                paths.pop("val", None)
            if "train" in paths:
                for word in sorted(paths.keys() & SPLIT_WORDS.keys()):
                    yield SPLIT_WORDS[word], paths[word], _listed(finder, home, paths[word])
                break


def _listed(finder: Finder, home: str, path: str) -> list[int]:
    """A line is an image's path, its name or its stem, perhaps followed by its label file's path."""
    by_name = defaultdict(list)
    for row, image in enumerate(finder.images):
        if _is_under(image, home):
            for key in {stem_key(image), name_key(posixpath.basename(image))}:
                by_name[key].append(row)
    with finder.refusing(path):
        lines = formats.to_text(finder.places.read(path), finder.encoding).replace("\\", "/").splitlines()
    rows = []
    for line in filter(None, map(str.strip, lines)):
        for entry in (name_key(line), name_key(line.split()[0])):
            if found := by_name.get(posixpath.basename(entry)):
                folder = posixpath.basename(posixpath.dirname(entry))
                rows += [row for row in found if finder.images[row].split("/")[-2] == folder] or found
                break
    return rows


def _is_under(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")
