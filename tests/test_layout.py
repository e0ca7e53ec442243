"""The rules of the layout."""

import ast
import importlib.util
import re
import tomllib

import pytest

from conftest import ROOT
from diptych.models.methods import METHODS

# A module may import its own part, and any part of a higher number.
LAYERS = {"__init__": 0, "main": 1, "__main__": 2, "api": 3, "engine": 4}
LAYERS |= {"models": 5, "data": 5, "utils": 5, "dist": 6, "configs": 7, "checkout": 8}
SOURCES = sorted(path for part in LAYERS for path in (*ROOT.glob(f"{part}.py"), *ROOT.glob(f"{part}/**/*.py")))


def part_of(path):
    return path.relative_to(ROOT).parts[0].removesuffix(".py")


def imported_modules(text):
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "modules import each other by the package's name"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def wrong_imports(own, text):
    for name in imported_modules(text):
        top, *below = name.split(".")
        by_bare_name = top in LAYERS and top != "checkout"
        upwards = top == "diptych" and below[0] != own and LAYERS[below[0]] <= LAYERS[own]
        if by_bare_name or upwards or (name.startswith("torch.distributed") and own != "dist"):
            yield name


def test_imports_run_one_way_and_only_dist_touches_torch_distributed():
    assert len(SOURCES) > 100 and {path.stem for path in ROOT.glob("*.py")} <= LAYERS.keys()
    assert [(path, name) for path in SOURCES for name in wrong_imports(part_of(path), path.read_text())] == []


@pytest.mark.parametrize(
    "line",
    [
        "from diptych.data import loader",
        "from diptych import engine",
        "def later():\n    import diptych.main",
        "from utils import meters",
        "from torch import distributed",
    ],
)
def test_a_wrong_import_in_models_would_be_caught(line):
    assert list(wrong_imports("models", line))


def test_nothing_outside_a_method_compares_its_name():
    names = "|".join(METHODS)
    comparison = re.compile(rf"""(==|!=| in) [(\[{{]?"({names})"|"({names})" (==|!=)""")
    assert comparison.search('if method == "spark":')
    assert [path for path in SOURCES if comparison.search(path.read_text())] == []


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {".".join(["diptych", *path.parent.relative_to(ROOT).parts]) for path in SOURCES}
    assert all(importlib.util.find_spec(name) for name in listed)
