"""Which column names the patient, part or scene that an image shows, by its header and its values."""

import re
from collections.abc import Callable, Iterable, Sequence

from diptych.data.sources.tables.cells import NO_LABEL, YES_OR_NO, simplify
from diptych.data.sources.words import SPLIT_WORDS

_PEOPLE = ("patient", "subject", "participant", "donor")
# The coarsest first: a patient has several studies, and a study several lesions.
_IDENTITIES = (
    *_PEOPLE, "person", "individual", "animal", "case", "group", "study", "exam", "accession", "visit", "session",
    "specimen", "slide", "wsi", "series", "wafer", "serial", "part", "lesion", "scene", "video", "sequence", "clip",
)  # fmt: skip
_OFTEN_ATTRIBUTES = ("person", "animal", "group", "part", "lesion", "scene", "sequence")  # as in body_part_id
_ID = "id|uid|uuid|instanceuid|identifier|no|nr|num|number|code|barcode|key|idx|index"
_HEADER = re.compile(f"(?P<before>.*?)(?P<word>{'|'.join(_IDENTITIES)})(?P<after>{_ID}|name|)")
_MANY_VALUES = 8  # with so many, values without a digit are taken for names and not for kinds


def names_identity(header: str) -> bool:
    """Whether the header alone says so, as `patient_id` does. `lesion` and `subject` may as well be labels."""
    match = _match(header)
    return match is not None and (match["word"] == "patient" or _has_id(match))


def find_group_column(headers: Sequence[str], cells_of: Callable[[int], Iterable[str]]) -> int | None:
    """The number of the header that names the coarsest identity. A column of one value comes last."""
    ranked = []
    for column, header in enumerate(headers):
        if match := _match(header):
            values = _first_values(cells_of(column))
            if values and (_has_id(match) or _look_like_identities(match["word"], values)):
                ranked.append((len(values) == 1, _IDENTITIES.index(match["word"]), not _has_id(match), column))
    return min(ranked)[-1] if ranked else None


def _match(header: str) -> re.Match[str] | None:
    match = _HEADER.fullmatch(simplify(header))
    if match is None or match["before"] in ("", "id"):
        return match
    # anon_patient_id is one, and outpatient and age_group_id are none.
    return match if match["after"] == "id" and match["word"] not in _OFTEN_ATTRIBUTES else None


def _has_id(match: re.Match[str]) -> bool:
    return match["before"] == "id" or match["after"] not in ("", "name")


def _first_values(cells: Iterable[str]) -> set[str]:
    values: set[str] = set()
    for cell in cells:
        if cell.lower() not in NO_LABEL:
            values.add(cell.lower())
        if len(values) == _MANY_VALUES:
            break
    return values


def _look_like_identities(word: str, values: set[str]) -> bool:
    """`group` may hold control and treated, or train and val, and `lesion` may hold 0 and 1."""
    if values <= YES_OR_NO or values <= SPLIT_WORDS.keys():
        return False
    if word in _PEOPLE:
        return True
    numbered = all(re.search(r"\d", value) for value in values)
    return len(values) > 2 and (numbered or word in ("video", "slide") or _are_many_names(word, values))


def _are_many_names(word: str, values: set[str]) -> bool:
    return len(values) == _MANY_VALUES and word not in ("animal", "part", "lesion", "sequence")
