"""`fedsim.sweep`, and what it shares with the command: runs a sweep into its folder, and compares the runs.

The folder is held until the comparison is written. The runs that ended are compared even if others failed.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from fedsim.errors import FedsimError, InputError
from fedsim.learning.objects import Objects, with_client
from fedsim.results.compare import Comparison, check_choices, compare
from fedsim.results.folder import hold_folder
from fedsim.results.outputs import check_replaceable
from fedsim.scenario.grid import Point, grid_points
from fedsim.scenario.load import ScenarioSource
from fedsim.studies import sweep as processes

_OBJECTS = {"model": "model", "data": "dataset", "loss": "loss", "metrics": "metrics"}
"""By the argument of `fedsim.run`, the field of Objects."""


def run_and_compare(
    points: list[Point],
    folder: Path,
    metric: str | None,
    spread: str,
    objects: Mapping[str | None, Objects] | None = None,
) -> tuple[Comparison | None, list[processes.Outcome]]:
    """Prints a line for each run. Returns the comparison if any run ended, and the runs that failed."""
    check_choices(None, metric, spread)
    if folder.is_file() or (folder / "scenario.toml").exists():
        raise InputError(f"{folder} is not a sweep's folder: choose another --out")
    check_replaceable(*(folder / name for name in ("comparison.csv", "comparison.html", "order.txt")))
    with hold_folder(folder):
        outcomes = {}
        remarks = {}
        for number, outcome in enumerate(processes.sweep(points, folder, objects), 1):
            words = outcome.status + (f" ({outcome.remark})" if outcome.remark else "")
            print(f"[{number}/{len(points)}] {outcome.folder.name}: {words}", flush=True)
            outcomes[outcome.folder.name] = outcome
            if words not in ("finished", "finished (from before)"):
                remarks[outcome.folder.name] = words
        failed = [each for each in outcomes.values() if each.status not in processes.ENDED]
        places = [point.folder_in(folder) for point in points]
        ended = [place for place in places if outcomes[place.name].status in processes.ENDED]
        if not ended:
            return None, failed
        from fedsim.results.report.sweep_page import write_sweep_results  # it loads matplotlib

        comparison = compare(ended, metric=metric, spread=spread)
        write_sweep_results(folder, comparison, remarks)
        return comparison, failed


def listed_values(argument: str, key: str, values: Any) -> list[Any]:
    """A run's folder is named after its values, so they must be ones that can be written down."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, Mapping | list | tuple):
            return all(map(is_plain, value.values() if isinstance(value, Mapping) else value))
        return value is None or isinstance(value, str | int | float | Path)

    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"{argument}: {key} should have a list of values")
    listed = values.tolist() if hasattr(values, "tolist") else list(values)
    if not listed or not is_plain(listed):
        raise InputError(f"{argument}: {key} should have numbers, texts or tables, and no other objects")
    return [value for place, value in enumerate(listed) if value not in listed[:place]]


def _apart(given: Mapping[str, Any], shared: Objects) -> tuple[dict[str, Any], Objects]:
    """Dotted keys and the arguments of `fedsim.run`, as overrides and objects."""
    own = {field: given[name] for name, field in _OBJECTS.items() if given.get(name) is not None}
    keys = {key: value for key, value in given.items() if key not in (*_OBJECTS, "client")}
    keys = with_client(keys, given.get("client"), given.get("data", shared.dataset))
    return keys | Objects(**own).overrides(), replace(shared, **own)


def new_folder(source: ScenarioSource, kind: str) -> Path:
    """The first free one of runs/NAME-KIND-1, runs/NAME-KIND-2 and so on."""
    name = Path(source).stem if isinstance(source, str | Path) else "run"
    return next(
        folder for number in count(1) if not (folder := Path("runs", f"{name}-{kind}-{number}")).exists()
    )


def sweep(
    scenario: ScenarioSource,
    overrides: Mapping[str, Any] | None = None,
    *,
    methods: Mapping[str, Mapping[str, Any]] | None = None,
    grid: Mapping[str, Iterable[Any]] | None = None,
    seeds: int = 1,
    model: Any = None,
    data: Any = None,
    loss: Any = None,
    metrics: Any = None,
    client: Any = None,
    metric: str | None = None,
    spread: str = "interval",
    out: str | Path | None = None,
) -> Comparison:
    """Run some methods, and every combination of some values, over several seeds, and compare them.

    The runs go side by side, each in a process. `model`, `data`, `loss`, `metrics` and `client` are as for
    `fedsim.run`, and may be defined in a script or a notebook.

    Args:
        scenario: A TOML file, the name of a built-in scenario, or a mapping with the same keys.
        overrides: Values by dotted key, for every run.
        methods: By name, the dotted keys that a method sets. It may also have its own `client`, `model`,
            `data`, `loss` or `metrics`.
        grid: By dotted key, the values to try with each method.
        seeds: How many seeds, from the scenario's own on.
        metric: What to compare by, as for `fedsim.compare`.
        spread: `interval` or `std`, as for `fedsim.compare`.
        out: The sweep's folder. Runs that have ended there are not made again, even if your objects have
            changed. By default it is a new folder under `runs/`.

    Raises:
        InputError: A method or a value is unsound in every combination.
        FedsimError: A run failed. The others have been compared in the sweep's folder.
    """
    if not isinstance(seeds, int) or seeds < 1:
        raise InputError(f"seeds: should say how many, such as 3, not {seeds!r}")
    if methods is not None and not (
        isinstance(methods, Mapping) and all(isinstance(each, Mapping) for each in methods.values())
    ):
        raise InputError('methods: should be dicts by name, such as {"FedProx": {"training.proximal": 0.1}}')
    arguments = {"model": model, "data": data, "loss": loss, "metrics": metrics, "client": client}
    keys, shared = _apart({"report.enabled": False, **(overrides or {}), **arguments}, Objects())
    parts = {str(name): _apart(own, shared) for name, own in (methods or {}).items()}
    values = {key: listed_values("grid", key, each) for key, each in (grid or {}).items()}
    points = grid_points(scenario, keys, values, seeds, {name: own for name, (own, _) in parts.items()})
    objects: dict[str | None, Objects] = {
        each.scenario.run.method: shared for each in points if each.scenario
    }
    objects |= {name: own for name, (_, own) in parts.items()}
    folder = new_folder(scenario, "sweep") if out is None else Path(out).expanduser()
    comparison, failed = run_and_compare(points, folder, metric, spread, objects)
    if failed or comparison is None:
        first = f"{failed[0].folder}: {failed[0].remark or failed[0].status}"
        raise FedsimError(f"{len(failed)} of {len(points)} runs failed, such as {first}")
    return comparison
