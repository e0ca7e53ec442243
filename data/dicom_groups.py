"""The patient that each DICOM file names in its header."""

import io
import re
import warnings
from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from diptych.configs.errors import UserError
from diptych.data.decoding.formats import IMAGE_SUFFIXES, Unreadable, as_unreadable, identify, suffix_of
from diptych.data.sources.containers.kinds import HEAD_BYTES
from diptych.data.sources.group_ids import NO_GROUP, group_id
from diptych.data.sources.options import Options
from diptych.data.sources.source import Source
from diptych.data.sources.stores import ArrayStore
from diptych.data.survey import for_each_image

KEYWORDS = ("PatientID", "StudyInstanceUID", "SeriesInstanceUID")  # each stands in where those before it tell nothing
HEADER_BYTES = 1 << 18  # read at first; few headers are longer
_OTHER_SUFFIXES = IMAGE_SUFFIXES - {"dcm", "dicom"}
_PLACEHOLDER = re.compile(
    r"(anon[a-z]*|de-?identified|removed|redacted|default|dummy|no|x+|\*+)?[ _-]*(patient)?[ _-]*(id)?"
)


def dicom_groups(sources: Sequence[Source], group_column: str | None, workers: int) -> tuple[np.ndarray, str]:
    """A `group_id` for each image of these sources in turn, or NO_GROUP, and in words where they are from.

    `group_column` is the flag, which may name a tag to use instead of PatientID, or be none. Not collective.
    """
    groups = np.full(sum(map(len, sources)), NO_GROUP, np.int64)
    if Options(group_column=group_column).groups_are_off:
        return groups, ""
    keyword = None
    places, tags, start = [], [], 0
    for source in sources:
        indices = [index for index in range(len(source)) if _may_be_dicom(source, index)]
        if indices:
            files = source.subset(indices)
            read = partial(_read_tags, files, group_column)
            for index, result in zip(indices, for_each_image(read, files, workers, "Reading headers"), strict=True):
                if not isinstance(result, Unreadable):
                    keyword, ids = result
                    places.append(start + index)
                    tags.append(ids)
        start += len(source)
    if not places:
        return groups, ""

    *usual_kn, named_n = np.array(tags, np.int64).T
    if group_column and keyword != KEYWORDS[0]:
        if (named_n != NO_GROUP).any():
            groups[places] = named_n
            return groups, f"DICOM's {keyword}"
        if all(source.groups is None for source in sources):  # or else it names the column of a list
            problem = f"No DICOM file here has a value for {keyword}" if keyword else "DICOM has no tag of that name"
            raise UserError(f"--group_column {group_column}: {problem}. Leave the flag out to use {KEYWORDS[0]}.")
    groups[places], origin = _first_that_tells(usual_kn)
    return groups, origin


def _first_that_tells(tags_kn: Sequence[np.ndarray]) -> tuple[np.ndarray, str]:
    """A tag with one value in all files tells nothing: anonymisers write such."""
    groups, used = np.full(len(tags_kn[0]), NO_GROUP, np.int64), []
    for keyword, ids in zip(KEYWORDS, tags_kn):
        takes = (groups == NO_GROUP) & (ids != NO_GROUP)
        if takes.any() and len(np.unique(ids[ids != NO_GROUP])) > 1:
            groups[takes] = ids[takes]
            used.append(keyword)
    if not used:
        return groups, ""
    reason = "" if used == [KEYWORDS[0]] else f" (where {KEYWORDS[0]} is empty, a placeholder or the same in all files)"
    return groups, f"DICOM's {' or '.join(used)}{reason}"


def _may_be_dicom(source: Source, index: int) -> bool:
    store, row = source.locate(index)
    return not isinstance(store, ArrayStore) and suffix_of(store.index.name(row)) not in _OTHER_SUFFIXES


def _read_tags(source: Source, group_column: str | None, index: int) -> tuple[str | None, list[int]]:
    """The keyword that `group_column` spells, if any, and the `group_id`s of KEYWORDS and of that one."""
    store, row = source.locate(index)
    if identify(store.head(row, HEAD_BYTES)) != "DICOM":
        raise Unreadable("not DICOM")
    try:
        import pydicom

        keyword = _spelled_keyword(group_column) if group_column else None
        with warnings.catch_warnings(action="ignore"):
            for count in (HEADER_BYTES, 2**62):
                file = io.BytesIO(head := store.head(row, count))
                is_whole = len(head) < count
                try:
                    dataset = pydicom.dcmread(file, stop_before_pixels=True, force=True)
                except Exception:
                    if is_whole:
                        raise
                    continue
                if is_whole or "Rows" in dataset:  # which follows the tags that identify
                    break
            values = [dataset.get(name) if name else None for name in (*KEYWORDS, keyword)]
            texts = ["" if value is None else str(value).strip() for value in values]
    except Exception as error:  # without pydicom too: the pixels cannot be read either, which is reported there
        raise as_unreadable(error, "DICOM") from None
    return keyword, [NO_GROUP if _PLACEHOLDER.fullmatch(text.lower()) else group_id(text) for text in texts]


@cache
def _spelled_keyword(name: str) -> str | None:
    """patient_id is PatientID."""
    from pydicom.datadict import keyword_dict

    letters = re.sub(r"[\s_-]", "", name).lower()
    return next((keyword for keyword in keyword_dict if keyword.lower() == letters), None)
