"""Keeps the engine supplied with the devices that check in, by chance or by appointment.

Which device checks in, and when, never depends on how many were drawn at once. So the sizes of blocks are
chosen for speed alone, and none of them is stored.
"""

import math
from functools import cached_property

import numpy as np

from fedsim.clock import NEVER, SECOND
from fedsim.errors import InputError
from fedsim.protocol.batches import Grant
from fedsim.runtime.device_costs import device_costs
from fedsim.runtime.setup import Setup
from fedsim.runtime.sim.candidates import Candidates
from fedsim.runtime.sim.engine.arrays import CANDIDATE
from fedsim.runtime.sim.engine.engine import blank_budgets
from fedsim.runtime.sim.pace.appointments import Appointments
from fedsim.runtime.sim.pace.crowd import Crowd, CrowdState, Reserve
from fedsim.state import stored_as
from fedsim.world.budgets import held_back_until
from fedsim.world.population.arrivals import LISTABLE, Arrivals
from fedsim.world.population.oracle import as_the_oracle_sees
from fedsim.world.population.outages import Outages

STEERED_ONE_BY_ONE = 100_000
"""A larger population is steered as a `Crowd`."""
FUTILE_REFUSALS = 500_000
POLLING_REFUSALS = (10_000, 3_000_000)
"""The least and the most. Between them, it is three for each appointment."""
POLLING_PACE = SECOND // 100
LARGEST_BLOCK = 16_384
MOST_SLICES = 64
REMEMBERED_DEVICES = 1_000_000
"""Beyond so many, idle devices are forgotten, unless a cap needs their counts. That keeps memory flat."""
_NO_CANDIDATES = np.zeros(0, CANDIDATE)


@stored_as(
    "check_ins",
    appointments="_stored_appointments",
    crowd="_stored_crowd",
    refused_before="_refused_before",
    admitted_before="_admitted_before",
    kept_devices="_kept_devices",
)
class CheckInScheduler:
    def __init__(self, setup: Setup, candidates: Candidates, longest_wait: int, reserve: Reserve) -> None:
        scenario = setup.scenario
        population = setup.population
        self._pace = scenario.server.pace
        outages = Outages(scenario.outages, population)
        if scenario.server.is_oracle:
            population = as_the_oracle_sees(population)
        self._is_synchronous = scenario.server.mode == "sync"
        may_pause = not self._is_synchronous and self._pace is None
        self.arrivals = Arrivals(population, setup.workload, outages, scenario.seed, may_pause)
        self.engine = candidates.new_engine(longest_wait, self.arrivals.pauses)
        self._setup = setup
        self._candidates = candidates
        self._size = population.size
        self._is_capped = scenario.participation_cap is not None
        self._futile = max(FUTILE_REFUSALS, 10 * scenario.server.places)  # more than one window holds
        self._refused_before = 0
        self._admitted_before = 0
        self._kept_devices = 0
        self.appointments = Appointments(self.engine, self.arrivals, candidates)
        self.crowd: Crowd | None = None
        if self._pace is not None and population.size > STEERED_ONE_BY_ONE:
            self.crowd = Crowd(setup, self.engine, self.arrivals, candidates, self.appointments, reserve)
        self.drawn = 0
        """Candidates so far, on which the simulator's own time depends."""
        self.most_drawn = math.inf
        self._wanted = 256
        self._used_in_stream = 0
        self._kept_per_slice = math.inf
        self._quiet_since = (-1, 0)
        """The number of check-ins so far, and the stream's time since which there has been no other."""

    @property
    def refused(self) -> int:
        """Check-ins that were simulated, and not admitted."""
        return int(self.engine.progress["refused"])

    @property
    def admitted(self) -> int:
        return int(self.engine.progress["admitted"])

    @property
    def is_polling(self) -> bool:
        """Whether the pace is so short that the run does little but turn the same devices away."""
        if (self._pace or NEVER) > POLLING_PACE:
            return False
        queued = len(self.appointments) + (self.crowd.anonymous_places if self.crowd else 0)
        fewest, most = POLLING_REFUSALS
        return self.refused - self._refused_before > min(max(3 * queued, fewest), most)

    def next_restart(self, now: int) -> int:
        """The fleet must not pass this moment without a call of `follow`."""
        return self.crowd.planned_until if self.crowd else self.arrivals.next_restart(now)

    def follow(self, grant: Grant, window: int) -> None:
        """Call before the fleet advances."""
        engine = self.engine
        progress = engine.progress
        now = engine.now
        stream = window if self._is_synchronous else self.arrivals.stream_at(now)
        if self.crowd:
            self.crowd.follow(grant)
        if stream != self.arrivals.stream:
            self.arrivals.restart(stream, now)
            progress["shift"] = 0
            progress["position"] = max(now, progress["position"]) if self._is_synchronous else now
            progress["served_weight"] = 0
            self._wanted = int(1.1 * (self._used_in_stream + engine.cursors["candidate"])) + 16
            self._used_in_stream = 0
            self._quiet_since = (-1, 0)
            engine.supply_candidates(_NO_CANDIDATES, now, 0, False)
        if self.admitted > self._admitted_before:
            self._admitted_before = self.admitted
            self._refused_before = self.refused
        elif self._pace is None and self.refused - self._refused_before > self._futile:
            raise InputError(
                f"server.selector: turned down {self._futile:,} check-ins in a row while places were free. "
                "If it waits for a group that never comes, give that group no share"
            )

    def supply_candidates(self, window: int) -> None:
        if self.crowd:
            return self.crowd.supply_candidates()
        engine = self.engine
        arrivals = self.arrivals
        shift = int(engine.progress["shift"])
        start = max(int(engine.progress["position"]), engine.now - shift)
        if used := int(engine.cursors["candidate"]):
            self._used_in_stream += used
            self._wanted = 2 * used + 16
        check_ins = int(engine.progress["serial"])
        if check_ins != self._quiet_since[0]:
            self._quiet_since = (check_ins, start)
        elif start - self._quiet_since[1] >= arrivals.slice_length:  # look further ahead
            chance = self._next_chance(start + shift, window)
            self._quiet_since = (check_ins, start)
            if chance > start + shift:
                return engine.supply_candidates(
                    _NO_CANDIDATES, NEVER if chance >= NEVER else chance - shift, 0, True
                )
        wanted = min(self._wanted, LARGEST_BLOCK)
        slices = min(max(math.ceil(wanted / self._kept_per_slice), 1), MOST_SLICES)
        if not (self._is_synchronous or arrivals.pauses):  # most would pass while the server has no room
            slices = 1
        block, kept = arrivals.draw(start, shift, slices, wanted)
        self.drawn += len(block.times)
        if self.drawn > self.most_drawn:
            raise InputError("its check-ins would take too long to replay; run it to see its effect")
        self._kept_per_slice = max(kept, wanted / 4) / slices
        engine.supply_candidates(self._candidates.describe(block), block.end, arrivals.longest_shift, False)

    def _next_chance(self, now: int, window: int) -> int:
        """No device can check in before this, unless an attempt ends first."""
        if self._size > max(LISTABLE, self.engine.cursors["devices"]):
            return self.arrivals.next_chance(now, None)
        known = self.engine.known_devices()
        free_at = np.zeros(self._size, np.int64)
        free_at[known["device"]] = np.where(known["window"] == window, NEVER, known["free_at"])
        if self.engine.arrays.limits["applies"].any():
            free_at = np.maximum(free_at, self._held_back_until(now))
        return self.arrivals.next_chance(now, free_at)

    @cached_property
    def _costs(self) -> np.ndarray:
        return device_costs(self._setup, np.arange(self._size))

    @cached_property
    def _limits(self) -> np.ndarray:
        return self.engine.arrays.limits[self._setup.population.tier_of(np.arange(self._size))]

    def _held_back_until(self, now: int) -> np.ndarray:
        """By device, for its data cap or its battery."""
        known = self.engine.known_budgets()
        budgets = blank_budgets(self._size)
        budgets[known["device"]] = known
        return held_back_until(self._limits, self._costs, now, budgets)

    def book(self, time: int, device: int) -> None:
        """Appointments are booked in the order of their times."""
        self.appointments.book(time, device)
        if self.crowd:
            self.crowd.book(time, device)

    def describe(self, times: np.ndarray, devices: np.ndarray) -> np.ndarray:
        """As candidates that come at these times."""
        return self._candidates.describe(self.arrivals.at(times, devices))

    @property
    def _stored_appointments(self) -> np.ndarray:
        return self.appointments.before()

    @_stored_appointments.setter
    def _stored_appointments(self, appointments: np.ndarray) -> None:
        for time, device in appointments.tolist():
            self.appointments.book(time, device)

    @property
    def _stored_crowd(self) -> CrowdState | None:
        return self.crowd.state if self.crowd else None

    @_stored_crowd.setter
    def _stored_crowd(self, state: CrowdState | None) -> None:
        if self.crowd and state:
            self.crowd.restore(state)
        else:  # a run that began to steer device by device goes on so
            self.crowd = None

    def round_closed(self, window: int) -> None:
        engine = self.engine
        if engine.cursors["devices"] < max(REMEMBERED_DEVICES, 2 * self._kept_devices):
            return
        known = engine.known_devices()
        needed = (known["free_at"] > engine.now) | (known["window"] == window)
        if self._is_capped:
            needed |= known["count"] > 0
        else:  # a device's draws depend on its count, which starts again, and they must not repeat
            engine.progress["first_participation"] += int(known["count"].max())
        self._kept_devices = int(needed.sum())
        engine.keep_devices(known[needed], self._kept_devices)
