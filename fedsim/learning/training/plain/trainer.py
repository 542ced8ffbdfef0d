"""Trains one device at a time, with autograd: the path for any model, and the reference for the stack.

An update depends only on the weights and its job, never on the worker or on the other jobs.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedsim.learning.data.device_data import DeviceData
from fedsim.learning.data.own_held_out import OwnHeldOut
from fedsim.learning.data.pool import Array
from fedsim.learning.feed import ARRAYS, CPU, Batch, Feed
from fedsim.learning.losses import Loss
from fedsim.learning.models.weights import (
    layout_of,
    local_tensors,
    read_weights,
    tensors_of,
    working_copy,
    write_weights,
)
from fedsim.learning.models.widths import Narrow
from fedsim.learning.task_kind import UNKNOWN, TaskKind
from fedsim.learning.training.batches import batch_plan
from fedsim.learning.training.client import Client, Device
from fedsim.learning.training.plain.client_checks import check_still_frozen, checked_metrics
from fedsim.learning.training.plain.optimizer import JobOptimizers
from fedsim.learning.training.randomness import OwnDropout, generator_of, seeded
from fedsim.learning.training.trainer import examples_of, explained
from fedsim.scenario.learning.training import TrainingTable
from fedsim.updates.update import Job, Update, Vector

LOCAL = "fedsim.local"
"""The key in a device's memory of the tensors that never leave it."""


@dataclass(frozen=True)
class OwnTraining:
    """What sets a task's training apart from the built-in one on arrays."""

    feed: Feed = ARRAYS
    client: Client | None = None
    narrow: dict[str, Narrow] = field(default_factory=dict)
    """By tier."""


def _copy_to(module: nn.Module, device: torch.device) -> nn.Module:
    """Tied parameters stay tied, which `Module.to` alone does not promise."""
    if device == CPU:
        return working_copy(module)
    moved = {id(each): nn.Parameter(each.data.to(device), each.requires_grad) for each in module.parameters()}
    return copy.deepcopy(module, moved).to(device)


def _allow_single_values(layer: _BatchNorm) -> None:
    """One value a channel has no variance, so such a batch is normalised by the running statistics."""
    was_training = True

    def before(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        nonlocal was_training
        was_training = layer.training
        layer.training = was_training and inputs[0].numel() > inputs[0].shape[1]

    layer.register_forward_pre_hook(before)
    layer.register_forward_hook(lambda layer, *_: setattr(layer, "training", was_training))


def _fresh_copy(module: nn.Module) -> nn.Module:
    module = working_copy(module)
    for layer in module.modules():
        if isinstance(layer, _BatchNorm):
            _allow_single_values(layer)
        elif isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()
    return module


class _Batches:
    """A job's batches, which may be gone through again. It keeps the first loss of each."""

    def __init__(self, trainer: "PlainTrainer", job: Job, plan: list[Array]) -> None:
        self._trainer = trainer
        self._job = job
        self._plan = plan
        self._examples = examples_of(job, trainer.data)
        self._unscored = 0
        self.steps = 0
        self.loss_sum = torch.zeros((), device=trainer.device)
        self.scored = 0

    def __len__(self) -> int:
        return len(self._plan)

    def __iter__(self) -> Iterator[Batch]:
        trainer = self._trainer
        batches = trainer.own.feed.batches(*self._examples, self._plan, self._job.seed, trainer.device)
        for places, batch in zip(self._plan, batches, strict=True):
            self.steps += 1
            self._unscored = len(places)
            yield batch

    def note(self, loss: Tensor) -> None:
        self.loss_sum.add_(loss.detach().reshape(()), alpha=self._unscored)
        self.scored += self._unscored
        self._unscored = 0


class PlainTrainer:
    path = "plain"
    reason = ""
    is_quick = False

    def __init__(
        self,
        module: nn.Module,
        loss: Loss,
        data: DeviceData,
        training: TrainingTable,
        device: torch.device = CPU,
        kind: TaskKind = UNKNOWN,
        own: OwnTraining | None = None,
    ) -> None:
        self.own = own or OwnTraining()
        self.module = _copy_to(module, device)
        self._narrow = {tier: _copy_to(each.module, device) for tier, each in self.own.narrow.items()}
        self._frozen = {name: each for name, each in self.module.named_parameters() if not each.requires_grad}
        self.loss = loss
        self.kind = kind
        self.data = data
        self.training = training
        self.device = device
        if isinstance(loss, nn.Module) and device != CPU:
            self.loss = _copy_to(loss, device)
        self.layout = layout_of(module)
        self.has_local = bool(local_tensors(module))
        self.chunk_size = 5 if self.layout.size < 10**6 else 1
        self.has_dropout = True
        self.draws_globally = True
        """Both cost time, so `detect_randomness` clears them for a model that does without."""

    def detect_randomness(self, work: Callable[["PlainTrainer"], None]) -> None:
        """Learn which kinds of random draw `work` makes. It is called with this trainer's twin."""
        twin = copy.copy(self)
        twin.has_dropout = False
        twin.draws_globally = False
        dropout = OwnDropout(np.random.default_rng(0))
        with explained(), seeded(0, self.device) as was_used:
            with dropout:
                work(twin)
            self.has_dropout = dropout.was_used
            self.draws_globally = was_used()

    def try_batch(self, inputs: Array, labels: Array) -> None:
        [batch] = self.own.feed.batches(inputs, labels, [np.arange(len(labels))], 0, self.device)
        self.own.feed.forward(_fresh_copy(self.module).train(), batch, self.loss)

    def train(self, weights: Vector, jobs: Sequence[Job]) -> list[Update]:
        # A module for each chunk, so that nothing that it keeps can depend on which worker had it before.
        is_shared = not (self.own.client or self._narrow or self.has_local)
        shared = _fresh_copy(self.module) if is_shared else None
        updates = []
        with explained(), torch.enable_grad():
            for job, plan in zip(jobs, batch_plan(jobs, self.training), strict=True):
                module = (
                    shared if shared is not None else _fresh_copy(self._narrow.get(job.tier, self.module))
                )
                updates.append(self._train_one(module, weights, job, plan))
        for tensor in [] if shared is None else tensors_of(shared, self.layout):
            tensor.data = tensor.new_empty(0)  # a module in a reference cycle is collected late
            tensor.grad = None
        self.score_starts(weights, jobs, updates)
        return updates

    @torch.no_grad()
    def score_starts(self, weights: Vector, jobs: Sequence[Job], updates: list[Update]) -> None:
        """Score the downloaded model on the examples of each job that asks for it."""
        for job, update in zip(jobs, updates, strict=True):
            if job.evaluates and job.examples:
                module = _fresh_copy(self._narrow.get(job.tier, self.module))
                self._load(module, weights, job)
                with explained():
                    update.start_loss, accuracy = self._scores(module, job, *examples_of(job, self.data))
                update.start_accuracy = float(np.float32(accuracy))  # as it is sent

    @torch.no_grad()
    def _scores(self, module: nn.Module, job: Job, inputs: Array, labels: Array) -> tuple[float, float]:
        """The loss and the accuracy."""
        feed = self.own.feed
        [batch] = feed.batches(inputs, labels, [np.arange(len(labels))], job.seed, self.device)
        with self._own_draws(generator_of(job)):
            outputs, loss = feed.forward(module.eval(), batch, self.loss)
        scores = self.kind.scores(outputs.cpu().numpy(), feed.labels(batch).cpu().numpy())
        return loss.item(), scores.get("accuracy", math.nan)

    @contextmanager
    def _own_draws(self, generator: np.random.Generator) -> Iterator[None]:
        with ExitStack() as stack:
            if self.draws_globally:  # from a child, so that dropout's draws do not depend on this one
                stack.enter_context(seeded(int(generator.spawn(1)[0].integers(2**63)), self.device))
            if self.has_dropout:
                stack.enter_context(OwnDropout(generator))
            yield

    def _load(self, module: nn.Module, weights: Vector, job: Job) -> Vector:
        """Give the module the device's weights. Returns those of them that were downloaded."""
        start = weights if job.mask is None else weights * job.mask
        narrow = self.own.narrow.get(job.tier)
        start = start[narrow.places] if narrow else start
        write_weights(module, narrow.layout if narrow else self.layout, start)
        kept: Mapping[str, Tensor] = (job.memory or {}).get(LOCAL, {})
        for name, tensor in local_tensors(module).items() if kept else ():
            tensor.data.copy_(kept[name])
        return start

    def _train_one(self, module: nn.Module, weights: Vector, job: Job, plan: Array) -> Update:
        steps = [places[places >= 0] for places in plan if places[0] >= 0]
        if not steps:
            return Update(np.zeros_like(weights), job.examples, math.nan, memory=job.memory)
        narrow = self.own.narrow.get(job.tier)
        layout = narrow.layout if narrow else self.layout
        start = self._load(module.train(), weights, job)
        batches = _Batches(self, job, steps)
        generator = generator_of(job)
        client = self.own.client
        optimizers = JobOptimizers(self.training, module, layout, start, job)

        def loss_of(model: nn.Module, batch: Batch) -> Tensor:
            # Other threads may draw between two batches of the built-in training, but not within a client's.
            with nullcontext() if client else self._own_draws(generator):
                _, loss = self.own.feed.forward(model, batch, self.loss)
            batches.note(loss)
            return loss

        def global_model() -> nn.Module:
            downloaded = _fresh_copy(self._narrow.get(job.tier, self.module))
            self._load(downloaded, weights, job)
            return downloaded.requires_grad_(False).eval()

        memory = {key: copy.deepcopy(value) for key, value in (job.memory or {}).items() if key != LOCAL}
        device = Device(job, memory, loss_of, optimizers.make, global_model)
        with self._own_draws(generator) if client else nullcontext():
            metrics = checked_metrics((client or Client()).train(module, batches, device))
        delta = read_weights(module, layout) - start
        if client:
            check_still_frozen(self._frozen)
        if client and delta.any():
            optimizers.check_were_used()
        if narrow:
            delta = narrow.widened(delta, len(weights))
        loss = metrics.pop("loss", batches.loss_sum.item() / batches.scored if batches.scored else math.nan)
        memory = dict(device.memory)
        if self.has_local:
            memory[LOCAL] = {
                name: each.detach().cpu().clone() for name, each in local_tensors(module).items()
            }
        if isinstance(self.data, OwnHeldOut) and len((held_out := self.data.held_out(job.device))[1]):
            metrics["personal_loss"], metrics["personal_accuracy"] = self._scores(module, job, *held_out)
        return Update(
            delta,
            job.examples,
            loss,
            steps=optimizers.steps or batches.steps,
            memory=memory or None,
            metrics=metrics,
        )
