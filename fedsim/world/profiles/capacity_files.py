"""Reads tables of measured devices: FedScale's, FLASH's, AI Benchmark's and users' own.

A row's figures stay together, and no figure is taken without a unit that the file or the user states.
"""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedsim.clock import SECOND
from fedsim.errors import InputError
from fedsim.io.files import open_input
from fedsim.io.names import listed, plain_name
from fedsim.io.reading import Reading
from fedsim.io.records import read_records
from fedsim.io.roles import Roles
from fedsim.io.tables import UserTable, parse_table, table_of_records
from fedsim.scenario.units import FLOP_RATE, RATE, SIZE, TIME, TIME_PER_EXAMPLE, Dimension
from fedsim.scenario.world.figures import LEAST_FIGURE, MOST_FIGURE
from fedsim.scenario.world.measurements import Capacity, Measured
from fedsim.text import counted
from fedsim.world.column_units import (
    DIRECTIONS,
    direction_of,
    is_link_rate,
    is_named,
    other_rates,
    quantities_in,
    unit_in_name,
    unit_named,
    unit_text,
)

Floats = NDArray[np.float64]
MAX_CAPACITY_BYTES = 2 * 10**8
DIMENSIONS: dict[Measured, tuple[Dimension, ...]] = {
    "compute": (FLOP_RATE, TIME_PER_EXAMPLE),
    "uplink": (RATE,),
    "downlink": (RATE,),
    "round_trip": (TIME,),
    "memory": (SIZE,),
}
_NAMES = {
    "compute": ("compute", "computation", "train", "training", "gflops", "ms_per_example"),
    "uplink": ("up_u",),
    "downlink": ("down_u",),
    "round_trip": ("round_trip", "rtt", "ping"),
    "memory": ("memory", "ram"),
}
_WEAK_NAMES = {"compute": ("ai_score",), "round_trip": ("latency",)}
_SHARES = ("share", "weight", "count", "devices", "device_count", "num_devices", "fraction", "percent")
_HEADER_WORDS = {"bandwidth", "communication", "throughput", "score"}.union(
    *chain(_NAMES.values(), _WEAK_NAMES.values(), DIRECTIONS.values())
)
WEIGHTED_ROWS = 100_000
_PUBLISHED_UNITS = {
    "computation": (TIME_PER_EXAMPLE, 3 * SECOND / 1000),  # FedScale: training costs three inferences
    "communication": (RATE, 1000 / 8),
    "up_u": (RATE, 1000.0),
    "down_u": (RATE, 1024.0),
}
_DEVIATIONS = {"up_u": "up_sigma", "down_u": "down_sigma"}
# FLASH timed three phones, and their training speed grows as the square root of their score.
SCORE_EXPONENT = 0.5
MEDIAN_SCORE = 4638
MEDIAN_FLOP_RATE = 2e9


@dataclass
class Column:
    values: Floats
    dimension: Dimension
    deviations: Floats | None = None
    """How much a row's rate varies from one transfer to the next."""


@dataclass
class Measurements:
    """Columns of one length, in the program's units."""

    columns: dict[str, Column]
    reading: Reading


def scores_by_phone_name(path: Path, names: dict[str, Any]) -> dict[str, float]:
    """FLASH's real2benchmark.json only maps names. The scores are in the file beside it."""
    beside = path.with_name("benchmark2score.json")
    if not beside.exists():
        raise InputError(f"{path}: holds names but no figures, and there is no {beside.name} beside it")
    with open_input(beside, MAX_CAPACITY_BYTES) as file:
        scores = dict(read_records(file, beside) or ())
    return {phone: scores[model] for phone, model in names.items() if model in scores}


def _table(capacity: Capacity) -> UserTable:
    path = capacity.path
    with open_input(path, MAX_CAPACITY_BYTES) as file:
        if (records := read_records(file, path, capacity.encoding)) is None:
            expected = _HEADER_WORDS.union(map(plain_name, capacity.columns.values()))
            return parse_table(file, path, expected - {""}, capacity.encoding)
        entries = dict(records)
    notes = []
    if entries and all(isinstance(value, str) for value in entries.values()):
        count = len(entries)
        entries = scores_by_phone_name(path, entries)
        notes.append(f"left out {counted(count - len(entries), 'name')} without a score")
    rows = (value if isinstance(value, dict) else {"ai_score": value} for value in entries.values())
    table = table_of_records(path, rows)
    table.notes.extend(notes)
    return table


def _from_scores(table: UserTable, name: str) -> Column:
    first_words = pc.replace_substring_regex(table.text(name), r"\s.*", "")  # footnote marks may follow
    scores = UserTable(table.path, {name: first_words}).numbers(name)
    table.notes.append(
        f"a score is not a speed: {MEDIAN_SCORE:,} is assumed to mean {FLOP_RATE.format(MEDIAN_FLOP_RATE)}, "
        "and speed to grow as the square root of the score"
    )
    return Column(MEDIAN_FLOP_RATE * (np.maximum(scores, 0) / MEDIAN_SCORE) ** SCORE_EXPONENT, FLOP_RATE)


def _column(roles: Roles, key: Measured, name: str, unit: str | None) -> Column:
    table = roles.table
    dimensions = DIMENSIONS[key]
    plain = name.lower()
    if unit is None and plain.endswith("score"):
        return _from_scores(table, name)
    if in_cells := quantities_in(table, name, *dimensions):
        table.reading.units[key] = "as in each cell"
        return Column(in_cells[1], in_cells[0])
    found = (
        unit_named(unit, *dimensions)
        if unit
        else unit_in_name(name, *dimensions) or _PUBLISHED_UNITS.get(plain)
    )
    if found is None or found[0] not in dimensions:
        example = dimensions[0].example.split()[1]
        problem = f"{unit!r} is not a unit of {key}" if unit else f"column {name!r} names no clear unit"
        raise InputError(
            f'{table.path}: {problem}; name the column "{key} ({example})", '
            f'or give units = {{ {key} = "{example}" }} in the tier\'s capacity'
        )
    dimension, factor = found
    table.reading.units[key] = unit_text(dimension, factor)
    if plain == "computation" and unit is None:
        table.notes.append(
            "computation is taken as FedScale's ms per inference, and training as three times it"
        )
    deviations = table.find(_DEVIATIONS[plain]) if plain in _DEVIATIONS else None
    if deviations:
        roles.take(f"{key}'s deviation", deviations)
    with np.errstate(over="ignore"):
        varies = np.nan_to_num(np.abs(table.numbers(deviations)) * factor) if deviations else None
        return Column(table.numbers(name) * factor, dimension, varies)


def _names(roles: Roles, keys: Collection[Measured]) -> dict[Measured, str]:
    rates = [name for name in roles.free() if is_link_rate(name)]
    is_ai_benchmark = roles.candidates(["ai_score"]) and roles.candidates(["ram"])
    names: dict[Measured, str] = {}
    for key in keys:
        found = roles.candidates(["ram"] if key == "memory" and is_ai_benchmark else _NAMES[key])
        if key in DIRECTIONS:  # one rate without a direction serves both
            found += [name for name in rates if direction_of(name) == key]
            found = found or [name for name in rates if not direction_of(name)]
        if name := roles.choose(key, found or roles.candidates(_WEAK_NAMES.get(key, ()))):
            names[key] = name
    if not names and "compute" in keys and (name := roles.find("compute", ["score"])):
        names["compute"] = name
    return names


def _ask_about_unused(roles: Roles, missing: Collection[Measured]) -> None:
    for key in missing:
        if key in DIRECTIONS:
            likely = other_rates(roles.free(), key)
        elif key == "compute":
            likely = roles.candidates(["score"]) + [n for n in roles.free() if unit_in_name(n, FLOP_RATE)]
        else:
            continue
        roles.ask(key, likely, f"may be the {key}, which would otherwise be assumed")
    roles.ask_about("share", _SHARES, "may say how common each row's device is")


def _by_share(table: UserTable, name: str, rows: NDArray[np.intp]) -> NDArray[np.intp]:
    """The rows, each as often as its share asks."""
    shares = UserTable(
        table.path, {name: pc.utf8_rtrim(table.text(name), "% ")}, decimal_mark=table.decimal_mark
    ).numbers(name)[rows]
    is_bad = ~((shares >= 0) & (shares < MOST_FIGURE))
    if is_bad.any() or not shares.any():
        raise InputError(f"{table.path}: {table.cell(name, rows[is_bad.argmax()])} is not a positive number")
    total = shares.sum() if not (shares % 1).any() and shares.sum() <= WEIGHTED_ROWS else WEIGHTED_ROWS
    edges = np.rint(shares.cumsum() / shares.sum() * total).astype(np.int64)
    return np.repeat(rows, np.diff(edges, prepend=0))


def _usable_rows(
    table: UserTable, columns: dict[Measured, Column], names: dict[Measured, str]
) -> NDArray[np.intp]:
    usable = np.ones(len(table), bool)
    example = ""
    for key, column in columns.items():
        good = (column.values >= (0 if key == "round_trip" else LEAST_FIGURE)) & (column.values < MOST_FIGURE)
        example = example or ("" if good.all() else table.cell(names[key], int(good.argmin())))
        usable &= good
    if 2 * usable.sum() < len(table):
        raise InputError(f"{table.path}: most rows lack a positive number, such as {example}")
    if example:
        table.notes.append(
            f"left out {counted(int((~usable).sum()), 'row')} without a figure, such as {example}"
        )
    return np.flatnonzero(usable)


def read_capacity(capacity: Capacity, keys: Collection[Measured] = tuple(DIMENSIONS)) -> Measurements:
    """Those of `keys` that the table has, from the rows that have all of them."""
    table = _table(capacity)
    roles = Roles(table, capacity.columns, is_named)
    names = _names(roles, keys)
    if not names:
        raise InputError(
            f"{table.path}: none of its columns ({listed(table.columns)}) is one of "
            f"{', '.join(keys) or 'the keys that the tier leaves out'}; rename them, or map them with "
            "`columns` in a tier's capacity. A profile's name must end in .toml, and a link log "
            "is a tier's uplink or downlink (`--link` in `fedsim profiles`)"
        )
    _ask_about_unused(roles, [key for key in keys if key not in names])
    columns = {key: _column(roles, key, name, capacity.units.get(key)) for key, name in names.items()}
    rows = _usable_rows(table, columns, names)
    table.reading.form = f"a table of {counted(len(rows), 'measured device')}"
    for name in roles.candidates(("time", "timestamp"))[:1]:
        table.notes.append(
            f"each row is one device, whatever its {name!r}; a link log is a tier's uplink or downlink"
        )
    if share := roles.choose("share", []):
        rows = _by_share(table, share, rows)
    for column in columns.values():
        column.values = column.values[rows]
        column.deviations = None if column.deviations is None else column.deviations[rows]
    return Measurements(dict(columns.items()), table.reading)
