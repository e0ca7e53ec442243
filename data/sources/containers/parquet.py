"""Parquet files as the Hugging Face Hub stores images: a column of {bytes, path}, and class names in the schema."""

import contextlib
import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from diptych.configs.errors import UserError, suggest
from diptych.data.decoding.formats import identify
from diptych.data.sources.containers.folders import relative_name
from diptych.data.sources.containers.kinds import FORMATS
from diptych.data.sources.containers.listing import Listing
from diptych.data.sources.index import TRAIN, IndexBuilder
from diptych.data.sources.options import Options
from diptych.data.sources.tables.cells import Labels, Sides, as_text, simplify
from diptych.data.sources.tables.class_columns import holds_flags
from diptych.data.sources.tables.formats import import_pyarrow
from diptych.data.sources.tables.header import LABEL_HEADERS, SPLIT_HEADERS
from diptych.data.sources.tables.identities import find_group_column, names_identity
from diptych.data.sources.tables.label_columns import guess_columns, holds_one_label, read_named_columns
from diptych.data.sources.values.labels import Flags
from diptych.data.sources.values.table import CLASS
from diptych.data.sources.words import is_mask_name, split_named

_COLUMNS = ("blocks", "offsets", "is_mask")  # a block is one column of one row group, and is read whole
_PATH_HEADERS = ("path", "filename", "filepath", "imagepath")


def list_parquet(root: str, paths: Sequence[str], options: Options) -> Listing:
    """The images' bytes are not read, so an image's size is the mean of its row group."""
    pyarrow = import_pyarrow()
    scan = _Scan(root, options)
    for number, path in enumerate(paths):
        scan.builder.watch(path)
        try:
            with open(path, "rb") as stream:  # pyarrow would not open a path that is not UTF-8
                scan.add_file(pyarrow.parquet.ParquetFile(stream), number, path)
        except (OSError, ValueError, pyarrow.ArrowException) as error:
            reason = " ".join(str(getattr(error, "strerror", None) or error).split())
            scan.builder.note(f"{path} is damaged, cut short or not Parquet ({reason}). Download it again.")
    if scan.without_images and not len(scan.builder):
        raise UserError(
            f"{os.path.join(root, scan.without_images[0])} has no column of images. If it lists paths or addresses, "
            "fetch the images and save the table as CSV."
        )
    for name in scan.without_images:
        scan.builder.leave_out(1, "Parquet file", "without a column of images", name)
    index = scan.builder.finish()
    index.meta |= {"shards": list(paths), "blocks": scan.blocks} | scan.stated | scan.labels.stated()
    for note in [*scan.notes, *scan.labels.describe(), *scan.sides.describe()]:
        index.note(f"{paths[0]}: {note}")
    containers = {relative_name(path, root) for path in paths}
    subsets = sorted({name.partition("/")[0] for name in containers if "/" in name})
    if len(subsets) > 1 and all(split_named(name) is None for name in subsets):
        index.note(
            f"{root} has Parquet files in {subsets[0]}/, {subsets[1]}/ or more, and all are read. If these are "
            "versions of the same images, give one of them as --data_path."
        )
    return Listing(
        index,
        labels_from=scan.labels_from,
        splits_from=scan.splits_from,
        groups_from=scan.groups_from,
        groups_may_be_labels=scan.groups_may_be_labels,
        containers=containers,
    )


def read_block(path: str, group: int, column: str) -> Any:
    """One image column of one row group, as a pyarrow array."""
    with open(path, "rb") as stream:
        file = import_pyarrow().parquet.ParquetFile(stream, pre_buffer=False)
        return file.read_row_group(group, columns=[column], use_threads=False).column(0)


class _Scan:
    def __init__(self, root: str, options: Options) -> None:
        self.root, self.options = root, options
        self.builder = IndexBuilder("parquet", root, _COLUMNS)
        self.blocks: list[tuple[int, int, str, int]] = []  # file, row group, column, bytes
        self.labels, self.sides = Labels(), Sides()
        self.labels_from = self.splits_from = self.groups_from = ""
        self.group_column: str | None = None
        self.groups_may_be_labels = False
        self.stated: dict[str, str] = {}  # the kind of target, if the schema says
        self.notes: dict[str, None] = {}  # each once, although every file gives the same
        self.without_images: list[str] = []

    def add_file(self, file: Any, number: int, path: str) -> None:
        shard = relative_name(path, self.root)
        found = [field.name for field in file.schema_arrow if _holds_images(file, field)]
        if not found:
            self.without_images.append(shard)
            return
        image = next((name for name in found if not is_mask_name(name)), found[0])
        mask = next((name for name in found if name != image and is_mask_name(name)), None)
        if others := [name for name in found if name not in (image, mask)]:
            self.notes[f"reading the images of the column '{image}', and not those of '{others[0]}'."] = None
        rest = [name for name in file.schema_arrow.names if name not in found]
        class_names = _class_names(file.schema_arrow)
        label_columns = self.find_label_columns(path, rest, class_names)
        labels = self.read_labels(file, path, label_columns, class_names)
        if not label_columns and not self.options.label_pattern:
            labels = self.read_class_columns(file, path, rest) or labels
        group_column = self.find_group_column(file, path, [name for name in rest if name not in label_columns])
        split_column = _named(rest, SPLIT_HEADERS)
        splits = [cell.lower() for cell in _cells(file, split_column, class_names.get(split_column or ""))]
        if split_column and self.sides.understands(split_column, splits):
            self.splits_from = f"the column '{split_column}'"
        else:
            splits = [""] * len(splits)

        rows = zip(
            _image_names(file, image, _named(rest, _PATH_HEADERS)),
            self.places(file, number, image),
            self.places(file, number, mask or image) if mask else [None] * len(splits),
            labels,
            _cells(file, group_column),
            splits,
        )
        for name, (size, place), mask_place, label, group, split in rows:
            side = self.sides.of(split)
            self.builder.add(f"{shard}/{name}", size, self.labels.clean(label), side, group or None, is_mask=0, **place)
            if mask_place:
                self.builder.add(f"{shard}/{name}/{mask}", mask_place[0], None, TRAIN, None, is_mask=1, **mask_place[1])

    def find_label_columns(self, path: str, columns: list[str], class_names: dict[str, list[str]]) -> list[str]:
        if picked := [_pick("--label_column", choice, path, columns) for choice in self.options.label_columns]:
            return list(dict.fromkeys(filter(None, picked)))
        label = _named(columns, LABEL_HEADERS)
        typed = [name for name in columns if name in class_names]
        if label is None and typed:
            label = typed[0]
            if len(typed) > 1:
                self.notes[f"taking '{label}' as labels. --label_column can choose among {', '.join(typed)}."] = None
        return [label] if label else []

    def read_labels(
        self, file: Any, path: str, columns: list[str], class_names: dict[str, list[str]]
    ) -> Sequence[str | Flags]:
        """Each row's."""
        if not columns:
            return _cells(file, None)
        first, *others = cells = [_cells(file, column, class_names.get(column)) for column in columns]
        if others or (self.options.wants_labels and holds_one_label(first)):
            found = read_named_columns(path, dict(enumerate(columns)), lambda: enumerate(zip(*cells), 1), self.options)
            self.labels_from = found.title()
            return [found.label(row) for row in zip(*cells)]
        self.labels_from = f"the column '{columns[0]}'"
        self.labels.take_literally(class_names.get(columns[0], ()))
        if import_pyarrow().types.is_nested(file.schema_arrow.field(columns[0]).type):
            self.stated = {"label_separator": "|"}
        elif columns[0] in class_names:
            self.stated = {"target": CLASS}
        return first

    def read_class_columns(self, file: Any, path: str, columns: list[str]) -> list[str | Flags]:
        """Each row's labels, if there is a column of 0 and 1 for each."""
        types = import_pyarrow().types
        unused = [name for name in columns if simplify(name) not in (*SPLIT_HEADERS, *_PATH_HEADERS)]
        unused = [name for name in unused if not names_identity(name)]
        numeric = {
            name: _cells(file, name) for name in unused if types.is_primitive(file.schema_arrow.field(name).type)
        }
        flags = {name: cells for name, cells in numeric.items() if holds_flags(name, cells)}
        headers, others = dict(enumerate(flags)), len(unused) - len(flags)
        found = guess_columns(path, headers, others, lambda: enumerate(zip(*flags.values()), 1), self.options)
        self.notes |= dict.fromkeys(filter(None, [found.note]))
        if found.names:
            self.labels_from = found.title()
            return [found.label(cells) for cells in zip(*flags.values())]
        if unused:
            self.notes[f"no column is taken as labels. To use one, give --label_column: {', '.join(unused)}."] = None
        return []

    def find_group_column(self, file: Any, path: str, columns: list[str]) -> str | None:
        """A column that was found in one file holds for the others."""
        if self.options.group_column:
            self.group_column = _pick("--group_column", self.options.named_group_column, path, file.schema_arrow.names)
        elif self.group_column is None:
            found = find_group_column(columns, lambda at: _cells(file, columns[at]))
            self.group_column = None if found is None else columns[found]
            self.groups_may_be_labels = not names_identity(self.group_column or "")
        if self.group_column not in file.schema_arrow.names:
            return None
        self.groups_from = f"the column '{self.group_column}'"
        return self.group_column

    def places(self, file: Any, number: int, column: str) -> Iterator[tuple[int, dict[str, int]]]:
        """The size and the place of each image in a column."""
        for group in range(file.num_row_groups):
            about = file.metadata.row_group(group)
            chunks = (about.column(at) for at in range(about.num_columns))
            paths = (column, f"{column}.bytes")
            size = sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema in paths)
            block = len(self.blocks)
            self.blocks.append((number, group, column, size))
            for row in range(about.num_rows):
                yield max(1, size // about.num_rows), {"blocks": block, "offsets": row}


def _holds_images(file: Any, field: Any) -> bool:
    """Sound, videos and documents are stored as {bytes, path} too."""
    types = import_pyarrow().types
    is_struct = types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0
    if not (is_struct or types.is_binary(field.type) or types.is_large_binary(field.type)):
        return False
    feature = _features(file.schema_arrow).get(field.name)
    if is_struct and isinstance(feature, dict) and "_type" in feature:
        return feature["_type"] == "Image"
    first = next(file.iter_batches(batch_size=16, columns=[field.name], use_threads=False), None)
    values = [] if first is None else [value for value in first.column(0).to_pylist() if value]
    if not is_struct:
        return any(map(identify, values))
    contents = [value["bytes"] for value in values if isinstance(value["bytes"], bytes)]
    names = [as_text(value.get("path")) for value in values]
    return not (contents or any(names)) or any(map(identify, contents)) or any(map(FORMATS.has_ending, names))


def _image_names(file: Any, column: str, path_column: str | None) -> list[str]:
    """The stored paths where they tell the images apart, and else the rows' numbers."""
    kind = file.schema_arrow.field(column).type
    paths = _cells(file, path_column)
    if import_pyarrow().types.is_struct(kind) and kind.get_field_index("path") >= 0:
        values = file.read([f"{column}.path"], use_threads=False).column(0).to_pylist()
        paths = [as_text((value or {}).get("path")) or other for value, other in zip(values, paths)]
    paths = [path.replace("\\", "/").strip("/") for path in paths]
    if all(paths) and len(set(paths)) == len(paths):
        return paths
    parts = (path.rpartition("/") for path in paths)
    return [f"{folder}{slash}{row:06}{'_' * bool(base)}{base}" for row, (folder, slash, base) in enumerate(parts)]


def _cells(file: Any, column: str | None, class_names: list[str] | None = None) -> list[str]:
    if column is None:
        return [""] * file.metadata.num_rows

    def named(value: Any) -> Any:
        if isinstance(value, list):
            return [named(item) for item in value]
        if isinstance(value, int) and class_names is not None and value < len(class_names):
            return class_names[value] if value >= 0 else None  # a test split hides its labels as -1
        return value

    return [as_text(named(value)) for value in file.read([column], use_threads=False).column(0).to_pylist()]


def _features(schema: Any) -> dict[str, Any]:
    """What the Hugging Face libraries say of each column; nothing if another tool wrote the file."""
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (LookupError, TypeError, ValueError, RecursionError):
        return {}


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Of each ClassLabel column, and of each column that holds lists of them. Classes that share a name, as the bird
    and the machine `crane` do, get their numbers too."""
    names = {}
    for column, feature in _features(schema).items():
        with contextlib.suppress(LookupError, TypeError, AttributeError):
            inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if inner.get("_type") == "ClassLabel":
                own = [as_text(name) for name in inner.get("names") or ()]
                uses = Counter(own)
                names[column] = [f"{name} ({n})" if uses[name] > 1 else name for n, name in enumerate(own)]
    return names


def _named(columns: list[str], headers: Sequence[str]) -> str | None:
    return next((column for header in headers for column in columns if simplify(column) == header), None)


def _pick(flag: str, choice: str | None, path: str, columns: list[str]) -> str | None:
    if choice is None:
        return None
    if column := _named(columns, [simplify(choice)]):
        return column
    raise UserError(f"{flag} {choice}: {path} has no such column. {suggest(choice, columns)}")
