"""Reads columns of times and of durations as seconds, and records the unit and the clock that it took."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsim.errors import InputError
from fedsim.io.dates import DATE, local_clock, local_to_utc, read_dates
from fedsim.io.user_table import UserTable

Floats = NDArray[np.float64]
TimeSource = str | tuple[str, ...]
"""A column, or those that make up one time: a date, a time of day, and perhaps a zone."""
EPOCH_FROM = 6e8
"""So many seconds are taken as a date, from 1989 on."""
_DAY = 86_400
_UNITS = {1e-9: "ns", 1e-6: "us", 1e-3: "ms", 1: "s", 60: "min", 3600: "h", _DAY: "d"}
_SPREADSHEET_1970 = 25_569
_SPREADSHEET_DAYS = (36_526, 54_789)  # the years 2000 to 2049
_PACKED_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])$"
_DURATION = re.compile(
    r"(\d+ days?,? )?\d+:[0-5]\d:[0-5]\d(\.\d+)?|P(\d+D)?(T(\d+(\.\d+)?[HMS])+)?(?<!P)"
    r"|(\d+(\.\d+)? ?(d|days?|h|hrs?|hours?|m|mins?|minutes?|s|secs?|seconds?|ms) ?)+"
)


def holds_dates(table: UserTable, name: str) -> bool:
    kind = table.columns[name].type
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return True
    return table.mostly(name, DATE) and not table.mostly(name, r"^\d{8}$")


def read_times(
    table: UserTable,
    names: Sequence[TimeSource],
    unit: float | None = None,
    day_first: bool | None = None,
    time_zone: str | None = None,
) -> tuple[list[Floats], bool]:
    """Seconds, NaN where a cell cannot be read, and whether they count from 1970. `unit` is in seconds."""
    sources = [(name,) if isinstance(name, str) else name for name in names]
    if not any(len(source) > 1 or holds_dates(table, source[0]) for source in sources):
        return _numeric_times(table, [source[0] for source in sources], unit, time_zone)
    return read_dates(table, sources, day_first, time_zone), True


def _serial_dates(table: UserTable, columns: list[Floats], time_zone: str | None) -> list[Floats]:
    """A spreadsheet's days, which count on the wall clock."""
    times = [np.round((column - _SPREADSHEET_1970) * _DAY, 3) for column in columns]
    if time_zone is None:
        table.reading.clock = "a spreadsheet's serial dates, with no time zone"
        return times
    table.reading.clock = f"{local_clock(time_zone)}, from a spreadsheet's serial dates"
    return local_to_utc(times, time_zone, table.notes)


def _numeric_times(
    table: UserTable, names: list[str], unit: float | None, time_zone: str | None
) -> tuple[list[Floats], bool]:
    columns = [table.numbers(name) for name in names]
    sample = np.concatenate([column[:: len(column) // 10_000 + 1] for column in columns])
    sample = sample[~np.isnan(sample)]
    if not len(sample):
        return columns, False
    if unit is None and all(re.match(_PACKED_DATE, f"{value:.15g}") for value in sample):
        raise InputError(
            f"{table.path}: {table.cell(names[0], 0)} may be seconds or a date; "
            'set time_unit to "s", or write dates as 2020-01-31'
        )
    low, high = _SPREADSHEET_DAYS
    if low <= sample.min() <= sample.max() <= min(high, sample.min() + 1000):
        if unit == _DAY:
            table.reading.time_unit = unit
            return _serial_dates(table, columns, time_zone), True
        if unit is None:
            raise InputError(
                f"{table.path}: {table.cell(names[0], 0)} may be seconds or a spreadsheet's serial date; "
                'set time_unit to "s" or "d"'
            )
    typical = float(np.median(sample))
    unit = unit or implied_unit(typical, table.notes)
    with np.errstate(over="ignore"):
        for column in columns:
            column *= unit
    dated = typical * unit >= EPOCH_FROM
    table.reading.time_unit = unit
    table.reading.units |= dict.fromkeys(names, _UNITS.get(unit, f"{unit:g} s"))
    table.reading.clock = "UTC, counted from 1970" if dated else "counted from the file's own zero"
    return columns, dated


def implied_unit(typical: float, notes: list[str]) -> float:
    """Epoch times show their unit by their size."""
    for name, unit in (("nanoseconds", 1e-9), ("microseconds", 1e-6), ("milliseconds", 1e-3)):
        if typical * unit >= EPOCH_FROM:
            notes.append(f"times are taken as {name} since 1970")
            return unit
    return 1.0


def read_durations(table: UserTable, name: str, unit: float | None = None) -> Floats:
    """Seconds, and NaN where a cell cannot be read. `unit` is that of bare numbers, and of the 1 in 1:30."""
    column = table.columns[name]
    if pa.types.is_duration(column.type):
        return column.cast(pa.duration("us"), safe=False).cast(pa.int64()).to_numpy() / 1e6
    with np.errstate(over="ignore"):
        seconds = table.numbers(name) * (unit or 1)
    (rows,) = np.nonzero(np.isnan(seconds))
    if len(rows) < len(seconds):
        table.reading.units[name] = _UNITS.get(unit or 1, f"{unit} s")
    if len(rows):
        import pandas as pd

        cells = table.text(name).take(rows).combine_chunks().dictionary_encode()
        texts = cells.dictionary
        is_short = pc.match_substring_regex(texts, r"^\d+:[0-5]\d$")
        if pc.any(is_short).as_py() and unit not in (60, 3600):
            row = rows[pc.index(is_short.take(cells.indices), True).as_py()]
            raise InputError(
                f"{table.path}: {table.cell(name, row)} may be hours and minutes, or minutes and seconds; "
                'set time_unit to "h" or "min"'
            )
        parts = r"\1min \2s" if unit == 60 else r"\1h \2min"
        texts = pc.replace_substring_regex(texts, r"^(\d+):(\d\d)$", parts)
        # pandas would read "1,5 h" as 15 hours, and "P1M" as a minute.
        clear = [
            text.replace("mins", "min") if _DURATION.fullmatch(text) else "" for text in texts.to_pylist()
        ]
        lengths = pd.to_timedelta([re.sub(r"d\b", "D", text) for text in clear], errors="coerce")
        seconds[rows] = lengths.total_seconds().to_numpy()[cells.indices.to_numpy()]
    return seconds
