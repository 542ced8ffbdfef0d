"""The report: one page that opens offline, and runs no script.

It is made from the run folder alone, and a user's text is always escaped.
"""

import io
import math
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from fedsim.results.analysis.advice import flags, ranking_caveats, recommended
from fedsim.results.analysis.answer import answer
from fedsim.results.analysis.bill import bill
from fedsim.results.analysis.devices.answer import device_answer
from fedsim.results.analysis.traffic import traffic
from fedsim.results.folder import write_atomically
from fedsim.results.quantities import BYTE_UNITS, TIME_UNITS, format_quantity, number, percent
from fedsim.results.report import cost_tables, tables
from fedsim.results.report.plots import available_plots, draw
from fedsim.results.report.ranking import ranked_changes
from fedsim.results.report.time_bars import time_bars
from fedsim.results.run_files import RunFiles

MOST_METRIC_PLOTS = 6


def _pictures(run: RunFiles) -> dict[str, Markup]:
    """Matplotlib escapes the text in them."""
    drawings = available_plots(run)
    metrics = [name for name in drawings if name.startswith("metric.") and name != "metric.train_loss"]
    left_out = {"what_if", "critical_path", "metric.train_loss", *metrics[MOST_METRIC_PLOTS:]}
    pictures = {}
    for name in (name for name in drawings if name not in left_out):
        file = io.StringIO()
        draw(run, drawings[name]).savefig(
            file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
        pictures[name] = Markup("<svg" + file.getvalue().partition("<svg")[2])
    return pictures


def _at_current_prices(ranking: dict[str, Any] | None, run: RunFiles) -> dict[str, Any] | None:
    """Without its costs, if they were worked out at other prices than the page's."""
    if not ranking or math.isclose(ranking.get("cost") or 0, bill(run)["total"]):
        return ranking
    return ranking | {"cost": None, "changes": [row | {"cost": None} for row in ranking["changes"]]}


def write_page(run: RunFiles) -> Path:
    """From the run folder alone."""
    environment = Environment(
        loader=PackageLoader("fedsim.results.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "number": number,
        "percent": percent,
        "time": lambda seconds: format_quantity(seconds, TIME_UNITS),
        "bytes": lambda count: format_quantity(count, BYTE_UNITS),
    }
    ranking = _at_current_prices(run.read_json("whatif"), run)
    page = environment.get_template("report.html").render(
        run=run,
        summary=run.summary,
        scenario=run.scenario,
        traffic=traffic(run),
        answer=answer(run),
        device_answer=device_answer(run),
        flags=list(map(flags, recommended(run))),
        time_bars=time_bars(run),
        pictures=_pictures(run),
        tables=tables,
        costs=cost_tables,
        ranking=ranked_changes(ranking) if ranking else None,
        caveats=ranking_caveats(ranking) if ranking else [],
        versions=run.read_json("versions") or {},
    )
    write_atomically(run.folder / "report.html", page.encode())
    return run.folder / "report.html"
