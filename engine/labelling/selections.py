"""What `select` writes: rows to fill in or labels to check, and a contact sheet with a picture for each."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from diptych.data.skipped import printable
from diptych.data.sources.options import Options
from diptych.data.sources.tables.columns import AT_RANDOM, BY_MODEL, CHOSEN_HEADER
from diptych.engine.evaluation.verdict import Verdict
from diptych.engine.labelling import list_file
from diptych.engine.labelling.label_list import HEADER, SKIPPED, Entry, LabelList, label_cell
from diptych.engine.labelling.learner import Choice, Doubt
from diptych.engine.labelling.list_file import ListFile
from diptych.engine.labelling.pool import Pool
from diptych.engine.report import page
from diptych.engine.report.pictures import LARGE_THUMBNAIL, whole_thumbnail
from diptych.engine.store.outputs import Output
from diptych.utils import spreadsheet
from diptych.utils.files import atomic_write

log = logging.getLogger("diptych")

DOUBTS_HEADER = ["path", "label", "likelier", CHOSEN_HEADER, "doubt"]
MOST_WAITING_SHOWN = 5000
MOST_DOUBTS_SHOWN = 500


class _Figure(NamedTuple):
    row: int  # in the pool
    number: int  # of its row in the list, as a spreadsheet counts
    remark: str = ""


def sheet_path(out: Path) -> Path:
    return out.with_name(f"{out.stem}_sheet.html")


def outputs(out: Path, grows: bool, is_of_doubts: bool) -> list[Output]:
    tables = list_file.outputs(out) if grows else [Output(out, _is_uncorrected if is_of_doubts else _is_unfilled)]
    return [*tables, Output(sheet_path(out), page.is_own)]


def write_list(out: Path, encoding: str | None, pool: Pool, choices: Sequence[Choice], findings: list[str]) -> None:
    labels = LabelList(out, b"", Options(encoding=encoding))
    labels.change(_waiting_rows(pool, choices, labels))
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(out) as file:
        file.write(labels.content())
    list_file.forget_earlier_list(out)
    _show_waiting(labels, pool, findings)
    log.info(printable(f"Wrote {len(choices):,} images to label to {out}. {sheet_path(out)} shows them."))


def add_to_list(file: ListFile, pool: Pool, choices: Sequence[Choice], findings: list[str]) -> None:
    """What was saved in the list while they were chosen stays."""
    rows = _waiting_rows(pool, choices, file.labels)
    added = file.update(
        lambda labels: {path: entry for path, entry in rows.items() if labels.file_of(path) not in labels.entries},
        is_journalled=False,
    )
    _show_waiting(file.labels, pool, findings)
    earlier = file.labels.counts[""] - len(added)
    log.info(
        printable(f"Added {len(added):,} images to label to {file.path}. {sheet_path(file.path)} shows them")
        + (f", and the {earlier:,} that were waiting before." if earlier else ".")
    )


def write_doubts(
    out: Path, pool: Pool, doubts: Sequence[Doubt], labels_n: np.ndarray, is_picked_n: np.ndarray, classes: list[str]
) -> None:
    """It is a list like any other, so it can be corrected and learned from."""
    naming = LabelList(out, b"", Options())
    rows, figures = [DOUBTS_HEADER], []
    for number, doubt in enumerate(doubts, 2):
        given, likelier = classes[labels_n[doubt.row]], classes[doubt.likelier]
        other = "" if likelier == given else likelier
        path, chosen = naming.path_cell(pool.path_for(doubt.row, naming)), BY_MODEL if is_picked_n[doubt.row] else ""
        rows.append([path, label_cell(given), label_cell(other), chosen, f"{1 - doubt.ratio:.4f}"])
        figures.append(_Figure(doubt.row, number, f"{given}, or {other}?" if other else given))
    spreadsheet.write_csv(out, spreadsheet.sealed(rows))
    list_file.forget_earlier_list(out)
    disputed = sum(doubt.likelier != labels_n[doubt.row] for doubt in doubts)
    headline = f"The other labels speak against {disputed:,} of the {len(doubts):,} in {out.name}."
    advice = [
        "The likeliest to be wrong come first. Stop where most are right: hard images are doubted too.",
        "Correct them in your own list or folders. The number under a picture is its row in this list.",
    ]
    _write_sheet(out, pool, figures[:MOST_DOUBTS_SHOWN], Verdict("to check", headline, advice=advice))
    log.info(printable(f"{headline} They come first, and {sheet_path(out)} shows them."))


def _waiting_rows(pool: Pool, choices: Sequence[Choice], labels: LabelList) -> dict[str, Entry | None]:
    return {pool.path_for(c.row, labels): Entry(chosen=AT_RANDOM if c.at_random else BY_MODEL) for c in choices}


def _show_waiting(labels: LabelList, pool: Pool, findings: list[str]) -> None:
    waiting = [file for file, entry in labels.entries.items() if not entry.label][-MOST_WAITING_SHOWN:]
    figures = [_Figure(row, labels.row_number(file)) for file in waiting if (row := pool.row_of(file)) is not None]
    advice = [
        "Type each image's class into the column `label`. The number under a picture is its row in the list.",
        f"Label all rows that were drawn at random: the score rests on them. Write {SKIPPED} if you cannot tell.",
        "Then give the list as --labels: to linear, finetune or auto, or to select for the next round.",
    ]
    headline = f"{labels.counts['']:,} images to label in {labels.path.name}."
    _write_sheet(labels.path, pool, figures, Verdict("to label", headline, findings=findings, advice=advice))


def _write_sheet(out: Path, pool: Pool, figures: Sequence[_Figure], verdict: Verdict) -> None:
    images = [
        (number, pool.source.name(row), remark, whole_thumbnail(pool.picture(row, LARGE_THUMBNAIL)))
        for row, number, remark in figures
    ]
    page.write_page(sheet_path(out), "select.html", verdict, name=out.name, facts={}, images=images)


def _is_unfilled(path: Path) -> bool:
    """Once it has a label, it is someone's work. Earlier releases wrote no column `chosen`."""
    header, *rows = spreadsheet.read_csv(path)
    is_blank = all(row[1:] in ([""], ["", AT_RANDOM], ["", BY_MODEL]) for row in rows)
    return header in (HEADER, HEADER[:2]) and is_blank and page.is_own(sheet_path(path))


def _is_uncorrected(path: Path) -> bool:
    return spreadsheet.read_csv(path)[0] == DOUBTS_HEADER and spreadsheet.is_sealed(path)
