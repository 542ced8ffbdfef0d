"""A real device's side of one attempt, without I/O. The counterpart of `ServerSession`.

A server of the first release sends no `Admission`. With it, whole envelopes are sent, and sent again.
"""

import re
from collections import deque
from collections.abc import Callable
from random import Random

from fedsim.clock import SECOND
from fedsim.protocol import wire
from fedsim.protocol.device import Device, Train
from fedsim.protocol.messages import (
    UNAVAILABLE,
    Admit,
    Envelope,
    Fetch,
    Gone,
    Locate,
    Location,
    Message,
    Model,
    Poll,
    Receipt,
    Refuse,
    Resume,
    Timings,
    Upload,
    Want,
)
from fedsim.protocol.terms import Admission, Objection, decode
from fedsim.protocol.wire import (
    UNASKED_DOWN,
    WIDEST_WINDOW,
    MalformedFrame,
    Reassembler,
    encode_header,
    some_frames,
)
from fedsim.scenario.scenario import Scenario
from fedsim.updates.pipeline import Body

FIRST_POLL = 2 * SECOND
LATELY = 2 * SECOND
FRAMES_TO_WIDEN = 8
"""After a broken connection, so many frames must arrive before one more may be on its way."""


class DeviceSession:
    def __init__(
        self,
        scenario: Scenario,
        machine: Device,
        check_in: Envelope,
        body_limit: int,
        on_admit: Callable[[Admit, Admission | None], None],
        random: Random,
        now: int,
    ) -> None:
        self.machine = machine
        self.outbox: deque[Envelope] = deque()
        self.sending = False
        """Set by the caller while frames that it has taken from the outbox are still leaving."""
        self.unanswered = 0
        """Polls since the last news."""
        self.admission: Admission | None = None
        self.objection: Objection | None = None
        self.outcome: str | None = None
        """Once the attempt is over: `refused`, or its outcome by the server's name for it."""
        self._on_admit = on_admit
        self._random = random
        self._keep_alive = scenario.network.keep_alive
        self._has_store = scenario.deployment.store_url is not None
        self._ends = now + scenario.deployment.longest_attempt
        self._largest_body = body_limit
        self._reassembler = Reassembler(body_limit, 1, UNASKED_DOWN)
        self._arrivals: deque[int] = deque(maxlen=WIDEST_WINDOW)
        self._frames_since_break: int | None = None
        self._heard: set[bytes] = set()
        self._said = 0
        self._polls = 0
        self._working = False
        """Training, or downloading from the store."""
        self._spoke = now
        self._next_poll = now
        self._asked = now
        self._download = 0
        self._say(check_in, now)

    @property
    def over(self) -> bool:
        return self.outcome is not None

    def _tell(self, message: Message) -> None:
        """Without counting it as one of the attempt's envelopes."""
        self.outbox.append(Envelope(self.machine.token, message))

    def _say(self, envelope: Envelope, now: int) -> None:
        self._last = envelope
        self._asked = now
        self._said += 1
        if admission := self.admission:
            envelope = some_frames(envelope, range(admission.unasked), admission.frame_size)
        self.outbox.append(envelope)
        self.unanswered = 0

    def _schedule(self, now: int) -> None:
        pause = self._keep_alive if self._working else FIRST_POLL << min(self.unanswered, 20)
        pause = min(pause, self._spoke + self._keep_alive - now)
        self._next_poll = now + int(max(pause, 0) * self._random.uniform(0.75, 1))

    def sent(self, now: int) -> None:
        """Call when the outbox has been emptied: the wait for an answer starts then."""
        self._spoke = now
        self._schedule(now)

    def reconnected(self, now: int) -> None:
        self.sending = False
        self.unanswered = 0
        self._frames_since_break = 0
        self._next_poll = now

    def next_deadline(self) -> int:
        return self._ends if self.sending else min(self._next_poll, self._ends)

    def tick(self, now: int) -> None:
        if now >= self._ends:
            self.abandon()
        elif now >= self._next_poll and not (self.outbox or self.sending):
            self._polls += 1
            self.unanswered += 1
            self._tell(Poll(self._polls, self._said + len(self._heard)))

    def abandon(self, is_unavailable: bool = False) -> None:
        if not self.over:
            lost = "unavailable" if is_unavailable else "dropped"
            self.outcome = lost if self.machine.admit else "refused"
            self.outbox = deque([Envelope(self.machine.token, Gone(), UNAVAILABLE * is_unavailable)])

    def receive(self, frame: bytes, now: int) -> Train | Location | None:
        """For a `Location`, download the model and call `fetched`."""
        try:
            envelope = self._reassembler.add(self.machine.token, frame, self._heard)
        except MalformedFrame:
            return None
        if self.over:
            return None
        if envelope is not None and isinstance(envelope.message, Poll):
            # It came behind all that the server has sent. So if there is no news since, something was lost.
            if envelope.message.number > self._polls - self.unanswered and not self._working:
                self._repair(now)
                self.unanswered = 0
            return None
        self.unanswered = 0
        order = None
        if envelope is None:
            self._arrivals.append(now)
            if self._frames_since_break is not None:
                self._frames_since_break += 1
            self._ask(now)
        elif isinstance(envelope.message, Want):
            self._send_wanted(envelope.message)
        else:
            order = self._hear(envelope, now)
        self._schedule(now)
        return order

    def _window(self, now: int) -> int:
        """It grows faster than TCP's own, so that it holds back no download."""
        window = UNASKED_DOWN + 2 * sum(arrival > now - LATELY for arrival in self._arrivals)
        if self._frames_since_break is not None:  # what is on its way at the next break is sent in vain
            window = min(window, 1 + self._frames_since_break // FRAMES_TO_WIDEN)
        return min(window, WIDEST_WINDOW)

    def _ask(self, now: int) -> None:
        unfinished = self._reassembler.unfinished.get(self.machine.token)
        if self.admission and unfinished and (indices := unfinished.ask(self._window(now))):
            self._tell(Want(unfinished.name, indices))

    def _send_wanted(self, want: Want) -> None:
        if self.admission and want.name == self._last.message.wire_name():
            self.outbox.append(some_frames(self._last, want.indices, self.admission.frame_size))

    def _repair(self, now: int) -> None:
        admission = self.admission
        unfinished = self._reassembler.unfinished.get(self.machine.token)
        if admission and unfinished:
            unfinished.give_up_waiting()
            self._ask(now)
        elif admission and len(self._last.body) > admission.frame_size:
            self._tell(Resume(self._last.message.wire_name()))
        else:
            self.outbox.append(self._last)

    def _hear(self, envelope: Envelope, now: int) -> Train | Location | None:
        message = envelope.message
        header = encode_header(message)
        if header in self._heard:
            return None
        if isinstance(message, Admit) and self.machine.admit is None:
            if envelope.body and not self._take_admission(envelope.body):
                return None
            self._on_admit(message, self.admission)
        self._heard.add(header)
        if isinstance(message, Location):
            return self._locate(message)
        action = self.machine.receive(envelope)
        if isinstance(message, Refuse):
            self.objection = decode(envelope.body, Objection)
            self.outcome = "unfinished" if self.machine.admit else "refused"
        elif isinstance(message, Receipt):
            self.outcome = "dropped" if envelope.body == b"dropped" else message.verdict.value
        elif isinstance(action, Train):
            self._working = True
            self.downloaded(now)
            return action
        elif action is not None:
            self._say(self._by_store(action), now)
        return None

    def _take_admission(self, body: Body) -> bool:
        """False for a damaged one, which a poll will bring again."""
        admission = decode(body, Admission)
        if admission and wire.LEAST_FRAME_BODY <= admission.frame_size <= wire.FRAME_BODY:
            admission.unasked = min(max(admission.unasked, 1), WIDEST_WINDOW)
            self.admission = admission
        return self.admission is not None

    def _by_store(self, envelope: Envelope) -> Envelope:
        message = envelope.message
        if isinstance(message, Fetch) and self._has_store and self.admission and self.admission.has_store:
            return Envelope(envelope.token, Locate(message.version))
        return envelope

    def _locate(self, location: Location) -> Location | None:
        is_sound = location.length <= self._largest_body and re.fullmatch("[0-9a-f]{64}", location.sha256)
        if not (is_sound and isinstance(self._last.message, Locate)) or self._working:
            return None
        self._working = True
        return location

    def fetched(self, location: Location, model: bytes, now: int) -> Train | None:
        self.downloaded(now)
        order = self.machine.receive(Envelope(self.machine.token, Model(location.version), model))
        return order if isinstance(order, Train) else None

    def downloaded(self, now: int) -> None:
        self._download = now - self._asked

    def trained(self, upload: Upload, body: Body, per_example: float, now: int) -> None:
        if not self.over:
            self._working = False
            self._tell(Timings(self._download / SECOND, float(per_example)))
            self._say(self.machine.trained(upload, body), now)
