"""What the devices of a profile's tiers look like, from the same figures that a run would use."""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from fedsim.clock import SECOND
from fedsim.io.reading import SHOWN_ROWS
from fedsim.scenario.units import RATE, SIZE, TIME, Dimension
from fedsim.scenario.world.profile import Profile
from fedsim.text import printable
from fedsim.world.network.link_logs import LinkLog
from fedsim.world.profiles.capacity_files import Measurements
from fedsim.world.profiles.hardware import Hardware

_NORMAL = np.array([-1.2815516, 0, 1.2815516])


@dataclass(frozen=True)
class Range:
    """The 10th, 50th and 90th percentiles over a tier's devices."""

    low: float
    median: float
    high: float
    dimension: Dimension
    measured: bool
    """Whether the values come from a table or from link traces."""

    def __str__(self) -> str:
        low, median, high = (rounded(value, self.dimension) for value in (self.low, self.median, self.high))
        return median if low == high else f"{median} ({low} to {high})"


def rounded(value: float, dimension: Dimension) -> str:
    """To three figures, in the largest unit that gives at least 1."""
    units = {
        unit: factor
        for unit, factor in dimension.units.items()
        if not (dimension is RATE and "bit" not in unit) and not (dimension is SIZE and "i" in unit)
    }
    fitting = [unit for unit, factor in units.items() if factor <= value * 1.0005]
    unit = max(
        fitting,
        key=units.__getitem__,
        default="s" if dimension is TIME else min(units, key=units.__getitem__),
    )
    return f"{float(f'{value / units[unit]:.3g}'):g} {unit}"


def describe(source: Measurements | LinkLog) -> list[str]:
    """How a file was read, with the first rows of the result."""
    if isinstance(source, Measurements):
        rows = {
            key: [rounded(value, column.dimension) for value in column.values[:SHOWN_ROWS]]
            for key, column in source.columns.items()
        }
        return source.reading.describe(rows)
    stretches = next(iter(source.traces.values())).first_stretches(SHOWN_ROWS)
    rows = {
        "from": [f"{start / SECOND:g} s" for start, _, _ in stretches],
        "until": [f"{end / SECOND:g} s" for _, end, _ in stretches],
        "rate": [rounded(rate, RATE) for _, _, rate in stretches],
    }
    lines = source.reading.describe(rows)
    for name, trace in islice(source.traces.items(), SHOWN_ROWS):
        whose = f" of {printable(name)}" if name else ""
        lines.append(f"Mean rate{whose}: {rounded(trace.mean_rate, RATE)} over {rounded(trace.period, TIME)}")
    return lines


def tier_ranges(profile: Profile) -> tuple[list[dict[str, Range]], list[str]]:
    """For each tier the keys that differ between devices, and lines on how its files were read."""
    hardware = Hardware(profile.tiers, seed=0)
    ranges: list[dict[str, Range]] = [{} for _ in profile.tiers]
    for key, quantity in hardware.quantities.items():
        for tier, found in enumerate(ranges):
            if tier in quantity.columns:
                low, median, high = np.percentile(quantity.columns[tier].values, [10, 50, 90])
            else:
                spread = quantity.medians[tier] * np.exp(quantity.sigmas[tier] * _NORMAL)
                low, median, high = np.minimum(spread, quantity.ceilings[tier])
            if 0 < median < np.inf:
                found[key] = Range(low, median, high, quantity.dimensions[tier], tier in quantity.columns)
    sources = {id(source): source for source in hardware.sources}.values()
    described = {line for source in sources for line in source.reading.lines()}
    notes = [f"Note: {note}" for note in dict.fromkeys(hardware.notes) if note not in described]
    lines = [line for source in sources for line in ("", *describe(source))]
    if notes:
        lines += ["", *notes]
    return ranges, lines
