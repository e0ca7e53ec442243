"""From a command line, or a Python call's keywords, to the settings that the user asked for."""

import argparse
import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NoReturn

from diptych.configs.commands import COMMANDS
from diptych.configs.errors import UserError, suggest
from diptych.configs.flag import Flag
from diptych.configs.method_files import method_names
from diptych.configs.settings import FLAGS, UserFlags, Values
from diptych.configs.tasks import TASK_OF_COMMAND
from diptych.configs.yaml_files import find_recipe, overlay, read_settings

DEFAULT_COMMAND = "pretrain"
SEVERAL_WEIGHTS_HELP = (
    "run folders, files, hf:NAME, timm:NAME, random or pixels; W,features=layers,input_size=112 sets flags for one"
)


def ask(command: str | None, flags: Values) -> UserFlags:
    """The flags over the settings of their `config`, checked for `command` if there is one."""
    several_weights: tuple[str, ...] = ()
    if command and COMMANDS[command].takes_several_weights:
        several_weights = _list_weights(flags.get("init_weight"))
        flags = {**flags, "init_weight": several_weights[0] if several_weights else None}
    given = UserFlags({name: value for name, value in flags.items() if name != "config" and not _is_blank(value)})
    recipe = find_recipe(str(flags["config"])) if flags.get("config") else None
    values = overlay(read_settings(recipe) if recipe else {}, given)
    if command in TASK_OF_COMMAND and values.setdefault("method", command) != command:
        raise UserError(f"{command} cannot use the settings of --method {values['method']}. Leave those out.")
    if command == "pretrain" and values.get("method") in TASK_OF_COMMAND:
        raise UserError(f"These settings are for learning from labels. Put the command `{values['method']}` first.")
    if command:
        refuse_unused(command, COMMANDS[command].flags, given)
        _require(command, COMMANDS[command].needs, values)
    if command and COMMANDS[command].takes_several_weights:
        first = values.pop("init_weight")  # which may be that of the `config`
        several_weights = several_weights or (first,)
    return UserFlags(values, config_file=str(recipe) if recipe else None, several_weights=several_weights)


def refuse_unused(command: str, used: Collection[str], given: Iterable[str]) -> None:
    """Only for flags that were typed. One --config may serve several commands, and each takes from it what it uses."""
    for name in given:
        if name not in used and not (name == "method" and command in TASK_OF_COMMAND):  # which can only repeat it
            users = [other for other, entry in COMMANDS.items() if name in entry.flags]
            raise UserError(f"{command} does not use --{name}. Leave it out. It is a flag of: {', '.join(users)}.")


def parse(argv: Sequence[str]) -> tuple[str, UserFlags]:
    words = list(argv)
    is_named = bool(words) and not words[0].startswith("-")
    command = words.pop(0) if is_named else DEFAULT_COMMAND
    if command not in COMMANDS:
        raise UserError(f"There is no command '{command}'. {suggest(command, COMMANDS)}")
    namespace, unknown = build_parser(command, list_commands=not is_named).parse_known_args(words)
    if unknown:
        word = unknown[0].partition("=")[0]
        if word in COMMANDS:
            raise UserError(f"Put the command '{word}' first, before the flags.")
        raise UserError(f"There is no flag {word}. {suggest(word, [f'--{name}' for name in (*FLAGS, 'config')])}")
    asked = ask(command, vars(namespace))
    _require(command, COMMANDS[command].shell_needs, asked)
    return command, asked


def build_parser(name: str, list_commands: bool = False) -> argparse.ArgumentParser:
    command = COMMANDS[name]
    needed = " ".join(f"--{flag} {flag.upper()}" for flag in (*command.needs, *command.shell_needs))
    listing = "".join(f"\n  {other:10}{entry.summary}" for other, entry in COMMANDS.items())
    parser = _Parser(
        usage=f"diptych {'[COMMAND]' if list_commands else name} {needed} [--flag value ...]",
        description=f"Commands, each with its own --help:{listing}" if list_commands else command.summary,
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=32, width=120),
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--config", metavar="FILE", help="a YAML file of these flags, or the name of a recipe")
    groups: dict[str, Any] = {}
    for flag in FLAGS.values():
        options = _argument_options(flag)
        if flag.name == "init_weight" and command.takes_several_weights:
            flag = dataclasses.replace(flag, help=SEVERAL_WEIGHTS_HELP)
            options = {"nargs": "+", "metavar": "W", "action": "extend"}
        if flag.name not in command.flags:
            parser.add_argument(f"--{flag.name}", help=argparse.SUPPRESS, **options)
            continue
        if flag.group not in groups:
            groups[flag.group] = parser.add_argument_group(flag.group)
        groups[flag.group].add_argument(f"--{flag.name}", help=describe_flag(flag).replace("%", "%%"), **options)
    return parser


def describe_flag(flag: Flag) -> str:
    choices = method_names() if flag.name == "method" else flag.choices
    text = f"{flag.help}: {', '.join(choices)}" if choices else flag.help
    return f"{text} (default {flag.default})" if flag.default else text


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See --help.")


def _argument_options(flag: Flag) -> dict[str, Any]:
    if flag.kind is bool:
        return {"nargs": "?", "const": True, "metavar": "false"}
    if flag.takes_several:
        return {"nargs": "+", "metavar": "X", "action": "extend" if flag.kind == tuple[str, ...] else "store"}
    return {"metavar": "X"}


def _list_weights(given: Any) -> tuple[str, ...]:
    names = given if isinstance(given, list | tuple) else [given]
    return tuple(FLAGS["init_weight"].convert(name) for name in names if name is not None and not _is_blank(name))


def _is_blank(value: Any) -> bool:
    """An empty shell variable leaves its flag unset."""
    return isinstance(value, str) and not value


def _require(command: str, names: Sequence[str], values: Values) -> None:
    if missing := [f"--{name}" for name in names if not values.get(name)]:
        raise UserError(f"{command} needs {' and '.join(missing)}. See --help.")
