"""Turning what was typed, on the command line or in YAML, into a setting's value."""

import math
import operator
import os
import re
import types
import typing
from dataclasses import Field
from typing import Any

from diptych.configs.errors import UserError, suggest

TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
LIMITS = {
    "least": (operator.ge, "at least"),
    "above": (operator.gt, "above"),
    "most": (operator.le, "at most"),
    "below": (operator.lt, "below"),
}


def kind_of(field: Field[Any]) -> Any:
    """The field's type without `| None`."""
    return typing.get_args(field.type)[0] if isinstance(field.type, types.UnionType) else field.type


def convert(fields: dict[str, Field[Any]], name: str, value: Any) -> Any:
    if name not in fields:
        raise UserError(f"There is no setting '{name}'. {suggest(name, fields)}")
    field, kind = fields[name], kind_of(fields[name])
    if value is None:
        return field.default
    if typing.get_origin(kind) is not tuple:
        return _scalar(field, kind, value)

    item, second = typing.get_args(kind)
    words = list(value) if isinstance(value, list | tuple) else [value]
    if item is not str:
        words = [part for word in words for part in re.split(r"[\s,xX×]+", str(word).strip("[]() ")) if part]
    items = tuple(_scalar(field, item, word) for word in words)
    if second is Ellipsis:
        return items
    if item is int and len(items) == 1:
        return items * 2
    if len(items) != 2 or (item is float and items[0] > items[1]):
        raise UserError(
            f"--{name} takes {'one or two sizes' if item is int else 'two numbers, low then high'}, not {value}."
        )
    return items


def _scalar(field: Field[Any], kind: type, value: Any) -> Any:
    name = field.name
    if isinstance(value, list | tuple | dict):
        raise UserError(f"--{name} takes a single value, not {value}.")
    if kind is bool:
        if (word := str(value).strip().lower()) not in TRUTHS:
            raise UserError(f"--{name} is true or false, not '{value}'.")
        return TRUTHS[word]
    if kind is str:
        text = os.path.expanduser(str(value))
        choices = field.metadata.get("choices")
        if choices or name == "method":
            text = text.strip().lower()
        if choices and text not in choices:
            raise UserError(f"--{name} cannot be '{value}'. {suggest(text, choices)}")
        return text

    try:
        number = (
            math.nan if isinstance(value, bool) else float(value)
        )  # float() also reads 1e-3, which YAML leaves as text
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        hint = " Use a point for decimals, and no separator for thousands." if "," in str(value) else ""
        raise UserError(f"--{name} takes a {'whole ' if kind is int else ''}number, not '{value}'.{hint}")
    if kind is int:
        number = int(value) if str(value).isdecimal() else int(number)
    for key, (holds, words) in LIMITS.items():
        if key in field.metadata and not holds(number, field.metadata[key]):
            raise UserError(f"--{name} must be {words} {field.metadata[key]}, not {value}.")
    return number
