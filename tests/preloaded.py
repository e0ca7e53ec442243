"""What the fork server does once, so that each forked command need not."""

import gc
import importlib
import io

import conftest  # noqa: F401 (it registers the package)
from diptych.configs.commands import COMMANDS
from diptych.configs.tasks import TASKS

LIBRARIES = ("timm", "torch._dynamo", "torch.utils.tensorboard", "sklearn.decomposition", "sklearn.linear_model")
OWN = [command.module for command in COMMANDS.values()] + [f"diptych.engine.tasks.{task}.task" for task in TASKS]
for name in (*LIBRARIES, *OWN, "diptych.__main__"):
    importlib.import_module(name)

figure = importlib.import_module("matplotlib.figure").Figure()
figure.subplots().set_title("loads the fonts")
figure.savefig(io.BytesIO(), format="svg")

gc.freeze()  # or each fork's first collection would walk, and so copy, all of this
