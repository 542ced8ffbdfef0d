"""The scenarios of a sweep: each method with every combination of some keys' values, and each seed.

The number of runs is checked before any scenario is built.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any
from zlib import crc32

from fedsim.errors import InputError
from fedsim.scenario.load import ScenarioSource, load_scenario, parse_overrides, parse_value
from fedsim.scenario.scenario import Scenario

MAX_RUNS = 10_000
_LONGEST_NAME = 40
_LONGEST_EARLIER_NAME = 100
_UNSAFE = re.compile(r"[^\w.,=-]+", re.ASCII)
_METHOD = "run.method"
_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"|'[^']*'|.""", re.DOTALL)


@dataclass(frozen=True)
class Point:
    name: str
    """Of its folder. It depends on the point alone, so a sweep can grow."""
    scenario: Scenario | None
    refusal: str = ""
    earlier_name: str = ""
    """As the first release named it. A sweep that has such a folder goes on with it."""

    def folder_in(self, sweep: Path) -> Path:
        is_earlier = self.earlier_name and (sweep / self.earlier_name).exists()
        return sweep / (self.earlier_name if is_earlier else self.name)


def _split(text: str) -> list[str]:
    """At the commas outside quotes and brackets."""
    parts = [""]
    depth = 0
    for token in _TOKEN.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts if part.strip()]


def parse_grid(assignments: Iterable[str], flag: str = "--grid") -> dict[str, list[Any]]:
    grid: dict[str, list[Any]] = {}
    for assignment in assignments:
        key, _, text = (part.strip() for part in assignment.partition("="))
        if not key or not (parts := _split(text)):
            raise InputError(f"{flag} {assignment!r} should look like KEY=A,B, such as server.cohort=10,50")
        if len(parts) > MAX_RUNS:
            raise InputError(f"{flag} {key}: has {len(parts):,} values, and the limit is {MAX_RUNS:,} runs")
        if any(re.fullmatch(r"0\d\d", part) for part in parts):
            raise InputError(f"{flag} {assignment}: commas part the values, so write a thousand as 1000")
        values = grid.setdefault(key, [])
        for value in (parse_value(part, key) for part in parts):
            if value not in values:
                values.append(value)
    return grid


def parse_methods(texts: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Each text is a name, and after a colon the keys that the method sets."""
    methods: dict[str, dict[str, Any]] = {}
    for text in texts:
        name, _, keys = (part.strip() for part in text.partition(":"))
        if not name or (not keys and "=" in name):
            raise InputError(f"--method {text!r} should look like NAME or NAME:KEY=VALUE,KEY=VALUE")
        if name in methods:
            raise InputError(f"--method {name}: is given twice")
        methods[name] = parse_overrides(_split(keys))
    return methods


def _check_methods(methods: Mapping[str, Mapping[str, Any]], grid: Mapping[str, list[Any]]) -> None:
    for name, keys in methods.items():
        for key in keys:
            if key in grid:
                raise InputError(f"the method {name} sets {key}, which the grid varies")
            if key == "seed" or key.partition(".")[0] in ("run", "report"):
                raise InputError(f"the method {name} sets {key}, which must be the same for all methods")


def _texts(values: dict[str, Any]) -> dict[str, str]:
    return {
        key: value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
        for key, value in sorted(values.items())
    }


def _spelt(texts: Iterable[tuple[str, str]]) -> str:
    return ",".join(f"{key}={text}" for key, text in texts)


def _folder_name(safe: str, shown: str, full: str, seed: int) -> str:
    """`safe` is what is left of `shown`. Where it may not tell points apart, a hash of `full` does."""
    if safe != shown or shown != shown.lower():  # some file systems ignore case
        safe += f"-{crc32(full.encode()):08x}"
    return f"{safe},seed={seed}".lstrip(",")


def _name(values: dict[str, Any], seed: int) -> str:
    """The last word of each key."""
    texts = _texts(values)
    short = _spelt((key.removesuffix(".kind").rpartition(".")[2], text) for key, text in texts.items())
    safe = _UNSAFE.sub("_", short.replace(" ", ""))[:_LONGEST_NAME]
    return _folder_name(safe, short, _spelt(texts.items()), seed)


def _earlier_name(values: dict[str, Any], seed: int) -> str:
    full = _spelt(_texts(values).items())
    return _folder_name(_UNSAFE.sub("_", full)[:_LONGEST_EARLIER_NAME], full, full, seed)


def grid_points(
    source: ScenarioSource,
    overrides: Mapping[str, Any],
    grid: Mapping[str, list[Any]],
    seeds: int,
    methods: Mapping[str, Mapping[str, Any]] | None = None,
) -> list[Point]:
    """An unsound combination is a point that fails. A value that is sound in none is bad input."""
    if "seed" in grid and seeds > 1:
        raise InputError("give either --seeds or --grid seed=..., not both")
    if ignored := [key for key in grid if key.startswith(("run.", "report."))]:
        raise InputError(f"--grid {ignored[0]}: its values cannot be compared as settings; use --set")
    if methods:
        _check_methods(methods, grid)
        grid = {_METHOD: list(methods), **grid}
    if (count := seeds * math.prod(map(len, grid.values()))) > MAX_RUNS:
        raise InputError(f"the sweep has {count:,} runs, and the limit is {MAX_RUNS:,}")
    rows: list[tuple[dict[str, Any], Scenario | InputError]] = []
    for combination in product(*grid.values()):
        values = dict(zip(grid, combination, strict=True))
        own = methods[values[_METHOD]] if methods else {}
        parents_first = sorted({**overrides, **own, **values}.items(), key=lambda item: item[0].count("."))
        try:
            rows.append((values, load_scenario(source, dict(parents_first))))
        except InputError as error:
            rows.append((values, InputError(f"the method {values[_METHOD]}: {error}") if methods else error))
    groups = [[each for values, each in rows if values[key] == value] for key in grid for value in grid[key]]
    for group in [[each for _, each in rows], *groups]:
        if isinstance(group[0], InputError) and all(isinstance(each, InputError) for each in group):
            raise group[0]
    first_seed = next(each.seed for _, each in rows if isinstance(each, Scenario))
    if first_seed + seeds > 2**63:
        raise InputError("seed: is too large to count --seeds from")
    points = []
    for offset, (values, each) in product(range(seeds), rows):
        seed = values.get("seed", first_seed) + offset
        named = {key.removeprefix("run."): value for key, value in values.items() if key != "seed"}
        name = _name(named, seed)
        if isinstance(each, Scenario):
            scenario = each.model_copy(update={"seed": seed})
            points.append(Point(name, scenario, earlier_name=_earlier_name(named, seed)))
        else:
            points.append(Point(name, None, str(each)))
    return points
