"""One parameter on every device of a stack, in the form that is cheapest to train.

Tensors are [device, row, feature]. Devices that have finished are dropped from the end of the stack.
Autograd gives only the gradient at the outputs of a product or a lookup, so that the gradient of a
large matrix need never be written down.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fedsim.learning.training.steps import Stepper
from fedsim.scenario.learning.training import TrainingTable

Gradients = Iterator[Tensor | None]


@dataclass(slots=True)
class _Uses:
    """The products, or the lookups, of one step."""

    width: int
    inputs: list[Tensor] = field(default_factory=list)
    edges: list[GradientEdge] = field(default_factory=list)

    def note(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        if not outputs.requires_grad:
            outputs = outputs.requires_grad_().clone()  # a leaf could not be changed in place
        self.inputs.append(inputs.detach())
        self.edges.append(get_gradient_edge(outputs))
        return outputs

    def collect(self, gradients: Gradients) -> tuple[Tensor, Tensor]:
        """All rows of input, and the gradient at the output of each."""
        inputs = self.inputs
        self.inputs = []
        self.edges = []
        errors = [
            torch.zeros(*each.shape[:2], self.width, device=each.device) if error is None else error
            for each, error in zip(inputs, gradients, strict=False)
        ]
        return (inputs[0], errors[0]) if len(inputs) == 1 else (torch.cat(inputs, 1), torch.cat(errors, 1))


class Frozen:
    def __init__(self, values: Tensor) -> None:
        self._values = values

    def whole(self, devices: int) -> Tensor:
        return self._values.expand(devices, *self._values.shape)

    def multiply(self, inputs: Tensor) -> Tensor:
        return inputs @ self._values.T

    def look_up(self, ids: Tensor, padding: int | None) -> Tensor:
        return self._values[ids]


class Own:
    """Each device has a copy."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        shape = stepper.values.shape
        self._leaf: Tensor | None = None
        self._products = _Uses(shape[min(1, len(shape) - 1)])
        self._lookups = _Uses(shape[-1])

    def whole(self, devices: int) -> Tensor:
        if self._leaf is None:
            self._leaf = self._stepper.values[:devices].detach().requires_grad_()
        return self._leaf

    def multiply(self, inputs: Tensor) -> Tensor:
        return self._products.note(inputs, torch.bmm(inputs, self._stepper.values[: len(inputs)].mT))

    def look_up(self, ids: Tensor, padding: int | None) -> Tensor:
        table = self._stepper.values
        if ids.is_cpu and (ids.min() < 0 or ids.max() >= table.shape[1]):  # it would read another's table
            raise IndexError(f"an input is not among the {table.shape[1]} rows of an embedding")
        rows = ids + table.shape[1] * torch.arange(len(ids), device=ids.device)[:, None]
        outputs = self._lookups.note(rows, torch.embedding(table.flatten(0, 1), rows))
        if padding is None:
            return outputs
        return torch.where((ids == padding)[..., None], outputs.detach(), outputs)

    def targets(self) -> list[Tensor | GradientEdge]:
        return [*([] if self._leaf is None else [self._leaf]), *self._products.edges, *self._lookups.edges]

    def step(self, gradients: Gradients, devices: int) -> None:
        stepper = self._stepper
        gradient = None if self._leaf is None else next(gradients)
        self._leaf = None
        if gradient is not None and not (self._products.edges or self._lookups.edges):
            return stepper.step(gradient)
        direct = stepper.is_bare
        total = stepper.values[:devices] if direct else torch.zeros_like(stepper.values[:devices])
        scale = -stepper.rate if direct else 1
        if self._products.edges:
            inputs, errors = self._products.collect(gradients)
            total.baddbmm_(errors.mT, inputs, alpha=scale)
        if self._lookups.edges:
            rows, errors = self._lookups.collect(gradients)
            total.flatten(0, 1).index_add_(0, rows.flatten(), errors.flatten(0, 1), alpha=scale)
        if gradient is not None:
            total.add_(gradient, alpha=scale)
        if not direct:
            stepper.step(total)

    def write_deltas(self, deltas: Tensor, steps: list[int]) -> None:
        torch.sub(self._stepper.values, self._stepper.start, out=deltas)


class LowRank:
    """After a few steps, a device's matrix is a multiple of the shared one plus the outer products of its
    steps' errors and inputs. Keeping those factors is cheaper than keeping a matrix for each device,
    until they have about as many entries.

    SGD is linear, so momentum, weight decay and the proximal term change only the multiples.
    """

    @staticmethod
    def pays(shape: torch.Size, rows: int) -> bool:
        return rows * sum(shape) <= 2 * shape.numel()

    @staticmethod
    def multiples(training: TrainingTable, rate: float, steps: int) -> Tensor:
        """How much of the shared matrix, and of each step's gradient, is in the delta after each step."""
        basis = torch.eye(steps + 1, dtype=torch.float64)
        stepper = Stepper(training, rate, basis[:1].clone(), basis[:1])
        deltas = torch.zeros_like(basis)
        for step in range(1, steps + 1):
            stepper.step(basis[step, None])
            deltas[step] = stepper.values[0] - basis[0]
        return deltas.float()

    def __init__(self, shared: Tensor, devices: int, rows_per_step: int, multiples: Tensor) -> None:
        self._shared = shared
        self._rows_per_step = rows_per_step
        self._steps = 0
        self._of_shared = multiples[:, 0].tolist()
        self._of_rows = multiples[:, 1:, None].to(shared.device).repeat_interleave(rows_per_step, 1)
        self._errors, self._inputs = (
            shared.new_empty(devices, self._of_rows.shape[1], width) for width in shared.shape
        )
        self._products = _Uses(len(shared))

    def _factors(self, devices: slice, steps: int) -> tuple[Tensor, Tensor]:
        rows = steps * self._rows_per_step
        return self._inputs[devices, :rows], self._errors[devices, :rows] * self._of_rows[steps, :rows]

    def multiply(self, inputs: Tensor) -> Tensor:
        outputs = inputs @ self._shared.T
        if self._steps:
            if not self._products.edges:  # a recurrent layer multiplies many times in a step
                self._current = self._factors(slice(len(inputs)), self._steps)
            earlier, errors = self._current
            shared = 1 + self._of_shared[self._steps]
            outputs = torch.baddbmm(outputs, torch.bmm(inputs, earlier.mT), errors, beta=shared)
        return self._products.note(inputs, outputs)

    def targets(self) -> list[Tensor | GradientEdge]:
        return list(self._products.edges)

    def step(self, gradients: Gradients, devices: int) -> None:
        rows = slice(self._steps * self._rows_per_step, (self._steps + 1) * self._rows_per_step)
        self._inputs[:devices, rows], self._errors[:devices, rows] = self._products.collect(gradients)
        self._steps += 1

    def write_deltas(self, deltas: Tensor, steps: list[int]) -> None:
        first = 0
        for count, alike in groupby(steps):
            devices = slice(first, first + len(list(alike)))
            first = devices.stop
            inputs, errors = self._factors(devices, count)
            torch.bmm(errors.mT, inputs, out=deltas[devices])
            if self._of_shared[count]:
                deltas[devices].add_(self._shared, alpha=self._of_shared[count])
