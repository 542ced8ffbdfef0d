"""Makes tables of JSON lines and of records. A nested field becomes a column such as `data.id`."""

import io
import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.json

from fedsim.errors import InputError
from fedsim.io.files import decode, read_all
from fedsim.io.records import MAX_JSON_BYTES
from fedsim.io.user_table import UserTable
from fedsim.text import counted

MAX_FIELDS = 1000
MAX_DEPTH = 8


def _spelled(value: Any) -> str:
    is_plain = isinstance(value, str | float) or (isinstance(value, int) and abs(value) < 10**30)
    return str(value).encode(errors="replace").decode() if is_plain else ""


def _fields(records: list[Any], prefix: str = "", depth: int = 0) -> Iterator[tuple[str, pa.ChunkedArray]]:
    for name in dict.fromkeys(name for record in records for name in record if isinstance(name, str)):
        values = [record.get(name) for record in records]
        kinds = set(map(type, values))
        if kinds - {dict, type(None)} or dict not in kinds:
            yield prefix + _spelled(name), pa.chunked_array([list(map(_spelled, values))])
        if dict in kinds and depth < MAX_DEPTH:
            inner = [value if isinstance(value, dict) else {} for value in values]
            yield from _fields(inner, f"{prefix}{_spelled(name)}.", depth + 1)


def table_of_records(path: Path, records: Iterable[Mapping[str, Any]]) -> UserTable:
    """From the objects of a JSON file or a pickle. A field that a record lacks is empty."""
    columns = dict(islice(_fields(list(records)), MAX_FIELDS + 1))
    if not columns or len(columns) > MAX_FIELDS:
        raise InputError(f"{path}: has no records with named fields, or more than {MAX_FIELDS:,} fields")
    return UserTable(path, columns)


def _dates_as_text(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _dates_as_text(field.type)) for field in kind])
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _typed_lines(content: bytes) -> pa.Table:
    def read(schema: pa.Schema | None) -> pa.Table:
        options = pyarrow.json.ReadOptions(use_threads=False, block_size=2**22)
        return pyarrow.json.read_json(io.BytesIO(content), options, pyarrow.json.ParseOptions(schema))

    table = read(None)
    # Arrow takes some texts for dates, and forgets whether they had a zone.
    schema = pa.schema([(field.name, _dates_as_text(field.type)) for field in table.schema])
    table = table if schema == table.schema else read(schema)
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    table.validate(full=True)
    return table


def _untyped_lines(text: str, path: Path) -> UserTable:
    records = []
    broken = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict):
            records.append(record)
        elif line.strip():
            broken.append(f"line {number:,}, {line.strip()[:60]!r}")
    if len(broken) > len(records):
        raise InputError(f"{path}: most lines are not JSON objects, such as {broken[0]}")
    table = table_of_records(path, records)
    if broken:
        table.notes.append(f"left out {counted(len(broken), 'line')} without a JSON object: {broken[0]}")
    return table


def read_json_lines(file: BinaryIO, path: Path, encoding: str) -> UserTable:
    text = decode(read_all(file, path, MAX_JSON_BYTES), path, encoding)
    try:
        table = _typed_lines(text.encode())
    except (pa.ArrowException, UnicodeError, RecursionError):
        # Arrow wants each field to keep one type, and logs are often cut in the middle of a line.
        return _untyped_lines(text, path)
    return UserTable(path, dict(zip(table.column_names, table.columns, strict=True)))
