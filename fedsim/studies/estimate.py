"""What `fedsim check` says: a forecast, a short trial for the wall time, and settings that contradict.

The trial starts as a run does, so a scenario gets an estimate only if its run would start.
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import Any

from fedsim.protocol.secagg.plan import plan_secure
from fedsim.results.quantities import BYTE_UNITS, TIME_UNITS, format_quantity, money, number, percent
from fedsim.results.trackers import build_trackers
from fedsim.runtime.setup import Setup
from fedsim.scenario.run import BROKERS
from fedsim.scenario.scenario import Scenario
from fedsim.studies.forecast import forecast, has_unpriced_cdn, sizes_of
from fedsim.studies.replay import trial
from fedsim.text import counted
from fedsim.updates.privacy.mechanisms import Privacy
from fedsim.updates.stage import Stage

TRIAL_SECONDS = (2, 15)
"""The trial stops at the first round after the shorter time, or else at the longer."""


def _time(seconds: float) -> str:
    return format_quantity(seconds, TIME_UNITS)


def _bytes(size: float) -> str:
    return format_quantity(size, BYTE_UNITS)


def _wall_seconds(setup: Setup, rounds: int) -> float | None:
    """From the pace of the first rounds, leaving out the start-up. A user's own broker is not contacted."""
    scenario = setup.scenario
    if scenario.run.broker not in BROKERS:
        run = scenario.run.model_copy(update={"broker": "memory"})
        setup = replace(setup, scenario=scenario.model_copy(update={"run": run}))
    ends = trial(setup, rounds, *TRIAL_SECONDS).walls
    if not (ends and rounds):
        return None
    if rounds <= len(ends):
        return ends[rounds - 1]
    first = (len(ends) - 1) // 4
    pace = (ends[-1] - ends[first]) / (len(ends) - 1 - first) if len(ends) > 1 else ends[0]
    return ends[-1] + (rounds - len(ends)) * pace


def contradictions(scenario: Scenario, figures: dict[str, Any]) -> Iterator[str]:
    """Settings under which a deployment would not do what the simulation does, or the bill misleads."""
    deployment = scenario.deployment
    if (times := figures["peak_check_ins"] / deployment.check_ins_per_second) > 1:
        yield (
            f"Devices check in up to {number(figures['peak_check_ins'])} times a second, which is "
            f"{number(times)} times deployment.check_ins_per_second. A real server would drop the rest: "
            "raise that key, set server.pace, or lengthen population.check_in_interval."
        )
    if scenario.server.mode == "sync" and (scenario.server.deadline or 0) > deployment.longest_attempt:
        yield "server.deadline is longer than deployment.longest_attempt, after which real devices give up."
    if scenario.network.cdn is None and scenario.prices.cdn_per_gb:
        yield "prices.cdn_per_gb has no effect without network.cdn."
    if has_unpriced_cdn(scenario):
        yield "Downloads come from network.cdn, which has no price: set prices.cdn_per_gb."


def _warnings(scenario: Scenario, figures: dict[str, Any]) -> Iterator[str]:
    yield from contradictions(scenario, figures)
    simulated = figures["simulated"]
    if figures["upload_bytes"] * scenario.server.places > scenario.deployment.upload_memory:
        yield "The uploads in flight may need more than deployment.upload_memory, and would then wait."
    if simulated["may_drift"]:
        yield (
            "Later outages, devices or budgets that run out, and the time that returning devices save on a "
            "frozen base are not in these figures."
        )
    if not simulated["whole"] and simulated["virtual_seconds"] < (simulated["period_seconds"] or 0):
        yield "Less than one period of the availability was simulated, and the pace may differ later."
    if figures["status"] == "starved":
        after = f"After {counted(figures['rounds'], 'round')} the" if figures["rounds"] else "The"
        yield f"{after} run starves, because {figures['starved_because']}."
    elif not figures["rounds"]:
        yield f"No round is completed in {counted(figures['attempts'], 'attempt')}."


def _after(stage: Stage, rounds: int) -> Stage:
    """Privacy's note tells what so many rounds spend."""
    if isinstance(stage, Privacy):
        stage = copy(stage)
        stage.rounds = rounds
    return stage


def after_rounds(setup: Setup, rounds: int) -> Setup:
    """For its notes."""
    stages = [_after(stage, rounds) for stage in setup.pipeline_spec.stages]
    return replace(setup, pipeline_spec=replace(setup.pipeline_spec, stages=stages))


def estimate(setup: Setup) -> dict[str, Any]:
    """The set-up is used up."""
    scenario = setup.scenario
    spec = setup.pipeline_spec
    build_trackers(scenario)  # refuses one that is not installed
    is_masked = scenario.secure_aggregation.enabled
    upload = plan_secure(scenario, spec, False).ring.packed_size if is_masked else len(spec.blank_update)
    sizes = {"download_bytes": len(spec.blank_model), "upload_bytes": upload}
    figures = forecast(scenario, sizes_of(setup)) | sizes
    notes = after_rounds(setup, figures["rounds"]).notes()
    figures["wall_seconds"] = _wall_seconds(setup, figures["rounds"])
    return figures | {"notes": notes, "warnings": list(_warnings(scenario, figures))}


def _basis(simulated: dict[str, Any]) -> str:
    if simulated["whole"]:
        return "The timing of all of it was simulated."
    first = f"The first {counted(simulated['rounds'], 'round')} ({_time(simulated['virtual_seconds'])})"
    period = simulated["period_seconds"]
    if period and (periods := simulated["virtual_seconds"] // period):
        whole = counted(periods, "whole period")
        return (
            f"{first} were simulated, and the rest repeats {whole} of the availability, of {_time(period)}."
        )
    return f"{first} were simulated, and the rest goes at their pace."


def _totals(figures: dict[str, Any], scenario: Scenario) -> Iterator[str]:
    stop = scenario.stop
    has_score = stop.accuracy is not None or stop.metric is not None
    opening = "For every" if not (stop.rounds or stop.virtual_time) else "At most" if has_score else "In all"
    yield (
        f"{opening} {counted(figures['rounds'], 'round')}: about {_time(figures['virtual_seconds'])} of "
        f"virtual time, {counted(figures['attempts'], 'attempt')} and {_bytes(figures['bytes'])} of traffic."
    )
    if figures["turned_away"]:
        refused = counted(figures["turned_away"], "check-in")
        yield f"The server turns away {refused}, with another {_bytes(figures['turned_away_bytes'])}."
    if (cost := figures["cost"])["total"]:
        share = percent(cost["turned_away"] / cost["total"])
        yield f"The bill is about {money(cost['total'])}, and {share} of it is for those turned away."
    yield _basis(figures["simulated"])
    if figures["wall_seconds"] is None:
        yield f"On this machine the first round did not close within {TRIAL_SECONDS[1]} s."
    else:
        without = "" if scenario.run.broker in BROKERS else ", plus your broker's time: it was not contacted"
        yield f"On this machine the run takes about {_time(figures['wall_seconds'])}{without}."


def in_words(figures: dict[str, Any], scenario: Scenario) -> list[str]:
    return [
        *(f"Note: {note}" for note in figures["notes"]),
        f"A device downloads {_bytes(figures['download_bytes'])} and uploads "
        f"{_bytes(figures['upload_bytes'])} in each attempt.",
        *(_totals(figures, scenario) if figures["rounds"] else ()),
        *(f"Warning: {warning}" for warning in figures["warnings"]),
    ]
