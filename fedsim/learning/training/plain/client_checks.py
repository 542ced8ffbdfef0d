"""Refuses what a user's client did, where the run would go on and give numbers that mean something else."""

from typing import Any

from torch import nn

from fedsim.errors import InputError


def checked_metrics(returned: Any) -> dict[str, float]:
    try:
        return {str(name): float(value) for name, value in (returned if returned is not None else {}).items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise InputError("training.client: train should return nothing, or numbers by name") from None


def check_still_frozen(frozen: dict[str, nn.Parameter]) -> None:
    """All devices share one copy of these, so what one learnt would reach the others without a message."""
    for name, parameter in frozen.items():
        if parameter.requires_grad or parameter.grad is not None:
            raise InputError(
                f"training.client: unfreezes {name}, which is frozen in the model and so is never sent; "
                "leave it frozen, or give a model in which it trains"
            )
