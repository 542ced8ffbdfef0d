"""What training costs a battery and a data plan. Each sentence names the tier that fares worst."""

from typing import Any

from fedsim.clock import DAY, SECOND
from fedsim.results.quantities import BYTE_UNITS, format_quantity, number, percent
from fedsim.results.run_files import RunFiles

_YEAR = 365.25


def format_days(days: float) -> str:
    return f"{days / _YEAR:.1f} years" if days >= 2 * _YEAR else f"{number(days)} days"


def _check_ins(row: dict[str, Any]) -> list[str]:
    """Only where they are the larger part of a loss that matters."""
    refusals = row["joules_turned_away"]
    if refusals <= row["joules_attempts"] or row["battery_days_median"] > 0.95 * row["battery_days_idle"]:
        return []
    share = percent(refusals / (refusals + row["joules_attempts"]))
    return [f"Check-ins that are turned away take {share} of its energy for training, so make them rarer."]


def _battery(rows: list[dict[str, Any]]) -> list[str]:
    sentences = []
    if lasting := [row for row in rows if row.get("battery_days_idle")]:
        row = min(lasting, key=lambda row: row["battery_days_median"] / row["battery_days_idle"])
        idle, median, worst = (
            format_days(row[f"battery_days_{name}"]) for name in ("idle", "median", "worst")
        )
        sentences.append(
            f"At this pace a median battery of “{row['tier']}” lasts {median} instead of {idle}, "
            f"and the worst hundredth {worst}."
        )
        sentences += _check_ins(row)
    if flat := [f"{percent(row['flat_share'])} of “{row['tier']}”" for row in rows if row.get("flat_share")]:
        sentences.append(f"By the end, {' and '.join(flat[:3])} had too little battery for another attempt.")
    return sentences


def _data(rows: list[dict[str, Any]]) -> list[str]:
    if not (capped := [row for row in rows if row.get("month_bytes_cap")]):
        return []
    row = max(
        capped, key=lambda row: (row["over_cap_share"], row["month_bytes_median"] / row["month_bytes_cap"])
    )
    used, cap = (format_quantity(row[f"month_bytes_{name}"], BYTE_UNITS) for name in ("median", "cap"))
    held = (
        f"holds back {percent(row['over_cap_share'])} of them" if row["over_cap_share"] else "holds none back"
    )
    return [f"A median device of “{row['tier']}” uses {used} a month, and the cap of {cap} {held}."]


def device_answer(run: RunFiles) -> list[str]:
    """Empty unless the profile gives an `idle_power` or a `data_cap`."""
    rows = run.read_json("device_day") or []
    sentences = _battery(rows) + _data(rows)
    if sentences and run.summary["virtual_seconds"] < DAY / SECOND:
        sentences.append("A run of under a day may not show how unevenly devices are used.")
    return sentences
