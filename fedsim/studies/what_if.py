"""Ranks changes by the time that they save, from timing replays.

Every replay has the run's own draws, and is compared with an unchanged replay. Rounds still differ,
so a saving has an interval.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fedsim.errors import InputError
from fedsim.results.folder import write_json
from fedsim.results.intervals import saving_interval
from fedsim.results.saved_run import Run
from fedsim.runtime.setup import Setup
from fedsim.scenario.load import load_scenario
from fedsim.studies.changes import Change, changes_for
from fedsim.studies.forecast import forecast, has_unpriced_cdn, sizes_of
from fedsim.studies.replay import Lengths, Timing, replay

WHOLE_ATTEMPTS = 100_000
"""The report replays a run of up to so many attempts whole, with every change.

The replays of a longer one make this many in all, or BRIEF_SHARE of the run's if that is more."""
BRIEF_SHARE = 0.03
SECURE_WORK = 20
"""An attempt under secure aggregation takes the simulator as long as so many others."""
FEW_CANDIDATES = 5_000_000
"""For check-ins. Drawing so many takes some seconds."""
FEWEST_ROUNDS = 4
NEGLIGIBLE_PART = 0.04
UNLIKE_PACE = 1.3


def _attempts_by_round(run: Run) -> np.ndarray:
    """How many had been admitted by the end of each round, and then by the end of the run."""
    counts = np.zeros(run.summary["rounds"] + 2, int)
    for attempts in run.attempt_batches("round"):
        counts += np.bincount(attempts["round"], minlength=len(counts))
    return np.cumsum(counts[1:])


def _lengths(run: Run, setup: Setup, change: Change | None) -> Lengths:
    """Where a size depends on the data, the run's mean stands for it."""
    spec = setup.pipeline_spec
    totals = run.traffic.by_outcome
    update = None
    model = None
    if "aggregated" in totals.index:
        mean = totals.loc["aggregated"] / totals.attempts["aggregated"]
        update = None if spec.uplink.exact_size else round(mean.payload_up)
        model = None if spec.downlink.exact_size else round(mean.payload_down)
    if change and change.update_share != 1:
        update = max(round(change.update_share * (update or len(spec.blank_update))), 1)
    return update, model


def _whole_run(changed: Timing, baseline: Timing, actual: np.ndarray) -> float:
    """Rounds that were not replayed gain as the replayed ones did, leaving out the start-up."""
    last = len(changed.ends) - 1
    if last + 1 >= len(actual):
        return changed.ends[-1]
    first = last // 4
    pace = (changed.ends[last] - changed.ends[first]) / max(baseline.ends[last] - baseline.ends[first], 1e-9)
    return changed.ends[last] + pace * float(actual[-1] - actual[last])


def _cost(run: Run, setup: Setup, change: Change) -> float | None:
    """Of the same rounds with the change. None without its prices, or where no key makes the change."""
    if not (run.summary.get("cost", {}).get("total") and change.overrides and run.summary["rounds"]):
        return None
    scenario = load_scenario(setup.scenario, change.overrides)
    if has_unpriced_cdn(scenario) and not has_unpriced_cdn(setup.scenario):
        return None
    figures = forecast(scenario, sizes_of(setup), run.summary["rounds"], _lengths(run, setup, change))
    return figures["cost"]["total"] if figures["status"] == "finished" else None


def _rank(
    run: Run, setup: Setup, changes: Iterable[Change], rounds: int, whole: int, attempts: int
) -> dict[str, Any]:
    """Replays `rounds`, which took the run `attempts`, and predicts the time to round `whole`."""
    most_attempts = 4 * (attempts + run.scenario.server.places)
    actual = run.rounds.virtual_seconds.to_numpy(float)
    baseline = replay(setup, {}, rounds, most_attempts, _lengths(run, setup, None))
    unchanged = _whole_run(baseline, baseline, actual) if len(baseline.ends) == rounds else None
    most_candidates = 4 * baseline.candidates + FEW_CANDIDATES
    rows = []
    refused = []
    for change in changes:
        try:
            lengths = _lengths(run, setup, change)
            timing = replay(setup, change.overrides, rounds, most_attempts, lengths, most_candidates)
        except InputError as error:  # the change does not go with the scenario's other keys
            refused.append({"name": change.name, "change": change.words, "reason": str(error)})
            continue
        complete = len(timing.ends) == rounds and (unchanged is not None or rounds == whole)
        seconds = _whole_run(timing, baseline, actual) if complete else None
        rows.append(
            {
                "name": change.name,
                "change": change.words,
                "seconds": seconds,
                "saved": 1 - seconds / unchanged if seconds is not None and unchanged else None,
                "saved_interval": saving_interval(timing.ends, baseline.ends)
                if seconds and unchanged
                else None,
                "updates_per_round": timing.updates / rounds if complete else None,
                "cost": _cost(run, setup, change) if complete and rounds == whole else None,
                "alters_learning": change.alters_learning,
                "set": change.assignments(),
            }
        )
    result = {
        "rounds": whole,
        "replayed_rounds": rounds,
        "seconds": unchanged,
        "run_seconds": float(actual[-1]) if len(actual) == whole else None,
        "updates_per_round": baseline.updates / rounds if unchanged else None,
        "cost": run.summary.get("cost", {}).get("total") or None,
        "changes": sorted(rows, key=lambda row: (row["seconds"] is None, row["seconds"])),
        "refused": refused,
    }
    write_json(run.folder / "whatif.json", result)
    return result


def full_what_if(run: Run, setup: Setup, track: Callable[[list[Change]], Iterable[Change]]) -> dict[str, Any]:
    """Replay every round with every change. A run that got stuck is asked for one more round."""
    rounds = run.summary["rounds"] + (run.summary["status"] == "starved" or run.summary["rounds"] == 0)
    return _rank(run, setup, track(changes_for(run)), rounds, rounds, int(_attempts_by_round(run)[-1]))


def _is_typical(run: Run, rounds: int) -> bool:
    """Whether the first rounds went at the others' pace. A night's rounds say nothing of the day's."""
    ends = run.rounds.virtual_seconds.to_numpy(float)
    if rounds >= len(ends):
        return True
    first = (rounds - 1) // 4
    early = (ends[rounds - 1] - ends[first]) / (rounds - 1 - first)
    overall = (ends[-1] - ends[first]) / (len(ends) - 1 - first)
    return bool(overall / UNLIKE_PACE <= early <= overall * UNLIKE_PACE)


def brief_what_if(run: Run, setup: Setup) -> None:
    """For the report. Of a long run it replays only the promising changes, and only the first rounds."""
    summary = run.summary
    if summary["status"] != "finished" or summary["rounds"] == 0:
        return
    affordable = WHOLE_ATTEMPTS / (SECURE_WORK if run.scenario.secure_aggregation.enabled else 1)
    if summary["attempts"] <= affordable:
        full_what_if(run, setup, iter)
        return
    least = NEGLIGIBLE_PART * summary["virtual_seconds"]
    large = {part for part, seconds in summary["critical_path"].items() if seconds >= least}
    changes = [change for change in changes_for(run) if large.intersection(change.shortens)]
    attempts = _attempts_by_round(run)[:-1]
    budget = max(affordable, BRIEF_SHARE * summary["attempts"])
    rounds = int(np.searchsorted(attempts, budget / (len(changes) + 1), side="right"))
    if rounds >= min(FEWEST_ROUNDS, summary["rounds"]) and _is_typical(run, rounds):
        _rank(run, setup, changes, rounds, summary["rounds"], int(attempts[rounds - 1]))
