"""The learning side of a run whose clients are Flower's. They own the model and the data.

They are called one at a time, since a framework need not be safe on several threads.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import save_file
from torch.utils.flop_counter import FlopCounterMode

from fedsim.draws import Draws
from fedsim.errors import InputError
from fedsim.learning.data.readers.partitioned import partitions_of
from fedsim.learning.feed import CPU
from fedsim.learning.flower import FlowerClients
from fedsim.learning.objects import Objects, call_users
from fedsim.learning.training.randomness import seeded
from fedsim.learning.training.trainer import explained
from fedsim.runtime.learning.side import TrainingSide
from fedsim.runtime.learning.update_maker import TrainingUpdateMaker
from fedsim.scenario.scenario import Scenario
from fedsim.scenario.server.server import FedAvg
from fedsim.updates.local_training import ClientResults, LocalTraining
from fedsim.updates.pipeline import PipelineSpec, ServerHalf
from fedsim.updates.update import Job, Layout, Update, Vector
from fedsim.world.traces.intervals import Ints

EVALUATED = 100
"""The most partitions that evaluate a version."""


def _numbers(metrics: Any) -> dict[str, float]:
    return {
        name: float(value)
        for name, value in (metrics or {}).items()
        if isinstance(value, int | float | np.number)
    }


def _arrays_of(model: Any) -> list[np.ndarray]:
    if isinstance(model, torch.nn.Module):
        return [each.detach().cpu().numpy() for each in model.state_dict().values()]
    return _arrays_of(call_users("task.model: cannot build it", model)) if callable(model) else list(model)


def _implements(client: Any, method: str) -> bool:
    return not getattr(getattr(client, method, None), "__module__", "flwr.").startswith("flwr.")


def _initial_arrays(client: Any, model: Any) -> list[np.ndarray]:
    if model is not None:
        return _arrays_of(model)
    if _implements(client, "get_parameters"):
        return list(client.get_parameters(config={}))
    if len(modules := [each for each in vars(client).values() if isinstance(each, torch.nn.Module)]) == 1:
        return _arrays_of(modules[0])
    raise InputError("training.client: has no get_parameters, so pass the first weights as `model`")


def _refuse_unsupported(scenario: Scenario) -> None:
    """A Flower client would ignore these, and the results would still bear their names."""
    needs_more = {
        "server.algorithm": not isinstance(scenario.server.algorithm, FedAvg),
        "evaluation.on_devices": scenario.evaluation.on_devices,
        "evaluation.personalized": scenario.evaluation.personalized,
        "task.widths": scenario.task.widths,
        "task.local": scenario.task.local,
        "training.proximal": scenario.training.proximal,
        "training.time_budget": scenario.training.time_budget,
        "compression.sub_model": scenario.compression.sub_model < 1,
        "attack.kind": scenario.attack.name in ("label_flip", "backdoor"),
    }
    for key, is_set in needs_more.items():
        if is_set:
            raise InputError(f"{key}: cannot go with a Flower client, which trains in its own way")


class FlowerSide(TrainingSide):
    def __init__(self, scenario: Scenario, clients: FlowerClients, objects: Objects) -> None:
        _refuse_unsupported(scenario)
        self._scenario = scenario
        self._clients = clients
        self._states: dict[int, Any] = {}
        partitions = None if objects.dataset is None else partitions_of(objects.dataset, "task.dataset")
        if objects.dataset is not None and partitions is None:
            raise InputError(
                "task.dataset: with a Flower client, give a partitioner or a dict of datasets, or none"
            )
        self._partitions = len(partitions) if partitions else scenario.population.size
        with explained(), seeded(Draws(scenario.seed, "initial weights").integer() >> 1, CPU):
            client = self._client(0)
            arrays = [np.array(each) for each in _initial_arrays(client, objects.model)]
            self._types = [each.dtype for each in arrays]
            self.layout = Layout({str(place): each.shape for place, each in enumerate(arrays)})
            self.initial_weights = self._flat(arrays)
            self._evaluates = _implements(client, "evaluate")
            with FlopCounterMode(display=False) as counter:
                _, trained, metrics = client.fit(arrays, clients.config(1))
        self._states.clear()
        self._is_counted = counter.get_total_flops() > 0
        self._are_sizes_known = bool(partitions or scenario.task.examples_per_device)
        usual = scenario.task.examples_per_device or trained
        self._sizes = np.array([len(each) for each in partitions.values()] if partitions else [usual])
        visited = max(self._sizes[0] * scenario.training.epochs, 1)
        self.flops_per_example = counter.get_total_flops() / visited or 6.0 * self.layout.size
        self.local = LocalTraining(True, metrics=tuple(sorted(_numbers(metrics).keys() - {"loss"})))

    def _client(self, partition: int) -> Any:
        return self._clients.client(partition, self._partitions, self._states)

    def _flat(self, arrays: Sequence[np.ndarray]) -> Vector:
        if [np.shape(each) for each in arrays] != list(self.layout.shapes.values()):
            raise InputError("training.client: fit returned arrays of other shapes than it was given")
        return np.concatenate([np.ravel(each) for each in arrays], dtype=np.float32, casting="unsafe")

    def _arrays(self, weights: Vector) -> list[np.ndarray]:
        parts = zip(self.layout.split(weights).values(), self._types, strict=True)
        return [np.array(part if kind.kind == "f" else part.round(), kind) for part, kind in parts]

    def _train(self, weights: Vector, jobs: Sequence[Job]) -> list[Update]:
        [job] = jobs
        seed = Draws(self._scenario.seed, "local training").integer(job.seed) >> 1
        with explained(), seeded(seed, CPU):
            client = self._client(job.device % self._partitions)
            arrays, examples, metrics = client.fit(
                self._arrays(weights), self._clients.config(job.version + 1)
            )
        numbers = _numbers(metrics)
        loss = numbers.pop("loss", numbers.get("train_loss", math.nan))
        return [Update(self._flat(arrays) - weights, int(examples), loss, steps=1, metrics=numbers)]

    def examples(self, device: int) -> int:
        return int(self._sizes[device % len(self._sizes)])

    def users_of(self, devices: Ints) -> list[str]:
        return list(map(str, (devices % self._partitions).tolist()))

    def update_maker(self, scenario: Scenario, spec: PipelineSpec) -> TrainingUpdateMaker:
        return TrainingUpdateMaker(scenario, spec, self.examples, self._train)

    def join_pipeline(self, spec: PipelineSpec) -> None:
        stages = [stage for stage in spec.stages if not isinstance(stage, ClientResults)]
        if spec.uplink.needs_memory or any(stage.needs_memory for stage in stages):
            raise InputError(
                "training.client: a Flower client's device keeps no memory, so it cannot go with "
                "compression.error_feedback, privacy.min_separation or a plug-in that needs memory"
            )

    async def evaluate(self, pipeline: ServerHalf) -> dict[str, float]:
        draws = Draws(self._scenario.seed, "evaluating partitions")
        chosen = draws.generator().choice(self._partitions, min(self._partitions, EVALUATED), replace=False)
        sums: dict[str, np.ndarray] = {}
        for partition in sorted(chosen.tolist()) if self._evaluates else ():
            with explained(), seeded(draws.integer(partition) >> 1, CPU):
                loss, count, metrics = self._client(partition).evaluate(
                    self._arrays(self._weights(pipeline)), {}
                )
            for name, value in (_numbers(metrics) | {"loss": float(loss)}).items():
                sums[name] = sums.get(name, 0) + np.array([count * value, count])
        return {name: float(total / count) for name, (total, count) in sums.items() if count}

    def _write_model(self, weights: Vector, folder: Path) -> None:
        save_file(
            dict(zip(self.layout.shapes, self._arrays(weights), strict=True)), folder / "model.safetensors"
        )

    def describe(self) -> dict[str, Any]:
        return {"training_path": "flower", "fingerprints": {}}

    def notes(self) -> list[str]:
        notes = []
        if self._evaluates:
            count = min(self._partitions, EVALUATED)
            notes.append(
                f"Scores are the clients' own `evaluate`, averaged over the examples of {count:,} partitions."
            )
        if not self._is_counted:
            notes.append(
                "The client's work could not be counted, and is taken as 6 FLOPs a weight "
                "for each example of each of training.epochs."
            )
        if not self._are_sizes_known:
            notes.append(
                f"For its time, each device has the first partition's {self._sizes[0]:,} examples. "
                "Pass the partitioner as `data` to give each its own."
            )
        return notes
