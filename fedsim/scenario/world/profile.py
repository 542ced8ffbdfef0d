"""The keys of a profile: the tiers of a population, and the checks that span a tier's keys."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, PlainValidator, ValidationError, ValidationInfo, model_validator

from fedsim.clock import SECOND
from fedsim.scenario.files import builtin_profiles, read_toml
from fedsim.scenario.tables import Count, Positive, Share, Table, validate
from fedsim.scenario.units import FLOP_RATE, TIME, TIME_PER_EXAMPLE, Delay, Duration, Rate, Size
from fedsim.scenario.world.figures import (
    DIMENSIONS,
    FORMATTED,
    DataCap,
    Dropout,
    Energy,
    Hazard,
    Power,
    Spread,
    parse_data_cap,
    parse_dropout,
    spread_parser,
)
from fedsim.scenario.world.measurements import Capacity, CapacityOrPath, Link, TracedLink
from fedsim.scenario.world.ranges import Written, as_numbers, check_ranges, figures, with_figures


def _two_ends(value: Any) -> Any:
    if not isinstance(value, list) or len(value) != 2 or {type(end) for end in value} - {str, int, float}:
        raise ValueError('give the least and the most, as in ["1 W", "3 W"]; quote a name that has a dot')
    return value


Speed = Literal["compute", "uplink", "downlink", "round_trip"]
SPEEDS: tuple[Speed, ...] = ("compute", "uplink", "downlink", "round_trip")
Correlation = Annotated[float, Field(gt=-1, lt=1, strict=True)]
Ends = Annotated[list[Written], BeforeValidator(_two_ends)]


class DutyCycle(Table):
    """A device checks in only while awake, and then stays awake for its attempt."""

    awake: Duration | None = Field(None, description="How long it stays awake. `on_wake` does not need it.")
    every: Duration = Field(description="The time from one waking to the next.")
    check_in: Literal["random", "on_wake"] = Field(
        "random", description="At random while awake, as `check_in_interval` says, or once at each waking."
    )

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.awake is None and self.check_in == "random":
            raise ValueError('awake is required, unless check_in is "on_wake"')
        if (self.awake or 0) > self.every:
            raise ValueError("awake is longer than every")
        if self.check_in == "on_wake" and self.every < SECOND // 1000:
            raise ValueError("every must be at least 1 ms")
        return self


class ComputeModel(Table):
    """The model on which a time per example was measured. The time scales from its cost."""

    flops_per_example: Positive | None = Field(None, ge=1, description="Its cost of training on an example.")
    parameters: Count | None = Field(None, description="Or its size, at 6 FLOPs for each parameter.")

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if (self.flops_per_example is None) == (self.parameters is None):
            raise ValueError("give either flops_per_example or parameters")
        return self

    @property
    def flops(self) -> float:
        return self.flops_per_example or 6.0 * (self.parameters or 0)


class Cell(Table):
    """A link that a few devices share: a cellular sector, a home's Wi-Fi or a LoRa gateway."""

    devices: Count = Field(description="The tier's devices are dealt evenly to cells of at most this size.")
    uplink: Rate | None = Field(None, description="Shared by a cell's uploads. Default: unlimited.")
    downlink: Rate | None = Field(None, description="Shared by a cell's downloads. Default: unlimited.")
    airtime: Share = Field(1, ge=1e-6, description="The share of the time for which a cell may send.")

    @model_validator(mode="after")
    def _check_airtime(self) -> Self:
        if self.airtime < 1 and not (self.uplink or self.downlink):
            raise ValueError("airtime needs the uplink or the downlink of which it is a share")
        return self


class Tier(Table):
    name: str = Field(min_length=1, max_length=100, description="What results call the tier.")
    share: Share = Field(description="Its part of the population.")
    compute: (
        Annotated[Spread, PlainValidator(spread_parser(FLOP_RATE, TIME_PER_EXAMPLE)), FORMATTED] | None
    ) = Field(None, description='Training speed, as "2 GFLOP/s" or "50 ms/example".')
    compute_model: ComputeModel | None = Field(None, description="What a time per example was measured on.")
    startup: Delay | None = Field(None, description="The time to load the model before each training.")
    uplink: Link | None = Field(None, description="A rate of TCP payload, or a link trace.")
    downlink: Link | None = Field(None, description="A rate of TCP payload, or a link trace.")
    round_trip: Annotated[Spread, PlainValidator(spread_parser(TIME, zero=True)), FORMATTED] | None = Field(
        None, description="To the server and back. Default: none."
    )
    correlations: dict[Speed, dict[Speed, Correlation]] | None = Field(
        None, description="Between the logarithms of two spreads, as in `correlations.uplink.downlink = 0.6`."
    )
    capacity: CapacityOrPath | None = Field(
        None, description="A table of measured devices, which gives the keys that the tier leaves out."
    )
    memory: Size | None = Field(None, description="What training may use. Default: enough.")
    dropout: Annotated[Dropout, PlainValidator(parse_dropout), FORMATTED] = Field(
        Dropout(), description='A probability per attempt, or a hazard such as "0.2/h".'
    )
    check_in_weight: Positive = Field(
        1, ge=1e-12, le=1e12, description="How often the tier checks in, against the others."
    )
    duty_cycle: DutyCycle | None = Field(None, description="For a device that sleeps.")
    cell: Cell | None = Field(None, description="A link that each device shares with some others.")
    loss: Share | None = Field(None, le=0.5, description="The share of packets that are lost.")
    disconnects: Hazard | None = Field(None, description='How often a transfer is interrupted, as "2/h".')
    compute_power: Power | None = Field(None, description="Drawn while training.")
    radio_power: Power | None = Field(
        None, description="Drawn in each radio state that has no power of its own."
    )
    send_power: Power | None = Field(None, description="Drawn while sending.")
    receive_power: Power | None = Field(
        None, description="Drawn while receiving, or waiting for a round trip."
    )
    tail_power: Power | None = Field(None, description="Drawn while the radio is on but not in use.")
    wake_energy: Energy | None = Field(None, description='To bring the radio out of idle, as "100 mJ".')
    radio_tail: Delay | None = Field(None, description="How long the radio stays on after it was last used.")
    battery: Energy | None = Field(None, description='A full battery, as "15 Wh".')
    idle_power: Power | None = Field(None, description='The mean draw without any training, as "15 uW".')
    recharged: bool | None = Field(
        None, description="Whether the battery is recharged. Default: only if the tier has no `idle_power`."
    )
    data_cap: Annotated[DataCap, PlainValidator(parse_data_cap), FORMATTED] | None = Field(
        None, description='The billed bytes that training may use in each period, as "5 MB/30 d".'
    )
    sources: dict[str, str] = Field({}, description="Where a key was measured. All other keys are assumed.")
    ranges: dict[str, Ends] | None = Field(
        None, description='The least and the most that a figure may plausibly be, as `["1 W", "3 W"]`.'
    )

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        for key in () if self.capacity else ("compute", "uplink", "downlink"):
            if getattr(self, key) is None:
                raise ValueError(f"{key} is required")
        for key in self.sources:
            if getattr(self, key, None) is None or key not in Tier.model_fields:
                raise ValueError(f"sources names {key!r}, which the tier does not give")
        if self.compute_model and self.compute and self.compute.dimension is FLOP_RATE:
            raise ValueError("compute_model is for a compute that is a time per example")
        states = [power is not None for power in self.radio_states]
        if self.radio_power is None and (any(states) or self.wake_energy) and not all(states):
            raise ValueError(
                "give all of send_power, receive_power and tail_power, or radio_power for the rest"
            )
        if self.recharged is False and self.battery is None:
            raise ValueError("recharged = false needs a battery")
        return self

    @model_validator(mode="after")
    def _check_correlations(self) -> Self:
        pairs = [(first, second) for first, row in (self.correlations or {}).items() for second in row]
        for first, second in pairs:
            if (second, first) in pairs:
                raise ValueError(f"correlations.{first}.{second}: name each pair of different keys once")
            for key in (first, second):
                if not getattr(getattr(self, key), "sigma", 0):
                    raise ValueError(f"correlations names {key}, which has no sigma")
        if pairs and np.linalg.eigvalsh(self.correlation_matrix()).min() < 1e-9:
            raise ValueError("correlations contradict each other: no devices could have them all")
        return self

    @model_validator(mode="after")
    def _check_ranges(self, info: ValidationInfo) -> Self:
        if not self.ranges:
            return self
        values = self.written()
        check_ranges(values, self.ranges, DIMENSIONS)
        for end in (0, 1):
            at_end = with_figures(values, {name: ends[end] for name, ends in self.ranges.items()})
            try:
                Tier.model_validate(at_end, context=info.context)
            except ValidationError as error:
                first = error.errors()[0]
                problem = f"{'.'.join(map(str, first['loc']))} {first['msg'].removeprefix('Value error, ')}"
                raise ValueError(f"ranges reach a figure that no tier can have: {problem.strip()}") from None
        return self

    def written(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)

    def figures(self) -> dict[str, Written]:
        """Each number that can have a range, by its name."""
        return figures(self.written())

    def number(self, name: str) -> float:
        """One of `figures`, in the program's units."""
        [number] = as_numbers([self.figures()[name]], DIMENSIONS) or []
        return number

    def range_of(self, name: str) -> list[float] | None:
        """The least and the most, in the program's units."""
        ends = (self.ranges or {}).get(name)
        return as_numbers(ends, DIMENSIONS) if ends else None

    def correlation_matrix(self) -> np.ndarray:
        """In the order of SPEEDS."""
        matrix = np.zeros((len(SPEEDS), len(SPEEDS)))
        for first, row in (self.correlations or {}).items():
            for second, correlation in row.items():
                matrix[SPEEDS.index(first), SPEEDS.index(second)] = correlation
        return matrix + matrix.T + np.eye(len(SPEEDS))

    @property
    def radio_states(self) -> tuple[float | None, ...]:
        return self.send_power, self.receive_power, self.tail_power

    @property
    def gives_power(self) -> bool:
        return any((self.compute_power, self.radio_power, *self.radio_states))

    @property
    def wakes_every(self) -> int | None:
        """None unless the tier checks in once at each waking."""
        cycle = self.duty_cycle
        return cycle.every if cycle and cycle.check_in == "on_wake" else None

    @property
    def runs_flat(self) -> bool:
        """Whether it has a battery that is never recharged."""
        recharged = self.idle_power is None if self.recharged is None else self.recharged
        return self.battery is not None and not recharged

    def origins(self) -> dict[str, str | None]:
        """For each key that holds a figure: where it was measured, or None if it is assumed."""
        origins: dict[str, str | None] = {}
        for key, value in self:
            if isinstance(value, TracedLink):
                origins[key] = self.sources.get(key, ", ".join(path.name for path in value.trace))
            elif isinstance(value, Capacity):
                origins[key] = self.sources.get(key, value.path.name)
            elif value is not None and key not in ("name", "sources", "ranges", "recharged", "compute_model"):
                origins[key] = self.sources.get(key)
        return origins


class Profile(Table):
    description: str | None = Field(None, max_length=500, description="One line for `fedsim profiles`.")
    tiers: list[Tier] = Field(min_length=1, max_length=1000, description="The kinds of device.")

    @model_validator(mode="after")
    def _check_tiers(self) -> Self:
        total = sum(tier.share for tier in self.tiers)
        if abs(total - 1) > 0.0101:
            raise ValueError(f"the tiers' shares add up to {total:g}, not 1")
        if len({tier.name for tier in self.tiers}) < len(self.tiers):
            raise ValueError("two tiers have the same name")
        return self

    def assumed(self) -> dict[str, list[str]]:
        """For each tier's name, the keys whose figures have no source."""
        return {
            tier.name: [key for key, source in tier.origins().items() if source is None]
            for tier in self.tiers
        }


def profile_of_table(capacity: Capacity) -> Profile:
    return Profile.model_validate({"tiers": [{"name": "measured", "share": 1, "capacity": capacity}]})


def load_profile(name_or_path: str) -> Profile:
    """A file that is not TOML is a table of measured devices, and makes one tier."""
    path = builtin_profiles().get(name_or_path, Path(name_or_path))
    if path.suffix.lower() == ".toml":
        return validate(Profile, read_toml(path), str(path), path.parent)
    return profile_of_table(validate(Capacity, {"path": path.resolve()}, "", path.parent))
