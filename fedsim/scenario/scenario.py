"""A whole scenario, as its tables. Make one with `load`, which also runs the checks in `combinations`."""

from pydantic import Field

from fedsim.scenario.deployment import DeploymentTable
from fedsim.scenario.learning.evaluation import EvaluationTable
from fedsim.scenario.learning.task import SizeOnly, TaskTable
from fedsim.scenario.learning.training import TrainingTable
from fedsim.scenario.prices import PricesTable
from fedsim.scenario.report import ReportTable
from fedsim.scenario.run import RunTable, StopTable
from fedsim.scenario.server.server import ServerTable
from fedsim.scenario.tables import Table
from fedsim.scenario.updates.attack import AttackTable
from fedsim.scenario.updates.compression import CompressionTable
from fedsim.scenario.updates.privacy import PrivacyTable
from fedsim.scenario.updates.secure_aggregation import SecureAggregationTable
from fedsim.scenario.world.network import NetworkTable
from fedsim.scenario.world.outage import Outage
from fedsim.scenario.world.population import PopulationTable
from fedsim.scenario.world.regions import RegionsTable


class Scenario(Table):
    seed: int = Field(0, ge=0, lt=2**63, description="Decides every random draw.")
    population: PopulationTable
    task: TaskTable
    training: TrainingTable = Field(default_factory=TrainingTable)
    server: ServerTable = Field(default_factory=ServerTable)
    network: NetworkTable = Field(default_factory=NetworkTable)
    evaluation: EvaluationTable = Field(default_factory=EvaluationTable)
    compression: CompressionTable = Field(default_factory=CompressionTable)
    privacy: PrivacyTable = Field(default_factory=PrivacyTable)
    secure_aggregation: SecureAggregationTable = Field(default_factory=SecureAggregationTable)
    attack: AttackTable = Field(default_factory=AttackTable)
    report: ReportTable = Field(default_factory=ReportTable)
    prices: PricesTable = Field(default_factory=PricesTable)
    deployment: DeploymentTable = Field(default_factory=DeploymentTable)
    regions: RegionsTable = Field(default_factory=RegionsTable)
    outages: list[Outage] = Field([], max_length=1000, description="Scheduled outages.")
    run: RunTable = Field(default_factory=RunTable)
    stop: StopTable

    @property
    def timing_only(self) -> bool:
        return isinstance(self.task.model, SizeOnly)

    @property
    def participation_cap(self) -> int | None:
        caps = (self.population.max_participations, self.privacy.max_participations)
        return min((cap for cap in caps if cap is not None), default=None)
