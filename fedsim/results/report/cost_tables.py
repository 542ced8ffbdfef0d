"""The report's tables of what a run costs the server and the devices.

Figures that stand in one table were counted in the same way, so that a reader may compare them.
"""

from fedsim.results.analysis.bill import bill
from fedsim.results.analysis.devices.answer import format_days
from fedsim.results.analysis.traffic import traffic
from fedsim.results.quantities import (
    BYTE_UNITS,
    ENERGY_UNITS,
    RATE_UNITS,
    TIME_UNITS,
    format_quantity,
    money,
    number,
    percent,
)
from fedsim.results.report.tables import Grid
from fedsim.results.run_files import RunFiles


def sizing(run: RunFiles) -> Grid:
    load = traffic(run).load
    rows = []
    summed = ", summed over regions" * bool(run.scenario.regions.count)
    labels = {"ingress": f"Ingress{summed}", "egress": f"Egress{summed}"}
    for name, label in (labels | ({"cdn": "The CDN's egress"} if load.cdn.any() else {})).items():
        rates = (load[name].mean(), load[f"peak_{name}"].max())
        capacity = traffic(run).capacity(name)
        rows.append([label, *(format_quantity(rate, RATE_UNITS) for rate in rates)])
        if capacity:
            rows.append(
                [
                    f"of its {format_quantity(capacity, RATE_UNITS)}",
                    *(percent(rate / capacity) for rate in rates),
                ]
            )
    rows.append(["Connections", number(load.connections.mean()), number(load.most_connections.max())])
    rows.append(["Messages a second", number(load.messages.mean()), number(load.messages.max())])
    return Grid(["", "mean", "peak"], rows)


def turned_away(run: RunFiles) -> Grid:
    table = run.turned_away
    rows = []
    for label, column in (
        ("Check-ins a second", "check_ins"),
        ("Ingress", "bytes_up"),
        ("Egress", "bytes_down"),
        ("Connections", "connection_seconds"),
        ("Messages a second", "messages"),
    ):
        rates = (table[column].sum() / table.end.max(), (table[column] / (table.end - table.start)).max())
        in_bytes = column.startswith("bytes")
        rows.append(
            [label, *(format_quantity(rate, RATE_UNITS) if in_bytes else number(rate) for rate in rates)]
        )
    return Grid(["", "mean", "peak"], rows)


def waste(run: RunFiles) -> Grid:
    totals = traffic(run).by_outcome
    unused = totals.drop(index="aggregated", errors="ignore")
    sums = {"Used": totals.sum() - unused.sum(), "Wasted": unused.sum()}
    sums |= {f"·\N{NO-BREAK SPACE}{outcome}": row for outcome, row in unused.iterrows()}
    sums["All"] = totals.sum()
    columns = {"up": "payload_up", "down": "payload_down", "overhead": "overhead"}
    columns |= {"headers": "headers"} if totals.headers.any() else {}
    has_energy = bool(totals.joules.any())
    rows = [
        [
            name,
            number(row.attempts),
            *(format_quantity(row[column], BYTE_UNITS) for column in columns.values()),
        ]
        + ([format_quantity(row.joules, ENERGY_UNITS)] if has_energy else [])
        for name, row in sums.items()
    ]
    return Grid(["", "attempts", *columns] + (["energy"] if has_energy else []), rows)


def _by_tier(run: RunFiles, parts: dict[str, str]) -> list[list[str]]:
    return [
        [
            f"{row['tier']}: {label}",
            number(row.get(part)),
            format_quantity(row[f"bytes_{part}"], BYTE_UNITS),
            format_quantity(row[f"joules_{part}"], ENERGY_UNITS),
        ]
        for row in run.read_json("device_day") or []
        for part, label in parts.items()
        if f"bytes_{part}" in row
    ]


def device_day(run: RunFiles) -> Grid:
    rows = _by_tier(run, {"attempts": "attempts", "turned_away": "turned away"})
    return Grid(["", "times", "traffic", "energy"], rows)


def busiest_device(run: RunFiles) -> Grid:
    rows = _by_tier(run, {"participant": "mean", "busiest": "busiest"})
    return Grid(["", "traffic", "energy"], [[label, *costs] for label, _, *costs in rows])


def percentiles(run: RunFiles) -> Grid:
    rows = [
        [f"{tier}: {phase}", *(format_quantity(seconds, TIME_UNITS) for seconds in row)]
        for _, tier_rows in traffic(run).percentiles.groupby(level="tier")
        for (tier, phase), row in tier_rows.iterrows()
    ]
    return Grid(["", "median", "90%", "99%"], rows)


def battery_life(run: RunFiles) -> Grid:
    names = ("idle", "median", "worst")
    rows = [
        [row["tier"], *(format_days(row[f"battery_days_{name}"]) for name in names)]
        for row in run.read_json("device_day") or []
        if row.get("battery_days_idle")
    ]
    return Grid(["", "without training", "median device", "worst hundredth"], rows)


def monthly_data(run: RunFiles) -> Grid:
    tiers = [row for row in run.read_json("device_day") or [] if "month_bytes_median" in row]
    has_caps = any(row["month_bytes_cap"] for row in tiers)
    names = ("median", "worst", "cap") if has_caps else ("median", "worst")
    rows = [
        [row["tier"], *(format_quantity(row[f"month_bytes_{name}"], BYTE_UNITS) for name in names)]
        + [percent(row["over_cap_share"])] * has_caps
        for row in tiers
    ]
    return Grid(["", "median device", "worst hundredth", *["cap", "held back"] * has_caps], rows)


def bill_items(run: RunFiles) -> Grid:
    cost = bill(run)
    labels = {"cdn": "The CDN", "connections": "Connection time"}
    attempts, refused = cost["items"].values()
    sums = {labels.get(item, item.capitalize()): (attempts[item], refused[item]) for item in attempts}
    if sums:
        sums["All"] = (cost["attempts"], cost["turned_away"])
    rows = [[label, *map(money, (*pair, sum(pair)))] for label, pair in sums.items()]
    return Grid(["", "attempts", "turned away", "together"], rows)
