"""`plan.html`: one page that opens offline. A user's text stays text."""

from base64 import b64encode
from io import BytesIO
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from fedsim.results.analysis.advice import flags
from fedsim.results.folder import write_atomically
from fedsim.results.quantities import BYTE_UNITS, TIME_UNITS, percent, unit_for
from fedsim.results.report.plan_words import Summary, plan_in_words, range_rows, said
from fedsim.results.report.style import BLUE, GREY, INK, RED, Plot, styled


def _picture(axes: Axes, limit: float) -> str:
    """`limit` is in the time axis's unit, and 0 where none is to be drawn."""
    if limit:
        axes.axvline(limit, color=RED, linestyle="--", label="the limit")
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3)
    axes.grid()
    content = BytesIO()
    axes.figure.savefig(content, format="svg")  # type: ignore[union-attr]
    return b64encode(content.getvalue()).decode()


def _axes() -> Axes:
    return Plot(figsize=(5.6, 3), layout="constrained").subplots()


def _finished_by(summary: Summary, seconds: np.ndarray) -> str | None:
    ends = np.sort(seconds[np.isfinite(seconds)])
    if not len(ends):
        return None
    unit, size = unit_for(float(np.median(ends)), TIME_UNITS)
    axes = _axes()
    axes.step(np.r_[ends[0], ends] / size, np.arange(len(ends) + 1) / len(seconds), where="post", color=BLUE)
    axes.set(xlabel=f"time ({unit})", ylabel="samples that have finished", xlim=(0, None), ylim=(0, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    limit = summary["within_seconds"] or 0
    limit *= limit < 3 * ends[-1]  # a far one would squeeze the curve
    axes.set_xlim(0, 1.05 * max(ends[-1], limit) / size)
    return _picture(axes, limit / size)


def _front(summary: Summary) -> str | None:
    expense = summary["expense"]
    points = sorted(
        (each["virtual_seconds"]["p90"], each[expense]["p50"], rank, each["on_front"])
        for rank, each in enumerate(summary["choices"], 1)
        if each["virtual_seconds"]["p90"] is not None
    )
    if len(points) < 2:
        return None
    seconds, spent, ranks, on_front = map(np.array, zip(*points, strict=True))
    unit, size = unit_for(float(np.median(seconds)), TIME_UNITS)
    name, scale = ("", 1.0) if expense == "cost" else unit_for(float(np.median(spent)), BYTE_UNITS)
    times = seconds / size
    spent = spent / scale
    axes = _axes()
    axes.plot(times[on_front], spent[on_front], "o-", drawstyle="steps-post", color=BLUE, label="the front")
    if not on_front.all():
        axes.plot(times[~on_front], spent[~on_front], "o", color=GREY, label="beaten on both")
    for time, amount, rank in zip(times, spent, ranks, strict=True):
        if len(points) <= 20 or rank <= 5:
            axes.annotate(str(rank), (time, amount), (4, 4), textcoords="offset points", color=INK)
    axes.set_xlabel(f"time that nine samples of ten meet ({unit})")
    axes.set_ylabel("median cost" if expense == "cost" else f"median traffic ({name})")
    axes.set_ylim(0, 1.15 * spent.max() or 1)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    return _picture(axes, (summary["within_seconds"] or 0) / size)


def write_plan_page(folder: Path, summary: Summary, seconds: np.ndarray) -> None:
    """`seconds` are the best setting's, for each sample."""
    environment = Environment(loader=PackageLoader("fedsim.results.report"), autoescape=True)
    with styled():
        page = environment.get_template("plan.html").render(
            name=folder.resolve().name,
            plan=summary,
            sentences=plan_in_words(summary),
            ranges=range_rows(summary),
            drivers=[row for row in summary["drivers"] if max(row["time_share"], row["cost_share"]) >= 0.005],
            finished_by=_finished_by(summary, seconds),
            front=_front(summary),
            flags=flags,
            said=said,
            percent=percent,
        )
    write_atomically(folder / "plan.html", page.encode())
