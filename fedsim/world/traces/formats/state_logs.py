"""FLASH's logs of phone states. All phones share one clock, and none is eligible past its last message."""

import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedsim.errors import InputError, suggest
from fedsim.io.dates import local_clock, local_to_utc
from fedsim.world.traces.cleaning import Floats, Recording, from_intervals, in_step
from fedsim.world.traces.signals import all_met, note_rule
from fedsim.world.traces.source import Source

_TIME = re.compile(r"(\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d)")
_CONDITIONS = {
    "charging": (("battery_charged_on",), ("battery_charged_off",)),
    "unmetered": (("wifi",), ("2g", "3g", "4g", "5g", "unknown")),
    "idle": (("screen_lock",), ("screen_unlock",)),
}
_CODES = {
    state: 2 * index + is_met
    for index, states in enumerate(_CONDITIONS.values())
    for is_met, group in zip((1, 0), states, strict=True)
    for state in group
}
_NO_CHANGE = 99
_UNREADABLE = -1
_OTHER_STATES = re.compile(r"(screen|phone)_(on|off)|battery_(low|okay)|[\d.]+ ?%")


class _Reader:
    def __init__(self) -> None:
        self.lines = 0
        self.unreadable = 0
        self.example = ""
        self._known: dict[str, int] = {}

    def skip(self, text: str, count: int = 1) -> None:
        self.unreadable = self.unreadable + count
        self.example = self.example or repr(text.strip()[:60])

    def _code(self, text: str) -> int:
        if text not in self._known:
            state, *junk = [line.strip() for line in text.lower().splitlines() if line.strip()] or [""]
            code = _CODES.get(state, _NO_CHANGE if _OTHER_STATES.fullmatch(state) else _UNREADABLE)
            if junk or code == _UNREADABLE:
                self.lines += len(junk)
                self.skip(junk[0] if junk else state, len(junk) + (code == _UNREADABLE))
                return code
            self._known[text] = code
        return self._known[text]

    def read(self, messages: str) -> tuple[Floats, np.ndarray]:
        """Splitting at the times also reads the older logs, which have no separators."""
        before, *parts = _TIME.split(messages.replace("\0", "").replace("\xa0", " "))
        if before.strip():
            self.lines += 1
            self.skip(before)
        stamps = pc.replace_substring(pa.array(parts[::2], pa.string()), "T", " ")
        parsed = pc.strptime(stamps, "%Y-%m-%d %H:%M:%S", "s", error_is_null=True)
        times = parsed.cast(pa.int64()).to_numpy(zero_copy_only=False).astype(float)
        # strptime carries 30 February over into March.
        days = pc.utf8_slice_codeunits(stamps, 8, 10)
        real = pc.equal(pc.utf8_lpad(pc.day(parsed).cast(pa.string()), 2, "0"), days).fill_null(False)
        good = real.to_numpy(zero_copy_only=False)
        codes = np.array([self._code(text) for text in parts[1::2]], np.int8)
        self.lines += len(codes)
        if (no_date := ~good & (codes != _UNREADABLE)).any():
            self.skip(parts[2 * int(no_date.argmax())], int(no_date.sum()))
        good = good & (codes != _UNREADABLE)
        order = np.argsort(times[good], kind="stable")
        return times[good][order], codes[good][order]


def _eligible(codes: np.ndarray, rule: Collection[str]) -> np.ndarray:
    """After each message."""
    verdicts = [
        np.where(codes // 2 == index, codes % 2, np.nan)
        for index, condition in enumerate(_CONDITIONS)
        if condition in rule
    ]
    return all_met(np.zeros(len(codes), np.int32), verdicts)


def matches(source: Source) -> bool:
    first = source.first_record
    return isinstance(first, dict) and isinstance(first.get("messages"), str)


def read(source: Source) -> Recording:
    draft = source.draft("FLASH's state log")
    rule = source.settings.eligible
    if unknown := [term for term in rule if term not in _CONDITIONS]:
        raise InputError(f"{draft.path}: eligible has {unknown[0]!r}; {suggest(unknown[0], _CONDITIONS)}")
    draft.reading.columns = {
        "device": "guid" if "guid" in source.first_record else "user_id",
        "signals": "messages",
    }
    used = draft.reading.columns.values()
    draft.reading.left = [key for key in source.first_record if isinstance(key, str) and key not in used]
    reader = _Reader()
    logs = []
    for key, record in source.records:
        if isinstance(record, dict) and isinstance(record.get("messages"), str):
            name = record.get("guid", record.get("user_id"))
            draft.names.append(str(name) if isinstance(name, str | int) and name != "" else key)
            logs.append(reader.read(record["messages"]))
        else:
            reader.lines += 1
            reader.skip(f"entry {key}")
    draft.note_unreadable(reader.unreadable, reader.lines, reader.example)
    every_time = np.concatenate([np.empty(0), *(times for times, _ in logs)])
    usable = every_time[in_step(every_time)]
    if not len(usable):
        raise InputError(f"{draft.path}: has no messages of the form 2020-01-31 22:00:00<tab>wifi")
    draft.note(len(every_time) - len(usable), "message", "left out {} with a time far from all the others")
    draft.dated = True
    draft.span = (float(usable.min()), float(usable.max()))
    parts = []
    open_ended = 0
    for row, (times, codes) in enumerate(logs):
        keep = (times >= draft.span[0]) & (times <= draft.span[1])
        times = times[keep]
        ready = _eligible(codes[keep], rule)
        edges = np.minimum(np.flatnonzero(np.diff(ready, prepend=False, append=False)), len(times) - 1)
        open_ended += bool(ready[-1:].any())
        parts.append((np.full(len(edges) // 2, row), times[edges[::2]], times[edges[1::2]]))
    note_rule(draft, rule or ["logging"])
    draft.note(open_ended, "log", "{} ended while eligible: taken as eligible until the last message")
    rows, starts, ends = map(np.concatenate, zip(*parts, strict=True))
    if time_zone := source.settings.time_zone:
        starts, ends = local_to_utc([starts, ends], time_zone, draft.notes)
        (span,) = local_to_utc([np.array(draft.span)], time_zone, [])
        draft.span = (float(span[0]), float(span[1]))
        draft.reading.clock = local_clock(time_zone)
    return from_intervals(draft, rows, starts, ends)
