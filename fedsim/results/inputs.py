"""Keeps in a run folder what the run was made from, and holds a resume to it.

A resumed run has the scenario, the profile and the input files that it started with. Only the keys that
cannot change a result may differ.
"""

import csv
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from fedsim.clock import SECOND
from fedsim.errors import InputError
from fedsim.results.folder import flatten, write_atomically
from fedsim.results.outputs import check_replaceable
from fedsim.scenario.earlier_defaults import with_earlier_defaults
from fedsim.scenario.files import builtin_profiles, read_toml
from fedsim.scenario.load import load_scenario, load_stored_scenario, scenario_values
from fedsim.scenario.run import StopTable
from fedsim.scenario.scenario import Scenario
from fedsim.scenario.tables import validate
from fedsim.scenario.world.profile import Profile, load_profile
from fedsim.text import as_cell

HASHED_BYTES = 2**28
"""A larger input is known by its size and this much of its beginning."""
_ADJUSTABLE = ("stop.", "run.", "report.", "prices.", "deployment.")
_NOT_ADJUSTABLE = ("run.device", "deployment.name", "deployment.connections")


class _Inputs(msgspec.Struct):
    """inputs.json. Users edit the folder's TOML files to try things, so those cannot serve as the record."""

    scenario: dict[str, Any]
    profile: dict[str, Any]
    files: dict[str, str]
    """The digest of each input file, by its path."""


def _profile_values(profile: Profile) -> dict[str, Any]:
    return profile.model_dump(mode="json", exclude_none=True)


def _paths_in(value: Any) -> Iterator[Path]:
    if isinstance(value, Path):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(item)
    elif isinstance(value, str) and os.path.isabs(value):
        yield Path(value)


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while file.tell() < HASHED_BYTES and (block := file.read(2**20)):
            digest.update(block)
    return f"{path.stat().st_size}:{digest.hexdigest()}"


def _digests(scenario: Scenario, profile: Profile) -> dict[str, str]:
    """Of traces, link logs and data. A plug-in's code may be mended, and its options may name outputs."""
    named = [scenario.population.availability, scenario.task.dataset]
    values = [table.model_dump(exclude=set(table.model_extra or ())) for table in named if table]
    paths = _paths_in([*values, _profile_values(profile)])
    return {str(path): _digest(path) for path in paths if os.path.isfile(path)}


def _read_inputs(folder: Path) -> _Inputs | None:
    """None for a folder from before the record was kept."""
    path = folder / "inputs.json"
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Inputs) if path.exists() else None
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise InputError(f"cannot resume {folder}: {path} is damaged: {error}") from None


def _earlier_scenario(folder: Path) -> Scenario | None:
    if inputs := _read_inputs(folder):
        return validate(Scenario, inputs.scenario, str(folder / "inputs.json"), folder, stored=True)
    if (folder / "scenario.toml").exists() or (folder / "rounds.csv").exists():
        return load_stored_scenario(folder / "scenario.toml")
    return None


def write_inputs(folder: Path, scenario: Scenario, profile: Profile) -> None:
    values = scenario_values(scenario)
    if scenario.population.profile == stored_profile(folder) and (earlier := _earlier_scenario(folder)):
        values["population"]["profile"] = earlier.population.profile  # the name that the user knows it by
    inputs = _Inputs(values, _profile_values(profile), _digests(scenario, profile))
    write_atomically(folder / "scenario.toml", tomli_w.dumps(inputs.scenario).encode())
    write_atomically(folder / "profile.toml", tomli_w.dumps(inputs.profile).encode())
    write_atomically(folder / "inputs.json", msgspec.json.format(msgspec.json.encode(inputs)) + b"\n")


def stored_profile(folder: Path) -> str:
    return str((folder / "profile.toml").resolve())


def with_stored_profile(folder: Path, scenario: Scenario) -> Scenario:
    """So that a built-in profile can be corrected without changing the runs that were made with it."""
    if not (folder / "profile.toml").exists():
        return scenario
    population = scenario.population.model_copy(update={"profile": stored_profile(folder)})
    return scenario.model_copy(update={"population": population})


def _check_keys(folder: Path, earlier: Scenario, scenario: Scenario) -> None:
    before = flatten(scenario_values(earlier))
    now = flatten(scenario_values(scenario))
    for key in sorted(before.keys() | now.keys()):
        may_change = key.startswith(_ADJUSTABLE) and key not in _NOT_ADJUSTABLE
        if before.get(key) != now.get(key) and not may_change:
            raise InputError(
                f"cannot resume {folder}: {key} was {before.get(key)!r} and is now {now.get(key)!r}"
            )


def _check_profile(folder: Path, source: str) -> None:
    stored = folder / "profile.toml"
    inputs = _read_inputs(folder)
    if inputs and read_toml(stored) != inputs.profile:
        raise InputError(f"cannot resume {folder}: {stored} has been changed since the run wrote it")
    # Going on with the stored profile would silently ignore the user's edit of their own.
    own = stored.exists() and source not in builtin_profiles() and os.path.exists(source)
    if own and _profile_values(load_profile(str(stored))) != _profile_values(load_profile(source)):
        raise InputError(f"cannot resume {folder}: population.profile, {source}, is no longer as in {stored}")


def _earlier_values(folder: Path, rounds: list[dict[str, str]], metric: str) -> list[float]:
    if metric in ("loss", "accuracy"):
        return [float(row[metric]) for row in rounds if row[metric]]
    with (folder / "metrics.csv").open(newline="", encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["metric"] == as_cell(metric)]
    return [float(row["value"]) for row in rows if int(row["round"]) <= len(rounds)]


def _check_stop_is_ahead(folder: Path, stop: StopTable) -> None:
    path = folder / "rounds.csv"
    if not path.exists():
        return
    limits = (
        ("rounds", "round", stop.rounds),
        ("accuracy", "accuracy", stop.accuracy),
        ("virtual_time", "virtual_seconds", stop.virtual_time and stop.virtual_time / SECOND),
    )
    try:
        with path.open(newline="", encoding="utf-8") as file:
            earlier = list(csv.DictReader(file))[:-1]
        for key, column, limit in limits:
            if limit is not None and any(row[column] and float(row[column]) >= limit for row in earlier):
                raise InputError(f"cannot resume {folder}: it has already run past stop.{key}")
        if stop.metric and any(map(stop.is_met_by, _earlier_values(folder, earlier, stop.metric))):
            raise InputError(f"cannot resume {folder}: it has already run past stop.metric")
    except (OSError, KeyError, ValueError, csv.Error):
        raise changed_history(path) from None


def changed_history(path: Path) -> InputError:
    what = "is not as the run wrote it" if path.exists() else "is missing"
    return InputError(
        f"cannot resume {path.parent}: {path} {what}; put the original back, or start again in a new folder"
    )


def check_same_run(folder: Path, scenario: Scenario) -> Scenario:
    """Refuse a folder that holds the run of another scenario. Returns the scenario as that run reads it."""
    if earlier := _earlier_scenario(folder):
        scenario = with_earlier_defaults(scenario, earlier)
        _check_keys(folder, earlier, scenario)
        _check_profile(folder, scenario.population.profile)
        if scenario.stop != earlier.stop:
            _check_stop_is_ahead(folder, scenario.stop)
    return scenario


def scenario_to_run(folder: Path, scenario: Scenario, deployed: bool = False) -> Scenario:
    """What to run in a held folder, which may be empty or hold a run to resume.

    For a resume, load the scenario as `stored`: its profile's file is not needed any more.
    A deployment's results come from its devices, so the files on its server may change.
    """
    scenario = with_stored_profile(folder, check_same_run(folder, scenario))
    load_scenario(scenario)  # refuses any other file that is missing
    check_replaceable(folder / "report.html")
    inputs = None if deployed else _read_inputs(folder)
    for name, digest in inputs.files.items() if inputs else ():
        if not os.path.isfile(name) or _digest(Path(name)) != digest:
            raise InputError(f"cannot resume {folder}: {name} has changed since the run read it")
    return scenario
