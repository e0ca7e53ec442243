"""The YAML file of a method or a task: its defaults for any flag, and under `flags:` the flags that are its own.

They are declared there, and not in Python, so that --help can list them without importing torch.
"""

import functools
from pathlib import Path
from typing import Any

import yaml

from diptych.configs.flag import Flag
from diptych.configs.tasks import TASK_OF_COMMAND, task_folder

FOLDER = Path(__file__).parent
DECLARATIONS = ("flags", "title", "summary", "also_takes")  # what such a file may have beside settings
_KINDS = {"bool": bool, "int": int, "float": float, "str": str}


def task_files() -> dict[str, Path]:
    """By the task's command."""
    return {command: task_folder(task) / "defaults.yaml" for command, task in TASK_OF_COMMAND.items()}


@functools.cache
def contents() -> dict[str, dict[str, Any]]:
    """By method or command. A user's method may also keep its file directly in `configs/`."""
    paths = {path.stem: path for pattern in ("defaults/*.yaml", "*.yaml") for path in sorted(FOLDER.glob(pattern))}
    found = {name: _read_if_whole(path) for name, path in (paths | task_files()).items()}
    return {name: content for name, content in found.items() if content.get("method", name) == name}


def _read_if_whole(path: Path) -> dict[str, Any]:
    """Users also keep their own --config files in `configs/`, and a broken one must not break every command."""
    try:
        return dict(yaml.safe_load(path.read_bytes()))
    except (yaml.YAMLError, TypeError, ValueError):
        if path.parent == FOLDER:
            return {}
        raise


def method_names() -> list[str]:
    return [name for name, content in contents().items() if "method" in content and name not in TASK_OF_COMMAND]


@functools.cache
def declared_flags() -> list[Flag]:
    flags = []
    for owner, content in contents().items():
        for name, options in content.get("flags", {}).items():
            others = {key: value for key, value in options.items() if key not in ("type", "choices")}
            group = content.get("title", f"--method {owner}")
            flags.append(
                Flag(name, _KINDS[options["type"]], group=group, choices=tuple(options.get("choices", ())), **others)
            )
    return flags
