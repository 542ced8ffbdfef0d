"""Turns the columns of tables into inputs and labels.

All of a dataset's files are read by the same columns, found by name, and a real device reads its own file by
the server's schema.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fedsim.errors import InputError
from fedsim.io.names import listed
from fedsim.io.reading import Reading
from fedsim.io.tables import UserTable
from fedsim.io.times import holds_dates, read_times
from fedsim.learning.data.pool import Array, Examples, Pool, make_pool
from fedsim.learning.data.readers.arrays import Joiner, as_numbers
from fedsim.learning.data.readers.cells import (
    MISSING,
    categories_in,
    column_named,
    is_nested,
    names_in,
    numbers_in,
    refuse_first,
    refuse_missing_labels,
)
from fedsim.learning.data.readers.column_roles import CombinedReading, DatasetRoles
from fedsim.learning.data.schema import Scaling, Schema
from fedsim.learning.data.spool import Spool
from fedsim.learning.data.windows import at_one_rate, cut_windows, irregularity
from fedsim.scenario.learning.dataset import Columns
from fedsim.text import near_twins

MAX_CATEGORIES = 100
_SURELY_CLASSES = 20
_NAMED_INPUTS = 20

Features = dict[str, list[str] | None]
"""The input columns in order, with their categories if they hold no numbers."""


@dataclass
class TablePart:
    """Some rows of a dataset."""

    table: UserTable
    user: str | None = None
    """Whose all the rows are, where no column says it."""
    inputs: Array | None = None
    """Inputs that were decoded already, such as images."""


TableParts = Callable[[], Iterator[TablePart]]
"""Reads them anew each time, so that they need not all be in memory."""


def _roles(table: UserTable, choice: Columns, user: str | None) -> DatasetRoles:
    """With the label, the user and the time taken."""
    roles = DatasetRoles(table, choice)
    if user:
        roles.take("user", table.require(user))
    roles.required("label")
    if choice.window or choice.states("time"):
        roles.clock()
    return roles


def _find_features(table_parts: TableParts, choice: Columns, user: str | None) -> tuple[Features, list[str]]:
    """A column without any number holds categories. Also gives notes on the columns."""
    first = next(table_parts(), None)
    if first is None:
        raise InputError("task.dataset: has no rows")
    if first.inputs is not None:
        return {}, []
    table = first.table
    earlier_notes = len(table.notes)
    names = _roles(table, choice, user).features(choice.features)
    if not names:
        raise InputError(f"{table.path}: has no column to predict {choice.column('label')!r} from")
    categories: dict[str, set[str]] = {
        name: set() for name in names if not is_nested(table, name) and np.isnan(table.numbers(name)).all()
    }
    for part in table_parts() if categories else ():
        for name, seen in categories.items():
            column = part.table.require(name)
            if seen and seen <= set(MISSING):
                _refuse_missing_numbers(table, name, part.table.numbers(column))
            seen.update(np.unique(categories_in(part.table, column)).tolist())
            if len(seen) > MAX_CATEGORIES:
                raise InputError(
                    f"{part.table.path}: column {name!r} has more than {MAX_CATEGORIES} different texts, "
                    f"such as {max(seen)[:40]!r}; list the columns to learn from in `features`"
                )
    features = {name: sorted(categories[name]) if name in categories else None for name in names}
    unfilled = [name for name, seen in categories.items() if "" in seen]
    notes = [f"an empty cell counts as a category in {listed(unfilled)}"] if unfilled else []
    return features, table.notes[earlier_notes:] + notes


def _refuse_missing_numbers(first: UserTable, name: str, later: Array) -> None:
    """A column that is empty throughout the first file would turn the others' numbers into categories."""
    if not np.isnan(later).all():
        numbers_in(first, name)


def _inputs(table: UserTable, columns: Features) -> Array:
    parts = []
    for wanted, categories in columns.items():
        name = column_named(table, wanted)
        if is_nested(table, name):
            if len(columns) > 1:
                raise InputError(f"{table.path}: column {name!r} holds arrays; name it alone in `features`")
            return as_numbers(table.columns[name].to_pylist(), f"{table.path}: the cells of {name!r}")
        if categories is None:
            parts.append(numbers_in(table, name)[:, None].astype(np.float32))
        else:
            parts.append(categories_in(table, name)[:, None] == categories)
            refuse_first(table, name, parts[-1].sum(1) == 0, f"is none of {', '.join(categories)}")
    return np.concatenate(parts, 1, dtype=np.float32)


@dataclass
class _Labels:
    """Kept as both text and numbers, until all rows have shown which they are."""

    texts: list[Array] = field(default_factory=list)
    numbers: list[Array] = field(default_factory=list)
    no_number: str = ""

    def add(self, table: UserTable, name: str) -> None:
        texts = names_in(table, name)
        numbers = table.numbers(name)
        refuse_missing_labels(table, name)
        if not self.no_number and np.isnan(numbers).any():
            self.no_number = f"{table.path}: {table.cell(name, int(np.isnan(numbers).argmax()))} is no number"
        self.texts.append(texts)
        self.numbers.append(numbers)

    def decide(self, choice: Columns) -> tuple[Array, list[str] | None]:
        numbers = np.concatenate(self.numbers)
        values = np.unique(numbers[~np.isnan(numbers)])
        if choice.regression or (choice.regression is None and (values % 1 != 0).any()):
            if self.no_number:
                raise InputError(f"{self.no_number}; for classes, give regression = false")
            return numbers.astype(np.float32), None
        if choice.regression is None and len(values) > _SURELY_CLASSES:
            raise InputError(
                f"task.dataset: the label {choice.column('label')!r} has {len(values):,} different whole "
                "numbers; say regression = true if it is a quantity, or regression = false for classes"
            )
        if self.no_number:
            names, labels = np.unique(np.concatenate(self.texts), return_inverse=True)
            return labels.astype(np.int64), names.tolist()
        if values[0] == 0 and values[-1] < 1000 and not (values % 1).any():
            values = np.arange(values[-1] + 1)  # classes that count from 0 keep their numbers
        return np.searchsorted(values, numbers).astype(np.int64), [f"{value:.15g}" for value in values]


@dataclass(frozen=True)
class Encoded:
    examples: Examples
    classes: list[str] | None
    features: Features
    reading: Reading
    notes: list[str]
    step: float | None

    def pool(self, train: Examples, test: Examples) -> Pool:
        is_scaled = len(train) and train.inputs.dtype.kind == "f" and self.features
        schema = Schema(
            train.inputs.shape[1:],
            self.classes,
            columns=self.features,
            input_scaling=Scaling.of(train.inputs) if is_scaled else None,
            label_scaling=Scaling.of(train.labels) if len(train) and self.classes is None else None,
            step=self.step,
        )
        return make_pool(train, test, schema, reading=self.reading, notes=self.notes)


def named_inputs(features: Features) -> str:
    names = [f"{name} ({len(kinds)} categories)" if kinds else name for name, kinds in features.items()]
    more = f" and {len(names) - _NAMED_INPUTS:,} more" if len(names) > _NAMED_INPUTS else ""
    return ", ".join(names[:_NAMED_INPUTS]) + more


class _Rows:
    """Keeps account of the tables that are read, and of their times if they are cut into windows."""

    def __init__(self, choice: Columns, features: Features, path: Path | None) -> None:
        self._choice = choice
        self._features = features
        self._combined = CombinedReading(path)
        self._times: list[Array] = []

    def add(self, table: UserTable, user: str | None = None) -> str:
        """Gives the column of the label."""
        _roles(table, self._choice, user).features(self._features)
        reading = table.reading
        if self._features:
            reading.columns["inputs"] = named_inputs(self._features)
        if self._choice.window:
            self._times.append(self._times_in(table, reading.columns.get("time")))
        self._combined.add(reading)
        return reading.columns["label"]

    def _times_in(self, table: UserTable, column: str | None) -> Array:
        if column is None:
            return np.full(len(table), np.nan)
        if holds_dates(table, column):
            [times], _ = read_times(table, [column], day_first=self._choice.day_first)
        else:
            times = table.numbers(column)  # only their ratios matter, so they need no unit
        if self._choice.states("time"):
            refuse_first(table, column, np.isnan(times), "is no time")
        return times

    def finish(self, examples: Examples, step: float | None = None) -> tuple[Examples, Reading, float | None]:
        """The examples, in windows if the keys ask for them, and the time between a window's readings."""
        reading = self._combined.reading()
        if not self._choice.window:
            return examples, reading, None
        if examples.inputs.ndim != 2:
            raise InputError("task.dataset.window: needs a number in each cell, not arrays")
        times = np.concatenate(self._times)
        if self._choice.column("time"):
            examples, step, changed = at_one_rate(examples, times, step)
            reading.clock = (
                f"one reading every {step:.4g} units of time" if step else "times that never advance"
            )
            if changed:
                reading.notes.append(
                    f"the readings of {changed:,} users had another rate, and were resampled"
                )
        elif np.isnan(times).any():
            reading.clock = "none, so the rows are taken to be in order of time and at one rate"
        elif problem := irregularity(examples, times):
            column = reading.columns["time"]
            raise InputError(
                f'{reading.path}: by column {column!r}, {problem}; say columns = {{ time = "{column}" }} to '
                'sort the readings and bring them to one rate, or time = "" to take them as they come'
            )
        else:
            reading.clock = "the rows are in order of time, and at one rate"
        return cut_windows(examples, self._choice.window), reading, step


def encode_tables(
    table_parts: TableParts, choice: Columns, user: str | None = None, path: Path | None = None
) -> Encoded:
    """`path` is the file or folder that the parts come from."""
    features, column_notes = _find_features(table_parts, choice, user)
    rows = _Rows(choice, features, path)
    inputs = Spool()
    labels = _Labels()
    users = []
    for part in table_parts():
        table = part.table
        label = rows.add(table, user if part.user is None else None)
        inputs.add(_inputs(table, features) if part.inputs is None else part.inputs, table.path)
        labels.add(table, label)
        if part.user is not None:
            users.append(np.full(len(table), part.user))
        elif user:
            users.append(names_in(table, table.require(user)))
    numbers, classes = labels.decide(choice)
    owners = np.concatenate(users) if users else None
    examples, reading, step = rows.finish(Examples(inputs.joined(), numbers, owners))
    reading.notes += column_notes
    notes = near_twins(classes or (), "classes")
    if owners is not None:
        notes += near_twins(np.unique(owners).tolist(), "users")
    return Encoded(examples, classes, features, reading, notes, step)


def table_examples(
    tables: Iterable[UserTable], choice: Columns, schema: Schema, path: Path
) -> tuple[Examples, Reading]:
    """One device's rows, read as the server read its own."""
    rows = _Rows(choice, schema.columns, path)
    joiner = Joiner()
    index = {name: label for label, name in enumerate(schema.classes or ())}
    for table in tables:
        name = rows.add(table)
        if schema.classes is None:
            labels = numbers_in(table, name)
        else:
            spellings = zip(names_in(table, name), table.numbers(name), strict=True)
            labels = np.array(
                [index.get(text, index.get(f"{number:.15g}", -1)) for text, number in spellings]
            )
            refuse_first(table, name, labels < 0, f"is none of {', '.join(schema.classes[:20])}")
        joiner.add(Examples(_inputs(table, schema.columns), labels), table.path)
    return rows.finish(joiner.joined(), schema.step)[:2]
