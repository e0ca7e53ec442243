"""What the files of COCO, YOLO and Pascal VOC state. Nothing here looks at an image."""

import codecs
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from xml.etree import ElementTree

import yaml

from diptych.data.boxes.stored import CROWD, DIFFICULT, PLAIN

COCO, VOC, YOLO = "COCO", "Pascal VOC", "YOLO"
LARGEST_SHARE = 1.5  # of a side. A YOLO box may overhang its image, but beyond this its numbers are no shares


class Malformed(Exception):
    """A file that cannot be read. The message follows its name."""


class StatedBox(NamedTuple):
    corners: tuple[float, float, float, float]  # x1, y1, x2, y2, from 0
    name: str
    kind: int
    place: str  # in its file, such as "line 3"


@dataclass
class StatedImage:
    """What a file says of one image."""

    boxes: list[StatedBox] = field(default_factory=list)
    shape: tuple[int, int] | None = None  # the height and width that it states
    in_shares: bool = False  # of the image's sides, and not in pixels
    file_name: str = ""
    image_id: int | str | None = None
    fault: str = ""  # why its boxes cannot all be read


class CocoFile(NamedTuple):
    images: list[StatedImage]
    category_ids: dict[str, Any]
    strays: int  # annotations of images that it does not list


class YoloSettings(NamedTuple):
    names: dict[int, str] | None = None  # without them, a class is called by its number
    has_keypoints: bool = False


def to_text(content: bytes, encoding: str | None) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell writes
        encoding = "utf-16"
    for tried in ("utf-8-sig", encoding):
        try:
            return content.decode(tried or "utf-8")
        except UnicodeError:
            continue
    raise Malformed(f"is not {encoding or 'UTF-8'} text; --encoding names another, such as gbk or cp1252")


def looks_like_coco(content: bytes) -> bool:
    """Also one that is cut short. A list is COCO's results, which are no labels."""
    content = content.replace(b"\0", b"")
    is_object = content.lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")[:1] == b"{"
    return is_object and (b'"file_name"' in content or (b'"bbox"' in content and b'"image_id"' in content))


def read_coco(text: str) -> CocoFile | None:
    """None for COCO's other files, which have captions, panoptic segments or no annotations."""
    try:
        content = json.loads(text)
        if not {"images", "annotations", "categories"} <= content.keys():
            return None
        if any("segments_info" in entry or "caption" in entry for entry in content["annotations"][:1]):
            return None
        return _coco_file(content)
    except json.JSONDecodeError as error:
        raise Malformed(f"is not valid JSON ({error.msg}, line {error.lineno})") from None
    except KeyError as error:
        raise Malformed(f"has an entry without {error}") from None
    except (TypeError, ValueError, AttributeError, RecursionError, OverflowError) as error:
        raise Malformed(f"is not laid out as COCO's files are ({error})") from None


def _coco_file(content: Mapping[str, Any]) -> CocoFile:
    """Ids are matched as text, since some tools quote them in one list and not in another."""
    names = {str(entry["id"]): _clean(entry["name"]) for entry in content["categories"]}
    images: dict[str, StatedImage] = {}
    for entry in content["images"]:
        if str(entry["id"]) in images:
            raise Malformed(f"gives two images the id {entry['id']}, so their boxes cannot be told apart")
        shape = _shape(entry.get("height"), entry.get("width"))
        images[str(entry["id"])] = StatedImage(shape=shape, file_name=str(entry["file_name"]), image_id=entry["id"])
    strays = 0
    for number, entry in enumerate(content["annotations"], 1):
        place = f"annotation {entry.get('id', number)}"
        if (image := images.get(str(entry["image_id"]))) is None:
            strays += 1
        elif (name := names.get(str(entry.get("category_id")))) is None:
            image.fault = f"{place} has the category_id {entry.get('category_id')}, which is not among the categories"
        elif (corners := _coco_corners(entry)) is None:
            image.fault = f"{place} has no bbox of four numbers"
        else:
            image.boxes.append(StatedBox(corners, name, CROWD if _is_set(entry.get("iscrowd")) else PLAIN, place))
    ids = {_clean(entry["name"]): entry["id"] for entry in content["categories"]}
    return CocoFile(list(images.values()), ids, strays)


def _coco_corners(entry: Mapping[str, Any]) -> tuple[float, float, float, float] | None:
    try:
        if not entry.get("bbox"):
            return _around([float(value) for polygon in entry["segmentation"] for value in polygon])
        x, y, width, height = map(float, entry["bbox"])
    except (KeyError, TypeError, ValueError):
        return None
    return x, y, x + width, y + height


def looks_like_voc(content: bytes) -> bool:
    return re.search(rb"<annotation[\s>/]", content[:4096].replace(b"\0", b"")) is not None


def read_voc(content: bytes, encoding: str | None) -> StatedImage:
    """Its corners are the first and the last pixel inside, counted from 1."""
    declared = re.match(rb"<\?xml[^>]*encoding=[\"']([\w-]+)", content)
    try:
        text = to_text(content, encoding or (declared[1].decode() if declared else None))
        if "<!ENTITY" in text:
            raise Malformed("declares XML entities, which are not expanded")
        root = ElementTree.fromstring(text.strip())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise Malformed(f"is not valid XML ({error})") from None
    if root.tag != "annotation":
        raise Malformed("is no Pascal VOC <annotation>")
    image = StatedImage(shape=_shape(root.findtext("size/height"), root.findtext("size/width")))
    for number, entry in enumerate(root.findall("object"), 1):  # and not its parts, such as a person's hands
        texts = [entry.findtext(f"bndbox/{corner}") or "" for corner in ("xmin", "ymin", "xmax", "ymax")]
        try:
            x1, y1, x2, y2 = (float(text.replace(",", ".")) for text in texts)
        except ValueError:
            raise Malformed(f"has no <bndbox> of four numbers in object {number}") from None
        if not (name := _clean(entry.findtext("name") or "")):
            raise Malformed(f"has no <name> in object {number}")
        kind = DIFFICULT if _is_set(entry.findtext("difficult")) else PLAIN
        is_point = x2 <= x1 or y2 <= y1  # a slip of the mouse, which must not become a pixel
        corners = (x1, y1, x2, y2) if is_point else (x1 - 1, y1 - 1, x2, y2)
        image.boxes.append(StatedBox(corners, name, kind, f"object {number}"))
    return image


def looks_like_yolo(content: bytes) -> bool:
    """By its first row, whatever its numbers are. Captions lie beside images under the same names."""
    return re.match(rb"\W*[\w.-]+([ \t,]+[-+.\d][-+.,\deE]*){4}", content[:4096].replace(b"\0", b"")) is not None


def read_yolo(text: str, settings: YoloSettings) -> StatedImage:
    """A row is a class, and then a centre and a size, perhaps with a confidence, or else the points of a polygon."""
    image = StatedImage(in_shares=True)
    for number, line in enumerate(text.splitlines(), 1):
        if not (words := line.split()) or words[0].startswith("#"):
            continue
        try:
            label, *values = (float(word.replace(",", ".")) for word in words)
        except ValueError:
            raise Malformed(f"has something other than numbers on line {number}") from None
        if len(values) in (4, 5) or (settings.has_keypoints and len(values) > 4):
            x, y, width, height = values = values[:4]
            corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        elif len(values) >= 6 and len(values) % 2 == 0:
            corners = _around(values)
        else:
            raise Malformed(f"has {len(words)} numbers on line {number}, which make neither a box nor a polygon")
        if max(values) > LARGEST_SHARE:
            raise Malformed(f"has {max(values):g} on line {number}, and YOLO's numbers are shares of the image's sides")
        if not label.is_integer() or label < 0:
            raise Malformed(f"starts line {number} with {words[0]}, which is no class's number")
        if settings.names is not None and int(label) not in settings.names:
            raise Malformed(f"has the class {int(label)} on line {number}, and the list of classes does not name it")
        name = str(int(label)) if settings.names is None else settings.names[int(label)]
        image.boxes.append(StatedBox(corners, name, PLAIN, f"line {number}"))
    return image


def read_yolo_yaml(text: str) -> dict[str, Any] | None:
    """A `data.yaml` with all its values as text, or `no` and `007` would not stay the names that they are."""
    if not re.search(r"(?m)^\s*(\{.*)?['\"]?names['\"]?\s*:", text):
        return None
    try:
        content = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise Malformed(f"is not valid YAML ({' '.join(str(error).split())})") from None
    return content if isinstance(content, dict) and isinstance(content.get("names"), list | dict) else None


def yolo_settings(content: Mapping[str, Any]) -> YoloSettings:
    names = content["names"]
    pairs = list(names.items() if isinstance(names, dict) else enumerate(names))
    if not all(str(number).isdecimal() and isinstance(name, str) for number, name in pairs):
        raise Malformed("must have a list under `names`, or a name for each number")
    return YoloSettings({int(number): _clean(name) for number, name in pairs}, "kpt_shape" in content)


def read_class_list(text: str) -> YoloSettings:
    """A name on each line."""
    return YoloSettings({number: _clean(line) for number, line in enumerate(text.splitlines()) if line.strip()})


def _around(points: list[float]) -> tuple[float, float, float, float]:
    if any(map(math.isnan, points)):
        return math.nan, math.nan, math.nan, math.nan
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])


def _shape(height: Any, width: Any) -> tuple[int, int] | None:
    """Tools that did not open the image write 0, or nothing."""
    try:
        shape = round(float(height)), round(float(width))
    except (TypeError, ValueError, OverflowError):
        return None
    return shape if min(shape) > 0 else None


def _is_set(value: Any) -> bool:
    return str(value).strip().lower() in ("1", "1.0", "true")


def _clean(name: Any) -> str:
    return unicodedata.normalize("NFC", str(name).strip())
