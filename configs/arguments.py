"""Reading the command line and YAML files into the settings that the user gave."""

import argparse
import codecs
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml

from diptych.configs.errors import UserError, suggest
from diptych.configs.schema import FIELDS
from diptych.configs.values import convert, kind_of

RECIPES = Path(__file__).parent
SETTINGS_VERSION = 1  # of a run's config.yaml
# Each command, and the flags that it cannot do without.
COMMANDS = {
    "pretrain": ("exp_dir",),
    "finetune": ("exp_dir",),
    "knn": ("exp_dir", "data_path", "init_weight"),
    "linear": ("exp_dir", "data_path", "init_weight"),
    "embed": ("data_path", "init_weight", "out"),
    "predict": ("data_path", "init_weight", "out"),
    "export": ("init_weight", "format", "out"),
    "check": ("data_path", "out"),
    "pack": ("data_path", "out"),
    "report": ("exp_dir",),
}
LENGTHS = ("ep", "max_steps", "budget_minutes")
VIEW_KEYS = (
    "crop", "flip_p", "rotate_p", "jitter_p", "brightness", "contrast", "saturation", "hue", "grey_p", "blur_p",
    "solarize_p",
)  # fmt: skip


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See --help.")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        usage=f"diptych [{'|'.join(COMMANDS)}] --flag value ...",
        description="Self-supervised image pretraining. Without a command, it pretrains.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--config", help=f"a YAML file, or a recipe: {', '.join(recipe_names())}")
    for name, field in FIELDS.items():
        options: dict[str, Any] = {"metavar": "|".join(field.metadata.get("choices", "X"))}
        if kind_of(field) is bool:
            options = {"nargs": "?", "const": True, "metavar": "true|false"}
        elif typing.get_origin(kind_of(field)) is tuple:
            options |= {"nargs": "+", "action": "extend" if name == "data_path" else "store"}
        parser.add_argument(f"--{name}", help=field.metadata["help"], **options)
    return parser


def parse(argv: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command, and the settings given by `--config` and by flags."""
    words = list(argv)
    command = words.pop(0) if words and not words[0].startswith("-") else "pretrain"
    if command not in COMMANDS:
        raise UserError(f"There is no command '{command}'. {suggest(command, COMMANDS)}")
    namespace, unknown = build_parser().parse_known_args(words)
    if unknown:
        word = unknown[0].partition("=")[0]
        if word in COMMANDS:
            raise UserError(f"Put the command '{word}' first, before the flags.")
        raise UserError(f"There is no flag {word}. {suggest(word, [f'--{name}' for name in (*FIELDS, 'config')])}")
    flags = vars(namespace)
    recipe = read_recipe(flags.pop("config")) if "config" in flags else {}
    given = overlay(recipe, {name: convert(FIELDS, name, value) for name, value in flags.items() if value != ""})
    if command == "finetune" and given.setdefault("method", command) != command:
        raise UserError(f"finetune cannot use the settings of --method {given['method']}. Leave those out.")
    if command == "pretrain" and given.get("method") == "finetune":
        raise UserError("These settings are for finetuning. Put the command `finetune` first.")
    if missing := [f"--{name}" for name in COMMANDS[command] if not given.get(name)]:
        raise UserError(f"{command} needs {' and '.join(missing)}. See --help.")
    return command, given


def overlay(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """Settings of higher precedence also displace the ones that would otherwise make them idle."""
    displaced: set[str] = set()
    if any(name in above and above[name] != below.get(name) for name in LENGTHS):
        displaced.update(LENGTHS)
    if "views" in above and above["views"] != below.get("views"):
        displaced.update(VIEW_KEYS)
    if above.get("sbn"):
        displaced.add("bn_group_size")
    return {name: value for name, value in below.items() if name not in displaced} | above


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*/*.yaml"))


def read_recipe(name: str) -> dict[str, Any]:
    """The settings in a bundled recipe or a YAML file. A key without a value is left unset."""
    path = next(RECIPES.glob(f"*/{name.lower()}.yaml")) if name.lower() in recipe_names() else Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"--config '{name}' is neither a file nor a recipe. {suggest(name, recipe_names())}")
    try:
        text = _decode(path.read_bytes()).expandtabs(2).replace("\xa0", " ")
        values, tree = yaml.safe_load(text), yaml.compose(text, yaml.SafeLoader)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"{path} cannot be read as YAML: {' '.join(str(error).split())}") from None
    if values is None or tree is None:
        return {}
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold lines of the form `key: value`, with the flags' names as keys.")
    if (version := values.pop("format_version", 1)) not in range(1, SETTINGS_VERSION + 1):
        raise UserError(f"{path} has format version {version}, from a newer Diptych. Upgrade Diptych.")

    def flag_name(key: object) -> str:
        return str(key).strip().lstrip("-").lower().replace("-", "_")

    names = [flag_name(key.value) for key, _ in tree.value]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"{path} sets '{twice[0]}' twice. Keep one.")
    try:
        settings = {flag_name(key): convert(FIELDS, flag_name(key), value) for key, value in values.items()}
        settings = {name: settings[name] for name, value in zip(settings, values.values()) if value is not None}
    except UserError as error:
        raise UserError(f"In {path}: {error}") from None
    return {name: value for name, value in settings.items() if value != ()}


def _decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252")
