"""One file for each command. `configs/commands.py` lists them."""

import importlib
from typing import Any

from diptych.configs.commands import COMMANDS
from diptych.configs.settings import UserFlags
from diptych.engine.store.outputs import check_outputs


def run_command(command: str, asked: UserFlags) -> Any:
    """The one way into a command, so that none can miss the check of its outputs."""
    module = importlib.import_module(COMMANDS[command].module)
    check_outputs(module.outputs(asked), asked)
    return module.run(asked)
