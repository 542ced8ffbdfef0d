"""Scores on devices' own examples: as a server would hear them, and after fine-tuning.

These stages only measure. Neither changes an update's delta or a version of the model.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.draws import Draws
from fedsim.scenario.scenario import Scenario
from fedsim.state import stored_as
from fedsim.updates.stage import OnDevice, Stage
from fedsim.updates.update import Aggregate, Job, Update, Vector

SAMPLE = 200
_SCORES = ("loss", "accuracy")


def _sample(scenario: Scenario) -> list[int]:
    """Devices drawn uniformly, as only a simulator can."""
    size = scenario.population.size
    return Draws(scenario.seed, "scored devices").generator().choice(size, min(size, SAMPLE), False).tolist()


def _score(task: Any, weights: Vector, inputs: NDArray[Any], labels: NDArray[Any]) -> NDArray[np.float64]:
    """The number of examples, and the scores times that number. NaN for a score that the task lacks."""
    if not task.kind.counted(labels).any():
        return np.zeros(3)
    [scores] = task.scorer.score_parts(weights, inputs, labels, [slice(None)])
    return len(labels) * np.array([1, *(scores.get(name, np.nan) for name in _SCORES)])


def _means(prefix: str, sums: NDArray[Any]) -> dict[str, float]:
    named = zip(_SCORES, sums[1:], strict=True) if sums[0] > 0 else ()
    return {f"{prefix}_{name}": float(total / sums[0]) for name, total in named if np.isfinite(total)}


@stored_as("device_evaluation", metrics="_metrics", fair="_fair")
class DeviceEvaluation(Stage):
    """Each update carries the score of the version that its device downloaded."""

    def __init__(self, scenario: Scenario, deployed: bool) -> None:
        # Where devices score models of their own, a gap to the server's version is no bias of selection.
        is_comparable = not (deployed or scenario.task.local or scenario.task.widths)
        self._devices = _sample(scenario) if is_comparable else []
        self._metrics: dict[str, float] = {}
        self._fair: dict[str, float] = {}
        """The current version's scores on uniformly drawn devices, if it was evaluated."""

    def sends_up(self) -> dict[str, int]:
        return {"scores": 4}

    def before_training(self, device: OnDevice) -> None:
        device.job.evaluates = True

    def on_device(self, update: Update, device: OnDevice) -> None:
        scores = np.array([update.start_loss, update.start_accuracy])
        known = np.isfinite(scores)
        counts = update.examples * known
        update.extras["scores"] = np.array([*counts, *counts * np.where(known, scores, 0)], np.float32)

    def on_aggregate(self, aggregate: Aggregate) -> None:
        named = zip(_SCORES, *aggregate.extras["scores"].reshape(2, -1).tolist(), strict=True)
        heard = {f"device_{name}": total / count for name, count, total in named if count > 0}
        biases = {f"{name}_bias": heard[name] - fair for name, fair in self._fair.items() if name in heard}
        self._metrics = heard | biases
        self._fair = {}

    def metrics(self) -> dict[str, float]:
        return self._metrics

    def evaluate(self, task: Any, weights: Vector) -> dict[str, float]:
        """Kept for the next round, whose devices score this version."""
        scores = (_score(task, weights, *task.data.load(device)) for device in self._devices)
        self._fair = _means("device", sum(scores, np.zeros(3)))
        return {}


@stored_as("hold_out")
@dataclass(frozen=True)
class Split:
    """Sets aside a quarter of a device's examples."""

    seed: int

    def rows(self, count: int) -> list[NDArray[np.int64]]:
        """Those to score on, and those to train on."""
        return np.split(np.random.default_rng(self.seed).permutation(count), [count // 4])

    def __call__(self, inputs: NDArray[Any], labels: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        _, kept = self.rows(len(labels))
        return inputs[kept], labels[kept]


class Personalization(Stage):
    """A measurement by the simulator: it sends nothing, takes no virtual time and changes no version."""

    def __init__(self, scenario: Scenario) -> None:
        self._devices = _sample(scenario)
        self._rate = scenario.training.learning_rate
        self._seeds = Draws(scenario.seed, "fine-tuning")

    def _job(self, device: int, count: int, tier: str) -> Job:
        seed = self._seeds.integer(device)
        return Job(device, seed, 0, count - count // 4, self._rate, transform=Split(seed), tier=tier)

    def evaluate(self, task: Any, weights: Vector) -> dict[str, float]:
        counts = {device: task.data.count(device) for device in self._devices}
        jobs = [
            self._job(device, count, task.tier_of(device)) for device, count in counts.items() if count >= 4
        ]
        before = np.zeros(3)
        after = np.zeros(3)
        size = task.trainer.chunk_size
        for chunk in (jobs[start : start + size] for start in range(0, len(jobs), size)):
            for job, update in zip(chunk, task.trainer.train(weights, chunk), strict=True):
                inputs, labels = task.data.load(job.device)
                aside, _ = job.transform.rows(len(labels))
                before += _score(task, weights, inputs[aside], labels[aside])
                after += _score(task, weights + update.delta, inputs[aside], labels[aside])
        return _means("unpersonalized", before) | _means("personalized", after)

    def notes(self) -> list[str]:
        return [
            f"Personalised scores are from {len(self._devices)} devices, drawn uniformly. Each fine-tuned on "
            "three quarters of its examples and was scored on the rest, which the shared model may have seen."
        ]
