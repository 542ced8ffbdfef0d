"""The server's logic: an envelope and the time go in, envelopes come out. The modes are in `modes`."""

import math
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress, repeat
from operator import attrgetter, is_
from typing import Any

import numpy as np

from fedsim.clock import NEVER, SECOND
from fedsim.draws import Draws
from fedsim.protocol.batches import UNLIMITED, Admits, CheckIns, Endings, Grant
from fedsim.protocol.messages import (
    Admit,
    CheckIn,
    Envelope,
    Fetch,
    Gone,
    Model,
    Receipt,
    Refuse,
    Upload,
    Verdict,
)
from fedsim.protocol.selection import Candidate, FirstCome, Outcome, Selector
from fedsim.protocol.tickets import Intake, Ticket, Tickets
from fedsim.scenario.scenario import Scenario
from fedsim.state import stored_as
from fedsim.updates.pipeline import MAX_EXAMPLES, Blank, Body, Received, ServerHalf
from fedsim.updates.update import InvalidUpdate, NonFiniteUpdate

_ACCEPTED = Verdict.ACCEPTED
_LATE = Verdict.LATE
REMEMBERED_VERDICTS = 20_000
MAX_WAITING = 50_000
"""A selector's window ends early at this many check-ins, or at ten for each place if that is more."""


@stored_as("closed_round")
@dataclass(slots=True)
class ClosedRound:
    number: int
    """The version that it made, or would have made."""
    committed: bool
    closed: int
    ended: int
    """When the server had finished computing."""
    reason: str
    """`full`, `drained` (no attempt was left) or `deadline`."""
    closer: str
    """The token whose update or loss closed it. Empty at a deadline."""
    accepted: dict[str, int]
    """The staleness of each update, by token."""
    metrics: dict[str, float] = field(default_factory=dict)


@stored_as(
    "coordinator",
    tickets="_stored_tickets",
    accepted="_accepted",
    holders="_holders",
    verdicts="_verdicts",
    busy_until="_busy_until",
    admissions="_admissions",
    window_ends="_window_ends",
    last_appointment="_last_appointment",
)
class Coordinator(ABC):
    def __init__(self, scenario: Scenario, pipeline: ServerHalf, selector: Selector) -> None:
        self.settings = scenario.server
        self.places = min(scenario.server.places, scenario.population.size)
        self.pipeline = pipeline
        self.selector = selector
        self.tickets = Tickets()
        self.window = 0
        """Counts synchronous rounds, abandoned ones too."""
        self.closed: list[ClosedRound] = []
        """Rounds that have closed, for the caller to take."""
        self.non_finite_in_a_row = 0
        self._accepted: dict[str, int] = {}
        self._holders: dict[int, int] = {}
        self._verdicts: OrderedDict[str, Verdict] = OrderedDict()
        self._busy_until = 0
        self._admissions = 0
        self._shared_seeds = Draws(scenario.seed, "shared seed")
        self.waiting: dict[str, Candidate] = {}
        """Check-ins that will be answered when the selector's window ends."""
        self.window_length = round(getattr(selector, "window", 0) * SECOND)
        self._window_ends = NEVER
        self._last_appointment = 0
        self._observe = getattr(selector, "observe", None)
        self._most_waiting = max(MAX_WAITING, 10 * self.places)

    once_per_window = False

    @abstractmethod
    def _free_places(self) -> int: ...

    @abstractmethod
    def _limit(self, grant: Grant, now: int) -> None:
        """Say how many attempts can end before the round could close, or a place be freed."""

    @abstractmethod
    def _refusal(self, admit: Admit | Admits) -> Verdict | None:
        """Why the updates of attempts that were admitted so can no longer be used."""

    @abstractmethod
    def _after_attempt(self, token: str, window: int, now: int) -> list[Envelope]:
        """Close the round if the end of this attempt, which was admitted in `window`, completes it."""

    def _after_others(self, window: int, count: int) -> None:  # noqa: B027
        """So many attempts have ended which cannot have completed the round."""

    @property
    def _stored_tickets(self) -> dict[str, Ticket]:
        return dict(self.tickets)

    @_stored_tickets.setter
    def _stored_tickets(self, tickets: dict[str, Ticket]) -> None:
        for ticket in tickets.values():
            self.tickets.add(Intake.of(ticket))

    @property
    def admissions(self) -> int:
        return self._admissions

    @property
    def updates_so_far(self) -> int:
        """Of the open round."""
        return len(self._accepted)

    def room(self, now: int) -> int:
        """More than zero while check-ins are considered."""
        return 0 if now < self._busy_until else self._free_places()

    def next_deadline(self, now: int) -> int:
        """When `tick` must next be called."""
        return min(self._window_ends, self._busy_until if now < self._busy_until else NEVER)

    def tick(self, now: int) -> list[Envelope]:
        return self._choose(now) if now >= self._window_ends else []

    def receive(self, envelope: Envelope, now: int) -> list[Envelope]:
        message = envelope.message
        token = envelope.token
        ticket = self.tickets.get(token)
        if ticket is None:
            if isinstance(message, Gone):
                self.waiting.pop(token, None)
                return []
            if token in self._verdicts:
                return [Envelope(token, Receipt(self._verdicts[token]))]
            if token in self.waiting:
                return []
            if isinstance(message, CheckIn):
                return self._check_in(token, message, now)
            return [Envelope(token, Receipt(Verdict.REJECTED))]
        if isinstance(message, Upload | Gone):
            upload = message if isinstance(message, Upload) else None
            [verdict], others = self.end_attempts(Endings([token], [now], [upload]), [envelope.body])
            receipt = self._receipt(token, verdict)
            return others if upload is None else [receipt, *others]
        if isinstance(message, Fetch):
            version = ticket.admit.version
            body = self.pipeline.body(version, ticket.candidate.traits.get("tier", ""))
            return [Envelope(token, Model(version), body)]
        return [Envelope(token, ticket.admit)] if isinstance(message, CheckIn) else []

    def grant(self, now: int) -> Grant:
        """Holds until the coordinator next hears or does anything."""
        grant = Grant()
        pace = self.settings.pace
        if (room := self.room(now)) <= 0:
            if pace is not None:  # no appointment that is made in the batch may fall within it
                grant.offers = UNLIMITED if self._last_appointment > now else 1
                grant.until = self._last_appointment + pace if self._last_appointment > now else NEVER
        elif self._admits_as_they_come():
            grant.places = room
        else:
            gathering = self._window_ends < NEVER
            grant.offers = max(self._most_waiting - len(self.waiting), 1) if gathering else 1
        self._limit(grant, now)
        return grant

    def _admits_as_they_come(self) -> bool:
        """A device that is admitted without asking must know the size of its download."""
        return isinstance(self.selector, FirstCome) and self.model_length() is not None

    def model_length(self) -> int | None:
        """Of the current version, if it is known yet."""
        spec = self.pipeline.spec
        if self.pipeline.version in self._holders:
            return len(self.pipeline.body(self.pipeline.version))
        return len(spec.blank_model) if spec.downlink.exact_size else None

    def admit(self, check_ins: CheckIns) -> Admits:
        """Take the check-ins that have used places of a grant."""
        return self._admit(check_ins, check_ins.times)

    def end_attempts(self, endings: Endings, bodies: list[Body]) -> tuple[list[Verdict], list[Envelope]]:
        """Take updates and last wills. Returns the verdicts, and what there is to say to other devices.

        Only the last of them may complete a round.
        """
        tokens = endings.tokens
        intakes = self.tickets.take(tokens)
        counts = Counter(intakes)
        by_intake = {each: self._refusal(each.admits) or _ACCEPTED for each in counts if each} | {None: _LATE}
        verdicts = [
            _LATE if upload is None else by_intake[each]
            for each, upload in zip(intakes, endings.uploads, strict=True)
        ]
        if _ACCEPTED in by_intake.values():
            self._take_updates(endings, bodies, intakes, verdicts)
        for token in compress(tokens, map(is_, intakes, repeat(None))) if None in counts else ():
            self.waiting.pop(token, None)
        if self._observe:
            for token, now, upload, intake, verdict in zip(
                tokens, endings.times, endings.uploads, intakes, verdicts, strict=True
            ):
                if intake:
                    self._report(intake.ticket(token), None if verdict is Verdict.REJECTED else upload, now)
        last = intakes[-1]
        for intake, count in counts.items():
            if intake:
                self._let_go(intake.admits.version, count)
                self._after_others(intake.admits.window, count - (intake is last))
        if last is None:
            return verdicts, []
        return verdicts, self._after_attempt(tokens[-1], last.admits.window, endings.times[-1])

    def _take_updates(
        self, endings: Endings, bodies: list[Body], intakes: list[Any], verdicts: list[Verdict]
    ) -> None:
        """Those whose verdict is ACCEPTED so far. It becomes REJECTED for one that is not valid."""
        usable = list(map(is_, verdicts, repeat(_ACCEPTED)))
        tokens = list(compress(endings.tokens, usable))
        if not tokens:
            return
        uploads: list[Any] = list(compress(endings.uploads, usable))
        intakes = list(compress(intakes, usable))
        faults = self._accept(tokens, uploads, list(compress(bodies, usable)), intakes)
        versions = {intake: self.pipeline.version - intake.admits.version for intake in set(intakes)}
        self._accepted.update(zip(tokens, map(versions.__getitem__, intakes), strict=True))
        if not any(faults):
            self.non_finite_in_a_row = 0
            return
        for place, token, fault in zip(compress(range(len(usable)), usable), tokens, faults, strict=True):
            if fault is None:
                self.non_finite_in_a_row = 0
            else:
                self.non_finite_in_a_row += isinstance(fault, NonFiniteUpdate)
                verdicts[place] = Verdict.REJECTED
                del self._accepted[token]

    def _accept(
        self, tokens: list[str], uploads: list[Upload], bodies: list[Body], intakes: list[Intake]
    ) -> Sequence[InvalidUpdate | None]:
        """Add updates to the round. Returns what is wrong with each, or nothing if none is rejected."""
        if isinstance(bodies[0], Blank):  # a simulation's own, of which there is nothing to check
            self.pipeline.accept_blanks(list(map(attrgetter("examples"), uploads)))
            return ()
        received = []
        for token, upload, body, intake in zip(tokens, uploads, bodies, intakes, strict=True):
            ticket = intake.ticket(token)
            admit = ticket.admit
            traits = ticket.candidate.traits
            received.append(
                Received(body, upload.examples, upload.loss, admit.version, admit.shared_seed, traits)
            )
        return self.pipeline.accept_all(received)

    def _report(self, ticket: Ticket, upload: Upload | None, now: int) -> None:
        assert self._observe is not None
        sane = upload is not None and 0 <= upload.examples <= MAX_EXAMPLES and abs(upload.loss) < 1e30
        examples, loss = (upload.examples, upload.loss) if upload and sane else (0, math.nan)
        self._observe(Outcome(ticket.candidate, (now - ticket.admitted) / SECOND, examples, loss))

    def _check_in(self, token: str, message: CheckIn, now: int) -> list[Envelope]:
        room = self.room(now)
        candidate = Candidate(token, message.traits, message.name, now)
        if room <= 0 or (self.once_per_window and message.last_window == self.window):
            return [self._refuse(token, now)]
        if not self.window_length:
            chosen = self.selector.select([candidate], room)
            return self._admissions_of(chosen, now) or [self._refuse(token, now)]
        self.waiting[token] = candidate
        full = len(self.waiting) >= self._most_waiting
        self._window_ends = min(self._window_ends, now if full else now + self.window_length)
        return []

    def _choose(self, now: int) -> list[Envelope]:
        waiting = self.waiting
        self.waiting = {}
        self._window_ends = NEVER
        room = self.room(now)
        chosen = self.selector.select(list(waiting.values()), room) if waiting and room > 0 else []
        admissions = self._admissions_of([waiting.pop(candidate.token) for candidate in chosen], now)
        return admissions + [self._refuse(token, now) for token in waiting]

    def _refuse(self, token: str, now: int) -> Envelope:
        if self.settings.pace is None:
            return Envelope(token, Refuse(0.0))
        self._last_appointment = max(self._last_appointment, now) + self.settings.pace
        return Envelope(token, Refuse((self._last_appointment - now) / SECOND))

    def reserve_appointments(self, count: int) -> range:
        """Lengthen a queue that is not empty. Returns the times, without those that no run could reach."""
        pace = self.settings.pace
        assert pace is not None
        times = range(self._last_appointment + pace, NEVER // 2, pace)[:count]
        self._last_appointment += len(times) * pace
        return times

    def _admissions_of(self, candidates: Sequence[Candidate], now: int) -> list[Envelope]:
        if not len(candidates):
            return []
        check_ins = CheckIns.of(candidates)
        return list(map(Envelope, check_ins.tokens, self._admit(check_ins, [now] * len(candidates)).each()))

    def _admit(self, check_ins: CheckIns, times: list[int]) -> Admits:
        version = self.pipeline.version
        if version not in self._holders:
            self.pipeline.publish()
        self._holders[version] = self._holders.get(version, 0) + len(times)
        numbers = np.arange(self._admissions + 1, self._admissions + 1 + len(times))
        self._admissions += len(times)
        # The top bit is set so that the seed always takes the same number of bytes.
        admits = Admits(self.window, version, (self._shared_seeds.integers(numbers) >> 2 | 1 << 62).tolist())
        self.tickets.add(Intake(check_ins, admits, times))
        return admits

    def _end(self, ticket: Ticket, verdict: Verdict) -> Envelope:
        self.tickets.take([ticket.candidate.token])
        self._let_go(ticket.admit.version, 1)
        return self._receipt(ticket.candidate.token, verdict)

    def _let_go(self, version: int, attempts: int) -> None:
        self._holders[version] -= attempts
        if version != self.pipeline.version:
            self._release_if_unheld(version)

    def _receipt(self, token: str, verdict: Verdict) -> Envelope:
        """The verdict is remembered, since a network may bring the same envelope again."""
        self._verdicts[token] = verdict
        if len(self._verdicts) > REMEMBERED_VERDICTS:
            self._verdicts.popitem(last=False)
        return Envelope(token, Receipt(verdict))

    def _release_if_unheld(self, version: int) -> None:
        if self._holders.get(version) == 0:
            del self._holders[version]
            self.pipeline.release(version)

    def _close(self, now: int, reason: str, closer: str, commit: bool) -> None:
        version = self.pipeline.version
        metrics = {}
        opened = self._busy_until
        self._busy_until = max(now, opened)
        if commit:
            metrics = self.pipeline.commit()
            self._release_if_unheld(version)
            settings = self.settings
            self._busy_until += settings.compute_per_round + settings.compute_per_update * len(self._accepted)
        else:
            self.pipeline.discard()
        self.closed.append(
            ClosedRound(version + 1, commit, now, self._busy_until, reason, closer, self._accepted, metrics)
        )
        self._busy_until = max(self._busy_until, opened + (self.settings.round_interval or 0))
        self._accepted = {}
