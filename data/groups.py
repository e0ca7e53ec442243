"""Which images show the same patient, part or scene, and so belong on one side of every split."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from diptych.configs.sections import DataSettings
from diptych.data.sources.source import Source


@dataclass(frozen=True)
class Groups:
    numbers: list[np.ndarray]  # for each source, each image's group: from 0, in the order in which they first occur
    found: list[str]  # a sentence for each way in which images were joined; empty if every image stands alone


def find_groups(sources: Sequence[Source], data: DataSettings) -> Groups:
    """Images of different sources get the same number if they are in one group. Collective."""
    keys = [-1 - source.rows.astype(np.int64) if source.groups is None else source.groups for source in sources]
    _, first, inverse = np.unique(np.concatenate(keys), return_index=True, return_inverse=True)
    numbers = np.argsort(np.argsort(first))[inverse]
    return Groups(np.split(numbers, np.cumsum([len(source) for source in sources])[:-1]), [])
