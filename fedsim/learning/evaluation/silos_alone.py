"""What each silo would get alone, beside what it gets from the federation.

Alone, a silo starts from the same weights and does the same local work in each round.
"""

import csv
import math
from dataclasses import replace
from pathlib import Path

from fedsim.draws import Draws
from fedsim.learning.data.pool import Pool
from fedsim.learning.training.jobs import plan_job
from fedsim.learning.training.trainer import Trainer
from fedsim.scenario.scenario import Scenario
from fedsim.text import as_cell
from fedsim.updates.update import Vector

_ROUNDS_ALONE = 50


def rounds_alone(scenario: Scenario) -> int:
    return scenario.stop.rounds or _ROUNDS_ALONE


def train_alone(
    trainer: Trainer,
    weights: Vector,
    device: int,
    tier: str,
    examples: int,
    time_per_example: float,
    scenario: Scenario,
) -> Vector:
    """The same local work as in the federation, without the others."""
    seeds = Draws(scenario.seed, "training alone")
    memory = None
    for version in range(rounds_alone(scenario)):
        job = plan_job(
            scenario.training, device, seeds.integer(device, version), version, examples, time_per_example
        )
        [update] = trainer.train(weights, [replace(job, tier=tier, memory=memory)])
        weights = weights + update.delta
        memory = update.memory
    return weights


def write_silo_results(
    folder: Path, pool: Pool, federated: dict[str, dict[str, float]], alone: dict[str, dict[str, float]]
) -> None:
    assert pool.users is not None and pool.test_users is not None
    with (folder / "silos.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(("silo", "examples", "test_examples", "metric", "federated", "alone"))
        for name, *counts in zip(pool.users.names, pool.users.counts, pool.test_users.counts, strict=True):
            writer.writerows(
                (as_cell(name), *counts, as_cell(metric), value, alone[name].get(metric, math.nan))
                for metric, value in federated[name].items()
            )
