"""Writing a page, and knowing one again.

A page needs no network and runs no script, and its template escapes everything but the charts.
"""

from pathlib import Path
from typing import Any

import jinja2

from diptych.engine.evaluation.verdict import Verdict
from diptych.utils.files import atomic_write, write_error

FILE_NAME = "report.html"
TONES = {"better": "#15803d", "worse": "#b91c1c", "collapsed": "#b91c1c", "cannot tell": "#1d4ed8"}
TONES["too few labels"] = TONES["cannot tell"]
OTHER_TONE = "#b45309"


def write_page(path: Path, template: str, verdict: Verdict, task_folder: Path | None = None, **values: Any) -> None:
    """The template may include a report.html from `task_folder`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise write_error(path, error) from None
    loader = jinja2.FileSystemLoader([Path(__file__).with_name("templates"), *filter(None, [task_folder])])
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    page = environment.get_template(template).render(
        verdict=verdict, tone=TONES.get(verdict.kind, OTHER_TONE), **values
    )
    with atomic_write(path) as file:
        file.write(page.encode(errors="backslashreplace"))  # a file name need not be valid Unicode


def is_own(path: Path) -> bool:
    return b": Diptych " in _head(path)


def is_comparison(path: Path) -> bool:
    return _head(path).endswith(b": Diptych comparison")


def _head(path: Path) -> bytes:
    """A page up to the end of its title."""
    with path.open("rb") as file:
        start = file.read(1 << 16)
    return start.partition(b"</title>")[0] if start.startswith(b"<!doctype html>") else b""
