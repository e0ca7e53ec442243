"""Images that are already in memory."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from diptych.configs.errors import UserError
from diptych.data.decoding.decode import decode
from diptych.data.decoding.formats import Unreadable
from diptych.data.sources.combining import combine
from diptych.data.sources.index import IndexBuilder
from diptych.data.sources.packed import PACKED_COLUMNS
from diptych.data.sources.source import Splits
from diptych.data.sources.stores import ArrayStore

_DTYPES = [np.dtype(name) for name in ArrayStore.DTYPES]
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")


def to_pixels(image: Any) -> np.ndarray:
    """A PIL image, an array or a tensor, exactly as it would be read from a file. Raises Unreadable."""
    file = io.BytesIO()
    try:
        if isinstance(image, Image.Image):
            _save_pillow_image(image, file)
        else:
            _save_array(image, file)
    except (OSError, TypeError, ValueError) as error:  # a cut file behind a PIL image, or rows of unequal lengths
        raise Unreadable(str(error)) from None
    return decode(file.getvalue())


def _save_pillow_image(image: Image.Image, file: io.BytesIO) -> None:
    upright = ImageOps.exif_transpose(image)
    if upright.mode == "HSV":  # no file format holds it
        upright = upright.convert("RGB")
    upright.save(file, "PNG" if upright.mode in _PNG_MODES else "TIFF", compress_level=0)


def _save_array(image: Any, file: io.BytesIO) -> None:
    array = np.asarray(image.detach().cpu() if hasattr(image, "detach") else image)
    if array.dtype.kind not in "biuf":
        raise Unreadable(f"a {type(image).__name__} of {array.dtype} is not an image")
    np.save(file, array)


def from_images(images: Sequence[Any]) -> Splits:
    """Unlabelled images: an array whose first axis counts them, or a list of what `to_pixels` takes."""
    if getattr(images, "ndim", 3) not in (3, 4) or not len(images):
        shape = tuple(getattr(images, "shape", [len(images)]))
        raise UserError(f"data_path has the shape {shape}. Give images as (count, height, width[, channels]).")
    if getattr(images, "ndim", 4) == 3 and np.shape(images)[2] <= 4:
        raise UserError(f"data_path has the shape {tuple(np.shape(images))}, which is one image. Give [image].")
    decoded = []
    for number, image in enumerate(images):
        try:
            decoded.append(to_pixels(image))
        except Unreadable as error:
            raise UserError(f"Image {number} of data_path cannot be used: {error}.") from None
    return from_arrays(decoded)


def from_arrays(
    train_images: Any,
    train_labels: np.ndarray | None = None,
    val_images: Any = None,
    val_labels: np.ndarray | None = None,
    classes: Sequence[str] = (),
) -> Splits:
    """Each image is (H, W, C), of uint8, uint16, int16 or float32."""
    builder = IndexBuilder("arrays", "", PACKED_COLUMNS, quiet=True)
    pixels = []
    offset = 0
    for split, images, labels in (("train", train_images, train_labels), ("val", val_images, val_labels)):
        for number, image_hwc in enumerate(() if images is None else images):
            label = None if labels is None or labels[number] < 0 else str(classes[labels[number]])
            name = "/".join(filter(None, (split if classes or val_images is not None else "", label, f"{number:05d}")))
            height, width, _ = image_hwc.shape
            form = {"heights": height, "widths": width, "dtypes": _DTYPES.index(image_hwc.dtype)}
            builder.add(name, image_hwc.nbytes, label, split == "val", None, offsets=offset, **form)
            pixels.append(np.ascontiguousarray(image_hwc).reshape(-1).view(np.uint8))
            offset += image_hwc.nbytes
    store = ArrayStore(builder.finish(), np.concatenate(pixels))
    return combine([store], [""], classes=[str(name) for name in classes])
