"""The format of a run's config.yaml: every resolved setting. Given as --config, it repeats the run."""

from pathlib import Path
from typing import Any

import yaml

from diptych.configs.errors import UserError
from diptych.configs.settings import Settings, to_plain
from diptych.configs.yaml_files import FORMAT_VERSION, read_settings
from diptych.utils.files import atomic_write

FILE_NAME = "config.yaml"
_NOT_REPEATED = {"resume_from": None, "stop_after_steps": None, "overwrite": False}


def write_config(folder: Path, settings: Settings) -> None:
    values = {"format_version": FORMAT_VERSION} | settings.flatten() | _NOT_REPEATED
    with atomic_write(folder / FILE_NAME) as file:
        file.write(yaml.safe_dump(values, sort_keys=False, default_flow_style=None).encode())


def read_config(folder: Path) -> dict[str, Any]:
    """The settings that are set."""
    try:
        return to_plain(read_settings(folder / FILE_NAME))
    except UserError as error:
        raise UserError(f"{error} Restore the run's {FILE_NAME}.") from None


def is_own(path: Path) -> bool:
    """Its first keys are always these two, which nobody would type."""
    with path.open("rb") as file:
        return file.readline().startswith(b"format_version:") and file.readline().startswith(b"exp_dir:")
