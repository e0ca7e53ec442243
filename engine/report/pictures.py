"""The report's pictures and confusion matrix, taken from the monitor while the images are at hand."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageColor, ImageOps
from torch import Tensor

from diptych.data.decoding.formats import Unreadable
from diptych.data.loader import sample_images
from diptych.data.masks.legend import VOID, colour_of
from diptych.data.pixels import to_preview
from diptych.data.sources.source import Source
from diptych.engine.evaluation.monitor import Monitor
from diptych.engine.tasks.masks.monitor import MaskMonitor
from diptych.engine.training.monitor import Scorer
from diptych.models.backbones.features import feature_maps
from diptych.utils.modes import evaluating

THUMBNAIL = 96  # pixels
LARGE_THUMBNAIL = 192
SHOWN_CLASSES = 20
PATCH_IMAGES = 8


def collect_report_data(monitor: Scorer, sample_views: Sequence[Tensor], training_images: int) -> dict[str, Any]:
    """The content of report_data.json. `sample_views` holds some of a training batch's views, each (B, H, W, C)."""
    latest = monitor.latest
    found: dict[str, Any] = {
        "step": latest.get("step", 0),
        "images": training_images,
        "views": [[thumbnail(to_preview(image)) for image in view.numpy()] for view in sample_views],
    }
    if isinstance(monitor, MaskMonitor):
        return found | _overlays(monitor)
    assert isinstance(monitor, Monitor)
    found["neighbours"] = [_neighbour_row(monitor, query) for query in latest.get("neighbours", {})]
    if "predicted" in latest:
        readable_q = (latest["predicted"] >= 0).cpu().numpy()
        predicted_q = latest["predicted"].cpu().numpy()[readable_q]
        labels_q = monitor.queries.labels[readable_q]
        found |= {"queries": len(labels_q), "commonest_share": 100 * np.bincount(labels_q).max() / len(labels_q)}
        if latest["classifier"]:
            found["confusion"] = confusion_table(predicted_q, labels_q, monitor.queries.classes)
            found["recalls"] = latest.get("recalls", {})
            found["mistakes"] = [_mistake(monitor, *pair) for pair in latest.get("mistakes", {}).items()]
    return found


def _mistake(monitor: Monitor, query: int, confidence: float) -> dict[str, Any]:
    queries = monitor.queries
    image_hw3 = preview(monitor, queries, query, LARGE_THUMBNAIL)
    return {
        "name": queries.name(query),
        "label": queries.classes[queries.labels[query]],
        "predicted": queries.classes[monitor.latest["predicted"][query]],
        "confidence": confidence,
        "image": None if image_hw3 is None else whole_thumbnail(image_hw3),
    }


def _overlays(monitor: MaskMonitor) -> dict[str, Any]:
    """Some held-out images, with their true masks and their predicted ones laid over them."""
    legend = monitor.legend
    colours_c3 = np.zeros((VOID + 1, 3), np.uint8)  # void stays black
    for number, code in enumerate(legend.codes):
        own = ImageColor.getrgb(f"hsl({(210 + 137.5 * number) % 360:.0f}, 90%, {(50, 65, 35)[number // 4 % 3]}%)")
        colours_c3[number] = colour_of(code) if legend.is_coloured else own
    rows: dict[str, list[str]] = {"image": [], "mask": [], "predicted": []}
    for query, masks_2hw in monitor.latest.get("masks", {}).items():
        if (image_hw3 := preview(monitor, monitor.queries, query, LARGE_THUMBNAIL)) is None:
            continue
        image = Image.fromarray(image_hw3).resize(masks_2hw.shape[:0:-1])
        tinted = [Image.blend(image, Image.fromarray(colours_c3[mask_hw]), 0.45) for mask_hw in masks_2hw.numpy()]
        for row, picture in zip(rows.values(), [image, *tinted]):
            row.append(whole_thumbnail(np.asarray(picture)))
    colours = {name: "#" + bytes(colour).hex() for name, colour in zip(legend.names, colours_c3)}
    return {"queries": monitor.latest.get("images"), "overlays": rows if rows["image"] else {}, "colours": colours}


def preview(monitor: Scorer, source: Source, index: int, side: int) -> np.ndarray | None:
    try:
        return to_preview(monitor.predictor.pixel_format.convert(source.read(index, side)))
    except Unreadable:
        return None


def picture_rows(batches: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """Each batch is (B, H, W, C), in 0-1."""
    return {name: [thumbnail(to_preview(image)) for image in batch.numpy()] for name, batch in batches.items()}


@torch.no_grad()
def patch_feature_rows(monitor: Scorer, encoder: Any) -> dict[str, list[str]]:
    """For a ViT: some images, and the three main components of their last patch tokens as red, green and blue."""
    if encoder.description.family != "vit" or not isinstance(monitor, Monitor):
        return {}
    predictor = monitor.predictor
    _, images = sample_images(monitor.bank, predictor.pixel_format, PATCH_IMAGES, 0, predictor.transform)
    if not images:
        return {}
    with evaluating(encoder):
        maps = [feature_maps(encoder, predictor.normalized(torch.tensor(image)[None]))[1][-1] for image in images]
    tokens_bhwd = torch.cat(maps).movedim(1, -1).float().cpu().nan_to_num(0.0, 0.0, 0.0)
    tokens_bhwd = tokens_bhwd - tokens_bhwd.mean((0, 1, 2))
    tokens_nd = tokens_bhwd.flatten(0, 2)
    colours_bhw3 = tokens_bhwd @ torch.linalg.eigh(tokens_nd.T @ tokens_nd).eigenvectors[:, -3:]
    colours_bhw3 = (0.5 + colours_bhw3 / (4 * colours_bhw3.std((0, 1, 2)) + 1e-12)).clamp(0, 1)
    cell = math.ceil(THUMBNAIL / min(colours_bhw3.shape[1:3]))  # pixels for a patch, so that its edges stay sharp
    enlarged_bhw3 = colours_bhw3.repeat_interleave(cell, 1).repeat_interleave(cell, 2)
    return {"image": [thumbnail(to_preview(image)) for image in images], **picture_rows({"patches": enlarged_bhw3})}


def _neighbour_row(monitor: Monitor, query: int) -> dict[str, Any]:
    def picture(source: Source, index: int) -> dict[str, str | None]:
        image_hw3 = preview(monitor, source, index, THUMBNAIL)
        image = None if image_hw3 is None else thumbnail(image_hw3)
        label = source.classes[source.labels[index]] if monitor.labelled else None
        return {"name": source.name(index), "label": label, "image": image}

    before = monitor.start.get("neighbours", {}).get(query, [])
    after = monitor.latest["neighbours"][query] if monitor.latest["step"] else []
    return {
        "query": picture(monitor.queries, query),
        "before": [picture(monitor.bank, index) for index in before],
        "after": [picture(monitor.bank, index) for index in after],
    }


def thumbnail(image_hw3: np.ndarray) -> str:
    """A small square picture in base64. Tiny images keep their own pixels, and the browser enlarges them."""
    side = min(THUMBNAIL, *image_hw3.shape[:2])
    return _as_base64(ImageOps.fit(Image.fromarray(image_hw3), (side, side)))


def whole_thumbnail(image_hw3: np.ndarray) -> str:
    """A larger one in the image's own proportions, for where a label is to be judged."""
    image = Image.fromarray(image_hw3)
    image.thumbnail((LARGE_THUMBNAIL, LARGE_THUMBNAIL))
    return _as_base64(image)


def _as_base64(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90, subsampling=0)
    return base64.b64encode(buffer.getvalue()).decode()


def confusion_table(predicted_n: np.ndarray, labels_n: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    """Counts by true class (rows) and prediction. Of many classes, those with fewer errors share one column."""
    errors_c = np.bincount(labels_n[predicted_n != labels_n], minlength=len(classes))
    shown = np.sort(np.argsort(-errors_c, kind="stable")[:SHOWN_CLASSES])
    place_c = np.full(len(classes), len(shown))
    place_c[shown] = np.arange(len(shown))
    counts = np.zeros((len(shown) + 1, len(shown) + 1), dtype=np.int64)
    np.add.at(counts, (place_c[labels_n], place_c[predicted_n]), 1)
    hidden = len(classes) - len(shown)
    return {
        "classes": [classes[label] for label in shown],
        "counts": counts[:-1, : None if hidden else -1].tolist(),
        "hidden": hidden,
    }
