"""--include, --exclude and --label_pattern: what the user says about the paths."""

import fnmatch
import os
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from diptych.configs.errors import UserError
from diptych.data.sources.containers.listing import METADATA_FILES
from diptych.data.sources.index import Index
from diptych.data.sources.options import Options

_NO_IMAGES = (*METADATA_FILES, ".json", ".xml", ".txt", ".yaml", ".yml")  # files of labels or boxes


def matching(pattern: str, names: Sequence[str], root: str) -> np.ndarray:
    """A mask of the names that a glob pattern fits: as a whole, from any folder on, or up to any folder. So `masks`,
    `masks/*` and `*_mask.png` all do what one expects. A star also stands for slashes."""
    pattern = unicodedata.normalize("NFC", pattern.replace("\\", "/"))
    forms = [pattern.removeprefix("./").replace("**/", "*").rstrip("/")]
    whole, start = os.path.abspath(os.path.expanduser(pattern)), os.path.join(root, "")
    if root and "/" in pattern and whole.startswith(start):  # it was typed like the data path
        forms.append(whole.removeprefix(start))
    choices = "|".join(fnmatch.translate(form + tail) for form in forms for tail in ("", "/*"))
    fits = re.compile(f"(?s:.*/)?(?:{choices})").match
    plain = (name if name.isascii() else unicodedata.normalize("NFC", name) for name in names)
    return np.fromiter((fits(name) is not None for name in plain), bool, len(names))


def select(index: Index, names: Sequence[str], options: Options) -> tuple[np.ndarray, list[np.ndarray]]:
    """A mask of the rows that the patterns let through, and what each --include pattern matched."""
    root = index.meta["root"]
    included = [matching(pattern, names, root) for pattern in options.include]
    excluded = [matching(pattern, names, root) for pattern in options.exclude]
    kept = np.logical_or.reduce(included) if included else np.ones(len(names), bool)
    leave_out_rows(index, np.flatnonzero(~kept), "file", "not matched by --include")
    for rows in excluded:
        leave_out_rows(index, np.flatnonzero(kept & rows), "file", "matched by --exclude")
        kept = kept & ~rows
    for flag, patterns, found in (("--include", options.include, included), ("--exclude", options.exclude, excluded)):
        for pattern, rows in zip(patterns, found):
            if names and not rows.any() and not pattern.endswith(_NO_IMAGES):
                index.note(f"{flag} '{pattern}' matches no image. Paths here look like {names[0]}.")
    return kept, included


def leave_out_rows(index: Index, rows: Sequence[int] | np.ndarray, unit: str, reason: str) -> None:
    if len(rows):
        index.leave_out(len(rows), unit, reason, index.name(rows[0]))


def label_by_pattern(index: Index, rows: np.ndarray, pattern: str) -> None:
    compiled = re.compile(pattern)
    group = compiled.groupindex.get("label", 1)
    classes: dict[str, int] = {}
    labels = np.full(len(index), -1, np.int32)
    for row in rows.tolist():
        match = compiled.search(unicodedata.normalize("NFC", index.name(row)))
        if match and match[group]:
            labels[row] = classes.setdefault(match[group], len(classes))
    missed = rows[labels[rows] < 0]
    if len(rows) and not classes:
        raise UserError(f"--label_pattern '{pattern}' matches no path. Paths here look like {index.name(rows[0])}.")
    if len(missed):
        index.note(f"--label_pattern gives no label to {len(missed):,} images, such as {index.name(missed[0])}.")
    index.drop_labels()
    index.arrays["labels"] = labels
    index.meta |= {"classes": list(classes), "labels_from": "--label_pattern"}
