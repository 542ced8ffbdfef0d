"""A device's local training as the user may write it: `Client`, and the `Device` that it is given.

The built-in training is the base class's own `train`.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from fedsim.updates.update import Job


class Device:
    """What a client knows during one attempt."""

    number: int
    """The device's number in the population."""
    tier: str
    """The name of its tier."""
    round: int
    """The round that it works for, from 1."""
    seed: int
    """Private to this attempt. The generators of torch, numpy and Python are seeded from it already."""
    examples: int
    """How many examples it trains on."""
    learning_rate: float
    """Of this round, after the schedule."""
    memory: dict[str, Any]
    """Kept from the device's earlier attempts. What you put here is kept if this update is delivered."""

    def __init__(
        self,
        job: "Job",
        memory: dict[str, Any],
        loss: Callable[[Any, Any], Any],
        optimizer: Callable[[Any], Any],
        global_model: Callable[[], Any],
    ) -> None:
        self.number = job.device
        self.tier = job.tier
        self.round = job.version + 1
        self.seed = job.seed
        self.examples = job.examples
        self.learning_rate = job.learning_rate
        self.memory = memory
        self._loss = loss
        self._optimizer = optimizer
        self._global_model = global_model
        self._has_made_optimizer = False

    @cached_property
    def global_model(self) -> "torch.nn.Module":
        """A copy of the model as it was downloaded, in evaluation mode and without gradients."""
        return self._global_model()

    def loss(self, model: "torch.nn.Module", batch: Any) -> "torch.Tensor":
        """The task's loss on a batch. The first one of each batch counts towards the round's `train_loss`."""
        return self._loss(model, batch)

    def optimizer(self, model: "torch.nn.Module") -> Any:
        """The scenario's `training.optimizer` for this model, with `zero_grad()` and `step()`.

        Its step includes the scenario's clipping, weight decay and proximal term.
        """
        self._has_made_optimizer = True
        return self._optimizer(model)


class Client:
    """Local training of your own. Override `train`, and pass an instance to `fedsim.run(client=...)`.

    One instance serves all devices, from several threads. Keep a device's state in `device.memory`.
    """

    flops_per_example: float | None = None
    """The cost of your training on one example of one epoch. By default it is counted in a trial."""

    def train(
        self, model: "torch.nn.Module", batches: Iterable[Any], device: Device
    ) -> Mapping[str, float] | None:
        """Train `model` in place. `batches` yields the scenario's epochs of (inputs, labels), or of dicts.

        It may return metrics by name, which are averaged over a round's examples.
        """
        optimizer = device.optimizer(model)
        for batch in batches:
            optimizer.zero_grad()
            device.loss(model, batch).backward()
            optimizer.step()
        return None
