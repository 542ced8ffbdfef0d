"""Reads recordings of links: Mahimahi's, the HSDPA logs, Pensieve's, and tables of times and rates.

Rates of different devices or directions never share a trace, and a pause in a recording is not link time.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsim.clock import DAY, SECOND, format_seconds
from fedsim.errors import InputError
from fedsim.io.files import open_input
from fedsim.io.names import listed, plain_name
from fedsim.io.reading import Reading
from fedsim.io.roles import Roles
from fedsim.io.tables import UserTable, parse_table
from fedsim.io.times import TimeSource, holds_dates, read_times
from fedsim.scenario.units import RATE, TIME
from fedsim.scenario.world.measurements import TracedLink
from fedsim.text import counted, near_twins
from fedsim.world.column_units import (
    DIRECTIONS,
    direction_of,
    is_link_rate,
    is_named,
    other_rates,
    quantities_in,
    unit_in_name,
    unit_named,
    unit_text,
)
from fedsim.world.network.link_traces import Floats, LinkTrace

MAX_LINK_LOG_BYTES = 5 * 10**7
MILLISECOND = SECOND // 1000
MAHIMAHI_PACKET = 1500
_TIMES = ("time", "timestamp", "time_stamp", "datetime", "date_time", "date")
_WEAK_TIMES = ("t", "ts", "seconds", "elapsed")
_OWNERS = ("device", "client", "user", "node", "phone", "host", "ue", "sensor", "probe")
_DEVICES = (
    "imei",
    *(owner + end for owner in _OWNERS for end in ("", "_id", "id", "_name", "name", "_uuid")),
)
_GROUPS = ("id", "name", "serial", "mac", "imsi", "sim", "interface", "trace", "trace_id", "run", "run_id")
_HEADER_WORDS = {
    *_TIMES,
    *_WEAK_TIMES,
    "throughput",
    "bandwidth",
    "rate",
    "bitrate",
    "speed",
    "mbps",
    "kbps",
    "bw",
}.union(*DIRECTIONS.values())
Stretches = tuple[Floats, Floats]
"""Their lengths in nanoseconds, and their bytes."""


@dataclass(frozen=True)
class LinkLog:
    traces: dict[str, LinkTrace]
    """By device; under "" where the file names none."""
    reading: Reading


def _readable(table: UserTable, columns: dict[str, Floats], rows: NDArray[np.intp]) -> NDArray[np.intp]:
    """Those of the rows in which no column is negative or unreadable."""
    good = np.logical_and.reduce([values[rows] >= 0 for values in columns.values()])
    if not good.all():
        row = rows[good.argmin()]
        example = table.cell(next(name for name, values in columns.items() if not values[row] >= 0), row)
        if 2 * good.sum() <= len(good):
            raise InputError(f"{table.path}: most rows cannot be read, such as {example}")
        table.notes.append(f"left out {counted(int((~good).sum()), 'unreadable row')}, such as {example}")
    return rows[good]


def _whole_numbers(roles: Roles, **names: str) -> list[Floats]:
    columns = {roles.take(role, name): roles.table.numbers(name) for role, name in names.items()}
    rows = _readable(roles.table, columns, np.arange(len(roles.table)))
    return [values[rows] for values in columns.values()]


def _mahimahi(roles: Roles) -> Stretches:
    """Each packet crosses in the millisecond that ends at its time."""
    table = roles.table
    (name,) = table.columns
    (times,) = _whole_numbers(roles, time=name)
    if (np.diff(times) < 0).any() or (times % 1).any() or is_link_rate(name):
        raise InputError(
            f"{table.path}: a file of one column must be a Mahimahi trace, of whole milliseconds that never "
            "fall; a log of throughput needs a column of times too"
        )
    table.reading.form = f"a Mahimahi trace, of {MAHIMAHI_PACKET:,} bytes a line"
    table.reading.units["time"] = "ms"
    moments, packets = np.unique(np.maximum(times, 1), return_counts=True)
    lengths = np.c_[np.diff(moments, prepend=0) - 1, np.ones(len(moments))] * MILLISECOND
    return lengths.ravel(), np.c_[np.zeros(len(moments)), packets * MAHIMAHI_PACKET].ravel()


def _is_hsdpa(table: UserTable) -> bool:
    """Six columns, of which the last is the step of the second."""
    if len(table.columns) != 6 or table.has_header:
        return False
    lengths = table.numbers("6")[1:]
    return 2 * np.isclose(np.abs(np.diff(table.numbers("2"))), lengths, rtol=0.5).sum() >= len(lengths)


def _hsdpa(roles: Roles) -> Stretches:
    sizes, lengths = _whole_numbers(roles, size="5", duration="6")
    roles.table.reading.form = "an HSDPA log"
    roles.table.reading.units |= {"size": "B", "duration": "ms"}
    return lengths * MILLISECOND, sizes


def _rate_column(roles: Roles, settings: TracedLink, direction: str) -> str | None:
    if direction in settings.columns:
        return roles.choose(direction, [])
    rates = [name for name in roles.free() if is_link_rate(name)]
    found = [name for name in rates if direction_of(name) == direction or not direction]
    others = other_rates(roles.free(), direction)
    if found:  # `tx` and `rx` mean a direction only to whoever knows which end wrote the log
        found += [name for name in others if {"tx", "rx"} & set(plain_name(name).split("_"))]
    elif found := [name for name in rates if not direction_of(name)]:
        found += [name for name in others if name not in found]
    return roles.choose("rate", found)


def _time_and_rate(roles: Roles, settings: TracedLink, direction: str) -> tuple[TimeSource, str]:
    table = roles.table
    time = roles.find_time("time", _TIMES, _WEAK_TIMES)
    rate = _rate_column(roles, settings, direction)
    if len(table.columns) == 2 and not (time or rate):
        rising = [n for n in roles.free() if holds_dates(table, n) or (np.diff(table.numbers(n)) > 0).all()]
        time = roles.choose("time", rising if table.has_header else ["1"])
    if len(table.columns) == 2 and (time or rate):
        time = time or roles.choose("time", roles.free())
        rate = rate or roles.choose("rate", roles.free())
    if time is None or rate is None:
        role = "time" if time is None else "rate"
        raise InputError(
            f"{table.path}: expected a Mahimahi trace, a six-column HSDPA log, or the columns time and "
            f"throughput, but found no {direction + ' ' if direction and time else ''}{role} among "
            f'{listed(table.columns)}; name its column, as in columns = {{ {role} = "NAME" }}'
        )
    if direction and direction_of(rate) not in ("", direction):
        table.notes.append(f"{rate!r} serves as the {direction}, although its name says otherwise")
    return time, rate


def _rates(roles: Roles, name: str, unit: str | None) -> Floats:
    """In bytes per second."""
    table = roles.table
    for column in roles.candidates(("unit", "units")):  # it reads as if each cell ended with its unit
        if any(unit_named(text, RATE) for text in pc.unique(table.text(column))[:100].to_pylist()):
            units = table.text(roles.take("unit", column))
            table.columns[name] = pc.binary_join_element_wise(table.text(name), units, " ")
    if in_cells := quantities_in(table, name, RATE):
        table.reading.units[name] = "as in each row"
        return in_cells[1]
    named = unit_in_name(name if table.has_header else "Mbit/s", RATE)
    found = unit_in_name(unit, RATE) if unit else named
    if found is None:
        problem = f"{unit!r} is not a unit of data rate" if unit else f"column {name!r} names no clear unit"
        raise InputError(f'{table.path}: {problem}; give unit = "Mbit/s", or another, beside the trace')
    if table.has_header and named and named != found:
        table.notes.append(f"unit = {unit!r} overrides the unit in the name {name!r}")
    table.reading.units[name] = unit_text(*found)
    return table.numbers(name) * found[1]


def _rows_of_direction(roles: Roles, direction: str) -> NDArray[np.intp]:
    """Where a column says which way each row's rate goes."""
    table = roles.table

    def directions(column: str) -> NDArray[np.str_]:
        texts, indices = table.categories(column)
        return np.array([direction_of(text) for text in texts])[indices]

    named = roles.candidates(("direction", "dir", "link", "type", "metric"))
    column = roles.choose("direction", [name for name in named if (directions(name) != "").any()])
    if column is None:
        roles.ask_about("direction", ("direction", "dir"), "may tell the uplink's rows from the downlink's")
        return np.arange(len(table))
    ways = directions(column)
    present = set(ways) - {""}
    rows = np.flatnonzero(ways == (present.pop() if len(present) == 1 else direction or "either"))
    if not len(rows):
        raise InputError(
            f"{table.path}: column {column!r} should say uplink or downlink in each row, and the log must "
            'serve as one of these; or say columns = { direction = "" } to use all rows'
        )
    return rows


def _ask_about_devices(
    roles: Roles, devices: NDArray[np.int32], times: Floats, rows: NDArray[np.intp]
) -> None:
    """A column may name devices if its name suggests it, or if it tells apart rows of the same time."""
    table = roles.table
    moments = np.unique(times, return_inverse=True)[1]

    def distinct(groups: NDArray[np.int32]) -> int:
        return 1 + int(np.count_nonzero(np.diff(np.sort(moments * len(table) + groups))))

    repeats = len(rows) - distinct(devices)
    suggestive = [] if devices.any() else roles.candidates(_GROUPS)
    likely = []
    for name in roles.free() if repeats or suggestive else ():
        if roles.varies(name) and not (is_link_rate(name) or unit_in_name(name, RATE)):
            texts, groups = table.categories(name)
            separates = 4 * repeats >= len(rows) and 4 * (len(rows) - distinct(groups[rows])) <= repeats
            if 2 * len(texts) <= len(rows) and (separates or name in suggestive):
                likely.append(name)
    roles.ask("device", likely, "may tell several links apart")


def _pauses(steps: Floats, settings: TracedLink, is_dated: bool, has_header: bool) -> NDArray[np.bool_]:
    """A log of changes may hold a rate for long, but a log of regular samples has stopped."""
    if settings.max_gap is not None:
        return steps > settings.max_gap / SECOND
    usual = np.quantile(steps, 0.5, method="lower")
    if has_header and len(steps) >= 5 and (steps <= 3 * usual).mean() >= 0.8:
        return steps > max(20 * usual, 60)
    return is_dated & (steps > max(1000 * usual, 3600))


def _tabled(roles: Roles, settings: TracedLink, direction: str) -> dict[str, Stretches]:
    table = roles.table
    time, rate = _time_and_rate(roles, settings, direction)
    time_name = time if isinstance(time, str) else time[-1]
    rates = _rates(roles, rate, settings.unit)
    named = unit_named(settings.time_unit, TIME) if settings.time_unit else unit_in_name(time_name, TIME)
    unit = named[1] / SECOND if named else None
    (times,), is_dated = read_times(table, [time], unit, settings.day_first, settings.time_zone)
    times = times - np.min(times, initial=np.inf, where=~np.isnan(times))
    rows = _readable(table, {time_name: times, rate: rates}, _rows_of_direction(roles, direction))
    device = roles.find("device", _DEVICES)
    names, devices = table.categories(device) if device else ([""], np.zeros(len(table), np.int32))
    table.notes.extend(near_twins(names, "devices"))
    _ask_about_devices(roles, devices[rows], times[rows], rows)

    rows = rows[np.lexsort((times[rows], devices[rows]))]
    stretches = {}
    paused: list[float] = []
    repeats = 0
    for own in np.split(rows, np.flatnonzero(np.diff(devices[rows])) + 1):
        moments, moment_of_row = np.unique(times[own], return_inverse=True)
        means = np.bincount(moment_of_row, rates[own]) / np.bincount(moment_of_row)
        repeats += len(own) - len(moments)
        steps = np.diff(moments)
        is_pause = _pauses(steps, settings, is_dated, table.has_header) if len(steps) else steps > 0
        paused += steps[is_pause].tolist()
        usual = 1.0 if is_pause.all() else np.median(steps[~is_pause])
        steps = np.where(is_pause, usual, steps)
        if table.has_header:
            steps = np.r_[steps, usual]
        stretches[names[devices[own[0]]]] = (steps * SECOND, steps * means[len(means) - len(steps) :])

    whose = f" of {counted(len(stretches), 'device')}" if device else ""
    holds = "from its time until the next" if table.has_header else "up to its time, as in Pensieve's logs"
    table.reading.form = f"a log{whose} in which each rate holds {holds}"
    if repeats:
        table.notes.append(
            f"took the mean of rates with the same time, for {counted(repeats, 'further row')}"
        )
    if paused:
        longest = format_seconds(max(paused))
        table.notes.append(
            f"cut out {counted(len(paused), 'pause')} in the recording, of up to {longest}, "
            "and joined the parts back to back; max_gap sets how long a rate may hold"
        )
    return dict(sorted(stretches.items()))


def read_link_log(path: Path, settings: TracedLink | None = None, direction: str = "") -> LinkLog:
    """`direction` is "uplink" or "downlink", and chooses among a log's rates."""
    settings = settings or TracedLink(trace=[path])
    expected = _HEADER_WORDS.union(map(plain_name, settings.columns.values())) - {""}
    with open_input(path, MAX_LINK_LOG_BYTES) as file:
        table = parse_table(file, path, expected, settings.encoding)
    roles = Roles(table, settings.columns, is_named)
    with np.errstate(all="ignore"):
        if len(table.columns) == 1:
            stretches = {"": _mahimahi(roles)}
        elif not settings.columns and _is_hsdpa(table):
            stretches = {"": _hsdpa(roles)}
        else:
            stretches = _tabled(roles, settings, direction)
        for device, (lengths, sizes) in stretches.items():
            link = f"the link of {device[:60]!r}" if device else "the link"
            if not (1 <= sizes.sum() < 1e18 and lengths.sum() >= 1):
                raise InputError(f"{path}: {link} carries nothing, or more than any link can")
            if not lengths.sum() <= 366 * DAY:
                raise InputError(f"{path}: {link} spans more than a year; check its times and time_unit")
    return LinkLog({device: LinkTrace(*each) for device, each in stretches.items()}, table.reading)
