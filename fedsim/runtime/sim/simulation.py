"""The round loop on SimPy's clock.

The clock passes a moment only when the server has answered that moment's messages, so neither the broker nor
the host's speed can change a result.
"""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np

from fedsim.clock import NEVER
from fedsim.protocol.coordinator import Coordinator
from fedsim.protocol.messages import Envelope
from fedsim.protocol.roles import DeviceRole
from fedsim.results.link_load import write_link_load
from fedsim.runtime.attempts import AttemptTracker
from fedsim.runtime.round_loop import Closing, RoundLoop
from fedsim.runtime.setup import Setup
from fedsim.runtime.sim.check_ins import CheckInScheduler
from fedsim.runtime.sim.event_queue import EventQueue
from fedsim.runtime.sim.fleet import Fleet
from fedsim.runtime.sim.gateway import Gateway
from fedsim.runtime.sim.regions import Regions
from fedsim.runtime.sim.starvation import Starvation
from fedsim.runtime.sim.training import Training
from fedsim.runtime.sim.transport import Transport
from fedsim.state import stored_as
from fedsim.world.population.daily_peak import daily_peak

YIELD_SECONDS = 0.05


@stored_as(
    "simulation",
    events="_events",
    fleet="_fleet",
    regions="_regions",
    coordinator="_coordinator",
    timer="_timer",
    progress="round_tracker",
)
class Simulation(RoundLoop):
    def __init__(
        self,
        setup: Setup,
        coordinator: Coordinator,
        role: DeviceRole,
        training: Training,
        transport: Transport,
        write_attempt: Callable[[np.ndarray], None],
        interrupt: Event,
    ) -> None:
        super().__init__(setup, coordinator)
        self.attempt_tracker = AttemptTracker(setup.scenario, write_attempt)
        self._coordinator = coordinator
        self._interrupt = interrupt
        self._events = EventQueue()
        self._regions = Regions(setup, self._events, lambda envelope: self._sums.append(envelope))
        self._gateway = Gateway(coordinator, transport, self._regions)
        longest_wait = coordinator.window_length
        self._fleet = Fleet(
            setup, role, training, self._gateway, self._regions, self.attempt_tracker, longest_wait
        )
        self.starvation = Starvation(setup, coordinator, self._fleet.scheduler, self.round_tracker)
        self._timer = NEVER
        self._timer_rang = False
        self._next_yield = 0.0
        self._sums: list[Envelope] = []
        """The regions' sums that have just reached the server."""
        self._events.define("timer", self._ring)

    def interrupt_after(self, seconds: float) -> None:
        """Of wall time."""
        asyncio.get_running_loop().call_later(seconds, self._interrupt.set)

    async def stop(self) -> int:
        """Cut the attempts in flight, and return the time at which the run ended."""
        await self._fleet.stop()
        return max(self._fleet.now, self.round_tracker.last_ended)

    def totals(self, now: int) -> dict[str, Any]:
        scheduler = self._fleet.scheduler
        counted = scheduler.crowd.state.counted if scheduler.crowd else 0
        totals = self.attempt_tracker.totals(scheduler.admitted, None, scheduler.refused + counted)
        peak = daily_peak(self.setup.population, self.setup.workload)
        return totals | {"daily_peak": peak, "check_ins_if_idle": round(scheduler.arrivals.expected(now))}

    @property
    def now(self) -> int:
        return self._fleet.now

    def closed_time(self) -> tuple[int, np.ndarray, np.ndarray]:
        """For counting the check-ins that were not simulated: a width, and two figures for each span of it.

        The first is the time for which the server had no room. The second is the integral over that time of
        the busy devices' weight, less that over the other time of idle devices that their round had served.
        """
        width, bins = self._fleet.time_bins()
        return width, bins["closed"], bins["busy"]

    def refusals(self) -> np.ndarray:
        """For the same spans, the check-ins that were simulated and not admitted."""
        return self._fleet.time_bins()[1]["refused"]

    def metrics(self) -> dict[str, float]:
        regions = self._regions
        metrics: dict[str, float] = {}
        if regions.count:
            metrics |= {"backhaul_bytes_up": regions.bytes_up, "backhaul_bytes_down": 0}
        if regions.links.cdn_link:
            metrics["cdn_origin_bytes"] = self._fleet.backhaul_bytes
        elif regions.count:
            metrics["backhaul_bytes_down"] = self._fleet.backhaul_bytes
        return metrics

    def write_link_load(self, folder: Path) -> dict[str, Any]:
        """Returns entries for the summary."""
        width, bins = self._fleet.time_bins()
        is_metered = write_link_load(folder, width, self.now, bins)
        return {"shared_links": self._regions.links.described(), "links_metered": is_metered}

    def notes(self) -> list[str]:
        scheduler = self._fleet.scheduler
        notes = scheduler.arrivals.outages.notes(self.setup.workload)
        return [*notes, scheduler.crowd.note()] if scheduler.crowd else notes

    def _ring(self, deadline: int) -> None:
        self._timer_rang = deadline == self._timer

    def _take_closings(self) -> list[Closing]:
        rounds = self._coordinator.closed
        self._coordinator.closed = []
        for closed in rounds:
            self.attempt_tracker.round_closed(closed)
            self._fleet.scheduler.round_closed(self._coordinator.window)
            self.starvation.round_closed(closed)
        return [(closed, int(closed.closer or -1)) for closed in rounds]

    async def _until_round_closes(self) -> str | None:
        fleet = self._fleet
        coordinator = self._coordinator
        time_limit = self.setup.scenario.stop.virtual_time or NEVER
        limit = min(time_limit, self.starvation.limit(fleet.now))
        hopeless = max(10, 2 * coordinator.settings.updates_per_round)
        while not coordinator.closed:
            if coordinator.non_finite_in_a_row >= hopeless:
                return "diverged"
            horizon = min(self._follow_server(), limit)
            if fleet.now >= limit and self._events.peek() > limit:
                return "finished" if limit == time_limit else "starved"
            if status := await self._advance(horizon):
                return status
            await fleet.exchange()
            if self._events.peek() <= fleet.now and not coordinator.closed:
                await self._take_event()
        return None

    @property
    def scheduler(self) -> CheckInScheduler:
        return self._fleet.scheduler

    async def _advance(self, horizon: int) -> str | None:
        """Run the fleet until the server has something to hear. Returns a status if the run ends first."""
        while True:
            if time.monotonic() > self._next_yield:
                await asyncio.sleep(0)  # lets connections answer their broker
                self._next_yield = time.monotonic() + YIELD_SECONDS
            if self._interrupt.is_set():
                return "interrupted"
            if self.starvation.is_hopeless(self._fleet.now):
                return "starved"
            if self._fleet.advance(horizon):
                return None

    async def _take_event(self) -> None:
        now = self._fleet.now
        self._events.step()
        if self._timer_rang:
            self._timer = NEVER
            self._timer_rang = False
            await self._fleet.receive(await self._gateway.tick(now))
        if self._sums:
            await self._fleet.receive(await self._gateway.send([self._sums.pop()], [now]))

    def _follow_server(self) -> int:
        """Give the fleet the server's grant, and return how far the fleet may run on it."""
        coordinator = self._coordinator
        now = self._fleet.now
        grant = coordinator.grant(now)
        self._fleet.follow(
            grant, coordinator.window, coordinator.pipeline.version, coordinator.model_length()
        )
        deadline = coordinator.next_deadline(now)
        if deadline != self._timer:
            self._timer = deadline
            if deadline < NEVER:
                self._events.at(max(deadline, now), "timer", deadline)
        return int(min(self._events.peek(), grant.until, self._fleet.scheduler.next_restart(now)))
