"""The one loop around the coordinator: wait until a round closes, evaluate it, and decide whether to go on.

A subclass brings the coordinator its envelopes and the time, from SimPy's clock or from the wall clock.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator

from fedsim.protocol.coordinator import ClosedRound, Coordinator
from fedsim.runtime.attempts import AttemptTracker
from fedsim.runtime.round_tracker import RoundTracker
from fedsim.runtime.setup import Setup

Closing = tuple[ClosedRound, int]
"""A round, and the number of the attempt that closed it, or -1."""


def planned_pauses(setup: Setup) -> int:
    """Time without a round that is no sign of starving: the devices' sleep, and the rounds' interval."""
    sleep = max(tier.wakes_every or 0 for tier in setup.population.tiers)
    return 2 * sleep + 3 * (setup.scenario.server.round_interval or 0)


class RoundLoop(ABC):
    attempt_tracker: AttemptTracker

    def __init__(self, setup: Setup, coordinator: Coordinator) -> None:
        self.setup = setup
        self.round_tracker = RoundTracker(setup, coordinator)
        self.status: str | None = None
        """How the run has ended, or None while it goes on."""

    @abstractmethod
    async def _until_round_closes(self) -> str | None:
        """Returns a status if the run ends first."""

    @abstractmethod
    def _take_closings(self) -> list[Closing]: ...

    async def _add(self, closed: ClosedRound) -> None:
        await self.round_tracker.add(closed)

    async def rounds(self) -> AsyncIterator[list[Closing]]:
        """Pauses at the start and whenever rounds have closed. Only then may the state be checkpointed."""
        while self.status is None:
            closings = self._take_closings()
            for closed, _ in closings:
                await self._add(closed)
            self.status = self.round_tracker.status()
            yield closings
            self.status = self.status or await self._until_round_closes()
