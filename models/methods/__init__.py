"""The registry. A method is one file here, one `configs/<name>.yaml` with its defaults, and one line below."""

import importlib
from typing import Any

from diptych.configs.errors import UserError, suggest

METHODS = {
    "moco": "MoCo",
    "mocov3": "MoCoV3",
    "byol": "BYOL",
    "simclr": "SimCLR",
    "vicreg": "VICReg",
    "spark": "SparK",
    "finetune": "Classifier",
}


def get_method(name: str) -> Any:
    """The class `METHODS[name]` in `models/methods/<name>.py`."""
    if name not in METHODS:
        raise UserError(f"There is no method '{name}'. {suggest(name, set(METHODS) - {'finetune'})}")
    module = "diptych.models.classifier" if name == "finetune" else f"diptych.models.methods.{name}"
    return getattr(importlib.import_module(module), METHODS[name])
