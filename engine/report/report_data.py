"""report_data.json: what the report shows beyond metrics.jsonl, kept so that it can be drawn without the data."""

import base64
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from diptych.configs.errors import UserError
from diptych.utils.files import atomic_write

FILE_NAME = "report_data.json"
FORMAT_VERSION = 1
THUMBNAIL = 96  # pixels
SHOWN_CLASSES = 20


def save_evidence(run_dir: Path, evidence: dict[str, Any]) -> None:
    with atomic_write(run_dir / FILE_NAME) as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, **evidence}).encode())


def load_evidence(run_dir: Path) -> dict[str, Any]:
    """Empty for a run that was killed before it could write any."""
    path = run_dir / FILE_NAME
    try:
        evidence = json.loads(path.read_bytes())
        newer = evidence["format_version"] > FORMAT_VERSION
    except FileNotFoundError:
        return {}
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged. Delete it to draw the report without pictures.") from error
    if newer:
        raise UserError(f"{path} has format version {evidence['format_version']}, from a newer Diptych. Upgrade.")
    return evidence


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
