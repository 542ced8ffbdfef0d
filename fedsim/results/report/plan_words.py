"""A plan's summary in sentences and in rows, for the terminal and for the page."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from fedsim.results.analysis.answer import CAUSES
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
from fedsim.text import counted

Summary = dict[str, Any]
ENOUGH_SAMPLES = 16
_SHOWN: dict[str, tuple[str, Callable[[float], str]]] = {
    "virtual_seconds": ("Time", partial(format_quantity, units=TIME_UNITS)),
    "cost": ("Cost", money),
    "rounds": ("Rounds", lambda count: f"{count:,.0f}"),
    "bytes": ("Traffic", partial(format_quantity, units=BYTE_UNITS)),
    "peak_egress": ("Peak rate from the server", partial(format_quantity, units=RATE_UNITS)),
    "peak_ingress": ("Peak rate to the server", partial(format_quantity, units=RATE_UNITS)),
    "peak_connections": ("Peak connections", lambda count: f"{count:,.0f}"),
    "peak_check_ins": ("Peak check-ins a second", number),
    "device_bytes_per_day": ("A device's mean data in a day", partial(format_quantity, units=BYTE_UNITS)),
    "device_joules_per_day": (
        "A device's mean energy in a day",
        partial(format_quantity, units=ENERGY_UNITS),
    ),
}


def said(figures: Summary, name: str, rank: str) -> str:
    value = figures[name][rank]
    if value is None:
        return "no end" if name == "virtual_seconds" else "–"
    return _SHOWN[name][1](value)


def range_rows(summary: Summary) -> list[list[str]]:
    hidden = ["cost"] * (summary["expense"] != "cost")
    return [
        [title, *(said(summary, name, rank) for rank in ("p10", "p50", "p90"))]
        for name, (title, _) in _SHOWN.items()
        if name not in hidden and summary[name]["p10"] is not None
    ]


def _range(summary: Summary) -> str:
    if summary["virtual_seconds"]["p50"] is None:
        return "In half of the samples or more, the run never finishes."
    what = f"Reaching {summary['goal']}" if summary["goal"] else "The run"
    names = ("virtual_seconds", "cost") if summary["expense"] == "cost" else ("virtual_seconds",)
    middles = " and costs about ".join(said(summary, name, "p50") for name in names)
    ends = " and costs ".join(
        f"{said(summary, name, 'p10')} to {said(summary, name, 'p90')}" for name in names
    )
    return f"{what} takes about {middles}. In eight samples of ten it takes {ends}."


def _verdict(summary: Summary) -> Iterator[str]:
    best, *others = summary["choices"]
    setting = " and ".join(assignment.replace("=", " = ", 1) for assignment in best["set"])
    if summary["within_seconds"] is None:
        if others:
            yield f"The fastest of {len(others) + 1} settings has {setting}."
        return
    limit = format_quantity(summary["within_seconds"], TIME_UNITS)
    share = f"{percent(best['in_time'])} of the samples"
    if best["meets"]:
        least = "is the cheapest" if summary["expense"] == "cost" else "has the least traffic"
        yield (
            f"Of the settings that end within {limit} in nine samples of ten, the one with {setting} {least}."
            if others
            else f"The run ends within {limit} in {share}."
        )
        return
    yield (
        f"No setting ends within {limit} in nine samples of ten. "
        f"The fastest has {setting}, and does in {share}."
        if others
        else f"The run ends within {limit} in only {share}."
    )
    if best["bottleneck"]:
        yield f"In the slowest samples, most of the time goes on {CAUSES[best['bottleneck']]}."


def _drivers(summary: Summary) -> Iterator[str]:
    for label in ("time", "cost"):
        first = max(summary["drivers"], key=lambda row: row[f"{label}_share"], default=None)
        if first and (share := first[f"{label}_share"]):
            advice = ", so measure it first" if label == "time" else ""
            yield f"{percent(share)} of the spread in {label} comes from {first['name']}{advice}."
        elif label == "time" and first:
            yield f"In {counted(summary['samples'], 'sample')}, no single input stands out in the time."


def plan_in_words(summary: Summary) -> list[str]:
    best = summary["choices"][0]
    sentences = [*_verdict(summary), _range(summary), *_drivers(summary)]
    if best["unfinished"]:
        sentences.append(
            f"{best['unfinished']} of {summary['samples']} samples never finish. In one of them "
            f"{best['unfinished_because']}."
        )
    if best["alters_learning"]:
        sentences.append(
            "This setting may change the rounds that learning needs, and no training run covers it."
        )
    if summary["samples"] < ENOUGH_SAMPLES:
        sentences.append(
            f"With only {summary['samples']} samples, the ranges and the chances are rough. "
            f"Take {ENOUGH_SAMPLES} or more before you rely on them."
        )
    return sentences
