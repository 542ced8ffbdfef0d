"""Sets runs side by side: what each spent to reach one target, with its spread over seeds.

A seed counts once however often it was run, and a setting has a mean cost only if every seed reached the
target.
"""

import math
import re
from html import escape
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from fedsim.errors import InputError, suggest
from fedsim.results.analysis.differences import check_repeats_agree, differing_settings
from fedsim.results.analysis.traffic import spent_by
from fedsim.results.quantities import BYTE_UNITS, ENERGY_UNITS, TIME_UNITS, Units, number, percent, unit_for
from fedsim.results.run_files import RunFiles
from fedsim.text import as_cell

SWEEP_ORDER = "order.txt"
COSTS = {
    "seconds": ("time", TIME_UNITS),
    "bytes": ("traffic", BYTE_UNITS),
    "joules": ("energy", ENERGY_UNITS),
}
_OWN_COLUMNS = {
    *("run", "setting", "method", "seed", "seeds", "status", "reached", "round", "rounds", "cost"),
    *COSTS,
}
SPREADS = {"interval": "95% intervals", "std": "standard deviations"}
_FALLING = re.compile(
    r"(^|_)(loss|error|perplexity|r?mse|mae|wer|cer|epsilon)($|[_/])|[a-z]Error$", re.IGNORECASE
)


def _cost_by(run: RunFiles, progress: pd.DataFrame) -> Any:
    """The attempts' part of the bill grows with their bytes, and the other with those turned away."""
    cost = run.summary.get("cost")
    if not (cost and cost["total"]):
        return np.nan
    spent = cost["attempts"] * progress.bytes / max(run.summary["bytes_up"] + run.summary["bytes_down"], 1)
    if cost["turned_away"] and len(refused := run.turned_away):
        so_far = np.r_[0, refused.check_ins.cumsum()]
        spent += cost["turned_away"] * np.interp(progress.seconds, np.r_[0, refused.end], so_far / so_far[-1])
    return spent


def _progress(run: RunFiles, metric: str) -> pd.DataFrame:
    """Each round's scores, and what had been spent by its end."""
    rounds = run.rounds.astype(float)
    spent = spent_by(run, rounds.virtual_seconds.to_numpy())
    progress = rounds[["round", "accuracy", "loss"]].assign(
        seconds=rounds.virtual_seconds,
        bytes=spent["bytes_up"] + spent["bytes_down"],
        joules=spent["joules"] if spent["joules"].any() else np.nan,
    )
    progress["cost"] = _cost_by(run, progress)
    if metric not in ("accuracy", "loss"):
        own = run.metrics[run.metrics.metric.astype(str) == as_cell(metric)]
        progress[metric] = (
            progress["round"].map(dict(zip(own["round"], own.value, strict=True))).astype(float)
        )
    return progress


def spread_of(values: Any, spread: str) -> Any:
    """Along the first axis: the standard deviation, or half of the mean's 95% interval by Student's t."""
    values = np.asarray(values, float)
    if len(values) < 2:
        return np.full(values.shape[1:], np.nan)[()]
    from scipy.special import stdtrit

    factor = 1 if spread == "std" else stdtrit(len(values) - 1, 0.975) / math.sqrt(len(values))
    with np.errstate(invalid="ignore"):  # a run that diverged
        return factor * values.std(0, ddof=1)


def _with_methods(settings: list[dict[str, str]], names: list[str | None]) -> list[dict[str, str]]:
    """A name stands for the keys that are the same in all of its runs."""
    if not any(names):
        return settings
    pairs = list(zip(names, settings, strict=True))
    keys = [key for key in settings[0] if len({(name, each[key]) for name, each in pairs}) > len(set(names))]
    return [{"method": name or "unnamed", **{key: each[key] for key in keys}} for name, each in pairs]


def _check_metric(metric: str, runs: list[RunFiles]) -> None:
    known = list(dict.fromkeys(name for run in runs for name in run.summary.get("metrics", {})))
    if metric not in known:
        raise InputError(f"none of these runs has the metric {metric!r}; {suggest(metric, known)}")
    if metric in _OWN_COLUMNS:
        raise InputError(f"the metric {metric!r} has the name of one of the comparison's own columns")


def _default_metric(runs: list[RunFiles]) -> str | None:
    stops = {run.scenario.stop.metric for run in runs}
    return stops.pop() if len(stops) == 1 else None


class ComparisonTable:
    """`runs` has a row for each run. `table` has one for each setting, with means over its seeds.

    A column `X_interval` is the half-width of the 95% interval of `X`, and `X_std` its standard deviation. A
    setting has no mean cost unless every seed reached the target: the lucky ones would flatter it.
    """

    def __init__(
        self,
        runs: list[RunFiles],
        target: float | None,
        metric: str | None = None,
        spread: str = "interval",
        lower_is_better: bool | None = None,
        names: list[str] | None = None,
    ) -> None:
        methods: list[str | None] = [*names] if names else [run.scenario.run.method for run in runs]
        settings = _with_methods(differing_settings(runs), methods)
        check_repeats_agree(runs, settings)
        self.keys = list(settings[0])
        self.spread = spread
        self._mixes_scores = len({run.scored_on for run in runs}) > 1
        # A bare target has always been an accuracy.
        metric = metric or (_default_metric(runs) if target is None else None)
        if metric is not None:
            _check_metric(metric, runs)
        self.metric = metric or "accuracy"
        self.lower_is_better = self._falls(runs) if lower_is_better is None else lower_is_better
        self.progress = [_progress(run, self.metric) for run in runs]
        self.target = self._default_target(runs) if target is None else target
        """A value of the metric, or None where there is none and the runs are compared at `rounds`."""
        self.rounds = min((len(each) for each in self.progress if len(each)), default=1)
        if (
            metric is None
            and self.target is not None
            and all(run.summary["accuracy"] is None for run in runs)
        ):
            raise InputError(
                "none of these runs has an accuracy: name a metric, or leave the target out to compare their "
                "rounds"
            )
        self._scores = list(dict.fromkeys(["accuracy", "loss", self.metric]))
        distinct = list(dict.fromkeys(tuple(setting.values()) for setting in settings))
        self.runs = pd.DataFrame(
            {"run": str(run.folder), "setting": distinct.index(tuple(setting.values())), **setting}
            | self._measure(run, progress)
            for run, setting, progress in zip(runs, settings, self.progress, strict=True)
        )
        # A seed that was run twice is no more evidence than a seed that was run once.
        groups = self.runs.drop_duplicates(["setting", "seed"]).groupby("setting")
        self.table = pd.DataFrame(self._summarise(group) for _, group in groups)

    def _falls(self, runs: list[RunFiles]) -> bool:
        stop = runs[0].scenario.stop
        if stop.metric == self.metric and None in (stop.above, stop.below):
            return stop.above is None
        return bool(_FALLING.search(self.metric))

    def _stop_of(self, run: RunFiles) -> float | None:
        stop = run.scenario.stop
        if stop.metric == self.metric:
            return stop.below if self.lower_is_better else stop.above
        return stop.accuracy if self.metric == "accuracy" else None

    def _default_target(self, runs: list[RunFiles]) -> float | None:
        """The value at which the runs were told to stop, or else the best that all of them reached."""
        sign = -1 if self.lower_is_better else 1
        stops = {self._stop_of(run) for run in runs} - {None}
        best = [(sign * each[self.metric]).max() for each in self.progress]
        best = [each for each in best if math.isfinite(each)]
        if not best or len(stops) == 1:
            return stops.pop() if best else None
        worst = min(best)
        scale = (
            1000 if self.metric == "accuracy" or not worst else 10 ** (2 - math.floor(math.log10(abs(worst))))
        )
        return float(sign * min(worst, math.floor(worst * scale) / scale))

    def _measure(self, run: RunFiles, progress: pd.DataFrame) -> dict[str, Any]:
        if self.target is None:
            reached = progress["round"] >= self.rounds
        else:
            values = progress[self.metric]
            reached = values <= self.target if self.lower_is_better else values >= self.target
        first = progress[reached].head(1)
        final = {"accuracy": run.summary["accuracy"]} | run.summary.get("metrics", {})
        return {
            "seed": run.scenario.seed,
            "status": run.summary["status"],
            "reached": len(first) > 0,
            "rounds": first["round"].max(),
            **{name: first[name].max() for name in (*COSTS, "cost")},
            **{name: math.nan if final.get(name) is None else final[name] for name in self._scores},
        }

    def _summarise(self, group: pd.DataFrame) -> dict[str, Any]:
        row = {key: group[key].iloc[0] for key in self.keys}
        row |= {"seeds": len(group), "reached": int(group.reached.sum())}
        names = ("rounds", *COSTS, *self._scores, "cost")
        for name in names:
            row[name] = group[name].mean(skipna=False)
            row[f"{name}_interval"] = spread_of(group[name], "interval")
        return row | {f"{name}_std": spread_of(group[name], "std") for name in names}

    @property
    def score(self) -> str | None:
        """The metric that is shown, if the runs have any."""
        names = (self.metric, "loss")
        has_values = (
            self.runs[name].count() or any(each[name].count() for each in self.progress) for name in names
        )
        return next(compress(names, has_values), None)

    @property
    def costs(self) -> dict[str, tuple[str, Units]]:
        """Those that are shown, by column, with their titles and units."""
        known = {
            name: each for name, each in COSTS.items() if name != "joules" or self.runs.joules.notna().any()
        }
        if self.runs.cost.notna().any():
            known["cost"] = ("cost", {"": 1.0})
        return known if self.target is None else {"rounds": ("rounds", {"": 1.0}), **known}

    @property
    def goal(self) -> str:
        if self.target is None:
            return f"round {self.rounds}"
        if self.metric == "accuracy" and not self.lower_is_better:
            return f"{100 * self.target:.4g}% accuracy"
        return f"{self.metric} of {self.target:.4g} or {'less' if self.lower_is_better else 'more'}"

    def _in_words(self) -> pd.DataFrame:
        table = self.table
        words = table[[*self.keys, "seeds"]].copy()
        for name, (title, units) in self.costs.items():
            words[title] = [self._cost_in_words(row, name, units) for _, row in table.iterrows()]
        if score := self.score:
            say: Any = (lambda share: percent(share, 1)) if score == "accuracy" else number
            words[f"final {score}"] = [
                say(mean) + ("" if math.isnan(half) else f" ± {say(half)}")
                for mean, half in zip(table[score], table[f"{score}_{self.spread}"], strict=True)
            ]
        return words

    def _cost_in_words(self, row: pd.Series, name: str, units: Units) -> str:
        if words := shortfall(row):
            return words
        unit, size = unit_for(row[name], units)
        half = row[f"{name}_{self.spread}"] / size
        spread = "" if math.isnan(half) else f" ± {number(float(f'{round(half, 6):.2g}'))}"
        return (
            number(math.nan)
            if math.isnan(row[name])
            else f"{number(row[name] / size)}{spread} {unit}".strip()
        )

    @property
    def caption(self) -> str:
        means = f" (means over seeds, ± {SPREADS[self.spread]})" if self.table.seeds.max() > 1 else ""
        mixed = " (with task.local on devices' own examples, otherwise on the test set)" * self._mixes_scores
        return f"To reach {self.goal}{mixed}{means}"

    def __repr__(self) -> str:
        return f"{self.caption}:\n{self._in_words().to_string(index=False)}"

    def _repr_html_(self) -> str:
        return f"<p>{escape(self.caption)}:</p>{self._in_words().to_html(index=False)}"


def shortfall(row: pd.Series) -> str:
    """What stands in place of a cost, if not all of a setting's seeds reached the target."""
    if row.reached == row.seeds:
        return ""
    return f"{row.reached:.0f} of {row.seeds:.0f} reached" if row.reached else "not reached"
