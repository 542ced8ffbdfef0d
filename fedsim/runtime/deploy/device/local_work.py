"""One attempt's training on a device that runs on the wall clock.

The seed of its batches and its noise comes from the operating system, so that the server cannot guess it.
"""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, Self

from fedsim.clock import SECOND
from fedsim.errors import InputError
from fedsim.learning.training.batches import examples_visited
from fedsim.protocol.device import Train
from fedsim.protocol.messages import Admit
from fedsim.protocol.terms import for_device
from fedsim.runtime.learning.update_maker import MadeUpdate, Memory, TrainingUpdateMaker, UpdateMaker
from fedsim.scenario.scenario import Scenario
from fedsim.updates.assembly import build_pipeline_spec
from fedsim.updates.update import Job

if TYPE_CHECKING:
    from fedsim.runtime.setup import Setup


@dataclass(slots=True)
class Result:
    update: MadeUpdate
    seconds_per_example: float


def _maker_of(setup: "Setup") -> UpdateMaker:
    return setup.learning.update_maker(setup.scenario, setup.pipeline_spec)


class SharedSetup:
    """Sets up once for the server's settings, which all devices of a fleet ask for."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._setup: Setup | None = None

    def make_maker(self, scenario: Scenario) -> UpdateMaker:
        from fedsim.runtime.setup import set_up

        with self._lock:
            if self._setup is None or self._setup.scenario != scenario:
                self._setup = set_up(scenario, deployed=True)
            return _maker_of(self._setup)


@dataclass(frozen=True)
class LocalWork:
    scenario: Scenario
    maker: UpdateMaker
    make_maker: Callable[[Scenario], UpdateMaker]
    """For the same examples under other settings."""
    device: int
    tier: str = ""
    notes: Sequence[str] = ()
    """How the device's own file was read."""

    @classmethod
    def on_share(cls, setup: "Setup", device: int, tier: str = "", shared: SharedSetup | None = None) -> Self:
        """With the examples that the scenario's partition deals to this device."""
        return cls(setup.scenario, _maker_of(setup), (shared or SharedSetup()).make_maker, device, tier)

    @classmethod
    def on_own_data(
        cls, scenario: Scenario, data: Path, schema: Path | None, device: int, tier: str = ""
    ) -> Self:
        from fedsim.learning.data.schema import read_schema
        from fedsim.learning.device_task import DeviceTask

        if scenario.attack.share:
            raise InputError("attack: is simulated, so it cannot go with a device's own --data")
        notes: list[str] = []

        def make_maker(scenario: Scenario) -> UpdateMaker:
            task = DeviceTask(scenario, data, read_schema(schema) if schema else None, tier=tier)
            notes[:] = task.notes
            spec = build_pipeline_spec(scenario, task.layout, deployed=True, local=task.training.local)
            return TrainingUpdateMaker(scenario, spec, task.training.count, task.trainer.train)

        return cls(scenario, make_maker(for_device(scenario)), make_maker, device, tier, notes)

    def under(self, scenario: Scenario) -> Self:
        return replace(self, scenario=scenario, maker=self.make_maker(scenario))

    def plan(self, admit: Admit, seconds_per_example: float) -> Job:
        """`seconds_per_example` is the speed to plan for."""
        examples = self.maker.examples(self.device)
        seed = secrets.randbits(63)
        job = self.maker.plan(self.device, examples, admit, seed, seconds_per_example * SECOND)
        job.tier = self.tier
        return job

    def run(self, job: Job, order: Train, memory: Memory) -> Result:
        started = time.perf_counter()
        update = self.maker.make(job, order.model, memory)
        visited = examples_visited(job, self.scenario.training)
        return Result(update, (time.perf_counter() - started) / visited if visited else 0.0)
