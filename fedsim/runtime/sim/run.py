"""Starts a simulation with its workers and its broker, and records it in a run folder."""

import gc
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from threading import Event
from typing import TYPE_CHECKING, Any

import numpy as np

from fedsim.protocol.roles import build_coordinator, build_device_role
from fedsim.results.analysis.turned_away import ClosedTime
from fedsim.results.recorder import Recorder
from fedsim.runtime.checkpoint import Checkpoints
from fedsim.runtime.recording import conclude, record_rounds
from fedsim.runtime.setup import Setup
from fedsim.runtime.sim.training import start_training
from fedsim.runtime.sim.transport import open_transport
from fedsim.state import stored_as

if TYPE_CHECKING:
    from fedsim.runtime.sim.simulation import Simulation


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Attempts leave no cycles behind, and scanning those in flight would take a quarter of the time."""
    gc.collect(1)  # an earlier simulation's arrays hang in cycles, and would pile up
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 50, 1000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@asynccontextmanager
async def open_simulation(
    setup: Setup, write_attempt: Callable[[np.ndarray], None], interrupt: Event
) -> AsyncIterator["Simulation"]:
    from fedsim.runtime.sim.engine.engine import load_kernels  # commands that do not simulate need no Numba
    from fedsim.runtime.sim.simulation import Simulation

    load_kernels()
    scenario = setup.scenario
    coordinator = build_coordinator(scenario, setup.pipeline_spec, setup.initial_weights)
    role = build_device_role(scenario, setup.pipeline_spec)
    with _rare_collections(), start_training(setup, role.reads_update) as training:
        async with open_transport(scenario.run.broker) as transport:
            yield Simulation(setup, coordinator, role, training, transport, write_attempt, interrupt)


@stored_as("simulated_run", simulation="_simulation", recorder="_recorder")
class RecordedSimulation:
    """What a simulation's checkpoint holds."""

    def __init__(self, simulation: "Simulation", recorder: Recorder) -> None:
        self._simulation = simulation
        self._recorder = recorder
        self._checkpoints = Checkpoints(recorder.folder, simulation.setup.scenario)

    async def run(self, resume: bool) -> dict[str, Any]:
        simulation = self._simulation
        if resume:
            self._checkpoints.restore(self)
        self._recorder.open()
        await record_rounds(simulation, self._recorder, self._checkpoint)
        now = await simulation.stop()
        summary = await conclude(simulation, self._recorder, now, simulation.totals(now))
        summary["notes"] += simulation.notes()
        if simulation.status == "starved":
            summary["starved_because"] = simulation.starvation.cause()
            summary["notes"].append(f"The run starved because {summary['starved_because']}.")
        summary["metrics"] |= simulation.metrics()
        return summary | simulation.write_link_load(self._recorder.folder)

    async def _checkpoint(self, round_closed: bool) -> None:
        if round_closed and (self._simulation.status == "finished" or self._checkpoints.is_due()):
            self._recorder.flush()
            self._checkpoints.write(self)


async def simulate(
    setup: Setup, recorder: Recorder, resume: bool, interrupt: Event
) -> tuple[dict[str, Any], ClosedTime]:
    """Returns the summary, and what is needed to count the check-ins that were not simulated."""
    async with open_simulation(setup, recorder.attempts.add, interrupt) as simulation:
        summary = await RecordedSimulation(simulation, recorder).run(resume)
        return summary, ClosedTime(simulation.now, *simulation.closed_time(), simulation.refusals())
