"""Attributes every second of a run to what the next round was waiting for (docs/reference/results.md).

The parts add up to the run's time. A long log is taken a stretch at a time, so that memory stays flat.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedsim.clock import SECOND
from fedsim.results.analysis.log_passes import span, stretches
from fedsim.results.attempt_log import WAITS
from fedsim.results.run_files import Columns, RunFiles

BOTTLENECKS = (
    "availability",
    "download",
    "compute",
    "upload",
    "round_trip",
    "server_egress",
    "server_ingress",
    "server_compute",
    "slow_start",
    "cell",
    "cdn",
    "broker_quota",
    "round_interval",
)
PARTS = {
    "availability": "waiting for devices",
    "download": "devices' downloads",
    "compute": "devices' compute",
    "upload": "devices' uploads",
    "round_trip": "round trips",
    "slow_start": "TCP's slow start",
    "cell": "shared cells",
    "cdn": "the CDN's egress",
    "broker_quota": "the broker's quota",
    "server_egress": "the server's egress",
    "server_ingress": "the server's ingress",
    "server_compute": "the server's compute",
    "round_interval": "the round interval",
    "gone": "devices that had gone",
    "unmeasured": "devices, in unreported phases",
}
LOST = ("dropped", "unavailable")
_COLUMNS = (
    "attempt",
    "device",
    "outcome",
    "admitted",
    "downloaded",
    "trained",
    "ended",
    "round_trips_down",
    "round_trips_up",
    "egress_wait",
    "ingress_wait",
    *WAITS,
    "downlink_above_quota",
    "uplink_above_quota",
)
_DOWNLOAD = {"server_egress": "egress_wait", "cell": "cell_wait_down", "cdn": "cdn_wait"}
_UPLOAD = {"server_ingress": "ingress_wait", "cell": "cell_wait_up"}
"""The column that says for how long each shared link held a transfer."""


def has_outcome(attempts: Columns, *outcomes: str) -> np.ndarray:
    column = attempts["outcome"]
    return np.array([name in outcomes for name in column.categories], bool).take(column.codes)


def released(run: RunFiles, attempts: Columns) -> np.ndarray:
    """When the server stopped waiting for each attempt. A deployment logs that moment as the end."""
    delay = 0 if run.deployed else run.scenario.network.keep_alive / SECOND
    return attempts["ended"] + delay * has_outcome(attempts, *LOST)


def _take(attempts: Columns, rows: np.ndarray | list[int]) -> Columns:
    return {name: column[rows] for name, column in attempts.items()}


def _spent(attempts: Columns, start: np.ndarray | float, end: np.ndarray | float, blind: bool) -> Counter:
    """The attempts' seconds between `start` and `end`, by part.

    A missing moment was never reached or, in a `blind` log, may just not have been reported.
    """
    parts: Counter = Counter()
    admitted = attempts["admitted"]
    ended = attempts["ended"]

    def within(first: np.ndarray, last: np.ndarray) -> np.ndarray:
        return np.maximum(np.minimum(last, end) - np.maximum(first, start), 0)

    def transfer(first: np.ndarray, last: np.ndarray, way: str, waits: dict[str, str]) -> None:
        ready = np.minimum(first + np.nan_to_num(attempts[f"round_trips_{way}"]), last)
        moving = np.minimum(ready + np.nan_to_num(attempts[f"slow_start_{way}"]), last)
        parts["round_trip"] += within(first, ready).sum()
        parts["slow_start"] += within(ready, moving).sum()
        seconds = within(moving, last)
        own = np.ones(len(seconds))
        for part, column in waits.items():
            held = np.minimum(np.nan_to_num(attempts[column]) / np.maximum(last - moving, 1e-12), own)
            parts[part] += seconds @ held
            own -= held
        above_quota = attempts[f"{way}link_above_quota"] > 0
        parts["broker_quota"] += seconds @ (own * above_quota)
        parts[f"{way}load"] += seconds @ (own * ~above_quota)

    parts["gone"] += within(ended, attempts["released"]).sum()
    if blind:
        reported = np.where(np.isnan(attempts["downloaded"]), admitted, attempts["downloaded"])
        known = np.where(np.isnan(attempts["trained"]), np.minimum(reported, ended), ended)
        parts["unmeasured"] += within(known, ended).sum()
        ended = known
    downloaded = np.fmin(attempts["downloaded"], ended)
    trained = np.fmin(attempts["trained"], ended)
    transfer(admitted, downloaded, "down", _DOWNLOAD)
    parts["compute"] += within(downloaded, trained).sum()
    transfer(trained, ended, "up", _UPLOAD)
    return parts


def _asynchronous(run: RunFiles, end: float) -> Counter:
    """Each of the server's places is a path through the whole run. Their mean sets the rate of updates."""
    places = min(run.scenario.server.places, run.scenario.population.size)
    closed, ended = (np.minimum(run.closings[name].to_numpy(float), end) for name in ("closed", "ended"))
    began = np.maximum(closed, np.r_[0, ended[:-1]])
    totals = np.cumsum(ended - began)
    moments = np.r_[0, np.column_stack([began, ended]).ravel()]
    computed = np.r_[0, np.column_stack([totals - (ended - began), totals]).ravel()]
    parts: Counter = Counter(server_compute=places * computed[-1], availability=places * (end - computed[-1]))
    for attempts in run.attempt_batches(*_COLUMNS):
        attempts["released"] = np.minimum(released(run, attempts), end)
        parts.update(_spent(attempts, 0, end, run.deployed))
        first = attempts["admitted"]
        last = attempts["released"]
        while_computing = (np.interp(last, moments, computed) - np.interp(first, moments, computed)).sum()
        parts["server_compute"] -= while_computing
        parts["availability"] -= (last - first).sum() - while_computing
    return Counter({name: seconds / places for name, seconds in parts.items()})


@dataclass
class _Windows:
    """Synchronous rounds, with the abandoned ones and the one that was open at the end."""

    opened: np.ndarray
    closed: np.ndarray
    filled: np.ndarray
    """When it stopped taking devices' work: under secure aggregation, some steps before it closed."""
    closer: np.ndarray

    def attempts(self, run: RunFiles, stretch: range) -> Iterator[Columns]:
        """All that were under way in these windows, and some others, each with its `window`."""
        for attempts in run.attempt_batches(*_COLUMNS, during=span(self.closed, stretch)):
            yield attempts | {"window": np.searchsorted(self.closed[:-1], attempts["admitted"], side="right")}


def _by_window(run: RunFiles, metric: str) -> tuple[np.ndarray, np.ndarray]:
    """The windows that have the metric, which only committed ones do, and its values."""
    rows = run.metrics[run.metrics.metric == metric]
    return np.flatnonzero(run.closings.committed)[rows["round"].to_numpy(int) - 1], rows.value.to_numpy(float)


def _filled(run: RunFiles, closed: np.ndarray, closer: np.ndarray) -> np.ndarray:
    filled = closed.copy()
    if run.scenario.secure_aggregation.enabled:
        for attempts in run.attempt_batches("attempt", "admitted", "trained"):
            window = np.asarray(np.searchsorted(closed[:-1], attempts["admitted"], side="right"))
            closes = attempts["attempt"] == closer[window]
            filled[window[closes]] = np.fmin(attempts["trained"][closes], closed[window[closes]])
        committed, seconds = _by_window(run, "secure_seconds")
        filled[committed] = closed[committed] - seconds
    return filled


def openings(run: RunFiles) -> np.ndarray:
    """When each synchronous round opened, the abandoned ones and the one after the last included."""
    ended = np.r_[0, run.closings.ended.to_numpy(float)]
    ahead = np.arange(len(ended)) * (run.scenario.server.round_interval or 0) / SECOND
    return np.maximum.accumulate(ended - ahead) + ahead


def _read_windows(run: RunFiles, end: float) -> _Windows:
    closings = run.closings
    closed = np.minimum(np.r_[closings.closed.to_numpy(float), end], end)
    opened = np.minimum(openings(run), end)
    closer = np.r_[closings.closer.to_numpy(int), -1]
    return _Windows(opened, closed, _filled(run, closed, closer), closer)


def _waited_for(run: RunFiles, windows: _Windows, stretch: range) -> tuple[Columns, np.ndarray, np.ndarray]:
    """The attempts that closed a round or were outstanding at its close, in order of `window`.

    Also returns how many each window of the stretch admitted, and how many it accepted.
    """
    admitted, accepted = np.zeros((2, len(windows.closed)), int)
    names = [*(name for name in _COLUMNS if name != "outcome"), "released", "window", "delivers"]
    kept = [{name: np.empty(0) for name in names}]
    for attempts in windows.attempts(run, stretch):
        window = attempts["window"]
        cut = has_outcome(attempts, "unfinished") & (attempts["ended"] >= windows.closed[-1])
        attempts["released"] = np.where(cut, np.inf, released(run, attempts))
        attempts["delivers"] = ~has_outcome(attempts, *LOST, "rejected")
        usable = has_outcome(attempts, "aggregated", "unfinished")
        outstanding = (attempts["released"] > windows.closed[window]) | has_outcome(attempts, "late")
        if run.scenario.secure_aggregation.enabled:
            filled = windows.filled[window]
            usable = (attempts["trained"] <= filled) & (attempts["released"] >= filled)
            outstanding = ~usable & (attempts["released"] > filled)
        np.add.at(admitted, window, 1)
        np.add.at(accepted, window[usable & ~outstanding], 1)
        matters = (window >= stretch.start) | (attempts["ended"] > windows.opened[stretch.start])
        waited_for = outstanding | (attempts["attempt"] == windows.closer[window])
        rows = np.flatnonzero(waited_for & matters & (window < stretch.stop))
        kept.append({name: attempts[name][rows] for name in names})
    joined = {name: np.concatenate([part[name] for part in kept]) for name in names}
    # Of the attempts that the end of the run cut short, the one that had come furthest would end first.
    order = np.lexsort((joined["downloaded"], joined["trained"], joined["released"], joined["window"]))
    return _take(joined, order), admitted, accepted


def _secure_steps(run: RunFiles, windows: _Windows, stretch: range) -> Counter:
    """Each step waits for its slowest member, and for the keep-alive of any that vanishes."""
    columns = {"round_trip": "round_trips_up", "slow_start": "slow_start_up", **_UPLOAD}
    longest = {part: np.zeros(len(windows.closed)) for part in ("gone", *columns)}
    waits = [np.empty((3, 0))]
    timeout = run.scenario.secure_aggregation.timeout or run.scenario.server.deadline
    for attempts in windows.attempts(run, stretch):
        window = attempts["window"]
        filled = windows.filled[window]
        closed = windows.closed[window]
        known = released(run, attempts)
        member = (attempts["trained"] <= filled) & (known > filled)
        member &= (stretch.start <= window) & (window < stretch.stop)
        for part, column in columns.items():
            np.maximum.at(longest[part], window[member], np.nan_to_num(attempts[column][member]))
        left = np.maximum(attempts["ended"], filled)
        known = np.minimum(known, left + (timeout or np.inf) / SECOND)
        # One that vanished too late to be missed before the round closed held nothing up.
        missed = member & has_outcome(attempts, *LOST) & (known <= closed + 1e-6)
        waits.append(np.array([left[missed], known[missed], window[missed]]))
    joined = np.concatenate(waits, axis=1)
    starts, ends, places = joined[:, np.argsort(joined[0])]
    reached = np.maximum.accumulate(np.r_[0, ends])[:-1]
    np.add.at(longest["gone"], places.astype(int), np.maximum(ends - np.maximum(starts, reached), 0))
    # A keep-alive holds a step up only once the other members have answered.
    steps = windows.closed - windows.filled
    stalled = np.maximum(steps - sum(longest[part] for part in _UPLOAD), 0)
    committed, seconds = _by_window(run, "secure_stalled_seconds")
    stalled[committed] = seconds
    longest["gone"] = np.minimum(longest["gone"], stalled)
    parts: Counter = Counter()
    rest = steps[stretch]
    for name, seconds in longest.items():
        taken = np.minimum(seconds[stretch], rest)
        parts[name] = taken.sum()
        rest = rest - taken
    parts["upload"] = rest.sum()
    return parts


def _follow(run: RunFiles, windows: _Windows, stretch: range) -> Counter:
    """Follows, in each round, the attempt that closed it or that would have, but for the deadline."""
    server = run.scenario.server
    size = run.scenario.population.size
    places = min(server.places, size)
    rows, admitted, accepted = _waited_for(run, windows, stretch)
    bounds = np.searchsorted(rows["window"], np.arange(len(windows.closed) + 1))
    delivers = rows["delivers"] > 0
    path: list[tuple[int, float, float]] = []
    earlier = np.arange(bounds[stretch.start])
    for window in stretch:
        opened = windows.opened[window]
        closed = windows.filled[window]
        earlier = earlier[rows["ended"][earlier] > opened]
        own = np.arange(bounds[window], bounds[window + 1])
        missing = server.cohort - accepted[window]
        coming = own[delivers[own]]
        followed = own[rows["attempt"][own] == windows.closer[window]]
        if len(followed) == 0 and 0 < missing <= len(coming):
            followed = coming[missing - 1 : missing]
        elif len(followed) == 0 and admitted[window] >= places:
            followed = own[-1:]
        if len(followed):
            path.append((followed[0], opened, closed))
            # A device could not check in while it was still at work on an earlier round.
            busy = earlier[rows["device"][earlier] == rows["device"][followed[0]]][:1]
        else:
            busy = earlier[~np.isin(rows["device"][earlier], rows["device"][own])]
            idle = size - admitted[window] - len(busy)
            needed = min(missing - len(coming), places - admitted[window]) - idle
            busy = busy[np.argsort(rows["ended"][busy])][needed - 1 : needed] if needed > 0 else busy[:0]
        path += [(row, opened, min(closed, rows["ended"][row])) for row in busy]
        earlier = np.concatenate((earlier, own))
    followed, starts, ends = np.array(path, float).reshape(-1, 3).T
    parts = _spent(_take(rows, followed.astype(int)), starts, ends, run.deployed)
    parts["availability"] = np.maximum(windows.filled - windows.opened, 0)[stretch].sum() - parts.total()
    return parts


def _synchronous(run: RunFiles, end: float) -> Counter:
    windows = _read_windows(run, end)
    ended = np.minimum(run.closings.ended.to_numpy(float), end)
    parts: Counter = Counter(server_compute=(ended - windows.closed[:-1]).sum())
    parts["round_interval"] = (windows.opened[1:] - ended).sum()
    for stretch in stretches(run, windows.closed):
        parts.update(_follow(run, windows, stretch))
        if run.scenario.secure_aggregation.enabled:
            parts.update(_secure_steps(run, windows, stretch))
    return parts


def critical_path(run: RunFiles) -> dict[str, float]:
    """Seconds by part. They add up to the run's time."""
    attribute = _synchronous if run.scenario.server.mode == "sync" else _asynchronous
    parts = attribute(run, run.summary["virtual_seconds"])
    closings = run.closings
    if collecting := (closings.collected - closings.closed).sum():  # regions' sums on their way to the server
        share = collecting / (closings.ended - closings.closed).sum()
        parts["server_ingress"] += share * parts["server_compute"]
        parts["server_compute"] *= 1 - share
    for link, capacity in run.summary.get("shared_links", {}).items():
        if capacity["limited_by"] != "link":
            parts["broker_quota"] += parts.pop(f"server_{link}", 0)
    names = [name for name in PARTS if name != "unmeasured" or run.deployed]
    return {name: max(0.0, round(float(parts[name]), 9)) for name in names}


def bottleneck(parts: dict[str, float]) -> str | None:
    """Waiting for a device that had gone counts as availability. None where too little was measured."""
    totals = parts | {"availability": parts["availability"] + parts["gone"]}
    largest = max(BOTTLENECKS, key=lambda name: totals.get(name, 0))
    return largest if totals[largest] >= parts.get("unmeasured", 0) else None
