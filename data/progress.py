"""How a wait shows its progress and the time left. The steps of training have their own, in utils/meters.py."""

import io
import sys
from collections.abc import Collection, Iterator
from typing import TypeVar

from tqdm import tqdm

from diptych import dist

T = TypeVar("T")


class _WholeLines(io.TextIOBase):
    """tqdm redraws with carriage returns and blanks, which would litter a log."""

    def write(self, text: str) -> int:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)
        return len(text)


def progress_bar(title: str, total: int | None = None, disable: bool = False, unit: str = "images") -> tqdm:
    """Silent for the first seconds, and on all ranks but the master. In a log, one line now and then."""
    tqdm.monitor_interval = 0  # no thread in a process that will fork
    terminal = sys.stderr.isatty()
    line = "{desc}: {n:,} of {total:,}{unit}, {remaining} left" if total else "{desc}: {n:,}{unit} [{elapsed}]"
    return tqdm(
        desc=title,
        total=total,
        unit=f" {unit}",
        disable=disable or not dist.is_master(),
        leave=False,
        position=None if terminal else 0,  # a bar inside another would write codes that move the cursor
        delay=2 if terminal else 5,
        mininterval=0.2 if terminal else 5,
        bar_format=None if terminal else line,
        file=sys.stderr if terminal else _WholeLines(),
    )


def with_progress(items: Collection[T], title: str, unit: str = "images") -> Iterator[T]:
    with progress_bar(title, len(items), unit=unit) as progress:
        for item in items:
            yield item
            progress.update()
