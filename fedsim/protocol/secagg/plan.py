"""What the server and the devices of a secure run take from the scenario.

Each side works it out for itself. A deployment with a real model always encrypts.
"""

from dataclasses import dataclass

from fedsim.errors import InputError
from fedsim.protocol.secagg.messages import SEALED
from fedsim.scenario.scenario import Scenario
from fedsim.state import stored_as
from fedsim.updates.pipeline import PipelineSpec
from fedsim.updates.privacy.ring import Ring


@stored_as("secure_plan")
@dataclass(frozen=True, slots=True)
class SecurePlan:
    ring: Ring
    threshold: int
    private: bool
    """Under differential privacy all devices weigh the same, and disclose no statistics."""
    encrypts: bool
    timing_only: bool

    @property
    def longest_body(self) -> int:
        return max(self.ring.packed_size, self.ring.cohort * SEALED)


def plan_secure(scenario: Scenario, spec: PipelineSpec, deployed: bool) -> SecurePlan:
    table = scenario.secure_aggregation
    cohort = scenario.server.cohort
    layout = spec.layout
    if deployed and table.cost_only and not scenario.timing_only:
        raise InputError(
            "secure_aggregation.cost_only sends updates without masks, so it is only for simulation"
        )
    for stage in spec.stages:
        if stage.needs_single_updates:
            raise InputError(f"secure_aggregation hides single updates, which {type(stage).__name__} needs")
    buffers = layout.size - layout.trainable
    extras = tuple(spec.extras_up.items())
    return SecurePlan(
        Ring(spec.length - buffers, buffers, extras, *table.quantization(scenario.compression), cohort),
        table.least_devices(cohort),
        private=scenario.privacy.clip is not None,
        encrypts=not (table.cost_only or scenario.timing_only),
        timing_only=scenario.timing_only,
    )
