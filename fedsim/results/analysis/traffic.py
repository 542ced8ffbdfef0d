"""What a run moved and spent: load over time, waste, percentiles and price.

Totals are exact, and so is a simulation's load on its links. Other rates over time are estimates, which
spread each transfer evenly over its duration.
"""

from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from fedsim.clock import SECOND
from fedsim.results.analysis.bill import bill
from fedsim.results.analysis.critical_path import released
from fedsim.results.analysis.log_passes import stretches, totals_by
from fedsim.results.link_load import METERS
from fedsim.results.run_files import Columns, RunFiles

MOST_STEPS = 100_000
SHORTEST_PHASE = 1e-4
_MOMENTS = ("admitted", "downloaded", "trained", "ended", "round_trips_down", "round_trips_up")
_AMOUNTS = ("bytes_up", "bytes_down", "messages", "joules_compute", "joules_radio")


def _places(times: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """The first of the sorted `times` at or after each moment. Evenly spaced times need no search."""
    steps = np.diff(times)
    if len(steps) and np.ptp(steps) < 1e-9 * steps[0]:
        return np.ceil((moments - times[0]) / steps.mean()).clip(0, len(times)).astype(np.intp)
    return np.searchsorted(times, moments)


def _spread(totals: Columns, times: np.ndarray, starts: np.ndarray, ends: np.ndarray, **amounts: Any) -> None:
    """Add to `totals` what falls between each of the sorted `times` and the one before it.

    Each amount is spread evenly over its interval. Only the times that the intervals reach cost any work.
    """
    wanted = {name: amount for name, amount in amounts.items() if name in totals}
    if not (wanted and len(starts)):
        return
    starts = np.minimum(starts, ends - SHORTEST_PHASE)
    origin = starts.min()
    reached = slice(np.searchsorted(times, origin), np.searchsorted(times, ends.max()) + 1)
    near = times[reached] - origin
    moments = (starts - origin, ends - origin)
    places = [_places(near, each) for each in moments]

    def running(weights_at_start: np.ndarray, weights_at_end: np.ndarray) -> np.ndarray:
        begun = np.bincount(places[0], weights_at_start, len(near) + 1)
        return np.cumsum(begun - np.bincount(places[1], weights_at_end, len(near) + 1))[:-1]

    for name, amount in wanted.items():
        rates = amount / (moments[1] - moments[0])
        rates[np.isnan(rates)] = 0
        so_far = running(rates, rates) * near - running(rates * moments[0], rates * moments[1])
        totals[name][reached] += np.diff(np.maximum(so_far, 0), prepend=0)


def _spent_between(run: RunFiles, times: np.ndarray, *names: str) -> Columns:
    """What was spent between each of the sorted `times` and the one before it."""
    totals = {name: np.zeros(len(times)) for name in names}
    for each in run.attempt_batches(*_MOMENTS, *_AMOUNTS):
        admitted = each["admitted"]
        ended = each["ended"]
        downloaded = np.fmin(each["downloaded"], ended)
        trained = np.fmin(each["trained"], ended)
        fetching = np.minimum(admitted + np.fmax(each["round_trips_down"], 0), downloaded)
        sending = np.minimum(trained + np.fmax(each["round_trips_up"], 0), ended)
        sending = np.where(np.isnan(each["trained"]), admitted, sending)
        upward = each["bytes_up"] / np.maximum(each["bytes_up"] + each["bytes_down"], 1)
        messages_up = each["messages"] * upward
        uploading = (ended - trained) / np.maximum(ended - trained + downloaded - admitted, 1e-12)
        joules_up = each["joules_radio"] * uploading
        spread = partial(_spread, totals, times)
        spread(
            admitted,
            downloaded,
            messages=each["messages"] - messages_up,
            joules=each["joules_radio"] - joules_up,
        )
        spread(fetching, downloaded, bytes_down=each["bytes_down"])
        spread(downloaded, trained, joules=each["joules_compute"])
        spread(sending, ended, bytes_up=each["bytes_up"], messages=messages_up, joules=joules_up)
    return totals


def spent_by(run: RunFiles, times: np.ndarray) -> Columns:
    """Bytes and joules up to each time. Attempts in flight count as far as they have come."""
    between = _spent_between(run, times, "bytes_up", "bytes_down", "joules")
    return {name: np.cumsum(amounts) for name, amounts in between.items()}


def _within(capacity: float | None, amounts: np.ndarray, step: float) -> np.ndarray:
    """Rates. A transfer that shares a full link is slow at first: what would not fit is sent later."""
    if capacity is None:
        return amounts / step
    surplus = np.cumsum(amounts - capacity * step)
    queued = surplus - np.minimum(np.minimum.accumulate(surplus), 0)
    return np.clip((amounts - np.diff(queued, prepend=0)) / step, 0, capacity)


class Traffic:
    def __init__(self, run: RunFiles) -> None:
        self._run = run
        self.seconds = max(run.summary["virtual_seconds"], 1e-3)
        self._steps = int(np.clip(self.seconds, 100, MOST_STEPS))
        self.step = self.seconds / self._steps
        """Rates are means over this many seconds."""

    def capacity(self, link: str) -> float | None:
        """Of the `ingress`, `egress` or `cdn` that devices share: the regions' sum, where there are any."""
        scenario = self._run.scenario
        if "shared_links" in self._run.summary:
            rate = self._run.summary["shared_links"].get(link, {}).get("rate")
            return rate and rate * (1 if link == "cdn" else scenario.regions.count or 1)
        if self._run.deployed or link == "cdn":
            return None
        if scenario.regions.count:
            return scenario.regions.count * (getattr(scenario.regions, link) or 0) or None
        return getattr(scenario.network, f"server_{link}")

    def _connections(self, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the most between each two `edges`. A lost device's lasts until the keep-alive."""
        opened = [np.empty(0)]
        closed = [np.empty(0)]
        during = (edges[0] - self._run.scenario.network.keep_alive / SECOND, edges[-1])
        for each in self._run.attempt_batches("checked_in", "ended", "outcome", during=during):
            known = released(self._run, each)
            inside = (each["checked_in"] <= edges[-1]) & (known > edges[0])
            opened.append(each["checked_in"][inside])
            closed.append(known[inside])
        starts = np.sort(np.concatenate(opened))
        ends = np.sort(np.concatenate(closed))
        before = [np.searchsorted(moments, edges, side="right") for moments in (starts, ends)]
        time_open = sum(
            sign * (count * (edges - edges[0]) - np.r_[0, np.cumsum(moments - edges[0])][count])
            for sign, count, moments in zip((1, -1), before, (starts, ends), strict=True)
        )
        on_opening = np.arange(1, len(starts) + 1) - np.searchsorted(ends, starts, side="right")
        firsts = np.searchsorted(starts, edges)
        on_opening = np.maximum.reduceat(np.r_[on_opening, 0], firsts)[:-1] * (np.diff(firsts) > 0)
        mean = np.maximum(np.diff(time_open) / self.step, 0)
        most = np.maximum((before[0] - before[1])[:-1], on_opening)
        return mean, most

    def _link_load(self, edges: np.ndarray) -> Columns:
        """A step gets the highest peak of the engine's spans that it touches."""
        metered = self._run.link_load
        columns = {}
        if metered.empty:
            spent = _spent_between(self._run, edges[1:], "bytes_up", "bytes_down")
            for link, name in (("ingress", "bytes_up"), ("egress", "bytes_down")):
                columns[link] = _within(self.capacity(link), np.maximum(spent[name], 0), self.step)
            columns["cdn"] = np.zeros(self._steps)
            return columns | {f"peak_{link}": rates for link, rates in columns.items()}
        firsts = np.searchsorted(metered.end, edges[:-1], side="right")
        lasts = np.searchsorted(np.r_[metered.start, metered.end.iloc[-1]], edges[1:]) - 1
        for link in METERS:
            columns[link] = self._per_step(edges, metered, f"{link}_bytes")
            peaks = np.r_[metered[f"{link}_peak"], 0]
            columns[f"peak_{link}"] = np.maximum(np.maximum.reduceat(peaks, firsts), peaks[lasts])
        return columns

    def _per_step(self, edges: np.ndarray, spans: pd.DataFrame, name: str) -> np.ndarray:
        """A rate from a table of amounts in spans of time."""
        if spans.empty:
            return np.zeros(self._steps)
        return np.diff(np.interp(edges, np.r_[0, spans.end], np.r_[0, spans[name].cumsum()])) / self.step

    @cached_property
    def load(self) -> pd.DataFrame:
        """For each step of time: bytes and messages a second, and connections.

        A link has its mean, such as `ingress`, and its `peak_ingress`. Messages and connections include those
        of the check-ins that were turned away.
        """
        edges = np.linspace(0, self.seconds, self._steps + 1)
        spent = _spent_between(self._run, edges[1:], "messages")
        connections = [
            self._connections(edges[steps.start : steps.stop + 1])
            for steps in stretches(self._run, edges[1:])
        ]
        mean, most = map(np.concatenate, zip(*connections, strict=True))
        refused_messages = self._per_step(edges, self._run.turned_away, "messages")
        refused_connections = self._per_step(edges, self._run.turned_away, "connection_seconds")
        columns = {
            **self._link_load(edges),
            "messages": np.maximum(spent["messages"], 0) / self.step + refused_messages,
            "connections": mean + refused_connections,
            "most_connections": most + refused_connections,
        }
        return pd.DataFrame(columns, index=pd.Index(edges[:-1], name="seconds"))

    @cached_property
    def by_outcome(self) -> pd.DataFrame:
        """Totals. Only what was `aggregated` was used. `overhead` is MQTT's and TLS's bytes.

        `headers` are those of IP and TCP, which a carrier bills on top of the bytes.
        """
        names = ("payload_up", "payload_down", "header_bytes_up", "header_bytes_down", *_AMOUNTS)
        totals = totals_by(self._run, "outcome", *names).sort_values("attempts", ascending=False)
        totals["overhead"] = totals.bytes_up + totals.bytes_down - totals.payload_up - totals.payload_down
        totals["headers"] = totals.header_bytes_up + totals.header_bytes_down
        totals["joules"] = totals.joules_compute + totals.joules_radio
        return totals

    @cached_property
    def percentiles(self) -> pd.DataFrame:
        """Seconds by tier and phase, of the attempts that completed the phase."""
        each = self._run.sampled_attempts
        delivered = each.ended.where(each.outcome.isin(["aggregated", "late", "stale", "rejected"]))
        phases = {
            "download": each.downloaded - each.admitted,
            "compute": each.trained - each.downloaded,
            "upload": delivered - each.trained,
            "attempt": delivered - each.admitted,
        }
        long = pd.DataFrame({"tier": each.tier, **phases}).melt("tier", var_name="phase").dropna()
        grouped = long.groupby(["tier", "phase"], sort=False).value
        return pd.DataFrame({f"p{rank}": grouped.quantile(rank / 100) for rank in (50, 90, 99)})

    @property
    def price(self) -> dict[str, float]:
        """The bill's items, for those that the scenario gives a price. `bytes` are those of all links."""
        items = pd.DataFrame(bill(self._run)["items"]).sum(axis=1)
        return items.groupby(lambda item: "bytes" if item in METERS else item).sum().to_dict()


def traffic(run: RunFiles) -> Traffic:
    return run.cached(Traffic)
