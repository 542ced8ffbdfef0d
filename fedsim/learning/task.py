"""A learning task: the data, the model, and how it is trained, scored and saved.

Once it is built, a task is known to fit in memory, and its notes say all that was read or assumed.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from zlib import crc32

import numpy as np
import torch

from fedsim.errors import InputError, suggest
from fedsim.learning.augmentation import AugmentedFeed, augmented_feed, by_keys
from fedsim.learning.data.datasets import load_data
from fedsim.learning.data.device_data import DeviceData, UserData, deal
from fedsim.learning.data.pool import Array, Examples, Pool
from fedsim.learning.data.schema import SCHEMA_FILE
from fedsim.learning.dicts.feed import DictFeed
from fedsim.learning.evaluation.own_metrics import OwnMetrics
from fedsim.learning.evaluation.scorer import Scorer
from fedsim.learning.evaluation.scoring import headline, standard_scores
from fedsim.learning.evaluation.silos_alone import rounds_alone, train_alone, write_silo_results
from fedsim.learning.learner import Learner, build_dict_learner, build_learner
from fedsim.learning.losses import labels_as_given
from fedsim.learning.memory import require_memory
from fedsim.learning.models.builtin import model_size
from fedsim.learning.models.model_files import write_onnx, write_safetensors
from fedsim.learning.models.onnx_export import current_export
from fedsim.learning.models.onnx_model import TorchModel, checked_export
from fedsim.learning.models.weights import (
    frozen_values,
    layout_of,
    local_tensors,
    read_weights,
    write_weights,
)
from fedsim.learning.objects import Objects
from fedsim.learning.training.assembly import assemble_training
from fedsim.learning.training.batches import PLAN_BYTES
from fedsim.scenario.learning.dataset import Silos
from fedsim.scenario.learning.task import Cnn, Conv1d, Lstm, Mlp
from fedsim.scenario.scenario import Scenario
from fedsim.updates.update import Vector
from fedsim.world.population.population import Population
from fedsim.world.workload import Footprint, Workload


def _most_examples(data: DeviceData, population: Population) -> int:
    """Among the first devices, which stand for all."""
    return max(map(data.count, range(min(population.size, 100))))


class Task:
    def __init__(
        self,
        scenario: Scenario,
        learner: Learner,
        pool: Pool,
        data: DeviceData,
        metrics: OwnMetrics | None,
        notes: list[str],
        population: Population,
    ) -> None:
        self._scenario = scenario
        self._population = population
        self.module = learner.module
        self.loss = learner.loss
        self.kind = learner.kind
        self.feed = learner.feed
        self.flops_per_example = learner.cost.flops
        filled = min(_most_examples(data, population) / scenario.training.batch_size, 1)
        narrow = {
            tier: (each.layout.size, each.activations * filled) for tier, each in learner.narrow.items()
        }
        local = sum(each.numel() for each in local_tensors(self.module).values())
        self.footprint = Footprint(
            4 * frozen_values(self.module), learner.cost.activations * filled, local, narrow
        )
        self.pool = pool
        self.schema = pool.schema
        self.data = data
        self.notes = notes
        self.test_inputs = pool.test_inputs
        self.test_labels = pool.test_labels
        self.classes = pool.classes
        """None for regression. For text, the size of the vocabulary."""
        self.layout = layout_of(self.module)
        self.initial_weights = read_weights(self.module, self.layout)
        trained = by_keys(data) if isinstance(self.feed, AugmentedFeed) else data
        tiers = [tier.name for tier in population.tiers]
        self.training = assemble_training(scenario, learner, trained, tiers)
        self.trainer = self.training.trainer
        self.scorer = Scorer(learner, self.layout, pool, metrics)

    def tier_of(self, device: int) -> str:
        [tier] = self._population.tier_of(np.array([device]))
        return self._population.tiers[tier].name

    def predict(self, weights: Vector, inputs: Array) -> Array:
        return self.scorer.predict(weights, inputs)

    def score(self, outputs: Array, labels: Array) -> dict[str, float]:
        """The standard scores, which unlike the task's own metrics make sense on any few examples."""
        return standard_scores(outputs, labels, self.loss, self.kind)

    def score_with_metrics(self, weights: Vector, inputs: Array, labels: Array) -> dict[str, float]:
        return self.scorer.score(weights, inputs, labels, with_metrics=True)

    def score_on(self, weights: Vector, inputs: Array, labels: Array) -> dict[str, float]:
        return self.scorer.score(weights, inputs, labels, with_metrics=False)

    def evaluate(self, weights: Vector) -> dict[str, float]:
        """On the test set, unless named otherwise: `loss`, `accuracy` where it applies, and own metrics."""
        scores = self.score_with_metrics(weights, self.test_inputs, self.test_labels)
        if (validation := self.pool.validation) is None:
            return scores
        validated = self.score_with_metrics(weights, validation.inputs, validation.labels)
        return scores | {f"validation_{name}": value for name, value in validated.items()}

    def fingerprints(self) -> dict[str, str]:
        """Tell apart models and datasets that go by the same name."""
        structure = re.sub(r" at 0x\w+", "", f"{self.module!r}{self.layout.shapes}").encode()
        sample = self.pool.inputs[:: max(1, len(self.pool.labels) // 100)]
        labels = (
            labels_as_given(torch.tensor(each), self.schema) for each in (self.pool.labels, self.test_labels)
        )
        data = b"".join(np.asarray(part).tobytes() for part in (*labels, sample))
        return {"model": f"{crc32(structure):08x}", "dataset": f"{crc32(data):08x}"}

    def save(self, weights: Vector, folder: Path) -> None:
        write_weights(self.module, self.layout, weights)
        self.notes += write_safetensors(self.module, folder, self._scenario.run)
        (folder / SCHEMA_FILE).write_bytes(self.schema.encode())

    def _current_export(self) -> bytes:
        plan = [np.arange(-size, 0) % len(self.test_labels) for size in (3, 1, 7)]
        if not isinstance(feed := self.feed, DictFeed):
            arrays = [{"inputs": torch.tensor(self.test_inputs[rows])} for rows in plan]
            return current_export(self.module, lambda module, batch: module(batch["inputs"]), arrays, 1)
        names = [*feed.inputs, *([str(feed.label)] if feed.decodes_labels else [])]
        batches = feed.batches(self.test_inputs, self.test_labels, plan, 0)
        dicts = [{name: batch[name] for name in names} for batch in batches]
        return current_export(self.module, lambda module, batch: feed.call(module, batch)[0], dicts, 2)

    def export(self, folder: Path, trained_flops: float) -> list[str]:
        """Write the model that was saved last as ONNX, if the run is worth it. Returns notes."""
        traced = None if self.pool.has_dicts else partial(checked_export, self.module, self.test_inputs)
        return write_onnx(
            self.module, folder, self._scenario.run, trained_flops, traced, self._current_export
        )


class SiloTask(Task):
    """Also scores each silo on its own held-out examples, beside a model that it trained alone."""

    def _by_silo(self, weights_of: Callable[[str], Vector]) -> dict[str, dict[str, float]]:
        silos = self.pool.test_users
        assert silos is not None
        rows = {name: silos.rows(silo) for silo, name in enumerate(silos.names)}
        return {
            name: self.score_with_metrics(weights_of(name), self.test_inputs[own], self.test_labels[own])
            for name, own in rows.items()
        }

    def _train_alone(self, name: str) -> Vector:
        assert isinstance(self.data, UserData)
        device = self.data.device_of(name)
        [traits] = self._population.traits(
            np.array([device]), Workload(4 * self.layout.size, max(self.flops_per_example, 1.0))
        )
        tier = self.tier_of(device)
        return train_alone(
            self.trainer,
            self.initial_weights,
            device,
            "" if tier in self._scenario.task.widths else tier,  # it is scored as the whole model
            self.data.count(device),
            traits.time_per_example,
            self._scenario,
        )

    @cached_property
    def alone(self) -> dict[str, dict[str, float]]:
        return self._by_silo(self._train_alone)

    def evaluate(self, weights: Vector) -> dict[str, float]:
        scores = super().evaluate(weights)
        metric = headline(scores)
        for label, by_silo in (("", self._by_silo(lambda _: weights)), ("_alone", self.alone)):
            scores |= {f"{metric}{label}/{name}": own[metric] for name, own in by_silo.items()}
        return scores

    def save(self, weights: Vector, folder: Path) -> None:
        super().save(weights, folder)
        write_silo_results(folder, self.pool, self._by_silo(lambda _: weights), self.alone)
        rounds = rounds_alone(self._scenario)
        self.notes.append(f"Alone, each silo trained the same model for {rounds:,} rounds on its own data.")


def _held_out_note(pool: Pool) -> list[str]:
    if pool.users is None or pool.test_users is None:
        return []
    users = len(pool.test_users.names)
    examples = len(pool.test_labels)
    training = len(set(pool.test_users.names) & set(pool.users.names))
    if training == users:
        return [f"Scores are on {examples:,} held-out examples of users who also train."]
    if training:
        return [
            f"Scores are on {examples:,} held-out examples of {users:,} users, of whom {training:,} train."
        ]
    if users == 1:
        return [f"Scores are on {examples:,} examples of one held-out user, who never trains."]
    return [f"Scores are on {examples:,} examples of {users:,} held-out users, who never train."]


def _local_notes(scenario: Scenario, pool: Pool) -> list[str]:
    notes = [
        "Scores are those of each round's devices after their training, each on the "
        f"{scenario.task.local_test_share:.0%} of its examples that it holds out. In the saved model, the "
        "tensors of task.local have their initial values."
    ]
    unscored = {
        "task.metrics": scenario.task.metrics is not None,
        "validation scores": pool.validation is not None,
        "the silos' scores alone": isinstance(scenario.task.dataset, Silos),
        "the backdoor's success": scenario.attack.name == "backdoor",
    }
    if names := [name for name, is_asked in unscored.items() if is_asked]:
        notes.append(
            f"With task.local there is no one model to score, so these are left out: {', '.join(names)}."
        )
    return notes


def _frozen_note(task: Task, scenario: Scenario) -> list[str]:
    frozen = frozen_values(task.module)
    if frozen < task.layout.trainable / 10:
        return []
    where = "are taken to be on the devices already; task.download_frozen charges their first download"
    if scenario.task.download_frozen:
        where = "come with each device's first download"
    return [f"Only {task.layout.size:,} values travel in each round. The {frozen:,} frozen ones {where}."]


def _check_memory(task: Task, scenario: Scenario, population: Population) -> None:
    """A chunk's examples and their batch plan are in memory at once."""
    count = _most_examples(task.data, population)
    chunk = min(task.trainer.chunk_size, scenario.server.cohort, population.size)
    loaded = chunk if task.trainer.path == "stacked" else 1
    what = f"training {chunk:,} devices of {count:,} examples at once"
    require_memory(loaded * count * task.pool.example_bytes, "task.examples_per_device", what)
    epochs = scenario.training.epochs_for(count)
    key = "training.epochs" if epochs > 1 else "task.examples_per_device"
    require_memory(PLAN_BYTES * chunk * epochs * count, key, f"{what}, {epochs:,} times over,")
    choice = scenario.task.model
    if isinstance(choice, Mlp | Cnn | Conv1d | Lstm):
        _, activations = model_size(choice, task.schema.shape, task.kind.outputs)
        batch = min(scenario.training.batch_size, count)
        require_memory(4 * activations * batch, "training.batch_size", f"a batch of {batch:,} examples")


def _check_scores(task: Task, scenario: Scenario) -> None:
    """Tries the user's metrics, and refuses an accuracy to stop at that would never be measured."""
    table = scenario.task
    stops = scenario.stop.accuracy is not None
    if stops and table.local and (scenario.privacy.clip is not None or not table.local_test_share):
        raise InputError(
            "stop.accuracy: with task.local the scores are the devices' own, which need a "
            "task.local_test_share and are not sent under privacy"
        )
    if stops or table.metrics is not None:
        scores = task.evaluate(task.initial_weights)
        if stops and "accuracy" not in scores:
            raise InputError(f"stop.accuracy: this task has no accuracy, only {', '.join(scores)}")


def _learner(scenario: Scenario, pool: Pool, objects: Objects) -> Learner:
    if pool.has_dicts:
        return build_dict_learner(scenario, pool, objects)
    learner = build_learner(
        scenario, pool.schema, Examples(pool.inputs, pool.labels), objects, pool.test_labels
    )
    feed, notes = augmented_feed(pool, scenario)
    return replace(learner, feed=feed or learner.feed, notes=notes)


def build_task(scenario: Scenario, population: Population, objects: Objects | None = None) -> Task:
    objects = objects or Objects()
    pool = load_data(scenario, objects)
    data, notes = deal(pool, scenario, population)
    learner = _learner(scenario, pool, objects)
    choice = scenario.task.metrics
    metrics = None if choice is None else OwnMetrics(objects, choice, pool.schema, learner.kind)
    read = pool.reading.lines() if pool.reading else []
    # With local tensors there is no one model to set against a silo's own.
    make = SiloTask if isinstance(scenario.task.dataset, Silos) and not scenario.task.local else Task
    tiers = [tier.name for tier in population.tiers]
    if unknown := [tier for tier in scenario.task.widths if tier not in tiers]:
        raise InputError(f"task.widths: the profile has no tier {unknown[0]!r}; {suggest(unknown[0], tiers)}")
    scored = _local_notes(scenario, pool) if scenario.task.local else _held_out_note(pool)
    task = make(scenario, learner, pool, data, metrics, [*read, *pool.notes, *notes, *scored], population)
    if pool.validation is not None and not scenario.task.local:
        task.notes.append(f"Validation scores are on {len(pool.validation):,} examples, which never train.")
    task.notes += [task.kind.note(), *learner.notes]
    _check_memory(task, scenario, population)
    task.notes += _frozen_note(task, scenario)
    if task.trainer.reason:
        task.notes.append(f"Training took the plain path, one device at a time: {task.trainer.reason}.")
    # Exporting changes torch's global settings for a moment, so it is done before any worker starts.
    if isinstance(predictor := task.scorer.predictor, TorchModel) and predictor.reason:
        task.notes.append(f"Evaluation ran in torch, because the export failed: {predictor.reason}.")
    _check_scores(task, scenario)
    return task
