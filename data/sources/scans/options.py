"""What the user says about how to read the data, and which version of the rules reads it."""

import re
from dataclasses import dataclass

from diptych.configs.errors import UserError
from diptych.configs.sections import NEWEST_RULES


@dataclass(frozen=True)
class Options:
    label_column: str | None = None
    group_column: str | None = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    label_pattern: str | None = None
    rules: int = NEWEST_RULES

    def __post_init__(self) -> None:
        if not 1 <= self.rules <= NEWEST_RULES:
            raise UserError(
                f"--layout_rules is {self.rules}, and this Diptych knows 1 to {NEWEST_RULES}. "
                "Upgrade Diptych if a newer one started this run."
            )
        if self.rules == 1 and (self.include or self.exclude or self.label_pattern):
            raise UserError("--layout_rules 1 has no --include, --exclude or --label_pattern. Leave them out.")
        if self.label_pattern is not None:
            self._check_label_pattern(self.label_pattern)

    def _check_label_pattern(self, pattern: str) -> None:
        if self.label_column:
            raise UserError("--label_pattern and --label_column both say where the labels are. Give one of them.")
        try:
            compiled = re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise UserError(f"--label_pattern {pattern} is not a regular expression: {error}.") from None
        if compiled.groups != 1 and "label" not in compiled.groupindex:
            raise UserError(
                f"--label_pattern {pattern} has {compiled.groups} groups. Put the label, and nothing else, in "
                r"parentheses, as in '([a-z]+)_\d+\.jpg'. Write other groups as (?:...)."
            )
