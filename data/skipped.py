"""The unreadable files that a run has met, and the point at which they are too many."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from diptych.configs.errors import UserError

MAX_SHARE = 0.2


class SkipList:
    def __init__(self, total: int) -> None:
        self.total = total
        self.reasons: dict[str, str] = {}

    def __len__(self) -> int:
        return len(self.reasons)

    def add(self, pairs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
        """Take (name, reason) pairs; return those not seen before."""
        new = {name: reason for name, reason in pairs if name not in self.reasons}
        self.reasons.update(new)
        return list(new.items())

    def check(self) -> None:
        if len(self) > MAX_SHARE * self.total:
            raise _refusal(list(self.reasons.items()), f"the {self.total:,} files")

    def check_sample(self, unreadable: Sequence[tuple[str, str]], sampled: int) -> None:
        """Refuse before training, if a random sample leaves no real doubt (three standard errors)."""
        unseen = max(0, self.total - sampled) / max(1, self.total - 1)
        if len(unreadable) > MAX_SHARE * sampled + 3 * math.sqrt(sampled * MAX_SHARE * (1 - MAX_SHARE) * unseen):
            raise _refusal(unreadable, f"{sampled:,} sampled files" if unseen else f"the {sampled:,} files")

    def text(self) -> str:
        return "".join(f"{printable(name)}\t{printable(reason)}\n" for name, reason in sorted(self.reasons.items()))

    def state_dict(self) -> dict[str, Any]:
        return {"reasons": dict(self.reasons)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A list that stopped its run is forgotten, since the files may have been out of reach only for a while."""
        self.reasons = dict(state["reasons"]) if len(state["reasons"]) <= MAX_SHARE * self.total else {}


def printable(text: str) -> str:
    """File names may hold line ends, terminal codes and bytes that are not UTF-8."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _refusal(pairs: Sequence[tuple[str, str]], among: str) -> UserError:
    reason, count = Counter(reason for _, reason in pairs).most_common(1)[0]
    example = next(name for name, why in pairs if why == reason)
    return UserError(
        f"{len(pairs):,} of {among} are unreadable, which is over {MAX_SHARE:.0%}. The commonest reason ({count:,}, "
        f"such as {printable(example)}): {reason}. Repair or remove them; the `check` command lists them all."
    )
