"""Layers that give each device of a stack its own weights.

The model sees one batch: the first device's examples, then the second's, and so on. `axis` is where a
tensor has that batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsim.learning.training.randomness import dropout_factors, generator_of
from fedsim.updates.update import Job

Names = dict[str, str]
"""From a layer's name for a parameter to the model's."""


@dataclass
class Stack:
    weights: dict[str, Any]
    jobs: Sequence[Job]
    width: int
    """Places for examples in each device's batch."""
    filled: list[int] = field(default_factory=list)
    """How many of those hold an example in this step, for each device that is still training."""
    generators: list[np.random.Generator] = field(default_factory=list)

    @property
    def devices(self) -> int:
        return len(self.filled)

    def whole(self, name: str) -> Tensor:
        return self.weights[name].whole(self.devices)

    def affine(self, rows: Tensor, weight: str, bias: str | None) -> Tensor:
        outputs = self.weights[weight].multiply(rows)
        return outputs if bias is None else outputs + self.whole(bias)[:, None]


def linear(stack: Stack, inputs: Tensor, *, names: Names, axis: int) -> Tensor:
    inputs = inputs.movedim(axis, 0) if axis else inputs
    rows = inputs.reshape(stack.devices, -1, inputs.shape[-1])
    outputs = stack.affine(rows, names["weight"], names.get("bias")).view(*inputs.shape[:-1], -1)
    return outputs.movedim(0, axis).contiguous() if axis else outputs


def embedding(stack: Stack, ids: Tensor, *, layer: nn.Embedding, names: Names, axis: int) -> Tensor:
    ids = ids.movedim(axis, 0)
    outputs = stack.weights[names["weight"]].look_up(ids.reshape(stack.devices, -1), layer.padding_idx)
    return outputs.view(*ids.shape, -1).movedim(0, axis).contiguous()


def for_each_example(stack: Stack, *, name: str, shape: Sequence[int]) -> Tensor:
    """A parameter that is combined with a batch element by element."""
    return stack.whole(name).reshape(stack.devices, *shape).repeat_interleave(stack.width, 0)


def norm(stack: Stack, inputs: Tensor, *, layer: nn.LayerNorm | nn.GroupNorm, names: Names) -> Tensor:
    if isinstance(layer, nn.LayerNorm):
        outputs = functional.layer_norm(inputs, layer.normalized_shape, eps=layer.eps)
        shape = (1,) * (inputs.dim() - 1 - len(layer.normalized_shape)) + layer.normalized_shape
    else:
        outputs = functional.group_norm(inputs, layer.num_groups, eps=layer.eps)
        shape = (layer.num_channels,) + (1,) * (inputs.dim() - 2)
    outputs = outputs * for_each_example(stack, name=names["weight"], shape=shape)
    return outputs + for_each_example(stack, name=names["bias"], shape=shape) if "bias" in names else outputs


def dropout(stack: Stack, inputs: Tensor, *, share: float, axis: int) -> Tensor:
    stack.generators = stack.generators or [generator_of(job) for job in stack.jobs]
    factors = np.zeros(inputs.shape, np.float32)
    rows = inputs.shape[axis] // stack.devices
    for device, (generator, filled) in enumerate(zip(stack.generators, stack.filled, strict=False)):
        used = slice(device * rows, device * rows + rows * filled // stack.width)
        part = factors[(slice(None),) * axis + (used,)]
        part[...] = dropout_factors(generator, part.shape, share)
    return inputs * torch.from_numpy(factors).to(inputs.device)


def convolution(
    stack: Stack,
    inputs: Tensor,
    *,
    layer: nn.Conv1d | nn.Conv2d,
    names: Names,
    then: Sequence[Callable[[Tensor], Tensor]],
    comes_grouped: bool,
    stays_grouped: bool,
) -> Tensor:
    """Devices are groups of channels. They stay so through `then`, which treats each channel alone."""
    devices = stack.devices
    weight = stack.whole(names["weight"]).flatten(0, 1)
    bias = stack.whole(names["bias"]).flatten() if "bias" in names else None
    if not comes_grouped:
        inputs = inputs.unflatten(0, (devices, -1)).transpose(0, 1).flatten(1, 2)
    convolve: Callable[..., Tensor] = functional.conv1d
    if isinstance(layer, nn.Conv2d):  # with channels last, pooling is vectorised and nothing is reordered
        convolve = functional.conv2d
        inputs, weight = (each.to(memory_format=torch.channels_last) for each in (inputs, weight))
    outputs = convolve(
        inputs, weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups * devices
    )
    for function in then:
        outputs = function(outputs)
    if stays_grouped:
        return outputs
    return outputs.unflatten(1, (devices, -1)).transpose(0, 1).contiguous().flatten(0, 1)


def _cell(mode: str, given: Tensor, recalled: Tensor, state: list[Tensor]) -> list[Tensor]:
    if mode == "LSTM":
        admit, forget, candidate, show = (given + recalled).chunk(4, -1)
        # Both functions are many times faster on contiguous values.
        admit, forget, show = (gate.contiguous().sigmoid() for gate in (admit, forget, show))
        cell = torch.addcmul(forget * state[1], admit, candidate.contiguous().tanh())
        return [show * cell.tanh(), cell]
    if mode == "GRU":
        sizes = [2 * state[0].shape[-1], state[0].shape[-1]]
        gates, new = given.split(sizes, -1)
        old_gates, old = recalled.split(sizes, -1)
        reset, keep = (gates + old_gates).sigmoid().chunk(2, -1)
        return [torch.lerp(torch.addcmul(new, reset, old).tanh(), state[0], keep)]
    return [(given + recalled).tanh() if mode == "RNN_TANH" else (given + recalled).relu()]


def recurrent(
    stack: Stack, inputs: Tensor, hx: Any = None, *, layer: nn.RNNBase, names: Names
) -> tuple[Tensor, Any]:
    """Sequences are held as [device, time, example, feature]."""
    devices = stack.devices
    parts = 2 if layer.mode == "LSTM" else 1
    directions = 1 + layer.bidirectional
    inputs = inputs if layer.batch_first else inputs.transpose(0, 1)
    sequence = inputs.unflatten(0, (devices, -1)).transpose(1, 2)
    length, width = sequence.shape[1:3]
    if hx is None:
        starts = [inputs.new_zeros(layer.num_layers * directions, len(inputs), layer.hidden_size)] * parts
    else:
        starts = list(hx) if parts == 2 else [hx]
    ends: list[list[Tensor]] = []
    for depth in range(layer.num_layers):
        rows = sequence.flatten(1, 2)
        outputs = []
        for suffix in (f"l{depth}", f"l{depth}_reverse")[:directions]:
            order = -1 if suffix.endswith("reverse") else 1
            projected = stack.affine(rows, names[f"weight_ih_{suffix}"], names.get(f"bias_ih_{suffix}"))
            state = [start[len(ends)].unflatten(0, (devices, -1)) for start in starts]
            hidden = []
            for given in projected.unflatten(1, (length, width)).unbind(1)[::order]:
                recalled = stack.affine(
                    state[0], names[f"weight_hh_{suffix}"], names.get(f"bias_hh_{suffix}")
                )
                state = _cell(layer.mode, given, recalled, state)
                hidden.append(state[0])
            outputs.append(torch.stack(hidden[::order], 1))
            ends.append(state)
        sequence = outputs[0] if directions == 1 else torch.cat(outputs, -1)
    result = sequence.transpose(1, 2).flatten(0, 1)
    final = tuple(torch.stack(part).flatten(1, 2) for part in zip(*ends, strict=True))
    if not layer.batch_first:
        result = result.transpose(0, 1).contiguous()
    return result, final if parts == 2 else final[0]


def lstm_by_device(stack: Stack, inputs: Tensor, *, layer: nn.LSTM, names: Names) -> tuple[Tensor, Any]:
    """For a wide layer, torch's fused kernel on each device's own examples beats a stacked cell."""
    axis = 1 - layer.batch_first
    depth = layer.num_layers * (1 + layer.bidirectional)
    weights = zip(*(stack.whole(name).unbind() for name in names.values()), strict=True)
    settings = (layer.bias, layer.num_layers, 0.0, True, layer.bidirectional, layer.batch_first)
    results: list[list[Tensor]] = [[], [], []]
    for part, own, filled in zip(inputs.split(stack.width, axis), weights, stack.filled, strict=True):
        start = inputs.new_zeros(depth, filled, layer.hidden_size)
        found = torch.lstm(part.narrow(axis, 0, filled), (start, start), own, *settings)
        for parts, values, batch in zip(results, found, (axis, 1, 1), strict=True):
            unused = (0, 0) * (2 - batch) + (0, stack.width - filled)
            parts.append(values if filled == stack.width else functional.pad(values, unused))
    return torch.cat(results[0], axis), (torch.cat(results[1], 1), torch.cat(results[2], 1))
