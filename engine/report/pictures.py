"""The report's pictures and confusion matrix, taken from the monitor while the images are at hand."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from diptych.data.decoding.formats import Unreadable
from diptych.data.pixels import to_preview
from diptych.data.sources.source import Source
from diptych.engine.evaluation.monitor import Monitor

THUMBNAIL = 96  # pixels
SHOWN_CLASSES = 20


def collect_report_data(monitor: Monitor, sample_views: Sequence[Tensor], training_images: int) -> dict[str, Any]:
    """The content of report_data.json. `sample_views` holds some of a training batch's views, each (B, H, W, C)."""
    latest = monitor.latest
    found: dict[str, Any] = {
        "step": latest.get("step", 0),
        "images": training_images,
        "views": [[thumbnail(to_preview(image)) for image in view.numpy()] for view in sample_views],
        "neighbours": [_neighbour_row(monitor, query) for query in latest.get("neighbours", {})],
    }
    if "predicted" in latest:
        readable_q = (latest["predicted"] >= 0).cpu().numpy()
        predicted_q = latest["predicted"].cpu().numpy()[readable_q]
        labels_q = monitor.queries.labels[readable_q]
        found |= {"queries": len(labels_q), "commonest_share": 100 * np.bincount(labels_q).max() / len(labels_q)}
        if latest["classifier"]:
            found["confusion"] = confusion_table(predicted_q, labels_q, monitor.queries.classes)
    return found


def _neighbour_row(monitor: Monitor, query: int) -> dict[str, Any]:
    def picture(source: Source, index: int) -> dict[str, str | None]:
        try:
            image = thumbnail(to_preview(monitor.evaluator.pixel_format.convert(source.read(index, THUMBNAIL))))
        except Unreadable:
            image = None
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
    buffer = io.BytesIO()
    ImageOps.fit(Image.fromarray(image_hw3), (side, side)).save(buffer, "JPEG", quality=90, subsampling=0)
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
