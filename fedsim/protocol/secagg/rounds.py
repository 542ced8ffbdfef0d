"""Synchronous rounds under secure aggregation: the first devices to finish training form a group.

The server asks for shares only when the sum holds enough updates. Otherwise the round is abandoned with
every mask in place.
"""

import secrets
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedsim.clock import NEVER, SECOND
from fedsim.draws import Draws
from fedsim.protocol.batches import UNLIMITED, Grant
from fedsim.protocol.messages import Envelope, Upload, Verdict
from fedsim.protocol.modes import Synchronous
from fedsim.protocol.secagg.mask_graph import choose_graph
from fedsim.protocol.secagg.masked_sum import ANSWERS, SUMMING, UNMASKING, SecureSum
from fedsim.protocol.secagg.masks import are_usable
from fedsim.protocol.secagg.messages import KEYS, Keys, Reveal, Shares, Withdraw
from fedsim.protocol.secagg.plan import SecurePlan
from fedsim.protocol.selection import Selector
from fedsim.protocol.tickets import Ticket
from fedsim.scenario.scenario import Scenario
from fedsim.state import stored_as
from fedsim.updates.pipeline import MAX_EXAMPLES, Blank, Received, ServerHalf
from fedsim.updates.privacy.ring import Grid


@stored_as("member")
@dataclass(slots=True)
class Member:
    keys: bytes
    examples: int
    place: int = -1


@stored_as(
    "secure_coordinator",
    group="_group",
    sum="_sum",
    awaited="_awaited",
    formed="_formed",
    last_answer="_last_answer",
    stalled="_stalled",
    range="_range",
)
class SecureSynchronous(Synchronous):
    def __init__(
        self, scenario: Scenario, pipeline: ServerHalf, selector: Selector, plan: SecurePlan, deployed: bool
    ) -> None:
        super().__init__(scenario, pipeline, selector)
        self._plan = plan
        self._least = max(plan.threshold, scenario.server.min_updates)
        self._timeout = scenario.secure_aggregation.timeout or scenario.server.round_deadline
        self._placement = None if deployed else Draws(scenario.seed, "places on the mask graph")
        self._group: dict[str, Member] = {}
        self._sum: SecureSum | None = None
        """None while the group is forming."""
        self._awaited: set[str] = set()
        self._formed = (0, "", "")
        """When and why the group was closed, and by whose token."""
        self._last_answer = 0
        self._stalled = 0
        """The round has stalled for as long as its steps went on after their last answers."""
        self._range = plan.ring.first_range()

    def _free_places(self) -> int:
        return 0 if self._sum else super()._free_places()

    def _limit(self, grant: Grant, now: int) -> None:
        super()._limit(grant, now)
        grant.updates = UNLIMITED
        grant.endings = 1  # the group may be waiting for the device that is gone

    def tick(self, now: int) -> list[Envelope]:
        if self._sum and now >= self._deadline:
            silent = sorted(self._awaited)
            self._awaited = set()
            return [*self._dismiss(silent, Verdict.LATE), *self._advance(now), *super().tick(now)]
        return super().tick(now)

    def receive(self, envelope: Envelope, now: int) -> list[Envelope]:
        message = envelope.message
        token = envelope.token
        ticket = self.tickets.get(token)
        if ticket is None or not isinstance(message, Keys | Shares | Upload | Reveal | Withdraw):
            return super().receive(envelope, now)
        if self._observe and isinstance(message, Keys | Withdraw):
            self._report(ticket, Upload(message.examples, np.nan) if isinstance(message, Keys) else None, now)
        if self._refusal(ticket.admit) or (self._sum and token not in self._group):
            verdict = Verdict.LATE
        elif isinstance(message, Withdraw):
            self.non_finite_in_a_row += token not in self._group
            verdict = Verdict.REJECTED
        elif token not in self._group:
            if self._join(envelope):
                return self._close_if_ready(now, token)
            verdict = Verdict.REJECTED
        elif not (self._sum and token in self._awaited and isinstance(message, ANSWERS[self._sum.step])):
            return []  # repeated, or out of place
        elif self._sum.take(self._group[token].place, envelope.body):
            self._awaited.remove(token)
            self._last_answer = now
            return self._advance(now)
        else:
            verdict = Verdict.REJECTED
        return [self._end(ticket, verdict), *self._after_attempt(token, ticket.admit.window, now)]

    def _report(self, ticket: Ticket, upload: Upload | None, now: int) -> None:
        """A selector hears of an attempt once, before its wait for the group."""
        if ticket.candidate.token not in self._group:
            super()._report(ticket, upload, now)

    def _join(self, envelope: Envelope) -> bool:
        message = envelope.message
        body = envelope.body
        if not (isinstance(message, Keys) and 0 <= message.examples <= MAX_EXAMPLES and len(body) == KEYS):
            return False
        keys = b"" if isinstance(body, Blank) else bytes(body)
        if self._plan.encrypts and not are_usable(keys):
            return False
        self._group[envelope.token] = Member(keys, 1 if self._plan.private else message.examples)
        self.non_finite_in_a_row = 0
        return True

    def _after_attempt(self, token: str, window: int, now: int) -> list[Envelope]:
        if window != self.window:
            return []
        if self._sum:
            self._awaited.discard(token)
            return self._advance(now)
        self._outstanding -= 1
        self._group.pop(token, None)
        return self._close_if_ready(now, token)

    def _close_if_ready(self, now: int, token: str) -> list[Envelope]:
        if len(self._group) == self.settings.cohort:
            return self._finish_round(now, "full", token)
        if self._outstanding == len(self._group) and self._admitted == self.places:
            return self._finish_round(now, "drained", token)
        return []

    def _finish_round(self, now: int, reason: str, closer: str) -> list[Envelope]:
        """Where a plain round would close, the group does."""
        self._formed = (now, reason, closer)
        members = list(self._group.values())
        if len(members) < self._least:
            return self._conclude(now)
        seed = self._placement.integer(self.window) if self._placement else secrets.randbits(128)
        members = [members[index] for index in np.random.default_rng(seed).permutation(len(members))]
        for place, member in enumerate(members):
            member.place = place
        graph = choose_graph(len(members), self._plan.threshold)
        self._sum = SecureSum(self._plan, graph, self._grid(members), [member.keys for member in members])
        return self._ask(list(self._group), now)

    def _grid(self, members: list[Member]) -> Grid:
        if self._plan.private:  # a range that followed the updates would leak them
            stages: list[Any] = self.pipeline.stages
            longest = next(stage.norm_bound() for stage in stages if hasattr(stage, "norm_bound"))
            return Grid(self._plan.ring.range_within(longest), 1, longest, self.window)
        return Grid(self._range, max(1, *(member.examples for member in members)), 0.0, self.window)

    def _ask(self, tokens: list[str], now: int) -> list[Envelope]:
        assert self._sum is not None
        self._last_answer = now
        self._awaited = set(tokens)
        self._deadline = now + self._timeout if self._timeout else NEVER
        return [Envelope(token, *self._sum.request(self._group[token].place)) for token in tokens]

    def _advance(self, now: int) -> list[Envelope]:
        total = self._sum
        assert total is not None
        if total.is_recovered():
            return self._conclude(now, self._open(total))
        if self._awaited:
            return []
        self._stalled += now - self._last_answer
        present = [token for token in self._group if token in self.tickets]
        holders = np.zeros(len(self._group), bool)
        holders[[self._group[token].place for token in present]] = True
        # No share is asked for unless the sum is large enough and can be opened.
        if total.step == UNMASKING or total.answered[total.step].sum() < self._least:
            return self._conclude(now)
        if not total.could_recover(holders):
            return self._conclude(now)
        total.step += 1
        return self._ask(present, now)

    def _open(self, total: SecureSum) -> dict[str, float]:
        """Hand the sum to the pipeline, and return the round's metrics."""
        summed = {token: each for token, each in self._group.items() if total.answered[SUMMING, each.place]}
        metrics: dict[str, float] = {"secure_vanished": len(self._group) - len(summed)}
        if unmasked := total.unmasked():
            examples = sum(member.examples for member in summed.values())
            opened = self._plan.ring.open(unmasked, len(summed), examples, total.grid)
            if opened is None:
                return {}
            opened.update.delta = self.pipeline.spec.expand(opened.update.delta, self.pipeline.version)
            self.pipeline.add(opened.update, len(summed))
            if opened.peak:
                self._range = self._plan.ring.range_after(opened.peak)
                metrics["secure_clipped"] = opened.clipped
        else:
            for member in summed.values():
                self.pipeline.accept(
                    Received(Blank(0), member.examples, np.nan, self.pipeline.version, 0, {})
                )
        self._accepted = dict.fromkeys(summed, 0)
        return metrics

    def _dismiss(self, tokens: list[str], verdict: Verdict) -> list[Envelope]:
        return [self._end(self.tickets[token], verdict) for token in tokens if token in self.tickets]

    def _conclude(self, now: int, metrics: dict[str, float] | None = None) -> list[Envelope]:
        """Close the round, which is abandoned unless the sum was opened."""
        formed, reason, closer = self._formed
        receipts = self._dismiss(list(self._group), Verdict.ACCEPTED)
        times = {"secure_seconds": (now - formed) / SECOND, "secure_stalled_seconds": self._stalled / SECOND}
        self._group = {}
        self._sum = None
        self._awaited = set()
        self._stalled = 0
        replies = super()._finish_round(now, reason, closer)
        if metrics:
            self.closed[-1].metrics |= times | metrics
        return [*receipts, *replies]
