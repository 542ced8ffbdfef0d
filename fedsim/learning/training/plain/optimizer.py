"""The scenario's optimiser for one device's module, with the two methods of torch's that a loop needs."""

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.errors import InputError
from fedsim.learning.training.steps import Stepper
from fedsim.scenario.learning.training import TrainingTable
from fedsim.scenario.plugins import find_plugin
from fedsim.scenario.tables import Plugin
from fedsim.updates.update import Job, Layout, Vector


class LocalOptimizer:
    """`layout` has those of the `named` parameters that are shared, and `start` their downloaded values."""

    def __init__(
        self, training: TrainingTable, named: dict[str, nn.Parameter], layout: Layout, start: Vector, job: Job
    ) -> None:
        self._parameters = list(named.values())
        self._clip = training.clip_norm
        self.steps = 0

        def split(vector: Vector | None) -> list[Tensor | None]:
            parts = {} if vector is None else layout.split(np.pad(vector, (0, layout.size - len(vector))))
            return [
                torch.tensor(parts[name], device=each.device)[None] if name in parts else None
                for name, each in named.items()
            ]

        anchors = split(start if training.proximal else None)
        columns = zip(self._parameters, anchors, split(job.correction), split(job.mask), strict=True)
        self._steppers = []
        for parameter, anchor, correction, mask in columns:
            values = parameter.data[None]
            origin = values if anchor is None else anchor
            self._steppers.append(Stepper(training, job.learning_rate, values, origin, correction, mask))
        self._own = None
        if isinstance(choice := training.optimizer, Plugin):
            make = find_plugin(choice, "training.optimizer")
            self._own = make(self._parameters, lr=job.learning_rate, **choice.model_extra or {})

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        self.steps += 1
        for parameter in self._parameters:
            parameter.grad = (
                torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            )
        if self._clip:
            nn.utils.clip_grad_norm_(self._parameters, self._clip)
        for parameter, stepper in zip(self._parameters, self._steppers, strict=True):
            assert parameter.grad is not None
            if self._own is None:
                stepper.step(parameter.grad[None])
            else:
                parameter.grad = stepper.adjusted(parameter.grad[None])[0]
        if self._own is not None:
            self._own.step()


class JobOptimizers:
    """Makes the optimisers that a job asks for: of its module, of a part of it, or of a copy."""

    def __init__(
        self, training: TrainingTable, module: nn.Module, layout: Layout, start: Vector, job: Job
    ) -> None:
        self._training = training
        self._module = module
        self._layout = layout
        self._start = start
        self._job = job
        self._made: list[tuple[nn.Module, LocalOptimizer]] = []

    def make(self, model: nn.Module) -> LocalOptimizer:
        # A part of the module has shorter names for its parameters than the layout has.
        whole = (
            {}
            if model is self._module
            else {id(each): name for name, each in self._module.named_parameters()}
        )
        named = {
            whole.get(id(each), name): each for name, each in model.named_parameters() if each.requires_grad
        }
        optimizer = LocalOptimizer(self._training, named, self._layout, self._start, self._job)
        self._made.append((model, optimizer))
        return optimizer

    @property
    def steps(self) -> int:
        """Those of the whole module. A personal copy's are not in the update."""
        return sum(optimizer.steps for model, optimizer in self._made if model is self._module)

    def check_were_used(self) -> None:
        """Refuse a client that trained in another way, if that leaves out a term of the algorithm."""
        advice = "step with device.optimizer(model)"
        if self._job.correction is not None and not self.steps:
            raise InputError(f"training.client: would leave out the correction to its gradients; {advice}")
        if self._training.proximal and not self._made:
            raise InputError(f"training.client: would leave out training.proximal; {advice}")
