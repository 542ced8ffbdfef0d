"""A pilot's attempts in the one form that the fits take, and the reader of a run folder into it."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from fedsim.errors import InputError
from fedsim.learning.training.batches import work
from fedsim.learning.training.jobs import plan_job
from fedsim.results.saved_run import Run
from fedsim.scenario.scenario import Scenario
from fedsim.updates.algorithms.stages import devices_evaluate
from fedsim.world.network.handshake import handshake
from fedsim.world.network.tcp import CONTROLS, CUBIC

PHASES = ("download", "compute", "upload")
MOST_ATTEMPTS = 20_000
"""A sample of so many tells a figure to about a hundredth."""
_WAITS = {
    "download": ["egress_wait", "cell_wait_down", "cdn_wait"],
    "upload": ["ingress_wait", "cell_wait_up"],
}


@dataclass
class Pilot:
    name: str
    attempts: pd.DataFrame
    """`tier`, `device`, `dropped`, `seconds`, `round_trip`, and some columns for each phase.

    `download` has its seconds, or NaN. Where `download_cut` is true, it had not ended after that long.
    Where `download_held` is true, a shared link held it back.
    `download_size` has its bytes, as `compute_size` has the examples that were trained on.
    """
    flops_per_example: float
    round_trips: dict[str, float]
    """How many of them the time of each transfer includes."""
    control: int | None = CUBIC
    """TCP's congestion control. None where transfers had no slow start."""
    devices: int | None = None
    """The most that there can have been, where `device` does not last from one attempt to the next."""
    check_ins: pd.DataFrame = field(default_factory=pd.DataFrame)
    """A `count` for each `time` in seconds. The time is NaN for those of which only the count is known."""
    seconds: float = 0.0
    scenario: Scenario | None = None
    notes: list[str] = field(default_factory=list)


def sampled(attempts: pd.DataFrame) -> pd.DataFrame:
    return (
        attempts.sample(min(len(attempts), MOST_ATTEMPTS), random_state=0).sort_index().reset_index(drop=True)
    )


def cut_at(attempts: pd.DataFrame, is_cut: pd.Series, is_blind: bool) -> None:
    """Give what is left of the cut attempts' `seconds` to the first phase that did not end.

    A `blind` log has no download's time unless the training ended too. The time of an attempt with neither
    goes to the phase that is usually longer.
    """
    usual = attempts[list(PHASES)].median().fillna(0)
    left = attempts.seconds.where(is_cut)
    for phase in PHASES:
        is_open = attempts[phase].isna() & (left > 0)
        if phase == "download" and is_blind and usual["compute"] > usual["download"]:
            left -= attempts.download.fillna(usual["download"])
            attempts["download_cut"] = False
            continue
        attempts[f"{phase}_cut"] = is_open
        own = left - usual["compute"] * (phase == "download" and is_blind)
        attempts[phase] = attempts[phase].fillna(own.where(is_open & (own > 0)))
        left = (left - attempts[phase]).where(~is_open)


def _hides_examples(run: Run) -> bool:
    """Under privacy a real device says that it has one example."""
    return run.deployed and run.scenario.privacy.clip is not None and not run.scenario.timing_only


def _examples_trained(run: Run, log: pd.DataFrame) -> pd.Series:
    """In examples of the whole model. A late device never told its count, so it has the usual one."""
    scenario = run.scenario
    told = log.examples.where(log.examples > 0)
    told = told.fillna(told.median())
    if _hides_examples(run):
        told[:] = scenario.task.examples_per_device or np.nan
    works = {}
    for count in told.dropna().unique():
        job = plan_job(scenario.training, 0, 0, 0, int(count), 0)
        job.evaluates = devices_evaluate(scenario)
        works[count] = work(job, scenario.training)
    shares = run.summary.get("work_by_tier", {})
    return told.map(works) * log.tier.astype(str).map(shares).fillna(max(shares.values(), default=1))


def _why_no_compute(run: Run) -> str | None:
    scenario = run.scenario
    if scenario.training.time_budget:
        return "training.time_budget cuts the training short"
    if _hides_examples(run) and not scenario.task.examples_per_device:
        return "privacy hides how many examples a device has, and task.examples_per_device is not set"
    if scenario.compression.sub_model < 1 and "work_by_tier" not in run.summary:
        return "its summary does not say how much work the sub-model took"
    return None


def _check_ins(run: Run) -> pd.DataFrame:
    rows = [
        pd.DataFrame({"time": each["checked_in"], "count": 1.0}) for each in run.attempt_batches("checked_in")
    ]
    if run.turned_away.empty:
        return pd.concat([*rows, pd.DataFrame({"time": [np.nan], "count": run.summary["refused"]})])
    refused = run.turned_away
    return pd.concat(
        [*rows, pd.DataFrame({"time": (refused.start + refused.end) / 2, "count": refused.check_ins})]
    )


def read_run(run: Run) -> Pilot:
    scenario = run.scenario
    log = sampled(run.sampled_attempts)
    if not (log.outcome == "aggregated").any():
        raise InputError(f"{run.folder}: no update was aggregated, so it shows no whole attempt")
    # A simulation charges the connection and the check-in to the download. A real server does not see them,
    # and hears of the download's end and of the upload's start half a round trip late.
    simulated = {"download": handshake(scenario.network).round_trips + 2.0, "upload": 0.5}
    round_trips = {"download": 2.0, "upload": 0.0} if run.deployed else simulated
    whole = log[log.outcome == "aggregated"]
    is_lost = log.outcome.isin(["dropped", "unavailable"])
    is_delivered = ~is_lost & (log.payload_up >= whole.payload_up.min()) & (log.outcome != "unfinished")
    waits = {phase: log.reindex(columns=names).sum(axis=1) for phase, names in _WAITS.items()}
    has_fetched = log.downloaded.notna() | run.deployed
    attempts = pd.DataFrame(
        {
            "tier": log.tier.astype(str),
            "device": log.device,
            "dropped": log.outcome == "dropped",
            "seconds": log.ended - log.admitted,
            "round_trip": log.round_trips_down.where(has_fetched & (log.round_trips_down > 0))
            / round_trips["download"],
            "download": log.downloaded - log.admitted,
            "compute": log.trained - log.downloaded,
            "upload": (log.ended - log.trained).where(is_delivered),
            "download_size": log.payload_down.where(log.downloaded.notna(), whole.payload_down.median()),
            "compute_size": _examples_trained(run, log),
            "upload_size": log.payload_up.where(is_delivered, whole.payload_up.median()),
        }
    )
    for phase, waited in waits.items():
        attempts[f"{phase}_held"] = waited > 0.01 * attempts[phase]
    if not run.deployed and not log.round_trips_down.any():
        attempts["round_trip"] = 0.0
    cut_at(attempts, ~is_lost & ~is_delivered, run.deployed)
    notes = []
    if (held := (attempts.download_held | attempts.upload_held).mean()) > 0.05:
        notes.append(
            f"Shared links held back {held:.0%} of the attempts, which the predicted times leave out."
        )
    unusable = {
        "upload": scenario.secure_aggregation.enabled and "secure aggregation makes uploads wait for others",
        "compute": _why_no_compute(run),
        "round_trip": scenario.network.cdn and not run.deployed and "downloads came from a CDN",
    }
    for column, why in unusable.items():
        if why:
            attempts[column] = np.nan
            notes.append(f"The pilot does not show the {column.replace('_', ' ')}, since {why}.")
    has_slow_start = run.deployed or ("slow_start_down" in log and log.slow_start_down.any())
    return Pilot(
        run.folder.resolve().name,
        attempts,
        run.summary["flops_per_example"],
        round_trips,
        CONTROLS.index(scenario.network.congestion_control) if has_slow_start else None,
        scenario.population.size,
        _check_ins(run),
        run.summary["virtual_seconds"],
        scenario,
        notes,
    )
