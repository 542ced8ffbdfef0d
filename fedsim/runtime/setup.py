"""Reads everything that a scenario names, so that bad input is refused before any work starts."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from fedsim.errors import InputError
from fedsim.learning.flower import FlowerClients
from fedsim.learning.objects import Objects
from fedsim.protocol.notes import protocol_notes
from fedsim.results.analysis.refusals import caps_spent_on_check_ins
from fedsim.runtime.learning.side import LearningSide
from fedsim.runtime.learning.timing_only import TimingOnly
from fedsim.scenario.learning.task import SizeOnly
from fedsim.scenario.learning.vertical import Vertical
from fedsim.scenario.plugins import find_plugin
from fedsim.scenario.scenario import Scenario
from fedsim.scenario.tables import Plugin
from fedsim.updates.assembly import build_pipeline_spec
from fedsim.updates.pipeline import PipelineSpec
from fedsim.updates.update import Vector
from fedsim.world.population.population import Population
from fedsim.world.workload import Workload

if TYPE_CHECKING:
    from fedsim.learning.task import Task


@dataclass(frozen=True)
class Setup:
    """Good for one run: the spec's stages keep state."""

    scenario: Scenario
    population: Population
    learning: LearningSide
    workload: Workload
    pipeline_spec: PipelineSpec

    @property
    def task(self) -> "Task | None":
        return self.learning.task

    @property
    def initial_weights(self) -> Vector | None:
        return self.learning.initial_weights

    def describe(self, attempts: dict[str, Any]) -> dict[str, Any]:
        """The columns of attempts.parquet that follow from the device and from the other columns."""
        users = self.learning.users_of(attempts["device"])
        named = {} if users is None else {"user": pa.array(users, pa.string())}
        return self.population.describe(attempts) | named

    def work_by_tier(self) -> dict[str, float]:
        """The cost of each tier's training, relative to the built-in training of the whole model."""
        spec = self.pipeline_spec
        return {
            tier.name: spec.work_share * spec.local.work.get(tier.name, 1) for tier in self.population.tiers
        }

    def server_notes(self) -> list[str]:
        return [*self.pipeline_spec.notes(), *protocol_notes(self.scenario)]

    def notes(self) -> list[str]:
        return [*self.population.notes, *self.learning.notes(), *self.server_notes()]


def _learning_side(scenario: Scenario, population: Population, objects: Objects | None) -> LearningSide:
    """The sides that train are imported late, since they load torch."""
    table = scenario.task
    if isinstance(table.model, SizeOnly):
        return TimingOnly.of_size(table.model, table.examples_per_device)
    if isinstance(table.dataset, Vertical):
        from fedsim.runtime.learning.vertical import VerticalSide

        return VerticalSide(scenario, table.dataset)
    if isinstance(choice := scenario.training.client, Plugin) and isinstance(
        clients := find_plugin(choice, "training.client"), FlowerClients
    ):
        from fedsim.runtime.learning.flower import FlowerSide

        return FlowerSide(scenario, clients, objects or Objects())
    from fedsim.learning.task import build_task
    from fedsim.runtime.learning.horizontal import Horizontal

    return Horizontal(build_task(scenario, population, objects), scenario)


def set_up(scenario: Scenario, deployed: bool = False, objects: Objects | None = None) -> Setup:
    if deployed and isinstance(scenario.task.dataset, Vertical):
        raise InputError("vertical training can be simulated, but not deployed")
    population = Population(scenario)
    learning = _learning_side(scenario, population, objects)
    spec = build_pipeline_spec(scenario, learning.layout, deployed, learning.local)
    learning.join_pipeline(spec)
    workload = Workload.of(
        scenario, learning.layout.size, learning.flops_per_example, learning.footprint, population.tiers
    )
    if not deployed:
        population.check_memory(workload)
        population.notes += population.warnings() + caps_spent_on_check_ins(scenario, population, workload)
    return Setup(scenario, population, learning, workload, spec)
