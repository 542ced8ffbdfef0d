"""What the runtime asks of the learning side of a run: updates, scores and a saved model.

`set_up` chooses one of `timing_only`, `horizontal`, `vertical` and `flower`, so that neither the round loop
nor a device has to ask whether the run trains.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedsim.runtime.learning.update_maker import UpdateMaker
from fedsim.scenario.scenario import Scenario
from fedsim.updates.local_training import LocalTraining
from fedsim.updates.pipeline import PipelineSpec, ServerHalf
from fedsim.updates.update import Layout, Vector
from fedsim.world.population.population import Population
from fedsim.world.traces.intervals import Ints
from fedsim.world.workload import Footprint

if TYPE_CHECKING:
    from fedsim.learning.task import Task


class LearningSide(ABC):
    layout: Layout
    flops_per_example: float
    local = LocalTraining()
    footprint = Footprint()
    initial_weights: Vector | None = None
    task: "Task | None" = None
    """For analyses that need the devices' own examples."""

    @abstractmethod
    def examples(self, device: int) -> int:
        """How many examples the device trains on."""

    def examples_of(self, devices: Ints) -> Ints:
        return np.fromiter(map(self.examples, devices.tolist()), np.int64, len(devices))

    def users_of(self, devices: Ints) -> list[str] | None:
        """The names of the users or partitions whose examples these devices hold. None if there are none."""
        return None

    def round_metrics(self, number: int) -> dict[str, float]:
        return {}

    @abstractmethod
    def update_maker(self, scenario: Scenario, spec: PipelineSpec) -> UpdateMaker: ...

    @abstractmethod
    def join_pipeline(self, spec: PipelineSpec) -> None:
        """Give the pipeline what only the data can tell."""

    @abstractmethod
    async def evaluate(self, pipeline: ServerHalf) -> dict[str, float]:
        """The scores of the current version."""

    @abstractmethod
    def has_diverged(self, pipeline: ServerHalf, scores: dict[str, float]) -> bool: ...

    @abstractmethod
    def save(self, pipeline: ServerHalf, folder: Path) -> str | None:
        """Write the current version to the run folder, and return its SHA-256."""

    def describe(self) -> dict[str, Any]:
        """Entries for the summary."""
        return {"training_path": None, "fingerprints": {}}

    def score_groups(self, population: Population, seed: int) -> dict[str, Any]:
        """The scores of the saved model for groups of devices."""
        return {}

    def notes(self) -> list[str]:
        return []


class TrainingSide(LearningSide):
    """A side that has weights."""

    @abstractmethod
    def _write_model(self, weights: Vector, folder: Path) -> None: ...

    @staticmethod
    def _weights(pipeline: ServerHalf) -> Vector:
        assert pipeline.weights is not None
        return pipeline.weights

    def has_diverged(self, pipeline: ServerHalf, scores: dict[str, float]) -> bool:
        return not (np.isfinite(self._weights(pipeline)).all() and math.isfinite(scores.get("loss", 0)))

    def save(self, pipeline: ServerHalf, folder: Path) -> str:
        self._write_model(self._weights(pipeline), folder)
        return hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()
