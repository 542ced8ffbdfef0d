"""The user's file, folder or archive, as lines, as records or as one table.

The file is parsed once, however many formats look at it. A file of a folder is read or named in a note.
"""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from pathlib import Path, PurePath
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from fedsim.errors import InputError
from fedsim.io.archives import is_archive, members
from fedsim.io.files import MAX_FILE_BYTES, decode, decoding, first_lines, open_input, suffix_of
from fedsim.io.names import listed, plain_name
from fedsim.io.reading import Reading
from fedsim.io.records import is_binary_table, read_records
from fedsim.io.tables import MAX_ROWS, UserTable, parse_table, table_of_records
from fedsim.scenario.world.population import Trace
from fedsim.text import counted
from fedsim.world.traces.cleaning import Draft
from fedsim.world.traces.column_names import HEADER_WORDS
from fedsim.world.traces.trace_table import FILE, FOLDER, TraceTable

_DATA_FILE = re.compile(
    r"(?i)(?!readme|licen[cs]e)([^.]+|.*\.(csv|tsv|txt|json|jsonl|ndjson|parquet|log([-.]\d+)?))(\.gz)?"
)
_PRESENCE_MESSAGE = re.compile(r"\$(?:SYS|aws)/.*?/(?:dis)?connected\b.*? (\{.*\})")
"""A line of `mosquitto_sub -v`: the topic, and then the payload."""


class Source:
    def __init__(self, settings: Trace, files: dict[PurePath, BinaryIO], is_collection: bool) -> None:
        self.settings = settings
        self.path = settings.path
        self.suffix = "" if is_collection else suffix_of(self.path)
        self.notes: list[str] = []
        self._files = files
        self._is_collection = is_collection

    def draft(self, form: str) -> Draft:
        """For a format that is no table."""
        return Draft(Reading(self.path, form=form, notes=self.notes))

    @cached_property
    def head(self) -> str:
        """The first lines of the first few files that hold text, but no records."""
        lines = []
        for name, file in list(self._files.items())[:10]:
            if self.first_record is None and not is_binary_table(file, Path(name)):
                lines += first_lines(file, self.settings.encoding, 2**18)
        return "".join(lines)

    def texts(self) -> Iterator[str]:
        for name, file in self._files.items():
            content = file.read(MAX_FILE_BYTES + 1)
            if len(content) > MAX_FILE_BYTES:
                raise InputError(f"{self._path_of(name)}: unpacks to more than {MAX_FILE_BYTES:,} bytes")
            yield decode(content, self._path_of(name), self.settings.encoding)

    @cached_property
    def _parsed(self) -> tuple[Any, Iterator[tuple[str, Any]] | None]:
        if self._is_collection:
            return None, None
        records = read_records(self._files[PurePath(self.path.name)], self.path, self.settings.encoding)
        if records is None:
            return None, None
        seen = []
        for name, value in records:
            seen.append((name, value))
            if isinstance(value, list | tuple) or (isinstance(value, dict) and value):
                return value, chain(seen, records)
        raise InputError(
            f'{self.path}: holds no trace; expected entries such as "device": [[start, end], ...]'
        )

    @property
    def first_record(self) -> Any:
        """Of a JSON file or a pickle, the first entry that is a list or has fields. Otherwise None."""
        return self._parsed[0]

    @property
    def records(self) -> Iterator[tuple[str, Any]]:
        """The entries by their keys. They can be gone through once."""
        return self._parsed[1] or iter(())

    @cached_property
    def table(self) -> TraceTable:
        if self.first_record is not None:
            rows = (row if isinstance(row, dict) else {} for _, row in self.records)
            table = table_of_records(self.path, rows)
        elif _PRESENCE_MESSAGE.search(self.head):
            payloads = (payload for text in self.texts() for payload in _PRESENCE_MESSAGE.findall(text))
            table = table_of_records(self.path, map(_fields, payloads))
        elif self._is_collection:
            return self._joined_tables()
        else:
            table = self._parse(PurePath(self.path.name))
        return TraceTable(self._with_payloads(table), self.settings)

    def _path_of(self, name: PurePath) -> Path:
        return self.path / name if self._is_collection else self.path

    def _parse(self, name: PurePath) -> UserTable:
        expected = {*HEADER_WORDS, *map(plain_name, self.settings.columns.values())}
        return parse_table(self._files[name], self._path_of(name), expected, self.settings.encoding)

    def _with_payloads(self, table: UserTable) -> UserTable:
        """Exports often hold an event's own fields as JSON text in one column."""
        for name in list(table.columns):
            is_payload = plain_name(name) in ("payload", "properties", "message", "body")
            if is_payload and _holds_objects(table, name):
                cells = table.text(name).to_pylist()
                inner = table_of_records(self.path, ({name: _fields(cell) or None} for cell in cells))
                table.columns |= inner.columns
                del table.columns[name]
        table.notes.extend(self.notes)
        return table

    def _has_rows(self, name: PurePath) -> bool:
        file = self._files[name]
        if is_binary_table(file, Path(name)):
            return True
        lines = [line for line in first_lines(file, self.settings.encoding, 2**12) if re.search(r"\w", line)]
        return len(lines) > 1 or bool(re.search(r"\d", "".join(lines)))

    def _joined_tables(self) -> TraceTable:
        tables = {name: self._parse(name) for name in self._files if self._has_rows(name)}
        if not tables:
            raise InputError(f"{self.path}: none of its files has rows of data")
        whole = _stacked(self.path, tables)
        noted = [(name, note) for name, table in tables.items() for note in table.notes]
        self.notes += [f"{name}: {note}" for name, note in noted[:5]]
        if len(noted) > 5:
            self.notes.append(f"there are {counted(len(noted) - 5, 'more note')} on single files")
        stems = {name: str(name.with_name(Path(name.name.removesuffix(".gz")).stem)) for name in self._files}
        if len({name.parent for name in self._files}) == 1:
            stems = {name: PurePath(stem).name for name, stem in stems.items()}
        file_of_row = np.repeat(np.arange(len(tables)), [len(table) for table in tables.values()])
        labels = {FILE: [stems[name] for name in tables], FOLDER: [str(name.parent) for name in tables]}
        for column, texts in labels.items():
            if column == FILE or len(set(texts)) > 1:
                spelled = pa.array([text.encode(errors="replace").decode() for text in texts])
                whole.columns[column] = pa.chunked_array([spelled.take(file_of_row)])
        empty = [stem for name, stem in stems.items() if name not in tables]
        return TraceTable(self._with_payloads(whole), self.settings, empty)


def _fields(text: str) -> dict[str, Any]:
    """Empty for what is no JSON object, so that its row is counted as unreadable."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}


def _holds_objects(table: UserTable, name: str) -> bool:
    column = table.columns[name]
    return pa.types.is_string(column.type) and any(map(_fields, table.trimmed(name, column[:20]).to_pylist()))


def _stacked(path: Path, tables: dict[PurePath, UserTable]) -> UserTable:
    """The rows of all files. Only records of JSON may differ in their fields."""
    first_name, first = next(iter(tables.items()))
    if sum(map(len, tables.values())) > MAX_ROWS:
        raise InputError(f"{path}: its files may have at most {MAX_ROWS:,} rows in all")
    spellings: dict[str, str] = {}
    parts = []
    for name, table in tables.items():
        part = {spellings.setdefault(plain_name(column), column): column for column in table.columns}
        if len(part) < len(table.columns):
            raise InputError(f"{path / name}: two of its columns have nearly the same name; rename one")
        if set(part) != set(first.columns) and "json" not in suffix_of(Path(name)):
            raise InputError(
                f"{path}: {first_name} has the columns {listed(first.columns)}, but {name} has "
                f"{listed(table.columns)}; give all files the same columns, or move the odd one away"
            )
        parts.append(part)
    columns = {}
    for column in spellings.values():
        pieces = [
            table.columns[part[column]] if column in part else pa.chunked_array([pa.nulls(len(table))])
            for table, part in zip(tables.values(), parts, strict=True)
        ]
        kinds = {piece.type for piece in pieces} - {pa.null()}
        if not any(map(pa.types.is_nested, kinds)):
            kind = kinds.pop() if len(kinds) == 1 else pa.string()
            columns[column] = pa.chunked_array([c for piece in pieces for c in piece.cast(kind).chunks], kind)
    marks = {table.decimal_mark for table in tables.values()}
    return UserTable(path, columns, first.has_header, decimal_mark=marks.pop() if len(marks) == 1 else None)


def _unpacked(path: Path, name: PurePath, content: bytes, room: int) -> bytes:
    if name.suffix.lower() != ".gz":
        return content
    try:
        return gzip.GzipFile(fileobj=io.BytesIO(content)).read(room + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path / name}: {error}") from None


def _collection(settings: Trace) -> Source:
    path = settings.path
    others = []

    def is_data(name: PurePath) -> bool:
        if not _DATA_FILE.fullmatch(name.name):
            others.append(str(name))
            return False
        return True

    contents = {}
    room = MAX_FILE_BYTES
    for name, content in members(path, is_data):
        contents[name] = _unpacked(path, name, content, room)
        room -= len(contents[name])
        if room < 0:
            raise InputError(f"{path}: its files may have at most {MAX_FILE_BYTES:,} bytes in all")
    if not contents:
        raise InputError(f"{path}: holds no tables or logs, such as .csv, .jsonl, .parquet or .log files")
    source = Source(settings, {name: io.BytesIO(contents[name]) for name in sorted(contents)}, True)
    source.notes.append(f"read {counted(len(contents), 'file')}")
    if others:
        source.notes.append(f"left out {counted(len(others), 'file')}: {listed(others, 3)}")
    return source


@contextmanager
def open_source(settings: Trace) -> Iterator[Source]:
    if settings.path.is_dir() or is_archive(settings.path):
        with decoding(settings.path):
            yield _collection(settings)
        return
    with open_input(settings.path) as file:
        yield Source(settings, {PurePath(settings.path.name): file}, False)
