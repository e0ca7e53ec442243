"""`defaults/<method>.yaml`: a method's defaults for any flag, and under `flags:` the flags that are its own.

They are declared there, and not in the method's Python file, so that --help can list them without importing torch.
"""

import functools
from pathlib import Path
from typing import Any

import yaml

from diptych.configs.flag import Flag

FOLDER = Path(__file__).parent
TASKS_WITH_LABELS = ("finetune", "segment")  # commands whose files and stored settings name them as their method
_KINDS = {"bool": bool, "int": int, "float": float, "str": str}


@functools.cache
def _files() -> dict[str, dict[str, Any]]:
    """A user's method may also keep its file directly in `configs/`."""
    paths = [*sorted(FOLDER.glob("defaults/*.yaml")), *sorted(FOLDER.glob("*.yaml"))]
    contents = {path.stem: _read_if_whole(path) for path in paths}
    return {name: content for name, content in contents.items() if content.get("method", name) == name}


def _read_if_whole(path: Path) -> dict[str, Any]:
    """Users also keep their own --config files in `configs/`, and a broken one must not break every command."""
    try:
        return dict(yaml.safe_load(path.read_bytes()))
    except (yaml.YAMLError, TypeError, ValueError):
        if path.parent == FOLDER:
            return {}
        raise


def method_names() -> list[str]:
    return [name for name, content in _files().items() if "method" in content and name not in TASKS_WITH_LABELS]


@functools.cache
def declared_flags() -> list[Flag]:
    flags = []
    for owner, content in _files().items():
        for name, options in content.get("flags", {}).items():
            others = {key: value for key, value in options.items() if key not in ("type", "choices")}
            group = content.get("title", f"--method {owner}")
            flags.append(
                Flag(name, _KINDS[options["type"]], group=group, choices=tuple(options.get("choices", ())), **others)
            )
    return flags
