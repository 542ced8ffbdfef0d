"""The `population` table: how many devices there are, and when they are available. It reads no file."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, ValidationInfo, WrapValidator

from fedsim.clock import MINUTE
from fedsim.errors import suggest
from fedsim.scenario.file_keys import Encoding, TimeZone
from fedsim.scenario.files import builtin_profiles
from fedsim.scenario.tables import Choice, Count, ExistingPath, Positive, Share, Table, existing_path
from fedsim.scenario.units import TEN_YEARS, TIME, Delay, Duration, TimeUnit

MAX_DEVICES = 4 * 10**9


class Always(Table):
    """Every device is always available."""

    kind: Literal["always"] = "always"


class Diurnal(Table):
    """Each device is available once a day, around its own hour of the night."""

    kind: Literal["diurnal"] = "diurnal"
    share: Share = Field(0.25, gt=0, lt=1, description="The part of the day for which a device is available.")
    peak_hour: float = Field(3, ge=0, lt=24, description="The hour of the day when most are available.")
    start_hour: float = Field(0, ge=0, lt=24, description="The hour of the day at which the run starts.")
    spread_hours: float = Field(5.5, ge=0, description="How much devices' own hours deviate from the peak.")


DEFAULT_RULE = ["charging", "unmetered", "idle"]
TERM = re.compile(r"(?P<signal>[^<>=!]+?)\s*(?:(?P<comparison>[<>]=?|!?=)=?\s*(?P<wanted>[^<>=]+))?")
"""A part of the rule `eligible`: a signal, and perhaps the values that it must have."""


def _terms(value: object) -> object:
    if not isinstance(value, str):
        return value
    return re.sub(r"\s*([<>=!|]+)\s*", r"\1", value).replace(",", " ").split()


def _term(text: str) -> str:
    parts = TERM.fullmatch(text)
    is_ordered = parts and (parts["comparison"] or "=")[0] in "<>"
    if not parts or (is_ordered and not re.fullmatch(r"-?\d+(\.\d+)?", parts["wanted"])):
        raise ValueError(f'{text!r} is not a term such as "charging", "screen=off" or "battery>=80"')
    return text


def _word_or_duration(*words: str) -> WrapValidator:
    """Gives one message for a wrong value, where a union gives one for each of its members."""

    def validate(value: object, handler: Callable[[object], object]) -> object:
        if isinstance(value, str) and value.strip().lower() in words:
            return value.strip().lower()
        if not TIME.accepts(value) or not 1000 <= TIME.parse(value) <= TEN_YEARS:
            named = ", ".join(f'"{word}"' for word in words)
            raise ValueError(f'give {named} or a duration from "1 us" to ten years, not {value!r}')
        return handler(value)

    return WrapValidator(validate)


def _as_written(value: str | int) -> str:
    return value if isinstance(value, str) else TIME.format(value)


Period = Annotated[
    Literal["auto", "span"] | Duration, _word_or_duration("auto", "span"), PlainSerializer(_as_written)
]
Timeout = Annotated[Literal["none"] | Duration, _word_or_duration("none"), PlainSerializer(_as_written)]
Term = Annotated[Literal["charging", "unmetered", "idle"] | str, AfterValidator(_term)]
Column = Literal["device", "start", "end", "duration", "time", "available", "period", "signal", "session"]


class Trace(Table):
    """Replay a recorded trace, or a model from `fedsim trace fit`. A bare path means the same."""

    kind: Literal["trace"] = "trace"
    path: ExistingPath = Field(description="The trace file, or a folder or an archive of such files.")
    columns: dict[Column, str] = Field(
        {}, description='The file\'s own names for the columns. "" says that it has no such column.'
    )
    encoding: Encoding = Field("utf-8", description="The encoding of the file's text.")
    time_zone: TimeZone | None = Field(
        None, description='The zone of dates that name none, such as "Europe/Berlin". Hours are shown in it.'
    )
    time_unit: TimeUnit | None = Field(
        None, description="The unit of times given as numbers. Default: what the header says, or seconds."
    )
    duration_unit: TimeUnit | None = Field(
        None, description="The unit of durations, where it is not that of the times."
    )
    day_first: bool | None = Field(
        None, description="Whether 03/04/2020 is in April, where no date shows it."
    )
    states: dict[str, Literal["on", "off", "ignore"]] = Field(
        {}, description="What the file's own words for a device's state mean."
    )
    on_before_first_off: bool | None = Field(
        None, description="Whether a device whose first event is an off was on when the log began."
    )
    heartbeat_timeout: Timeout | None = Field(
        None, description='How long a device is available after a heartbeat. "none": until it logs an off.'
    )
    eligible: Annotated[list[Term], BeforeValidator(_terms)] = Field(
        DEFAULT_RULE,
        description='What the signals of an available device say, as in "screen=off" or "charging".',
    )
    join_gaps: Delay = Field(0, description="A device stays available through gaps of up to this length.")
    period: Period = Field(
        "auto",
        description='After how long the trace repeats. "span" is from its first moment to its last; "auto" '
        "rounds that up to whole days, for a dated trace of more than a day.",
    )
    start: Delay = Field(0, description="The moment of the trace at which the run starts.")
    shift_days: bool = Field(False, description="Whether each device begins at its own day of the trace.")
    jitter: Delay = Field(0, description="Each device is early or late by its own time, up to this much.")


FORMAT_1_TRACE_KEYS = {"period": "span", "heartbeat_timeout": "none", "on_before_first_off": False}
"""What a run of format 1, which had none of these keys, did with its trace. It resumes with them."""


def _name_or_path(text: object, info: ValidationInfo) -> str:
    if isinstance(text, str) and text.strip().lower() in builtin_profiles():
        return text.strip().lower()
    try:
        return str(existing_path(text, info))
    except ValueError:
        if not isinstance(text, str) or Path(text).suffix:
            raise
        problem = f"{text!r} is not a file or a built-in profile; {suggest(text, builtin_profiles())}"
        raise ValueError(problem) from None


def _zones(value: object) -> object:
    if isinstance(value, int) and not isinstance(value, bool):
        if not 1 <= value <= 24:
            raise ValueError("give a number of zones from 1 to 24, or a list of hours such as [-5, 0, 8]")
        return [hour - (value - 1) // 2 for hour in range(value)]
    return value


class Speedup(Table):
    """Makes every device so many times faster than its profile says."""

    uplink: Positive = Field(1, ge=1e-6, le=1e6, description="Multiplies the rate.")
    downlink: Positive = Field(1, ge=1e-6, le=1e6, description="Multiplies the rate.")
    compute: Positive = Field(1, ge=1e-6, le=1e6, description="Divides the time per example, and `startup`.")
    round_trip: Positive = Field(1, ge=1e-6, le=1e6, description="Divides the round trip.")
    cell: Positive = Field(1, ge=1e-6, le=1e6, description="Multiplies the rates of each cell.")


class PopulationTable(Table):
    size: Count = Field(le=MAX_DEVICES, description="The number of devices.")
    profile: Annotated[str, BeforeValidator(_name_or_path)] = Field(
        "phones", description="The name of a built-in profile, or the path of a profile or a capacity table."
    )
    availability: Annotated[Always | Diurnal | Trace, Choice(path_kind="trace")] = Field(
        Always(), description="When devices can take part."
    )
    time_zones: Annotated[list[Annotated[int, Field(ge=-12, le=14)]], BeforeValidator(_zones)] = Field(
        [0],
        min_length=1,
        max_length=1000,
        description="Spreads devices evenly over a list of hours east of virtual time, or so many zones.",
    )
    check_in_interval: Duration = Field(
        15 * MINUTE, description="The mean time between check-ins of an available, idle device of weight 1."
    )
    speedup: Speedup = Field(Speedup(), description="Factors on the profile's speeds, to ask what if.")
    addressable: bool = Field(False, description="Whether devices tell the server a lasting name.")
    rest: Delay = Field(0, description="How long a device stays away after an attempt.")
    max_participations: Count | None = Field(None, description="The most attempts that a device makes.")
