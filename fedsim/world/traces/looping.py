"""Makes the loop that a run replays from a recording: joins short gaps, and chooses the period.

Time 0 stays the first moment. Unless `period` says otherwise, a dated trace of more than a day has the same
hour of the day at the same place in every loop.
"""

from dataclasses import replace
from datetime import datetime

from fedsim.clock import DAY, SECOND, format_seconds
from fedsim.errors import InputError
from fedsim.io.zones import zone_named
from fedsim.scenario.world.population import Trace
from fedsim.text import counted
from fedsim.world.traces.cleaning import Recording


def _length(nanoseconds: int) -> str:
    return format_seconds(nanoseconds / SECOND)


def _utc_offset(origin: float | None, time_zone: str | None) -> float:
    if origin is None or time_zone is None or not 0 < origin < 1e11:
        return 0
    offset = datetime.fromtimestamp(origin, zone_named(time_zone)).utcoffset()
    return offset.total_seconds() if offset else 0


def looped(recording: Recording, settings: Trace) -> Recording:
    trace = recording.intervals
    notes = recording.notes
    span = trace.period
    if settings.join_gaps:
        trace = trace.with_gaps_joined(settings.join_gaps)
        gaps = counted(len(recording.intervals.rows) - len(trace.rows), "gap")
        notes.append(f"joined {gaps} of up to {_length(settings.join_gaps)}")
    is_daily = recording.origin is not None and not recording.has_periods and span > DAY
    if isinstance(settings.period, int):
        if settings.period <= trace.starts.min():
            raise InputError(f"{settings.path}: no device is available within the period; set a longer one")
        trace = trace.cut_at(settings.period)
        difference = _length(abs(trace.period - span))
        if trace.period < span:
            notes.append(f"left out the last {difference}, which lie after the period")
        elif trace.period > span:
            notes.append(f"no device is available in the last {difference} of each loop")
    elif settings.period == "auto" and is_daily and span % DAY:
        trace = trace.filled_to_whole_days()
        notes.append(
            f"loops after {trace.period // DAY} whole days; the last {_length(trace.period - span)} "
            "repeat the same hours of the day before"
        )
    return replace(
        recording,
        intervals=trace,
        span=span if span < trace.period else None,
        utc_offset=_utc_offset(recording.origin, settings.time_zone),
    )
