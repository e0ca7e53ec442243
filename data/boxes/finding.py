"""Which file describes which image. Where several formats do, COCO comes first, then Pascal VOC, then YOLO."""

import contextlib
import functools
import itertools
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from diptych.configs.errors import UserError
from diptych.data.boxes import formats
from diptych.data.boxes.formats import COCO, VOC, YOLO, Malformed, StatedImage, YoloSettings
from diptych.data.boxes.places import Places, name_key, normal, stem_key
from diptych.data.skipped import printable
from diptych.data.sources.words import split_named

CLASS_LISTS = ("classes.txt", "_darknet.labels", "labels.txt", "label_list.txt", "predefined_classes.txt")
_GLANCE = 20  # files, from which a folder's format is told


class Described(NamedTuple):
    format: str
    file: str  # its path; empty for a YOLO image that has none, and so no objects
    stated: StatedImage


@dataclass
class Finder:
    """`images` has the path of each of an index's rows."""

    places: Places
    images: Sequence[str]
    encoding: str | None

    def __post_init__(self) -> None:
        self.described: dict[int, Described] = {}
        self.coco_sides: dict[int, int] = {}  # by row, the split that its file is named after
        self.category_ids: dict[str, int] = {}
        self.notes: list[str] = []
        self.folders: dict[str, list[int]] = defaultdict(list)
        for row, path in enumerate(self.images):
            self.folders[posixpath.dirname(path)].append(row)
        self._by_stem = functools.cache(self._list_by_stem)
        self._settings_in = functools.cache(self._read_settings)

    def find_all(self) -> None:
        served: dict[str, list[int]] = defaultdict(list)  # by file, the rows that it may describe
        for folder, rows in self.folders.items():
            for home in self.places.homes(folder):
                for place in (home, *self.places.label_folders(home)):
                    served[place] += rows
        files = [(path, rows) for place, rows in served.items() for path in self._json_files(place, rows)]
        has_instances = any("instances" in posixpath.basename(path) for path, _ in files)
        for path, rows in files:
            if not (has_instances and "keypoints" in posixpath.basename(path)):
                self.add_coco(path, rows)
        for folder, rows in self.folders.items():
            self._add_voc(folder, [row for row in rows if row not in self.described])
            self._add_yolo(folder, [row for row in rows if row not in self.described])
        self._refuse_shared_files()

    def add_coco(self, path: str, rows: Sequence[int]) -> None:
        with self.refusing(path):
            content = self.places.read(path)
            is_coco = formats.looks_like_coco(content)
            if not (coco := formats.read_coco(formats.to_text(content, self.encoding)) if is_coco else None):
                return
        by_name = defaultdict(list)
        for row in dict.fromkeys(rows):
            for ending in _endings(self.images[row]):
                by_name[ending].append(row)
        side, missing = _split_in(posixpath.splitext(path)[0], self.places.root), []
        for stated in coco.images:
            name = name_key(normal(stated.file_name.replace("\\", "/")))
            alike = next((by_name[ending] for ending in _endings(name) if ending in by_name), [])
            if (found := self._choose(path, name, side, alike)) is None:
                missing.append(stated.file_name)
                continue
            self._describe_by_coco(found, path, stated)
            if side is not None:
                self.coco_sides[found] = min(side, self.coco_sides.get(found, side))
        if len(missing) == len(coco.images):
            return
        self.category_ids |= coco.category_ids
        title = self.places.title(path)
        if missing and self.places.is_inside(path):
            self.notes.append(f"{title} lists {len(missing):,} images that are not here, such as {missing[0]}.")
        if coco.strays:
            self.notes.append(f"{title} has {coco.strays:,} annotations whose image_id is not among its images.")

    @contextlib.contextmanager
    def refusing(self, path: str) -> Iterator[None]:
        """For a file on which many images depend."""
        try:
            yield
        except Malformed as error:
            way_out = f"Repair it, or do without it by --exclude {posixpath.basename(path)}"
            raise UserError(printable(f"{path} {error}. {way_out}")) from None

    def _json_files(self, place: str, rows: Sequence[int]) -> list[str]:
        """Not those that go with one image each."""
        if not (paths := self.places.files(place, ".json")):
            return []
        stems = {stem_key(self.images[row]) for row in rows}
        return [path for path in paths if stem_key(path) not in stems]

    def _choose(self, path: str, name: str, side: int | None, rows: list[int]) -> int | None:
        """Of the images with this file name: one of the file's split whose path ends alike, and then the nearest."""
        ranks = {}
        for row in rows:
            image = name_key(self.images[row])
            shared = posixpath.commonpath([path, self.images[row]])
            own_side = _split_in(posixpath.dirname(self.images[row]), shared)
            is_named = image.endswith(f"/{name}")
            if side is None or own_side in (None, side) or (is_named and "/" in name):
                alike = map(str.__eq__, reversed(name.split("/")), reversed(image.split("/")))
                ranks[row] = sum(itertools.takewhile(bool, alike)), own_side == side, len(shared), -image.count("/")
        highest = max(ranks.values(), default=None)
        best = [row for row, rank in ranks.items() if rank == highest]
        if len(best) > 1:
            one, other = (self.places.title(self.images[row]) for row in best[:2])
            raise UserError(printable(f"{name} in {path} may be {one} or {other}. Put the folder into its file_name."))
        return best[0] if best else None

    def _describe_by_coco(self, row: int, path: str, stated: StatedImage) -> None:
        earlier = self.described.setdefault(row, Described(COCO, path, stated))
        if sorted(box[:3] for box in earlier.stated.boxes) != sorted(box[:3] for box in stated.boxes):
            image = self.places.title(self.images[row])
            if earlier.file == path:
                cause = f"lists both {earlier.stated.file_name} and {stated.file_name}, with different boxes"
                earlier.stated.fault = f"it {cause}"
                return
            raise UserError(
                printable(
                    f"{earlier.file} and {path} give {image} different boxes. Give one of them as --data_path, or "
                    "leave one out with --exclude."
                )
            )

    def _add_voc(self, folder: str, rows: list[int]) -> None:
        for row, path in self._own_files(folder, rows, ".xml", formats.looks_like_voc).items():
            self._describe(row, VOC, path, lambda content: formats.read_voc(content, self.encoding))

    def _add_yolo(self, folder: str, rows: list[int]) -> None:
        files = self._own_files(folder, rows, ".txt", formats.looks_like_yolo)
        for row, path in files.items():
            self._describe(row, YOLO, path, functools.partial(self._read_yolo, folder, posixpath.dirname(path)))
        lacking = [row for row in rows if row not in files]
        if not files or not lacking:
            return
        example = f"{len(lacking):,} images such as {self.places.title(self.images[lacking[0]])} have no .txt file"
        if len(lacking) <= len(files):
            self.described |= {row: Described(YOLO, "", StatedImage()) for row in lacking}
            self.notes.append(f"{example}, which in YOLO means that they show no object.")
        else:
            self.notes.append(
                f"{example}. They are most of their folder, so they are taken to be unlabelled. If they show no "
                "object, give each an empty file."
            )

    def _read_yolo(self, images: str, labels: str, content: bytes) -> StatedImage:
        return formats.read_yolo(formats.to_text(content, self.encoding), self._settings_in(images, labels))

    def _describe(self, row: int, format: str, path: str, read: Callable[[bytes], StatedImage]) -> None:
        try:
            stated = read(self.places.read(path))
        except Malformed as error:
            stated = StatedImage(fault=f"it {error}")
        self.described[row] = Described(format, path, stated)

    def _own_files(self, folder: str, rows: list[int], ending: str, is_one: Callable[[bytes], bool]) -> dict[int, str]:
        """By row, the file that has the image's name."""
        found: dict[int, str] = {}
        for mirror in self.places.mirrors(folder) if rows else ():
            if not (by_stem := self._by_stem(mirror, ending)):
                continue
            names = {row: (stem_key(self.images[row]), name_key(posixpath.basename(self.images[row]))) for row in rows}
            files = {row: by_stem[key] for row, keys in names.items() for key in keys if key in by_stem}
            if files and self._are_of_format(list(files.values()), is_one):
                found = files | found
        return found

    def _are_of_format(self, paths: list[str], is_one: Callable[[bytes], bool]) -> bool:
        """Files that are empty or cannot be read say nothing against it."""
        others = 0
        for path in paths:
            with contextlib.suppress(Malformed):
                if is_one(content := self.places.read(path)):
                    return True
                if (others := others + bool(content.strip())) >= _GLANCE:
                    break
        return not others

    def _list_by_stem(self, folder: str, ending: str) -> dict[str, str]:
        paths = self.places.files(folder, ending)
        return {stem_key(path): path for path in paths if posixpath.basename(path).lower() not in CLASS_LISTS}

    def _read_settings(self, images: str, labels: str) -> YoloSettings:
        """From the nearest list of classes."""
        homes = list(self.places.homes(images))
        beside = [place for home in homes for place in self.places.label_folders(home) if labels.startswith(place)]
        for place in (labels, *beside, *homes):
            if lists := self._class_lists(place):
                (first, settings), *others = lists
                if other := next((path for path, own in others if own.names != settings.names), None):
                    way_out = "Leave one out with --exclude."
                    raise UserError(printable(f"{first} and {other} name the classes differently. {way_out}"))
                return settings
        note = "No data.yaml or classes.txt names the classes, so they are called by their numbers."
        self.notes += [note] * (note not in self.notes)
        return YoloSettings()

    def _class_lists(self, place: str) -> list[tuple[str, YoloSettings]]:
        found = []
        for path in self.places.files(place, ".yaml", ".yml"):
            with self.refusing(path):
                if content := formats.read_yolo_yaml(formats.to_text(self.places.read(path), self.encoding)):
                    found.append((path, formats.yolo_settings(content)))
        if found:
            return found
        for path in self.places.files(place, ".names", *CLASS_LISTS):
            if path.endswith(".names") or posixpath.basename(path).lower() in CLASS_LISTS:
                with self.refusing(path):
                    found.append(
                        (path, formats.read_class_list(formats.to_text(self.places.read(path), self.encoding)))
                    )
        return found

    def _refuse_shared_files(self) -> None:
        rows_of = defaultdict(list)
        for row, described in self.described.items():
            if described.format != COCO and described.file:
                rows_of[described.file].append(row)
        for rows in rows_of.values():
            if len(names := sorted({self.places.title(self.images[row]) for row in rows})) > 1:
                for row in rows:
                    self.described[row].stated.fault = f"it may be about {names[0]} or {names[1]}; rename one"


def _endings(path: str) -> list[str]:
    """The file's name with its folder, and without. Many folders may each have a `0001.jpg`."""
    parts = name_key(path).casefold().split("/")
    return ["/".join(parts[-2:]), parts[-1]]


def _split_in(path: str, top: str) -> int | None:
    """The split that the path's last such part names. Of the parts of `top`, only its own name counts."""
    start = posixpath.dirname(posixpath.commonpath([path, top]))
    sides = (split_named(part) for part in reversed(path[len(start) :].split("/")))
    return next((side for side in sides if side is not None), None)
