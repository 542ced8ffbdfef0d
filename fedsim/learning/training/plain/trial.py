"""Tries a task's own training before the run, to learn what it costs, keeps and reports.

A tier's work is the FLOPs of its client on its model, over those of the built-in training on the whole model.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.utils.flop_counter import FlopCounterMode

from fedsim.learning.models.own_model import unfused
from fedsim.learning.models.weights import read_weights
from fedsim.learning.training.client import Client, Device
from fedsim.learning.training.jobs import plan_job
from fedsim.learning.training.plain.trainer import OwnTraining, PlainTrainer
from fedsim.scenario.learning.training import TrainingTable
from fedsim.updates.local_training import LocalTraining
from fedsim.updates.update import Job, Update

_MOST_FLOPS = 2e10
"""Of one trial. A larger job is cut short."""
_PERSONAL = ("personal_accuracy", "personal_loss")
_OPTIMIZER_KEYS = ("optimizer", "momentum", "weight_decay", "clip_norm")


class _Watched(Client):
    """The user's client, and whether it ever asked for the scenario's optimiser."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.used_optimizer = False

    def train(self, model: Any, batches: Iterable[Any], device: Device) -> Mapping[str, float] | None:
        metrics = self._client.train(model, batches, device)
        self.used_optimizer |= device._has_made_optimizer
        return metrics


def _warnings(client: _Watched, training: TrainingTable, has_moved: bool) -> list[str]:
    """Of a client whose run would look right, and be another experiment than the scenario says."""
    defaults = TrainingTable()
    ignored = [
        f"training.{key}" for key in _OPTIMIZER_KEYS if getattr(training, key) != getattr(defaults, key)
    ]
    warnings = []
    if ignored and not client.used_optimizer:
        warnings.append(f"The client does not use device.optimizer, so it ignores {' and '.join(ignored)}.")
    if not has_moved:
        warnings.append(
            "The client changed no weight in its trial. It should train `model` itself, in place."
        )
    return warnings


def _job(trainer: PlainTrainer, devices: int, flops_per_example: float) -> Job:
    device = max(range(min(devices, 20)), key=trainer.data.count)
    device = next(filter(trainer.data.count, (device, *range(min(devices, 10_000)))), device)
    job = plan_job(trainer.training, device, 1, 0, trainer.data.count(device), 0)
    affordable = max(int(_MOST_FLOPS / max(flops_per_example, 1) / trainer.training.batch_size), 1)
    return replace(job, max_steps=min(job.max_steps or affordable, affordable))


def _counted(trainer: PlainTrainer, job: Job) -> tuple[Update, float]:
    with unfused(), FlopCounterMode(display=False) as counter:
        [update] = trainer.train(read_weights(trainer.module, trainer.layout), [job])
    return update, counter.get_total_flops()


def detect_randomness(trainer: PlainTrainer, devices: int, tiers: Sequence[str]) -> None:
    """A client may draw only on some tiers, or only when a device comes back."""
    job = replace(_job(trainer, devices, 1), max_steps=1)
    weights = read_weights(trainer.module, trainer.layout)

    def work(twin: PlainTrainer) -> None:
        for tier in tiers if trainer.own.client else tiers[:1]:
            [first] = twin.train(weights, [replace(job, tier=tier)])
            if trainer.own.client:
                twin.train(weights, [replace(job, tier=tier, version=1, memory=first.memory)])

    trainer.detect_randomness(work)


def try_training(trainer: PlainTrainer, devices: int, tiers: Sequence[str], flops: float) -> LocalTraining:
    """`flops` are those of the built-in training on one example."""
    own = trainer.own
    if not (own.client or own.narrow or trainer.has_local):
        return LocalTraining()
    job = _job(trainer, devices, flops)
    built_in = copy.copy(trainer)
    built_in.own = OwnTraining(own.feed)
    built_in.has_local = False
    _, usual = _counted(built_in, job)
    watched = _Watched(own.client) if own.client else None
    trainer = copy.copy(trainer)
    trainer.own = replace(own, client=watched)
    has_moved = not job.examples
    work = {}
    names = set(_PERSONAL if trainer.has_local else ())
    uses_memory = False
    for tier in tiers:
        update, counted = _counted(trainer, replace(job, tier=tier))
        names |= set(update.metrics)
        if own.client:  # a method such as MOON does its full work only on a device that comes back
            update, counted = _counted(trainer, replace(job, tier=tier, version=1, memory=update.memory))
            names |= set(update.metrics)
        has_moved |= bool(update.delta.any())
        uses_memory |= bool(update.memory)
        stated = own.client and own.client.flops_per_example
        work[tier] = stated / max(flops, 1) if stated else max(counted / usual, 1e-9) if usual else 1.0
    places = {tier: each.places for tier, each in own.narrow.items()}
    warnings = _warnings(watched, trainer.training, has_moved) if watched else []
    return LocalTraining(True, uses_memory, tuple(sorted(names)), work, places, warnings)
