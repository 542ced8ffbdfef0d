"""What several commands print: warnings, wrapped sentences and a run's closing summary.

Text from a user's files is made printable first, so it cannot steer the terminal.
"""

import shutil
import sys
import textwrap
from typing import TYPE_CHECKING

from fedsim.text import printable

if TYPE_CHECKING:
    from fedsim.results.saved_run import Run
    from fedsim.scenario.scenario import Scenario


def print_warnings(scenario: "Scenario") -> None:
    """About a scenario that is valid. They go to standard error before any work starts."""
    from fedsim.protocol.notes import protocol_warnings

    for warning in protocol_warnings(scenario):
        print(f"Warning: {warning}", file=sys.stderr, flush=True)


def print_wrapped(text: str) -> None:
    width = min(shutil.get_terminal_size((110, 24)).columns, 110)
    print(
        textwrap.fill(
            printable(text), width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
    )


def print_summary(run: "Run") -> None:
    from fedsim.results.analysis.advice import flags, recommended
    from fedsim.results.analysis.answer import answer
    from fedsim.results.analysis.devices.answer import device_answer
    from fedsim.results.quantities import BYTE_UNITS, TIME_UNITS, format_quantity, money
    from fedsim.text import counted

    summary = run.summary
    report = run.folder / "report.html"
    sentences = answer(run)
    cause = summary.get("starved_because")
    told = cause and cause in sentences[-1]
    notes = [note for note in summary["notes"] if not (told and cause in note)]
    for note in notes:
        print_wrapped(f"Note: {note}")
    if notes:
        print()
    for sentence in sentences:
        print_wrapped(sentence)
    for row in recommended(run):
        print(f"  {flags(row)}")
    for sentence in device_answer(run):
        print_wrapped(sentence)
    print()
    cost = f", cost {money(total)}" if (total := summary.get("cost", {}).get("total")) else ""
    privacy = "" if summary["epsilon"] is None else f", epsilon {summary['epsilon']:.3g}"
    print_wrapped(
        f"{summary['status'].capitalize()} in {format_quantity(summary['wall_seconds'], TIME_UNITS)}: "
        f"{counted(summary['attempts'], 'attempt')}, {format_quantity(summary['bytes_up'], BYTE_UNITS)} up, "
        f"{format_quantity(summary['bytes_down'], BYTE_UNITS)} down{cost}{privacy}, "
        f"bottleneck {summary['bottleneck'] or 'unknown'}."
    )
    if summary["training_path"]:
        print_wrapped(f"Training path: {summary['training_path']}.")
    print(f"Report: {report}" if report.exists() else f"Results: {run.folder}")
