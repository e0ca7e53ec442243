"""Reading `--config`: a bundled recipe, a method's defaults, or a user's YAML file."""

from pathlib import Path
from typing import Any

import yaml

from diptych.configs.errors import UserError, suggest
from diptych.configs.method_files import DECLARATIONS, FOLDER, task_files
from diptych.configs.settings import Values, convert, without_retired

FORMAT_VERSION = 1  # of a run's config.yaml
MAX_BYTES = 16 * 2**20  # room for a hundred thousand paths
MAX_DEPTH = 8  # settings need two levels
LENGTHS = ("ep", "max_steps", "budget_minutes")
PRESET_KEYS = (
    "crop", "flip_p", "rotate_p", "jitter_p", "brightness", "contrast", "saturation", "hue", "grey_p", "blur_p",
    "solarize_p",
)  # fmt: skip
_NO_VALUE = ("", "~", "null", "Null", "NULL")


def bundled_files() -> dict[str, Path]:
    paths = [*FOLDER.glob("*.yaml"), *FOLDER.glob("*/*.yaml")]
    return {path.stem: path for path in sorted(paths) if path != FOLDER / "defaults/joint.yaml"} | task_files()


def recipe_names() -> list[str]:
    return sorted(bundled_files())


def find_recipe(name: str) -> Path:
    bundled = bundled_files()
    if name.lower() in bundled:
        return bundled[name.lower()]
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.parent.name == "configs" and path.suffix == ".yaml" and path.stem in bundled:
        return bundled[path.stem]  # configs/NAME.yaml stands for the file in either subfolder
    raise UserError(f"--config '{name}' is neither a file nor a recipe. {suggest(name, bundled)}")


def read_recipe(name: str) -> dict[str, Any]:
    return read_settings(find_recipe(name))


def read_settings(path: Path) -> dict[str, Any]:
    """A value means what it would as a flag, so YAML's own types are not used. A key without a value is left unset."""
    texts: dict[str, Any] = {}
    for key, value in _read_entries(path):
        name = str(key.value).strip().lstrip("-").lower().replace("-", "_")
        if name in texts:
            raise UserError(f"{path} sets '{name}' twice. Keep one.")
        if name not in DECLARATIONS:
            texts[name] = _as_typed(value, f"{path}, line {key.start_mark.line + 1}: '{name}'")
    version = texts.pop("format_version", None)
    if version not in (None, *map(str, range(1, FORMAT_VERSION + 1))):
        raise UserError(f"{path} has format version {version}, from a newer Diptych. Upgrade Diptych.")
    try:
        settings = {name: convert(name, text) for name, text in without_retired(texts).items()}
    except UserError as error:
        raise UserError(f"In {path}: {error}") from None
    return {name: value for name, value in settings.items() if texts[name] is not None and value != ()}


def overlay(below: Values, above: Values) -> dict[str, Any]:
    """Settings of higher precedence also displace the ones that would otherwise make them idle."""
    displaced: set[str] = set()
    if any(name in above and above[name] != below.get(name) for name in LENGTHS):
        displaced.update(LENGTHS)
    if "views" in above and above["views"] != below.get("views"):
        displaced.update(PRESET_KEYS)
    if above.get("sbn"):
        displaced.add("bn_group_size")
    return {name: value for name, value in below.items() if name not in displaced} | dict(above)


def _read_entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is over the limit of {MAX_BYTES >> 20} MB for settings. Is it the right file?")
        text = path.read_text("utf-8-sig").expandtabs(2).replace("\xa0", " ")
        _refuse_deep_nesting(text, path)
        tree = yaml.compose(text, yaml.BaseLoader)
    except (UnicodeError, yaml.reader.ReaderError):  # the second for the zeros of UTF-16
        raise UserError(f"{path} is not plain UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"{path} cannot be read as YAML: {' '.join(str(error).split())}") from None
    if tree is None or (isinstance(tree, yaml.ScalarNode) and tree.value in _NO_VALUE):
        return []
    if not isinstance(tree, yaml.MappingNode) or not all(isinstance(key, yaml.ScalarNode) for key, _ in tree.value):
        raise UserError(f"{path} must hold lines of the form `key: value`, with the flags' names as keys.")
    return tree.value


def _refuse_deep_nesting(text: str, path: Path) -> None:
    depth = 0
    for event in yaml.parse(text, yaml.BaseLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise UserError(f"{path} is nested over the limit of {MAX_DEPTH} levels. Write lines of `key: value`.")


def _as_typed(node: yaml.Node, place: str) -> str | list[str] | None:
    """What would follow the flag on a command line. Nothing deeper is expanded, so aliases cannot multiply."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.style is None and node.value in _NO_VALUE else node.value
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    raise UserError(f"{place} takes a value or a plain list. Write each setting unindented, as `key: value`.")
