"""`fedsim plan`: a run's time and cost as ranges, and the best setting. The same command continues it."""

from pathlib import Path
from typing import Annotated

import typer

from fedsim.cli.commands.compare import parse_target
from fedsim.cli.options import ScenarioArgument, SetOption
from fedsim.cli.output import print_wrapped
from fedsim.errors import FedsimError


def command(
    scenario: ScenarioArgument,
    assignments: SetOption = None,
    vary: Annotated[
        list[str] | None, typer.Option(metavar="KEY=LOW..HIGH", help="An uncertain key. May be repeated.")
    ] = None,
    choose: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="Values to choose from. May be repeated.")
    ] = None,
    within: Annotated[str | None, typer.Option(metavar="TIME", help="The time to meet, such as 3d.")] = None,
    samples: Annotated[int, typer.Option(min=2, metavar="N", help="Samples for each setting.")] = 64,
    training: Annotated[
        list[Path] | None,
        typer.Option(metavar="RUN", help="Training runs, or a sweep, that tell the rounds. May be repeated."),
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="ACCURACY", help="What the training runs must reach, such as 0.85.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The plan's folder. Default: runs/NAME-plan.")
    ] = None,
) -> None:
    """Give a run's time and cost with error bars, and find the cheapest setting that meets a time."""
    from fedsim.results.analysis.advice import flags
    from fedsim.results.report.plan_words import plan_in_words, range_rows
    from fedsim.scenario.grid import parse_grid
    from fedsim.scenario.load import parse_overrides
    from fedsim.studies.planning.plan import plan
    from fedsim.studies.planning.uncertainty import parse_ranges

    try:
        result = plan(
            scenario,
            parse_overrides(assignments or []),
            vary=parse_ranges(vary or []),
            choose=parse_grid(choose or [], "--choose"),
            within=within,
            samples=samples,
            training=training or None,
            target=None if target is None else parse_target(target),
            out=out or Path("runs", f"{Path(scenario).stem}-plan"),
        )
    except KeyboardInterrupt:
        raise FedsimError("interrupted: the same command continues the plan") from None
    summary = result.summary
    for sentence in plan_in_words(summary):
        print_wrapped(sentence)
    if chosen := flags(summary["choices"][0]):
        print(f"  {chosen}")
    print()
    if rows := range_rows(summary):
        for title, *figures in [["", "p10", "p50", "p90"], *rows]:
            print(f"{title:32}" + "".join(f"{figure:>14}" for figure in figures))
        print()
    for note in summary["notes"]:
        print_wrapped(f"Note: {note}")
    print(f"Page: {result.folder / 'plan.html'}")
