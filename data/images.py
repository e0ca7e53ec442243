"""From the data flags to the images. Every command opens its data here."""

import dataclasses
from collections.abc import Sequence

from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.configs.settings import IN_MEMORY, InMemory
from diptych.data.sources.account import log_account
from diptych.data.sources.arrays import from_images
from diptych.data.sources.opening import open_data
from diptych.data.sources.source import Splits


def open_images(data: DataSettings, paths: Sequence[str] = (), quiet: bool = False) -> Splits:
    """The images of --data_path, or of other `paths` read in the same way. Collective."""
    paths = paths or data.data_path
    if isinstance(paths[0], InMemory):
        splits = from_images(paths[0].images)
        if not quiet:
            log_account(splits)
        return splits
    if IN_MEMORY in paths:
        raise UserError("This run was given its images as an array. Give the same array as data_path, from Python.")
    return open_data(
        paths,
        label_column=data.label_column,
        group_column=data.group_column,
        include=data.include,
        exclude=data.exclude,
        label_pattern=data.label_pattern,
        encoding=data.encoding,
        target=data.target,
        quiet=quiet,
    )


def open_labels(data: DataSettings, paths: Sequence[str], quiet: bool = False) -> Splits:
    """For --labels. --group_column may be about --data_path alone, whose rows then tell the groups. Collective."""
    try:
        return open_images(data, paths, quiet)
    except UserError as error:
        if not (paths and str(error).startswith(f"--group_column {data.group_column}:")):
            raise
        return open_images(dataclasses.replace(data, group_column=None), paths, quiet)
