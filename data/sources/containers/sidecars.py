"""WebDataset's labels: the small files `KEY.cls` and `KEY.json` beside the image `KEY.jpg`."""

import json

from diptych.configs.errors import UserError, suggest
from diptych.data.sources.options import Options
from diptych.data.sources.tables.identities import find_group_column, names_identity

MAX_SIDECAR = 1 << 20  # bytes
LABEL_KEYS = ("cls", "label", "class")


class Sidecars:
    """The fields of one archive's samples at a time."""

    def __init__(self, options: Options) -> None:
        self.columns = {"--label_column": options.label_column, "--group_column": options.named_group_column}
        self.label_keys = (options.label_column.lower(),) if options.label_column else LABEL_KEYS
        self.group_key = (options.named_group_column or "").lower()
        self.finds_groups = not options.group_column
        self.suffixes = {"json", *LABEL_KEYS, *(column.lower() for column in self.columns.values() if column)}
        self.fields: dict[str, dict[str, str]] = {}
        self.known_fields: set[str] = set()

    def wants(self, suffix: str, size: int) -> bool:
        return (suffix in self.suffixes or names_identity(suffix)) and size < MAX_SIDECAR

    def add(self, name: str, suffix: str, content: bytes) -> None:
        fields = _parse(suffix, content)
        self.fields.setdefault(name.rpartition(".")[0], {}).update(fields)
        self.known_fields.update(fields)

    def find_group_key(self) -> None:
        """A field that was found in one archive holds for the others."""
        if self.finds_groups and not self.group_key:
            keys = sorted(self.known_fields.difference(self.label_keys))
            found = find_group_column(keys, lambda at: (fields.get(keys[at], "") for fields in self.fields.values()))
            self.group_key = "" if found is None else keys[found]

    def label_and_group(self, image: str) -> tuple[str | None, str | None]:
        fields = self.fields.get(_key(image)) or self.fields.get(image.rpartition(".")[0]) or {}
        label = next((fields[key] for key in self.label_keys if key in fields), None)
        return label, fields.get(self.group_key) if self.group_key else None

    def check_columns(self) -> None:
        for flag, column in self.columns.items():
            if column and self.known_fields and column.lower() not in self.known_fields:
                raise UserError(f"{flag} {column}: the shards have no such field. {suggest(column, self.known_fields)}")


def _key(name: str) -> str:
    """WebDataset's rule: the files of one sample share their name up to its first dot."""
    folder, slash, base = name.rpartition("/")
    return folder + slash + base.partition(".")[0]


def _parse(suffix: str, content: bytes) -> dict[str, str]:
    if suffix != "json":
        text = content.decode("utf-8-sig", "replace").strip()
        return {suffix: text} if text else {}
    try:
        items = json.loads(content).items()
    except (ValueError, AttributeError, RecursionError):
        return {}
    return {key.lower(): str(value) for key, value in items if isinstance(value, str | int | float) and value != ""}
