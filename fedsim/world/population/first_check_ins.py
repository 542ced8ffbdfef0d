"""When the devices of a large population check in for the first time, and which devices those are.

A first check-in depends on nothing that the server does. A device has yet to make it with the chance
exp(-exposure), where its exposure is the number of check-ins that it would have made so far, on average.
"""

import math
from bisect import bisect_left, bisect_right

import numpy as np

from fedsim.clock import MINUTE, NEVER
from fedsim.draws import Draws
from fedsim.world.population.availability import DutyCycled
from fedsim.world.population.outages import Floats, Outages
from fedsim.world.population.population import Population
from fedsim.world.traces.intervals import Ints
from fedsim.world.workload import Workload

SAMPLE = 32_768
STEPS_PER_INTERVAL = 16
LONGEST_STEP = 10 * MINUTE
"""Where availability has a pattern."""
PROPOSALS = (8, 64, 512)
"""For each device that is drawn. The next figure is tried if a few proposals have most of the weight."""
FEWEST_PROPOSALS = 1024
"""A choice among few favours the unlikely ones, since each set of proposals must give its share."""
MOST_PROPOSALS = 262_144


class FirstCheckIns:
    def __init__(self, population: Population, workload: Workload, outages: Outages, seed: int) -> None:
        self._population = population
        self._workload = workload
        self._outages = outages
        self._edges = np.array([*outages.edges(), NEVER])
        self._exhausted = math.log(population.size) + 5
        """With this exposure, probably no device of the whole population is left."""
        self._sample = Draws(seed, "first check-ins").generator().integers(population.size, size=SAMPLE)
        self._sample = self._sample[population.check_in_weights(self._sample, workload) > 0]
        self._exposures = np.zeros(len(self._sample))
        self._times = [0]
        self._counts = [0.0]
        """The number expected by each of the times. Both lists grow as they are needed."""

    def expected(self, time: int) -> float:
        """The mean number of devices that have checked in by this time."""
        while self._times[-1] <= time and len(self._sample):
            self._step()
        if time >= self._times[-1]:
            return self._counts[-1]
        step = bisect_right(self._times, time)
        share = (time - self._times[step - 1]) / (self._times[step] - self._times[step - 1])
        return self._counts[step - 1] + share * (self._counts[step] - self._counts[step - 1])

    def time_of(self, count: float, latest: int) -> int:
        """When so many are expected to have checked in, or `latest` if that is sooner."""
        while self._counts[-1] < count and self._times[-1] < latest and len(self._sample):
            self._step()
        if count > self._counts[-1]:
            return latest
        step = max(bisect_left(self._counts, count), 1)
        share = (count - self._counts[step - 1]) / (self._counts[step] - self._counts[step - 1] or 1)
        return min(self._times[step - 1] + int(share * (self._times[step] - self._times[step - 1])), latest)

    def _step(self) -> None:
        population = self._population
        start = self._times[-1]
        edge = int(np.searchsorted(self._edges, start, "right"))
        since_edge = start - (int(self._edges[edge - 1]) if edge else 0)
        shortest_wait = population.check_in_interval / self._outages.top_weight(start, start + 1)
        length = max(int(shortest_wait / STEPS_PER_INTERVAL), since_edge // (2 * STEPS_PER_INTERVAL), 1)
        if population.availability.period:
            length = min(length, LONGEST_STEP)
        end = min(start + length, int(self._edges[edge]))
        added = self._exposure(self._sample, start, np.full(len(self._sample), end))
        came = np.exp(-self._exposures) * -np.expm1(-added)
        self._times.append(end)
        self._counts.append(self._counts[-1] + float(came.sum()) * population.size / SAMPLE)
        self._exposures += added
        left = self._exposures < self._exhausted
        self._sample = self._sample[left]
        self._exposures = self._exposures[left]

    def _exposure(self, devices: Ints, start: int, ends: Ints) -> Floats:
        """From `start` to each device's end. It is not followed further once it is exhausted."""
        population = self._population
        availability = population.availability
        pattern = availability.pattern if isinstance(availability, DutyCycled) else availability
        usual = population.check_in_weights(devices, self._workload)
        exposures = np.zeros(len(devices))
        rows = np.arange(len(devices))
        times = np.full(len(devices), start)
        while len(rows):
            opens, closes = pattern.interval(devices[rows], times)
            opens = np.minimum(np.maximum(opens, times), ends[rows])
            next_edges = self._edges[np.searchsorted(self._edges[:-1], opens, "right")]
            times = np.minimum(np.minimum(closes, next_edges), ends[rows])
            lengths = times - opens
            if isinstance(availability, DutyCycled):
                lengths = availability.time_awake(devices[rows], opens, times)
            weights, _ = self._outages.apply(devices[rows], opens, usual[rows], times)
            added = weights * lengths / population.check_in_interval
            if population.wakings:  # one waking is a certain check-in
                _, counts, every = population.wakings.of(devices[rows], opens, times)
                added = np.where(every > 0, 2 * self._exhausted * counts * (weights > 0), added)
            exposures[rows] += added
            going_on = (times < ends[rows]) & (exposures[rows] < 2 * self._exhausted)
            rows = rows[going_on]
            times = times[going_on]
        return exposures

    def _propose(
        self, start: int, end: int, count: int, random: np.random.Generator, drawn_until: int
    ) -> tuple[Ints, Ints, Floats]:
        """Random times and devices, with the log of the rate at which each would first check in then."""
        population = self._population
        devices = random.integers(population.size, size=count)
        times = random.integers(start, end, size=count)
        opens, closes = population.availability.interval(devices, times)
        usual = population.check_in_weights(devices, self._workload)
        weights, _ = self._outages.apply(devices, times, usual, closes)
        able = (opens <= times) & (weights > 0)
        times = times[able]
        devices = devices[able]
        logs = np.log(weights[able])
        if population.wakings is None:
            return times, devices, logs - self._exposure(devices, drawn_until, times)
        # A random time never meets a waking, so it stands for the device's waking in the same period.
        every = population.wakings.every[population.tier_of(devices)]
        since = times - times % np.maximum(every, 1)
        able = (every == 0) | (self._exposure(devices, 0, since + every) > 0)
        return (
            times[able],
            devices[able],
            logs[able] - self._exposure(devices[able], drawn_until, since[able]),
        )

    def draw(
        self,
        start: int,
        end: int,
        count: int,
        random: np.random.Generator,
        taken: set[int],
        drawn_until: int = 0,
    ) -> tuple[Ints, Ints]:
        """The times and the devices of `count` first check-ins, or of fewer if no more can be found.

        No device is among those `taken`, to which they are added. Those include all that came before
        `drawn_until`, so a device's exposure until then says nothing more about it.
        """
        chosen: dict[int, int] = {}
        sizes = [min(max(count * each, FEWEST_PROPOSALS), MOST_PROPOSALS) for each in PROPOSALS]
        sizes.append(MOST_PROPOSALS)
        for tries, size in enumerate(sizes, 1):
            if len(chosen) == count:
                break
            times, devices, logs = self._propose(start, max(end, start + 1), size, random, drawn_until)
            is_free = ~np.fromiter(map(taken.__contains__, devices.tolist()), bool, len(devices))
            if not is_free.any():
                continue
            times = times[is_free]
            devices = devices[is_free]
            logs = logs[is_free]
            logs -= np.logaddexp.reduce(logs) - math.log(count - len(chosen))
            if logs.max() > 0 and tries < len(PROPOSALS):
                continue
            # Pareto sampling (Rosén, 1997) includes each proposal with very nearly the chance exp(log).
            odds = logs - np.log1p(-np.minimum(np.exp(logs), 0.999))
            for index in np.argsort(random.logistic(size=len(odds)) - odds):
                if (device := int(devices[index])) not in taken:
                    taken.add(device)
                    chosen[device] = int(times[index])
                    if len(chosen) == count:
                        break
        times = np.fromiter(chosen.values(), np.int64)
        order = np.argsort(times, kind="stable")
        return times[order], np.fromiter(chosen, np.int64)[order]
