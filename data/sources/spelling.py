"""Which names are one class, written in different ways, and which only look like a slip of the finger."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

_MAX_TYPO_LENGTH = 60  # letters in a class's name
_RARE = 4  # a slip is made at most a quarter as often as the name is written right


def spelling_key(name: str) -> str:
    """The same for `Cat` and `cat`, and for `1.0` and `1`. `A` and `a` are two letters."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", name.casefold() if len(name) > 1 else name)


def unify(names: Iterable[str], distinct: Iterable[Collection[str]] = ()) -> dict[str, str]:
    """For each name, the first of its spellings. A spreadsheet turns 007 into 7, which is undone unless there is a 07
    too. Names that stand together in one of the `distinct` sets are known to be different classes."""
    spellings = defaultdict(list)
    for name in dict.fromkeys(names):
        spellings[re.sub(r"^0+(?=\d+$)", "", spelling_key(name))].append(name)
    apart = [set(own) for own in distinct]
    unified: dict[str, str] = {}
    for alike in spellings.values():
        padded = [name for name in alike if re.fullmatch(r"0\d+", name)]
        is_one = len(alike) > 1 and len(padded) < 2 and all(len(own.intersection(alike)) < 2 for own in apart)
        unified |= {name: (padded or alike)[0] if is_one else name for name in alike}
    return unified


def find_typos(counts: Mapping[str, int], together: Iterable[Collection[str]]) -> list[tuple[str, str]]:
    """Pairs of a class and the more frequent one that it is a keystroke away from. `bat` beside `cat` counts only if it
    is rare, or if no list has both: the sets of `together` are the classes of each."""
    lists = [set(own) for own in together]
    commonest: dict[str, str] = {}  # by what remains of a name without one of its letters
    found = []
    for name in sorted(counts, key=lambda name: -counts[name]):
        letters = _letters(name)
        if not 3 <= len(letters) <= _MAX_TYPO_LENGTH:
            continue
        remains = [letters, *(letters[:at] + letters[at + 1 :] for at in range(len(letters)))]
        for other in dict.fromkeys(commonest.setdefault(rest, name) for rest in remains):
            is_odd = _RARE * counts[name] <= counts[other] or not any({name, other} <= own for own in lists)
            if other != name and _codes(name) == _codes(other) and (is_odd or letters == _letters(other)):
                found.append((name, other))
                break
    return found


def _letters(name: str) -> str:
    return re.sub(r"[\s_.]|-(?=.)", "", name.casefold())


def _codes(name: str) -> list[str]:
    """What tells `grade 2` from `grade 3`, `type A` from `type B` and `ER+` from `ER-`."""
    return re.findall(r"\d+|(?<=[\s_-])(?:[^\W\d_]{1,2}|iii)(?![^\W\d_])|[+-]+$", name.casefold())
