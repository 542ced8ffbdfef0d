"""What a day of the run costs one device, for setting against a data plan or a battery.

A mean is over all of a tier's devices, also those that took no part. Energy that is not known is null,
never 0.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from fedsim.clock import DAY, SECOND
from fedsim.results.analysis.devices.held_back import BILLED, CostsOf, HeldBack, held_back
from fedsim.results.analysis.devices.life import Chances, device_life
from fedsim.results.analysis.devices.spending import SPENDING, busiest
from fedsim.results.analysis.group_scores import listed_devices
from fedsim.results.analysis.log_passes import totals_by
from fedsim.results.analysis.participation import participations
from fedsim.results.analysis.refusals import refusal_costs
from fedsim.results.folder import write_json
from fedsim.results.run_files import RunFiles
from fedsim.scenario.world.profile import Tier
from fedsim.world.population.population import Population
from fedsim.world.traces.intervals import Ints
from fedsim.world.workload import Workload

_SAMPLE = 2000
_MOMENTS = 48
_DAY = DAY / SECOND


def _by_tier(run: RunFiles, population: Population) -> pd.DataFrame:
    """Attempts, days spent in them, bytes and joules, and the most of the last two for a device in a day."""
    names = [tier.name for tier in population.tiers]
    columns = dict.fromkeys(("admitted", "ended", *SPENDING, *BILLED))
    totals = totals_by(run, "tier", *columns).reindex(names, fill_value=0)
    used = totals_by(run, "tier", *BILLED, outcome="aggregated").reindex(names, fill_value=0)
    (most_bytes, most_joules), device_days = busiest(run, population)
    return totals.assign(
        busy=(totals.ended - totals.admitted) / _DAY,
        bytes=totals.bytes_up + totals.bytes_down,
        billed=totals[list(BILLED)].sum(axis=1),
        billed_if_used=used[list(BILLED)].sum(axis=1) / used.attempts.clip(lower=1),
        joules=totals.joules_compute + totals.joules_radio,
        most_bytes=most_bytes,
        most_joules=most_joules,
        device_days=device_days,
    )


def _held(run: RunFiles, population: Population, costs_of: CostsOf, samples: list[Ints]) -> list[HeldBack]:
    """For each sample, with a row for each device and a column for each moment. The last is the run's end."""
    devices = np.concatenate(samples)
    moments = (np.arange(_MOMENTS) + np.random.default_rng(0).random((len(devices), _MOMENTS))) / _MOMENTS
    times = (np.c_[moments, np.ones(len(devices))] * run.summary["virtual_seconds"] * SECOND).astype(np.int64)
    masks = held_back(run, population, costs_of, np.repeat(devices, _MOMENTS + 1), times.ravel())
    starts = np.cumsum([len(sample) for sample in samples])[:-1]
    return list(map(HeldBack, *(np.split(mask.reshape(times.shape), starts) for mask in masks)))


def _turned_away(run: RunFiles, population: Population, eager: np.ndarray, means: pd.DataFrame) -> np.ndarray:
    """A device's check-ins in a day that are turned away, for each tier of `means`, which has its `size`.

    `eager` is a device's weight times the share of the time for which it is willing and idle.
    """
    days = run.summary["virtual_seconds"] / _DAY
    scenario = run.scenario
    is_uneven = scenario.outages or scenario.population.rest or scenario.participation_cap
    period = (population.availability.period or 0) / DAY
    # Some hours' count says nothing of the hours in which devices are away.
    is_counted = (days >= period or scenario.server.pace is not None) if period else is_uneven
    if (counted := run.summary.get("turned_away")) and is_counted:
        shares = eager if eager.any() else np.ones(len(eager))
        return counted["check_ins"] / days * shares / (shares @ means["size"])
    if scenario.server.pace is not None:
        return np.full(len(eager), run.summary["refused"] / population.size / days)
    return np.maximum(eager * DAY / population.check_in_interval - means.attempts.to_numpy(), 0)


def _unevenness(run: RunFiles, attempts: np.ndarray, sizes: np.ndarray, costs: list[np.ndarray]) -> float:
    """From how many more pairs of attempts share a device than chance gives. `attempts` are by tier."""
    days = run.summary["virtual_seconds"] / _DAY
    if days < 1:  # within a day, some devices have not had their hours yet
        return 0.0
    histogram = run.cached(participations)
    counts = np.arange(len(histogram))
    pairs = float(histogram @ (counts * (counts - 1) / 2))
    rates = [each["check_in_rate"] for each in costs]
    spreads = np.array([np.mean(each**2) / (each.mean() ** 2 or 1) for each in rates])
    by_chance = float((attempts.astype(float) ** 2 / sizes) @ spreads) / 2
    by_chance *= 1 + days % 1 * (1 - days % 1) / days**2  # some devices have had their hours once more
    return pairs / by_chance - 1 if pairs - 3 * np.sqrt(pairs) > 1.1 * by_chance > 0 else 0.0


def _chances(run: RunFiles, tier: Tier, unevenness: float) -> Chances:
    rounds = len(run.closings) * _DAY / run.summary["virtual_seconds"]
    per_day = rounds if rounds and run.scenario.server.mode == "sync" else np.inf
    wakings = DAY / tier.wakes_every if tier.wakes_every else np.inf
    return Chances(min(per_day, wakings), run.scenario.participation_cap or np.inf, unevenness)


def _rows(
    run: RunFiles, population: Population, workload: Workload, costs_of: CostsOf
) -> Iterator[dict[str, Any]]:
    devices = listed_devices(population, run.scenario.seed)
    tiers = population.tier_of(devices)
    numbers = np.unique(tiers)
    samples = [devices[tiers == number][:_SAMPLE] for number in numbers]
    sizes = population.tier_sizes[numbers]
    totals = _by_tier(run, population).iloc[numbers]
    means = totals.div(sizes * run.summary["virtual_seconds"] / _DAY, axis=0).assign(size=sizes)
    held = _held(run, population, costs_of, samples)
    eager = np.empty(len(samples))
    for place, (sample, busy, each) in enumerate(zip(samples, means.busy, held, strict=True)):
        willing = population.available_share(sample) * (1 - (each.flat | each.over_cap)[:, :-1].mean(axis=1))
        busy *= population.tiers[numbers[place]].wakes_every is None  # a waking seldom falls into an attempt
        eager[place] = (population.check_in_weights(sample, workload) * np.maximum(willing - busy, 0)).mean()
    turned_away = _turned_away(run, population, eager, means)
    device_costs = list(map(costs_of, samples))
    unevenness = _unevenness(run, totals.attempts.to_numpy(), sizes, device_costs)
    for place, (number, sample, (flat, over_cap)) in enumerate(zip(numbers, samples, held, strict=True)):
        tier = population.tiers[number]
        mean = means.iloc[place]
        total = totals.iloc[place]
        row = {"tier": tier.name, "attempts": mean.attempts, "turned_away": turned_away[place]}
        refusal = refusal_costs(run.scenario, population, population.trait_columns(sample, workload))
        each_refusal = {
            "bytes": refusal.bytes_up + refusal.bytes_down,
            "joules": np.nan_to_num(refusal.joules),
        }
        for name, refusals in each_refusal.items():
            costs = {
                "attempts": mean[name],
                "turned_away": turned_away[place] * refusals.mean(),
                "participant": total[name] / total.device_days if mean.attempts else np.nan,
                "busiest": total[f"most_{name}"] if mean.attempts else np.nan,
            }
            known = name == "bytes" or tier.gives_power
            row |= {f"{name}_{part}": float(cost) if known else None for part, cost in costs.items()}
        lasting = max(1 - flat[:, :-1].mean(), 1e-9)
        day = {"bytes": mean.billed, "joules": mean.joules, "turned_away": turned_away[place]}
        # Those that were cut short count as parts of a whole one, or the worst months would seem too small.
        day["attempts"] = min(mean.attempts, mean.billed / (total.billed_if_used or 1))
        day = {name: amount / lasting for name, amount in day.items()}
        row["flat_share"] = float(flat[:, -1].mean()) if tier.runs_flat else None
        was_over_cap = np.asarray(over_cap.any(axis=1))
        chances = _chances(run, tier, unevenness)
        seconds = run.summary["virtual_seconds"]
        yield row | device_life(tier, device_costs[place], day, was_over_cap, chances, seconds)


def device_day(
    run: RunFiles, population: Population, workload: Workload, costs_of: CostsOf
) -> list[dict[str, Any]]:
    has_days = not run.deployed and run.summary["virtual_seconds"]
    return list(_rows(run, population, workload, costs_of)) if has_days else []


def write_device_day(run: RunFiles, population: Population, workload: Workload, costs_of: CostsOf) -> None:
    write_json(run.folder / "device_day.json", device_day(run, population, workload, costs_of))
