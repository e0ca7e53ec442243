"""Using Diptych from a checkout without installing it, whatever the folder is called.

This file is imported by its bare name, before the package exists.
"""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

ROOT = Path(__file__).resolve().parent
FOLDERS = ("configs", "data", "engine", "models", "utils")
# Scripts in a checkout may import modules by bare names, as in `from models.heads import MLP`. Most of those are
# `diptych.` and the same name. Each of these is instead made of the modules listed, the first taking precedence.
MOVED = {
    "configs.schema": ("released",),
    "data.sources": (
        "data.sources.opening",
        "data.sources.scans.paths",
        "data.sources.source",
        "data.sources.arrays",
        "data.decoding.formats",
    ),
    "data.views": ("data.views.maker",),
    "engine.evaluation": ("released", "engine.evaluation.evaluator"),
    "engine.train": ("engine.training.loop",),
    "engine.weights": ("released", "engine.weights"),
    "models.encoders": ("models.backbones.encoders",),
    "models.folding": ("models.weights.folding", "models.backbones.names"),
    "models.layers": ("models.layers.convolutions",),
    "models.norms": ("models.layers.norms",),
    "models.sparse": ("models.methods.spark.sparse",),
    "models.tracing": ("models.methods.spark.tracing",),
    "utils.checkpoint": ("engine.run.checkpoint",),
    "utils.scores": ("engine.evaluation.scores",),
}


def register_package() -> None:
    """Afterwards `import diptych` gives this checkout, even where another copy is installed."""
    if "diptych" in sys.modules:
        return
    spec = importlib.util.spec_from_file_location("diptych", ROOT / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["diptych"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["diptych"])


def serve_bare_names() -> None:
    """Called when one of FOLDERS is imported by its bare name. Its modules are then the package's own, not copies."""
    register_package()
    if not any(isinstance(finder, _BareNames) for finder in sys.meta_path):
        sys.meta_path.insert(0, _BareNames())


class _BareNames:
    """An import finder, and its own loader."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        in_checkout = any(Path(entry).resolve().is_relative_to(ROOT) for entry in path or ())
        if name.partition(".")[0] not in FOLDERS or not in_checkout:
            return None
        if name not in MOVED and importlib.util.find_spec(f"diptych.{name}") is None:
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        if name not in MOVED:
            sys.modules[name] = importlib.import_module(f"diptych.{name}")
            return
        for source in reversed(MOVED[name]):
            members = vars(importlib.import_module(f"diptych.{source}"))
            vars(module).update({key: value for key, value in members.items() if not key.startswith("__")})
