"""Counts in bulk the check-ins that were turned away, with their messages, bytes and connection time.

A fleet does not simulate the check-ins that a full server would refuse, so their number is an expectation.
It changes no time and no other total of the run, and it is never below the refusals that were simulated.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fedsim.clock import SECOND
from fedsim.results.analysis.devices.held_back import CostsOf
from fedsim.results.analysis.devices.idle import PAIRS_PER_STEP, IdleDevices
from fedsim.results.analysis.refusals import refusal_costs
from fedsim.results.folder import write_atomically
from fedsim.results.run_files import RunFiles
from fedsim.world.population.oracle import as_the_oracle_sees
from fedsim.world.population.population import Population
from fedsim.world.traces.intervals import Ints
from fedsim.world.workload import Workload

if TYPE_CHECKING:
    import pandas as pd

COSTS = ("messages", "bytes_up", "bytes_down", "connection_seconds")
MOST_BINS = 512
FEWEST_PERIODS = 64
MOST_PERIODS = 256
_COSTED_DEVICES = 1000


@dataclass(frozen=True)
class ClosedTime:
    """What the fleet kept about check-ins, for each bin of `width` nanoseconds."""

    until: int
    """When the fleet stopped. The server may have gone on computing its last version."""
    width: int
    closed: np.ndarray
    """The nanoseconds for which the server had no room."""
    busy: np.ndarray
    """Weight times nanoseconds: of the devices in an attempt while there was no room, less that of the idle
    devices which a synchronous round had served while there was."""
    refused: np.ndarray
    """The check-ins that were simulated and refused."""


def _between(edges: np.ndarray, steps: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """Amounts that are spread evenly between each two `steps`, gathered between each two `edges`."""
    return np.diff(np.interp(edges, steps, np.r_[0, np.cumsum(amounts)]))


def _admitted(run: RunFiles, edges: np.ndarray) -> np.ndarray:
    counts = np.zeros(len(edges) - 1)
    inner = edges[1:-1] / SECOND
    for each in run.attempt_batches("checked_in"):
        times = each["checked_in"]
        first, last = np.searchsorted(inner, [times.min(), times.max()], side="right")
        places = np.searchsorted(inner[first:last], times, side="right")  # a part reaches few of the edges
        counts[first : last + 1] += np.bincount(places)
    return counts


def _balanced(counts: np.ndarray, balance: np.ndarray, variance: np.ndarray, may_rise: bool) -> np.ndarray:
    """Keep each count within three standard errors of its balance. A sum that is not gives way wholly."""
    chance = 3 * np.sqrt(variance)
    held = np.clip(counts, balance - chance if may_rise else 0, np.maximum(balance + chance, 0))
    excess = (counts.sum() - balance.sum()) / np.sqrt(variance.sum())
    if held.any() and (excess > 3 or (may_rise and excess < -3)):
        return held * max(balance.sum(), 0) / held.sum()
    return held


def _unsimulated(
    run: RunFiles, fleet: ClosedTime, edges: np.ndarray, firsts: Ints, steps: np.ndarray, sample: IdleDevices
) -> np.ndarray:
    """For each bin, the willing devices' check-ins while there was no room, less those of the busy ones.

    That takes the weight to be the same whether there was room or not, which fails where it changes quickly.
    So each period, which begins at one of the bins `firsts`, is held to a balance that is noisier but has no
    bias: an idle device's check-in was either simulated or turned away.
    """
    interval = run.scenario.population.check_in_interval
    per_weight = np.diff(steps) / interval
    willing = _between(edges, steps, sample.willing.mean(axis=1) * per_weight)
    while_closed = willing * fleet.closed / np.diff(edges)
    counts = np.maximum(while_closed - fleet.busy / interval, 0)

    periods = np.r_[edges[firsts], edges[-1]]
    simulated = _admitted(run, periods) + np.add.reduceat(fleet.refused, firsts)
    balance = _between(periods, steps, sample.idle.mean(axis=1) * per_weight) - simulated
    closed_share = _between(steps, edges, fleet.closed) / np.diff(steps)
    variances = (sample.idle - sample.willing * closed_share[:, None]).var(axis=1) / sample.idle.shape[1]
    variance = 1 + simulated + np.maximum(_between(periods, steps, variances * per_weight**2), 0)
    # The log does not tell for how long a refused device waited for its answer or its appointment.
    totals = _balanced(np.add.reduceat(counts, firsts), balance, variance, may_rise=not fleet.refused.any())

    period = np.searchsorted(firsts, np.arange(len(counts)), side="right") - 1
    shape = np.where(np.bincount(period, counts)[period] > 0, counts, while_closed)
    sums = np.bincount(period, shape)
    return shape * (totals / np.where(sums > 0, sums, 1))[period]


def _mean_costs(run: RunFiles, population: Population, workload: Workload, sample: IdleDevices) -> np.ndarray:
    """Over devices that are picked as often as they check in."""
    devices = sample.devices.ravel()
    weights = sample.idle.ravel() if sample.idle.any() else np.ones(len(devices))
    order = np.argsort(population.tier_of(devices), kind="stable")  # so that each tier gets its share
    marks = (np.arange(_COSTED_DEVICES) + 0.5) / _COSTED_DEVICES * weights.sum()
    picked = devices[order[np.searchsorted(np.cumsum(weights[order]), marks)]]
    costs = refusal_costs(run.scenario, population, population.trait_columns(picked, workload))
    return np.array([getattr(costs, name).mean() for name in COSTS])


def _over_whole_run(run: RunFiles, fleet: ClosedTime, end: int) -> tuple[np.ndarray, ClosedTime]:
    """The edges of bins that reach the run's end, and those bins. A server that computes has no room."""
    joined = -(-end // (fleet.width * MOST_BINS))
    edges = np.r_[np.arange(0, end, fleet.width * joined), end].astype(float)
    places = np.minimum(np.arange(len(fleet.closed)) // joined, len(edges) - 2)
    kept = (fleet.closed, fleet.busy, fleet.refused)
    closed, busy, refused = (np.bincount(places, each, len(edges) - 1) for each in kept)
    if run.scenario.server.pace is None:  # otherwise devices are waiting for their appointments
        closed += np.diff(np.maximum(edges, fleet.until))
    return edges, ClosedTime(end, fleet.width * joined, closed, busy, refused.astype(int))


def turned_away(
    run: RunFiles, population: Population, workload: Workload, fleet: ClosedTime, costs_of: CostsOf
) -> "pd.DataFrame":
    """A row for each of the fleet's bins. The last one ends with the run."""
    import pandas as pd

    end = round(run.summary["virtual_seconds"] * SECOND)
    if not end:
        return pd.DataFrame(columns=["start", "end", "check_ins", "refused", *COSTS], dtype=float)
    if run.scenario.server.is_oracle:
        population = as_the_oracle_sees(population)
    edges, fleet = _over_whole_run(run, fleet, end)
    bins = np.arange(len(fleet.closed))
    # A larger run can afford a larger sample.
    periods = min(max(FEWEST_PERIODS, run.summary["attempts"] // PAIRS_PER_STEP // 4), MOST_PERIODS)
    firsts = bins[:: -(-len(bins) // periods)]
    changes = [np.cumsum([each.start, each.duration, each.retry]) for each in run.scenario.outages]
    steps = np.unique(np.minimum(np.concatenate([edges[firsts], [end], *changes]), end))
    sample = IdleDevices(run, population, workload, steps, costs_of)
    check_ins = _unsimulated(run, fleet, edges, firsts, steps, sample) + fleet.refused
    costs = dict(zip(COSTS, np.outer(_mean_costs(run, population, workload, sample), check_ins), strict=True))
    times = {"start": edges[:-1] / SECOND, "end": edges[1:] / SECOND}
    return pd.DataFrame(times | {"check_ins": check_ins, "refused": fleet.refused} | costs)


def write_turned_away(
    run: RunFiles, population: Population, workload: Workload, fleet: ClosedTime, costs_of: CostsOf
) -> None:
    """Write `turned_away.csv`, and put its totals into the summary."""
    table = turned_away(run, population, workload, fleet, costs_of)
    text = table.round(dict.fromkeys(("check_ins", *COSTS), 4)).to_csv(index=False, lineterminator="\n")
    write_atomically(run.folder / "turned_away.csv", text.encode())
    totals = {name: round(table[name].sum()) for name in ("check_ins", "messages", "bytes_up", "bytes_down")}
    seconds = round(float(table.connection_seconds.sum()), 3)
    run.summary["turned_away"] = totals | {"connection_seconds": seconds}
