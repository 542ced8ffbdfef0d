"""The figures of a tier, as a file writes them. Every figure that passes is safe to compute with."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainSerializer

from fedsim.clock import SECOND
from fedsim.scenario.units import (
    ENERGY,
    FLOP_RATE,
    HAZARD,
    POWER,
    RATE,
    SIZE,
    TEN_YEARS,
    TIME,
    TIME_PER_EXAMPLE,
    Dimension,
)

DIMENSIONS = (FLOP_RATE, TIME_PER_EXAMPLE, RATE, TIME, SIZE, HAZARD, POWER, ENERGY)
LEAST_FIGURE = 1e-3
MOST_FIGURE = 1e18
"""In the program's units. No device lies beyond these, and within them no time or energy overflows."""


def _check_range(value: float, dimension: Dimension, text: object) -> float:
    least = 1e-12 if dimension in (POWER, ENERGY, HAZARD) else LEAST_FIGURE
    if value and not least <= value <= MOST_FIGURE:
        raise ValueError(
            f"{text!r} is too {'small' if value < least else 'large'} a {dimension.name} for any device"
        )
    return value


@dataclass(frozen=True)
class Spread:
    """A quantity that is log-normal across devices. With sigma 0 all devices have the median."""

    median: float
    sigma: float
    dimension: Dimension
    most: float = math.inf
    """A device that would draw more has this."""

    def format(self) -> str | dict[str, Any]:
        median = self.dimension.format(self.median)
        ceiling = {"most": self.dimension.format(self.most)} if self.most < math.inf else {}
        return {"median": median, "sigma": self.sigma, **ceiling} if self.sigma else median


def spread_parser(*dimensions: Dimension, zero: bool = False) -> Callable[[Any], Spread]:
    def parse(value: Any) -> Spread:
        median = value
        sigma = 0.0
        most = None
        if isinstance(value, dict):
            if set(value) - {"most"} != {"median", "sigma"}:
                raise ValueError(
                    f"takes the keys median and sigma, and optionally most, not {', '.join(value)}"
                )
            median = value["median"]
            sigma = value["sigma"]
            most = value.get("most")
            if isinstance(sigma, bool) or not isinstance(sigma, int | float) or not 0 <= sigma <= 3:
                raise ValueError(f"sigma must be a number from 0 to 3, not {sigma!r}")
        dimension = next((each for each in dimensions if each.accepts(median)), None)
        if dimension is None and len(dimensions) > 1:
            raise ValueError(
                f"{median!r} should look like {' or '.join(repr(d.example) for d in dimensions)}"
            )
        dimension = dimension or dimensions[0]
        ceiling = math.inf if most is None else dimension.parse(most)
        spread = Spread(dimension.parse(median), float(sigma), dimension, ceiling)
        if spread.most < spread.median:
            raise ValueError(f"most is {most!r}, which is less than the median of {median!r}")
        if spread.median == 0 and not zero:
            raise ValueError(f"{median!r} must be more than zero")
        _check_range(spread.median, dimension, median)
        return spread

    return parse


@dataclass(frozen=True)
class Dropout:
    probability: float = 0.0
    per_second: float = 0.0

    def format(self) -> str | float:
        return HAZARD.format(self.per_second) if self.per_second else self.probability


def parse_dropout(value: Any) -> Dropout:
    if isinstance(value, str) and "/" in value:
        return Dropout(per_second=_check_range(HAZARD.parse(value), HAZARD, value))
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise ValueError(f'{value!r} is not a probability from 0 to 1, or a hazard such as "0.2/h"')
    return Dropout(probability=float(value))


@dataclass(frozen=True)
class DataCap:
    """A device may send and receive so many bytes in each period. Periods are counted from time 0."""

    bytes: int
    period: int

    def format(self) -> str:
        return f"{SIZE.format(self.bytes)}/{TIME.format(self.period)}"


def parse_data_cap(value: Any) -> DataCap:
    size, _, period = (part.strip() for part in str(value).partition("/"))
    period = {"month": "30 d", "week": "7 d"}.get(period, period if period[:1].isdigit() else f"1 {period}")
    if not (SIZE.accepts(size) and TIME.accepts(period)):
        raise ValueError(f'{value!r} is not a size for a period, such as "5 MB/30 d"')
    cap = DataCap(SIZE.parse_whole(size), TIME.parse_whole(period))
    if not (0 < cap.bytes <= MOST_FIGURE and SECOND <= cap.period <= TEN_YEARS):
        raise ValueError(f"{value!r} needs at least a byte, and a period from a second to ten years")
    return cap


FORMATTED = PlainSerializer(lambda value: value.format())


def _in_units(dimension: Dimension) -> BeforeValidator:
    return BeforeValidator(lambda text: _check_range(dimension.parse(text), dimension, text))


Power = Annotated[float, _in_units(POWER), PlainSerializer(POWER.format)]
Energy = Annotated[float, Field(gt=0), _in_units(ENERGY), PlainSerializer(ENERGY.format)]
Hazard = Annotated[float, Field(le=1), _in_units(HAZARD), PlainSerializer(HAZARD.format)]
