"""How long a virtual device takes for its work, and when it drops out.

The simulated fleet charges these times to its clock, and `fedsim fleet` sleeps for them. Dropouts are drawn
from the seed, the device and its count of attempts, so both fleets lose the same attempts.
"""

from typing import Any

import numpy as np

from fedsim.clock import SECOND
from fedsim.draws import Draws
from fedsim.learning.training.batches import work
from fedsim.runtime.setup import Setup
from fedsim.updates.update import Job
from fedsim.world.population.dropouts import time_to_dropout
from fedsim.world.population.population import Traits


class DeviceModel:
    """Times are in nanoseconds, over links that are the device's alone. Traits may be columns."""

    def __init__(self, setup: Setup) -> None:
        scenario = setup.scenario
        self._settings = scenario.training
        self._population = setup.population
        self._flops_per_example = setup.workload.flops_per_example
        spec = setup.pipeline_spec
        self.tier_names = [tier.name for tier in setup.population.tiers]
        self._lengths = np.transpose([spec.body_lengths(name) for name in self.tier_names])
        self._work_shares = np.array(list(setup.work_by_tier().values()))
        self.dropouts = Draws(scenario.seed, "dropout")
        self._loses_devices = not scenario.server.is_oracle

    def time_per_example(self, traits: Traits) -> float:
        return traits.time_per_example * self._work_shares[traits.tier]

    def time_for(self, traits: Traits, examples: Any) -> Any:
        training = examples * traits.time_per_example * self._work_shares[traits.tier]
        return training + self._population.startups[traits.tier]

    def training_time(self, traits: Traits, job: Job) -> float:
        return self.time_for(traits, work(job, self._settings))

    def usual_training_time(self, traits: Traits, examples: Any) -> Any:
        """Without planning each job, and so only to within a step."""
        settings = self._settings
        visited = np.minimum(
            settings.epochs_for(examples) * examples, (settings.steps or np.inf) * settings.batch_size
        )
        visited = np.minimum(visited, (settings.time_budget or np.inf) / self.time_per_example(traits))
        return self.time_for(traits, visited)

    def body_lengths(self, tiers: Any) -> tuple[Any, Any]:
        """Of the model and of the update, for devices of these tiers."""
        return self._lengths[0][tiers], self._lengths[1][tiers]

    def protocol_time(self, tier: int, time_per_example: float, flops: float) -> float:
        """For work that is not training, such as masking."""
        per_flop = time_per_example / self._flops_per_example
        if not self._population.scales_with_model[tier]:
            # A time per example says nothing about other work, which is assumed to run at 1 GFLOP/s or more.
            per_flop = min(per_flop, SECOND / 1e9)
        return flops * per_flop

    def download_time(self, traits: Traits) -> float:
        return self._lengths[0][traits.tier] / traits.downlink * SECOND

    def upload_time(self, traits: Traits) -> float:
        return self._lengths[1][traits.tier] / traits.uplink * SECOND

    def attempt_time(self, traits: Traits, job: Job) -> float:
        return self.download_time(traits) + self.training_time(traits, job) + self.upload_time(traits)

    def dropout(self, tier: int) -> tuple[float, float]:
        """The probability for an attempt, and the hazard per second."""
        dropout = self._population.tiers[tier].dropout
        return (dropout.probability or 0.0, dropout.per_second or 0.0) if self._loses_devices else (0.0, 0.0)

    def time_to_dropout(self, traits: Traits, participation: int, job: Job) -> float:
        """From admission. Infinite if the device stays."""
        draw = self.dropouts.uniform(traits.device, participation)
        return time_to_dropout(
            draw, *self.dropout(traits.tier), traits.round_trip + self.attempt_time(traits, job)
        )
