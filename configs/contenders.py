"""The weights to compare, each with the flags that are its own: `hf:facebook/dinov2-small,features=layers`."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from diptych.configs.errors import UserError
from diptych.configs.sections import BackboneSettings, InputSettings
from diptych.configs.settings import UserFlags, flags_of

PIXELS = "pixels"
OWN_FLAGS = tuple(flag.name for section in (BackboneSettings, InputSettings) for flag in flags_of(section))


@dataclass(frozen=True)
class Contender:
    name: str  # as it was typed
    weights: str
    flags: UserFlags


def parse_contender(name: str) -> Contender:
    weights = name
    flags: dict[str, str] = {}
    while not os.path.exists(weights) and (match := re.fullmatch(r"(.+),(\w+)=([^/]*)", weights, re.DOTALL)):
        weights, flag, value = match.groups()
        if flag not in OWN_FLAGS:
            raise UserError(
                f"--init_weight {name} sets '{flag}', which one of the weights cannot have for itself. After a comma, "
                f"set one of {', '.join(OWN_FLAGS)}."
            )
        flags.setdefault(flag, value)
    return Contender(name, weights, UserFlags(flags))


def list_contenders(names: Sequence[str]) -> list[Contender]:
    """Each once, with raw pixels among them."""
    return [parse_contender(name) for name in dict.fromkeys([*names, PIXELS])]
