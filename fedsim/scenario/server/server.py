"""The `server` table: when a round closes, who is admitted, and how updates become a version.

It checks its own keys. What cannot go with another table is in `scenario/combinations.py`.
"""

import math
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fedsim.scenario.passed import is_object
from fedsim.scenario.server.aggregator import AggregatorChoice, Mean
from fedsim.scenario.server.optimizer import OptimizerChoice, Sgd
from fedsim.scenario.server.selector import (
    FirstCome,
    Gathering,
    Groups,
    Oracle,
    SelectorChoice,
)
from fedsim.scenario.tables import Choice, Count, NonNegative, Plugin, Positive, Share, Table, as_list
from fedsim.scenario.units import Delay, Duration


class FedAvg(Table):
    """Updates are sent and combined as they are."""

    kind: Literal["fedavg"] = "fedavg"


class FedNova(Table):
    """Each update is divided by its local steps, so that devices that did more work do not count more."""

    kind: Literal["fednova"] = "fednova"
    proximal_steps: Literal["local", "discounted"] = Field(
        "local",
        description="With `training.proximal`, the mean update is multiplied by the devices' `local` steps, "
        "as FedNova's authors do, or by those steps as `discounted` by the proximal term, which is slower.",
    )


class Scaffold(Table):
    """Control variates correct each device's drift. They double the bytes, and devices must keep them."""

    kind: Literal["scaffold"] = "scaffold"


class QFfl(Table):
    """q-FFL, solved by q-FedAvg: devices that the model serves badly count more."""

    kind: Literal["qffl"] = "qffl"
    q: NonNegative = Field(1, le=20, description="Updates count by their loss to this power; 0 is FedAvg.")


class Reweighting(Groups):
    """Weight each update by its group's share of the population over its share of the updates so far."""

    kind: Literal["participation"] = "participation"
    max_weight: Positive = Field(10, ge=1, description="Larger weights are cut to this.")


_Mode = Annotated[Literal["sync", "fedbuff", "fedasync"], BeforeValidator(lambda text: str(text).lower())]


def _as_plugins(value: object) -> object:
    listed = as_list(value)
    for each in listed:
        kind = each.get("kind") if isinstance(each, dict) else getattr(each, "kind", each)
        if not (is_object(each) or is_object(kind) or (isinstance(kind, str) and ":" in kind)):
            raise ValueError(
                f'{each!r} should look like "module:Object" or {{ kind = "module:Object", ... }}'
            )
    return [{"kind": each} if isinstance(each, str) or is_object(each) else each for each in listed]


class ServerTable(Table):
    mode: _Mode = Field("sync", description="`sync`, `fedbuff` or `fedasync`.")
    cohort: Count = Field(100, description="Sync: the updates that close a round.")
    over_selection: Positive = Field(1, ge=1, description="Sync: admit this many times the cohort.")
    deadline: Duration | None = Field(None, description="Sync: close a round this long after it opened.")
    round_interval: Duration | None = Field(
        None, description="Sync: the least time from one round's opening to the next."
    )
    min_updates: Count = Field(1, description="Sync: a round with fewer is abandoned.")
    concurrency: Count = Field(100, description="Asynchronous modes: the most attempts at one time.")
    buffer: Count = Field(10, description="FedBuff: the updates in one round.")
    max_staleness: int | None = Field(
        None, ge=0, description="Asynchronous modes: discard updates that are more versions behind."
    )
    staleness_exponent: NonNegative = Field(
        0.5, le=10, description="Asynchronous modes: an update is divided by (1 + staleness) to this power."
    )
    mixing: Share = Field(0.6, gt=0, description="FedAsync: the part of the model that a fresh one replaces.")
    selector: SelectorChoice = Field(FirstCome(), description="Who is admitted.")
    pace: Duration | None = Field(
        None, description="Pace steering: devices that are turned away get times to return, this far apart."
    )
    algorithm: Annotated[FedAvg | FedNova | Scaffold | QFfl, Choice()] = Field(
        FedAvg(), description="What devices send, and how much each counts."
    )
    reweighting: Annotated[Reweighting | None, Choice()] = Field(
        None, description="Corrects for groups that take part too seldom or too often."
    )
    transforms: Annotated[list[Plugin], BeforeValidator(_as_plugins)] = Field(
        [], description="Your own stages of the update pipeline, each as `module:Object`."
    )
    aggregator: AggregatorChoice = Field(Mean(), description="How updates are combined.")
    optimizer: OptimizerChoice = Field(Sgd(), description="How the model takes the result.")
    compute_per_round: Delay = Field(0, description="Time to make a version, during which none is admitted.")
    compute_per_update: Delay = Field(0, description="Added to that for each update in the round.")

    @property
    def is_oracle(self) -> bool:
        """The oracle loses no device, and has neither over-selection nor a deadline: all three are biased."""
        return isinstance(self.selector, Oracle)

    @property
    def round_deadline(self) -> int | None:
        """`deadline`, where it has an effect."""
        return self.deadline if self.mode == "sync" and not self.is_oracle else None

    @property
    def weighs_updates(self) -> str | None:
        """The setting, if any, that gives each update a weight of its own."""
        if self.reweighting:
            return "server.reweighting"
        return None if isinstance(self.algorithm, FedAvg) else f"server.algorithm = {self.algorithm.kind!r}"

    @property
    def updates_per_round(self) -> int:
        return {"sync": self.cohort, "fedbuff": self.buffer, "fedasync": 1}[self.mode]

    @property
    def places(self) -> int:
        """The devices admitted to a synchronous round, or at one time in the other modes."""
        if self.mode != "sync":
            return self.concurrency
        # Rounded first: 100 × 1.1 is just over 110 in floating point.
        return self.cohort if self.is_oracle else math.ceil(round(self.cohort * self.over_selection, 6))

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.mode == "sync" and self.min_updates > self.cohort:
            raise ValueError(f"min_updates ({self.min_updates}) is more than cohort ({self.cohort})")
        window = self.selector.window if isinstance(self.selector, Gathering) else 0
        if self.mode == "sync" and self.deadline and window >= self.deadline:
            raise ValueError(
                "the selector's window is part of the round, so it must be shorter than deadline"
            )
        if self.mode == "fedasync" and self.weighs_updates:
            raise ValueError(f"{self.weighs_updates} compares a round's updates, and fedasync has only one")
        if self.round_interval and self.mode != "sync":
            raise ValueError(f"round_interval needs mode = sync: in {self.mode}, rounds do not open")
        if self.is_oracle and self.pace:
            raise ValueError("the oracle has any device at any time, so there is no pace to steer")
        return self
