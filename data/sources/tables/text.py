"""Tables as text: cells with a separator between them, or JSON Lines."""

import codecs
import csv
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from diptych.configs.errors import UserError
from diptych.data.sources.options import ENCODINGS
from diptych.data.sources.tables.cells import as_text
from diptych.data.sources.tables.rows import INVISIBLE, IsKey, Row, Table, bare, to_rows

MAX_CELL = 16 << 20  # characters, also for a whole line. A run-length mask of a large slide takes a few million
MAX_COLUMNS = 50_000
_MAX_KEYS = 1000  # in JSON Lines
_MARKS = "\t;|,"  # in order of preference, since a comma may as well be a decimal one
_CELL = re.compile(rf' *"[^"]*" *|[^{_MARKS}]+')
_SAMPLE_LINES, _SAMPLE_CHARACTERS = 300, 1 << 20  # from which the separator is chosen
_MAX_SPACED_LINE = 1 << 16  # characters in a line whose cells are set apart by spaces
_STRAY_ZEROS = 3  # a database's export may leave some; with more, the file is not text


def decode_text(path: str, content: bytes, encoding: str | None) -> str:
    """UTF-8, or `encoding` unless the file is marked as UTF-8."""
    is_utf_8 = encoding is None or content.startswith(codecs.BOM_UTF8)
    try:
        text = content.decode("utf-8" if is_utf_8 or encoding is None else encoding)
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise UserError(
            f"{path} is not {'UTF-8' if is_utf_8 else encoding} text (line {line}). Save it as UTF-8, in Excel as "
            f"'CSV UTF-8', or give its encoding with --encoding, such as {ENCODINGS}."
        ) from None
    return text.removeprefix("\ufeff")


class TextTable(Table):
    def __init__(self, path: str, content: bytes, encoding: str | None) -> None:
        super().__init__(path)
        text = decode_text(path, content, encoding)
        if text[:4096].rstrip("\0").count("\0") > _STRAY_ZEROS:
            raise UserError(
                f"{path} is not a folder, an image, an archive, a Parquet file or a text list of paths. If it is a "
                "list, save it as UTF-8, or give its encoding with --encoding, such as utf-16-le."
            )
        self.content = text.encode(errors="replace")  # as a string, one wide letter would double its size
        self.separator = ""  # which leaves lines whole
        self.separator_is_for: IsKey | None = None

    def lines(self) -> Iterator[str]:
        file = io.TextIOWrapper(io.BytesIO(self.content), "utf-8")
        for number, line in enumerate(iter(lambda: file.readline(MAX_CELL + 1), ""), 1):
            if len(line) > MAX_CELL:
                raise UserError(
                    f"{self.path}, line {number}: over the limit of {MAX_CELL:,} characters for a line or a cell. "
                    "Leave that column out."
                )
            yield line.replace("\0", "")

    def rows(self, is_key: IsKey) -> Iterator[Row]:
        if _is_json(_first_lines(self.lines())):
            return self._json_rows()
        if is_key != self.separator_is_for:
            self.separator, self.separator_is_for = _find_separator(_first_lines(self.lines()), is_key), is_key
            if not self.separator:  # a list that begins with bare paths may have labels further down
                later = itertools.islice(self.lines(), _SAMPLE_LINES, None)
                self.separator = _find_separator(_first_lines(line for line in later if not is_key(bare(line))), is_key)
            self.has_columns = bool(self.separator)
        return to_rows(self._split_at_marks(is_key) if self.separator.strip(" ") else self._split_at_spaces(is_key))

    def _split_at_marks(self, is_key: IsKey) -> Iterator[tuple[int, list[str]]]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))  # Python has it only for the whole process
        reader, line = csv.reader(self.lines(), delimiter=self.separator, skipinitialspace=True), 1
        try:
            for cells in reader:
                inner = (part for cell in cells if "\n" in cell for part in re.split(rf"[\n{_MARKS}]", cell))
                if reader.line_num > line and any(map(is_key, inner)):
                    raise UserError(f"{self.path}, line {line}: a quotation mark is never closed.")
                if len(cells) > MAX_COLUMNS:
                    raise UserError(
                        f"{self.path}, line {line}: {len(cells):,} columns, over the limit of {MAX_COLUMNS:,}."
                    )
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise UserError(f"{self.path}, line {line}: {error}. Is a quotation mark left open?") from None

    def _split_at_spaces(self, is_key: IsKey) -> Iterator[tuple[int, list[str]]]:
        return ((n, _words(line, is_key) if self.separator else [line]) for n, line in enumerate(self.lines(), 1))

    def _json_rows(self) -> Iterator[Row]:
        """The keys come first, as a header. A key may be missing from any line."""
        keys = list(dict.fromkeys(key for _, record in self._json_records() for key in record))
        if len(keys) > _MAX_KEYS:
            raise UserError(f"{self.path} has {len(keys):,} different keys, over the limit of {_MAX_KEYS:,}.")
        yield Row(0, [as_text(key) for key in keys])
        for number, record in self._json_records():
            yield Row(number, [as_text(record.get(key)) for key in keys])

    def _json_records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(self.lines(), 1):
            if not line.strip(INVISIBLE):
                continue
            try:
                record = json.loads(line.strip(INVISIBLE))
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise UserError(
                    f"{self.path}, line {number}: not a JSON object. Of JSON, only JSON Lines is read, with a line "
                    'such as {"file_name": "a.png", "label": "cat"} for each image.'
                )
            yield number, record


def _is_json(lines: list[str]) -> bool:
    """Also below a stray line, which is then named."""
    records = [line for line in lines if re.match(r'\s*\{\s*"[^"]', line)]
    return 2 * len(records) > len(lines) or re.match(r'\s*(\{\s*("|$)|\[\s*[{"])', "".join(lines)) is not None


def _find_separator(lines: list[str], is_key: IsKey) -> str:
    """csv.Sniffer wants rows of one width. So it is shown the commonest kind of those that name an image, without
    titles, totals and quoted text, and may choose among the marks that stand beside that name."""
    beside = {line: marks for line in lines if (marks := _marks_beside_key(line, is_key))}
    whole = [line for line in lines if is_key(bare(line))]
    if beside and not (2 * len(beside) < len(whole) and beside.keys() <= set(whole)):  # a comma in a few names
        plain = {line: re.sub(r""""[^"]*"|["']""", "x", line) for line in beside}
        kinds = {line: (marks, *map(plain[line].count, marks)) for line, marks in beside.items()}
        usual = Counter(kinds.values()).most_common(1)[0][0]
        sniffer = csv.Sniffer()
        sniffer.preferred = list(_MARKS)
        return sniffer.sniff("".join(plain[line] for line in kinds if kinds[line] == usual), str(usual[0])).delimiter
    spaced = (_words(line, is_key) for line in lines if not is_key(bare(line)))
    return " " if any(is_key(bare(word)) for words in spaced if words[:1] != ["#"] for word in words) else ""


def _marks_beside_key(line: str, is_key: IsKey) -> str:
    for cell in itertools.islice(_CELL.finditer(line), MAX_COLUMNS):
        if is_key(bare(cell[0])):
            neighbours = line[max(cell.start() - 1, 0) : cell.start()] + line[cell.end() : cell.end() + 1]
            return "".join(mark for mark in _MARKS if mark in neighbours)
    return ""


def _first_lines(lines: Iterable[str]) -> list[str]:
    sample, characters = [], 0
    for line in itertools.islice(lines, _SAMPLE_LINES):
        sample.append(line)
        if (characters := characters + len(line)) > _SAMPLE_CHARACTERS and len(sample) > 2:
            break
    return sample


def _words(line: str, is_key: IsKey) -> list[str]:
    """Words, or quoted phrases. Single spaces before the end of a path are part of it, if it starts the line."""
    if len(line) > _MAX_SPACED_LINE:
        return line.split(maxsplit=_MAX_KEYS)
    words = list(re.finditer(r""""[^"]*"|'[^']*'|\S+""", line))
    end = next((n for n, word in enumerate(words) if is_key(word[0])), 0)
    start = line[words[0].start() : words[end].end()] if words else ""
    if end and not re.search(r'\s\s|\t|"', start) and not words[0][0].isdecimal():
        return [start, *(word[0] for word in words[end + 1 :])]
    return [word[0] for word in words]
