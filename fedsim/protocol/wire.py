"""Envelopes as MQTT payloads, and what they cost on a connection."""

import secrets
import string
import struct
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, reduce
from operator import or_

import msgspec

from fedsim.protocol.messages import Envelope, Gone, Message
from fedsim.updates.pipeline import Blank
from fedsim.world.network.capacities import LARGEST_PUBLISH

FORMAT = 1
SIZED_FORMAT = 2
"""Of frames that carry less than FRAME_BODY each, and say how much."""
FRAME_BODY = LARGEST_PUBLISH
TOKEN_LENGTH = 20
RUN_NAME_LENGTH = 8
"""Of a simulation, whose topics must cost the same in every run."""
MAX_HEADER = 2000
PADDING = 500
"""More than a PUBLISH of fedsim's has beside a frame's part of the body."""
PUBACK = 4
UNASKED_DOWN = 4
"""The frames of an envelope that the server sends at once to a device that asks for the rest."""
WIDEST_WINDOW = 64
"""The most frames that a receiver has asked for at any time."""
LEAST_FRAME_BODY = 32
_PREFIX = struct.Struct("!BHII")  # format, header length, body length, frame index
_SIZE = struct.Struct("!I")

encode_header = msgspec.msgpack.Encoder().encode


class MalformedFrame(ValueError):
    pass


class Oversized(MalformedFrame):
    pass


class TooManyUnfinished(MalformedFrame):
    pass


@cache
def _decoder() -> msgspec.msgpack.Decoder[Message]:
    return msgspec.msgpack.Decoder(reduce(or_, Message.__subclasses__()))


def decode_header(header: bytes) -> Message:
    try:
        return _decoder().decode(header)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise MalformedFrame(str(error)) from None


def new_token() -> str:
    """119 bits, in the characters that every broker must accept in a client id."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(TOKEN_LENGTH))


def topic(run: str, direction: str, token: str) -> str:
    return f"fedsim/{run}/{direction}/{token}"


def run_on(run: str, connection: int) -> str:
    """The run's name in the topics that one of the server's connections reads. Some brokers refuse a dot."""
    return f"{run}~{connection}" if connection else run


def frame_count(body_length: int, frame_size: int | None = None) -> int:
    return -(-body_length // (frame_size or FRAME_BODY)) or 1


@dataclass(slots=True)
class SomeFrames(Envelope):
    """An envelope of several frames, of which only these are to be sent."""

    indices: Sequence[int] = ()
    frame_size: int = FRAME_BODY


def some_frames(envelope: Envelope, indices: Sequence[int], frame_size: int) -> Envelope:
    """Indices that the envelope does not have are left out. One that fits a frame is returned whole."""
    count = frame_count(len(envelope.body), frame_size)
    if count == 1:
        return envelope
    valid = [index for index in indices if 0 <= index < count]
    return SomeFrames(envelope.token, envelope.message, envelope.body, valid, frame_size)


def _cuts(envelope: Envelope) -> Iterator[tuple[bytes, int, int]]:
    """For each frame, what comes before its part of the body, and where that part starts and ends."""
    header = encode_header(envelope.message)
    length = len(envelope.body)
    size = envelope.frame_size if isinstance(envelope, SomeFrames) else FRAME_BODY
    version = FORMAT if size == FRAME_BODY else SIZED_FORMAT
    said = b"" if version == FORMAT else _SIZE.pack(size)
    for index in envelope.indices if isinstance(envelope, SomeFrames) else range(frame_count(length)):
        start = index * size
        yield (
            _PREFIX.pack(version, len(header), length, index) + said + header,
            start,
            min(start + size, length),
        )


def frames(envelope: Envelope) -> Iterator[bytes]:
    body = envelope.body
    for head, start, end in _cuts(envelope):
        yield head + (bytes(end - start) if isinstance(body, Blank) else memoryview(body)[start:end])


@dataclass(slots=True)
class Unfinished:
    """An envelope of which some frames have arrived, and the frames that its receiver is waiting for."""

    identity: bytes
    name: str
    count: int
    parts: dict[int, memoryview] = field(default_factory=dict)
    asked: set[int] = field(default_factory=set)
    _next: int = 0

    def ask(self, window: int) -> list[int]:
        """The frames to ask for, so that `window` are on their way. None until half of it is free."""
        room = window - len(self.asked)
        wanted: list[int] = []
        while 2 * room >= window and len(wanted) < room and self._next < self.count:
            if self._next not in self.parts:
                wanted.append(self._next)
            self._next += 1
        self.asked.update(wanted)
        return wanted

    def give_up_waiting(self) -> None:
        """Call when the frames that were asked for are known to be lost."""
        self.asked.clear()
        self._next = 0


class Reassembler:
    """Joins frames, which may come twice or out of order, into envelopes."""

    def __init__(self, max_body: int, max_unfinished: int, unasked: int = 0) -> None:
        """A sender that waits to be asked still sends its first `unasked` frames at once."""
        self._max_body = max_body
        self._max_unfinished = max_unfinished
        self._unasked = unasked
        self.unfinished: dict[str, Unfinished] = {}

    def has_room_for(self, token: str) -> bool:
        return token in self.unfinished or len(self.unfinished) < self._max_unfinished

    def add(self, token: str, frame: bytes, finished: Container[bytes] = ()) -> Envelope | None:
        """A late frame of an envelope whose header is in `finished` does not start that envelope again."""
        if len(frame) < _PREFIX.size:
            raise MalformedFrame("too short")
        version, header_length, length, index = _PREFIX.unpack_from(frame)
        if version not in (FORMAT, SIZED_FORMAT):
            raise MalformedFrame(f"format {version}")
        if header_length > MAX_HEADER or length > self._max_body:
            raise Oversized("too large")
        header_start = _PREFIX.size + _SIZE.size * (version == SIZED_FORMAT)
        size = int.from_bytes(frame[_PREFIX.size : header_start]) if version == SIZED_FORMAT else FRAME_BODY
        if not LEAST_FRAME_BODY <= size <= FRAME_BODY:
            raise MalformedFrame("no frame has this size")
        start = header_start + header_length
        count = frame_count(length, size)
        if index >= count or len(frame) - start != min(size, length - index * size):
            raise MalformedFrame("the frame does not fit the body")
        message = decode_header(frame[header_start:start])
        if count == 1:
            return Envelope(token, message, frame[start:])
        if finished and encode_header(message) in finished:
            return None
        if not self.has_room_for(token):
            raise TooManyUnfinished("too many unfinished envelopes")
        # A token has one unfinished envelope at most: a different one replaces it.
        identity = frame[: _PREFIX.size - 4] + frame[_PREFIX.size : start]
        unfinished = self.unfinished.get(token)
        if unfinished is None or unfinished.identity != identity:
            unfinished = Unfinished(identity, message.wire_name(), count)
            unfinished.ask(self._unasked)
            self.unfinished[token] = unfinished
        unfinished.parts[index] = memoryview(frame)[start:]
        unfinished.asked.discard(index)
        if len(unfinished.parts) < count:
            return None
        self.forget(token)
        return Envelope(token, message, b"".join(unfinished.parts[index] for index in range(count)))

    def forget(self, token: str) -> None:
        self.unfinished.pop(token, None)


def _packet(remaining: int) -> int:
    """An MQTT packet: its type, the length as a varint, and the rest."""
    return 1 + max(1, -(-remaining.bit_length() // 7)) + remaining


@lru_cache(maxsize=4096)
def _cost(topic_length: int, header_length: int, body_length: int) -> tuple[int, int]:
    count = frame_count(body_length)
    around = 2 + topic_length + 2 + _PREFIX.size + header_length
    last = body_length - (count - 1) * FRAME_BODY
    return (count - 1) * _packet(around + FRAME_BODY) + _packet(around + last), count * PUBACK


class MqttByteCounter:
    """MQTT 3.1.1 bytes on a device's own connection, with QoS 1."""

    def __init__(self, run_name_length: int) -> None:
        run = "r" * run_name_length
        token = "t" * TOKEN_LENGTH
        self._up = len(topic(run, "up", token))
        self._down = len(topic(run, "down", token))
        will = len(next(frames(Envelope(token, Gone()))))
        connect = _packet(10 + 2 + TOKEN_LENGTH + 2 + self._up + 2 + will)
        subscribe = _packet(2 + 2 + self._down + 1)
        disconnect = 2
        connack = 4
        suback = 5
        self.session = (connect + subscribe + disconnect, connack + suback)
        """Bytes up and down to open and close the connection."""

    def up(self, envelope: Envelope) -> tuple[int, int]:
        """The bytes of the envelope's PUBLISH packets, and of their acknowledgements."""
        return _cost(self._up, len(encode_header(envelope.message)), len(envelope.body))

    def frame_up(self, frame: bytes) -> int:
        return _packet(2 + self._up + 2 + len(frame))

    def down(self, envelope: Envelope) -> tuple[int, int]:
        if isinstance(envelope, SomeFrames):
            sizes = [
                _packet(4 + self._down + len(head) + end - start) for head, start, end in _cuts(envelope)
            ]
            return sum(sizes), len(sizes) * PUBACK
        return _cost(self._down, len(encode_header(envelope.message)), len(envelope.body))
