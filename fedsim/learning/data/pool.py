"""A dataset as every reader leaves it: arrays for training and for testing, and whose they are.

Rows are sorted by user, and a row that is held out for testing is never among the training rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.draws import Draws
from fedsim.errors import InputError
from fedsim.io.reading import Reading
from fedsim.learning.data.items import Items
from fedsim.learning.data.schema import Schema
from fedsim.learning.data.spool import take
from fedsim.world.traces.intervals import Ints

Array = NDArray[Any]
IGNORED = -100
"""The label of a place that counts neither in the loss nor in a score."""


@dataclass(frozen=True)
class Examples:
    inputs: Array
    labels: Array
    users: Array | None = None
    """The name of each example's user."""
    keys: Array | None = None
    """Where each example is among the pool's `items`."""

    def __len__(self) -> int:
        return len(self.labels)

    def at(self, rows: Ints) -> "Examples":
        users = None if self.users is None else self.users[rows]
        keys = None if self.keys is None else self.keys[rows]
        return Examples(take(self.inputs, rows), self.labels[rows], users, keys)


HoldOut = Callable[[Examples], tuple[Examples, Examples]]
"""Parts examples into those that train and those that test."""


@dataclass(frozen=True)
class Users:
    """Whose examples are where, in arrays that are sorted by user."""

    names: list[str]
    bounds: Ints

    @property
    def counts(self) -> Ints:
        return np.diff(self.bounds)

    def rows(self, user: int) -> slice:
        return slice(int(self.bounds[user]), int(self.bounds[user + 1]))


@dataclass(frozen=True)
class Pool:
    """Examples that belong to no device yet."""

    inputs: Array
    labels: Array
    test_inputs: Array
    test_labels: Array
    schema: Schema
    users: Users | None = None
    test_users: Users | None = None
    reading: Reading | None = None
    """What was read, where the data came from files or tables."""
    notes: list[str] = field(default_factory=list)
    metrics: Callable[[Array, Array], dict[str, float]] | None = None
    """Scores that this kind of data is known by, from outputs and labels."""
    validation: Examples | None = None
    items: Items | None = None
    """The user's datasets. Where their items are dicts, all inputs here are keys of those."""
    keys: Array | None = None
    """Where the items are pairs, the key of each training example, by which it can be drawn again."""
    partitions: list[str] | None = None
    """The users in the order of their devices, if the data came dealt."""

    @property
    def has_dicts(self) -> bool:
        return self.items is not None and self.items.dicts is not None

    @property
    def example_bytes(self) -> int:
        return self.inputs[:1].nbytes + self.labels[:1].nbytes

    @property
    def classes(self) -> int | None:
        return None if self.schema.classes is None else len(self.schema.classes)


def _by_user(examples: Examples) -> tuple[Examples, Users | None]:
    if examples.users is None:
        return examples, None
    names, owners, counts = np.unique(examples.users, return_inverse=True, return_counts=True)
    users = Users([str(name) for name in names], np.concatenate([[0], np.cumsum(counts)]))
    return examples.at(np.argsort(owners, kind="stable")), users


def _held(count: int, share: float) -> int:
    return min(max(1, round(share * count)), count - 1)


def held_out_users(users: Array, share: float) -> NDArray[np.bool_]:
    """Which rows are for testing. The choice follows from the names, not from the rows' order or the seed."""
    names, owners = np.unique(users, return_inverse=True)
    if len(names) < 2:
        raise InputError("task.dataset: has only one user, so none can be held out for testing")
    order = sorted(range(len(names)), key=lambda user: Draws(0, f"held out/{names[user]}").integer())
    return np.isin(owners, order[: _held(len(names), share)])


def held_out_examples(users: Array, share: float) -> NDArray[np.bool_]:
    """The same share of each user's examples."""
    test = np.zeros(len(users), bool)
    order = np.argsort(users, kind="stable")
    for rows in np.split(order, np.unique(users[order], return_index=True)[1][1:]):
        shuffled = np.argsort(Draws(0, "held out").integers(np.arange(len(rows))))
        test[rows[shuffled[: _held(len(rows), share)]]] = True
    return test


def split(examples: Examples, test: NDArray[np.bool_]) -> tuple[Examples, Examples]:
    return examples.at(np.flatnonzero(~test)), examples.at(np.flatnonzero(test))


def hold_out(examples: Examples, share: float) -> tuple[Examples, Examples]:
    """Whole users where there are users, so that the score is that on people whom the model never saw."""
    if examples.users is None:
        return split(examples, held_out_examples(np.zeros(len(examples), bool), share))
    return split(examples, held_out_users(examples.users, share))


def hold_out_of_each(examples: Examples, share: float) -> tuple[Examples, Examples]:
    """Some examples of each user, so that all users still train."""
    assert examples.users is not None
    return split(examples, held_out_examples(examples.users, share))


def make_pool(train: Examples, test: Examples, schema: Schema, **details: Any) -> Pool:
    if not len(train) or not len(test):
        raise InputError("task.dataset: has too few examples both to train and to test")
    train, users = _by_user(train)
    test, test_users = _by_user(test)
    arrays = (train.inputs, train.labels, test.inputs, test.labels)
    return Pool(*arrays, schema, users, test_users, keys=train.keys, **details)
