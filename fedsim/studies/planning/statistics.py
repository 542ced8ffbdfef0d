"""Sums up a plan's forecasts: percentiles, what drives them, and how the settings compare.

A sample that does not finish takes for ever. A percentile that falls among those is None.
"""

from collections import Counter
from typing import Any

import numpy as np
from scipy import stats

FIGURES = (
    "virtual_seconds",
    "cost",
    "rounds",
    "bytes",
    "peak_egress",
    "peak_ingress",
    "peak_connections",
    "peak_check_ins",
    "device_bytes_per_day",
    "device_joules_per_day",
)
SURE_ENOUGH = 0.9
_NEVER = 1e300
_CHANCE = 0.1
"""Of some input without any effect seeming to have one."""
_FEWEST_FOR_EFFECTS = 8
"""Fewer samples have so few orders that some input would match the result's by chance."""


def values_of(forecasts: list[dict[str, Any]], name: str) -> np.ndarray:
    """NaN where it is not known. `bytes` include those of the check-ins that are turned away."""

    def value(figures: dict[str, Any]) -> float | None:
        if figures["status"] != "finished":
            return np.inf if name in ("virtual_seconds", "cost", "bytes") else None
        if name == "bytes":
            return figures["bytes"] + figures["turned_away_bytes"]
        return figures["cost"]["total"] if name == "cost" else figures[name]

    return np.array([value(each) for each in forecasts], float)


def percentiles(values: np.ndarray) -> dict[str, float | None]:
    """Hazen's rule, since each sample of the design stands for an equal slice."""
    known = np.minimum(values[~np.isnan(values)], _NEVER)
    found = {
        rank: np.percentile(known, rank, method="hazen") if len(known) else _NEVER for rank in (10, 50, 90)
    }
    return {f"p{rank}": float(value) if value < _NEVER / 1e10 else None for rank, value in found.items()}


def effects(levels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each column of `levels`: the share of the ranks' variance that it explains, with its effect's sign.

    It is a stepwise regression, so an input gets no credit for resembling a stronger one in these samples.
    """
    count, inputs = levels.shape
    shares = np.zeros(inputs)
    ranks = stats.rankdata(values)
    if np.ptp(ranks) == 0 or count < _FEWEST_FOR_EFFECTS:
        return shares
    left = stats.zscore(ranks) / np.sqrt(count)
    columns = levels - levels.mean(axis=0)
    for freedom in range(count - 2, max(count - 2 - inputs, 0), -1):
        directions = columns / np.maximum(np.linalg.norm(columns, axis=0), 1e-6)
        slopes = left @ directions
        best = np.argmax(np.abs(slopes))
        gain = slopes[best] ** 2
        if gain < 1e-4 or gain * freedom < stats.f.isf(_CHANCE / inputs, 1, freedom) * (left @ left - gain):
            break
        shares[best] = gain * np.sign(slopes[best])
        left = left - slopes[best] * directions[:, best]
        columns = columns - np.outer(directions[:, best], directions[:, best] @ columns)
    return shares


def drivers(
    inputs: list[dict[str, Any]], levels: np.ndarray, forecasts: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """The `inputs` with their effects, the largest on the time first, and then those on the cost."""
    rows = [dict(each) for each in inputs]
    for label, name in (("time", "virtual_seconds"), ("cost", "cost")):
        for row, share in zip(rows, effects(levels, values_of(forecasts, name)), strict=True):
            row[f"{label}_share"] = float(abs(share))
            row[f"raises_{label}"] = bool(share > 0) if share else None
    return sorted(rows, key=lambda row: (-row["time_share"], -row["cost_share"]))


def summarise(forecasts: list[dict[str, Any]], within: float | None) -> dict[str, Any]:
    seconds = values_of(forecasts, "virtual_seconds")
    stuck = [each["starved_because"] for each in forecasts if each["status"] != "finished"]
    slowest = [forecasts[place] for place in np.argsort(-seconds)[: max(len(seconds) // 4, 1)]]
    causes = Counter(each["bottleneck"] for each in slowest if each.get("bottleneck"))
    return {
        **{name: percentiles(values_of(forecasts, name)) for name in FIGURES},
        "in_time": None if within is None else float(np.mean(seconds <= within)),
        "unfinished": len(stuck),
        "unfinished_because": stuck[0] if stuck else None,
        "bottleneck": max(causes, key=causes.__getitem__, default=None),
    }


def _or_infinite(value: float | None) -> float:
    return np.inf if value is None else value


def rank_choices(choices: list[dict[str, Any]], expense: str, has_limit: bool) -> list[dict[str, Any]]:
    """Best first: those that meet the time by their expense, and then the others by their time."""
    points = [
        (_or_infinite(each["virtual_seconds"]["p90"]), _or_infinite(each[expense]["p50"])) for each in choices
    ]
    keyed = []
    for choice, (time, spent) in zip(choices, points, strict=True):
        is_beaten = any(other != (time, spent) and other[0] <= time and other[1] <= spent for other in points)
        meets = choice["in_time"] >= SURE_ENOUGH if has_limit else None
        row = choice | {"meets": meets, "on_front": bool(time < np.inf and not is_beaten)}
        keyed.append(((0, spent, time) if meets else (1, time, spent), row))
    return [row for _, row in sorted(keyed, key=lambda pair: pair[0])]
