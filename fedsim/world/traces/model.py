"""A small model of a trace, which holds no device's id or intervals.

Devices fall into groups by how much they are available. In each group a device is off, in a brief
interval or in a long one, and moves between these at rates that depend on the hour of the day.
"""

from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedsim.clock import HOUR, MINUTE
from fedsim.draws import Draws
from fedsim.errors import InputError
from fedsim.scenario.files import read_toml
from fedsim.scenario.tables import Share, Table, validate
from fedsim.world.traces.intervals import MICROSECOND, Intervals, Ints, time_by_hour, time_of_day

Floats = NDArray[np.float64]
BRIEF = 20 * MINUTE
GROUPS = 4
SMALLEST_GROUP = 20
TOP_RATE = 3600.0
WARM_UP_DAYS = 3
DAYS = 7
MOST_DEVICES = 10_000
MOST_INTERVALS = 1_000_000
Rate = Annotated[float, Field(ge=0, le=TOP_RATE)]
Hourly = Annotated[list[Rate], Field(min_length=24, max_length=24)]


class Group(Table):
    share: Share = Field(gt=0, description="The group's part of the devices.")
    available: Share = Field(description="The part of the time for which they are available.")
    brief_starts: Rate = Field(description="Brief intervals that begin, per hour of being off.")
    brief_ends: Rate = Field(description="Brief intervals that end, per hour of being in one.")
    long_starts: Hourly = Field(description="The same for long intervals, for each hour of the day.")
    long_ends: Hourly = Field(description="The same for long intervals, for each hour of the day.")


class TraceModel(Table):
    format: Literal[1] = 1
    groups: list[Group] = Field(min_length=1, max_length=20)


def _rounded(values: Floats) -> list[float]:
    return [float(f"{value:.3g}") for value in values]


def _rates(events: Floats, hours: Floats) -> list[float]:
    return _rounded(np.minimum(events / np.maximum(hours, 1e-9), TOP_RATE))


def _fit_group(trace: Intervals, members: Ints, lead: int) -> Group:
    own = np.isin(trace.rows, members)
    starts = trace.starts[own] + lead
    ends = trace.ends[own] + lead
    periods = trace.periods[members]
    began = starts > lead  # the trace's own edges are no events
    ended = ends < trace.periods[trace.rows[own]] + lead
    brief = ends - starts < BRIEF
    in_brief = time_by_hour(starts[brief], ends[brief])
    in_long = time_by_hour(starts[~brief], ends[~brief])
    off = time_by_hour(np.full_like(periods, lead), periods + lead) - in_brief - in_long

    def by_hour(times: Ints) -> Floats:
        return np.bincount(times // HOUR % 24, minlength=24).astype(float)

    share, available = _rounded(np.array([len(members) / len(trace.names), trace.shares()[members].mean()]))
    brief_starts, brief_ends = _rates(np.full(2, brief.sum()), np.array([off.sum(), in_brief.sum()]))
    return Group(
        share=share,
        available=available,
        brief_starts=brief_starts,
        brief_ends=brief_ends,
        long_starts=_rates(by_hour(starts[~brief & began]), off),
        long_ends=_rates(by_hour(ends[~brief & ended]), in_long),
    )


def fit_model(trace: Intervals, origin: float | None = None) -> TraceModel:
    """`origin` is what the clock shows at the trace's time 0. The model's own time 0 is midnight."""
    ranked = np.argsort(trace.shares(), kind="stable")
    groups = np.array_split(ranked, min(GROUPS, max(len(ranked) // SMALLEST_GROUP, 1)))
    return TraceModel(groups=[_fit_group(trace, members, time_of_day(origin)) for members in groups])


def format_model(model: TraceModel) -> str:
    lines = [
        "# A model of availability from `fedsim trace fit`. Rates are per hour.",
        f"format = {model.format}",
    ]
    for group in model.groups:
        lines += ["", "[[groups]]", *(f"{key} = {value}" for key, value in group)]
    return "\n".join(lines) + "\n"


def read_model(path: Path) -> TraceModel:
    return validate(TraceModel, read_toml(path), str(path), path.parent)


def _next_event(rates: list[float], now: Floats, random: np.random.Generator) -> Floats:
    """In hours, by inverting the integral of the rate."""
    hours = np.arange(24 * (WARM_UP_DAYS + DAYS) + 1)
    integral = np.r_[0, np.cumsum(np.tile(rates, WARM_UP_DAYS + DAYS) + 1e-9)]
    return np.interp(np.interp(now, hours, integral) + random.exponential(size=len(now)), integral, hours)


def _draw_group(group: Group, count: int, random: np.random.Generator) -> list[tuple[Ints, Floats, Floats]]:
    horizon = 24 * (WARM_UP_DAYS + DAYS)
    rows = np.arange(count)
    intervals = []
    starts = np.zeros(count)
    ends = np.where(random.random(count) < group.available, _next_event(group.long_ends, starts, random), 0)
    while len(rows):
        intervals.append((rows, starts, ends))
        rows = rows[ends < horizon]
        now = ends[ends < horizon]
        long, brief = (
            _next_event(rates, now, random) for rates in (group.long_starts, [group.brief_starts] * 24)
        )
        starts = np.minimum(long, brief)
        is_long = long < brief
        long, brief = (
            _next_event(rates, starts, random) for rates in (group.long_ends, [group.brief_ends] * 24)
        )
        ends = np.where(is_long, long, brief)
    return intervals


def synthesise(model: TraceModel) -> Intervals:
    """A week of made-up devices. They depend on the model alone, as a recorded trace does on its file."""
    busiest = max(
        min(group.brief_starts, group.brief_ends) + np.minimum(group.long_starts, group.long_ends).mean()
        for group in model.groups
    )
    if busiest > 120:
        raise InputError("the model's devices come and go more than 120 times an hour; use the trace itself")
    devices = min(MOST_DEVICES, MOST_INTERVALS / (1 + busiest * 24 * DAYS))
    total = sum(group.share for group in model.groups)
    first = 0
    parts = []
    for index, group in enumerate(model.groups):
        count = max(round(devices * group.share / total), 1)
        intervals = _draw_group(group, count, Draws(0, "trace model").generator(index))
        parts += [(rows + first, starts, ends) for rows, starts, ends in intervals]
        first += count
    rows, *hours = map(np.concatenate, zip(*parts, strict=True))
    starts, ends = (
        np.rint(np.maximum(each - 24 * WARM_UP_DAYS, 0) * (HOUR // MICROSECOND)).astype(np.int64)
        * MICROSECOND
        for each in hours
    )
    if not (ends > starts).any():
        raise InputError("the model's devices are never available")
    trace = Intervals.joined([f"model-{row}" for row in range(first)], rows, starts, ends)
    return trace.looping_on(np.array([24 * DAYS * HOUR]))
