"""What the pipeline must know of a task's own training, and the stages that carry its results.

The server and every device learn it from the same trial, so they agree on the lengths of messages.
"""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fedsim.scenario.scenario import Scenario
from fedsim.state import stored_as
from fedsim.updates.stage import OnDevice, Stage
from fedsim.updates.update import Aggregate, Update, Vector

_KEY = "client"
_SERVERS_METRICS = {
    *("accuracy", "top3_accuracy", "perplexity", "rmse", "mae", "r2", "equal_error_rate"),
    *("epsilon", "delta", "noise_multiplier", "clip"),
    *("learning_rate", "empty_round", "secure_seconds", "collection_seconds", "cdn_origin_bytes"),
}


@dataclass(frozen=True)
class LocalTraining:
    is_own: bool = False
    uses_memory: bool = False
    metrics: tuple[str, ...] = ()
    work: dict[str, float] = field(default_factory=dict)
    """By tier, relative to the built-in training of the whole model."""
    places: dict[str, NDArray[np.int64]] = field(default_factory=dict)
    """For each tier with a narrower model: where its values lie in the whole vector."""
    warnings: list[str] = field(default_factory=list)


@stored_as("client_results", metrics="_metrics")
class ClientResults(Stage):
    """Hands a device's memory to its training and back, and averages its metrics over the examples."""

    needs_memory = True

    def __init__(self, local: LocalTraining, is_private: bool, is_personal: bool) -> None:
        # An attempt must begin after its device's last receipt, which only the end of its download assures.
        self.may_change_work = local.uses_memory
        self._local = local
        self._names = () if is_private else local.metrics
        self._is_personal = is_personal
        self._metrics: dict[str, float] = {}

    def sends_up(self) -> dict[str, int]:
        return {_KEY: 2 * len(self._names)} if self._names else {}

    def before_training(self, device: OnDevice) -> None:
        device.job.memory = device.memory.get(_KEY)

    def on_device(self, update: Update, device: OnDevice) -> None:
        device.memory.pop(_KEY, None)
        if update.memory:
            device.memory[_KEY] = update.memory
        if self._names:
            values = np.array([update.metrics.get(name, math.nan) for name in self._names])
            counts = update.examples * np.isfinite(values)
            update.extras[_KEY] = np.array([*counts, *counts * np.where(counts, values, 0)], np.float32)

    def on_aggregate(self, aggregate: Aggregate) -> None:
        if _KEY in aggregate.extras:
            named = zip(self._names, *aggregate.extras[_KEY].reshape(2, -1).tolist(), strict=True)
            self._metrics = {name: total / count for name, count, total in named if count > 0.5}

    def metrics(self) -> dict[str, float]:
        """A client's name never stands in for one that the summary or a stop reads as the server's."""
        return {
            f"train_{name}" if name in _SERVERS_METRICS else name: value
            for name, value in self._metrics.items()
        }

    def evaluate(self, task: object, weights: Vector) -> dict[str, float]:
        """Without its local tensors the server's model cannot be scored, so the devices' scores stand."""
        names = ("loss", "accuracy") if self._is_personal else ()
        return {name: self._metrics[key] for name in names if (key := f"personal_{name}") in self._metrics}

    def notes(self) -> list[str]:
        notes = list(self._local.warnings)
        if len(set(factors := [f"{work:.2g}" for work in self._local.work.values()])) > 1:
            by_tier = ", ".join(map(" ".join, zip(self._local.work, factors, strict=True)))
            notes.append(
                f"Against the built-in training of the whole model, the tiers do this much work: {by_tier}."
            )
        elif factors and factors[0] != "1":
            notes.append(f"Local training is {factors[0]} times the work of the built-in training.")
        if self._local.metrics and not self._names:
            notes.append(
                "Devices send no metrics or scores, because the clip and the noise do not cover them."
            )
        return notes


@stored_as("narrow_models", weights="_weights")
class NarrowModels(Stage):
    """Averages each value over only those updates whose models have it."""

    needs_single_updates = True

    def __init__(self, local: LocalTraining) -> None:
        self._places = local.places
        self._weights: dict[str, float] = {}
        """Of the round's updates, by tier. The whole model's are under the empty name."""

    def on_arrival(self, update: Update, current: Vector) -> None:
        tier = update.traits.get("tier", "")
        tier = tier if tier in self._places else ""
        self._weights[tier] = self._weights.get(tier, 0.0) + update.weight
        if (
            tier and update.staleness
        ):  # FedBuff moves all buffers towards the old version, even those it lacks
            own = np.zeros_like(update.delta)
            own[self._places[tier]] = update.delta[self._places[tier]]
            update.delta = own

    def on_aggregate(self, aggregate: Aggregate) -> None:
        covering = np.zeros(len(aggregate.total))
        for tier, weight in self._weights.items():
            covering[self._places.get(tier, ...)] += weight
        factors = sum(self._weights.values()) / np.where(covering > 0, covering, 1)
        aggregate.total = (aggregate.total * factors).astype(np.float32)
        self._weights = {}

    def on_discard(self) -> None:
        self._weights = {}


def local_training_stages(scenario: Scenario, local: LocalTraining) -> list[Stage]:
    """They come first on a device, and so last on the server, when an update's weight is final."""
    if not local.is_own:
        return []
    results = ClientResults(local, scenario.privacy.clip is not None, bool(scenario.task.local))
    return [NarrowModels(local), results] if local.places else [results]
