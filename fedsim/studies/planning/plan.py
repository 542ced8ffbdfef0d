"""`fedsim.plan`, and what it shares with the command. Every setting meets the same samples and seeds."""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsim.clock import SECOND
from fedsim.errors import InputError
from fedsim.results.compare import Runs
from fedsim.results.folder import hold_folder, write_json
from fedsim.results.outputs import check_replaceable
from fedsim.results.quantities import percent
from fedsim.results.report.plan_words import plan_in_words
from fedsim.runtime.setup import set_up
from fedsim.scenario.learning.task import SizeOnly
from fedsim.scenario.load import ScenarioSource, load_scenario
from fedsim.scenario.scenario import Scenario
from fedsim.scenario.units import TIME, format_bytes
from fedsim.scenario.world.profile import load_profile
from fedsim.studies.changes import assignments
from fedsim.studies.compared_sweep import listed_values, new_folder
from fedsim.studies.estimate import after_rounds, contradictions
from fedsim.studies.forecast import forecast_setup, sizes_of
from fedsim.studies.planning import statistics
from fedsim.studies.planning.learning import TrainingRuns, may_alter_learning, values_under
from fedsim.studies.planning.samples import Sample, forecast_all
from fedsim.studies.planning.uncertainty import design_levels, profile_figures, sampled_profile, varied_key
from fedsim.text import counted

MOST_FORECASTS = 20_000
_ROUNDS = "rounds to the target"


@dataclass(frozen=True, repr=False)
class Plan:
    """What `fedsim.plan` returns. It prints as its answer."""

    folder: Path
    """Has `plan.html` and `plan.json`."""
    summary: dict[str, Any]
    """The content of `plan.json`."""
    samples: pd.DataFrame
    """A row for each setting and sample: the chosen and the varied keys, and the forecast."""

    def __repr__(self) -> str:
        return "\n".join(plan_in_words(self.summary))


class _Design:
    """The uncertain inputs, and the level of each in each sample."""

    def __init__(
        self, scenario: Scenario, vary: Mapping[str, Any], count: int, training: TrainingRuns | None
    ) -> None:
        self.profile = load_profile(scenario.population.profile)
        self.keys = [varied_key(scenario, key, ends) for key, ends in vary.items()]
        self.figures = profile_figures(self.profile)
        self.training = training
        self.inputs: list[dict[str, Any]] = [
            {"name": each.name, "range": list(each.ends)} for each in self.keys
        ]
        self.inputs += [{"name": _ROUNDS, "range": None}] * (training is not None)
        self.inputs += [{"name": each.name, "range": each.ends} for each in self.figures]
        self.levels = design_levels(len(self.inputs), count, scenario.seed)

    def _named(self) -> Iterator[dict[str, float]]:
        for row in self.levels.tolist():
            yield {each["name"]: level for each, level in zip(self.inputs, row, strict=True)}

    def varied(self) -> list[dict[str, Any]]:
        return [{each.name: each.at(levels[each.name]) for each in self.keys} for levels in self._named()]

    def samples(self, scenario: Scenario, learning_keys: list[str]) -> Iterator[Sample]:
        rounds = self.training and self.training.rounds_for(scenario, learning_keys)
        sizes = sizes_of(set_up(scenario))
        for number, (levels, keys) in enumerate(zip(self._named(), self.varied(), strict=True)):
            keys["seed"] = scenario.seed + number
            if rounds:
                keys["stop"] = {"rounds": rounds.at(levels[_ROUNDS])}
            yield Sample(
                load_scenario(scenario, keys), sampled_profile(self.profile, self.figures, levels), sizes
            )


def _seconds(within: str | None) -> float | None:
    try:
        return None if within is None else TIME.parse(within) / SECOND
    except ValueError as error:
        raise InputError(f"within: {error}") from None


def _check_request(
    scenario: Scenario,
    vary: Mapping[str, Any],
    choose: Mapping[str, list[Any]],
    samples: int,
    is_trained: bool,
) -> None:
    if not isinstance(samples, int) or samples < 2:
        raise InputError(f"samples: should be at least 2, not {samples!r}")
    if (count := samples * math.prod(map(len, choose.values()))) > MOST_FORECASTS:
        raise InputError(f"that is {count:,} forecasts, and the limit is {MOST_FORECASTS:,}")
    for key in (*vary, *choose):
        if key in vary and key in choose:
            raise InputError(f"{key} is either uncertain or chosen, not both")
        if key in ("seed", "population", "population.profile"):
            raise InputError(f"{key} cannot differ within a plan: make one plan for each value")
        if is_trained and key.partition(".")[0] == "stop":
            raise InputError(f"{key} cannot differ, since the training runs give the rounds")
        if key in vary and key.startswith("task.") and not isinstance(scenario.task.model, SizeOnly):
            raise InputError(
                f'cannot vary {key} with a real model: state its size, with task.model.kind = "size"'
            )
    if not (
        is_trained or scenario.stop.rounds or scenario.stop.virtual_time or "stop.rounds" in {*vary, *choose}
    ):
        raise InputError(
            "a plan trains nothing, so it needs stop.rounds, or training runs that tell the rounds"
        )


def _notes(
    scenario: Scenario, design: _Design, learning_keys: list[str], forecasts: list[dict[str, Any]]
) -> Iterator[str]:
    """About the best setting."""
    if not design.figures:
        yield "The profile has no `ranges`, so its figures are taken as certain."
    if design.training is None and (scenario.stop.accuracy or scenario.stop.metric):
        yield "Nothing was trained, so no score ends a sample. Training runs would tell the rounds to one."
    if design.training and not design.training.covers(scenario, ["server.cohort"]):
        yield "No training run has this server.cohort, and the rounds to the target depend on it."
    if design.training and len(design.training.rounds_for(scenario, learning_keys).seen) == 1:
        yield "The rounds come from one training run. Runs with other seeds would show their spread."
    finished = [each for each in forecasts if each["status"] == "finished"]
    if any(each["simulated"]["may_drift"] for each in finished):
        yield (
            "Samples were extended from their first days, without later outages, devices that run out, or "
            "the time that returning devices save on a frozen base."
        )
    if finished:
        yield from contradictions(
            scenario, sorted(finished, key=lambda each: each["peak_check_ins"])[len(finished) // 2]
        )


def _middle_sample(samples: list[Sample], forecasts: list[dict[str, Any]]) -> list[str]:
    """What the page's reader must know of the scenario, from the sample with the median time."""
    finished = [pair for pair in zip(samples, forecasts, strict=True) if pair[1]["status"] == "finished"]
    if not finished:
        return []
    sample, figures = sorted(finished, key=lambda pair: pair[1]["virtual_seconds"])[len(finished) // 2]
    scenario = sample.scenario
    setup = forecast_setup(scenario, sample.sizes)
    sentences = [
        f"The middle sample has {counted(scenario.population.size, 'device')}, a model of "
        f"{format_bytes(setup.workload.model_bytes)}, and {counted(figures['rounds'], 'round')} of "
        f"{counted(scenario.server.updates_per_round, 'update')}"
        f"{' with secure aggregation' * scenario.secure_aggregation.enabled}."
    ]
    if (cost := figures["cost"])["total"]:
        share = percent(cost["turned_away"] / cost["total"])
        sentences.append(f"{share} of its bill is for check-ins that are turned away.")
    return sentences + after_rounds(setup, figures["rounds"]).pipeline_spec.notes()


def _show_progress(done: int, total: int) -> None:
    if sys.stderr.isatty():
        print(f"\rForecasts: {done} of {total}", end="\n" * (done == total), file=sys.stderr, flush=True)
    elif done * 10 // total > (done - 1) * 10 // total:
        print(f"Forecasts: {done} of {total}", file=sys.stderr, flush=True)


def _table(
    settings: list[dict[str, Any]], design: _Design, results: list[list[dict[str, Any]]]
) -> pd.DataFrame:
    return pd.concat(
        pd.DataFrame(
            [setting | {"sample": number} | keys for number, keys in enumerate(design.varied())]
        ).assign(**{name: statistics.values_of(forecasts, name) for name in statistics.FIGURES})
        for setting, forecasts in zip(settings, results, strict=True)
    ).reset_index(drop=True)


def plan(
    scenario: ScenarioSource,
    overrides: Mapping[str, Any] | None = None,
    *,
    vary: Mapping[str, tuple[Any, Any]] | None = None,
    choose: Mapping[str, Iterable[Any]] | None = None,
    within: str | None = None,
    samples: int = 64,
    training: Runs | None = None,
    target: float | None = None,
    out: str | Path | None = None,
) -> Plan:
    """Give a run's time, cost and load as ranges, say what drives them, and find the best setting.

    Args:
        scenario: A TOML file, the name of a built-in scenario, or a mapping with the same keys.
        overrides: Values by dotted key.
        vary: By dotted key, the least and the most that it may be. The profile's `ranges` vary too.
        choose: By dotted key, the values to choose from. Every combination is tried.
        within: The time to meet, such as `"3 d"`. The best setting is then the cheapest that meets it in nine
            samples of ten, and else the fastest.
        samples: How many samples of the uncertain inputs each setting meets. A power of two is best.
        training: Training runs or their folders, which tell the rounds to the target.
        target: The accuracy that they must reach, as for `fedsim.compare`.
        out: The plan's folder. Forecasts that are there already are not made again. By default it is a new
            folder under `runs/`.
    """
    from fedsim.results.report.plan_page import write_plan_page  # it loads matplotlib

    base = load_scenario(scenario, overrides)
    limit = _seconds(within)
    values = {key: listed_values("choose", key, each) for key, each in (choose or {}).items()}
    _check_request(base, vary or {}, values, samples, training is not None)
    if target is not None and training is None:
        raise InputError("a target needs training runs, which tell the rounds to it")
    trained = None if training is None else TrainingRuns(training, target)
    settings = [dict(zip(values, each, strict=True)) for each in product(*values.values())]
    scenarios = [load_scenario(base, setting) for setting in settings]
    design = _Design(base, vary or {}, samples, trained)
    learning_keys = list(filter(may_alter_learning, values))
    folder = new_folder(scenario, "plan") if out is None else Path(out).expanduser()
    if folder.is_file() or (folder / "scenario.toml").exists():
        raise InputError(f"{folder} is not a plan's folder: choose another --out")
    check_replaceable(folder / "plan.html", folder / "plan.json")
    wanted = [sample for each in scenarios for sample in design.samples(each, learning_keys)]
    with hold_folder(folder):
        made = forecast_all(wanted, folder / "forecasts", _show_progress)
        results = [made[start : start + samples] for start in range(0, len(made), samples)]
        choices: list[dict[str, Any]] = []
        for number, (setting, own) in enumerate(zip(settings, scenarios, strict=True)):
            is_usual = values_under(own, learning_keys) == values_under(base, learning_keys)
            is_covered = trained.covers(own, learning_keys) if trained else is_usual
            row = {"number": number, "set": assignments(setting), "alters_learning": not is_covered}
            choices.append(row | statistics.summarise(results[number], limit))
        has_prices = any(np.any(each.get("cost", {}).get("total")) for each in made)
        expense = "cost" if has_prices else "bytes"
        choices = statistics.rank_choices(choices, expense, limit is not None)
        best = choices[0]["number"]
        summary = {
            **{name: choices[0][name] for name in statistics.FIGURES},
            "drivers": statistics.drivers(design.inputs, design.levels, results[best]),
            "choices": choices,
            "samples": samples,
            "within_seconds": limit,
            "expense": expense,
            "goal": trained and trained.goal,
            "middle_sample": _middle_sample(wanted[best * samples : (best + 1) * samples], results[best]),
            "notes": list(_notes(scenarios[best], design, learning_keys, results[best])),
        }
        write_json(folder / "plan.json", summary)
        write_plan_page(folder, summary, statistics.values_of(results[best], "virtual_seconds"))
    return Plan(folder, summary, _table(settings, design, results))
