"""Stands between a real network and the coordinator, without I/O: frames and the time go in, envelopes out.

The coordinator gets each envelope once. What the network loses is said again, and what it never reports
(a device that died while the broker was down) becomes `Gone`.
"""

from collections import OrderedDict
from dataclasses import dataclass, replace
from hashlib import blake2b

from fedsim.protocol.coordinator import REMEMBERED_VERDICTS, ClosedRound, Coordinator
from fedsim.protocol.messages import (
    CONNECTION_LOST,
    UNAVAILABLE,
    Admit,
    CheckIn,
    Envelope,
    Fetch,
    Gone,
    Locate,
    Poll,
    Receipt,
    Refuse,
    Resume,
    Timings,
    Want,
)
from fedsim.protocol.roles import longest_update
from fedsim.protocol.terms import TERMS
from fedsim.protocol.wire import (
    TOKEN_LENGTH,
    UNASKED_DOWN,
    WIDEST_WINDOW,
    encode_header,
    frame_count,
    some_frames,
)
from fedsim.runtime.deploy.frame_limiter import FrameLimiter
from fedsim.runtime.deploy.model_store import StoredModels
from fedsim.runtime.deploy.observed_attempts import ObservedAttempt, ObservedAttempts
from fedsim.runtime.deploy.reception import Reception
from fedsim.scenario.scenario import Scenario
from fedsim.state import stored_as

SILENT_KEEP_ALIVES = 3
MAX_ENVELOPES = 16
MAX_REPEATS = 16
MISFIT_SECONDS = 60.0
"""A misfit that does not understand why it was turned away should at least come seldom."""


@dataclass(slots=True)
class Step:
    """Something that changed the state: an envelope, or a deadline. Taking it again gives the same state."""

    now: int
    envelope: Envelope | None
    charged: tuple[int, int, int] = (0, 0, 0)
    """The attempt's bytes up, bytes down and messages so far."""


def alias_of(token: str) -> str:
    """The server's state knows a token only by its hash, so that no file holds one."""
    return blake2b(token.encode(), digest_size=TOKEN_LENGTH // 2).hexdigest()


@stored_as("server_session", due="_due", refused="_refused")
class ServerSession:
    def __init__(self, scenario: Scenario, coordinator: Coordinator, body_limit: int) -> None:
        self.coordinator = coordinator
        self.attempt_tracker = ObservedAttempts(scenario)
        self._reception = Reception(scenario, coordinator.pipeline.spec)
        self.limiter = FrameLimiter(scenario, body_limit, self._reception.frame_size)
        self.models = StoredModels()
        self.last_check_in = 0
        self.longest_update = longest_update(scenario, coordinator.pipeline.spec)
        self.attempts: dict[str, ObservedAttempt] = {}
        self.now = 0
        self.outbox: list[Envelope] = []
        """To real tokens. None may be sent until `steps` are safe on disk."""
        self.steps: list[Step] = []
        self.closed: list[tuple[ClosedRound, int]] = []
        """For the caller to take, each with the number of the attempt that closed it."""
        self.needs_checkpoint = False
        """Whether a step may have drawn noise or keys, and so could not be taken again."""
        self._tokens: dict[str, str] = {}
        self._dropped: OrderedDict[str, None] = OrderedDict()
        self._keep_alive = scenario.network.keep_alive
        self._longest = scenario.deployment.longest_attempt
        self._due = coordinator.next_deadline(0)
        self._sweep = 0

    @property
    def _refused(self) -> dict[str, int]:
        return dict(self.limiter.refused)

    @_refused.setter
    def _refused(self, counts: dict[str, int]) -> None:
        self.limiter.refused.update(counts)

    def next_deadline(self) -> int:
        return min(self._due, self._sweep)

    def tick(self, now: int) -> None:
        """Stops at a step that closes a round, so call it until no deadline is due."""
        now = max(now, self.now)
        self.now = now
        if now >= self._due:
            return self._take(Step(now, None))
        if now < self._sweep:
            return
        silent_since = now - SILENT_KEEP_ALIVES * self._keep_alive
        for alias, attempt in list(self.attempts.items()):
            lost = attempt.last_heard < silent_since or attempt.checked_in < now - self._longest
            if lost and alias in self.attempts:
                self._take_envelope(Envelope(alias, Gone()), attempt)
                if self.closed:
                    return
        self._sweep = now + self._keep_alive // 4

    def forgive_silence(self, now: int) -> None:
        """Call when the server itself could not hear."""
        for attempt in self.attempts.values():
            attempt.last_heard = now

    def receive(self, token: str, frame: bytes, now: int) -> None:
        now = max(now, self.now)
        self.now = now
        if not (len(token) == TOKEN_LENGTH and token.isascii() and token.isalnum()):
            self.limiter.refused["malformed"] += 1
            return
        alias = alias_of(token)
        attempt = self.attempts.get(alias)
        if attempt is None:
            if envelope := self.limiter.open(alias, frame, now, False):
                self._outside_attempt(token, envelope, frame)
            return
        envelope = self.limiter.open(alias, frame, now, True, attempt.heard if attempt.asks else ())
        silence = now - attempt.last_heard
        self._tokens[alias] = token
        attempt.last_heard = now
        self.attempt_tracker.charge_up(attempt, frame)
        if envelope is None:
            if attempt.asks and (want := self.limiter.grant(alias)):
                self._post(attempt, Envelope(alias, want))
        elif self._may_come_back(envelope, attempt, silence):
            attempt.last_heard -= (SILENT_KEEP_ALIVES - 1) * self._keep_alive
        else:
            self._within_attempt(envelope, attempt)

    def _may_come_back(self, envelope: Envelope, attempt: ObservedAttempt, silence: int) -> bool:
        """A device whose connection has broken gets one keep-alive, unless it has been silent for as long."""
        is_will = isinstance(envelope.message, Gone) and envelope.body == CONNECTION_LOST
        return is_will and attempt.admitted >= 0 and silence < self._keep_alive

    def _outside_attempt(self, token: str, envelope: Envelope, frame: bytes) -> None:
        message = envelope.message
        if isinstance(message, CheckIn) and not envelope.body:
            self.last_check_in = self.now
            if misfit := self._reception.misfit(message):
                self.limiter.refused[misfit.name] += 1
                self.outbox.append(Envelope(token, Refuse(MISFIT_SECONDS), misfit.objection))
                return
            self._tokens[envelope.token] = token
            self._take(Step(self.now, envelope), frame)
        elif isinstance(message, Poll) and message.envelopes <= 1:
            self.outbox.append(Envelope(token, message))
        elif not isinstance(message, Gone):
            self.limiter.refused["no_attempt"] += not isinstance(message, Poll | Want | Resume)
            # Whatever it sent, it hears how its attempt ended, and nothing changes.
            outcome = b"dropped" if envelope.token in self._dropped else b""
            for reply in self.coordinator.receive(Envelope(envelope.token, Poll(0, 0)), self.now):
                self.outbox.append(Envelope(token, reply.message, outcome))

    def _within_attempt(self, envelope: Envelope, attempt: ObservedAttempt) -> None:
        message = envelope.message
        alias = envelope.token
        if isinstance(message, Poll):
            if message.envelopes != len(attempt.heard) - (attempt.trained >= 0) + len(attempt.said):
                self._post(attempt, Envelope(alias, message))
        elif len(attempt.heard) >= MAX_ENVELOPES or attempt.repeats >= MAX_REPEATS:
            self._take_envelope(Envelope(alias, Gone()), attempt)
        elif isinstance(message, Want):
            self._send_wanted(message, attempt)
        elif isinstance(message, Resume) and not attempt.has_heard(message.name):
            if want := self.limiter.grant_again(alias, message.name):
                self._post(attempt, Envelope(alias, want))
        elif encode_header(message) in attempt.heard or isinstance(message, CheckIn | Resume):
            self.limiter.refused["repeated"] += 1
            attempt.repeats += 1
            for answer in attempt.answers:
                self._post(attempt, self._beginning(attempt, answer))
        else:
            self._take_envelope(envelope, attempt)

    def _send_wanted(self, want: Want, attempt: ObservedAttempt) -> None:
        """As many frames as the whole envelope has count as one repeat, after the first time."""
        size = self._reception.frame_size
        for answer in attempt.answers:
            if answer.message.wire_name() == want.name and (indices := want.indices[:WIDEST_WINDOW]):
                count = frame_count(len(answer.body), size)
                attempt.frames_wanted += len(indices)
                if attempt.frames_wanted > 2 * count:
                    attempt.frames_wanted -= count
                    attempt.repeats += 1
                self._post(attempt, some_frames(answer, indices, size))

    def _beginning(self, attempt: ObservedAttempt, envelope: Envelope) -> Envelope:
        """What is sent without being asked for."""
        if not attempt.asks:
            return envelope
        if isinstance(envelope.message, Admit):
            body = self._reception.admission(attempt.number, self.limiter.unasked)
            return Envelope(envelope.token, envelope.message, body)
        return some_frames(envelope, range(UNASKED_DOWN), self._reception.frame_size)

    def _take_envelope(self, envelope: Envelope, attempt: ObservedAttempt) -> None:
        self._take(Step(self.now, envelope, (attempt.bytes_up, attempt.bytes_down, attempt.messages)))

    def take_again(self, step: Step) -> None:
        # A plug-in with randomness of its own may not admit the same devices twice.
        envelope = step.envelope
        if envelope is None or envelope.token in self.attempts or isinstance(envelope.message, CheckIn):
            self._take(step)

    def _take(self, step: Step, first_frame: bytes | None = None) -> None:
        self.steps.append(step)
        now = max(step.now, self.now)
        self.now = now
        coordinator = self.coordinator
        envelope = step.envelope
        attempt = None
        if envelope is None:
            replies = coordinator.tick(now)
        else:
            attempt = self._hear(envelope, step, first_frame)
            replies = self._replies_to(envelope)
            if isinstance(envelope.message, Gone):
                self._end(envelope.token, "unavailable" if envelope.body == UNAVAILABLE else "dropped")
        for reply in replies:
            self._say(reply)
        self._due = coordinator.next_deadline(now)
        to_others = any(envelope is None or reply.token != envelope.token for reply in replies)
        self.needs_checkpoint |= to_others or bool(coordinator.closed)
        for closed in coordinator.closed:
            self.attempt_tracker.round_closed(closed)
            self.closed.append((closed, attempt.attempt if attempt and closed.closer else -1))
        coordinator.closed = []

    def _replies_to(self, envelope: Envelope) -> list[Envelope]:
        """The coordinator knows only the messages that a simulation has too."""
        message = envelope.message
        if isinstance(message, Timings):
            return []
        if isinstance(message, Locate):
            replies = self.coordinator.receive(Envelope(envelope.token, Fetch(message.version)), self.now)
            return list(map(self.models.locate, replies))
        if isinstance(message, CheckIn):
            traits = {name: value for name, value in message.traits.items() if name != TERMS}
            envelope = Envelope(envelope.token, CheckIn(traits, message.last_window, message.name))
        return self.coordinator.receive(envelope, self.now)

    def _hear(self, envelope: Envelope, step: Step, first_frame: bytes | None) -> ObservedAttempt:
        message = envelope.message
        attempt = self.attempts.get(envelope.token)
        if attempt is None:
            assert isinstance(message, CheckIn)
            attempt = self.attempt_tracker.open(message, self.now)
            self.attempts[envelope.token] = attempt
        if first_frame is not None:
            self.attempt_tracker.charge_up(attempt, first_frame)
            step.charged = (attempt.bytes_up, attempt.bytes_down, attempt.messages)
        attempt.bytes_up, attempt.bytes_down, attempt.messages = step.charged
        attempt.heard.add(encode_header(message))
        if not isinstance(message, Timings):
            attempt.answers = []
            attempt.frames_wanted = 0
        self.attempt_tracker.heard(attempt, envelope, self.now)
        return attempt

    def _say(self, envelope: Envelope) -> None:
        message = envelope.message
        attempt = self.attempts.get(envelope.token)
        if attempt is None:
            return
        attempt.said.add(encode_header(message))
        attempt.answers.append(envelope)
        self.attempt_tracker.said(attempt, envelope, self.now)
        self._post(attempt, self._beginning(attempt, envelope))
        if isinstance(message, Receipt):
            self.limiter.refused["repeated"] += attempt.admitted < 0  # a check-in with a used token
            self._end(envelope.token, message.verdict.value)
        elif isinstance(message, Refuse):
            self._end(envelope.token, "unfinished")

    def _post(self, attempt: ObservedAttempt, envelope: Envelope) -> None:
        # After a restart a token is unknown until its device speaks again.
        self.attempt_tracker.charge_down(attempt, envelope)
        if token := self._tokens.get(envelope.token):
            self.outbox.append(replace(envelope, token=token))

    def _end(self, alias: str, outcome: str) -> None:
        self._tokens.pop(alias, None)
        self.limiter.forget(alias)
        if outcome == "dropped":
            self._dropped[alias] = None
            if len(self._dropped) > REMEMBERED_VERDICTS:
                self._dropped.popitem(last=False)
        self.attempt_tracker.end(alias, self.attempts.pop(alias), outcome, self.now)

    def stop(self) -> list[str]:
        """Cut the attempts in flight, and return the tokens of those that can be reached."""
        tokens = list(self._tokens.values())
        for alias in list(self.attempts):
            self._end(alias, "unfinished")
        self.attempt_tracker.release()
        return tokens
