"""`fedsim data`: shows what a run would read, by the run's own readers and without building its model."""

from typing import TYPE_CHECKING, Any

import typer

from fedsim.cli.options import ScenarioArgument, SetOption, read_scenario
from fedsim.text import printable

if TYPE_CHECKING:
    from fedsim.learning.data.pool import Pool
    from fedsim.scenario.learning.vertical import Vertical
    from fedsim.scenario.scenario import Scenario

command = typer.Typer(help="Look at a scenario's data.", no_args_is_help=True, rich_markup_mode=None)

_SHOWN = 10


def _describe_vertical(dataset: "Vertical", scenario: "Scenario") -> None:
    from fedsim.learning.data.inspection import first_examples
    from fedsim.learning.vertical.aligned import align

    data = align(dataset, scenario.task.test_share, scenario.seed)
    for reading in data.readings:
        rows = first_examples(data.pool()) if reading is data.readings[-1] else None
        print(*reading.describe(rows), sep="\n")
    print(*map(printable, data.notes), sep="\n")


def _describe(pool: "Pool") -> None:
    from fedsim.learning.data.inspection import first_examples

    if pool.reading:
        print(*pool.reading.describe(first_examples(pool)), "", sep="\n")
    for side, labels, users in (
        ("Training", pool.labels, pool.users),
        ("Test", pool.test_labels, pool.test_users),
    ):
        print(f"{side}: {len(labels):,} examples" + (f" of {len(users.names):,} users" if users else ""))
    if pool.validation is not None:
        print(f"Validation: {len(pool.validation):,} examples")
    print("Inputs: dicts" if pool.has_dicts else f"Inputs: {pool.inputs.dtype} of shape {pool.schema.shape}")
    if pool.classes is None:
        print(f"Labels: quantities from {pool.labels.min():.6g} to {pool.labels.max():.6g}")
    else:
        print(f"Labels: {pool.classes:,} classes")


def _mix(counts: Any, names: list[str]) -> str:
    frequent = [label for label in (-counts).argsort(kind="stable")[:5] if counts[label]]
    return ", ".join(f"{printable(names[label])} {counts[label] / counts.sum():.0%}" for label in frequent)


@command.command()
def inspect(scenario: ScenarioArgument, assignments: SetOption = None) -> None:
    """Show what was read, and how unevenly it lies across the devices."""
    from fedsim.scenario.learning.vertical import Vertical

    loaded = read_scenario(scenario, assignments)
    if isinstance(loaded.task.dataset, Vertical):
        return _describe_vertical(loaded.task.dataset, loaded)

    import numpy as np

    from fedsim.learning.data.datasets import load_data
    from fedsim.learning.data.device_data import UserData, deal
    from fedsim.learning.data.inspection import measure_skew
    from fedsim.world.population.population import Population

    population = Population(loaded)
    pool = load_data(loaded)
    data, notes = deal(pool, loaded, population)
    skew = measure_skew(pool, data, population.size, loaded.seed)
    _describe(pool)
    print(*map(printable, (*pool.notes, *notes)), sep="\n")
    print(f"\n{f'On {len(skew.devices):,} of {population.size:,} devices':<36}", end="")
    print(*(f"{heading:>8}" for heading in ("least", "10%", "median", "90%", "most")))
    for name, values, form in (
        ("Examples", skew.examples, "8,.0f"),
        ("Different labels", (skew.labels > 0).sum(1), "8,.0f"),
        ("Label skew (0 alike, 1 disjoint)", skew.distances, "8.2f"),
        ("  if labels were dealt at random", skew.shuffled_distances, "8.2f"),
    ):
        print(
            f"{name:<36}"
            + " ".join(format(each, form) for each in np.quantile(values, (0, 0.1, 0.5, 0.9, 1)))
        )
    names = pool.schema.classes or [f"decile {number}" for number in range(1, 11)]
    print(f"\n{'Device':<27}{'Examples':>9}  Most frequent labels")
    print(f"{'all':<27}{skew.examples.sum():9,}  {_mix(skew.labels.sum(0), names)}")
    for device, examples, counts in zip(skew.devices[:_SHOWN], skew.examples, skew.labels, strict=False):
        user = pool.users.names[data.user(device)] if pool.users and isinstance(data, UserData) else ""
        print(f"{f'{device} {printable(user)}':<27.26}{examples:9,}  {_mix(counts, names)}")


@command.command()
def schema(scenario: ScenarioArgument, assignments: SetOption = None) -> None:
    """Print, as JSON, what a real device needs to know of the data: shapes, classes, columns and scaling."""
    from fedsim.learning.data.datasets import load_data

    loaded = read_scenario(scenario, assignments)
    typer.echo(load_data(loaded).schema.encode(), nl=False)
