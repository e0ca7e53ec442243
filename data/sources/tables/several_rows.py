"""An image whose rows give it different labels: a row for each label, or else a contradiction."""

from collections.abc import Mapping, Sequence

import numpy as np

from diptych.configs.errors import UserError
from diptych.data.sources.index import Index
from diptych.data.sources.values.labels import flags_cell, flags_in, is_flags_cell
from diptych.data.sources.values.numbers import read_numbers
from diptych.data.sources.values.table import LABELS

FEWEST_PLAIN, PLAIN_SHARE = 3, 0.05  # fewer images with several labels are more likely mistakes
WAY_OUT = "Give each image one label, or --target labels if it may have several."


def join_rows(index: Index, labels_of: Mapping[int, Sequence[int]], refusal: str, may_be_plain: bool) -> None:
    """`labels_of` has, by an image's row, the label of each row that names it. Those are joined into one cell.

    `refusal` names the first image whose rows differ. It is raised on opening, unless the target is several labels.
    """
    several = {row: list(dict.fromkeys(own)) for row, own in labels_of.items() if len(set(own)) > 1}
    if not several:
        return
    cells, labels = list(index.meta["classes"]), index.arrays["labels"]
    number_of = {cell: number for number, cell in enumerate(cells)}
    for row, own in several.items():
        labels[row] = number_of.setdefault(_joined(index, row, [cells[label] for label in own]), len(number_of))
    index.meta |= {"classes": list(number_of), "several_rows": refusal}
    # Where people label an image in turn, or measure it twice, its rows often agree or hold numbers.
    repeating = sum(len(set(own)) < len(own) for own in labels_of.values())
    images = np.count_nonzero(labels >= 0) - sum(len(own) - 1 for own in labels_of.values())
    are_many = len(several) >= max(FEWEST_PLAIN, PLAIN_SHARE * images, 4 * repeating)
    if may_be_plain and are_many and np.isnan(read_numbers(cells)[0]).mean() > 0.5:
        index.meta["target"] = LABELS


def _joined(index: Index, row: int, cells: Sequence[str]) -> str:
    if not any(map(is_flags_cell, cells)):
        return "|".join(cells)
    names, flags = index.meta["label_names"], dict[str, bool]()
    for cell in cells:
        for name, is_there in flags_in(cell, names).items() if is_flags_cell(cell) else [(cell, True)]:
            if flags.setdefault(name, is_there) != is_there:
                raise UserError(f"One row gives {index.name(row)} the label '{name}', and another denies it. Keep one.")
    return flags_cell(flags, names)
