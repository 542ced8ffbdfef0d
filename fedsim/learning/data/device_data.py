"""The examples that each device holds.

They are a function of the seed and the device's number, so nothing is stored for a device of a vast fleet.
"""

from abc import ABC, abstractmethod
from typing import Protocol

import numpy as np

from fedsim.draws import Draws
from fedsim.errors import InputError
from fedsim.learning.data.partitions import Partition, build_partition
from fedsim.learning.data.pool import Array, Examples, Pool, Users
from fedsim.scenario.learning.dataset import Silos
from fedsim.scenario.learning.partition import Iid
from fedsim.scenario.scenario import Scenario
from fedsim.scenario.units import format_bytes
from fedsim.world.population.population import Population
from fedsim.world.traces.intervals import Ints

_MOST_REPEATED_BYTES = 10**9


class DeviceData(Protocol):
    def count(self, device: int) -> int: ...

    def load(self, device: int) -> tuple[Array, Array]:
        """Inputs and labels. May be called from several threads."""

    def labels(self, device: int) -> Array: ...


class FromPool(ABC):
    """Each device holds some rows of one pool."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool

    @abstractmethod
    def rows(self, device: int) -> Ints: ...

    def load(self, device: int) -> tuple[Array, Array]:
        return self.load_joined([device])[:2]

    def load_joined(self, devices: list[int]) -> tuple[Array, Array, list[int]]:
        """In one copy, with each device's count."""
        parts = [self.rows(device) for device in devices]
        rows = np.concatenate(parts)
        return self.pool.inputs[rows], self.pool.labels[rows], [len(part) for part in parts]

    def labels(self, device: int) -> Array:
        return self.pool.labels[self.rows(device)]


class PooledData(FromPool):
    def __init__(self, pool: Pool, partition: Partition) -> None:
        super().__init__(pool)
        self._partition = partition

    def count(self, device: int) -> int:
        return self._partition.count(device)

    def rows(self, device: int) -> Ints:
        return self._partition.rows(device)


class UserData(FromPool):
    """Each device holds one user's examples. Where devices outnumber users, all are reused equally."""

    def __init__(self, pool: Pool, owners: Ints, most: int | None, seed: int) -> None:
        assert pool.users is not None
        super().__init__(pool)
        self._users = pool.users
        self._most = most
        self._owners = owners
        self._draws = Draws(seed, "examples of a user")

    def user(self, device: int) -> int:
        return int(self._owners[device % len(self._owners)])

    def names_of(self, devices: Ints) -> list[str]:
        return [self._users.names[user] for user in self._owners[devices % len(self._owners)].tolist()]

    def device_of(self, name: str) -> int:
        return self._owners.tolist().index(self._users.names.index(name))

    def count(self, device: int) -> int:
        rows = self._users.rows(self.user(device))
        return min(rows.stop - rows.start, self._most or rows.stop)

    def rows(self, device: int) -> Ints:
        own = self._users.rows(self.user(device))
        count = self.count(device)
        if count == own.stop - own.start:
            return np.arange(own.start, own.stop)
        return own.start + np.sort(self._draws.generator(device).choice(own.stop - own.start, count, False))


class OwnData:
    """A real device's examples, whatever its number."""

    def __init__(self, examples: Examples) -> None:
        self._examples = examples

    def count(self, device: int) -> int:
        return len(self._examples)

    def load(self, device: int) -> tuple[Array, Array]:
        return np.array(self._examples.inputs), self._examples.labels.copy()

    def labels(self, device: int) -> Array:
        return self._examples.labels


def _groups(pool: Pool) -> Ints:
    """What a partition skews: the class, or else the decile of the first label."""
    if pool.classes is not None and pool.labels.ndim == 1:
        return pool.labels
    values = pool.labels.reshape(len(pool.labels), -1)[:, 0]
    return np.searchsorted(np.quantile(values, np.arange(1, 10) / 10), values)


def _deal_pool(pool: Pool, scenario: Scenario, population: Population) -> tuple[DeviceData, list[str]]:
    table = scenario.task.model_copy(update={"partition": scenario.task.partition or Iid()})
    partition = build_partition(scenario.model_copy(update={"task": table}), _groups(pool), population)
    count = partition.per_device
    if count > len(pool.labels) and count * pool.example_bytes > _MOST_REPEATED_BYTES:
        key = "task.examples_per_device" if table.examples_per_device else "task.partition"
        raise InputError(
            f"{key}: {count:,} examples would repeat the dataset's {len(pool.labels):,} to "
            f"{format_bytes(count * pool.example_bytes)} on each device; the most is "
            f"{format_bytes(_MOST_REPEATED_BYTES)}"
        )
    notes = [
        f"Each of the {len(pool.labels):,} examples is on about {_roughly(partition.reuse)} devices."
        if partition.reuse > 1
        else "No example is on two devices."
    ]
    if pool.partitions is not None:
        notes.append("task.partition is set, so the data's own partitions were pooled and dealt anew.")
    return PooledData(pool, partition), notes


def _roughly(count: float) -> str:
    return f"{count:,.{1 if count < 1000 else 0}f}"


def _reuse_note(users: Users, devices: int, most: int | None) -> str:
    count = len(users.names)
    if devices <= count:
        note = f"Each device is a different one of the {count:,} training users."
    else:
        note = (
            f"Each of the {count:,} training users is reused on about {_roughly(devices / count)} devices, "
            f"so the data is only as varied as {count:,} users make it."
        )
    if most and (larger := int((users.counts > most).sum())):
        note += f" {larger:,} users have more than {most:,} examples; each of their devices draws {most:,}."
    return note


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _assign_silos(names: list[str], population: Population) -> tuple[Ints, str]:
    """Each on the tier of its own name. If no tier has a silo's name, they take the devices in order."""
    tiers = [population.tiers[tier].name for tier in population.tier_of(np.arange(population.size))]
    silos = {_plain(name): silo for silo, name in enumerate(names)}
    owners = np.arange(len(names))
    if any(_plain(tier.name) in silos for tier in population.tiers):
        owners = np.array([silos.get(_plain(tier), -1) for tier in tiers])
    if sorted(owners) != list(range(len(names))):
        raise InputError(
            f"the silos are {', '.join(names)}, but the profile makes the devices "
            f"{', '.join(sorted(tiers))}; give it one tier for each silo, with that name and an equal share"
        )
    assigned = (f"{names[silo]} is device {device} ({tiers[device]})" for device, silo in enumerate(owners))
    return owners, f"Silos and their tiers: {', '.join(assigned)}."


def deal(pool: Pool, scenario: Scenario, population: Population) -> tuple[DeviceData, list[str]]:
    """The devices' data, and what a user should know about it."""
    if pool.users is None or scenario.task.partition is not None:
        return _deal_pool(pool, scenario, population)
    most = scenario.task.examples_per_device
    names = pool.users.names
    if isinstance(scenario.task.dataset, Silos):
        owners, note = _assign_silos(names, population)
        return UserData(pool, owners, most, scenario.seed), [note]
    note = _reuse_note(pool.users, population.size, most)
    if pool.partitions is not None and len(pool.partitions) == population.size:
        places = {name: place for place, name in enumerate(names)}
        owners = np.array([places[name] for name in pool.partitions])
        return UserData(pool, owners, most, scenario.seed), [note, "Partition i is device i."]
    owners = Draws(scenario.seed, "users").generator().permutation(len(names))
    return UserData(pool, owners, most, scenario.seed), [note]
