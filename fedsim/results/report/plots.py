"""The report's plots. Each is small enough to read on a phone.

A plot is offered only if the run's files have something to show in it, and its size does not grow with the
run.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

from fedsim.errors import InputError, suggest
from fedsim.results.analysis.advice import is_sensitivity
from fedsim.results.analysis.bias import STAGES, group_name, group_table
from fedsim.results.analysis.critical_path import LOST
from fedsim.results.analysis.participation import participations
from fedsim.results.analysis.traffic import traffic
from fedsim.results.quantities import RATE_UNITS, TIME_UNITS, format_quantity, number, percent, unit_for
from fedsim.results.report.style import BLUE, GREEN, GREY, INK, ORANGE, PALE, RED, SKY, Plot, shorten, styled
from fedsim.results.report.time_bars import time_bars
from fedsim.results.run_files import RunFiles

WIDTH = 4.7
MOST_POINTS = 400
MOST_BARS = 12
MOST_DOTS = 25
TIMELINE_ROWS = 40
_STAGE_STYLES = ((PALE, "s"), (SKY, "^"), (BLUE, "o"), (INK, "x"))


def _axes(figure: Plot, height: float = 2.7, left: float = 0.7, top: float = 0.34) -> Axes:
    """Margins are fixed, in inches: fitting them would draw each plot twice."""
    figure.set_size_inches(WIDTH, height)
    axes = figure.add_axes((left / WIDTH, 0.48 / height, 1 - (left + 0.2) / WIDTH, 1 - (0.48 + top) / height))
    axes.xaxis.set_label_coords(0.5, -0.27 / (height - 0.48 - top))
    axes.yaxis.set_label_coords(-(left - 0.22) / (WIDTH - left - 0.2), 0.5)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(FuncFormatter(lambda value, _: _tick(value)))
    return axes


def _tick(value: float) -> str:
    for suffix, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(value) >= size * (10 if suffix == "k" else 1):
            return f"{value / size:.6g}{suffix}"
    return f"{value:.6g}"


def _legend(axes: Axes) -> None:
    axes.figure.legend(loc="upper right", ncols=4, borderaxespad=0.1)


def _time_axis(axes: Axes, run: RunFiles) -> float:
    seconds = traffic(run).seconds
    unit, size = unit_for(seconds, TIME_UNITS)
    axes.set(xlabel=f"{run.clock} ({unit})", xlim=(0, 1.01 * seconds / size))
    axes.grid(axis="y")
    return size


def _line(axes: Axes, across: pd.Series, up: pd.Series) -> None:
    rows = np.unique(np.linspace(0, len(up) - 1, MOST_POINTS).astype(int))
    axes.plot(across.iloc[rows], up.iloc[rows], color=BLUE, marker="." if len(up) <= 60 else "")


def _critical_path(figure: Plot, run: RunFiles) -> None:
    bars = time_bars(run)
    axes = _axes(figure, 0.8 + 0.26 * len(bars), left=1.95, top=0.05)
    shares = [100 * bar.share for bar in bars]
    drawn = axes.barh(range(len(bars)), shares, color=[bar.colour for bar in bars])
    axes.bar_label(drawn, [f"{percent(bar.share)}, {bar.time}" for bar in bars], padding=3, size=9)
    axes.set_yticks(range(len(bars)), [bar.label for bar in bars])
    axes.set(
        xlabel=f"share of {run.clock} (%)", xlim=(0, 1.5 * max([*shares, 1])), ylim=(len(bars) - 0.4, -0.6)
    )
    axes.set_xticks([tick for tick in axes.get_xticks() if tick <= min(100, axes.get_xlim()[1])])


def _what_if(figure: Plot, run: RunFiles) -> None:
    rows = [row for row in run.read_json("whatif")["changes"] if row["saved"] is not None]
    rows.sort(key=is_sensitivity)
    axes = _axes(figure, 1.1 + 0.26 * len(rows), left=2.65)
    for label, colour, sensitivity in (("you control it", BLUE, False), ("the fleet does", PALE, True)):
        if places := [place for place, row in enumerate(rows) if is_sensitivity(row) == sensitivity]:
            saved = [100 * rows[place]["saved"] for place in places]
            intervals = [100 * (rows[place].get("saved_interval") or 0) for place in places]
            axes.barh(places, saved, xerr=intervals, color=colour, ecolor=INK, label=label)
    axes.set_yticks(range(len(rows)), [row["change"] + " ‡" * row["alters_learning"] for row in rows])
    axes.set(xlabel="time per round saved (%)", ylim=(len(rows) - 0.4, -0.6))
    axes.grid(axis="x")
    _legend(axes)


def _progress(figure: Plot, run: RunFiles) -> None:
    axes = _axes(figure, top=0.1)
    rounds = run.rounds
    score = next(name for name in ("accuracy", "loss", "round") if rounds[name].notna().any())
    rounds = rounds.dropna(subset=score)
    _line(
        axes,
        rounds.virtual_seconds / _time_axis(axes, run),
        rounds[score] * (100 if score == "accuracy" else 1),
    )
    titles = {"accuracy": f"{run.scored_on} accuracy (%)", "loss": f"{run.scored_on} loss", "round": "rounds"}
    axes.set_ylabel(titles[score])
    if score == "round":
        axes.set_ylim(0)
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))


def _metric(figure: Plot, run: RunFiles, name: str) -> None:
    axes = _axes(figure, 2.2, left=0.8, top=0.1)
    rows = run.metrics[run.metrics.metric == name]
    _line(axes, rows["round"], rows.value)
    axes.set(xlabel="round", ylabel=shorten(name.replace("_", " "), 24))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(axis="y")


def _coarse(run: RunFiles, column: str, how: str) -> tuple[np.ndarray, np.ndarray]:
    """The edges and values of few enough steps to draw."""
    load = traffic(run).load[column]
    steps = load.groupby(np.arange(len(load)) * 200 // max(len(load), 200))
    return np.r_[load.index[steps.cumcount() == 0], traffic(run).seconds], steps.agg(how).to_numpy()


def _load(axes: Axes, run: RunFiles, mean: str, peak: str, scale: float = 1) -> None:
    size = _time_axis(axes, run)
    edges, peaks = _coarse(run, peak, "max")
    means = _coarse(run, mean, "mean")[1]
    if not np.allclose(peaks, means):
        axes.stairs(peaks / scale, edges / size, fill=True, color=PALE, label="peak")
    axes.stairs(means / scale, edges / size, fill=True, color=BLUE, label="mean")


def _link(figure: Plot, run: RunFiles, name: str) -> None:
    axes = _axes(figure, 2.4)
    capacity = traffic(run).capacity(name)
    unit, scale = unit_for(capacity or traffic(run).load[f"peak_{name}"].max(), RATE_UNITS)
    _load(axes, run, name, f"peak_{name}", scale)
    if capacity:
        axes.axhline(capacity / scale, color=RED, linestyle="--", linewidth=1, label="capacity")
    axes.set(ylabel=f"{name} ({unit})", ylim=(0, None))
    _legend(axes)


def _broker(figure: Plot, run: RunFiles, mean: str, peak: str, label: str) -> None:
    axes = _axes(figure, 2.4)
    _load(axes, run, mean, peak)
    axes.set(ylabel=label, ylim=(0, None))
    _legend(axes)


def _turned_away(figure: Plot, run: RunFiles) -> None:
    axes = _axes(figure, 2.4)
    rows = run.turned_away
    edges = np.r_[rows.start, rows.end.iloc[-1]] / _time_axis(axes, run)
    seconds = rows.end - rows.start
    peak = (rows.check_ins / seconds).max()
    unit, size = ("a second", 1) if peak >= 1 else ("a minute", 60) if peak >= 1 / 60 else ("an hour", 3600)
    if rows.check_ins.sum() > rows.refused.sum():
        axes.stairs(rows.check_ins / seconds * size, edges, fill=True, color=SKY, label="counted in bulk")
    if rows.refused.any():
        axes.stairs(rows.refused / seconds * size, edges, fill=True, color=BLUE, label="simulated")
    axes.set(ylabel=f"check-ins {unit}", ylim=(0, None))
    _legend(axes)


def _available(figure: Plot, run: RunFiles) -> None:
    axes = _axes(figure, 2.4, top=0.1)
    shares = 100 * np.array(run.read_json("shares")["available"], float)
    edges = np.linspace(0, traffic(run).seconds / _time_axis(axes, run), len(shares) + 1)
    axes.stairs(shares, edges, fill=True, color=SKY)
    axes.set(ylabel="devices available (%)", ylim=(0, None))


def _timeline_sample(run: RunFiles) -> tuple[pd.DataFrame, float]:
    """Attempts that were admitted around the middle of the run, and when that stretch began."""
    attempts = run.sampled_attempts.sort_values("admitted")
    middle = attempts.admitted.iloc[len(attempts) // 2]
    if run.scenario.server.mode == "sync":
        closed = np.r_[0, run.closings.closed, np.inf]
        place = np.searchsorted(closed, middle, side="right")
        start = closed[max(place - 2, 0)]
        stop = closed[min(place + 1, len(closed) - 1)]
    else:
        length = (attempts.ended - attempts.admitted).median()
        start = middle - length
        stop = middle + length
    attempts = attempts[attempts.admitted.between(start, stop)]
    chosen = attempts.sample(min(len(attempts), TIMELINE_ROWS), random_state=0).sort_values("admitted")
    return chosen, chosen.admitted.min()


def _timeline(figure: Plot, run: RunFiles) -> None:
    axes = _axes(figure, 3.4, top=0.5)
    each, start = _timeline_sample(run)
    span = max(each.ended.quantile(0.9), each.admitted.max()) - start
    unit, size = unit_for(span, TIME_UNITS)
    admitted = each.admitted
    ended = each.ended
    downloaded = np.fmin(each.downloaded, ended)
    trained = np.fmin(each.trained, ended)
    fetching = np.fmin(admitted + each.round_trips_down.fillna(0), downloaded)
    sending = np.fmin(trained + each.round_trips_up.fillna(0), ended)
    phases = [
        ("round trips", PALE, admitted, ended),
        ("download", BLUE, fetching, downloaded),
        ("compute", GREEN, downloaded, trained),
        ("upload", ORANGE, sending, ended),
    ]
    if run.deployed and each.trained.isna().all():
        phases = [("attempt", SKY, admitted, ended)]
    rows = np.arange(len(each))
    for label, colour, first, last in phases:
        axes.hlines(rows, (first - start) / size, (last - start) / size, colour, linewidth=3, label=label)
    lost = each.outcome.isin(LOST)
    for label, marker, chosen in (
        ("lost", "x", lost),
        ("not used", "o", ~lost & (each.outcome != "aggregated")),
    ):
        ends = (ended[chosen] - start) / size
        axes.plot(ends, rows[chosen], marker, color=INK, markersize=4, fillstyle="none", label=label)
    closed = run.closings.closed[run.closings.closed.between(start, start + 1.1 * span)]
    if len(closed) <= 12:
        axes.vlines((closed - start) / size, -1, len(rows), GREY, ":", linewidth=1, label="round closes")
    axes.set(
        xlabel=f"{run.clock} since {format_quantity(start, TIME_UNITS)} ({unit})",
        ylabel="attempts",
        yticks=[],
    )
    axes.set(xlim=(0, 1.1 * span / size or 1), ylim=(len(rows), -1))
    _legend(axes)


def _commonest(run: RunFiles, grouping: str, count: int) -> tuple[pd.DataFrame, list[str]]:
    groups = group_table(run)
    groups = groups[groups.grouping == grouping]
    groups = groups.loc[groups.population.fillna(groups.admitted).nlargest(count).index.sort_values()]
    return groups, [group_name(grouping, name) for name in groups.group]


def _share_bars(figure: Plot, run: RunFiles, grouping: str) -> None:
    groups, names = _commonest(run, grouping, MOST_BARS)
    names = [shorten(name, 18) for name in names]
    axes = _axes(figure, 0.9 + 0.4 * len(names), left=0.25 + 0.075 * max(map(len, names)))
    places = np.arange(len(names))
    for offset, (stage, (colour, _)) in enumerate(zip(STAGES, _STAGE_STYLES, strict=True)):
        if groups[stage].notna().any():
            axes.barh(places + 0.2 * offset - 0.3, 100 * groups[stage], 0.19, color=colour, label=stage)
    axes.set_yticks(places, names)
    axes.set(xlabel="share (%)", ylim=(len(names) - 0.5, -0.5))
    axes.grid(axis="x")
    _legend(axes)


def _share_dots(figure: Plot, run: RunFiles, grouping: str) -> None:
    axes = _axes(figure)
    groups, names = _commonest(run, grouping, MOST_DOTS)
    places = np.arange(len(names))
    for offset, (stage, (colour, marker)) in enumerate(zip(STAGES, _STAGE_STYLES, strict=True)):
        axes.plot(places, 100 * groups[stage], marker, color=colour, markersize=8 - offset, label=stage)
    every = -(-len(names) * min(max(map(len, names)) + 1, 9) // 50)
    axes.set_xticks(places[::every], [shorten(name, 50 * every // len(names) - 1) for name in names[::every]])
    axes.set(xlabel=grouping.replace("_", " "), ylabel="share (%)", xlim=(-0.6, len(names) - 0.4))
    axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
    axes.grid(axis="y")
    _legend(axes)


def _participation(figure: Plot, run: RunFiles) -> None:
    axes = _axes(figure, 2.4, top=0.2)
    histogram = run.cached(participations)
    width = -(-(len(histogram) - 1) // (7 if len(histogram) < 100 else 5))
    firsts = np.r_[0, np.arange(1, len(histogram), width)]
    counts = np.add.reduceat(histogram, firsts)
    names = [f"{first}–{first + width - 1}" if first and width > 1 else str(first) for first in firsts]
    bars = axes.bar(range(len(counts)), counts, color=[PALE] + [BLUE] * (len(counts) - 1))
    axes.bar_label(
        bars, [_tick(float(f"{count:.3g}")) if count > 9999 else number(count) for count in counts], size=9
    )
    axes.set_xticks(range(len(counts)), names, size=9 if len(names[-1]) <= 7 else 7)
    axes.set(xlabel="attempts by one device", ylabel="devices")
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))


def available_plots(run: RunFiles) -> dict[str, Callable[[Plot, RunFiles], None]]:
    """Those that have something to show."""
    plots: dict[str, Callable[[Plot, RunFiles], None]] = {"critical_path": _critical_path}
    if len(run.what_if) and run.what_if.saved.notna().any():
        plots["what_if"] = _what_if
    if run.summary["rounds"]:
        plots["progress"] = _progress
    if min((run.read_json("shares") or {}).get("available", [1])) < 1:
        plots["available"] = _available
    if run.summary["attempts"]:
        plots |= {name: partial(_link, name=name) for name in ("ingress", "egress")}
        if traffic(run).load.cdn.any():
            plots["cdn"] = partial(_link, name="cdn")
        plots["connections"] = partial(
            _broker, mean="connections", peak="most_connections", label="connections"
        )
        plots["messages"] = partial(_broker, mean="messages", peak="messages", label="messages a second")
        plots["timeline"] = _timeline
        if not run.deployed:
            plots["participation"] = _participation
    if len(run.turned_away) and run.summary["turned_away"]["check_ins"]:
        plots["turned_away"] = _turned_away
    sizes = group_table(run).dropna(subset=list(STAGES), how="all").groupby("grouping", sort=False).size()
    for name in sizes.index[sizes > 1]:
        plots[name] = partial(_share_dots if name in ("time_zone", "label") else _share_bars, grouping=name)
    varying = run.metrics.groupby("metric", sort=False).value.nunique() > 1
    return plots | {f"metric.{name}": partial(_metric, name=name) for name in varying.index[varying]}


def draw(run: RunFiles, drawing: Callable[[Plot, RunFiles], None]) -> Plot:
    with styled():
        figure = Plot()
        drawing(figure, run)
    return figure


def plot(run: RunFiles, name: str) -> Plot:
    plots = available_plots(run)
    if name not in plots:
        raise InputError(f"this run has no plot {name!r}; {suggest(name, plots)}")
    return draw(run, plots[name])
