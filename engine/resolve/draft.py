"""Settings on their way from what was asked for to what a run uses."""

import logging
from collections.abc import Mapping
from typing import Any, TypeVar

from diptych.configs.settings import FLAGS, Settings, Values, convert, fill, to_plain
from diptych.models.backbones.description import Description, describe

log = logging.getLogger("diptych")
T = TypeVar("T")


class Draft:
    """Rules fill in the flags that are still unset, and note their reasons."""

    def __init__(self, values: Values, reasons: Mapping[str, str] | None = None) -> None:
        self.values = {name: value for name, value in values.items() if value is not None}
        self.reasons = dict(reasons or {})
        self.rate_share = 1.0  # of the usual learning rate, if that is left to the rules

    def __getitem__(self, name: str) -> Any:
        return self.values.get(name, FLAGS[name].default)

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def choose(self, name: str, value: Any, reason: str = "") -> None:
        """Set `name`, unless it has a value already."""
        if name not in self and value is not None:
            self.replace(name, value, reason)

    def replace(self, name: str, value: Any, reason: str = "") -> None:
        self.values[name] = convert(name, value)
        if reason:
            self.reasons[name] = reason

    def log_reasons(self) -> None:
        shown = to_plain(self.values)
        for name, reason in self.reasons.items():
            value = str(shown[name]).lower() if isinstance(shown[name], bool) else shown[name]
            log.info(f"Chose --{name} {value}: {reason}")

    @property
    def backbone(self) -> Description:
        return describe(self["model"], self["stem"])

    def section(self, section: type[T]) -> T:
        return fill(section, self.values)

    def settings(self) -> Settings:
        return Settings.from_values(self.values)
