"""Notes on a profile whose figures, though valid, probably do not mean what their author wants."""

from fedsim.clock import SECOND, format_seconds
from fedsim.scenario.units import TIME
from fedsim.scenario.world.outage import Outage
from fedsim.scenario.world.profile import Tier

RARE_CHECK_INS = 0.5
"""For each waking."""


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - 5:,} more" if names[5:] else ""
    return f"{'tiers' if names[1:] else 'tier'} {', '.join(names[:5])}{more}"


def rare_check_ins(tiers: list[Tier], interval: int) -> list[str]:
    notes = []
    for tier in tiers:
        cycle = tier.duty_cycle
        if cycle is None or cycle.awake is None or tier.wakes_every or cycle.awake == cycle.every:
            continue
        per_waking = tier.check_in_weight * cycle.awake / interval
        if per_waking < RARE_CHECK_INS:
            notes.append(
                f"Devices of tier {tier.name} wake every {TIME.format(cycle.every)}, but check in only "
                f"once in {format_seconds(cycle.every / per_waking / SECOND)}, since they do so at random "
                'while awake. If they check in whenever they wake, set duty_cycle.check_in = "on_wake".'
            )
    return notes


def cycles_within_a_trace(tiers: list[Tier]) -> list[str]:
    """For a population whose availability is a trace."""
    if not (names := [tier.name for tier in tiers if tier.duty_cycle]):
        return []
    return [
        f"The duty cycle of {_listed(names)} applies on top of the availability trace: a device checks "
        "in only when both allow it. If the trace records the wakings themselves, give only one of the two."
    ]


def unscaled_compute(names: list[str]) -> list[str]:
    """`names` are the tiers whose time per example names no model."""
    if not names:
        return []
    return [
        f"Training time ignores the model in {_listed(names)}: compute is a time per example, and no "
        "compute_model says on which model it was measured."
    ]


def outages_of_nobody(outages: list[Outage], time_zones: list[int]) -> list[str]:
    return [
        f"Outage {number} cuts off nobody: none of its time_zones is in population.time_zones."
        for number, outage in enumerate(outages, 1)
        if outage.time_zones and not set(outage.time_zones) & set(time_zones)
    ]
