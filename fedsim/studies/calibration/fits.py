"""Log-normal fits to speeds of which some are known only by a bound, with ranges for a plan to sample.

A range reaches √3 standard errors each way, so that a uniform draw from it has the error's variance.
"""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats

from fedsim.text import counted

THIN = 8
"""A tier with fewer devices takes its sigma from all tiers."""
TOO_THIN = 3
"""With fewer it takes its median from them too."""
_REACH = math.sqrt(3)
_TAIL = float(stats.norm.sf(_REACH))
_MOST_SIGMA = 3.0
_ASSUMED_SIGMA = 1.2
"""About that of public speed tests."""


@dataclass(frozen=True)
class Fit:
    log_median: float
    sigma: float
    count: float
    """The independent observations behind the median."""
    freedom: float
    """The degrees of freedom behind sigma."""
    basis: str

    def median_range(self) -> tuple[float, float]:
        reach = stats.t.isf(_TAIL, max(self.freedom, 2)) * self.sigma / math.sqrt(self.count)
        return math.exp(self.log_median - reach), math.exp(self.log_median + reach)

    def sigma_range(self) -> tuple[float, float]:
        factor = math.exp(_REACH / math.sqrt(2 * max(self.freedom, 1)))
        return self.sigma / factor, min(self.sigma * factor, _MOST_SIGMA)


def _censored(logs: pd.Series, bounds: pd.Series) -> stats.CensoredData:
    return stats.CensoredData(logs[bounds == 0], left=logs[bounds < 0], right=logs[bounds > 0])


def _fit(seen: pd.DataFrame, devices: int | None) -> Fit | None:
    """`seen` has `device`, the `log` of a speed, and `bound`: 1 if the truth is faster, and -1 if slower."""
    logs = seen.log
    bounds = seen.bound
    exact = logs[bounds == 0]
    if exact.empty:
        return None
    count = min(seen.device.nunique(), devices or math.inf)
    basis = f"{counted(len(seen), 'attempt')} by {counted(count, 'device')}"
    if len(exact) < len(seen):
        basis += f", {len(seen) - len(exact):,} of them only as a bound"
    if len(exact) < min(len(seen) / 4, 20):  # so small a tail cannot tell the median from the spread
        mean, _ = stats.norm.fit(_censored(logs, bounds), loc=exact.mean(), fscale=_ASSUMED_SIGMA)
        return Fit(float(mean), _ASSUMED_SIGMA, min(count, len(exact)), 4, f"{basis}, with sigma assumed")
    # Slow devices set a round's time. Where speeds are not log-normal, the fastest must not widen that tail.
    fast = logs.quantile(2 / 3)
    known = len(exact) / len(seen)  # setting the fastest aside loses nothing about the slow side
    if (bounds < 0).mean() < 0.2 and exact[exact <= fast].nunique() >= 5:
        bounds = bounds.mask((logs > fast) & (bounds >= 0), 1)
        logs = logs.mask((logs > fast) & (bounds > 0), fast)
    mean = exact.mean()
    sigma = exact.std(ddof=0)
    if bounds.any() and sigma > 1e-3:
        mean, sigma = stats.norm.fit(_censored(logs, bounds), loc=mean, scale=sigma)
    sigma *= math.sqrt(count / (count - 1)) if count > 1 else 0
    return Fit(
        float(mean), min(float(sigma), _MOST_SIGMA), count * (1 + known) / 2, (count - 1) * known, basis
    )


def fit_tiers(seen: pd.DataFrame, tiers: list[str], devices: dict[str, int] | None) -> dict[str, Fit]:
    """`devices` is the most that each tier can have had. The result is empty if nothing was seen exactly."""
    limits = devices or {}
    everyone = _fit(seen, sum(limits.values()))
    if everyone is None:
        return {}
    own = {name: fit for name in tiers if (fit := _fit(seen[seen.tier == name], limits.get(name)))}
    freedom = sum(fit.freedom for fit in own.values())
    within = (
        math.sqrt(sum(fit.freedom * fit.sigma**2 for fit in own.values()) / freedom)
        if freedom
        else everyone.sigma
    )
    fits = {}
    for name in tiers:
        fit = own.get(name)
        if fit and (fit.count >= THIN or len(tiers) == 1):
            fits[name] = fit
        elif fit and fit.count >= TOO_THIN:
            fits[name] = Fit(
                fit.log_median, within, fit.count, freedom, f"{fit.basis}, with all tiers' sigma"
            )
        else:  # the tier may lie anywhere among the others
            basis = f"all tiers pooled, {everyone.basis}"
            fits[name] = Fit(
                everyone.log_median, everyone.sigma, min(everyone.count, TOO_THIN), everyone.freedom, basis
            )
    return fits


def probability(events: float, trials: float) -> list[float]:
    """The least, the likely and the most, by Jeffreys' prior. Without any event, the likely one is 0."""
    low, middle, high = stats.beta.ppf([_TAIL, 0.5, 1 - _TAIL], events + 0.5, trials - events + 0.5)
    return [low, middle, high] if events else [0.0, 0.0, high]


def hazard(events: float, seconds: float) -> list[float]:
    low, middle, high = stats.gamma.ppf([_TAIL, 0.5, 1 - _TAIL], events + 0.5) / seconds
    return [low, middle, high] if events else [0.0, 0.0, high]


def correlations(logs: pd.DataFrame) -> dict[str, dict[str, float]]:
    """Between the columns that vary, where there are rows enough. They are shrunk a little, to stay valid."""
    whole = logs.dropna(axis=1, how="all").dropna()
    whole = whole.loc[:, whole.std() > 0.02]
    if len(whole) < 30:
        return {}
    matrix = np.round(0.95 * whole.corr(), 2)
    names = list(matrix)
    return {
        first: {second: float(matrix[first][second]) for second in names[place + 1 :]}
        for place, first in enumerate(names[:-1])
    }
