"""Fits a profile to what a deployed server has measured, for a first look. `fedsim calibrate` does more."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import tomli_w

from fedsim.scenario.units import RATE, TIME, TIME_PER_EXAMPLE
from fedsim.scenario.world.figures import Spread
from fedsim.scenario.world.profile import Profile
from fedsim.state import stored_as

NAME = "observed-profile.toml"
MAX_TIERS = 100
_DIMENSIONS = {"compute": TIME_PER_EXAMPLE, "uplink": RATE, "downlink": RATE, "round_trip": TIME}
_UNSEEN = (
    "compute_power",
    "radio_power",
    "send_power",
    "receive_power",
    "tail_power",
    "wake_energy",
    "radio_tail",
    "battery",
    "idle_power",
    "recharged",
    "data_cap",
)


@stored_as("observed_profile", attempts="_attempts", dropped="_dropped", logs="_logs")
class ObservedProfile:
    def __init__(self) -> None:
        self._attempts: Counter[str] = Counter()
        self._dropped: Counter[str] = Counter()
        self._logs: dict[tuple[str, str], list[float]] = {}
        """The count, the sum and the sum of squares of the logarithms, by tier and key."""

    def tier(self, claimed: str) -> str:
        """The name under which a device's claim is filed. Strangers cannot make the list long."""
        fits = 0 < len(claimed) <= 100 and claimed.isprintable()
        return claimed if fits and (claimed in self._attempts or len(self._attempts) < MAX_TIERS) else "other"

    def add(self, tier: str, measured: dict[str, float], dropped: bool) -> None:
        tier = self.tier(tier)
        self._attempts[tier] += 1
        self._dropped[tier] += dropped
        for key, value in measured.items():
            if 1 <= value < 1e15:
                sums = self._logs.setdefault((tier, key), [0.0, 0.0, 0.0])
                for power in range(3):
                    sums[power] += math.log(value) ** power

    def _fit(self, tier: str, key: str) -> Spread:
        count, total, squares = self._logs[tier, key]
        sigma = math.sqrt(max(0, squares - total**2 / count) / max(count - 1, 1))
        median = float(f"{math.exp(total / count):.3g}")
        return Spread(median, min(round(sigma, 2), 3), _DIMENSIONS[key])

    def as_toml(
        self, assumed: Profile, flops_per_example: float, work: Mapping[str, float] | None = None
    ) -> str | None:
        """What was never measured is taken from the `assumed` tier of that name, or its first, and listed.

        `work` is by tier, relative to `flops_per_example`.
        """
        if not self._attempts:
            return None
        tiers = []
        total = self._attempts.total()
        lines = [f"Observed in {total:,} attempts. Shares are of attempts, so they include check-in weights."]
        for name, attempts in sorted(self._attempts.items()):
            like = next((tier for tier in assumed.tiers if tier.name == name), assumed.tiers[0])
            stated = like.model_dump(mode="json", exclude_none=True)
            row: dict[str, Any] = {"name": name, "share": attempts / total}
            if unseen := {key: stated[key] for key in _UNSEEN if key in stated}:
                row |= unseen
                lines.append(
                    f"Not measured, so taken from the tier {like.name!r}: {', '.join(unseen)} of {name!r}."
                )
            sources = dict.fromkeys(("share", "dropout"), f"observed in {attempts:,} attempts")
            for key in _DIMENSIONS:
                if (name, key) in self._logs:
                    row[key] = self._fit(name, key).format()
                    sources[key] = f"observed in {self._logs[name, key][0]:,.0f} attempts"
                else:
                    lines.append(f"Not measured, so assumed: {key} of {name!r}.")
                    source = key if key in stated else "capacity"
                    row |= {source: stated[source]} if source in stated else {}
            if "compute" in sources:
                share = work.get(name, max(work.values())) if work else 1
                row["compute_model"] = {"flops_per_example": max(flops_per_example * share, 1.0)}
            elif "compute_model" in stated:
                row["compute_model"] = stated["compute_model"]
            tiers.append(row | {"dropout": round(self._dropped[name] / attempts, 4), "sources": sources})
        return "".join(f"# {line}\n" for line in lines) + tomli_w.dumps({"tiers": tiers})
