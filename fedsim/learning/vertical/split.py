"""A network split between parties that hold different columns.

Each party takes each batch's gradient exactly once, so the result is that of training on the joined table.
"""

import copy
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_model
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedsim.draws import Draws
from fedsim.learning.evaluation.scoring import standard_scores
from fedsim.learning.memory import require_model_memory
from fedsim.learning.models.builtin import layer_parameters, seeded
from fedsim.learning.models.onnx_model import checked_export
from fedsim.learning.models.weights import layout_of, read_weights, write_weights
from fedsim.learning.task_kind import TaskKind
from fedsim.learning.vertical.aligned import Aligned
from fedsim.state import stored_as
from fedsim.updates.stage import Stage
from fedsim.updates.update import Aggregate, Layout, Vector


class Bottom(nn.Module):
    """One party's part: its own columns of the joined table, standardised, to an embedding."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, columns: slice, training_rows: Tensor, widths: list[int]) -> None:
        super().__init__()
        self.columns = columns
        own = training_rows[:, columns]
        self.register_buffer("mean", own.mean(0))
        self.register_buffer("deviation", own.std(0).where(own.std(0) > 0, 1))
        layers = [
            layer for sizes in pairwise([own.shape[1], *widths]) for layer in (nn.Linear(*sizes), nn.ReLU())
        ]
        self.layers = nn.Sequential(*layers[:-1])

    def forward(self, joined: Tensor) -> Tensor:
        return self.layers((joined[:, self.columns] - self.mean) / self.deviation)


class SplitNetwork(nn.Module):
    """The embeddings are added, so every party gets the same gradient back. The holder's comes first."""

    def __init__(self, bottoms: list[Bottom], embedding: int, classes: int) -> None:
        super().__init__()
        self.bottoms = nn.ModuleList(bottoms)
        self.top = nn.Sequential(nn.ReLU(), nn.Linear(embedding, classes))

    def forward(self, joined: Tensor) -> Tensor:
        return self.top(torch.stack([bottom(joined) for bottom in self.bottoms]).sum(0))


@stored_as("split_training", applied="_applied", gradient="_gradient", steps="_steps")
class SplitTraining(Stage):
    """Round v trains on batch v. Updates are embeddings, and a version is the last batch's gradient."""

    def __init__(
        self, data: Aligned, widths: list[int], batch_size: int, learning_rate: float, seed: int
    ) -> None:
        self._data = data
        self._kind = TaskKind("classes", len(data.classes))
        self._learning_rate = learning_rate
        self._order = Draws(seed, "vertical batches")
        self._inputs = torch.from_numpy(data.inputs)
        self._labels = torch.from_numpy(data.labels)
        self.batch_size = min(batch_size, len(data.labels))
        parameters = sum(layer_parameters([part.stop - part.start, *widths]) for part in data.columns)
        batch = max(self.batch_size, len(data.test_labels))
        require_model_memory("task.model.hidden", parameters, max(widths), batch)
        with seeded(seed, "initial weights"):
            bottoms = [Bottom(columns, self._inputs, widths) for columns in data.columns]
            self.network = SplitNetwork(bottoms, widths[-1], len(data.classes))
        self._alone = copy.deepcopy(self.network)
        del self._alone.bottoms[1:]
        self._both = nn.ModuleList([self.network, self._alone])
        self.layout = Layout({"embeddings": (self.batch_size, widths[-1])})
        self.flops_per_example = 6.0 * max(layout_of(bottom).trainable for bottom in bottoms[1:])
        self._applied = [0] * len(bottoms)
        """For each party, the version whose gradient it took last."""
        self._gradient = np.zeros(self.layout.size, np.float32)
        self._steps = 0

    @property
    def parameters(self) -> Vector:
        return read_weights(self._both, layout_of(self._both))

    @parameters.setter
    def parameters(self, values: Vector) -> None:
        write_weights(self._both, layout_of(self._both), values)

    def batch(self, step: int) -> Tensor:
        """Every party derives it from the shared seed. Rows left over in an epoch wait for a later one."""
        epoch, place = divmod(step, len(self._labels) // self.batch_size)
        order = self._order.generator(epoch).permutation(len(self._labels))
        return torch.from_numpy(order[place * self.batch_size : (place + 1) * self.batch_size])

    def _descend(self, *parts: nn.Module) -> None:
        with torch.no_grad():
            for parameter in (parameter for part in parts for parameter in part.parameters()):
                assert parameter.grad is not None
                parameter.sub_(self._learning_rate * parameter.grad)
                parameter.grad = None

    def _catch_up(self, bottom: nn.Module, party: int, version: int, gradient: Vector) -> None:
        if self._applied[party] < version:
            embeddings = bottom(self._inputs[self.batch(version - 1)])
            embeddings.backward(torch.tensor(gradient).view_as(embeddings))
            self._descend(bottom)

    def embed(self, party: int, version: int, gradient: Vector) -> Vector:
        """A party's attempt: learn from the last batch's gradient, once, then embed the next batch."""
        bottom = self.network.bottoms[party]
        self._catch_up(bottom, party, version, gradient)
        self._applied[party] = max(version, self._applied[party])
        return bottom(self._inputs[self.batch(version)]).detach().reshape(-1).numpy()

    def on_aggregate(self, aggregate: Aggregate) -> None:
        """The label holder's step."""
        rows = self.batch(self._steps)
        own = self.network.bottoms[0]
        top = self.network.top
        inputs = self._inputs[rows]
        labels = self._labels[rows]
        others = torch.tensor(aggregate.total).view(len(rows), -1).requires_grad_()
        cross_entropy(top(own(inputs) + others), labels).backward()
        cross_entropy(self._alone(inputs), labels).backward()
        self._descend(own, top, self._alone)
        assert others.grad is not None
        change = others.grad.reshape(-1).numpy() - self._gradient
        aggregate.total = change
        aggregate.weight = 1.0
        self._gradient = self._gradient + change
        self._steps += 1

    def _whole(self) -> nn.Module:
        """The network as it will be once the last gradient has reached every party."""
        network = copy.deepcopy(self.network)
        for party in range(1, len(network.bottoms)):
            self._catch_up(network.bottoms[party], party, self._steps, self._gradient)
        return network

    def scores(self) -> dict[str, float]:
        inputs = torch.from_numpy(self._data.test_inputs)
        labels = self._data.test_labels
        together, alone = (
            standard_scores(network(inputs).detach().numpy(), labels, cross_entropy, self._kind)
            for network in (self._whole(), self._alone)
        )
        return together | {"accuracy_of_label_holder_alone": alone["accuracy"]}

    def save(self, folder: Path) -> None:
        network = self._whole()
        save_model(network, str(folder / "model.safetensors"))
        (folder / "model.onnx").write_bytes(checked_export(network, self._data.test_inputs))

    def notes(self) -> list[str]:
        read = [line for reading in self._data.readings for line in reading.lines()]
        return [*read, *self._data.notes, self._kind.note()]
