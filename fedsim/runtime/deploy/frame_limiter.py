"""Turns strangers' frames into envelopes, within bounds on size, rate and half-finished uploads.

It also grants frames to the devices that upload, so that the broker's queue for the server never overflows.
"""

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass

from fedsim.clock import SECOND
from fedsim.protocol.messages import Envelope, Want
from fedsim.protocol.wire import (
    WIDEST_WINDOW,
    MalformedFrame,
    Oversized,
    Reassembler,
    TooManyUnfinished,
    frame_count,
)
from fedsim.scenario.scenario import Scenario

REASONS = ("malformed", "oversized", "too_fast", "too_many_uploads", "no_attempt", "repeated")
FRAMES_PER_SECOND = 20
"""Of one attempt, once it has sent the frames of several whole envelopes."""
QUEUED_FRAMES = 400
"""For each connection, those granted and as many sent unasked. mosquitto and EMQX queue 1,000 by default."""
QUEUED_SECONDS = 5
"""Behind a quota, check-ins and polls wait for the frames that have been granted."""


@dataclass(slots=True)
class TokenBucket:
    per_second: float
    most: float
    used: float = 0.0
    at: int = 0

    def take(self, now: int) -> bool:
        self.used = max(0.0, self.used - (now - self.at) / SECOND * self.per_second)
        self.at = now
        allowed = self.used + 1 <= self.most
        self.used += allowed
        return allowed


def _queued_frames(scenario: Scenario) -> int:
    limits = scenario.network.broker_limits
    rates = [QUEUED_FRAMES / QUEUED_SECONDS]
    if limits and limits.throughput:
        rates.append(limits.throughput / scenario.deployment.frame_size)
    if limits and limits.publishes_per_second:
        rates.append(limits.publishes_per_second)
    return max(1, round(min(rates) * QUEUED_SECONDS)) * scenario.deployment.connections


class FrameLimiter:
    def __init__(self, scenario: Scenario, body_limit: int, frame_size: int) -> None:
        limits = scenario.deployment
        self.refused: Counter[str] = Counter()
        self._queued = _queued_frames(scenario)
        self.unasked = min(max(self._queued // scenario.server.places, 1), WIDEST_WINDOW)
        """The frames of an envelope that a device may send at once."""
        self._burst = 50 + 4 * frame_count(body_limit, frame_size)
        self._strangers = TokenBucket(limits.check_ins_per_second, 1 + 2 * limits.check_ins_per_second)
        self._buckets: dict[str, TokenBucket] = {}
        self._in_attempts = Reassembler(body_limit, max(1, limits.upload_memory // body_limit), self.unasked)
        self._outside = Reassembler(body_limit, 0)

    def open(
        self, token: str, frame: bytes, now: int, in_attempt: bool, finished: Container[bytes] = ()
    ) -> Envelope | None:
        """The envelope that the frame completes. Only an open attempt can make the server keep a frame."""
        if in_attempt and token not in self._buckets:
            self._buckets[token] = TokenBucket(FRAMES_PER_SECOND, self._burst)
        if not self._buckets.get(token, self._strangers).take(now):
            self.refused["too_fast"] += 1
            return None
        try:
            return (self._in_attempts if in_attempt else self._outside).add(token, frame, finished)
        except Oversized:
            self.refused["oversized"] += 1
        except TooManyUnfinished:
            self.refused["too_many_uploads" if in_attempt else "no_attempt"] += 1
        except MalformedFrame:
            self.refused["malformed"] += 1
        return None

    def grant(self, token: str) -> Want | None:
        """More frames of the token's upload, if it is time. Each upload may always have one on its way."""
        uploads = self._in_attempts.unfinished
        if (own := uploads.get(token)) is None:
            return None
        left = self._queued - sum(len(each.asked) for each in uploads.values() if each is not own)
        indices = own.ask(max(1, min(self._queued // len(uploads), left, WIDEST_WINDOW)))
        return Want(own.name, indices) if indices else None

    def grant_again(self, token: str, name: str) -> Want | None:
        """For an upload whose granted frames were lost."""
        own = self._in_attempts.unfinished.get(token)
        if own and own.name == name:
            own.give_up_waiting()
            return self.grant(token)
        return Want(name, list(range(self.unasked))) if self._in_attempts.has_room_for(token) else None

    def forget(self, token: str) -> None:
        self._buckets.pop(token, None)
        self._in_attempts.forget(token)
