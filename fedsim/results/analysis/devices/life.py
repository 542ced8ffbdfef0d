"""Battery life and monthly data, if training went on at the run's pace.

A short run meets few devices, and each of those once. So a device is given its tier's mean day, in
proportion to how often it checks in and to what its own links and processor make an attempt cost.
"""

from typing import NamedTuple

import numpy as np

from fedsim.clock import DAY, SECOND
from fedsim.scenario.world.profile import Tier

MONTH = 30
_WORST = 0.01
_MANY_TRIES = 10**6


class Chances(NamedTuple):
    """How often a device could take part at most, which may be infinite, and how unevenly devices do."""

    per_day: float
    in_all: float
    unevenness: float
    """The variance of devices' relative rates of attempts, beyond what their check-ins explain."""


def _spread_quantiles(count: int, seed: int) -> np.ndarray:
    return (np.random.default_rng(seed).permutation(count) + 0.5) / count


def _favour(count: int, variance: float) -> np.ndarray:
    """Factors with a mean of 1, from a gamma distribution."""
    from scipy.stats import gamma

    if not variance:
        return np.ones(count)
    factors = gamma.ppf(_spread_quantiles(count, 1), 1 / variance)
    return _relative(factors, np.ones(count))


def _whole_attempts(means: np.ndarray, chances: Chances) -> np.ndarray:
    """Each device's attempts in a month, at evenly spread quantiles of a binomial distribution."""
    from scipy.stats import binom

    tries = np.maximum(np.ceil(means), round(min(MONTH * chances.per_day, _MANY_TRIES))).clip(1)
    return np.minimum(binom.ppf(_spread_quantiles(len(means), 0), tries, means / tries), chances.in_all)


def _relative(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    mean = np.average(values, weights=weights) if weights.any() else 0
    return values / mean if mean else np.zeros(len(values))


def device_life(
    tier: Tier,
    costs: np.ndarray,
    day: dict[str, float],
    was_over_cap: np.ndarray,
    chances: Chances,
    run_seconds: float,
) -> dict[str, float | None]:
    """For a sample of the tier's devices. `day` has the means of a day on which the battery still lasts."""
    rates = costs["check_in_rate"]
    eagerness = _relative(rates, np.ones(len(rates)))
    favour = _favour(len(rates), chances.unevenness)

    def daily(what: str) -> np.ndarray:
        in_attempts = favour * day[what] * _relative(costs[f"attempt_{what}"], rates)
        return eagerness * (in_attempts + day["turned_away"] * costs[f"refusal_{what}"])

    wanted = daily("bytes")
    allowed = tier.data_cap.bytes * DAY / tier.data_cap.period if tier.data_cap else np.inf
    kept = np.minimum(allowed / np.maximum(wanted, 1e-9), 1)
    attempts = _whole_attempts(MONTH * kept * eagerness * favour * day["attempts"], chances)
    each_attempt = day["bytes"] / (day["attempts"] or 1) * _relative(costs["attempt_bytes"], rates)
    refusals = MONTH * kept * eagerness * day["turned_away"] * costs["refusal_bytes"]
    by_chance = np.minimum(attempts * each_attempt + refusals, MONTH * allowed)
    is_held = was_over_cap | (kept < 1)  # such a device's cap sets what it uses, and not its luck
    median, worst = np.quantile(np.where(is_held, MONTH * kept * wanted, by_chance), [0.5, 1 - _WORST])
    saw_period = tier.data_cap and run_seconds * SECOND >= tier.data_cap.period
    over_cap = was_over_cap if saw_period else is_held
    figures = {
        "month_bytes_median": median,
        "month_bytes_worst": worst,
        "month_bytes_cap": MONTH * allowed if tier.data_cap else None,
        "over_cap_share": over_cap.mean() if tier.data_cap else None,
    }
    if tier.battery and tier.idle_power and tier.gives_power:
        idle = tier.idle_power * DAY / SECOND
        median, worst = np.quantile(tier.battery / (idle + kept * daily("joules")), [0.5, _WORST])
        figures |= {
            "battery_days_idle": tier.battery / idle,
            "battery_days_median": median,
            "battery_days_worst": worst,
        }
    return {name: None if value is None else float(value) for name, value in figures.items()}
