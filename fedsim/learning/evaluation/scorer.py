"""Scores any version of a task's model on any of its examples.

Outputs that could be large, such as a score for each word at each place, are never all in memory at once.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from fedsim.learning.data.pool import Array, Pool
from fedsim.learning.dicts.feed import DictFeed
from fedsim.learning.evaluation.own_metrics import MOST_HELD_BYTES, MetricsTally, OwnMetrics
from fedsim.learning.evaluation.scoring import (
    Scored,
    loss_of,
    module_batches,
    rows_at_once,
    standard_scores,
    tally,
)
from fedsim.learning.learner import Learner
from fedsim.learning.losses import cross_entropy, next_token_cross_entropy
from fedsim.learning.models.model_files import has_large_base
from fedsim.learning.models.onnx_model import OnnxModel, TorchModel, build_predictor
from fedsim.updates.update import Layout, Vector


def _shown_to(metrics: MetricsTally, batches: Iterable[Scored], scorer: "Scorer") -> Iterator[Scored]:
    for outputs, labels, loss in batches:
        if scorer.kind.counted(labels).any():
            metrics.add(outputs, labels)
        yield outputs, labels, loss


class Scorer:
    def __init__(self, learner: Learner, layout: Layout, pool: Pool, metrics: OwnMetrics | None) -> None:
        self.kind = learner.kind
        self._module = learner.module
        self._loss = learner.loss
        self._dicts = learner.feed if isinstance(learner.feed, DictFeed) else None
        self._layout = layout
        self._pool = pool
        self._metrics = metrics
        translates = self._dicts is not None and self._dicts.decodes_labels and self._loss is cross_entropy
        self._has_perplexity = self._loss is next_token_cross_entropy or translates

    @cached_property
    def predictor(self) -> OnnxModel | TorchModel:
        if self._dicts or has_large_base(self._module):  # the export would take longer than it saves
            return TorchModel(self._module, self._layout)
        return build_predictor(self._module, self._layout, self._pool.test_inputs)

    def _batches(self, weights: Vector, inputs: Array, labels: Array) -> Iterator[Scored]:
        if self._dicts:
            assert isinstance(self.predictor, TorchModel)
            module = self.predictor.with_weights(weights)
            yield from module_batches(module, self._dicts, self._loss, self.kind, inputs, labels)
            return
        step = rows_at_once(labels, self.kind)
        for part in (slice(start, start + step) for start in range(0, len(labels), step)):
            if self.kind.counted(labels[part]).any():
                outputs = self.predictor.predict(weights, inputs[part])
                yield outputs, labels[part], loss_of(outputs, labels[part], self._loss)

    def predict(self, weights: Vector, inputs: Array) -> Array:
        """For dicts, it takes the keys of examples that have one label each."""
        if not self._dicts:
            return self.predictor.predict(weights, inputs)
        labels = np.zeros(len(inputs), self._pool.labels.dtype)
        return np.concatenate([outputs for outputs, *_ in self._batches(weights, inputs, labels)])

    def score_parts(
        self, weights: Vector, inputs: Array, labels: Array, parts: Iterable[Array | slice]
    ) -> list[dict[str, float]]:
        """The standard scores of each part of these examples."""
        if self._dicts:  # the model's own loss may not follow from its outputs
            return [self.score(weights, inputs[part], labels[part], with_metrics=False) for part in parts]
        outputs = self.predict(weights, inputs)
        return [standard_scores(outputs[part], labels[part], self._loss, self.kind) for part in parts]

    def _goes_by_batch(self, labels: Array, has_metrics: bool) -> bool:
        if self._dicts or not self.kind.counted(labels).any():
            return bool(self._dicts)
        if self.kind.name == "places" and 4 * labels.size * self.kind.outputs > MOST_HELD_BYTES:
            return True
        return self._loss in (cross_entropy, next_token_cross_entropy) and not has_metrics

    def score(self, weights: Vector, inputs: Array, labels: Array, with_metrics: bool) -> dict[str, float]:
        """The standard scores make sense on any few examples, which the task's metrics may not."""
        own = self._metrics.start() if self._metrics and with_metrics else None
        known = self._pool.metrics if with_metrics else None
        if self._goes_by_batch(labels, bool(own or known)):
            batches = self._batches(weights, inputs, labels)
            scores = tally(_shown_to(own, batches, self) if own else batches, self.kind)
        else:
            outputs = self.predict(weights, inputs)
            scores = standard_scores(outputs, labels, self._loss, self.kind)
            scores |= known(outputs, labels) if known else {}
            if own:
                own.add(outputs, labels)
        if self._has_perplexity:
            scores["perplexity"] = math.exp(min(scores["loss"], 700))  # more would overflow
        return scores | (own.result() if own else {})
