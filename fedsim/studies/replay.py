"""Replays a scenario's timing with its own draws, and without training, a broker or a run folder."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from threading import Event
from typing import Any

import numpy as np

from fedsim.clock import SECOND
from fedsim.protocol.coordinator import ClosedRound
from fedsim.runtime.execute import run_until_interrupted
from fedsim.runtime.learning.timing_only import TimingOnly
from fedsim.runtime.setup import Setup
from fedsim.runtime.sim.run import open_simulation
from fedsim.scenario.learning.task import SizeOnly
from fedsim.scenario.load import load_scenario
from fedsim.scenario.run import StopTable
from fedsim.scenario.scenario import Scenario
from fedsim.updates.assembly import build_pipeline_spec
from fedsim.updates.pipeline import Blank
from fedsim.world.population.population import Population
from fedsim.world.workload import Workload

Lengths = tuple[int | None, int | None]
"""Of the update and of the model, where they replace those that the codecs give."""


@dataclass
class Timing:
    ends: list[float] = field(default_factory=list)
    """The virtual time after each round."""
    walls: list[float] = field(default_factory=list)
    updates: int = 0
    attempts: int = 0
    candidates: int = 0
    """Drawn for check-ins, until the last round."""

    def add(self, closed: ClosedRound, wall: float) -> None:
        self.ends.append(closed.ended / SECOND)
        self.walls.append(wall)
        self.updates += len(closed.accepted)


async def _time(
    setup: Setup,
    rounds: int,
    most_attempts: float,
    most_candidates: float,
    seconds: tuple[float, float],
    interrupt: Event,
) -> Timing:
    """Stops at the first round after the shorter time, or else at the longer."""
    timing = Timing()

    def count(records: np.ndarray) -> None:
        if timing.attempts <= most_attempts:
            timing.attempts += len(records)
        if timing.attempts > most_attempts:
            interrupt.set()

    async with open_simulation(setup, count, interrupt) as simulation:
        started = time.perf_counter()
        simulation.scheduler.most_drawn = most_candidates
        simulation.interrupt_after(seconds[1])
        async for closings in simulation.rounds():
            if timing.attempts > most_attempts:
                break
            timing.candidates = simulation.scheduler.drawn
            for closed, _ in closings:
                if closed.committed:
                    timing.add(closed, time.perf_counter() - started)
            if len(timing.ends) >= rounds or (len(timing.ends) > 1 and timing.walls[-1] > seconds[0]):
                return timing
        if timing.attempts > most_attempts:
            return timing
        if simulation.status == "interrupted" and time.perf_counter() < started + seconds[1]:
            raise KeyboardInterrupt
        await simulation.stop()
    return timing


def timing_setup(scenario: Scenario, learning: TimingOnly) -> Setup:
    """For a scenario with a real model, of which `learning` knows the sizes."""
    population = Population(scenario)
    spec = build_pipeline_spec(scenario, learning.layout, local=learning.local)
    workload = Workload.of(
        scenario, learning.layout.size, learning.flops_per_example, learning.footprint, population.tiers
    )
    # The spec is the real model's. From here on nothing may ask for its weights.
    size = SizeOnly.model_construct(bytes=workload.model_bytes)
    scenario = scenario.model_copy(update={"task": scenario.task.model_copy(update={"model": size})})
    return Setup(scenario, population, learning, workload, spec)


def set_lengths(setup: Setup, lengths: Lengths) -> None:
    update, model = lengths
    if update:
        setup.pipeline_spec.blank_update = Blank(update)
    if model:
        setup.pipeline_spec.blank_model = Blank(model)


def with_stop(setup: Setup, rounds: int | None, virtual_time: int | None = None) -> Setup:
    """Only the end moves. Privacy's noise and the scenario's checks go by the stop that the user gave."""
    scenario = setup.scenario
    stop = StopTable.model_construct(rounds=rounds, virtual_time=virtual_time)
    return replace(setup, scenario=scenario.model_copy(update={"stop": stop}))


def trial(setup: Setup, rounds: int, enough_seconds: float, most_seconds: float) -> Timing:
    """The first rounds with their training and their broker, for their wall time."""
    return run_until_interrupted(
        partial(_time, setup, rounds, math.inf, math.inf, (enough_seconds, most_seconds))
    )


def replay(
    original: Setup,
    overrides: Mapping[str, Any],
    rounds: int,
    most_attempts: int,
    lengths: Lengths = (None, None),
    most_candidates: float = math.inf,
) -> Timing:
    """It has fewer `rounds` if it starves or uses up `most_attempts`. More candidates are refused."""
    scenario = load_scenario(original.scenario, {"run.broker": "memory", **overrides})
    setup = with_stop(timing_setup(scenario, TimingOnly.like(original.learning)), rounds)
    set_lengths(setup, lengths)
    return run_until_interrupted(
        partial(_time, setup, rounds, most_attempts, most_candidates, (math.inf, math.inf))
    )
