"""When a device holds back because its battery or its data cap would not last another attempt.

Check-ins that are turned away are not simulated one by one, so a device is charged for as many as it would
be expected to make. The simulated fleet compiles these functions, and the report calls them on columns.
"""

from typing import Any

import numpy as np

from fedsim.clock import NEVER, SECOND
from fedsim.scenario.world.profile import Tier

LIMITS = np.dtype(
    [
        *((name, np.float64) for name in ("battery", "idle_power", "cap")),
        *((name, np.int64) for name in ("period", "on_wake", "applies")),
    ]
)
"""Of a tier. What does not limit it is infinite."""
COSTS = ("check_in_rate", "refusal_bytes", "refusal_joules", "attempt_bytes", "attempt_joules")
"""Of a device: its check-ins in a nanosecond, and the billed bytes and the energy of each kind of them."""


def tier_limits(tiers: list[Tier]) -> np.ndarray:
    rows = [
        (
            tier.battery if tier.runs_flat else np.inf,
            tier.idle_power or 0,
            tier.data_cap.bytes if tier.data_cap else np.inf,
            tier.data_cap.period if tier.data_cap else 2**62,
            tier.wakes_every is not None,
            tier.runs_flat or tier.data_cap is not None,
        )
        for tier in tiers
    ]
    return np.array(rows, LIMITS)


def check_ins_replaced(limits: Any, costs: Any, away: Any) -> Any:
    """By an attempt that keeps its device `away` for so long: its own, and those that it would have made."""
    missed = costs["check_in_rate"] * away
    return 1 + missed - missed % 1 * limits["on_wake"]


def is_over_cap(limits: Any, costs: Any, now: Any, spent: Any, replaced: Any) -> Any:
    """`spent` and `replaced` are the sums over the device's attempts in the current period."""
    refusals = np.maximum(np.floor(costs["check_in_rate"] * (now % limits["period"])) - replaced, 0)
    return spent + refusals * costs["refusal_bytes"] + costs["attempt_bytes"] > limits["cap"]


def is_flat(limits: Any, costs: Any, now: Any, spent: Any, replaced: Any) -> Any:
    """`spent` and `replaced` are the sums over all of the device's attempts."""
    most = np.maximum(limits["cap"] - costs["attempt_bytes"], 0) / costs["refusal_bytes"] / limits["period"]
    refusals = np.maximum(np.floor(np.minimum(costs["check_in_rate"], most) * now) - replaced, 0)
    drained = spent + refusals * costs["refusal_joules"] + limits["idle_power"] * now / SECOND
    return drained + costs["attempt_joules"] > limits["battery"]


def held_back_until(limits: np.ndarray, costs: np.ndarray, now: int, budgets: np.ndarray) -> np.ndarray:
    """For devices whose attempts have the sums `budgets`. It is 0 for one that does not hold back."""
    period = now // limits["period"]
    is_current = budgets["period"] == period
    spent = budgets["bytes"] * is_current
    over_cap = is_over_cap(limits, costs, now, spent, budgets["replaced_in_period"] * is_current)
    flat = is_flat(limits, costs, now, budgets["joules"], budgets["replaced"])
    return np.where(flat, NEVER, over_cap * (period + 1) * limits["period"])
