"""Makes any torch module ready for federated training, and tries it before the run starts.

The user's own object is never changed: all work is done on copies.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from fedsim.errors import InputError
from fedsim.learning.losses import Loss
from fedsim.learning.models.weights import mark_constant, working_copy
from fedsim.learning.objects import call_users


def _main_output(_module: nn.Module, _inputs: Any, outputs: Any) -> Any:
    if isinstance(outputs, Mapping) and "logits" in outputs:
        return outputs["logits"]
    return outputs[0] if isinstance(outputs, tuple | list) else outputs


def own_module(found: Any, options: dict[str, Any]) -> nn.Module:
    """A copy, so that the user's object stays as it was."""
    if not isinstance(found, nn.Module):
        found = call_users("task.model: cannot build it", found, **options)
    elif options:
        raise InputError(f"task.model: is built already, so it takes no {', '.join(options)}")
    if not isinstance(found, nn.Module):
        raise InputError(f"task.model: should be a torch.nn.Module, not a {type(found).__name__}")
    module: nn.Module = call_users("task.model: cannot copy it", copy.deepcopy, found)
    return module.cpu().float()


@contextmanager
def unfused() -> Iterator[None]:
    """Torch's fused kernels for LSTMs and attention can be neither counted nor exported."""
    fast_path = torch.backends.mha.get_fastpath_enabled()
    mkldnn = torch.backends.mkldnn.enabled
    torch.backends.mha.set_fastpath_enabled(False)
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        torch.backends.mkldnn.enabled = mkldnn


def try_forward(module: nn.Module, inputs: Tensor) -> Tensor:
    """Also gives lazy layers their shapes."""
    problem = f"task.model: fails on {inputs.dtype} inputs of shape {tuple(inputs.shape)}"
    with torch.no_grad():
        outputs = call_users(problem, module.eval(), inputs)
    if not isinstance(outputs, Tensor):
        module.register_forward_hook(_main_output)
        outputs = _main_output(module, inputs, outputs)
    if not isinstance(outputs, Tensor) or outputs.shape[:1] != inputs.shape[:1]:
        raise InputError("task.model: should return a tensor whose first dimension is the batch")
    return outputs


class StepCost(NamedTuple):
    flops: float
    activations: float
    """The most bytes that the step holds beside the weights and their gradients."""

    def times(self, factor: float) -> "StepCost":
        return StepCost(self.flops * factor, self.activations * factor)


@contextmanager
def _activations(module: nn.Module) -> Iterator[Callable[[], int]]:
    """The backward pass's peak: at a saved tensor it holds the earlier ones, and a gradient in and out."""
    own = {each.untyped_storage().data_ptr() for each in (*module.parameters(), *module.buffers())}
    sizes: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if not tensor.is_sparse and (storage := tensor.untyped_storage()).data_ptr() not in own:
            sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    def peak() -> int:
        held = zip(accumulate(sizes.values()), sizes.values(), strict=True)
        return max((saved + 2 * size for saved, size in held), default=0)

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield peak


def try_step(module: nn.Module, loss: Loss, inputs: Tensor, labels: Tensor) -> StepCost:
    """Train a copy for a step, to learn which buffers are constants. Returns the cost for each example."""

    def loss_of(outputs: Tensor) -> Any:
        shapes = f"outputs of shape {tuple(outputs.shape)} and labels of shape {tuple(labels.shape)}"
        return call_users(f"task.loss: fails on {shapes}", loss, outputs, labels)

    return count_step(module, lambda trial: trial(inputs), loss_of).times(1 / len(inputs))


def count_step(
    module: nn.Module, call: Callable[[nn.Module], Any], loss_of: Callable[[Any], Any]
) -> StepCost:
    """As `try_step`, for any way to call the model. Returns the cost of the whole batch."""
    trial = working_copy(module).train()
    parameters = [parameter for parameter in trial.parameters() if parameter.requires_grad]
    if not parameters:
        raise InputError("task.model: has no parameter that can be trained")
    with (
        unfused(),
        torch.enable_grad(),
        FlopCounterMode(display=False) as counter,
        _activations(trial) as held,
    ):
        outputs = call_users("task.model: fails in training", call, trial)
        forward = counter.get_total_flops()
        value = loss_of(outputs)
        if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
            raise InputError("task.loss: should return a tensor of one number that has a gradient")
        call_users("task.model: fails in training", torch.autograd.grad, value, parameters, allow_unused=True)
    for part, trained in zip(module.modules(), trial.modules(), strict=True):
        pairs = zip(part.buffers(recurse=False), trained.buffers(recurse=False), strict=False)
        if all(torch.equal(before, after) for before, after in pairs):
            mark_constant(part)
    # A backward pass is taken as twice a forward pass, unless frozen weights spare part of it.
    frozen = any(not weight.requires_grad and weight.squeeze().ndim > 1 for weight in module.parameters())
    return StepCost(counter.get_total_flops() if frozen else 3 * forward, held())
