"""The population as a function: a device's traits are computed from its number when they are needed.

Nothing is stored for a device, so the same seed always gives it the same traits, and a billion cost no
memory.
"""

import math
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedsim.clock import SECOND
from fedsim.draws import Draws
from fedsim.errors import InputError
from fedsim.scenario.scenario import Scenario
from fedsim.scenario.units import FLOP_RATE, format_bytes
from fedsim.scenario.world.profile import Tier, load_profile
from fedsim.world.budgets import tier_limits
from fedsim.world.energy import energy_columns, tier_powers
from fedsim.world.network.capacities import device_quota
from fedsim.world.network.losses import Timeouts, window_limit
from fedsim.world.network.tcp import header_bytes
from fedsim.world.network.topology import NO_CELL, Topology
from fedsim.world.population.attackers import Attackers
from fedsim.world.population.availability import DutyCycled, TimeZones, build_availability, random_cycle
from fedsim.world.population.wakings import Shuffle, Wakings
from fedsim.world.profiles.hardware import Hardware
from fedsim.world.profiles.warnings import (
    cycles_within_a_trace,
    outages_of_nobody,
    rare_check_ins,
    unscaled_compute,
)
from fedsim.world.traces.intervals import Ints
from fedsim.world.workload import Workload


@dataclass(slots=True)
class Traits:
    """Of a device, or of many as columns. Rates and the round trip are means, after lost packets."""

    device: int
    tier: int
    time_per_example: float
    uplink: float
    downlink: float
    round_trip: float


class Population:
    def __init__(self, scenario: Scenario) -> None:
        table = scenario.population
        seed = scenario.seed
        self.size = table.size
        self.profile = load_profile(table.profile)
        self.tiers = self.profile.tiers
        self.hardware = Hardware(self.tiers, seed)
        self.notes = list(dict.fromkeys(self.hardware.notes))
        """What a user should know about how the inputs were read."""
        self.availability = build_availability(table, seed, self.notes)
        if any(map(random_cycle, self.tiers)):
            self.availability = DutyCycled(self.availability, self.tiers, self.tier_of, seed)
        self.attackers = Attackers(scenario)
        self._empty_outages = outages_of_nobody(scenario.outages, table.time_zones)
        self._follows_trace = table.availability.kind == "trace"
        self.check_in_interval = table.check_in_interval
        self.speedup = table.speedup
        self.left_out = 0
        """The devices that lack the memory for the workload."""
        self._workload: Workload | None = None
        self._zones = TimeZones(table.time_zones, seed)
        self._zone_names = sorted(set(table.time_zones))
        self._tells_zone = len(self._zone_names) > 1
        self.tier_weights = np.array([self._weight(tier) for tier in self.tiers], float)
        self.powers = tier_powers(self.tiers)
        self.limits = tier_limits(self.tiers)
        self.batteries = np.array([tier.battery for tier in self.tiers], float)
        self.startups = np.array([tier.startup or 0 for tier in self.tiers]) / self.speedup.compute
        self._losses = np.array([tier.loss or 0 for tier in self.tiers], float)
        self.delivered_shares = 1 - self._losses
        self.timeouts = Timeouts(self._losses, scenario.network.transport == "tcp")
        self.in_flops = np.array(
            [each is FLOP_RATE for each in self.hardware.quantities["compute"].dimensions]
        )
        self._timed_flops = np.array(
            [tier.compute_model and tier.compute_model.flops for tier in self.tiers], float
        )
        self.scales_with_model = self.in_flops | ~np.isnan(self._timed_flops)
        shares = np.cumsum([tier.share for tier in self.tiers])
        self._tier_ends = np.rint(shares / shares[-1] * self.size).astype(np.int64)
        self._tier_starts = np.r_[0, self._tier_ends[:-1]]
        self.tier_sizes = self._tier_ends - self._tier_starts
        # A stride near the golden section scatters the tiers, and keeps their shares exact.
        self._order = Shuffle(self.size, Draws(seed, "tier").integer(), 0.6180339887)
        self.wakings: Wakings | None = None
        if any(tier.wakes_every for tier in self.tiers):
            self.wakings = Wakings(self.tiers, self.tier_sizes, self.locate, self._devices_at, seed)
        self.topology = Topology(scenario, self.tiers, self.tier_sizes, self.locate)
        self.quotas = {key: device_quota(scenario, key) for key in ("downlink", "uplink")}
        """What the broker allows a device's connection."""
        self._has_ideal_links = scenario.network.transport == "ideal"

    def _weight(self, tier: Tier) -> float:
        """The check-ins of an available device in one `check_in_interval`."""
        return self.check_in_interval / tier.wakes_every if tier.wakes_every else tier.check_in_weight

    def _devices_at(self, tier: int, places: Ints) -> Ints:
        return self._order.undo(places + self._tier_starts[tier])

    def tier_of(self, devices: Ints) -> Ints:
        return np.searchsorted(self._tier_ends, self._order.apply(devices), side="right")

    def locate(self, devices: Ints) -> tuple[Ints, Ints]:
        """Each device's tier, and its number within the tier."""
        places = self._order.apply(devices)
        tiers = np.searchsorted(self._tier_ends, places, side="right")
        return tiers, places - self._tier_starts[tiers]

    @property
    def top_weight(self) -> float:
        return float(self.tier_weights.max()) * max(1, self.attackers.check_in_weight)

    def warnings(self) -> list[str]:
        """Of figures that a simulation will take otherwise than they were probably meant."""
        unscaled = [self.tiers[number].name for number in np.flatnonzero(~self.scales_with_model)]
        return [
            *rare_check_ins(self.tiers, self.check_in_interval),
            *(cycles_within_a_trace(self.tiers) if self._follows_trace else []),
            *unscaled_compute(unscaled),
            *self._empty_outages,
        ]

    def check_memory(self, workload: Workload) -> None:
        """Count the devices that cannot hold the model, and refuse a population of such devices alone."""
        if workload == self._workload:
            return
        memory = self.hardware.quantities["memory"]
        short = {}
        for index, size in enumerate(self.tier_sizes.tolist()):
            values = memory.columns[index].values if index in memory.columns else memory.medians[[index]]
            need = workload.memory_of(index)
            loops, rest = divmod(size, len(values))
            if count := int(loops * (values < need).sum() + (values[:rest] < need).sum()):
                short[self.tiers[index].name] = count
        self.left_out = sum(short.values())
        reason = (
            f"the {format_bytes(workload.memory)} of memory that training needs ({workload.memory_parts})"
        )
        if self.left_out == self.size:
            raise InputError(f"no device has {reason}: choose a smaller model or another profile")
        if short:
            tiers = ", ".join(f"{count:,} of tier {name}" for name, count in short.items())
            self.notes.append(
                f"{self.left_out:,} of {self.size:,} devices are left out, lacking {reason}: {tiers}"
            )
        self._workload = workload

    def check_in_weights(self, devices: Ints, workload: Workload) -> NDArray[np.float64]:
        """Zero for a device that can never take part."""
        self.check_memory(workload)
        weights = self.tier_weights[self.tier_of(devices)]
        attackers = self.attackers
        if attackers.check_in_weight != 1:
            weights[attackers.among(devices)] *= attackers.check_in_weight
        if self.left_out:
            memory = self.hardware.quantities["memory"].of(devices, *self.locate(devices))
            weights[memory < workload.memory_of(self.tier_of(devices))] = 0
        return weights

    def time_zone_of(self, devices: Ints) -> Ints:
        """Whole hours east of the zone whose clock is virtual time."""
        return self._zones.of(devices)

    def available_share(self, devices: Ints) -> NDArray[np.float64]:
        """The part of the time for which each device can check in."""
        return self.availability.shares(devices)

    def traits(self, devices: Ints, workload: Workload) -> list[Traits]:
        columns = astuple(self.trait_columns(devices, workload))
        return list(map(Traits, *(column.tolist() for column in columns)))

    def trait_columns(self, devices: Ints, workload: Workload) -> Traits:
        tiers, places = self.locate(devices)
        drawn: dict[Draws, Any] = {}
        compute, uplink, downlink, round_trip = (
            self.hardware.quantities[key].of(devices, tiers, places, drawn)
            for key in ("compute", "uplink", "downlink", "round_trip")
        )
        faster = self.speedup
        uplink = uplink * faster.uplink
        downlink = downlink * faster.downlink
        round_trip = round_trip / faster.round_trip
        uplink = np.minimum(uplink, self.quotas["uplink"])
        downlink = np.minimum(downlink, self.quotas["downlink"])
        if self._losses.any():
            loss = self._losses[tiers]
            limit = window_limit(round_trip, loss) if self._has_ideal_links else np.inf
            uplink, downlink = (np.minimum(rate, limit) * (1 - loss) for rate in (uplink, downlink))
            round_trip = self.timeouts.added_to(round_trip, tiers)
        per_example = np.where(self.in_flops[tiers], workload.flops_per_example / compute * SECOND, compute)
        per_example *= np.where(
            self.in_flops, 1, np.nan_to_num(workload.flops_per_example / self._timed_flops, nan=1)
        )[tiers]
        columns: tuple[Any, ...] = (
            devices,
            tiers,
            per_example / faster.compute,
            uplink,
            downlink,
            round_trip,
        )
        return Traits(*columns)

    def groups(self) -> list[dict[str, str]]:
        """All that a device tells the server about itself, by the number that `group_of` gives."""
        if not self._tells_zone:
            return [{"tier": tier.name} for tier in self.tiers]
        return [
            {"tier": tier.name, "time_zone": str(zone)} for tier in self.tiers for zone in self._zone_names
        ]

    def group_of(self, devices: Ints, traits: Traits) -> Ints:
        tiers = np.atleast_1d(traits.tier)
        if not self._tells_zone:
            return tiers
        return tiers * len(self._zone_names) + np.searchsorted(self._zone_names, self._zones.of(devices))

    def coarse_traits(self, traits: Traits) -> dict[str, str]:
        return self.groups()[self.group_of(np.array([traits.device]), traits)[0]]

    def describe(self, attempts: dict[str, NDArray[Any]]) -> dict[str, Any]:
        """The columns of attempts.parquet that follow from the device and from the other columns."""
        devices = attempts["device"]
        tiers = self.tier_of(devices)
        trace_names = self.availability.trace_names(devices)
        network = self._network_columns(attempts)
        rates = self.radio_rates(devices)
        return {
            "tier": pa.DictionaryArray.from_arrays(
                tiers.astype(np.int32), [tier.name for tier in self.tiers]
            ),
            "time_zone": self.time_zone_of(devices),
            "attacker": self.attackers.among(devices),
            "trace_device": pa.nulls(len(devices), pa.string()) if trace_names is None else trace_names,
            **energy_columns(self.powers[tiers], self.batteries[tiers], rates, attempts | network),
            **network,
        }

    def _network_columns(self, attempts: dict[str, NDArray[Any]]) -> dict[str, Any]:
        devices = attempts["device"]
        topology = self.topology
        cells = topology.cell_of(devices)
        nothing = pa.nulls(len(devices), pa.int64())
        up, down = header_bytes(attempts["bytes_up"], attempts["bytes_down"], attempts["messages"])
        columns = {
            "header_bytes_up": up,
            "header_bytes_down": down,
            "cell": pa.array(cells, mask=cells == NO_CELL) if topology.cells else nothing,
            "region": topology.region_of(devices) if topology.regions else nothing,
        }
        for key, quota in self.quotas.items():
            if quota < math.inf:
                rates = self.hardware.quantities[key].of(devices, *self.locate(devices))
                columns[f"{key}_above_quota"] = rates * getattr(self.speedup, key) > quota
        return columns

    def radio_rates(self, devices: Ints) -> list[Any]:
        """Up and down: the rates of the devices' own links while they are in use."""
        if not any(power is not None for tier in self.tiers for power in tier.radio_states):
            return [np.inf, np.inf]  # one power for all states needs no rates
        located = self.locate(devices)
        drawn: dict[Draws, Any] = {}
        return [
            self.hardware.quantities[key].of(devices, *located, drawn) * getattr(self.speedup, key)
            for key in ("uplink", "downlink")
        ]
