"""Deals a pool's examples to devices.

Where there are enough, no example is on two devices. Otherwise each device draws its own from the seed.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fedsim.draws import Draws
from fedsim.errors import InputError
from fedsim.scenario.learning.partition import Correlated, Dirichlet, Shards
from fedsim.scenario.scenario import Scenario
from fedsim.world.population.groups import Grouping
from fedsim.world.population.population import Population
from fedsim.world.traces.intervals import Ints


class Partition(ABC):
    def __init__(self, labels: Ints, devices: int, per_device: int, seed: int) -> None:
        self.per_device = per_device
        self.reuse = devices * per_device / len(labels)
        """The mean number of devices that hold an example."""
        self._labels = labels
        self._draws = Draws(seed, "partition")
        self._by_label = np.argsort(labels, kind="stable")
        self._dealt = self._deal(devices, self._draws.generator()) if self.reuse <= 1 else None

    def count(self, device: int) -> int:
        return self.per_device

    def rows(self, device: int) -> Ints:
        if self._dealt is None:
            return self._draw(device, self._draws.generator(device))
        return self._dealt[device]

    @abstractmethod
    def _deal(self, devices: int, random: np.random.Generator) -> Ints | Sequence[Ints]: ...

    @abstractmethod
    def _draw(self, device: int, random: np.random.Generator) -> Ints: ...


class IidPartition(Partition):
    def _deal(self, devices: int, random: np.random.Generator) -> Ints:
        return random.permutation(len(self._labels))[: devices * self.per_device].reshape(devices, -1)

    def _draw(self, device: int, random: np.random.Generator) -> Ints:
        return random.integers(len(self._labels), size=self.per_device)


class ShardPartition(Partition):
    def __init__(self, shards: int, labels: Ints, devices: int, per_device: int, seed: int) -> None:
        self._shards = shards
        self._length = per_device // shards
        if per_device % shards or self._length > len(labels):
            raise InputError(
                f"task.partition: {per_device} examples cannot be {shards} equal shards of the data"
            )
        super().__init__(labels, devices, per_device, seed)

    def _deal(self, devices: int, random: np.random.Generator) -> Ints:
        used = random.permutation(len(self._labels))[: devices * self.per_device]
        shards = used[np.argsort(self._labels[used], kind="stable")].reshape(-1, self._length)
        return random.permutation(shards).reshape(devices, -1)

    def _draw(self, device: int, random: np.random.Generator) -> Ints:
        starts = random.integers(len(self._labels) // self._length, size=self._shards) * self._length
        return self._by_label[(starts[:, None] + np.arange(self._length)).ravel()]


class DirichletPartition(Partition):
    """Skews labels only. A device's mix is Dirichlet with mean the pool's mix, and alpha a label."""

    def __init__(self, alpha: float, labels: Ints, devices: int, per_device: int, seed: int) -> None:
        _, self._counts = np.unique(labels, return_counts=True)
        self._starts = np.cumsum(self._counts) - self._counts
        self._alphas = alpha * self._counts / self._counts.mean()
        super().__init__(labels, devices, per_device, seed)

    def _mix(self, random: np.random.Generator) -> NDArray[np.float64]:
        return random.dirichlet(self._alphas)

    def _deal(self, devices: int, random: np.random.Generator) -> Ints:
        shuffled = random.permutation(len(self._labels))
        by_label = shuffled[np.argsort(self._labels[shuffled], kind="stable")]
        used = np.zeros_like(self._counts)
        dealt = np.empty((devices, self.per_device), np.int64)
        for device in random.permutation(devices):
            mix = self._mix(random)
            taken = np.zeros_like(used)
            while missing := self.per_device - int(taken.sum()):  # each pass fills it or empties a label
                left = self._counts - used - taken
                wanted = (mix + 1e-12) * (left > 0)
                taken += np.minimum(random.multinomial(missing, wanted / wanted.sum()), left)
            firsts = np.repeat(self._starts + used - (np.cumsum(taken) - taken), taken)
            dealt[device] = by_label[firsts + np.arange(self.per_device)]
            used += taken
        return dealt

    def _draw(self, device: int, random: np.random.Generator) -> Ints:
        labels = np.repeat(
            np.arange(len(self._counts)), random.multinomial(self.per_device, self._mix(random))
        )
        return self._by_label[self._starts[labels] + random.integers(self._counts[labels])]


class CorrelatedPartition(Partition):
    """Each group owns a stretch of the examples, sorted by label, as long as its share of all examples."""

    def __init__(
        self, choice: Correlated, grouping: Grouping, labels: Ints, devices: int, per_device: int, seed: int
    ) -> None:
        if len(grouping.shares) == 1:
            raise InputError(
                f"task.partition: all devices have the same {choice.trait}, so data cannot depend on it"
            )
        self._grouping = grouping
        self._strength = choice.strength
        sizes = choice.size_ratio ** np.linspace(0, 1, len(grouping.shares))
        sizes *= per_device / (sizes @ grouping.shares)
        self._sizes = np.floor(sizes + 1e-9).astype(np.int64)  # down, so that the pool is enough
        held = np.cumsum([0, *self._sizes * grouping.shares])
        if held[-1] == 0 or self._sizes.min() == 0:
            raise InputError("task.partition: size_ratio leaves a group without examples; give devices more")
        self._bounds = held / held[-1]
        super().__init__(labels, devices, per_device, seed)

    def _group(self, device: int) -> int:
        return int(self._grouping.of(np.array([device]))[0])

    def count(self, device: int) -> int:
        return self.per_device if np.ptp(self._sizes) == 0 else int(self._sizes[self._group(device)])

    def _deal(self, devices: int, random: np.random.Generator) -> Sequence[Ints]:
        groups = self._grouping.of(np.arange(devices))
        counts = self._sizes[groups]
        # Repeats only where the shares of a vast population, which come from a sample, overshoot.
        dealt = np.resize(random.permutation(len(self._labels)), counts.sum())
        own = random.permutation(np.flatnonzero(random.random(len(dealt)) < self._strength))
        by_group = own[np.argsort(np.repeat(groups, counts)[own], kind="stable")]
        examples = random.permutation(dealt[own])
        dealt[by_group] = examples[np.argsort(self._labels[examples], kind="stable")]
        return np.split(dealt, np.cumsum(counts)[:-1])

    def _draw(self, device: int, random: np.random.Generator) -> Ints:
        group = self._group(device)
        low, high = self._bounds[group : group + 2]
        places, chances = random.random((2, self._sizes[group]))
        places = np.where(chances < self._strength, low + places * (high - low), places)
        return self._by_label[(places * len(self._labels)).astype(np.int64)]


def build_partition(scenario: Scenario, labels: Ints, population: Population) -> Partition:
    choice = scenario.task.partition
    per_device = scenario.task.examples_per_device
    devices = population.size
    seed = scenario.seed
    count = per_device or max(20, len(labels) // devices)
    if isinstance(choice, Shards):
        count = per_device or max(1, count // choice.per_device) * choice.per_device
        return ShardPartition(choice.per_device, labels, devices, count, seed)
    if isinstance(choice, Dirichlet):
        return DirichletPartition(choice.alpha, labels, devices, count, seed)
    if isinstance(choice, Correlated):
        return CorrelatedPartition(choice, Grouping(population, choice.trait), labels, devices, count, seed)
    return IidPartition(labels, devices, count, seed)
