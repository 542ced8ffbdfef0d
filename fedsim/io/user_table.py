"""The columns of a user's table. A cell keeps its spelling until a reader asks for its meaning."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsim.errors import InputError, suggest
from fedsim.io.names import plain_name
from fedsim.io.numbers import EITHER_MARK, any_match, lenient_numbers, proven_mark
from fedsim.io.reading import Reading

MISSING = ("", "null", "none", "n/a", "#n/a", "na", "<na>", "nan", "nat", "\\n", "-")
"""How programs write that a cell has no value, in lower case."""


class UserTable:
    def __init__(
        self,
        path: Path,
        columns: Mapping[str, pa.ChunkedArray],
        has_header: bool = True,
        notes: Iterable[str] = (),
        decimal_mark: str | None = ".",
    ) -> None:
        self.path = path
        self.columns = dict(columns)
        """By their names as the file spells them; "1", "2", ... where it has no header."""
        self.has_header = has_header
        self.decimal_mark = decimal_mark
        """What the first rows show, or suggest. None where either mark is likely."""
        self.reading = Reading(path, notes=list(notes))

    @property
    def notes(self) -> list[str]:
        return self.reading.notes

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def find(self, *names: str) -> str | None:
        """The first of these columns that is there, whatever its case, spaces and punctuation."""
        plain = {plain_name(name): name for name in reversed(self.columns)}
        found = (name if name in self.columns else plain.get(plain_name(name)) for name in names)
        return next((name for name in found if name is not None), None)

    def require(self, name: str) -> str:
        if (found := self.find(name)) is None:
            raise InputError(f"{self.path}: has no column {name!r}; {suggest(name, list(self.columns)[:30])}")
        return found

    def text(self, name: str) -> pa.ChunkedArray:
        """Without spaces around it, and "" where a cell is empty."""
        return self.trimmed(name, self.columns[name])

    def trimmed(self, name: str, part: Any) -> Any:
        """The same for a part of the column, which spares a copy of the whole."""
        try:
            return pc.utf8_trim(part.cast(pa.string()).fill_null(""), " \t\r\n\0\xa0")
        except pa.ArrowException:
            raise InputError(f"{self.path}: column {name!r} holds neither text nor numbers") from None

    def missing(self, name: str) -> NDArray[np.bool_]:
        """Where a cell is empty, or says that it has no value."""
        return pc.is_in(pc.ascii_lower(self.text(name)), pa.array(MISSING)).to_numpy()

    def mostly(self, name: str, pattern: str) -> bool:
        """Whether the pattern fits most cells with a digit, of a thousand from all over the column."""
        column = self.columns[name]
        if pa.types.is_nested(column.type):
            return False
        step = max(len(column) // 10, 100)
        parts = [self.trimmed(name, column.slice(start, 100)) for start in range(0, len(column), step)]
        sample = pa.chunked_array([chunk for part in parts for chunk in part.chunks], pa.string())
        filled = sample.filter(pc.match_substring_regex(sample, r"\d"))
        return 2 * len(filled.filter(pc.match_substring_regex(filled, pattern))) > len(filled)

    def categories(self, name: str) -> tuple[list[str], NDArray[np.int32]]:
        """The column's texts, and each row's index into them. From now on the column is kept so."""
        texts = pc.unique(
            pa.chunked_array([pc.unique(self.trimmed(name, part)) for part in self._parts(name)])
        )
        indices = np.concatenate([pc.index_in(self.trimmed(name, part), texts) for part in self._parts(name)])
        self.columns[name] = pa.chunked_array([pa.DictionaryArray.from_arrays(indices, texts)])
        pa.default_memory_pool().release_unused()
        return texts.to_pylist(), indices

    def _parts(self, name: str) -> Iterator[pa.ChunkedArray]:
        return (self.columns[name].slice(start, 2**21) for start in range(0, len(self), 2**21))

    def cell(self, name: str, row: int) -> str:
        """Names a cell in a message."""
        value = self.trimmed(name, self.columns[name].slice(int(row), 1))[0].as_py()
        return f"{value[:60]!r} in column {name!r} of data row {row + 1:,}"

    def numbers(self, name: str) -> NDArray[np.float64]:
        """NaN where a cell is empty, infinite or no number. Refuses 1,234 if it could mean either thing."""
        column = self.columns[name]
        is_text = not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type))
        numbers = np.empty(len(column))
        start = 0
        mark: str | None = None
        for part in column.chunks:
            chunk = self.trimmed(name, part) if is_text else part
            try:
                if is_text and self.decimal_mark != "." and any_match(chunk, r"\."):
                    raise pa.ArrowInvalid
                values = chunk.cast(pa.float64(), safe=False)
            except pa.ArrowInvalid:
                mark = mark or self._mark_of(name)
                values = lenient_numbers(chunk, mark, plain_name(name).rpartition("_")[2])
            numbers[start : start + len(chunk)] = values.to_numpy(zero_copy_only=False)
            start += len(chunk)
        numbers[np.isinf(numbers)] = np.nan
        return numbers

    def _mark_of(self, name: str) -> str:
        text = self.text(name)
        if proven := proven_mark(text):
            return proven
        unclear = pc.match_substring_regex(text, EITHER_MARK)
        if self.decimal_mark == ",":
            return ","
        if self.decimal_mark == ".":
            unclear = pc.and_(unclear, pc.match_substring(text, ","))
        if (row := pc.index(unclear, True).as_py()) >= 0:
            raise InputError(
                f"{self.path}: {self.cell(name, row)} is ambiguous: the mark may be a decimal mark or a "
                "thousands separator; save the file with commas between cells, decimal points and no "
                "thousands separators"
            )
        return "."
