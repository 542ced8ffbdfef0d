"""Makes clean intervals of those that a format has read. Every record that is changed or left out is counted
in a note.
"""

import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedsim.clock import DAY, SECOND, format_seconds
from fedsim.errors import InputError
from fedsim.io.reading import Reading
from fedsim.scenario.units import TEN_YEARS
from fedsim.text import counted, near_twins
from fedsim.world.traces.intervals import MICROSECOND, Intervals, Ints, Rows

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
MAX_SPAN_DAYS = TEN_YEARS // DAY
_DAY = DAY // SECOND
_STRAYS = ((300, 0.25), (30, 0.01))
"""Times that lie so many days apart from the rest are strays, if they are at most such a share of all."""


@dataclass(frozen=True)
class Recording:
    intervals: Intervals
    """One loop, as a run replays it."""
    reading: Reading
    origin: float | None = None
    """Time 0 in seconds since 1970, where the trace has dates."""
    intervals_read: int = 0
    median_read: float = 0.0
    """The number and the median seconds of the intervals before any were joined or left out."""
    has_periods: bool = False
    """Whether the file says after how long it repeats."""
    applied: frozenset[str] = frozenset()
    span: int | None = None
    """Where the loop is longer than the recording: the moment at which the recording ends."""
    utc_offset: float = 0.0
    """By how many seconds the clock of `time_zone` is ahead at time 0."""

    @property
    def notes(self) -> list[str]:
        return self.reading.notes

    @property
    def recorded(self) -> Intervals:
        return self.intervals if self.span is None else self.intervals.cut_at(self.span)

    @property
    def local_origin(self) -> float | None:
        """What the clock shows at time 0, in seconds since 1970."""
        return None if self.origin is None else self.origin + self.utc_offset


@dataclass
class Draft:
    """A trace while it is read. Times are seconds, and rows index `names`, which may repeat."""

    reading: Reading
    names: list[str] = field(default_factory=list)
    dated: bool = False
    span: tuple[float, float] | None = None
    """The first and the last moment on record, where intervals alone do not show them."""
    applied: set[str] = field(default_factory=set)
    """The keys that had a say, of those that only some formats use."""

    @property
    def path(self) -> Path:
        return self.reading.path

    @property
    def notes(self) -> list[str]:
        return self.reading.notes

    def note(self, count: int | np.integer, thing: str, sentence: str) -> None:
        if count:
            self.notes.append(sentence.replace("{}", counted(int(count), thing), 1))

    def note_unreadable(self, count: int, total: int, example: str) -> None:
        if 2 * count > total:
            raise InputError(f"{self.path}: most records cannot be read, such as {example}")
        self.note(count, "unreadable record", "left out {}, such as " + example)


def in_step(*columns: Floats) -> Flags:
    """False for the records that have a time far from all the others, as a clock that was not set gives."""

    def days(column: Floats) -> NDArray[np.int32]:
        return np.clip(column // _DAY + 10**5, 0, 2 * 10**5).astype(np.int32)

    counts = sum(np.bincount(days(column), minlength=2 * 10**5 + 1) for column in columns)
    used = np.flatnonzero(counts)
    low = 0
    high = 2 * 10**5
    for gap, share in _STRAYS if len(used) else ():
        clusters = np.split(used, np.flatnonzero(np.diff(used) > gap) + 1)
        main = max(clusters, key=lambda cluster: np.take(counts, cluster).sum())
        if np.take(counts, main).sum() >= (1 - share) * np.take(counts, used).sum():
            used = main
            low = main[0]
            high = main[-1]
    first = (low - 10**5) * _DAY
    last = (high + 1 - 10**5) * _DAY
    return np.logical_and.reduce([(column >= first) & (column < last) for column in columns])


def _check_century(draft: Draft, times: Floats) -> None:
    if draft.dated and len(times) and (np.abs(times[:: len(times) // 1000 + 1]) > 10**5 * _DAY).all():
        raise InputError(
            f"{draft.path}: its dates lie centuries from now; check their years, or set time_unit"
        )


def keep_in_step(draft: Draft, times: Floats) -> Flags | slice:
    """The events that are no strays. Their first and last times become the draft's span."""
    _check_century(draft, times)
    keep = in_step(times)
    if not keep.any():
        raise InputError("; ".join([f"{draft.path}: has no usable events", *draft.notes]))
    draft.note((~keep).sum(), "event", "left out {} with a time far from all the others")
    draft.span = (float(times.min(where=keep, initial=np.inf)), float(times.max(where=keep, initial=-np.inf)))
    return slice(None) if keep.all() else keep


def _nanoseconds(seconds: Floats, origin: float) -> Ints:
    ticks = np.rint(np.maximum(seconds - origin, 0) * (SECOND // MICROSECOND)).astype(np.int64)
    ticks *= MICROSECOND
    return ticks


def distinct_names(spellings: list[str]) -> tuple[list[str], NDArray[np.int32]]:
    """Sorted, so that the file's order decides nothing. Names that look the same are one device."""
    keys = [unicodedata.normalize("NFC", name).replace("\xa0", " ") for name in spellings]
    spelling = dict(zip(keys, spellings, strict=True))
    numbers = {key: number for number, key in enumerate(sorted(spelling, key=lambda key: (len(key), key)))}
    names = [spelling[key].encode(errors="replace").decode() for key in numbers]
    return names, np.array([numbers[key] for key in keys], np.int32)


def from_intervals(
    draft: Draft, rows: Rows, starts: Floats, ends: Floats, periods: Floats | None = None
) -> Recording:
    """An infinite end is the end of the trace. `periods` go with the draft's names, and may be NaN."""
    count = len(rows)
    never = InputError(f"{draft.path}: no device is ever available")
    is_open = np.isposinf(ends)
    if count and is_open.all():
        raise InputError(f"{draft.path}: no interval has an end")
    ends = np.where(is_open, starts, ends) if is_open.any() else ends
    with np.errstate(all="ignore"):
        median = float(np.median(ends - starts)) if count else 0.0
    empty = (ends == starts) & ~is_open
    backwards = ends < starts
    keep = ~empty
    if draft.span is None:
        _check_century(draft, starts)
        keep &= in_step(starts, ends)
    draft.note((~keep & ~empty).sum(), "interval", "left out {} with a time far from all the others")
    draft.note((backwards & keep).sum(), "interval", "left out {} with the end before the start")
    draft.note(empty.sum(), "interval", "left out {} of no length")
    if not (keep := keep & ~backwards).all():
        rows = rows[keep]
        starts = starts[keep]
        ends = ends[keep]
        is_open = is_open[keep]
    if not len(rows):
        raise InputError("; ".join([str(never), *draft.notes]))
    first, last = draft.span or (float(starts.min()), float(ends.max()))
    origin = first if draft.dated else 0.0
    if periods is not None:
        periods = np.where(periods >= 1e-6, periods, last - origin)
    if max(last - origin, 0 if periods is None else periods.max()) > MAX_SPAN_DAYS * _DAY:
        raise InputError(f"{draft.path}: spans more than ten years; check the times, or set time_unit")
    draft.note(is_open.sum(), "interval", "{} had no end: taken as lasting until the end of the trace")
    if is_open.any():
        latest = np.full(len(draft.names), -np.inf)
        np.maximum.at(latest, rows, starts)
        overtaken = (starts[is_open] < latest[rows[is_open]]).sum()
        draft.note(
            overtaken, "interval", "{} without an end hid later ones of the same device; check the file"
        )
    ends[is_open] = last
    draft.note((starts < origin).sum(), "interval", "cut {} at time 0")
    if periods is not None:
        draft.note((ends - origin > periods[rows]).sum(), "interval", "cut {} at the device's period")
        ends = np.minimum(ends, origin + periods[rows])
    if first - origin > max(_DAY, (last - origin) / 10):
        draft.notes.append(f"no device is available in the first {format_seconds(first)} of each loop")
    start_ticks = _nanoseconds(starts, origin)
    end_ticks = _nanoseconds(ends, origin)
    del starts, ends
    if not (usable := int((end_ticks > start_ticks).sum())):
        raise never
    names, renumbered = distinct_names(draft.names)
    draft.notes.extend(near_twins(names, "devices"))
    trace = Intervals.joined(names, renumbered[rows], start_ticks, end_ticks)
    lengths = np.full(len(renumbered), last - origin) if periods is None else periods
    loops = np.zeros(len(names), np.int64)
    np.maximum.at(loops, renumbered, np.maximum(_nanoseconds(lengths, 0), 1))
    np.maximum.at(loops, trace.rows, trace.ends)
    trace = trace.looping_on(loops if periods is not None else loops.max(keepdims=True))
    draft.note(usable - len(trace.rows), "interval", "joined {} to another that touched or overlapped")
    draft.note((trace.shares() == 0).sum(), "device", "kept {} with no available time")
    return Recording(
        trace,
        draft.reading,
        origin=origin if draft.dated else None,
        intervals_read=count,
        median_read=median,
        has_periods=periods is not None,
        applied=frozenset(draft.applied),
    )
