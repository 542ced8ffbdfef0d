"""A whole run's time, traffic and cost, from a simulation of its timing alone.

A short run is simulated whole. Of a long one, whole periods of the availability are, and they then repeat.
"""

import math
import tempfile
from bisect import bisect_right
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.clock import SECOND
from fedsim.results.analysis.bill import UNITS, rates
from fedsim.results.analysis.devices.day import device_day
from fedsim.results.callbacks import Callback, Round, StopRun
from fedsim.results.recorder import Recorder
from fedsim.results.saved_run import Run
from fedsim.runtime.device_costs import device_costs
from fedsim.runtime.execute import run_until_interrupted
from fedsim.runtime.finish import finish_run
from fedsim.runtime.learning.timing_only import TimingOnly
from fedsim.runtime.setup import Setup, set_up
from fedsim.runtime.sim.run import simulate
from fedsim.scenario.learning.task import SizeOnly
from fedsim.scenario.load import load_scenario
from fedsim.scenario.scenario import Scenario
from fedsim.studies.replay import Lengths, set_lengths, timing_setup, with_stop
from fedsim.updates.privacy.mechanisms import Privacy

ENOUGH_UPDATES = 250_000
MOST_UPDATES = 2_500_000
UPDATES_PER_ROUND = 50
"""A round itself costs the simulator about as much as so many updates."""
FEWEST_ROUNDS = 20
ROUNDS_WITHOUT_END = 100
"""Where only a score ends the run."""
_COUNTED_DEVICES = 50_000

Curve = tuple[np.ndarray, np.ndarray]
"""Times, and how much of something there had been by each."""


def sizes_of(setup: Setup) -> TimingOnly | None:
    """What `forecast` needs of a real model and its data. None where the scenario states the size itself."""
    if isinstance(setup.scenario.task.model, SizeOnly):
        return None
    return TimingOnly.like(setup.learning, min(setup.population.size, _COUNTED_DEVICES))


def forecast_setup(scenario: Scenario, sizes: TimingOnly | None) -> Setup:
    """`sizes` come from `sizes_of`."""
    return timing_setup(scenario, sizes) if sizes else set_up(scenario)


def has_unpriced_cdn(scenario: Scenario) -> bool:
    """Whether its downloads would seem free, although egress has a price."""
    rate = rates(scenario)
    is_unpriced = scenario.prices.cdn_per_gb is None and not rate["cdn"]
    return scenario.network.cdn is not None and rate["egress"] > 0 and is_unpriced


def _may_drift(setup: Setup) -> bool:
    """Whether a later day may differ from the first."""
    scenario = setup.scenario
    runs_out = any(tier.runs_flat or tier.data_cap for tier in setup.population.tiers)
    remembers = scenario.participation_cap or scenario.population.rest or setup.workload.base_bytes
    return bool(scenario.outages or remembers or runs_out)


class _Shortening(Callback):
    """Stops a run once the rest of it can be told from what has been."""

    def __init__(self, setup: Setup) -> None:
        self.period = (setup.population.availability.period or 0) / SECOND
        self.may_drift = _may_drift(setup)
        self._stop = setup.scenario.stop
        self._work = 0

    def on_round(self, round: Round) -> None:
        self._work += round.updates + UPDATES_PER_ROUND
        done = max(
            round.round / (self._stop.rounds or math.inf),
            round.virtual_seconds * SECOND / (self._stop.virtual_time or math.inf),
        )
        has_settled = round.virtual_seconds >= self.period and round.round >= FEWEST_ROUNDS
        enough = ENOUGH_UPDATES if has_settled and not self.may_drift else MOST_UPDATES
        if self._work >= enough and done < 2 / 3:
            raise StopRun


@dataclass(frozen=True)
class _Repetition:
    """What happened from `start` to `end` happens again and again."""

    start: float
    end: float

    def amount_by(self, time: float, curve: Curve) -> float:
        before, after = np.interp([self.start, self.end], *curve)
        loops, rest = divmod(time - self.start, self.end - self.start)
        return float(np.interp(self.start + rest, *curve) + loops * (after - before))

    def time_of(self, amount: float, curve: Curve) -> float:
        before, after = np.interp([self.start, self.end], *curve)
        loops, rest = divmod(amount - before, after - before)
        return float(np.interp(before + rest, curve[1], curve[0]) + loops * (self.end - self.start))


def _curves(run: Run) -> tuple[Curve, Curve, Curve]:
    """Of the rounds, of the attempts, and of the check-ins that were turned away."""
    ends = np.r_[0, run.rounds.virtual_seconds]
    attempts = sum(np.histogram(each["admitted"], ends)[0] for each in run.attempt_batches("admitted"))
    refused = run.turned_away
    return (
        (ends, np.arange(len(ends))),
        (ends, np.r_[0, np.cumsum(attempts)]),
        (np.r_[0, refused.end], np.r_[0, refused.check_ins.cumsum()]),
    )


def _rounds_within_budget(setup: Setup, rounds: int) -> int:
    """So many, unless `privacy.epsilon` ends the run sooner."""
    budget = setup.scenario.privacy.epsilon
    for stage in setup.pipeline_spec.stages:
        if budget is not None and isinstance(stage, Privacy):
            return bisect_right(range(1, rounds + 1), budget, key=stage.epsilon)
    return rounds


def _extended(run: Run, setup: Setup, period: float) -> tuple[float, int, float, float]:
    """The whole run's seconds and rounds, and by what its attempts and its refusals multiply."""
    end = run.summary["virtual_seconds"]
    # Without a period, the first quarter is left out as the start-up.
    repetition = _Repetition(end % period if 0 < period <= end else end / 4, end)
    rounds, *others = _curves(run)
    stop = setup.scenario.stop
    limit = (stop.virtual_time or math.inf) / SECOND
    seconds = min(repetition.time_of(stop.rounds, rounds) if stop.rounds else math.inf, limit)
    count = int(repetition.amount_by(seconds, rounds) + 1e-6)
    if (affordable := _rounds_within_budget(setup, count)) < count:
        count = affordable
        seconds = repetition.time_of(count, rounds)
    attempts, refusals = (repetition.amount_by(seconds, each) / (each[1][-1] or 1) for each in others)
    return seconds, count, attempts, refusals


def _later_devices(run: Run, factor: float) -> float:
    """How many devices `factor` times the attempts would meet, if they go on returning as often."""
    from scipy.optimize import brentq
    from scipy.special import exprel

    met = run.summary["distinct_devices"]
    # With x attempts for each device that there is, the share (1 - exp(-x)) / x of them meet a new one.
    new_share = met / run.summary["attempts"]
    each = brentq(lambda each: exprel(-each) - new_share, 0, 2 / new_share)
    return min(met * factor * exprel(-each * factor) / new_share, run.scenario.population.size)


def _growth(run: Run, setup: Setup, column: str, factor: float) -> float:
    """By what a column's sum multiplies, if the attempts do by `factor`. A device gets a frozen base once."""
    if not setup.workload.base_bytes or factor == 1:
        return factor
    total = 0.0
    without_base = 0.0
    count = 0
    for attempts in run.attempt_batches(column, "payload_down"):
        is_returning = attempts["payload_down"] <= len(setup.pipeline_spec.blank_model)
        total += float(attempts[column].sum())
        without_base += float(attempts[column][is_returning].sum())
        count += int(is_returning.sum())
    recurring = without_base / max(count, 1) * run.summary["attempts"] / total
    return (
        recurring * factor + (1 - recurring) * _later_devices(run, factor) / run.summary["distinct_devices"]
    )


def _scaled_bill(cost: dict[str, Any], attempts: dict[str, float], refusals: float) -> dict[str, Any]:
    """`attempts` has a factor for each item."""
    factors = {"attempts": attempts, "turned_away": dict.fromkeys(UNITS, refusals)}
    items = {
        part: {item: amount * factors[part][item] for item, amount in amounts.items()}
        for part, amounts in cost["items"].items()
    }
    parts = {part: float(sum(amounts.values())) for part, amounts in items.items()}
    return {"total": sum(parts.values()), **parts, "items": items}


def _peaks(run: Run) -> dict[str, float]:
    load = run.traffic.load
    refused = run.turned_away
    admitted = run.summary["attempts"] / max(run.summary["virtual_seconds"], 1)
    # The last span may be too short to give a rate.
    turned_away = (
        np.max(refused.check_ins / np.maximum(refused.end - refused.start, 1)) if len(refused) else 0
    )
    return {
        "peak_egress": float(load.peak_egress.max()),
        "peak_ingress": float(load.peak_ingress.max()),
        "peak_connections": float(load.most_connections.max()),
        "peak_check_ins": float(turned_away + admitted),
    }


def _mean_device(run: Run, setup: Setup) -> dict[str, float | None]:
    """What it spends in a day, also on check-ins that are turned away."""
    population = setup.population
    sizes = dict(zip((tier.name for tier in population.tiers), population.tier_sizes.tolist(), strict=True))
    rows = device_day(run, population, setup.workload, partial(device_costs, setup))
    means: dict[str, float | None] = {}
    for name in ("bytes", "joules"):
        known = [row for row in rows if row[f"{name}_attempts"] is not None]
        spent = [row[f"{name}_attempts"] + row[f"{name}_turned_away"] for row in known]
        weights = [sizes[row["tier"]] for row in known]
        means[f"device_{name}_per_day"] = float(np.average(spent, weights=weights)) if known else None
    return means


def _figures(run: Run, setup: Setup, shortening: _Shortening, is_cut: bool) -> dict[str, Any]:
    summary = run.summary
    seconds, rounds, attempts, refusals = (
        _extended(run, setup, shortening.period)
        if is_cut
        else (summary["virtual_seconds"], summary["rounds"], 1, 1)
    )
    downloads = _growth(run, setup, "bytes_down", attempts)
    messages = _growth(run, setup, "messages", attempts)
    factors = dict.fromkeys(UNITS, attempts) | {"egress": downloads, "cdn": downloads, "messages": messages}
    refused = summary["turned_away"]
    return {
        "status": summary["status"],
        "starved_because": summary.get("starved_because"),
        "rounds": rounds,
        "virtual_seconds": seconds,
        "attempts": round(summary["attempts"] * attempts),
        "bytes": round(summary["bytes_up"] * attempts + summary["bytes_down"] * downloads),
        "turned_away": round(refused["check_ins"] * refusals),
        "turned_away_bytes": round((refused["bytes_up"] + refused["bytes_down"]) * refusals),
        "cost": _scaled_bill(summary["cost"], factors, refusals),
        "bottleneck": summary["bottleneck"],
        **_peaks(run),
        **_mean_device(run, setup),
        "simulated": {
            "whole": not is_cut,
            "rounds": summary["rounds"],
            "virtual_seconds": summary["virtual_seconds"],
            "period_seconds": shortening.period or None,
            "may_drift": is_cut and shortening.may_drift,
            "empty_rounds": summary.get("empty_rounds", 0),
        },
    }


def forecast(
    original: Scenario, sizes: TimingOnly | None, rounds: int | None = None, lengths: Lengths = (None, None)
) -> dict[str, Any]:
    """`sizes` come from `sizes_of`, and `rounds` replace the scenario's stop.

    A score cannot end this run, since nothing is trained.
    """
    scenario = load_scenario(original, {"run.broker": "memory", "run.cluster": None, "report.enabled": False})
    setup = forecast_setup(scenario, sizes)
    set_lengths(setup, lengths)
    stop = scenario.stop
    if rounds or not (stop.rounds or stop.virtual_time):
        setup = with_stop(setup, rounds or ROUNDS_WITHOUT_END)
    else:
        setup = with_stop(setup, stop.rounds, stop.virtual_time)
    shortening = _Shortening(setup)
    with tempfile.TemporaryDirectory() as folder:
        recorder = Recorder(Path(folder), scenario, setup.population, [shortening], setup.describe)
        summary, closed_time = run_until_interrupted(partial(simulate, setup, recorder, False))
        if summary["status"] == "interrupted":
            raise KeyboardInterrupt
        run = finish_run(setup, recorder, summary, None, closed_time)
        return _figures(run, setup, shortening, recorder.stop is not None)
