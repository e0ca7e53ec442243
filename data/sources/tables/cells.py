"""What the cells of a label column and of a split column mean, in a table of any format."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from diptych.data.sources.index import DEV, HOLDOUT, TEST, TRAIN, UNUSED, VAL, Index
from diptych.data.sources.spelling import spelling_key, unify
from diptych.data.sources.values.labels import NO_LABELS, Flags, flags_cell
from diptych.data.sources.values.table import LABELS
from diptych.data.sources.words import SPLIT_WORDS, words_of

NO_LABEL = {"", "na", "n/a", "#n/a", "nan", "null", "-", "?"}
NO_LABEL |= {"#ref!", "#value!", "#name?", "#div/0!", "#num!", "#null!"}  # what a failed formula leaves
_YES, _NO = ("true", "yes", "1", "1.0"), ("false", "no", "0", "0.0")
YES_OR_NO = {*_YES, *_NO}
# Columns of true and false, as fastai's and CUB's tables have: the side of a yes, and of a no.
FLAG_HEADERS = {
    **dict.fromkeys(("isval", "isvalid", "isvalidation"), (VAL, TRAIN)),
    **dict.fromkeys(("istrain", "istraining", "istrainingimage", "istrainingimg"), (TRAIN, VAL)),
    "istest": (TEST, TRAIN),
}
_SURROGATES = re.compile("[\0\ud800-\udfff]")


def simplify(header: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFC", header).casefold())


def as_text(value: Any) -> str:
    """A value of JSON or Parquet as a cell of a text table would hold it."""
    if value == []:
        return NO_LABELS[1]
    if isinstance(value, list):
        return "|".join("" if isinstance(item, list) else as_text(item) for item in value)
    if value is None or isinstance(value, dict | bytes):
        return ""
    return _SURROGATES.sub("", str(value)).strip()


class Labels:
    """`Cat` and `cat`, or `1.0` and `1`, are one class, named as it was first written. `A` and `a` are two letters."""

    def __init__(self) -> None:
        self.of_cell: dict[str, str | None] = {"": None}
        self.of_key: dict[str, str] = {}
        self.flag_names: list[str] = []
        self.notes: list[str] = []

    def clean(self, cell: str | Flags) -> str | None:
        if not isinstance(cell, str):
            known = set(self.flag_names)
            self.flag_names += [name for name in cell if name not in known]
            return flags_cell(cell, self.flag_names) if cell else None
        if cell not in self.of_cell:
            text = " ".join(unicodedata.normalize("NFC", cell).split())
            key = spelling_key(text)
            label = self.of_cell[cell] = None if key in NO_LABEL else self.of_key.setdefault(key, text)
            if label != text:
                self.notes.append(f"'{text}' is read as " + (f"'{label}'." if label else "no label."))
        return self.of_cell[cell]

    def restore_zeros(self, index: Index) -> None:
        """7 beside 007 is what a spreadsheet has left of it."""
        spelled = unify(index.meta["classes"])
        numbers = {name: number for number, name in enumerate(dict.fromkeys(spelled.values()))}
        table = np.array([*(numbers[spelled[name]] for name in index.meta["classes"]), -1], np.int32)
        index.arrays["labels"], index.meta["classes"] = table[index.arrays["labels"]], list(numbers)
        self.notes += [f"'{name}' is read as '{meant}'." for name, meant in spelled.items() if name != meant]

    def take_literally(self, names: Iterable[str]) -> None:
        """For names that a schema declares, of which even `NA` is meant."""
        self.of_cell |= {name: name for name in names if name}

    def describe(self) -> list[str]:
        return self.notes[:5]

    def stated(self) -> dict[str, Any]:
        """What the index's `meta` needs to read the cells of flags."""
        return {"target": LABELS, "label_names": list(self.flag_names)} if self.flag_names else {}


class Sides:
    """The split that each cell names. One that is not understood is UNUSED."""

    def __init__(self) -> None:
        self.words = {"": TRAIN, **SPLIT_WORDS}
        self.of_cell: dict[str, int | None] = dict(self.words)
        self.unknown: Counter[str] = Counter()
        self.notes: list[str] = []

    def read_flags(self, header: str) -> None:
        yes, no = FLAG_HEADERS[header]
        self.of_cell |= dict.fromkeys(_YES, yes) | dict.fromkeys(_NO, no)

    def meaning(self, cell: str) -> int | None:
        """`cell` is in lower case. `train_1`, `hold-out` and `PublicTest` are understood; `train/val` is not."""
        if cell not in self.of_cell:
            words = words_of(unicodedata.normalize("NFKC", cell))
            sides = {SPLIT_WORDS[word] for word in (*words, "".join(words)) if word in SPLIT_WORDS}
            sides |= {side for word, side in (("publictest", DEV), ("privatetest", HOLDOUT)) if word in words}
            self.of_cell[cell] = sides.pop() if len(sides) == 1 else None
        return self.of_cell[cell]

    def understands(self, header: str, cells: Iterable[str]) -> bool:
        """Whether a column that is named like a split column is one."""
        filled = sorted({cell for cell in cells if cell})
        if any(self.meaning(cell) is not None for cell in filled):
            return True
        note = (
            f"the column '{header}' is not used for splits, since none of its values ({', '.join(filled[:5])}) is "
            "understood. Write train, val and test there."
        )
        if filled and not self.notes:
            self.notes.append(note)
        return False

    def of(self, cell: str) -> int:
        side = self.meaning(cell)
        if side is None:
            self.unknown[cell] += 1
        return UNUSED if side is None else side

    def describe(self) -> list[str]:
        return self.notes + [
            f"{count:,} rows in the split '{word}' are neither trained on nor scored. Splits are train, val and test."
            for word, count in self.unknown.most_common(5)
        ]
