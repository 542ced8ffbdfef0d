"""Makes a profile of a pilot's attempts. What they do not show comes from the base profile."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from fedsim.clock import SECOND
from fedsim.scenario.units import FLOP_RATE, RATE, TIME, Dimension
from fedsim.scenario.world.profile import Profile, Tier
from fedsim.studies.calibration import fits
from fedsim.studies.calibration.pilot import PHASES, Pilot
from fedsim.studies.calibration.transfers import link_rate

LINKS = {"download": "downlink", "upload": "uplink"}
_UNITS = {
    "compute": (FLOP_RATE, 1, 1),
    "uplink": (RATE, 1, 1),
    "downlink": (RATE, 1, 1),
    "round_trip": (TIME, SECOND, -1),
}
"""A key's figure is a scale times a power of the speed that is fitted."""
_PART_OF = {
    "compute": ("compute_model",),
    "uplink": ("loss", "disconnects"),
    "downlink": ("loss", "disconnects"),
}
"""Keys of the base whose effect a measured figure includes."""
MOST_TIERS = 100

Row = dict[str, Any]


def _written(dimension: Dimension, value: float) -> str:
    """With three digits in its own unit."""
    factor = max(
        (each for each in dimension.units.values() if each <= value), default=min(dimension.units.values())
    )
    unit = next(name for name, each in dimension.units.items() if each == factor)
    if dimension is RATE:
        unit, factor = next(
            ((name, RATE.units[name]) for name in ("Gbit/s", "Mbit/s") if RATE.units[name] <= value),
            ("kbit/s", 125),
        )
    return f"{float(f'{value / factor:.3g}'):g} {unit}"


class TierFitter:
    def __init__(self, pilot: Pilot, base: Profile) -> None:
        self._pilot = pilot
        self._base = base
        self.notes: list[str] = []
        attempts = pilot.attempts
        common = attempts.tier.value_counts().index[: MOST_TIERS - 1]
        attempts["tier"] = attempts.tier.where(attempts.tier.isin(common), "other").str[:100]
        order = {tier.name: place for place, tier in enumerate(base.tiers)}
        self._names = sorted(attempts.tier.unique(), key=lambda name: (order.get(name, len(order)), name))
        usual = max(base.tiers, key=lambda tier: tier.share)
        self._like = {name: base.tiers[order[name]] if name in order else usual for name in self._names}
        if strangers := [name for name in self._names if name not in order]:
            self.notes.append(
                f"What was not measured of {', '.join(strangers)}, such as power, battery and memory, comes "
                f"from the tier {usual.name} of the base profile. Edit that, or give another --base."
            )
        self._startups = {name: self._startup(name) for name in self._names}

    def _startup(self, name: str) -> float:
        """The base's, if it has this tier and no training was quicker. One model cannot show it."""
        attempts = self._pilot.attempts
        like = self._like[name]
        seconds = (like.startup or 0) / SECOND * (like.name == name)
        ended = attempts.compute[(attempts.tier == name) & ~attempts.compute_cut]
        return seconds if seconds < ended.min() or ended.isna().all() else 0.0

    def _round_trips(self) -> pd.Series:
        """Where an attempt has none, its tier's."""
        attempts = self._pilot.attempts
        assumed = {
            name: like.round_trip.median / SECOND if like.round_trip else 0
            for name, like in self._like.items()
        }
        usual = attempts.groupby("tier").round_trip.transform("median").fillna(attempts.round_trip.median())
        return attempts.round_trip.fillna(usual).fillna(attempts.tier.map(assumed))

    def _seen(self, values: pd.Series, bound: Any = 0) -> pd.DataFrame:
        seen = self._pilot.attempts[["tier", "device"]].assign(
            log=np.log(values.where(values > 0)), bound=bound
        )
        return seen[np.isfinite(seen.log)]

    def _observations(self) -> Iterator[tuple[str, pd.DataFrame]]:
        pilot = self._pilot
        attempts = pilot.attempts
        training = attempts.compute - attempts.tier.map(self._startups)
        flops = attempts.compute_size * pilot.flops_per_example
        yield "compute", self._seen(flops / training, -attempts.compute_cut.astype(int))
        yield "round_trip", self._seen(1 / attempts.round_trip)
        for phase, key in LINKS.items():
            rows = attempts[[phase, f"{phase}_size"]].assign(round_trip=self._round_trips()).dropna()
            found = [
                link_rate(seconds, size, round_trip, pilot.round_trips[phase], pilot.control)
                for seconds, size, round_trip in rows.to_numpy().tolist()
            ]
            rates = pd.DataFrame(found, rows.index, ["rate", "is_least"], dtype=float).reindex(attempts.index)
            is_cut = attempts[f"{phase}_cut"]
            is_least = (rates.is_least > 0) | attempts.get(f"{phase}_held", False)
            # A transfer that was cut before even a fast link could end it shows nothing.
            rate = rates.rate.where(~(is_cut & is_least))
            yield key, self._seen(rate, np.where(is_cut, -1, is_least))

    def _put(self, row: Row, key: str, value: Any, basis: str, ranges: dict[str, Any]) -> None:
        row[key] = value
        row["sources"][key] = f"{self._pilot.name}: {basis}"
        row["ranges"] = {name: ends for name, ends in row["ranges"].items() if name.partition(".")[0] != key}
        row["ranges"] |= {name: list(ends) for name, ends in ranges.items() if ends[0] != ends[1]}

    @staticmethod
    def _drop(row: Row, key: str) -> None:
        row.pop(key, None)
        for table in ("sources", "ranges"):
            row[table] = {name: each for name, each in row[table].items() if name.partition(".")[0] != key}

    def _put_speed(self, row: Row, key: str, fit: fits.Fit) -> None:
        dimension, scale, power = _UNITS[key]
        low, middle, high = sorted(
            scale * speed**power for speed in (*fit.median_range(), np.exp(fit.log_median))
        )
        median = _written(dimension, middle)
        ranges: dict[str, Any] = {key: [_written(dimension, low), _written(dimension, high)]}
        if sigma := round(fit.sigma, 2):
            ranges[f"{key}.sigma"] = [round(end, 2) for end in fit.sigma_range()]
        self._put(row, key, {"median": median, "sigma": sigma} if sigma else median, fit.basis, ranges)
        for included in _PART_OF.get(key, ()):
            self._drop(row, included)

    def _put_dropout(self, row: Row) -> None:
        attempts = self._pilot.attempts.dropna(subset="dropped")
        own = attempts[attempts.tier == row["name"]]
        is_thin = len(own) < 4 * fits.THIN
        own = attempts if is_thin else own
        if own.empty:
            return
        drops = int(own.dropped.sum())
        if self._like[row["name"]].dropout.per_second and own.seconds.sum() > 0:
            found: list[Any] = [f"{3600 * each:.3g}/h" for each in fits.hazard(drops, own.seconds.sum())]
        else:  # an attempt that was cut had run about half of its risk
            is_cut = own[[f"{phase}_cut" for phase in PHASES]].any(axis=1)
            found = [float(f"{each:.3g}") for each in fits.probability(drops, len(own) - is_cut.sum() / 2)]
        if not drops:
            found = [0.0, 0.0, float(f"{fits.probability(0, len(own))[2]:.3g}")]
        basis = (
            f"{'all tiers pooled, ' * (is_thin and len(self._names) > 1)}{drops:,} of {len(own):,} attempts"
        )
        self._put(row, "dropout", found[1], basis, {"dropout": found[::2]})

    def _unmeasured(self, name: str) -> Row:
        row: Row = {"sources": {}, "ranges": {}} | self._like[name].written() | {"name": name}
        if self._like[name].name != name:  # how eager another kind of device is says nothing of this one
            row["check_in_weight"] = 1
        row["ranges"] = {
            key: ends for key, ends in row["ranges"].items() if key not in ("share", "check_in_weight")
        }
        return row

    def _put_shares(self, rows: list[Row], unseen: list[Tier]) -> None:
        """Attempts come in proportion to a tier's share times how often it checks in."""
        counts = self._pilot.attempts.tier.value_counts()
        likes = [self._like[row["name"]] for row in rows]
        pairs = zip(likes, rows, strict=True)
        eagerness = [
            1 / like.wakes_every if like.wakes_every else row["check_in_weight"] for like, row in pairs
        ]
        if len({like.wakes_every is None for like in likes}) > 1:  # the two kinds cannot be set side by side
            return
        weights = counts[self._names].to_numpy() / eagerness
        whole = 1 - sum(tier.share for tier in unseen)
        for row, weight in zip(rows, weights / weights.sum(), strict=True):
            count = int(counts[row["name"]])
            independent = min(self._pilot.attempts.device.nunique(), self._pilot.devices or np.inf)
            low, middle, high = fits.probability(independent * count / counts.sum(), independent)
            share = float(f"{whole * weight:.4g}")
            ends = (
                [float(f"{min(share * end / middle, 1):.4g}") for end in (low, high)]
                if len(rows) > 1
                else [0, 0]
            )
            self._put(row, "share", share, f"{count:,} of {counts.sum():,} attempts", {"share": ends})

    def profile(self) -> dict[str, Any]:
        """As a file would spell it."""
        attempts = self._pilot.attempts
        rows = [self._unmeasured(name) for name in self._names]
        shares = attempts.tier.value_counts(normalize=True)
        devices = self._pilot.devices
        limits = {name: max(round(devices * shares[name]), 1) for name in self._names} if devices else None
        exact = {}
        for key, seen in self._observations():
            fitted = fits.fit_tiers(seen, self._names, limits)
            exact[key] = _UNITS[key][2] * seen.log[seen.bound == 0]
            for row in rows if fitted else ():
                self._put_speed(row, key, fitted[row["name"]])
                self._drop(row, "correlations")
                if key == "compute":  # the speed holds only together with this very start-up
                    row["ranges"].pop("startup", None)
                    if not self._startups[row["name"]]:
                        self._drop(row, "startup")
            if key == "round_trip" and (attempts.round_trip == 0).all():
                for row in rows:
                    self._drop(row, key)
                    self._drop(row, "correlations")
            elif not fitted:
                why = "is too fast to show in so small a model" if len(seen) else "was not measured"
                self.notes.append(f"The {key.replace('_', ' ')} {why}, and comes from the base.")
        logs = pd.DataFrame(exact).reindex(attempts.index)
        for row in rows:
            self._put_dropout(row)
            spreads = [key for key in logs if isinstance(row.get(key), dict) and "sigma" in row[key]]
            own = logs.loc[attempts.tier == row["name"], spreads]
            if found := fits.correlations(
                own.groupby(attempts.device).first()[: limits and limits[row["name"]]]
            ):
                self._put(row, "correlations", found, f"{len(own):,} attempts", {})
        is_part = all(like.name == name for name, like in self._like.items())
        unseen = [tier for tier in self._base.tiers if is_part and tier.name not in self._like]
        if unseen:
            self.notes.append(
                f"Not in the pilot, so as in the base: {', '.join(tier.name for tier in unseen)}."
            )
        self._put_shares(rows, unseen)
        tiers = rows + [tier.written() for tier in unseen]
        total = sum(tier["share"] for tier in tiers)
        if abs(total - 1) > 0.01:
            tiers = [tier | {"share": tier["share"] / total} for tier in tiers]
        return {"description": f"Calibrated on {self._pilot.name}"[:500], "tiers": tiers}
