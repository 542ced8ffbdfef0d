"""The model, its loss and the kind of its task, which the server and every device build alike.

The model and the loss have taken one real batch before a Learner exists, so mistakes are named before a run.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.errors import InputError
from fedsim.learning.data.pool import IGNORED, Array, Examples, Pool
from fedsim.learning.data.schema import Schema
from fedsim.learning.dicts.trial import Trial
from fedsim.learning.feed import ARRAYS, Feed
from fedsim.learning.kind_inference import infer_kind
from fedsim.learning.losses import Loss, adapted, cross_entropy, default_loss
from fedsim.learning.models.builtin import SCORING_BATCH, build_model, seeded
from fedsim.learning.models.hugging_face import model_loss
from fedsim.learning.models.own_model import StepCost, own_module, try_forward, try_step
from fedsim.learning.models.weights import layout_of, mark_local
from fedsim.learning.models.widths import Narrow
from fedsim.learning.objects import Objects
from fedsim.learning.task_kind import TaskKind
from fedsim.scenario.learning.dataset import Passed
from fedsim.scenario.learning.task import Cnn, Conv1d, Mlp, SizeOnly
from fedsim.scenario.scenario import Scenario
from fedsim.scenario.tables import Plugin


@dataclass(frozen=True)
class Learner:
    module: nn.Module
    loss: Loss
    cost: StepCost
    """Of training on one example."""
    kind: TaskKind
    feed: Feed = ARRAYS
    notes: list[str] = field(default_factory=list)
    narrow: dict[str, Narrow] = field(default_factory=dict)
    """By tier."""


def _module(scenario: Scenario, schema: Schema, inputs: Tensor, objects: Objects, batch: int) -> nn.Module:
    choice = scenario.task.model
    assert not isinstance(choice, SizeOnly)
    if isinstance(choice, Passed | Plugin):
        return own_module(*objects.find("model", choice))
    if not inputs.is_floating_point() and not schema.label_shape and choice.kind != "lstm":
        raise InputError(f"task.model: {choice.kind} takes floats, but the inputs are whole numbers")
    return build_model(choice, schema, batch)


def _narrow_module(scenario: Scenario, schema: Schema, objects: Objects, width: float) -> nn.Module:
    choice = scenario.task.model
    if isinstance(choice, Passed | Plugin):
        make, options = objects.find("model", choice)
        if isinstance(make, nn.Module):
            raise InputError("task.widths: needs the model as a function or class that takes `width`")
        return own_module(make, options | {"width": width})
    if not isinstance(choice, Mlp | Cnn | Conv1d):
        raise InputError(f"task.widths: cannot narrow the built-in {choice.kind}")
    key = "hidden" if isinstance(choice, Mlp) else "channels"
    units = [math.ceil(width * count) for count in getattr(choice, key)]
    return build_model(choice.model_copy(update={key: units}), schema)


def _narrow_models(
    scenario: Scenario, schema: Schema, objects: Objects, whole: Learner, inputs: Tensor, labels: Tensor
) -> dict[str, Narrow]:
    narrow = {}
    for tier, width in scenario.task.widths.items():
        if width < 1:
            module = _narrow_module(scenario, schema, objects, width)
            try_forward(module, inputs)
            cost = try_step(module, whole.loss, inputs, labels)
            mark_local(module, scenario.task.local)
            narrow[tier] = Narrow.of(module, layout_of(whole.module), cost.activations)
    return narrow


def _check_class_count(outputs: Tensor, schema: Schema) -> None:
    classes = len(schema.classes or ())
    if max(outputs.shape[1:], default=1) < classes:
        binary = '; for one logit, give task.loss = "torch.nn:BCEWithLogitsLoss"' if classes == 2 else ""
        raise InputError(
            f"task.model: gives outputs of shape {tuple(outputs.shape[1:])}, but the labels run from 0 "
            f"to {classes - 1}{binary}"
        )


def _check_signs(labels: Array, kind: TaskKind) -> None:
    if labels.dtype.kind == "f":
        return
    allowed = (*kind.ignored, IGNORED) if labels.ndim > 1 else kind.ignored
    if len(negative := np.setdiff1d(labels[labels < 0], allowed)):
        raise InputError(
            f"task.dataset: has the negative label {negative[0]}, which the loss does not ignore; classes "
            "count from 0, and quantities are floats"
        )


def build_learner(
    scenario: Scenario, schema: Schema, examples: Examples, objects: Objects, test_labels: Array | None = None
) -> Learner:
    table = scenario.task
    all_labels = examples.labels if test_labels is None else np.concatenate([examples.labels, test_labels])
    rows = np.arange(4) % len(examples)
    inputs = torch.tensor(examples.inputs[rows])
    labels = torch.tensor(examples.labels[rows])
    is_scored_whole = test_labels is not None and not schema.label_shape  # sequences are scored in parts
    batch = min(SCORING_BATCH, len(all_labels) - len(examples)) if is_scored_whole else len(rows)
    with seeded(scenario.seed, "initial weights"):
        module = _module(scenario, schema, inputs, objects, batch)
        outputs = try_forward(module, inputs)
        if table.loss is not None:
            loss = adapted(objects.function("loss", table.loss), schema, outputs, labels)
        elif schema.label_form and outputs.dim() > 2:  # labels for each place that only look like one class
            loss = adapted(cross_entropy, schema, outputs, labels)
        else:
            usual = default_loss(schema, is_built_in=not isinstance(table.model, Passed | Plugin))
            loss = model_loss(module, usual, examples)
        if (table.loss is None or loss is nn.functional.cross_entropy) and outputs.dim() <= labels.dim() + 1:
            _check_class_count(outputs, schema)
        kind = infer_kind(loss, outputs, labels, all_labels)
        _check_signs(all_labels, kind)
        whole = Learner(module, loss, try_step(module, loss, inputs, labels), kind)
        mark_local(module, table.local)
        return replace(whole, narrow=_narrow_models(scenario, schema, objects, whole, inputs, labels))


def build_dict_learner(scenario: Scenario, pool: Pool, objects: Objects) -> Learner:
    table = scenario.task
    if not isinstance(table.model, Passed | Plugin):
        raise InputError(
            f"task.model: {table.model.kind} takes one tensor, but the examples are dicts; give your own "
            "model, or name the `label`, and one in `features`"
        )
    if table.widths:
        raise InputError("task.widths: needs examples that are pairs of inputs and labels, not dicts")
    if scenario.attack.name == "backdoor" or (scenario.attack.name == "label_flip" and pool.labels.ndim > 1):
        raise InputError(f"attack.kind: {scenario.attack.name} cannot change these examples, which are dicts")
    with seeded(scenario.seed, "initial weights"):
        module = own_module(*objects.find("model", table.model))
        given = None if table.loss is None else objects.function("loss", table.loss)
        trial = Trial(module, pool, given, scenario.training.batch_size)
        if trial.kind.name != "unknown":
            _check_signs(np.concatenate([pool.labels, pool.test_labels]), trial.kind)
        cost = trial.cost_per_example()
        mark_local(module, table.local)
        return Learner(module, trial.loss, cost, trial.kind, trial.feed, trial.notes())
