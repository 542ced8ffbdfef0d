"""How often a pilot's devices checked in, and at what hours. These are a scenario's keys."""

import math
from typing import Any

import numpy as np

from fedsim.clock import DAY, SECOND
from fedsim.results.quantities import number
from fedsim.scenario.units import TIME
from fedsim.scenario.world.population import Diurnal
from fedsim.scenario.world.profile import Profile
from fedsim.studies.calibration.pilot import Pilot

_DAY = DAY / SECOND
_FLAT = 0.1
"""A smaller swing around the mean rate is taken as none."""


def _first_harmonic(times: np.ndarray, counts: np.ndarray, start_hour: float) -> tuple[float, float]:
    """The swing around the mean rate, and the hour of its peak."""
    turns = np.average(np.exp(2j * np.pi * (times / _DAY + start_hour / 24)), weights=counts)
    is_noise = abs(turns) < 2.5 / math.sqrt(counts.sum())
    return 0.0 if is_noise else 2 * abs(turns), np.angle(turns) / (2 * np.pi) * 24 % 24


def _diurnal(swing: float, peak_hour: float, like: Diurnal) -> dict[str, Any]:
    """A window of `share` of the day has a swing of 2 sinc(share), and the spread of its hour damps that."""
    damping = min(swing / (2 * np.sinc(like.share)), 1)
    spread = 24 / (2 * np.pi) * math.sqrt(-2 * math.log(damping))
    fitted = {"peak_hour": round(float(peak_hour), 1) % 24, "spread_hours": round(abs(spread), 1)}
    return like.model_dump() | fitted


def fit_check_ins(pilot: Pilot, profile: Profile) -> tuple[str, dict[str, Any]]:
    """A sentence, and the keys that give a scenario this rate and daily shape."""
    scenario = pilot.scenario
    events = pilot.check_ins
    if events.empty or not (pilot.devices and pilot.seconds):
        return "The pilot does not show how often devices check in.", {}
    total = events["count"].sum()
    each_day = total / pilot.devices / pilot.seconds * _DAY
    words = f"A device checked in {number(each_day)} times a day"
    words += f" ({total:,.0f} check-ins, ±{2 / math.sqrt(total):.1%})"
    if scenario is None:
        words += ", if the table has every check-in and every device"
    if (scenario and scenario.server.pace is not None) or any(tier.duty_cycle for tier in profile.tiers):
        return f"{words}, as server.pace or the tiers' duty cycles had it.", {}
    pattern = scenario and scenario.population.availability
    like = pattern if isinstance(pattern, Diurnal) else Diurnal()
    timed = events.dropna()
    days = round(pilot.seconds / _DAY - 0.45)  # a table's rows begin and end within its days
    keys: dict[str, Any] = {}
    available = 1.0
    if days and timed["count"].sum() >= 0.9 * total:
        timed = timed[timed.time < timed.time.min() + days * _DAY]
        swing, peak_hour = _first_harmonic(timed.time.to_numpy(), timed["count"].to_numpy(), like.start_hour)
        each_day = timed["count"].sum() / pilot.devices / min(days, pilot.seconds / _DAY)
        keys["population.availability"] = "always"
        if swing > _FLAT:
            available = like.share
            keys = {"population.availability": _diurnal(swing, peak_hour, like), "population.time_zones": [0]}
            words += f", most often at hour {peak_hour:.1f}"
    elif pattern and pattern.kind != "always":
        return f"{words}. It would take the check-ins of a whole day to show their daily shape.", {}
    else:
        words += ", at the pilot's hours"
    busy = pilot.attempts.seconds.mean() * timed["count"].eq(1).sum() / pilot.devices / pilot.seconds
    weight = sum(tier.share * tier.check_in_weight for tier in profile.tiers)
    interval = max(available - busy, 0.01) * weight * _DAY / each_day
    if scenario:
        own = TIME.format(scenario.population.check_in_interval)
        words += (
            f". The pilot's scenario asked for one every {own}: if your fleet's will differ, keep its own"
        )
    return f"{words}.", keys | {"population.check_in_interval": f"{float(f'{interval:.3g}'):g} s"}
