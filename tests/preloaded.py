"""What the fork server does once, so that each forked command need not."""

import gc
import importlib

import conftest  # noqa: F401 (it registers the package)
from diptych.configs.commands import COMMANDS
from diptych.configs.tasks import ALL_TASKS
from diptych.models.backbones.description import describe

LIBRARIES = ("timm", "torch._dynamo", "torch.utils.tensorboard", "sklearn.decomposition", "sklearn.linear_model")
OWN = [command.module for command in COMMANDS.values()] + [f"diptych.engine.tasks.{task}.task" for task in ALL_TASKS]
for name in (*LIBRARIES, *OWN, "diptych.__main__"):
    importlib.import_module(name)

describe("ws_mini4")  # the first network without storage makes torch import much more

gc.freeze()  # or each fork's first collection would walk, and so copy, all of this
