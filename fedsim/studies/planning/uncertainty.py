"""The uncertain inputs of a plan: scenario keys that the user varies, and a profile's figures with ranges.

Each turns a level from 0 to 1 into a value. Values rise with the level.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import qmc

from fedsim.errors import InputError
from fedsim.scenario.load import load_scenario, parse_value
from fedsim.scenario.scenario import Scenario
from fedsim.scenario.world.figures import DIMENSIONS
from fedsim.scenario.world.profile import Profile, Tier
from fedsim.scenario.world.ranges import Written, as_numbers, with_figures

_ONLY_RELATIVE = ("share", "check_in_weight")
"""If all tiers' moved together, nothing would change between them."""


def design_levels(inputs: int, samples: int, seed: int) -> np.ndarray:
    """A row for each sample. In a short Sobol sequence some columns move together, so those are reordered."""
    reordering = "random-cd" if samples <= 256 else None
    with warnings.catch_warnings(action="ignore"):  # that a power of two would be more even
        return qmc.Sobol(max(inputs, 1), seed=seed, optimization=reordering).random(samples)[:, :inputs]


def parse_ranges(assignments: list[str]) -> dict[str, tuple[Any, Any]]:
    ranges = {}
    for assignment in assignments:
        key, _, text = (part.strip() for part in assignment.partition("="))
        ends = text.split("..")
        if not key or len(ends) != 2 or not all(map(str.strip, ends)):
            raise InputError(
                f'--vary {assignment!r} should look like KEY=LOW..HIGH, such as "task.model.bytes=2 MB..8 MB"'
            )
        if key in ranges:
            raise InputError(f"--vary {key}: is given twice")
        ranges[key] = (parse_value(ends[0], key), parse_value(ends[1], key))
    return ranges


def _written_like(example: Written, number: float) -> Written:
    rounded = float(f"{number:.6g}")
    return next((each.format(rounded) for each in DIMENSIONS if each.accepts(example)), rounded)


@dataclass(frozen=True)
class VariedKey:
    """Uniform between its ends."""

    name: str
    ends: tuple[Written, Written]
    numbers: list[float]
    is_whole: bool

    def at(self, level: float) -> Written:
        low, high = self.numbers
        if self.is_whole:
            return int(min(low + level * (high - low + 1), high))
        return _written_like(self.ends[0], low + level * (high - low))


def _takes(scenario: Scenario, key: str, value: Any) -> bool:
    try:
        load_scenario(scenario, {key: value})
    except InputError:
        return False
    return True


def varied_key(scenario: Scenario, key: str, ends: Any) -> VariedKey:
    is_pair = isinstance(ends, tuple | list) and len(ends) == 2
    if not is_pair or any(isinstance(end, bool) or not isinstance(end, str | int | float) for end in ends):
        raise InputError(f"cannot vary {key}: give the least and the most, each a number or a quantity")
    for end in ends:
        load_scenario(scenario, {key: end})
    numbers = as_numbers(ends, DIMENSIONS)
    if numbers is None:
        raise InputError(
            f"cannot vary {key} from {ends[0]!r} to {ends[1]!r}: they are not of one kind of unit"
        )
    if not numbers[0] < numbers[1]:
        raise InputError(f"cannot vary {key} from {ends[0]!r} to {ends[1]!r}: the first must be less")
    is_whole = all(isinstance(end, int) for end in ends) and not _takes(scenario, key, ends[0] + 0.5)
    return VariedKey(key, (ends[0], ends[1]), numbers, is_whole)


@dataclass(frozen=True)
class ProfileFigure:
    """A figure of one or more tiers. It is the median, and on each side its logarithm is uniform."""

    name: str
    figure: str
    tiers: list[Tier]

    @property
    def ends(self) -> list[Written] | None:
        """None where the tiers' ranges differ."""
        ranges = [(tier.ranges or {})[self.figure] for tier in self.tiers]
        return ranges[0] if ranges.count(ranges[0]) == len(ranges) else None

    def at(self, level: float, tier: Tier) -> Written:
        low, high = tier.range_of(self.figure) or []
        middle = tier.number(self.figure)
        end = low if level < 0.5 else high
        way = abs(2 * level - 1)
        number = (
            middle * math.pow(end / middle, way) if min(end, middle) > 0 else middle + way * (end - middle)
        )
        return _written_like(tier.figures()[self.figure], number)


def profile_figures(profile: Profile) -> list[ProfileFigure]:
    """A guess is likely to be wrong alike in all tiers, while each tier's measurement has its own error."""
    groups = defaultdict(list)
    for tier in profile.tiers:
        for figure in tier.ranges or {}:
            low, high = tier.range_of(figure) or []
            is_own = figure in _ONLY_RELATIVE or figure.partition(".")[0] in tier.sources
            if low < high:
                groups[figure, tier.name if is_own else None].append(tier)
    figures = []
    for (figure, _), tiers in groups.items():
        whose = "the devices" if len(tiers) == len(profile.tiers) else ", ".join(each.name for each in tiers)
        figures.append(ProfileFigure(f"{figure} of {whose}", figure, tiers))
    return figures


def sampled_profile(
    profile: Profile, figures: list[ProfileFigure], levels: Mapping[str, float]
) -> dict[str, Any]:
    """As a file would spell it. `levels` are by name."""
    changes: dict[str, dict[str, Written]] = defaultdict(dict)
    for each in figures:
        for tier in each.tiers:
            changes[tier.name][each.figure] = each.at(levels[each.name], tier)
    tiers = [with_figures(tier.written(), changes[tier.name]) for tier in profile.tiers]
    total = sum(tier["share"] for tier in tiers)
    return {"tiers": [tier | {"share": tier["share"] / total} for tier in tiers]}
