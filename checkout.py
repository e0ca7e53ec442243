"""Using Diptych from a checkout without installing it, whatever the folder is called.

This file is imported by its bare name, before the package exists.
"""

import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent


def register_package() -> None:
    """Afterwards `import diptych` gives this checkout, even where another copy is installed."""
    if "diptych" in sys.modules:
        return
    spec = importlib.util.spec_from_file_location("diptych", ROOT / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["diptych"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["diptych"])
