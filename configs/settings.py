"""The two kinds of settings: what the user asked for, and what a run uses. Both flatten to the same flags."""

import dataclasses
import os
import time
import types
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from diptych.configs import sections
from diptych.configs.errors import UserError, suggest
from diptych.configs.flag import Flag
from diptych.configs.method_files import declared_flags

T = TypeVar("T")
Values = Mapping[str, Any]  # by flag name
RETIRED_FLAGS = ("layout_rules",)  # stored runs may hold these, and are read without them
IN_MEMORY = "memory://images"  # what is stored as --data_path where Python gave an array


class InMemory(str):
    """An entry of --data_path that carries its images with it."""

    images: Any

    def __new__(cls, images: Any) -> "InMemory":
        path = super().__new__(cls, IN_MEMORY)
        path.images = images
        return path


@dataclass(frozen=True)
class Settings:
    """Everything that a training run uses, resolved. A function takes the section that it needs."""

    run: sections.RunSettings
    data: sections.DataSettings
    inputs: sections.InputSettings
    views: sections.ViewSettings
    backbone: sections.BackboneSettings
    layers: sections.LayerSettings
    schedule: sections.ScheduleSettings
    optimizer: sections.OptimizerSettings
    compute: sections.ComputeSettings
    scoring: sections.ScoringSettings
    saving: sections.SavingSettings
    logging: sections.LoggingSettings
    output: sections.OutputSettings
    method_flags: Values  # those that the methods' YAML files declare

    @classmethod
    def from_values(cls, values: Values) -> "Settings":
        method_flags = {flag.name: values.get(flag.name, flag.default) for flag in declared_flags()}
        return cls(**{name: fill(section, values) for name, section in SECTIONS.items()}, method_flags=method_flags)

    def values(self) -> dict[str, Any]:
        flat: dict[str, Any] = {}
        for name in SECTIONS:
            flat |= vars(getattr(self, name))
        return flat | dict(self.method_flags)

    def flatten(self) -> dict[str, Any]:
        return to_plain(self.values())


class UserFlags(Mapping[str, Any]):
    """The flags that the user set, typed and checked. A flag that was left out is absent."""

    def __init__(self, values: Values, config_file: str | None = None, several_weights: tuple[str, ...] = ()) -> None:
        self.config_file = config_file  # the --config that some of them came from
        self.several_weights = several_weights  # compare's --init_weight, which is no setting of a run
        self.made_at = time.monotonic()  # before the slow imports, which count against a budget too
        converted = {name: convert(name, value) for name, value in values.items()}
        self._values = {name: value for name, value in converted.items() if values[name] is not None}

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"UserFlags({self._values})"

    def or_default(self, name: str) -> Any:
        return self.get(name, FLAGS[name].default)

    def section(self, section: type[T]) -> T:
        """For the sections in which nothing is fitted."""
        return fill(section, self)

    def flatten(self) -> dict[str, Any]:
        return to_plain(self)


def fill(section: type[T], values: Values) -> T:
    """Build a dataclass whose fields are named after flags. A flag that `values` lacks has its default."""
    fields = dataclasses.fields(section)  # type: ignore[arg-type]
    found = {field.name: values.get(field.name, FLAGS[field.name].default) for field in fields}
    for field in fields:
        if found[field.name] is None and types.NoneType not in typing.get_args(field.type):
            raise ValueError(f"{section.__name__} needs --{field.name}, and nothing has resolved it")
    return section(**found)


def convert(name: str, value: Any) -> Any:
    if name not in FLAGS:
        raise UserError(f"There is no setting '{name}'. {suggest(name, FLAGS)}")
    if name == "data_path" and isinstance(value, tuple) and any(isinstance(path, InMemory) for path in value):
        return value
    return FLAGS[name].convert(value)


def without_retired(stored: Values) -> dict[str, Any]:
    return {name: value for name, value in stored.items() if name not in RETIRED_FLAGS}


def to_plain(values: Values) -> dict[str, Any]:
    """Lists, numbers and text alone, for YAML and for checkpoints that open with `weights_only=True`."""
    plain = {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
    if "data_path" in plain:
        plain["data_path"] = [str(path) for path in plain["data_path"]]
    if plain.get("input_size") and plain["input_size"][0] == plain["input_size"][1]:
        plain["input_size"] = plain["input_size"][0]
    return plain


def with_absolute_paths(values: Values) -> dict[str, Any]:
    """A run may be resumed from another directory."""

    def absolute(path: str) -> str:
        return path if "://" in path or not path.strip() else os.path.abspath(path)

    changed = dict(values)
    for name in ("data_path", "labels"):
        if values.get(name):
            changed[name] = tuple(map(absolute, values[name]))
    if values.get("eval_path"):
        changed["eval_path"] = absolute(values["eval_path"])
    if values.get("teacher") and os.path.exists(values["teacher"]):  # and so is no download
        changed["teacher"] = absolute(values["teacher"])
    return changed


def flags_of(section: Any) -> list[Flag]:
    flags = []
    for field in dataclasses.fields(section):
        kind = typing.get_args(field.type)[0] if isinstance(field.type, types.UnionType) else field.type
        default = None if field.default is dataclasses.MISSING else field.default
        flags.append(Flag(field.name, kind, group=section.title, default=default, **field.metadata))
    return flags


SECTIONS: dict[str, Any] = {
    field.name: field.type for field in dataclasses.fields(Settings) if dataclasses.is_dataclass(field.type)
}
FLAGS = {flag.name: flag for section in SECTIONS.values() for flag in flags_of(section)}
FLAGS |= {flag.name: flag for flag in declared_flags()}
