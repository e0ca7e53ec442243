"""The registry. A method is one file here, one `configs/defaults/<name>.yaml`, and one line below."""

import importlib

from diptych.configs.errors import UserError, suggest
from diptych.models.methods.base import Method

# The name after --method, which is also the file's, and the class in that file.
METHODS = {
    "moco": "MoCo",
    "mocov3": "MoCoV3",
    "byol": "BYOL",
    "simclr": "SimCLR",
    "vicreg": "VICReg",
    "barlowtwins": "BarlowTwins",
    "spark": "SparK",
    "dino": "DINO",
    "lejepa": "LeJEPA",
    "mae": "MAE",
    "distill": "Distill",
}


def get_method(name: str) -> type[Method]:
    if name not in METHODS:
        raise UserError(f"There is no method '{name}'. {suggest(name, METHODS)}")
    return getattr(importlib.import_module(f"diptych.models.methods.{name}"), METHODS[name])
