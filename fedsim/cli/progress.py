"""The progress bar of a run. It is drawn only on a terminal, so logs and pipes stay clean."""

from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from fedsim.clock import SECOND, format_seconds
from fedsim.results.callbacks import Callback, Round
from fedsim.scenario.scenario import Scenario


class ProgressBar(Callback):
    def __init__(self) -> None:
        console = Console(stderr=True)
        columns = (BarColumn(), TextColumn("{task.description}"), TimeRemainingColumn(), TextColumn("left"))
        self._progress = Progress(
            *columns, console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal
        )
        self._accuracy = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._progress.stop()

    def on_start(self, scenario: Scenario, folder: Path) -> None:
        self._stop = scenario.stop
        self._task = self._progress.add_task(
            "round 0", total=1 if self._stop.rounds or self._stop.virtual_time else None
        )
        self._progress.start()

    def on_round(self, round: Round) -> None:
        if "accuracy" in round.metrics:
            self._accuracy = f", accuracy {round.metrics['accuracy']:.1%}"
        stop = self._stop
        never = float("inf")
        done = max(
            round.round / (stop.rounds or never),
            round.virtual_seconds * SECOND / (stop.virtual_time or never),
        )
        description = (
            f"round {round.round}, virtual time {format_seconds(round.virtual_seconds)}{self._accuracy},"
        )
        if done >= 1:  # the report's replays can take as long as the rounds
            description += " writing the results"
            self._progress.columns = self._progress.columns[:2]
        self._progress.update(self._task, completed=done, description=description)
