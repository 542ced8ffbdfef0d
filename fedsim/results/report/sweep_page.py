"""A sweep's results: one table, and one page that opens offline.

A user's text stays text, in the page and in a spreadsheet that opens the table.
"""

from base64 import b64encode
from io import BytesIO
from pathlib import Path

from jinja2 import Environment, PackageLoader

from fedsim.results.analysis.comparison import SWEEP_ORDER, ComparisonTable
from fedsim.results.folder import write_atomically
from fedsim.results.report.comparison_plot import plot_comparison
from fedsim.text import as_cell


def write_sweep_results(folder: Path, comparison: ComparisonTable, remarks: dict[str, str]) -> None:
    """`remarks` says what went wrong, by run."""
    table = comparison.table.map(lambda cell: as_cell(cell) if isinstance(cell, str) else cell)
    write_atomically(folder / "comparison.csv", table.rename(columns=as_cell).to_csv(index=False).encode())
    figure = BytesIO()
    plot_comparison(comparison).savefig(figure, format="svg")
    template = Environment(loader=PackageLoader("fedsim.results.report"), autoescape=True).get_template(
        "sweep.html"
    )
    page = template.render(
        name=folder.resolve().name,
        table=comparison._repr_html_(),
        figure=b64encode(figure.getvalue()).decode(),
        remarks=remarks,
    )
    write_atomically(folder / "comparison.html", page.encode())
    names = "".join(f"{Path(run).name}\n" for run in comparison.runs.run)
    write_atomically(folder / SWEEP_ORDER, names.encode())
