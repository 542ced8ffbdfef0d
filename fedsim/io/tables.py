"""Reads a table as users save it: CSV with any common separator, Parquet or JSON.

Arrow does the parsing. Every row of the file is in the table, or is counted in its notes.
"""

import csv
import io
import re
from collections.abc import Collection
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from fedsim.errors import InputError
from fedsim.io.files import codec_of, decode, decoding, first_bytes, first_lines, open_input, read_all
from fedsim.io.json_tables import read_json_lines, table_of_records
from fedsim.io.numbers import any_match, proven_mark
from fedsim.io.records import is_binary_table, is_json_lines, read_records
from fedsim.io.table_layout import SPACES, Layout, find_layout
from fedsim.io.user_table import UserTable
from fedsim.text import counted

__all__ = ["MAX_ROWS", "UserTable", "any_match", "parse_table", "read_table", "table_of_records"]

MAX_ROWS = 50_000_000
MAX_SPACED_BYTES = 3 * 10**8


def read_table(path: Path, expected: Collection[str] = (), encoding: str = "utf-8") -> UserTable:
    """`expected` are column names, as `plain_name` spells them, that tell the header from a title."""
    with open_input(path) as file:
        return parse_table(file, path, expected, encoding)


def parse_table(
    file: BinaryIO, path: Path, expected: Collection[str] = (), encoding: str = "utf-8"
) -> UserTable:
    try:
        with decoding(path):
            table = _parse(file, path, expected, encoding)
    except (pa.ArrowException, csv.Error) as error:
        raise InputError(f"{path}: cannot be read as a table: {str(error)[:200]}") from None
    if not table.columns or not len(table):
        raise InputError(f"{path}: has no rows of data")
    return table


def _parse(file: BinaryIO, path: Path, expected: Collection[str], encoding: str) -> UserTable:
    if is_binary_table(file, path):
        return _parquet(file, path)
    if (records := read_records(file, path, encoding)) is not None:
        return table_of_records(path, (row if isinstance(row, dict) else {} for _, row in records))
    lines = first_lines(file, encoding)
    if is_json_lines(path, lines):
        return read_json_lines(file, path, encoding)
    layout = find_layout(lines, set(expected))
    if layout is None or not layout.sample:
        raise InputError(f"{path}: has no rows of data")
    return _delimited(file, path, layout, encoding)


def _check_rows(path: Path, count: int) -> None:
    if count > MAX_ROWS:
        raise InputError(f"{path}: a table may have at most {MAX_ROWS:,} rows")


def _parquet(file: BinaryIO, path: Path) -> UserTable:
    if first_bytes(file, 2) in (b"PK", b"\xd0\xcf"):
        raise InputError(f"{path}: is a workbook or an archive; save the table as CSV")
    source = pq.ParquetFile(file, pre_buffer=False)
    _check_rows(path, source.metadata.num_rows)
    table = source.read(use_threads=False)
    table.validate(full=True)
    return UserTable(path, dict(zip(table.column_names, table.columns, strict=True)))


def _names(layout: Layout, path: Path) -> list[str]:
    header = layout.header.cells if layout.header else []
    if any(header[layout.width :]):
        raise InputError(
            f"{path}: the header has {len(header)} cells, but most rows have {layout.width}: "
            f"{layout.separator.join(layout.sample[0].cells)[:80]!r}"
        )
    regular = (row.cells for row in layout.sample if len(row.cells) == layout.width)
    if header and any(any(cells[len(header) :]) for cells in regular):
        raise InputError(
            f"{path}: most rows have {layout.width} cells, but the header has {len(header)}; "
            "a comma inside a number or a text needs quotes"
        )
    names: list[str] = []
    for index in range(layout.width):
        name = header[index] if index < len(header) and header[index] else str(index + 1)
        names.append(f"{name} {index + 1}" if name in names else name)
    return names


class _RaggedRows:
    """Counts the rows with too few or too many cells."""

    count = 0
    first = ""

    def __call__(self, row: pyarrow.csv.InvalidRow) -> str:
        if re.search(r"\w", row.text):
            self.count += 1
            self.first = self.first or row.text[:60]
        return "skip"


def _without_empty_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    empty = None
    for column in batch.columns:
        blank = pc.equal(pc.utf8_trim(column, " \t-=\xa0"), "")
        empty = blank if empty is None else pc.and_(empty, blank)
        if not pc.any(empty).as_py():
            return batch
    return batch.filter(pc.invert(empty))


def _cells(file: BinaryIO, path: Path, layout: Layout, encoding: str, ragged: _RaggedRows) -> pa.Table:
    names = _names(layout, path)
    if layout.separator == SPACES:  # Arrow takes one character, not a run of them
        text = decode(read_all(file, path, MAX_SPACED_BYTES), path, encoding)
        file = io.BytesIO(b"\n".join(b" ".join(line.split()) for line in text.encode().splitlines()))
        encoding = "utf-8"
    reader = pyarrow.csv.open_csv(
        file,
        pyarrow.csv.ReadOptions(
            column_names=names,
            skip_rows=layout.sample[0].first_line,
            encoding=codec_of(encoding),
            use_threads=False,
            block_size=2**22,
        ),
        pyarrow.csv.ParseOptions(
            delimiter=layout.separator, newlines_in_values=True, invalid_row_handler=ragged
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    batches = []
    count = 0
    for batch in reader:
        count += len(batch)
        _check_rows(path, count)
        batches.append(_without_empty_rows(batch))
    return pa.Table.from_batches(batches, reader.schema)


def _decimal_mark(layout: Layout) -> str | None:
    if layout.separator == ",":
        return "."
    cells = pa.array([cell for row in layout.sample for cell in row.cells], pa.string())
    return proven_mark(cells) or (None if layout.separator == ";" else ".")


def _delimited(file: BinaryIO, path: Path, layout: Layout, encoding: str) -> UserTable:
    ragged = _RaggedRows()
    whole = _cells(file, path, layout, encoding, ragged)
    notes = []
    if layout.titles:
        first = " ".join(layout.titles[0].cells).strip()[:60]
        notes.append(f"left out {counted(len(layout.titles), 'line')} above the table, such as {first!r}")
    if ragged.count:
        notes.append(
            f"left out {counted(ragged.count, 'row')} without {layout.width} cells, such as {ragged.first!r}"
        )
    last = [column[-1].as_py().strip() for column in whole.columns] if len(whole) > 1 else []
    if re.fullmatch(r"(grand )?(totals?|sum):?", next(filter(None, last), ""), re.IGNORECASE):
        whole = whole.slice(0, len(whole) - 1)
        notes.append("left out the last row, which holds totals")
    columns = dict(zip(whole.column_names, whole.columns, strict=True))
    if layout.header:
        for name in set(columns) - set(layout.header.cells):
            if name.isdigit() and not any_match(columns[name], r"\S"):
                del columns[name]  # left by a separator at the end of each line
    return UserTable(path, columns, layout.header is not None, notes, _decimal_mark(layout))
