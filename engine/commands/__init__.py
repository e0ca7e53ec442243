"""A file for each command: read the flags, call, print. `configs/commands.py` lists them."""

import importlib
from typing import Any

from diptych import dist
from diptych.configs.commands import COMMANDS
from diptych.configs.settings import UserFlags
from diptych.engine.store.outputs import check_outputs
from diptych.utils.files import remove_partial_files_of, watching_outputs


def run_command(command: str, asked: UserFlags) -> Any:
    """The one way into a command, so that none can miss the check of its outputs."""
    module = importlib.import_module(COMMANDS[command].module)
    with watching_outputs():
        outputs = module.outputs(asked)
        check_outputs(outputs, asked)
        for output in outputs if dist.is_master() else ():
            remove_partial_files_of(output.path)
        return module.run(asked)
