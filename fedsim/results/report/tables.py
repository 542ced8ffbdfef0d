"""The report's tables, as text.

Cells hold no markup, since the template escapes them, and a long table is cut with a row that says so.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from fedsim.results.analysis.bias import STAGES, group_name, group_table
from fedsim.results.analysis.bill import bill
from fedsim.results.analysis.traffic import traffic
from fedsim.results.folder import flatten
from fedsim.results.intervals import number_within, percent_within, share_interval
from fedsim.results.quantities import (
    BYTE_UNITS,
    ENERGY_UNITS,
    TIME_UNITS,
    UNKNOWN,
    format_quantity,
    money,
    number,
    percent,
)
from fedsim.results.run_files import RunFiles
from fedsim.scenario.files import read_toml
from fedsim.scenario.load import scenario_values

MOST_ROWS = 200


@dataclass
class Grid:
    header: list[str]
    rows: list[list[str]]

    def __post_init__(self) -> None:
        if len(self.rows) > MOST_ROWS:
            self.rows = [*self.rows[:MOST_ROWS], [f"and {len(self.rows) - MOST_ROWS:,} more"]]

    def __bool__(self) -> bool:
        return bool(self.rows)


def headline(run: RunFiles) -> list[tuple[str, str]]:
    summary = run.summary
    energy = traffic(run).by_outcome.joules.sum()
    refused = (summary.get("turned_away") or {}).get("check_ins")
    cost = bill(run)["total"]
    figures = [
        (f"{summary['rounds']:,}", "round" if summary["rounds"] == 1 else "rounds"),
        (format_quantity(summary["virtual_seconds"], TIME_UNITS), run.clock),
        (summary["accuracy"] is not None and percent(summary["accuracy"], 1), f"{run.scored_on} accuracy"),
        (f"{summary['attempts']:,}", "attempt" if summary["attempts"] == 1 else "attempts"),
        (format_quantity(summary["bytes_up"] + summary["bytes_down"], BYTE_UNITS), "their traffic"),
        (energy and format_quantity(energy, ENERGY_UNITS), "their energy"),
        (refused and f"{float(f'{refused:.2g}'):,.0f}", "check-ins turned away"),
        (cost and money(cost), "cost"),
        (summary["epsilon"] is not None and number(summary["epsilon"]), "privacy ε"),
    ]
    return [(str(value), label) for value, label in figures if value]


def _score(values: Any) -> str:
    if not pd.isna(values.get("accuracy")):
        return percent_within(values["accuracy"], values.get("accuracy_interval"), 1)
    return number_within(values.get("loss"), values.get("loss_interval"))


def groups(run: RunFiles, grouping: str) -> Grid:
    table = group_table(run).query("grouping == @grouping")
    stages = [stage for stage in STAGES if table[stage].notna().any()]
    score = [name for name in ("accuracy", "loss") if table[name].notna().any()][:1]
    rows = [
        [group_name(grouping, row.group), *(percent(row[stage], 1) for stage in stages)]
        + ([_score(row)] if score else [])
        for _, row in table.iterrows()
    ]
    return Grid(["" if grouping == "attacker" else grouping.replace("_", " "), *stages, *score], rows)


def chance_in_shares(run: RunFiles, grouping: str) -> str:
    """The widest interval of a group's share of the updates, in points."""
    shares = group_table(run).query("grouping == @grouping").aggregated.fillna(0)
    return f"{100 * max(share_interval(share, run.summary['updates']) for share in shares):.1f}"


def device_scores(run: RunFiles) -> Grid:
    """The worst tenth is shown only as its gap, since only that compares like with like."""
    scores = run.summary.get("groups", {}).get("device", {})
    if not scores:
        return Grid([], [])
    kind = "accuracy" if "accuracy" in scores["all"] else "loss"
    rows = [["Mean over devices", _score(scores["all"])]]
    worst = scores.get("worst_tenth", {})
    if (interval := worst.get("gap_interval")) is not None:
        words = partial(percent_within, digits=1) if kind == "accuracy" else number_within
        if worst["gap"] > interval:
            rows.append(["The worst-served tenth is behind by", words(worst["gap"], interval)])
        else:
            most = words(max(worst["gap"], 0) + interval, None)
            rows.append(["The worst-served tenth is not clearly behind", f"by {most} at most"])
    return Grid(["", kind], rows)


def final_metrics(run: RunFiles) -> Grid:
    metrics = run.summary["metrics"]
    return Grid(
        ["", "last value"], [[name.replace("_", " "), number(value)] for name, value in metrics.items()]
    )


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_text(item)}" for key, item in value.items())
    return UNKNOWN if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def profile(run: RunFiles) -> Grid:
    tiers = [] if run.deployed else read_toml(run.folder / "profile.toml")["tiers"]
    rows = []
    for tier in tiers:
        sources = tier.get("sources", {})
        for key in (key for key in tier if key not in ("name", "sources", "ranges")):
            from_file = key == "capacity" or (isinstance(tier[key], dict) and "trace" in tier[key])
            origin = sources.get(key, "from a file" if from_file else "assumed")
            if ends := tier.get("ranges", {}).get(key):
                origin += f", within {ends[0]} to {ends[1]}"
            rows.append([f"{tier['name']}: {key}", f"{_text(tier[key])} ({origin})"])
    return Grid(["", "value and source"], rows)


def assumed(run: RunFiles) -> str:
    """Which of the profile's numbers have no source."""
    by_tier = run.profile.assumed()
    keys = ", ".join(dict.fromkeys(key.replace("_", " ") for each in by_tier.values() for key in each))
    return (
        f"Assumed in the profile, for some or all tiers: {keys}."
        if keys
        else "The profile names a source for every number."
    )


def silos(run: RunFiles) -> Grid:
    table = run.silos
    rows = [
        [str(name), *(each if isinstance(each, str) else number(each) for each in rest)]
        for name, *rest in table.to_numpy(object)
    ]
    return Grid([name.replace("_", " ") for name in table.columns], rows)


def keys(run: RunFiles) -> Grid:
    values = flatten(scenario_values(run.scenario))
    return Grid(["key", "value"], [[key, _text(value)] for key, value in values.items()])
