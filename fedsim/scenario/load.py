"""Turns a file, a built-in name or a mapping, with overrides, into a scenario.

Every scenario comes from here, so every one has passed the checks of its keys and of their combinations.
"""

import tomllib
from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from fedsim.errors import InputError, suggest
from fedsim.scenario.combinations import check_combinations
from fedsim.scenario.earlier_defaults import add_format_1_keys
from fedsim.scenario.files import builtin_scenarios, check_depth, parse_toml, read_toml
from fedsim.scenario.learning.files import TableFiles
from fedsim.scenario.passed import PassedObject, is_object, passed_objects
from fedsim.scenario.scenario import Scenario
from fedsim.scenario.tables import Typed, retype_text, validate

ScenarioSource = str | Path | Mapping[str, Any] | Scenario


def parse_value(text: str, key: str) -> Any:
    """A TOML value, or else the bare text."""
    try:
        return parse_toml(f"value = {text}", key)["value"]
    except tomllib.TOMLDecodeError as error:
        if text.lstrip().startswith(("{", "[")):
            raise InputError(f"{key}: {text!r} is not a valid TOML value: {error}") from None
        return text.strip()


def parse_overrides(assignments: Iterable[str]) -> dict[str, Any]:
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{assignment!r} should look like KEY=VALUE, such as server.cohort=50")
        overrides[key.strip()] = parse_value(text, key.strip())
    return overrides


def _override(values: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = key.split(".")
    check_depth(reduce(lambda inner, parent: {parent: inner}, reversed(parents), {last: value}), "")
    for parent in parents:
        table = values.setdefault(parent, {})
        if isinstance(table, str):  # the short form of a choice
            table = {"path" if Path(table).suffix and ":" not in table else "kind": table}
            values[parent] = table
        elif is_object(table):
            table = {"kind": table}
            values[parent] = table
        if not isinstance(table, dict):
            raise InputError(f"cannot set {key}: {parent} is not a table")
        values = table
    if value is None:
        values.pop(last, None)
    else:
        values[last] = retype_text(value, Typed)


def scenario_path(source: str | Path) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    builtins = builtin_scenarios()
    if str(source) in builtins:
        return builtins[str(source)]
    if path.suffix or path.exists():
        raise InputError(f"{path}: no such scenario file")
    raise InputError(f"{source} is not a file or a built-in scenario; {suggest(str(source), builtins)}")


def scenario_values(scenario: Scenario) -> dict[str, Any]:
    """Every key with its value, as a file would spell them. Credentials are left out."""
    return scenario.model_dump(mode="json", exclude_none=True)


def _checked(
    values: dict[str, Any],
    origin: str,
    folder: Path,
    stored: bool,
    passed: dict[str, PassedObject] | None = None,
) -> Scenario:
    scenario = validate(Scenario, values, origin, folder, stored, passed)
    passed_objects(scenario)
    try:
        check_combinations(scenario)
    except ValueError as error:
        raise InputError(f"{origin}: {error}" if origin else str(error)) from None
    return scenario


def load_scenario(
    source: ScenarioSource, overrides: Mapping[str, Any] | None = None, stored: bool = False
) -> Scenario:
    """An override of None removes its key. The files that a `stored` scenario names need not exist."""
    origin = ""
    folder = Path.cwd()
    passed = {}
    if isinstance(source, Scenario):
        passed = passed_objects(source)
        values = scenario_values(source)
        values["run"]["broker"] = source.run.broker
        if isinstance(dataset := source.task.dataset, TableFiles):  # a default must not pass for a choice
            for role in {"label", "text", "id"} - dataset.model_fields_set:
                values["task"]["dataset"].pop(role, None)
    elif isinstance(source, Mapping):
        check_depth(source, "")
        values = retype_text(source, Typed)
    else:
        path = scenario_path(source)
        values = read_toml(path)
        origin = str(source)
        folder = path.parent
    for key, value in (overrides or {}).items():
        _override(values, key, value)
    return _checked(values, origin, folder, stored, passed)


def load_stored_scenario(path: Path) -> Scenario:
    """The scenario of a run folder, whose input files need not exist any more."""
    values = read_toml(path)
    add_format_1_keys(values)
    return _checked(values, str(path), path.parent, stored=True)
