"""The rules of the layout."""

import ast
import graphlib
import importlib.util
import re
import tomllib

import pytest

from conftest import ROOT
from diptych.configs.tasks import ALL_TASKS
from diptych.models.methods import METHODS

# A module may import its own part, and any part of a higher number.
LAYERS = {"__init__": 0, "main": 1, "__main__": 2, "api": 3, "engine": 4}
LAYERS |= {"models": 5, "data": 5, "utils": 5, "dist": 6, "configs": 7, "checkout": 8}
# Likewise, each folder of the engine imports only those after it.
ENGINE = (
    "commands auto labelling compare tasks training tracking report evaluation export inference resolve store results"
)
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


def module_imports():
    """Pairs of an importing module and an imported one, each as the parts of its path."""
    for path in SOURCES:
        for name in imported_modules(path.read_text()):
            parts = name.split(".")
            while parts[0] == "diptych" and parts[1:] and not is_module(parts[1:]):
                parts.pop()
            if parts[0] == "diptych" and parts[1:]:
                yield path.relative_to(ROOT).with_suffix("").parts, tuple(parts[1:])


def is_module(parts):
    return ROOT.joinpath(*parts).with_suffix(".py").is_file() or ROOT.joinpath(*parts, "__init__.py").is_file()


def find_cycle(imports):
    """Among the entries of any one folder."""
    graph = {}
    for own, other in imports:
        shared = next((depth for depth, pair in enumerate(zip(own, other)) if pair[0] != pair[1]), None)
        if shared is not None and "__init__" not in (own[shared], other[shared]):
            graph.setdefault(own[: shared + 1], set()).add(other[: shared + 1])
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_no_folders_or_files_import_each_other_in_a_cycle():
    imports = list(module_imports())
    assert len(imports) > 1000 and find_cycle(imports) is None
    assert find_cycle([*imports, (("engine", "store", "outputs"), ("engine", "tasks", "masks"))])


def test_the_engines_folders_import_only_those_below_them():
    order = ENGINE.split()
    pairs = {(own[1], other[1]) for own, other in module_imports() if own[0] == other[0] == "engine"}
    assert [(own, other) for own, other in pairs if order.index(own) > order.index(other)] == []


def test_no_task_imports_another_and_nothing_compares_a_tasks_name():
    tasks = {*ALL_TASKS, "pretraining"}
    pairs = {
        (own[2], other[2]) for own, other in module_imports() if own[1:2] == other[1:2] == ("tasks",) and other[2:]
    }
    assert pairs and [(own, other) for own, other in pairs if own != other and {own, other} <= tasks] == []
    names = "|".join([*ALL_TASKS, *ALL_TASKS.values()])
    comparison = re.compile(rf"""(task|method|command)\S* (==|!=|in) [(\[{{]?"({names})\"""")
    assert comparison.search('if weights.task == "masks":')
    assert [path for path in SOURCES if comparison.search(path.read_text())] == []


def test_nothing_outside_a_method_compares_its_name():
    names = "|".join(METHODS)
    comparison = re.compile(rf"""(==|!=| in) [(\[{{]?"({names})"|"({names})" (==|!=)""")
    assert comparison.search('if method == "spark":')
    assert [path for path in SOURCES if comparison.search(path.read_text())] == []


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {".".join(["diptych", *path.parent.relative_to(ROOT).parts]) for path in SOURCES}
    assert all(importlib.util.find_spec(name) for name in listed)
