"""What a profile's tiers give each device: speeds, links and memory, drawn or taken from measurements.

A device's figures depend only on the seed, its tier and its number.
"""

import json
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedsim.draws import Draws
from fedsim.io.files import version_of
from fedsim.scenario.units import FLOP_RATE, RATE, TIME, Dimension
from fedsim.scenario.world.figures import Spread
from fedsim.scenario.world.measurements import Capacity, Measured, TracedLink
from fedsim.scenario.world.profile import SPEEDS, Tier
from fedsim.world.network.link_logs import LinkLog, read_link_log
from fedsim.world.network.link_traces import LinkTrace
from fedsim.world.profiles.capacity_files import DIMENSIONS, Column, Measurements, read_capacity
from fedsim.world.traces.intervals import Ints

Floats = NDArray[np.float64]
_WHERE_UNMEASURED = {
    "compute": Spread(2e9, 0, FLOP_RATE),
    "uplink": Spread(1e6, 0, RATE),
    "downlink": Spread(3.75e6, 0, RATE),
}


@lru_cache(maxsize=32)
def _link_log(path: Path, settings: str, key: str, version: object) -> LinkLog:
    return read_link_log(path, TracedLink.model_validate(json.loads(settings)), key)


@lru_cache(maxsize=8)
def _capacity(settings: str, keys: tuple[Measured, ...], version: object) -> Measurements:
    return read_capacity(Capacity.model_validate(json.loads(settings)), keys)


@dataclass
class Quantity:
    """One key over all tiers. In a tier it is log-normal, or a column of which each device takes a row."""

    draws: Draws
    medians: Floats
    sigmas: Floats
    ceilings: Floats
    dimensions: list[Dimension]
    columns: dict[int, Column] = field(default_factory=dict)
    mixture: list[tuple[Draws, Floats]] = field(default_factory=list)
    """Where it is correlated with other keys: the draws that make up its own, with their weights by tier."""

    def of(
        self, devices: Ints, tiers: Ints, places: Ints, drawn: dict[Draws, Floats] | None = None
    ) -> Floats:
        """`places` number the devices within their tiers, so that all rows are used equally.

        `drawn` keeps these devices' draws from one key to the next.
        """
        drawn = {} if drawn is None else drawn
        values = self.medians[tiers]
        if self.sigmas.any():
            for draws in {self.draws, *(draws for draws, _ in self.mixture)} - drawn.keys():
                drawn[draws] = draws.normals(devices)
            parts = [weights[tiers] * drawn[draws] for draws, weights in self.mixture]
            values *= np.exp(self.sigmas[tiers] * (sum(parts) if parts else drawn[self.draws]))
            np.minimum(values, self.ceilings[tiers], out=values)
        for tier, column in self.columns.items():
            members = tiers == tier
            values[members] = column.values[places[members] % len(column.values)]
        return values


class Hardware:
    def __init__(self, tiers: list[Tier], seed: int) -> None:
        self.notes: list[str] = []
        self.sources: list[Measurements | LinkLog] = []
        """The files that were read."""
        self.traces: dict[tuple[str, int], list[LinkTrace]] = {}
        """By link and tier. They are in the order of that link's column of mean rates."""
        count = len(tiers)
        self.quantities: dict[str, Quantity] = {
            key: Quantity(
                Draws(seed, key),
                np.zeros(count),
                np.zeros(count),
                np.full(count, np.inf),
                [dimensions[0]] * count,
            )
            for key, dimensions in DIMENSIONS.items()
        }
        for index, tier in enumerate(tiers):
            measured = self._measurements(tier, Draws(seed, "capacity row").generator(index))
            for key, quantity in self.quantities.items():
                given = measured.get(key) or getattr(tier, key) or self._default(tier, key)
                if isinstance(given, TracedLink):
                    traces = self._traces(given, key)
                    self.traces[key, index] = traces
                    given = Column(np.array([trace.mean_rate for trace in traces]), RATE)
                if isinstance(given, Column):
                    quantity.columns[index] = given
                    quantity.dimensions[index] = given.dimension
                elif isinstance(given, Spread):
                    quantity.medians[index] = given.median
                    quantity.sigmas[index] = given.sigma
                    quantity.ceilings[index] = given.most
                    quantity.dimensions[index] = given.dimension
                else:
                    quantity.medians[index] = given
        if any(tier.correlations for tier in tiers):
            self._correlate(tiers)

    def _correlate(self, tiers: list[Tier]) -> None:
        factors = np.linalg.cholesky([tier.correlation_matrix() for tier in tiers])
        quantities = [self.quantities[key] for key in SPEEDS]
        for quantity, row in zip(quantities, factors.transpose(1, 2, 0), strict=True):
            parts = zip(quantities, row, strict=True)
            quantity.mixture = [(other.draws, weights) for other, weights in parts if weights.any()]

    def _measurements(self, tier: Tier, random: np.random.Generator) -> dict[str, Column]:
        if tier.capacity is None:
            return {}
        keys = tuple(key for key in DIMENSIONS if getattr(tier, key) is None)
        table = _capacity(tier.capacity.model_dump_json(), keys, version_of(tier.capacity.path))
        self.notes += table.reading.lines()
        self.sources.append(table)
        # Tables are often sorted, and a small tier takes only the first rows.
        order = random.permutation(len(next(iter(table.columns.values())).values))
        return {
            key: Column(c.values[order], c.dimension, None if c.deviations is None else c.deviations[order])
            for key, c in table.columns.items()
        }

    def _default(self, tier: Tier, key: str) -> Spread | float:
        if key in _WHERE_UNMEASURED:
            self.notes.append(f"tier {tier.name} has no {key}: {_WHERE_UNMEASURED[key].format()} is assumed")
        return _WHERE_UNMEASURED.get(key, Spread(0, 0, TIME) if key == "round_trip" else np.inf)

    def _traces(self, link: TracedLink, key: str) -> list[LinkTrace]:
        logs = []
        for path in link.trace:
            settings = link.model_copy(update={"trace": [path], "offset": None}).model_dump_json()
            logs.append(_link_log(path, settings, key, version_of(path)))
        self.sources += logs
        self.notes += [line for log in logs for line in log.reading.lines()]
        return [trace for log in logs for trace in log.traces.values()]
