"""The one rule for everything that a command writes, checked before the work starts and again when it is written.

An output never replaces an input of its command. Without --overwrite, it replaces only what Diptych wrote, nobody
has changed, and the command can make again.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from diptych import dist
from diptych.configs.contenders import parse_contender
from diptych.configs.errors import UserError
from diptych.configs.sections import DataSettings
from diptych.configs.settings import UserFlags
from diptych.data.images import open_labels
from diptych.data.sources.index import strings
from diptych.data.sources.source import Source
from diptych.engine.store.weights.files import RUN_FILES, belongs_to_run
from diptych.utils.files import watch, writable_folder

WEIGHT_FOLDER_FILES = (*RUN_FILES, "config.json", "model.safetensors", "preprocessor_config.json")


@dataclass(frozen=True)
class Output:
    path: Path
    is_own: Callable[[Path], bool]  # whether what is there now was written by Diptych
    flag: str = "--out"  # the one that chose the place
    is_folder: bool = False
    grows: bool = False  # a list that the command adds to, and which may therefore be among its --labels

    def may_be_replaced(self, path: Path) -> bool:
        try:
            return self.is_own(path)
        except Exception:  # someone else's file can fail a reader in any way
            return False


def only_appended(path: Path) -> bool:
    """As `is_own`, for a log: nothing that it holds is lost."""
    return True


def never_replaced(path: Path) -> bool:
    """As `is_own`, for what someone has trained."""
    return False


def check_outputs(outputs: Sequence[Output], asked: UserFlags) -> None:
    """Collective."""
    for output in outputs:
        if not output.is_folder:
            watch(output.path, output.may_be_replaced)
    places = dist.on_master(lambda: [place for place, output in enumerate(outputs) if _is_foreign(output, asked)])
    foreign = [outputs[place] for place in places]
    data = asked.section(DataSettings)
    for paths in (data.data_path, data.labels, [data.eval_path] if data.eval_path else []):
        if foreign and paths:
            _refuse_among_images(foreign, open_labels(data, paths, quiet=True).all)
    if foreign and not asked.get("overwrite"):
        raise UserError(
            f"{foreign[0].path} {'is not empty' if foreign[0].is_folder else 'exists'}, and may hold work of yours. "
            f"Choose another {foreign[0].flag}, or give --overwrite to replace what is there."
        )


def _is_foreign(output: Output, asked: UserFlags) -> bool:
    """Whether --overwrite is needed. What not even that allows is refused here."""
    path = output.path
    writable_folder(path if output.is_folder and path.is_dir() else path.parent)
    if not os.path.lexists(path):
        return False
    if os.path.realpath(path) in map(os.path.realpath, _named_inputs(asked, with_labels=not output.grows)):
        raise _is_an_input(output)
    if output.flag == "--out" and belongs_to_run(path):
        raise UserError(f"--out {path} would overwrite a run's file. Choose another.")
    if not (path.is_dir() if output.is_folder else path.is_file()):
        found = "a folder" if path.is_dir() else "a file" if path.is_file() else "no ordinary file"
        wanted = "a folder" if output.is_folder else "a file"
        raise UserError(f"{path} is {found}, and {wanted} is to be written there. Choose another {output.flag}.")
    return not output.may_be_replaced(path)


def _named_inputs(asked: UserFlags, with_labels: bool) -> list[str | Path]:
    inputs: list[str | Path] = [*asked.get("data_path", ()), *(asked.get("labels", ()) if with_labels else ())]
    inputs += filter(None, [asked.get("eval_path"), asked.config_file])
    compared = [parse_contender(name).weights for name in asked.several_weights]
    for weights in filter(None, [asked.get("init_weight"), *compared]):
        path = Path(weights.removeprefix("ws:")).expanduser()
        inputs += [path, str(path).rpartition("#")[0] or path, *(path / name for name in WEIGHT_FOLDER_FILES)]
    return inputs


def _refuse_among_images(outputs: Sequence[Output], source: Source) -> None:
    """The images themselves, and the lists and archives that they were found through."""

    def refuse() -> None:
        for output in outputs:
            same_size = np.flatnonzero(source.column("sizes") == output.path.stat().st_size)
            files = [store.path(row) for store, row in map(source.locate, same_size.tolist())]
            files += [path for store in source.stores for path in strings(store.index.arrays["watched"])]
            if any(file and os.path.isfile(file) and os.path.samefile(file, output.path) for file in files):
                raise _is_an_input(output)

    dist.on_master(refuse)


def _is_an_input(output: Output) -> UserError:
    return UserError(
        f"{output.path} is one of this command's inputs, and writing would overwrite it. Choose another {output.flag}."
    )
