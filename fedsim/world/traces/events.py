"""Turns on and off events, and heartbeats, into intervals.

A state holds until the device's next event, or for `heartbeat_timeout`. Silence is never taken for
availability where the log looks like heartbeats and no timeout is given.
"""

from typing import Literal

import numpy as np

from fedsim.clock import SECOND, format_seconds
from fedsim.errors import InputError
from fedsim.scenario.world.population import Trace
from fedsim.text import counted
from fedsim.world.traces.cleaning import Draft, Flags, Floats, Recording, from_intervals, keep_in_step
from fedsim.world.traces.intervals import Rows

Wording = Literal["changes", "states", "values", "signals"]
"""What the log's words say of the time before a device's first off.

After "disconnected" it was on, "offline" leaves it open, and a 0 or an unmet signal says nothing.
"""
_LONG_SILENCE = 3
"""In usual gaps between heartbeats."""


def follows_own(rows: Rows) -> Flags:
    """For sorted rows: whether the record before is of the same device."""
    return np.r_[False, rows[1:] == rows[:-1]][: len(rows)]


def next_times(rows: Rows, times: Floats, last: float) -> Floats:
    """For sorted rows: the time of the device's next record, or `last`."""
    return np.where(np.roll(follows_own(rows), -1), np.roll(times, -1), last)


def _in_order(draft: Draft, rows: Rows, times: Floats, on: Flags) -> tuple[Rows, Floats, Flags]:
    order = np.argsort(rows, kind="stable")
    rows = rows[order]
    times = times[order]
    on = on[order]
    falls = (rows[1:] == rows[:-1]) & (times[1:] < times[:-1])
    if not falls.any():
        return rows, times, on
    unsorted = np.bincount(rows[1:][falls], minlength=len(draft.names)) > 0
    draft.note(unsorted.sum(), "device", "sorted the events of {}")
    order = np.lexsort((times, rows))
    rows = rows[order]
    times = times[order]
    on = on[order]
    # Where the file's order means nothing, an on and an off at one moment change nothing.
    firsts = np.flatnonzero(np.r_[True, (rows[1:] != rows[:-1]) | (times[1:] != times[:-1])])
    mixed = np.logical_or.reduceat(on, firsts) & ~np.logical_and.reduceat(on, firsts)
    keep = ~(np.repeat(mixed, np.diff(firsts, append=len(on))) & unsorted[rows])
    if not keep.any():
        raise InputError(f"{draft.path}: no device is ever available")
    return rows[keep], times[keep], on[keep]


def _timeout_question(draft: Draft, evidence: str) -> InputError:
    return InputError(
        f"{draft.path}: seems to hold heartbeats, since {evidence}; set heartbeat_timeout to how long a "
        'device counts as available after each, such as "10 min", or to "none" if it stays on until an off'
    )


def _ask_about_heartbeats(draft: Draft, rows: Rows, times: Floats, on: Flags, wording: Wording) -> None:
    repeats = np.flatnonzero(on[1:] & on[:-1] & (rows[1:] == rows[:-1]) & (times[1:] > times[:-1]))
    usual = float(np.median(times[repeats + 1] - times[repeats])) if len(repeats) else 0
    every = f" (a device usually reports every {format_seconds(usual)})" if usual else ""
    if on.all() and wording != "signals":
        raise _timeout_question(draft, f"no record says that a device is off{every}")
    if len(repeats) > 1 and 2 * len(repeats) >= on.sum():
        longest = float((next_times(rows, times, times.max()) - times)[on].max())
        if longest > _LONG_SILENCE * usual:
            silence = format_seconds(longest)
            raise _timeout_question(
                draft, f"devices repeat that they are on{every}, yet one is silent for {silence}"
            )


def _on_at_first(
    draft: Draft, rows: Rows, times: Floats, on: Flags, settings: Trace, wording: Wording
) -> Flags:
    """Marks each device's first event, if it is an off that ends a time of being on."""
    assert draft.span is not None
    first, last = draft.span
    same = follows_own(rows)
    late = ~same & ~on & (times > first)
    if wording == "signals":
        return np.zeros_like(late)
    draft.applied.add("on_before_first_off")
    was_on = settings.on_before_first_off
    if not late.any():
        return late
    if was_on is None:
        # Only samples repeat an off, and a sample says nothing of the time before it.
        repeats = same & ~on & ~np.roll(on, 1) & (times > np.roll(times, 1))
        is_sampled = 4 * repeats.sum() > (~on).sum()
        was_on = wording == "changes" and not is_sampled
        if wording == "states" and not is_sampled and times[late].max() - first > (last - first) / 100:
            name = draft.names[rows[late][times[late].argmax()]]
            raise InputError(
                f"{draft.path}: the first record of {counted(int(late.sum()), 'device')}, such as "
                f"{name[:60]!r}, is an off; set on_before_first_off to true if the log holds changes, so "
                "that such a device was on when the log began, or else to false"
            )
    state = "on" if was_on else "off"
    draft.note(
        late.sum(), "device", f"{{}} began with an off: taken as {state} before it (on_before_first_off)"
    )
    return late & was_on


def from_events(
    draft: Draft, rows: Rows, times: Floats, on: Flags, settings: Trace, wording: Wording
) -> Recording:
    """A device that is on after its last event stays on to the trace's end."""
    keep = keep_in_step(draft, times)
    rows, times, on = _in_order(draft, rows[keep], times[keep], on[keep])
    assert draft.span is not None
    first, last = draft.span
    timeout = settings.heartbeat_timeout
    draft.applied.add("heartbeat_timeout")
    if timeout is None:
        _ask_about_heartbeats(draft, rows, times, on, wording)
    if isinstance(timeout, int):
        draft.notes.append(
            f"a device is available for {format_seconds(timeout / SECOND)} after each heartbeat"
        )
        ends = np.minimum(next_times(rows, times, np.inf), times + timeout / SECOND)[on]
        draft.span = (first, float(ends.max(initial=last)))
        return from_intervals(draft, rows[on], times[on], ends)
    if len(places := np.flatnonzero(_on_at_first(draft, rows, times, on, settings, wording))):
        rows = np.insert(rows, places, rows[places])
        times = np.insert(times, places, first)
        on = np.insert(on, places, True)
    same = follows_own(rows)
    changes = on != (same & np.roll(on, 1))
    if wording != "signals":
        draft.note((~changes & same).sum(), "event", "ignored {} that repeated the state")
    if not changes.all():
        rows = rows[changes]
        times = times[changes]
        on = on[changes]
    note_open(draft, (on & ~np.roll(follows_own(rows), -1)).sum())
    return from_intervals(draft, rows[on], times[on], next_times(rows, times, last)[on])


def note_open(draft: Draft, count: int | np.integer) -> None:
    draft.note(count, "log", "{} ended while on: taken as on until the end of the trace")
