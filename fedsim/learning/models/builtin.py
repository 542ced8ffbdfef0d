"""The built-in models. Their sizes are known, and checked against memory, before a layer is built."""

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor, nn

from fedsim.draws import Draws
from fedsim.errors import InputError
from fedsim.learning.data.schema import Scaling, Schema
from fedsim.learning.memory import require_model_memory
from fedsim.scenario.learning.task import Cnn, Conv1d, Lstm, Mlp

SCORING_BATCH = 500


@contextmanager
def seeded(seed: int, purpose: str) -> Iterator[None]:
    """Seeds torch's generator, and leaves it to the user's script as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(Draws(seed, purpose).integer())
        yield


class _Affine(nn.Module):
    shift: Tensor
    scale: Tensor

    def __init__(self, shift: Tensor, scale: Tensor, dimensions: int) -> None:
        super().__init__()
        for name, values in (("shift", shift), ("scale", scale)):
            self.register_buffer(name, values.view(-1, *[1] * (dimensions - 1)))


class Standardise(_Affine):
    """Part of the model, so that the exported one takes values as they are in the user's file."""

    def __init__(self, scaling: Scaling, dimensions: int) -> None:
        super().__init__(-torch.tensor(scaling.mean), 1 / torch.tensor(scaling.deviation), dimensions)

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs + self.shift) * self.scale


class Rescale(_Affine):
    def __init__(self, scaling: Scaling) -> None:
        super().__init__(torch.tensor(scaling.mean), torch.tensor(scaling.deviation), 1)

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs * self.scale + self.shift


class MeanOverTime(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.mean(2)


class WordLstm(nn.Module):
    """From words as [example, place] to scores for the next word as [example, place, word]."""

    def __init__(self, words: int, embedding: int, hidden: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, embedding)
        self.lstm = nn.LSTM(embedding, hidden, batch_first=True)
        self.projection = nn.Linear(hidden, embedding)
        self.output = nn.Linear(embedding, words)
        self.output.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.3)

    def forward(self, words: Tensor) -> Tensor:
        return self.output(self.projection(self.lstm(self.embedding(words))[0]))


def _mlp(hidden: list[int], shape: tuple[int, ...], outputs: int) -> list[nn.Module]:
    widths = [math.prod(shape), *hidden]
    layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
    return [nn.Flatten(), *layers, nn.Linear(widths[-1], outputs)]


def _cnn(channels: list[int], shape: tuple[int, ...], outputs: int) -> list[nn.Module]:
    if len(shape) != 3 or min(shape[1:]) >> len(channels) == 0:
        raise InputError(f"task.model: {len(channels)} poolings do not fit inputs of shape {shape}")
    layers = [
        layer
        for sizes in pairwise([shape[0], *channels])
        for layer in (nn.Conv2d(*sizes, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2))
    ]
    features = channels[-1] * (shape[1] >> len(channels)) * (shape[2] >> len(channels))
    return [*layers, nn.Flatten(), nn.Linear(features, outputs)]


def _conv1d(channels: list[int], shape: tuple[int, ...], outputs: int) -> list[nn.Module]:
    if len(shape) != 2:
        raise InputError(f"task.model: conv1d takes inputs as (channels, time), not of shape {shape}")
    layers = [
        layer
        for sizes in pairwise([shape[0], *channels])
        for layer in (nn.Conv1d(*sizes, 5, stride=2, padding=2), nn.ReLU())
    ]
    for convolution in layers[::2]:  # torch's default shrinks the signal in each layer, and SGD starts slowly
        nn.init.kaiming_normal_(convolution.get_parameter("weight"), nonlinearity="relu")
    return [*layers, MeanOverTime(), nn.Linear(channels[-1], outputs)]


def layer_parameters(widths: list[int], kernel: int = 1) -> int:
    return sum((inputs * kernel + 1) * outputs for inputs, outputs in pairwise(widths))


def model_size(choice: Mlp | Cnn | Conv1d | Lstm, shape: tuple[int, ...], outputs: int) -> tuple[int, int]:
    """The parameters, and the values that the widest layer gives for one example."""
    if isinstance(choice, Mlp):
        return layer_parameters([math.prod(shape), *choice.hidden, outputs]), max([*choice.hidden, outputs])
    if isinstance(choice, Lstm):
        gates = 4 * choice.hidden * (choice.embedding + choice.hidden + 2)
        parameters = gates + layer_parameters([choice.hidden, choice.embedding, outputs])
        return parameters, shape[0] * max(choice.embedding, 4 * choice.hidden, outputs)
    channels = choice.channels
    is_image = isinstance(choice, Cnn)
    places = [math.prod(side >> depth for side in shape[1:]) for depth in range(len(channels) + 1)]
    last = [channels[-1] * (places[-1] if is_image else 1), outputs]
    parameters = layer_parameters([shape[0], *channels], 25 if is_image else 5) + layer_parameters(last)
    return parameters, max(map(operator.mul, channels, places if is_image else places[1:]))


def build_model(choice: Mlp | Cnn | Conv1d | Lstm, schema: Schema, batch: int = 1) -> nn.Module:
    """`batch` is the most examples that the model will take at once."""
    shape = schema.shape
    outputs = len(schema.classes or ()) or math.prod(schema.label_shape)
    is_text = schema.classes is not None and len(shape) == 1 and schema.label_shape == shape
    if isinstance(choice, Lstm) and not is_text:
        raise InputError("task.model: lstm is for text, with a label at each place; choose another model")
    key = {"mlp": "task.model.hidden", "lstm": "task.model"}.get(choice.kind, "task.model.channels")
    require_model_memory(key, *model_size(choice, shape, outputs), batch)
    if isinstance(choice, Lstm):
        return WordLstm(outputs, choice.embedding, choice.hidden)
    if schema.classes is not None and schema.label_shape:
        raise InputError(
            f"task.model: {choice.kind} gives one class for each example, but each has labels of shape "
            f"{schema.label_shape}; text needs lstm, quantities should be floats, and anything else needs "
            "your own model"
        )
    if isinstance(choice, Mlp):
        layers = _mlp(choice.hidden, shape, outputs)
    else:
        layers = (_cnn if isinstance(choice, Cnn) else _conv1d)(choice.channels, shape, outputs)
    if schema.input_scaling:
        layers.insert(0, Standardise(schema.input_scaling, len(shape)))
    if schema.label_scaling:
        layers.append(Rescale(schema.label_scaling))
    return nn.Sequential(*layers)
