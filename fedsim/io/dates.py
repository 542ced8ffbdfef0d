"""Turns columns of dates into seconds since 1970, with pandas and zoneinfo.

One order of day and month holds for all cells, and a cell that is no whole date is never given a value.
"""

import re
import warnings
from collections.abc import Sequence
from datetime import UTC, tzinfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsim.errors import InputError
from fedsim.io.times_of_day import HOUR, MILLION, Cells, Ints, split_cells
from fedsim.io.user_table import UserTable
from fedsim.io.zones import zone_named, zones_meant
from fedsim.text import counted

Floats = NDArray[np.float64]
DATE = (
    r"\d[-/.]\d{1,2}[-/.]\d\d?(\D|$)|\d[-/.]\d{1,2}[-/.]\d{4}|(?i:[a-z]{3}).*\d{4}|\d{4}[-/ ](?i:[a-z]{3})"
    r"|\d[- ](?i:[a-z]{3})[- ]\d\d|^\d{8}([T_ -]\d|$)|^\d{4}:\d\d:\d\d "
    r"|^(19|20)\d\d[01]\d[0-3]\d(\d{4}|\d{6})$"
)
_UNREADABLE = np.iinfo(np.int64).min
_YEAR_LAST = re.compile(r"^(\d\d?)([-/.]) ?(\d\d?)[-/.] ?(\d{4}|\d\d)\b")


def _day_comes_first(table: UserTable, columns: list[Cells]) -> bool:
    """From the dates that can be read in one way only."""
    shows: dict[bool, str] = {}
    unclear = ""
    short = []
    for cells in columns:
        for index, day in enumerate(cells.days):
            if not (match := _YEAR_LAST.match(day.date)):
                continue
            short += [(match[1], match[4])] if len(match[4]) == 2 else []
            first = int(match[1])
            second = int(match[3])
            is_day_first = second <= 12 and (first > 12 or match[2] == ".")
            if (is_day_first or first <= 12 < second) and is_day_first not in shows:
                shows[is_day_first] = cells.example(table, index)
            if first != second and not unclear:
                unclear = cells.example(table, index)
    if len({first for first, _ in short}) == 1 and len({last for _, last in short}) > 1:
        problem = f"{unclear} may have the year first, since only the last numbers of the dates differ"
    elif len(shows) == 2:
        problem = f"{shows[True]} has the day first, but {shows[False]} has the month first"
    elif unclear and not shows:
        problem = f"the date {unclear} is ambiguous: the day or the month may come first"
    else:
        return True in shows
    raise InputError(f"{table.path}: {problem}; write dates as 2020-01-31, or set day_first to true or false")


def _midnights(dates: list[str], day_first: bool) -> Ints:
    import pandas as pd

    def year_first(match: re.Match[str]) -> str:
        day, month = (match[1], match[3]) if day_first else (match[3], match[1])
        return f"{'20' * (len(match[4]) == 2)}{match[4]}-{month}-{day}"

    def parse(texts: list[str], form: str) -> Ints:
        with warnings.catch_warnings(action="ignore"):
            found = pd.to_datetime(texts, format=form, errors="coerce", utc=True)
        return np.array(found.tz_localize(None).to_numpy("datetime64[us]").view(np.int64))

    dates = [re.sub(r"^(\d{4}):(\d\d):", r"\1-\2-", _YEAR_LAST.sub(year_first, date)) for date in dates]
    found = parse(
        [date if re.fullmatch(r"\d{4}(\D\d\d?\D\d\d?|\d{4})", date) else "" for date in dates], "ISO8601"
    )
    # The lenient parser would invent a missing day, and take a month past 12 for the day.
    is_worded = re.compile(r"(?=.*[A-Za-z]{3})\D*\d+\D+\d+\D*").fullmatch
    worded = [index for index, date in enumerate(dates) if is_worded(date) and re.search(DATE, date)]
    found[worded] = parse([dates[index] for index in worded], "mixed")
    return found


def _wall_times(cells: Cells, day_first: bool) -> Ints:
    dates, date_of_day = np.unique([day.date[:100] for day in cells.days], return_inverse=True)
    midnights = _midnights(dates.tolist(), day_first)[date_of_day][cells.day_of_row]
    times = cells.times
    is_readable = (midnights != _UNREADABLE) & (times <= 24 * HOUR)
    if any(day.half for day in cells.days):
        halves = np.array([" ap".index(day.half or " ") for day in cells.days], np.int8)[cells.day_of_row]
        times = np.where(halves > 0, times % (12 * HOUR) + (halves == 2) * (12 * HOUR), times)
    return np.where(is_readable, midnights + times, _UNREADABLE)


def _is_real(wall: Ints) -> NDArray[np.bool_]:
    """Not unreadable, and not a stand-in for "never" such as 9999-12-31."""
    return (wall > 0) & (wall < np.datetime64("2200-01-01", "us").astype(np.int64))


def _offsets(wall: Ints, zone: tzinfo) -> tuple[Ints, Ints]:
    """By each time's first and second reading, which differ only where the clocks change."""

    def ask(times: Ints, fold: int) -> Ints:
        moments = times.astype("datetime64[us]").tolist()
        found = [zone.utcoffset(moment.replace(fold=fold)) for moment in moments]
        return np.array(found, "timedelta64[us]").view(np.int64)

    # The zone is asked about each day, and on the days of a change about each quarter of an hour.
    day = 24 * HOUR
    days = pa.array(wall // day * day).dictionary_encode()
    day_of_row = days.indices.to_numpy()
    at_midnight = ask(days.dictionary.to_numpy(), 0)
    changes = (at_midnight != ask(days.dictionary.to_numpy() + day, 1))[day_of_row]
    quarters, quarter_of_row = np.unique(wall[changes] - wall[changes] % (HOUR // 4), return_inverse=True)
    offsets = at_midnight[day_of_row], at_midnight[day_of_row]
    for fold, each in enumerate(offsets):
        each[changes] = ask(quarters, fold)[quarter_of_row]
    return offsets


def _in_utc(wall: Ints, zone: tzinfo, not_before: Ints | None, notes: list[str]) -> Ints:
    """In the hour that comes twice, a time is the first unless the rows' order or `not_before` forbids it."""
    is_real = _is_real(wall)
    if (offset := zone.utcoffset(None)) is not None:
        return np.where(wall == _UNREADABLE, wall, wall - round(offset.total_seconds() * MILLION))
    first, second = (wall - offsets * is_real for offsets in _offsets(np.where(is_real, wall, 0), zone))
    if skipped := int((first > second).sum()):
        notes.append(
            f"{counted(skipped, 'time')} in the hour that {zone} skips in spring; is the zone right?"
        )
    repeated = np.flatnonzero(first < second)
    for run in np.split(repeated, np.flatnonzero(np.diff(repeated) > 1) + 1):
        (steps_back,) = np.nonzero(np.diff(wall[run]) < 0)
        if len(steps_back) == 1:
            first[run[steps_back[0] + 1 :]] = second[run[steps_back[0] + 1 :]]
    if not_before is not None:
        too_early = repeated[first[repeated] < not_before[repeated]]
        first[too_early] = second[too_early]
    if len(repeated):
        notes.append(
            f"{counted(len(repeated), 'time')} in the hour that {zone} repeats in autumn, taken as the "
            "first such hour unless the order of the times shows the second"
        )
    return first


def _in_utc_by_row(
    wall: Ints, zones: list[tzinfo | None], zone_of_row: np.ndarray, not_before: Ints | None, notes: list[str]
) -> Ints:
    """A time without a zone stays as it is."""
    times = wall.copy()
    for number, zone in enumerate(zones):
        rows = zone_of_row == number if len(zones) > 1 else slice(None)
        if zone:
            times[rows] = _in_utc(wall[rows], zone, None if not_before is None else not_before[rows], notes)
    return times


def local_to_utc(columns: Sequence[Floats], time_zone: str, notes: list[str]) -> list[Floats]:
    """For dates without a zone that are seconds since 1970 already. The first column holds the starts."""
    zone = zone_named(time_zone)
    assert zone is not None
    starts = None
    converted = []
    for column in columns:
        is_time = np.abs(column) < 1e12
        wall = np.rint(np.where(is_time, column, 0) * MILLION).astype(np.int64)
        times = _in_utc(wall, zone, starts, notes)
        starts = times if starts is None else starts
        converted.append(np.where(is_time, times / MILLION, column))
    return converted


def local_clock(time_zone: str) -> str:
    """For a reader's account of a file."""
    return f"UTC, taking times without a zone as {time_zone}"


def _zones(table: UserTable, cells: Cells, wall: Ints, home: tzinfo | None) -> list[tzinfo | None]:
    """Of each of the column's days."""
    texts = [day.zone for day in cells.days]
    year = np.datetime64(int(np.max(wall, initial=0, where=_is_real(wall))), "us").item().year
    zones = {"": home}
    for text in dict.fromkeys(filter(None, texts)):
        meant = zones_meant(text, year, home, texts)
        if len(meant) != 1:
            problem = f"may mean {' or '.join(map(str, meant))}" if meant else "is not known"
            raise InputError(
                f"{table.path}: the zone of {cells.example(table, texts.index(text))} {problem}; set "
                'time_zone to a place that uses it, such as "America/Chicago", or write offsets'
            )
        zones[text] = meant[0]
    return [zones[text] for text in texts]


def _by_arrow(table: UserTable, name: str) -> tuple[Ints, bool] | None:
    """For typed columns, and for ISO 8601 without offsets: the times, and whether they are in UTC."""
    column = table.columns[name]
    is_text = pa.types.is_string(column.type)
    if not (is_text or pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)):
        return None
    is_utc = pc.all(pc.ends_with(column, "Z")).as_py() if is_text else getattr(column.type, "tz", None)
    kind = pa.timestamp("us", "UTC" if is_utc else None)
    try:
        column.slice(0, 100).cast(kind, safe=False)  # a cast that fails is slow, so a few cells try first
        return column.cast(kind, safe=False).cast(pa.int64()).fill_null(_UNREADABLE).to_numpy(), bool(is_utc)
    except pa.ArrowInvalid:
        return None


def read_dates(
    table: UserTable, sources: Sequence[Sequence[str]], day_first: bool | None, time_zone: str | None
) -> list[Floats]:
    """Seconds since 1970 for each source, which is one column or the columns that make up one time."""
    home = zone_named(time_zone) if time_zone else None
    quick = [_by_arrow(table, names[0]) if len(names) == 1 else None for names in sources]
    split = {index: split_cells(table, names) for index, names in enumerate(sources) if quick[index] is None}
    if day_first is None:
        day_first = _day_comes_first(table, list(split.values()))
    columns: list[Ints] = []
    examples: dict[str, str] = {}  # of a cell without a zone, one in UTC, and one in any other zone
    for index, names in enumerate(sources):
        if found := quick[index]:
            wall = found[0]
            zones = [UTC if found[1] else home]
            zone_of_row = np.zeros(len(wall), np.int8)
        else:
            wall = _wall_times(split[index], day_first)
            of_days = _zones(table, split[index], wall, home)
            zones = list(dict.fromkeys(of_days))
            zone_of_row = np.array([zones.index(zone) for zone in of_days])[split.pop(index).day_of_row]
        for number, zone in enumerate(zones):
            if (is_real := _is_real(wall) & (zone_of_row == number)).any():
                cell = table.cell(names[0], int(is_real.argmax()))
                examples.setdefault("none" if zone is None else "UTC" if zone == UTC else "other", cell)
        starts = columns[0] if columns else None
        if starts is not None and len(names) > 1 and len(sources[0]) > 1 and names[0] == sources[0][0]:
            # The day is added on the wall clock, since a night in which the clocks change is not 24 hours.
            is_overnight = _in_utc_by_row(wall, zones, zone_of_row, starts, []) < starts
            if (is_overnight := is_overnight & (wall != _UNREADABLE)).any():
                wall = wall + is_overnight * (24 * HOUR)
                table.notes.append(f"where {names[1]!r} is before {sources[0][1]!r}, it is on the next day")
        columns.append(_in_utc_by_row(wall, zones, zone_of_row, starts, table.notes))
    if "none" in examples and "other" in examples:
        raise InputError(
            f"{table.path}: {examples['other']} has a time zone, but {examples['none']} has none; "
            'set time_zone to that of the latter, such as "UTC" or "Europe/Berlin"'
        )
    if home or {"none", "UTC"} <= set(examples):
        table.reading.clock = local_clock(time_zone or "UTC")
    else:
        table.reading.clock = "as written, with no time zone" if "none" in examples else "UTC"
    return [np.where(column == _UNREADABLE, np.nan, column / MILLION) for column in columns]
