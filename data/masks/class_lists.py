"""Which value a list of classes, such as class_names.txt, gives which name."""

from collections.abc import Sequence

from diptych.data.masks.blends import NOISE, distance
from diptych.data.masks.files import COLOUR, code_of
from diptych.data.sources.layout.class_lists import ClassList

_VOID_NAMES = {"void", "ignore", "ignored", "nodata", "no data", "no_data"}


def is_void_name(name: str) -> bool:
    return name.casefold() in _VOID_NAMES


def names_by_code(
    class_list: ClassList | None, colours: dict[int, int], is_coloured: bool, codes: Sequence[int]
) -> dict[int, str]:
    """What a file's own list calls its codes, if the list says which is which. `colours` is the file's palette."""
    if class_list is None or not class_list["is_numbered"]:
        return {}
    entries = class_list["entries"]
    by_colour = {code_of(*entry["colour"]): entry["name"] for entry in entries if entry["colour"]}
    if colours and by_colour.keys() >= {colours.get(code) for code in codes}:
        return {code: by_colour[colours[code]] for code in codes}
    are_colours = is_coloured or (by_colour and not colours and max(by_colour) < COLOUR)
    names = by_colour if are_colours else {entry["number"]: entry["name"] for entry in entries}
    return {code: names[code] for code in codes if code in names}


def as_listed(class_list: ClassList, code: int) -> int:
    """Compression shifts a colour a little. This gives the listed one that it is near to, or else itself."""
    listed = [code_of(*entry["colour"]) for entry in class_list["entries"] if entry["colour"]]
    nearest = min(listed, key=lambda other: distance(code, other), default=code)
    return nearest if distance(code, nearest) <= NOISE else code


def fit_names(class_list: ClassList, codes: Sequence[int]) -> dict[int, str]:
    """For a list that does not say which value has which name, or whose numbers are not the masks'."""
    names = [entry["name"] for entry in class_list["entries"]]
    if max(codes) >= COLOUR:
        return {}
    if max(codes) < len(names):
        return {code: names[code] for code in codes}
    if max(codes) == len(names) and not class_list["is_numbered"]:
        return {code: ["background", *names][code] for code in codes}
    if len(codes) == len(names):  # as 0, 128 and 255 are
        return dict(zip(codes, names))
    if len(codes) == len(names) + 1 and codes[0] == 0 and not class_list["is_numbered"]:
        return dict(zip(codes, ["background", *names]))
    return {}
