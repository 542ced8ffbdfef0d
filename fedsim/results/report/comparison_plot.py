"""A comparison as a figure as wide as a paper's page.

A setting that did not reach the target gets words in place of a point.
"""

import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from fedsim.errors import InputError, suggest
from fedsim.results.analysis.comparison import COSTS, SPREADS, ComparisonTable, shortfall, spread_of
from fedsim.results.quantities import unit_for
from fedsim.results.report.style import BLUE, GREEN, GREY, INK, ORANGE, PINK, RED, SKY, Plot, shorten, styled

_COLOURS = (BLUE, ORANGE, GREEN, RED, SKY, PINK, INK, GREY)
_DASHES = ("-", "--", "-.", ":")
_MARKERS = "os^Dv<>P"
_ENDING = "A curve ends with its shortest seed"
AGAINST = ("hours", "seconds", "bytes", "joules", "rounds")


def _unit(comparison: ComparisonTable, cost: str) -> tuple[str, float]:
    """An axis's title, and the size of its unit."""
    spent = comparison.table[cost].dropna().tolist() or [each[cost].max() for each in comparison.progress]
    title, units = COSTS[cost]
    unit, size = unit_for(np.nan_to_num(spent).max(), units)
    return f"{title} ({unit})", size


def _labels(comparison: ComparisonTable) -> list[str]:
    rows = comparison.table.iterrows()
    return [shorten(", ".join(row[key] for key in comparison.keys), 36) for _, row in rows]


def _score_title(score: str) -> str:
    return "accuracy (%)" if score == "accuracy" else shorten(score, 40)


def _curves(axes: Axes, comparison: ComparisonTable, cost: str, title: str, size: float) -> dict[int, Line2D]:
    """The mean over seeds as far as all of them went, in the band of its spread. Returns them by setting."""
    score = comparison.score
    scale = 100 if score == "accuracy" else 1
    curves = [each.dropna(subset=[score, cost]) for each in comparison.progress]
    lines = {}
    for setting, group in comparison.runs.drop_duplicates(["setting", "seed"]).groupby("setting"):
        seeds = [curves[row] for row in group.index if len(curves[row])]
        if not seeds:
            continue
        first = max(each[cost].min() for each in seeds)
        last = min(each[cost].max() for each in seeds)
        grid = np.unique(np.concatenate([each[cost] for each in seeds]))
        grid = grid[(first <= grid) & (grid <= last)]
        scores = scale * np.array([np.interp(grid, each[cost], each[score]) for each in seeds])
        mean = scores.mean(0)
        half = np.nan_to_num(spread_of(scores, comparison.spread))
        colour = _COLOURS[setting]
        band = np.clip([mean - half, mean + half], *((0, 100) if score == "accuracy" else (-np.inf, np.inf)))
        axes.fill_between(grid / size, *band, color=colour, alpha=0.2, linewidth=0)
        [lines[setting]] = axes.plot(
            grid / size,
            mean,
            color=colour,
            linestyle=_DASHES[setting % 4],
            linewidth=1.3,
            marker=_MARKERS[setting],
            markersize=4,
            markevery=slice(-1, None),
        )
    if comparison.target is not None:
        axes.axhline(scale * comparison.target, color=GREY, linewidth=0.7)
    axes.set(xlabel=title, xlim=(0, None))
    axes.grid()
    return lines


def _costs(axes: Axes, comparison: ComparisonTable, cost: str) -> None:
    table = comparison.table
    title, size = _unit(comparison, cost)
    for place, row in table.iterrows():
        style = place if len(table) <= len(_COLOURS) else 0
        if words := shortfall(row):
            axes.text(0.04, place, words, transform=axes.get_yaxis_transform(), va="center", size=8)
        else:
            mean = row[cost] / size
            half = np.nan_to_num(row[f"{cost}_{comparison.spread}"]) / size
            axes.errorbar(mean, place, xerr=half, fmt=_MARKERS[style], color=_COLOURS[style], capsize=2)
    axes.set(xlabel=title, xlim=(0, 1.05 * axes.get_xlim()[1]), ylim=(len(table) - 0.4, -0.6))
    axes.grid(axis="x")


def plot_curves(comparison: ComparisonTable, against: str) -> Plot:
    """One panel, as wide as a paper's column."""
    if against not in AGAINST:
        raise InputError(f"cannot plot against {against!r}; {suggest(against, AGAINST)}")
    if comparison.score is None or (against == "joules" and "joules" not in comparison.costs):
        raise InputError(f"these runs have no {'joules' if comparison.score else 'scores'} to plot")
    if len(comparison.table) > len(_COLOURS):
        raise InputError(f"one panel shows at most {len(_COLOURS)} settings, not {len(comparison.table)}")
    fixed = {"hours": ("seconds", "time (h)", 3600), "rounds": ("round", "rounds", 1)}
    cost, title, size = fixed[against] if against in fixed else (against, *_unit(comparison, against))
    with styled():
        figure = Plot(figsize=(3.6, 2.9), layout="constrained")
        axes = figure.subplots()
        lines = _curves(axes, comparison, cost, title, size)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=against == "rounds"))
        axes.set_ylabel(_score_title(comparison.score))
        if comparison.keys:
            labels = _labels(comparison)
            axes.legend(list(lines.values()), [labels[setting] for setting in lines])
        if comparison.table.seeds.max() > 1:
            ending = "" if against == "rounds" else f"\n{_ENDING}."
            figure.supxlabel(f"Bands are {SPREADS[comparison.spread]} over seeds.{ending}", size=8)
    return figure


def plot_comparison(comparison: ComparisonTable) -> Plot:
    table = comparison.table
    costs = [name for name in comparison.costs if name in COSTS]
    has_curves = comparison.score is not None and len(table) <= len(_COLOURS)
    heights = [2.2] * has_curves + [0.5 + 0.22 * len(table)]
    with styled():
        figure = Plot(figsize=(7.2, sum(heights) + 0.9), layout="constrained")
        grid = figure.subplots(len(heights), len(costs), squeeze=False, sharey="row", height_ratios=heights)
        for column, cost in zip(grid.T, costs, strict=True):
            _costs(column[-1], comparison, cost)
            if has_curves:
                _curves(column[0], comparison, cost, *_unit(comparison, cost))
        for axes in grid.flat:
            axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        if has_curves:
            grid[0, 0].set_ylabel(_score_title(str(comparison.score)))
        grid[-1, 0].set_yticks(range(len(table)), _labels(comparison))
        by = f", by {', '.join(comparison.keys)}" if comparison.keys else ""
        marks = "Bands and bars" if has_curves else "Bars"
        bars = f". {marks} are {SPREADS[comparison.spread]} over seeds" if table.seeds.max() > 1 else ""
        bars += f". {_ENDING}" if bars and has_curves else ""
        figure.supxlabel(textwrap.fill(f"Cost to reach {comparison.goal}{by}{bars}.", 105), size=9)
    return figure
