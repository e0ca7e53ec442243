"""A tree of files as {path: bytes}, and ways to write it as each kind of source."""

import io
import json
import os
import re
import tarfile
import zipfile
import zlib

import numpy as np
from PIL import Image


def encode(array, name):
    buffer = io.BytesIO()
    if name.endswith(".npy"):
        np.save(buffer, array)
    else:
        Image.fromarray(array).save(buffer, Image.registered_extensions().get(f".{name.rpartition('.')[2]}", "PNG"))
    return buffer.getvalue()


def photo(name):
    """In colour, but for a band, which is grey and ends in .tiff."""
    size = (12, 12) if name.endswith(".tiff") else (12, 12, 3)
    return encode(np.random.default_rng(zlib.crc32(os.fsencode(name))).integers(256, size=size, dtype="u1"), name)


def mask(name):
    array = np.zeros((12, 12), np.uint8)
    array[: 1 + zlib.crc32(os.fsencode(name)) % 8] = 255
    return encode(array, name)


def spell_out(patterns):
    """`{a,b}/#.png` is a/0.png, a/1.png, a/2.png, b/0.png and so on."""
    names = []
    for pattern in patterns.split():
        if choice := re.search(r"\{(.*?)\}", pattern):
            names += spell_out(" ".join(pattern.replace(choice[0], word) for word in choice[1].split(",")))
        else:
            names += dict.fromkeys(pattern.replace("#", str(number)) for number in range(3))
    return names


def make_tree(photos, masks=""):
    return {name: photo(name) for name in spell_out(photos)} | {name: mask(name) for name in spell_out(masks)}


def as_folder(tree, path):
    for name, content in tree.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content)
    return path


def tar_bytes(tree, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in tree.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def zip_bytes(tree, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, content in tree.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def parquet_bytes(tree, classes=None, group_rows=4, **columns):
    """As the Hugging Face Hub stores images; with `classes`, the column `label` holds their numbers."""
    import pyarrow
    import pyarrow.parquet

    table = pyarrow.table({"image": [{"bytes": content, "path": name} for name, content in tree.items()], **columns})
    features = {"image": {"_type": "Image"}}
    if classes:
        features["label"] = {"names": classes, "_type": "ClassLabel"}
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(table, buffer, row_group_size=group_rows)
    return buffer.getvalue()


def as_every_kind(tree, top):
    """By kind, a data path."""
    folder = as_folder(tree, top / "folder")
    listing = "".join(f"{name}\n" for name in tree).encode()
    as_folder({"x.tar": tar_bytes(tree), "x.zip": zip_bytes(tree), "x.parquet": parquet_bytes(tree)}, top)
    as_folder(tree | {"x.txt": listing}, top / "listed")
    paths = {"folder": folder, "pattern": folder / "**", "list": top / "listed/x.txt"}
    return paths | {kind: top / f"x.{kind}" for kind in ("tar", "zip", "parquet")}


def meaning(splits):
    """{path within the tree: (side, class, mask's path)}"""
    source, parts = splits.all, {"train": splits.train, "val": splits.val, "test": splits.test}
    sides = [side for side, part in parts.items() for _ in range(len(part or ()))] + ["unused"] * len(source)

    def inner(name):
        return name and re.sub(r"\bx\.(tar|zip|parquet)/", "", name)

    return {
        inner(source.name(index)): (
            sides[index],
            source.classes[label] if label >= 0 else None,
            inner(source.mask_name(index)),
        )
        for index, label in enumerate(source.labels)
    }


def summary(splits):
    """(images in train, images in val, classes, images with a mask)"""
    return len(splits.train), len(splits.val or ()), " ".join(splits.all.classes), int(splits.all.has_mask().sum())
