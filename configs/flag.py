"""One flag: its type and limits, and how what was typed becomes its value."""

import math
import operator
import os
import re
import typing
from dataclasses import dataclass
from typing import Any

from diptych.configs.errors import UserError, suggest

TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


@dataclass(frozen=True)
class Flag:
    """Its name is also its key in YAML and its keyword in Python."""

    name: str
    kind: Any  # bool, int, float, str, or a tuple of one of the last three
    help: str
    group: str  # its heading in --help
    default: Any = None
    free: bool = False  # it may change when a run resumes
    choices: tuple[str, ...] = ()
    pairs: bool = False  # its numbers are one or more ranges, each low then high
    least: float | None = None
    above: float | None = None
    most: float | None = None
    below: float | None = None

    @property
    def takes_several(self) -> bool:
        return typing.get_origin(self.kind) is tuple

    def convert(self, value: Any) -> Any:
        """The typed and checked value of what the command line, a YAML file or Python gave."""
        if value is None:
            return self.default
        if hasattr(value, "tolist"):  # a NumPy array or number, or a tensor
            value = value.tolist()
        if not self.takes_several:
            return self._convert_one(self.kind, value)

        item_kind, second_kind = typing.get_args(self.kind)
        words = list(value) if isinstance(value, list | tuple) else [value]
        if item_kind is not str:
            words = [part for word in words for part in re.split(r"[\s,xX×]+", str(word).strip("[]() ")) if part]
        items = tuple(self._convert_one(item_kind, word) for word in words)
        if self.pairs and (not items or len(items) % 2 or any(map(operator.ge, items[::2], items[1::2]))):
            raise UserError(f"--{self.name} takes two numbers, low then high, or several such pairs, not {value}.")
        if second_kind is Ellipsis:
            return items
        if item_kind is int and len(items) == 1:
            return items * 2
        if len(items) != 2 or (item_kind is float and items[0] > items[1]):
            wanted = "one or two sizes" if item_kind is int else "two numbers, low then high"
            raise UserError(f"--{self.name} takes {wanted}, not {value}.")
        return items

    def _convert_one(self, kind: type, value: Any) -> Any:
        if isinstance(value, list | tuple | dict):
            raise UserError(f"--{self.name} takes a single value, not {value}.")
        if kind is bool:
            return self._to_bool(value)
        if kind is str:
            return self._to_text(value)
        return self._to_number(kind, value)

    def _to_bool(self, value: Any) -> bool:
        word = str(value).strip().lower()
        if word not in TRUTHS:
            raise UserError(f"--{self.name} is true or false, not '{value}'.")
        return TRUTHS[word]

    def _to_text(self, value: Any) -> str:
        if not isinstance(value, str | bytes | os.PathLike | int | float):
            raise UserError(f"--{self.name} takes text or a path, not a {type(value).__name__}.")
        text = os.path.expanduser(str(value) if isinstance(value, int | float) else os.fsdecode(value))
        if "\0" in text:
            raise UserError(f"--{self.name} holds a NUL character. Remove it.")
        if self.choices or self.name == "method":
            text = text.strip().lower()
        if self.choices and text not in self.choices:
            raise UserError(f"--{self.name} cannot be '{text}'. {suggest(text, self.choices)}")
        return text

    def _to_number(self, kind: type, value: Any) -> float:
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number) or (kind is int and not number.is_integer()):
            hint = " Use a point for decimals, and no separator for thousands." if "," in str(value) else ""
            raise UserError(f"--{self.name} takes a {'whole ' if kind is int else ''}number, not '{value}'.{hint}")
        if kind is int:
            number = int(value) if str(value).isdecimal() else int(number)  # a float would round a large seed
        limits = [
            (self.least, operator.ge, "at least"),
            (self.above, operator.gt, "above"),
            (self.most, operator.le, "at most"),
            (self.below, operator.lt, "below"),
        ]
        for limit, holds, words in limits:
            if limit is not None and not holds(number, limit):
                raise UserError(f"--{self.name} must be {words} {limit}, not {value}.")
        return number
