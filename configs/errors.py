"""The exceptions that reach users without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the way out."""


class OutOfMemory(UserError):
    pass


class Interrupted(Exception):
    """A signal asked a run to stop. It is raised on all ranks at the same point."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest right word, or the choices when none is near."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.6 if len(choices) <= 12 else 0.0)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."
