"""Quantities with units. Inside the program they are nanoseconds, bytes and bytes per second.

A quantity is written so that it parses back to the same value, and a unit with two meanings is refused.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, PlainSerializer, WithJsonSchema

from fedsim.clock import DAY, HOUR, MINUTE, SECOND

_QUANTITY = re.compile(r"\s*([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(.*?)\s*")
_PREFIXES = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
SMALLEST_NUMBER = 1e-30
LARGEST_NUMBER = 1e30
"""Between these, the product or the quotient of a few numbers is still finite."""
TEN_YEARS = 3653 * DAY


def check_magnitude(value: float, written: object) -> None:
    if abs(value) > (2**63 - 1 if isinstance(value, int) else LARGEST_NUMBER):
        raise ValueError(f"{written!r} is too large")
    if 0 < abs(value) < SMALLEST_NUMBER:
        raise ValueError(f"{written!r} is too small")


@dataclass(frozen=True)
class Dimension:
    name: str
    example: str
    units: Mapping[str, float]
    synonyms: Mapping[str, float]

    def factor(self, unit: str) -> float | None:
        known = {**self.units, **self.synonyms}
        if unit in known:
            return known[unit]
        # "Mb" and "MBps" are bits to some people and bytes to others.
        if re.fullmatch(r"([kmgtKMGT][iI]?)?(b|b/[sS]|B[pP][sS])", unit):
            return None
        factors = {factor for name, factor in known.items() if name.lower() == unit.lower()}
        return factors.pop() if len(factors) == 1 else None

    def accepts(self, text: object) -> bool:
        match = _QUANTITY.fullmatch(text) if isinstance(text, str) else None
        return match is not None and self.factor(match[2].replace(" ", "")) is not None

    def parse(self, text: object) -> float:
        match = _QUANTITY.fullmatch(text) if isinstance(text, str) else None
        if match is None or not match[2]:
            raise ValueError(f'{text!r} is not a {self.name} with a unit, such as "{self.example}"')
        if match[2].startswith(","):
            raise ValueError(f"the comma in {text!r} is ambiguous: use a decimal point and no separators")
        factor = self.factor(match[2].replace(" ", ""))
        if factor is None:
            raise ValueError(f"{match[2]!r} is not a unit of {self.name}: use {', '.join(self.units)}")
        value = float(match[1]) * factor
        check_magnitude(value, text)
        if value < 0:
            raise ValueError(f"{text!r} is negative")
        return value

    def parse_whole(self, text: object) -> int:
        return round(self.parse(text))

    def format(self, value: float) -> str:
        """The shortest text that parses back to the same value."""
        spellings = {
            f"{number} {unit}": float(number) * factor
            for unit, factor in self.units.items()
            for number in (f"{value / factor:.12g}", repr(value / factor))
        }
        exact = [text for text, parsed in spellings.items() if parsed == value] or list(spellings)
        # "500 ms" reads better than "0.5 s", but "0.2 /h" better than "4.800000000000001 /d".
        return min(exact, key=lambda text: len(text.split()[0]) + (4 if value and text[:2] == "0." else 0))


_TIME_WORDS = {"sec": SECOND, "second": SECOND, "minute": MINUTE, "hr": HOUR, "hour": HOUR, "day": DAY}
TIME = Dimension(
    "duration",
    "15 min",
    {"s": SECOND, "ns": 1, "us": 1000, "ms": 10**6, "min": MINUTE, "h": HOUR, "d": DAY},
    {"µs": 1000, "mins": MINUTE}
    | {word + plural: length for word, length in _TIME_WORDS.items() for plural in ("", "s")},
)
SIZE = Dimension(
    "size",
    "10 MB",
    {f"{prefix}B": factor for prefix, factor in _PREFIXES.items()}
    | {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30},
    {"byte": 1, "bytes": 1},
)
RATE = Dimension(
    "data rate",
    "8 Mbit/s",
    {f"{prefix}bit/s": factor / 8 for prefix, factor in _PREFIXES.items()}
    | {f"{prefix}B/s": factor for prefix, factor in _PREFIXES.items()},
    {f"{prefix}bps": factor / 8 for prefix, factor in _PREFIXES.items()}
    | {f"{unit}/s": factor for unit, factor in SIZE.units.items()},
)
FLOP_RATE = Dimension(
    "compute speed",
    "2 GFLOP/s",
    {f"{prefix}FLOP/s": factor for prefix, factor in _PREFIXES.items()},
    {f"{prefix}FLOPS": factor for prefix, factor in _PREFIXES.items()},
)
TIME_PER_EXAMPLE = Dimension(
    "time per example",
    "50 ms/example",
    {f"{unit}/example": factor for unit, factor in TIME.units.items()},
    {f"{unit}/sample": factor for unit, factor in TIME.units.items()},
)
HAZARD = Dimension(
    "rate of events",
    "0.2/h",
    {"/s": 1, "/min": 1 / 60, "/h": 1 / 3600, "/d": 1 / 86_400},
    {"/day": 1 / 86_400},
)
# Without its own entry, mega would be taken for milli in another case.
POWER = Dimension(
    "power",
    "2 W",
    {"W": 1, "mW": 1e-3, "uW": 1e-6, "kW": 1e3},
    {"µW": 1e-6, "μW": 1e-6, "mw": 1e-3, "MW": 1e6},
)
ENERGY = Dimension(
    "quantity of energy",
    "15 Wh",
    {"Wh": 3600, "mWh": 3.6, "J": 1, "mJ": 1e-3, "kJ": 1e3},
    {"MJ": 1e6, "mwh": 3.6, "kWh": 3.6e6, "MWh": 3.6e9},
)


def _positive(dimension: Dimension, whole: bool, least: float = 0) -> BeforeValidator:
    def parse(text: Any) -> float:
        value = dimension.parse_whole(text) if whole else dimension.parse(text)
        if value == 0:
            raise ValueError(f"{text!r} must be more than zero")
        if value < least:
            raise ValueError(f"{text!r} must be at least {dimension.format(least)}")
        return value

    return BeforeValidator(parse)


def _within_ten_years(duration: int) -> int:
    if duration > TEN_YEARS:
        raise ValueError(f"{TIME.format(duration)} is more than ten years")
    return duration


_TEXT = WithJsonSchema({"type": "string"})
_WITHIN_TEN_YEARS = AfterValidator(_within_ten_years)
Delay = Annotated[
    int, _WITHIN_TEN_YEARS, BeforeValidator(TIME.parse_whole), PlainSerializer(TIME.format), _TEXT
]
Duration = Annotated[int, _WITHIN_TEN_YEARS, _positive(TIME, True), PlainSerializer(TIME.format), _TEXT]
Size = Annotated[int, _positive(SIZE, True), PlainSerializer(SIZE.format), _TEXT]
Rate = Annotated[float, _positive(RATE, False, least=1 / 8), PlainSerializer(RATE.format), _TEXT]
TimeUnit = Literal["s", "ms", "us", "ns", "min", "h", "d"]


def format_bytes(count: float) -> str:
    for prefix, factor in _PREFIXES.items():
        if count < 999.5 * factor:
            return f"{count / factor:.3g} {prefix}B"
    return f"{count / 10**12:,.0f} TB"
