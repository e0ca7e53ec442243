"""Images with boxes, written as the tools of each format write them."""

import csv
import json
from pathlib import Path

import numpy as np
from PIL import Image

COLOURS = {"blue": (60, 60, 210), "red": (210, 60, 60)}


def draw_scene(rng, shape=(32, 48), objects=2):
    """Red and blue rectangles on noise, which do not touch. A box is its class, x1, y1, x2 and y2."""
    pixels, boxes = np.full((*shape, 3), 110.0), []
    while len(boxes) < objects:
        height, width = rng.integers(9, 14, 2).tolist()
        top, left = int(rng.integers(shape[0] - height + 1)), int(rng.integers(shape[1] - width + 1))
        if (pixels[max(0, top - 2) : top + height + 2, max(0, left - 2) : left + width + 2] == 110).all():
            name = sorted(COLOURS)[len(boxes) % 2]
            pixels[top : top + height, left : left + width] = COLOURS[name]
            boxes.append((name, left, top, left + width, top + height))
    return (pixels + rng.normal(0, 12, pixels.shape)).clip(0, 255).astype(np.uint8), boxes


def make_scenes(count, seed=0, **options):
    """By stem, the pixels and the boxes."""
    rng = np.random.default_rng(seed)
    return {f"{seed}_{number:03}": draw_scene(rng, **options) for number in range(count)}


def make_boxed(folder, count=12, seed=0):
    return write_yolo(folder, make_scenes(count, seed))


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def write_images(folder, scenes):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for stem, (pixels, _) in scenes.items():
        Image.fromarray(pixels).save(Path(folder, f"{stem}.png"))


def yolo_text(boxes, shape, classes):
    height, width = shape[:2]
    return "".join(
        f"{classes.index(name)} {(x1 + x2) / 2 / width:.6f} {(y1 + y2) / 2 / height:.6f} {(x2 - x1) / width:.6f} "
        f"{(y2 - y1) / height:.6f}\n"
        for name, x1, y1, x2, y2 in boxes
    )


def write_yolo(folder, scenes, images="images", labels="labels", classes=("red", "blue"), names="data.yaml"):
    write_images(Path(folder, images), scenes)
    for stem, (pixels, boxes) in scenes.items():
        write(Path(folder, labels, f"{stem}.txt"), yolo_text(boxes, pixels.shape, classes))
    listed = f"names: {json.dumps(classes, ensure_ascii=False)}" if names.endswith("yaml") else "\n".join(classes)
    write(Path(folder, names), listed)
    return Path(folder)


def voc_text(boxes, shape, extra=""):
    objects = "".join(
        f"<object><name>{name}</name>{extra}<bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin><xmax>{x2}</xmax>"
        f"<ymax>{y2}</ymax></bndbox></object>"
        for name, x1, y1, x2, y2 in boxes
    )
    return f"<annotation><size><width>{shape[1]}</width><height>{shape[0]}</height></size>{objects}</annotation>"


def write_voc(folder, scenes, images="JPEGImages", labels="Annotations"):
    write_images(Path(folder, images), scenes)
    for stem, (pixels, boxes) in scenes.items():
        write(Path(folder, labels, f"{stem}.xml"), voc_text(boxes, pixels.shape))
    return Path(folder)


def coco_content(scenes, classes=("red", "blue"), prefix=""):
    """Its ids have gaps."""
    images, objects = [], []
    for number, (stem, (pixels, boxes)) in enumerate(scenes.items()):
        height, width = pixels.shape[:2]
        images.append({"id": 500 - 3 * number, "file_name": f"{prefix}{stem}.png", "height": height, "width": width})
        for name, x1, y1, x2, y2 in boxes:
            ids = {"id": len(objects) + 1, "image_id": images[-1]["id"], "category_id": 5 * classes.index(name) + 2}
            objects.append(ids | {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0})
    categories = [{"id": 5 * number + 2, "name": name} for number, name in enumerate(classes)]
    return {"images": images, "annotations": objects, "categories": [{"id": 0, "name": "everything"}, *categories]}


def write_coco(folder, scenes, images="images", file="annotations/instances.json", **options):
    write_images(Path(folder, images), scenes)
    write(Path(folder, file), json.dumps(coco_content(scenes, **options)))
    return Path(folder)


def boxes_in(table, name):
    """The corners that predict's table has for an image."""
    with table.open() as file:
        rows = [row for row in csv.DictReader(file) if row["path"] == name and row["label"]]
    return np.array([[float(row[corner]) for corner in ("x1", "y1", "x2", "y2")] for row in rows]).reshape(-1, 4)
