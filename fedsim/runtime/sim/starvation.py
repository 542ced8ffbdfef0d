"""Decides when a simulation gives up waiting for a round, and names the cause.

A run starves when a period of its availability pattern passes without a round. Simulating that period can
take hours, so a run that has worked long for its first round is also judged by a forecast. The decision
depends on counts of events, never on wall time, and leaves a run that goes on exactly as it was.
"""

from functools import cached_property

from fedsim.clock import DAY, NEVER
from fedsim.learning.memory import machine_memory, require_memory
from fedsim.protocol.coordinator import ClosedRound, Coordinator
from fedsim.runtime.round_loop import planned_pauses
from fedsim.runtime.round_tracker import RoundTracker
from fedsim.runtime.setup import Setup
from fedsim.runtime.sim.check_ins import CheckInScheduler
from fedsim.runtime.sim.forecast import FUTILE_ROUNDS, Forecast
from fedsim.runtime.sim.supply import Supply
from fedsim.scenario.units import TIME

IDLE_EVENTS = 8
IDLE_EVENTS_PER_ATTEMPT = 2
EVIDENCE = 2000
"""The attempts that a forecast needs. An abandoned round costs as much time as ten, and counts as ten."""
BYTES_PER_ATTEMPT = 1000
"""The least that an attempt takes until its round closes."""


def check_round_fits(setup: Setup) -> None:
    """Refuse a scenario whose first round holds more attempts than this machine can."""
    scenario = setup.scenario
    server = scenario.server
    places = min(server.places, scenario.population.size)
    if max(places, server.updates_per_round) * BYTES_PER_ATTEMPT <= machine_memory():
        return
    supply = Supply(setup)
    longest = min(server.round_deadline or NEVER, scenario.stop.virtual_time or NEVER)
    awaited = min(server.updates_per_round, supply.mean_rate * longest if longest < NEVER else NEVER)
    at_once = min(places, supply.mean_rate * supply.least_durations.min(initial=longest))
    keys = ("cohort", "over_selection") if server.mode == "sync" else ("buffer", "concurrency")
    for key, attempts in zip(keys, (int(awaited), int(at_once)), strict=True):
        require_memory(attempts * BYTES_PER_ATTEMPT, f"server.{key}", f"a round of {attempts:,} attempts")


class Starvation:
    """Its evidence is not checkpointed: a resumed run gathers it again."""

    def __init__(
        self, setup: Setup, coordinator: Coordinator, scheduler: CheckInScheduler, round_tracker: RoundTracker
    ) -> None:
        check_round_fits(setup)
        self._setup = setup
        self._server = setup.scenario.server
        self._coordinator = coordinator
        self._scheduler = scheduler
        self._round_tracker = round_tracker
        self._verdict: str | None = None
        self._events = 0
        self._next_forecast = EVIDENCE
        self._forecast = Forecast(setup, coordinator)
        self._admitted_before: int | None = None

    def _patience(self) -> int:
        population = self._setup.population
        outages = sum(outage.duration for outage in self._setup.scenario.outages)
        sleep = planned_pauses(self._setup)
        if period := population.availability.period:
            return period + outages + sleep
        # Always on: there is no period, so allow a day and many check-ins, and a month for a slow round.
        patience = DAY if self._round_tracker.abandoned_in_a_row else 30 * DAY
        return outages + sleep + patience + 30 * population.check_in_interval

    def limit(self, now: int) -> int:
        """The moment at which the run starves unless a round is committed first."""
        since = self._round_tracker.last_ended
        if self._round_tracker.abandoned_in_a_row >= FUTILE_ROUNDS:
            outages = self._setup.scenario.outages
            excused = any(each.start <= now and since < each.start + each.duration for each in outages)
            if not (self._setup.population.availability.period or excused):
                return now
        return since + self._patience()

    def round_closed(self, closed: ClosedRound) -> None:
        if not closed.committed and not self._round_tracker.rounds:
            self._forecast.add(closed)

    def is_hopeless(self, now: int) -> bool:
        """Call before each advance of the fleet."""
        self._events += 1
        self._verdict = self._look(now)
        return self._verdict is not None

    def cause(self) -> str:
        """Why a run that has starved did so, as a clause."""
        if self._verdict:
            return self._verdict
        if self._round_tracker.abandoned_in_a_row:
            return self._too_few_updates()
        return self._lack_of_devices or self._never_filled()

    def _look(self, now: int) -> str | None:
        if self._scheduler.is_polling:
            return (
                f"server.pace ({TIME.format(self._server.pace or 0)}) calls the same devices back again and "
                "again while the server has no room: set it near a round's length divided by its places"
            )
        if self._round_tracker.rounds:
            return None
        if self._admitted_before is None:
            self._admitted_before = self._coordinator.admissions
        attempts = self._coordinator.admissions - self._admitted_before
        evidence = attempts + 10 * len(self._forecast.abandoned)
        idle = self._events > IDLE_EVENTS + IDLE_EVENTS_PER_ATTEMPT * attempts
        if (idle or evidence >= EVIDENCE) and self._lack_of_devices:
            return self._lack_of_devices
        if evidence < self._next_forecast:
            return None
        self._next_forecast *= 2
        if not self._forecast.attempts_rule_out(now, self.limit(now), attempts):
            return None
        return self._too_few_updates() if self._forecast.abandoned else self._never_filled()

    @cached_property
    def _lack_of_devices(self) -> str | None:
        return self._forecast.lack_of_devices(self._patience())

    def _too_few_updates(self) -> str:
        server = self._server
        least = f"server.min_updates ({server.min_updates:,})"
        if self._setup.scenario.secure_aggregation.enabled:
            least += " or secure_aggregation.threshold"
        deadline = server.round_deadline
        when = f" by server.deadline ({TIME.format(deadline)})" if deadline else ""
        rounds = self._round_tracker.abandoned_in_a_row
        subject = "its last round" if rounds == 1 else f"{rounds:,} rounds in a row"
        return f"{subject} had fewer updates{when} than {least}"

    def _never_filled(self) -> str:
        key = {"sync": "server.cohort", "fedbuff": "server.buffer"}.get(self._server.mode, "a round")
        cap = self._setup.scenario.participation_cap
        capped = f", and max_participations ({cap:,}) limits each device's attempts" if cap else ""
        return (
            f"updates came too slowly: {self._coordinator.updates_so_far:,} of the "
            f"{self._server.updates_per_round:,} that {key} asks for{capped}"
        )
