"""Scores a model's outputs by its loss and by the kind of its task, at once or a batch at a time.

The scores of batches add up to those of all their examples together.
"""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch
from torch import nn

from fedsim.learning.data.pool import Array
from fedsim.learning.feed import Feed
from fedsim.learning.losses import Loss
from fedsim.learning.objects import call_users
from fedsim.learning.task_kind import TaskKind

SCORES_AT_ONCE = 4 * 10**6
"""A score for each word at each place of a test set would not fit in memory."""
_MOST_ROWS = 32

Scored = tuple[Array, Array, float]
"""A batch's outputs, labels and mean loss."""


@torch.no_grad()
def loss_of(outputs: Array, labels: Array, loss: Loss) -> float:
    return float(
        call_users("task.loss: fails", loss, torch.from_numpy(outputs), torch.from_numpy(labels)).item()
    )


def standard_scores(outputs: Array, labels: Array, loss: Loss, kind: TaskKind) -> dict[str, float]:
    return {"loss": loss_of(outputs, labels, loss)} | kind.scores(outputs, labels)


def rows_at_once(labels: Array, kind: TaskKind) -> int:
    return max(1, SCORES_AT_ONCE // (labels[0].size * kind.outputs))


def tally(batches: Iterable[Scored], kind: TaskKind) -> dict[str, float]:
    """Each batch counts by its labels. RMSE and R² are no means, so a regression's outputs are kept."""
    scored = []
    kept = []
    for outputs, labels, loss in batches:
        if counted := int(kind.counted(labels).sum()):
            scored.append(({"loss": loss} | kind.scores(outputs, labels), counted))
        if kind.name == "regression":
            kept.append((outputs, labels))
    if not scored:
        return {"loss": 0.0}
    total = sum(counted for _, counted in scored)
    names = ["loss"] if kept else scored[0][0]
    means = {name: sum(part[name] * counted for part, counted in scored) / total for name in names}
    return means | (kind.scores(*map(np.concatenate, zip(*kept, strict=True))) if kept else {})


def module_batches(
    module: nn.Module,
    feed: Feed,
    loss: Loss,
    kind: TaskKind,
    inputs: Array,
    labels: Array,
) -> Iterator[Scored]:
    """The same batches each time, even if they are collated at random."""
    size = 1 if kind.name == "unknown" and labels.ndim > 1 else min(rows_at_once(labels, kind), _MOST_ROWS)
    plan = np.split(np.arange(len(labels)), range(size, len(labels), size))
    for batch in feed.batches(inputs, labels, plan, 0):
        with torch.no_grad():
            outputs, value = call_users("task.model: fails in scoring", feed.forward, module, batch, loss)
        yield outputs.float().numpy(), feed.labels(batch).numpy(), value.item()


def headline(scores: Mapping[str, float]) -> str:
    """The one score by which two models are compared."""
    return next(name for name in ("top3_accuracy", "accuracy", "rmse", "loss") if name in scores)
