"""The `training` table: what a device does with its examples. Every factor in it fits a 32-bit float."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fedsim.scenario.tables import Choice, Count, NonNegative, Plugin, Positive, Share, Table
from fedsim.scenario.units import Duration

_LEAST = 1e-30
_MOST = 1e30


class Constant(Table):
    """The same learning rate in every round."""

    kind: Literal["constant"] = "constant"


class Exponential(Table):
    """The learning rate shrinks by a factor in each round."""

    kind: Literal["exponential"] = "exponential"
    decay: Share = Field(0.99, gt=0, description="The factor.")


class Cosine(Table):
    """The learning rate falls along half a cosine, and then stays."""

    kind: Literal["cosine"] = "cosine"
    rounds: Count = Field(le=10**18, description="How long the fall takes.")
    final: Share = Field(0.01, gt=0, description="The part of the learning rate that is left.")


class Step(Table):
    """The learning rate shrinks by a factor after so many rounds, again and again."""

    kind: Literal["step"] = "step"
    every: Count = Field(le=10**18, description="The rounds from one fall to the next.")
    factor: Share = Field(0.1, gt=0, description="The factor.")


class LocalSgd(Table):
    """Stochastic gradient descent, with `training.momentum` if that is set."""

    kind: Literal["sgd"] = "sgd"


class LocalAdam(Table):
    """Its moments start at zero in each attempt. `adamw` takes `training.weight_decay` off the weights."""

    kind: Literal["adam", "adamw"] = "adam"
    beta1: Share = Field(0.9, lt=1, description="The decay of the gradients' mean.")
    beta2: Share = Field(0.999, lt=1, description="The decay of their squares' mean.")
    epsilon: Positive = Field(1e-8, ge=_LEAST, description="Added to the divisor.")


class TrainingTable(Table):
    client: Annotated[Plugin | None, Choice()] = Field(
        None,
        description="Your own local training: a `fedsim.Client` or `fedsim.flower(...)`, as `module:Object`.",
    )
    optimizer: Annotated[LocalSgd | LocalAdam | Plugin, Choice()] = Field(
        LocalSgd(), description="On the device. Your own is a class like torch's, as `module:Object`."
    )
    epochs: Count = Field(1, le=10_000, description="Passes over a device's examples in one attempt.")
    steps: Count | None = Field(
        None, le=10**7, description="Instead of epochs: so many steps, however many examples a device has."
    )
    batch_size: Count = Field(10, lt=2**63, description="Examples in one step.")
    learning_rate: Positive = Field(0.1, ge=_LEAST, le=_MOST, description="The step size on the device.")
    schedule: Annotated[Constant | Exponential | Cosine | Step, Choice()] = Field(
        Constant(), description="How the learning rate changes from round to round."
    )
    warm_up: Count | None = Field(
        None, le=10**18, description="The rounds over which the learning rate first rises in equal steps."
    )
    clip_norm: Positive | None = Field(
        None, description="Each gradient is scaled down to at most this length."
    )
    time_budget: Duration | None = Field(
        None, description="A device trains for at most this long, but takes at least one step."
    )
    momentum: Share = Field(0, lt=1, description="SGD's momentum, which starts at zero in each attempt.")
    weight_decay: NonNegative = Field(0, le=_MOST, description="Adds this times the weights to the gradient.")
    proximal: NonNegative = Field(
        0, le=_MOST, description="FedProx's μ: pulls weights towards the downloaded model."
    )
    compiled: bool = Field(
        True,
        description="Simulate a small MLP with compiled code. It is faster, and differs only in rounding.",
    )

    @property
    def optimizer_copies(self) -> int:
        """How many times the model's size the optimiser keeps."""
        return int(self.momentum > 0) if isinstance(self.optimizer, LocalSgd) else 2

    def epochs_for(self, examples: Any) -> Any:
        """With `steps`, those that the steps begin."""
        if self.steps is None:
            return self.epochs
        return -(-self.steps // (-(-examples // self.batch_size) + (examples == 0)))

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.steps and self.epochs != 1:
            raise ValueError("give epochs or steps, not both")
        if self.momentum and not isinstance(self.optimizer, LocalSgd):
            raise ValueError("momentum is SGD's; give another optimizer its own keys")
        return self
