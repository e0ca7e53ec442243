"""What the user says about how to read the data."""

import re
from dataclasses import dataclass

from diptych.configs.errors import UserError
from diptych.data.sources.values.table import LABELS

ENCODINGS = "cp1252, cp1251, gbk, shift_jis or utf-16"


@dataclass(frozen=True)
class Options:
    label_columns: tuple[str, ...] = ()
    group_column: str | None = None
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    label_pattern: str | None = None
    encoding: str | None = None  # of lists and label files that are not UTF-8
    target: str | None = None  # --target, where it changes which cells are read

    @property
    def wants_labels(self) -> bool:
        return self.target == LABELS

    @property
    def groups_are_off(self) -> bool:
        return str(self.group_column).lower() == "none" and self.group_column is not None

    @property
    def named_group_column(self) -> str | None:
        return None if self.groups_are_off else self.group_column

    def __post_init__(self) -> None:
        if self.label_pattern is not None:
            self._check_label_pattern(self.label_pattern)
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise UserError(f"--encoding {self.encoding} is not known. Give a name such as {ENCODINGS}.") from None

    def _check_label_pattern(self, pattern: str) -> None:
        if self.label_columns:
            raise UserError("--label_pattern and --label_column both say where the labels are. Give one of them.")
        compile_path_pattern(pattern, "label")


def compile_path_pattern(pattern: str, what: str) -> tuple[re.Pattern[str], int]:
    """For --label_pattern or --group_pattern: the expression, and the number of its group that holds `what`."""
    try:
        compiled = re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise UserError(f"--{what}_pattern {pattern} is not a regular expression: {error}.") from None
    if compiled.groups != 1 and what not in compiled.groupindex:
        raise UserError(
            f"--{what}_pattern {pattern} has {compiled.groups} groups. Put the {what}, and nothing else, in "
            r"parentheses, as in '([a-z]+)_\d+\.jpg'. Write other groups as (?:...)."
        )
    return compiled, compiled.groupindex.get(what, 1)
