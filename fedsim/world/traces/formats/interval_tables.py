"""Tables with an interval in each row: a start, and an end or a duration.

A row counts as available time only if no other column could say that it is not.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedsim.clock import DAY, SECOND
from fedsim.io.names import plain_name
from fedsim.io.times import TimeSource, read_durations
from fedsim.scenario.units import TIME
from fedsim.world.column_units import unit_in_name, unit_text
from fedsim.world.traces import signals
from fedsim.world.traces.cleaning import MAX_SPAN_DAYS, Flags, Floats, Recording, from_intervals, in_step
from fedsim.world.traces.device_column import find_device
from fedsim.world.traces.intervals import Rows
from fedsim.world.traces.source import Source
from fedsim.world.traces.states import OFF
from fedsim.world.traces.trace_table import TraceTable

_STILL_OPEN = ("infinity", "inf", "open", "ongoing", "active", "now", "present", "0000-00-00 00:00:00")
_DAY = DAY // SECOND


def matches(source: Source) -> bool:
    table = source.table
    mapped = {role for role, column in table.given.items() if column}
    if "time" in mapped and not mapped & {"start", "end", "duration"}:
        return False
    return table.has("start") and (table.has("end") or table.has("duration"))


def _says_open(table: TraceTable, source: TimeSource, values: Floats) -> Flags:
    """Where an end or a duration is missing, as that of a session that is still open is."""
    if not (unread := np.isnan(values)).any():
        return unread
    column = source if isinstance(source, str) else source[-1]
    words = pc.is_in(pc.ascii_lower(table.cells.text(column)), pa.array(_STILL_OPEN)).to_numpy()
    return unread & (words | table.cells.missing(column))


def _stands_for_never(starts: Floats, ends: Floats) -> Flags:
    """Databases write an open end as 9999-12-31 or another far new year, as the largest time, or as 0."""
    usual = starts[np.isfinite(starts)][:: len(starts) // 10_000 + 1]
    is_far = ends > (np.median(usual) if len(usual) else np.inf) + MAX_SPAN_DAYS * _DAY
    far = np.minimum(ends[is_far], 1e12)
    years = (far + 2 * _DAY).astype("datetime64[s]").astype("datetime64[Y]")
    is_new_year = np.abs(far - years.astype("datetime64[s]").astype(float)) <= 2 * _DAY
    is_far[is_far] = is_new_year | (far > 2e11) | np.isin(far, (2**31 - 1, 2**32 - 1, 9_999_999_999))
    return is_far | ((ends <= 0) & (ends >= -1))


def _duration_unit(table: TraceTable, start: TimeSource, duration: str) -> float | None:
    if table.settings.duration_unit:
        return TIME.units[table.settings.duration_unit] / SECOND
    if named := unit_in_name(duration, TIME):
        return named[1] / SECOND
    unit = table.unit([start, duration] if isinstance(start, str) else [duration])
    is_number = table.cells.mostly(duration, r"^[-+\d.,e ]+$")
    if unit is None and is_number and table.cells.reading.time_unit not in (None, 1):
        own = table.cells.reading.units[str(start)]
        raise table.question(
            f"{start!r} counts {own} since 1970, but {duration!r} names no unit; "
            f'set duration_unit, such as to "{own}" or "s"'
        )
    return unit


def _ask_about_durations(table: TraceTable, starts: Floats, ends: Floats) -> None:
    """Durations beside the ends are left only if they say the same, in some unit."""
    for column in () if {"end", "duration"} & set(table.given) else table.named("duration"):
        numbers = table.cells.numbers(column)
        both = np.isfinite(numbers + starts + ends)
        lengths = (ends - starts)[both]
        units = (length / SECOND for length in TIME.units.values())
        agree = (np.abs(numbers[both] * unit - lengths) <= min(unit, 1800) + 60 for unit in units)
        if both.any() and not any(rows.mean() > 0.5 for rows in agree):
            end = table.cells.reading.columns["end"]
            raise table.question(
                f"{end!r} and {column!r} disagree on when intervals end; say which counts, as in "
                f'columns = {{ end = "{end}" }} or columns = {{ duration = "{column}" }}'
            )


def _bounds(
    table: TraceTable, start: TimeSource, end: TimeSource, is_duration: bool
) -> tuple[Floats, Floats]:
    """An open end is infinite, and an unreadable one is NaN."""
    if is_duration:
        assert isinstance(end, str)
        (starts,) = table.times(start)
        lengths = read_durations(table.cells, end, _duration_unit(table, start, end))
        return starts, np.where(_says_open(table, end, lengths), np.inf, starts + lengths)
    starts, ends = table.times(start, end)
    ends[_says_open(table, end, ends)] = np.inf
    if table.draft.dated:
        ends[_stands_for_never(starts, ends)] = np.inf
    _ask_about_durations(table, starts, ends)
    return starts, ends


def _periods(table: TraceTable, rows: Rows, starts: Floats) -> Floats | None:
    """Of each row."""
    if (column := table.find("period")) is None:
        return None
    unit = table.unit([column]) or 1
    table.cells.reading.units[column] = unit_text(TIME, round(unit * SECOND))
    periods = table.cells.numbers(column) * unit
    if np.isnan(periods).all():
        return None
    longest = np.full(len(table.draft.names), np.nan)
    np.fmax.at(longest, rows, periods)
    origin = np.fmin.reduce(starts) if table.draft.dated else 0
    is_odd = (periods < longest[rows]).any() or (starts - origin >= periods).mean() > 0.25
    if is_odd and "period" not in table.given:
        raise table.question(
            f"column {column!r} does not look like the length of each device's loop; "
            f'say columns = {{ period = "" }} to leave it, or period = "{column}" to use it'
        )
    return periods


def _state_column(table: TraceTable, rows: Rows) -> str | None:
    """Only the user can say whether `status` is the state during an interval, or the session's state now."""
    if "available" in table.given:
        return table.find("available")
    weak = [name for name in table.candidates("available", weak=True) if table.holds_states(name, 0.9)]
    for column in table.candidates("available") + weak:
        if not table.is_fixed_by(column, rows) or (table.states(column) == OFF).any():
            raise table.question(
                f"column {column!r} may say that a device is off in some intervals; say columns = "
                f'{{ available = "{column}" }} to keep only those that are on, or available = "" to keep all'
            )
    return None


def _groups(table: TraceTable, signal: str, value: str | None) -> tuple[list[Flags], list[Flags]]:
    """The intervals in which a term is met, and those outside which one is: `screen` lists times of use."""
    inside = []
    outside = []
    for term, own in signals.terms_in_rows(table, signal):
        if value:
            inside.append(term.judge(table, value, own) == 1)
        elif term.verdicts(["on"], table)[0] == 1:
            inside.append(own)
        else:
            outside.append(own)
    return inside, outside


def _closed_elsewhere(rows: Rows, starts: Floats, ends: Floats) -> Flags:
    """Marks the open intervals that another row of the same device and start gives an end."""
    is_open = np.isposinf(ends)
    if is_open.any():
        rivals = ~is_open & np.isin(starts, starts[is_open])
        is_open[is_open] = np.isin((rows + 1j * starts)[is_open], (rows + 1j * starts)[rivals])
    return is_open


def read(source: Source) -> Recording:
    table = source.table
    draft = table.draft
    draft.reading.form = "a table of intervals"
    start = table.find_time("start")
    is_duration = not table.has("end") or bool(table.given.get("duration") and "end" not in table.given)
    end = table.find("duration") if is_duration else table.find_time("end")
    if start is None or end is None:
        raise table.lacks_columns()
    signal = signals.signal_name_column(table)
    rows = table.devices(find_device(table, table.candidates("period") + signals.signal_columns(table)))
    state = _state_column(table, rows)
    starts, ends = _bounds(table, start, end, is_duration)
    table.ask_about_days("start", starts, ends)
    periods = _periods(table, rows, starts)
    inside, outside = _groups(table, signal, state) if signal else ([], [])
    verdicts = []
    if not signal:
        signals.ask_about_signal_names(table, rows)
        verdicts = signals.verdicts_in_columns(table) + ([table.states(state, starts)] if state else [])
    if verdicts or inside or outside:
        times = list(map(plain_name, table.candidates("time")))
        table.roles.ask_about("time", times, "the signals may be those of that moment")
    keep, rows = table.usable(rows, {start: ~np.isfinite(starts), end: np.isnan(ends)})
    starts = starts[keep]
    ends = ends[keep]
    if periods is not None:
        of_rows = periods[keep]
        periods = np.full(len(draft.names), np.nan)
        np.fmax.at(periods, rows, of_rows)
    if verdicts or inside or outside:  # the rows that do not count still show how long the log is
        known = np.r_[starts, ends[np.isfinite(ends)]]
        known = known[in_step(known)]
        draft.span = (float(known.min()), float(known.max()))
        starts = np.clip(starts, *draft.span)
        ends = np.clip(ends, starts, draft.span[1])
    if inside or outside:
        rows, starts, ends = signals.overlap(
            rows, starts, ends, [group[keep] for group in inside], [group[keep] for group in outside]
        )
    else:
        repeated = _closed_elsewhere(rows, starts, ends)
        draft.note(repeated.sum(), "open interval", "left out {} that another row ends")
        counts = np.logical_and.reduce([~repeated, *(verdict[keep] == 1 for verdict in verdicts)])
        if not counts.all():
            rows = rows[counts]
            starts = starts[counts]
            ends = ends[counts]
    return from_intervals(draft, rows, starts, ends, periods)
