"""Forecasts whether a run that has had no round yet can still get one.

Each forecast is an upper bound: it gives all the time that is left the fleet's best hour, and it keeps silent
where the attempts so far are no guide to later ones.
"""

import math
from functools import cached_property

import numpy as np

from fedsim.clock import NEVER, SECOND, format_seconds
from fedsim.protocol.coordinator import ClosedRound, Coordinator
from fedsim.runtime.setup import Setup
from fedsim.runtime.sim.supply import MOMENTS, Supply
from fedsim.scenario.units import TIME
from fedsim.scenario.world.measurements import TracedLink

HOPELESS = 0.05
"""A run is given up if it can expect fewer rounds than this."""
FUTILE_ROUNDS = 100
"""Abandoned in a row, where no hour is better than another."""
FUTILE_ATTEMPTS = 3000
"""After so many without an update, none is expected."""
RAREST_CHECK_IN = 1e-6
MOST_CANDIDATES = 10**8
"""Drawing this many candidates for one round's check-ins takes most of a minute."""


def _at_most(updates: int, attempts: int) -> float:
    """With luck: three standard errors more, and three that were not seen while the attempts are few."""
    return updates + 3 * math.sqrt(updates) + 3 * (attempts < FUTILE_ATTEMPTS)


class Forecast:
    def __init__(self, setup: Setup, coordinator: Coordinator) -> None:
        self._setup = setup
        self._server = setup.scenario.server
        self._deadline = self._server.round_deadline
        self._coordinator = coordinator
        self.abandoned: list[int] = []
        """When each round closed."""
        self._updates = 0
        """In the abandoned rounds."""

    @cached_property
    def _supply(self) -> Supply:
        return Supply(self._setup)

    def add(self, abandoned: ClosedRound) -> None:
        self.abandoned.append(abandoned.closed)
        self._updates += len(abandoned.accepted)

    def lack_of_devices(self, span: int) -> str | None:
        """What rules out a round within `span`, however the attempts go."""
        from scipy.special import pdtrc

        supply = self._supply
        scenario = self._setup.scenario
        if not len(supply.least_durations):
            return None
        least = supply.least_durations.min()
        quickest = f"even the quickest attempt takes more than {format_seconds(least / SECOND)}"
        if not len(supply.long_intervals):
            return f"population.availability keeps no device available for long enough: {quickest}"
        # With secure aggregation the deadline is only for forming the group.
        if self._deadline and least > self._deadline and not scenario.secure_aggregation.enabled:
            return f"server.deadline is {TIME.format(self._deadline)}, and {quickest}"
        # Each outage ends with a rush, which is at most one check-in interval's worth.
        expected = supply.mean_rate * (span + len(scenario.outages) * scenario.population.check_in_interval)
        needed = self._server.min_updates if self._deadline else self._server.updates_per_round
        share = supply.mean_rate / supply.candidate_rate
        too_few = pdtrc(needed - 1, 2 * expected) < HOPELESS
        too_rare = share < RAREST_CHECK_IN and min(needed, expected) > MOST_CANDIDATES * share
        if too_few or too_rare:
            return (
                f"devices check in too seldom: {expected:.2g} times in {format_seconds(span / SECOND)}, "
                f"where a round needs {needed:,} (see population.availability, population.check_in_interval, "
                "and each tier's duty_cycle and check_in_weight)"
            )
        return None

    def attempts_rule_out(self, now: int, limit: int, attempts: int) -> bool:
        """Whether the `attempts` so far show that no round will be committed before `limit`."""
        links = [link for tier in self._setup.population.tiers for link in (tier.uplink, tier.downlink)]
        links_vary_together = any(isinstance(link, TracedLink) and link.offset is not None for link in links)
        in_outages = sum(outage.duration for outage in self._setup.scenario.outages if outage.start <= now)
        if links_vary_together or in_outages >= now / 10 or not len(self._supply.least_durations):
            return False
        if self._server.mode == "sync":
            return self._most_rounds(limit - now, attempts) < HOPELESS
        return self._most_updates(now, limit, attempts) < self._server.updates_per_round

    def _most_rounds(self, left: int, attempts: int) -> float:
        """The synchronous rounds to expect in the time that is `left`."""
        from scipy.special import bdtrc, pdtrc

        rounds = len(self.abandoned)
        if rounds < 3:
            return math.inf
        places = self._coordinator.places
        seen, seen_staying = self._supply.rates_at(self.abandoned[:: -(-rounds // MOMENTS)])
        best, best_staying = self._supply.busy_rates
        if not seen_staying.any() or self._is_congested(float(seen.mean())):
            return math.inf
        # Where the places fill at once, more devices do not help, but devices that stay longer do.
        full = attempts >= 0.99 * places * rounds and 100 * places < seen.mean() * (self._deadline or NEVER)
        gain = max(best_staying.max() / seen_staying.mean(), 1)
        if full:
            gain = max(np.max(best_staying / best) / (seen_staying.mean() / seen.mean()), 1)
        updates = self._updates
        least = self._server.min_updates
        secure = self._setup.scenario.secure_aggregation
        if secure.enabled:  # an abandoned round does not tell how near it came
            least = max(least, secure.least_devices(self._server.cohort))
            updates = 0 if full and rounds >= FUTILE_ROUNDS else attempts
        mean = gain * _at_most(updates, attempts) / rounds
        chance = bdtrc(least - 1, places, min(mean / places, 1)) if full else pdtrc(least - 1, mean)
        length = max(self.abandoned[-1] - self.abandoned[0], 1) / (rounds - 1)
        return float(chance * gain * left / min(length, self._deadline or NEVER))

    def _is_congested(self, rate: float) -> bool:
        """Whether attempts may fail by crowding a shared link, so that a quieter hour would be better."""
        scenario = self._setup.scenario
        spec = self._setup.pipeline_spec
        if not self._deadline or 100 * self._coordinator.places < rate * self._deadline:
            return False
        links = (
            (scenario.network.server_ingress, spec.blank_update),
            (scenario.network.server_egress, spec.blank_model),
            (scenario.regions.ingress, spec.blank_update),
            (scenario.regions.egress, spec.blank_model),
        )
        carried = [limit * self._deadline / SECOND / len(body) for limit, body in links if limit]
        crowd = min(self._coordinator.places, rate * self._deadline)
        return self._server.min_updates / (scenario.regions.count or 1) <= min(carried, default=0) < 2 * crowd

    def _most_updates(self, now: int, limit: int, attempts: int) -> float:
        """Twice the updates that the buffer would have at `limit`."""
        tickets = self._coordinator.tickets
        # Attempts that fail end sooner, so the first to end are no guide until the slow ones have ended too.
        if tickets and next(iter(tickets.values())).admitted < now / 2:
            return math.inf
        _, seen = self._supply.rates_at([now // MOMENTS * index for index in range(1, MOMENTS + 1)])
        if not seen.any():
            return math.inf
        gain = max(self._supply.busy_rates[1].max() / seen.mean(), 1)
        return float(2 * _at_most(self._coordinator.updates_so_far, attempts) * gain * limit / now)
