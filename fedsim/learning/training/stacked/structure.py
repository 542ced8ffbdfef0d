"""Reads a model's structure with torch.fx, and turns it into a program for a whole stack of devices.

A model in which one example could affect another is refused, with the reason.
"""

import operator
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import dropwhile, pairwise
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_arg
from torch.nn import functional

from fedsim.learning.losses import Loss
from fedsim.learning.objects import first_line
from fedsim.learning.training.stacked import layers, losses
from fedsim.learning.training.stacked.layers import Stack

# From these sizes on, a CPU is faster with one device at a time.
WIDE_LSTM = 48
WIDE_VOCABULARY = 256
_FEW = 2
_MORE = 3
_RELU = {nn.ReLU, functional.relu, torch.relu, "relu"}
_MAX_POOL = {nn.MaxPool1d, nn.MaxPool2d, functional.max_pool1d, functional.max_pool2d}
_BY_CHANNEL = _RELU | _MAX_POOL | {nn.AvgPool1d, nn.AvgPool2d, nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d}
_BY_CHANNEL |= {nn.Tanh, nn.GELU, nn.SiLU, nn.LeakyReLU, torch.tanh, functional.avg_pool2d}
_RESHAPES = {nn.Flatten, torch.flatten, "flatten", "view", "reshape"}
_BY_ELEMENT = {operator.add, operator.sub, operator.mul, operator.truediv}


class NotStackable(Exception):
    """Its text ends the sentence "It is not stacked, because ..."."""


def _values(traced: fx.GraphModule, inputs: Tensor) -> dict[fx.Node, Any]:
    interpreter = fx.Interpreter(traced, garbage_collect_values=False)
    with torch.no_grad():
        interpreter.run(inputs)
    return interpreter.env


def _call_method(name: str, subject: Any, *arguments: Any, **options: Any) -> Any:
    return getattr(subject, name)(*arguments, **options)


def _call_on(function: Callable[..., Tensor], arguments: Any, options: Any, values: Tensor) -> Tensor:
    return function(values, *arguments, **options)


def _without_stack(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _stack, *arguments, **options: function(*arguments, **options)


class Program:
    def __init__(self, module: nn.Module, loss: Loss, sample: Tensor, labels: Tensor) -> None:
        """`module` is used up. `sample` has at least three examples, and `labels` are theirs."""
        if any(
            each._forward_hooks or each._forward_pre_hooks or each._backward_hooks
            for each in module.modules()
        ):
            raise NotStackable("it has hooks")
        self._names = {id(value): name for name, value in module.named_parameters()}
        self.parameters = dict(module.named_parameters())
        self.shape = sample.shape[1:]
        self.rows: Counter[str] = Counter()
        """For each matrix, the rows that it multiplies for one example."""
        self.used_whole: set[str] = set()
        """The parameters that are used in any other way."""
        try:
            self._traced = fx.symbolic_trace(nn.Sequential(module).train())
            self._few, self._more = (_values(self._traced, sample[:size].clone()) for size in (_FEW, _MORE))
        except Exception as error:
            raise NotStackable(f"torch.fx cannot trace it ({first_line(error)})") from error
        first, *nodes, last = self._traced.graph.nodes
        self._input = first
        self._output = last.args[0]
        if not isinstance(self._few[last], Tensor) or self._axis(last) != 0:
            raise NotStackable("its output is not one tensor with a row for each example")
        self.activations = (
            sum(each.numel() for each in self._few.values() if isinstance(each, Tensor)) // _FEW
        )
        """About how many values one example's forward pass makes."""
        self.has_loops = False
        """Whether the heaviest layers go through the devices one by one."""
        self._on_cpu = sample.is_cpu
        usual = losses.is_cross_entropy(loss, self._few[last], labels)
        self._errors = losses.of_cross_entropy if usual else partial(losses.of_any_loss, loss=loss)
        self._steps: list[tuple[fx.Node, Callable[..., Any], Any, Any]] = []
        self._done: set[fx.Node] = set()
        self._grouped: set[fx.Node] = set()
        for node in nodes:
            self._check_apart(node)
            if node not in self._done and self._parameter(node) is None:
                self._add(node)
        self.dense_layers = self._as_perceptron(nodes) if usual else None
        """Each layer's matrix and bias, if the model is only linear layers with ReLU between them."""
        del self._few, self._more

    def __call__(self, stack: Stack, inputs: Tensor, labels: Tensor) -> losses.LossGradients:
        values = {self._input: inputs}
        for node, function, arguments, options in self._steps:
            given, named = map_arg((arguments, options), values.__getitem__)
            values[node] = function(stack, *given, **named)
        return self._errors(stack, values[self._output], labels)

    def _as_perceptron(self, nodes: list[fx.Node]) -> list[tuple[str, str]] | None:
        tensors = (node for node in nodes if isinstance(self._few[node], Tensor))
        chain = list(dropwhile(lambda node: self._kind(node) in _RESHAPES, tensors))
        linear = [self._layer(node) for node in chain[::2]]
        if not (
            len(chain) % 2
            and all(type(layer) is nn.Linear and layer.bias is not None for layer in linear)
            and all(self._kind(node) in _RELU for node in chain[1::2])
            and all(after.all_input_nodes == [before] for before, after in pairwise(chain))
            and chain[-1] is self._output
            and self._on_cpu
            and self._more[self._input].dim() > 1
            and torch.equal(self._more[chain[0].all_input_nodes[0]], self._more[self._input].flatten(1))
        ):
            return None
        names = [(self._names[id(layer.weight)], self._names[id(layer.bias)]) for layer in linear]
        trained = [name for name, value in self.parameters.items() if value.requires_grad]
        return names if sorted(name for pair in names for name in pair) == sorted(trained) else None

    def _axes(self, node: fx.Node) -> list[int]:
        few = self._few[node]
        more = self._more[node]
        if not isinstance(few, Tensor):
            return []
        return [axis for axis, (a, b) in enumerate(zip(few.shape, more.shape, strict=False)) if a != b]

    def _axis(self, node: Any) -> int:
        """Where a value has the batch."""
        axes = self._axes(node)
        if len(axes) != 1 or self._few[node].numel() * _MORE != self._more[node].numel() * _FEW:
            raise NotStackable(f"`{node.name}` is not computed for each example apart")
        return axes[0]

    def _check_apart(self, node: fx.Node) -> None:
        """What is computed from a batch must still have it: a mean over the batch would mix devices."""
        if any(self._axes(source) for source in node.all_input_nodes):
            value = self._few[node]
            if isinstance(value, Tensor) and not str(node.target).startswith("new_"):
                self._axis(node)
            elif node.target in ("item", "tolist"):
                raise NotStackable(f"it reads values with `{node.target}`")

    def _layer(self, node: fx.Node) -> Any:
        return self._traced.get_submodule(str(node.target)) if node.op == "call_module" else None

    def _kind(self, node: fx.Node) -> Any:
        return type(self._layer(node)) if node.op == "call_module" else node.target

    def _parameter(self, node: Any) -> tuple[str, bool] | None:
        """The name of the trained parameter that a node reads, and whether it is transposed."""
        if not isinstance(node, fx.Node):
            return None
        if node.op == "get_attr" and getattr(self._few[node], "requires_grad", False):
            return self._names[id(self._few[node])], False
        transposes = node.target == "t" or (node.target is getattr and node.args[1] == "T")
        source = self._parameter(node.args[0]) if transposes and node.args else None
        return (source[0], not source[1]) if source else None

    def _function(self, node: fx.Node) -> Any:
        if node.op == "call_method":
            return partial(_call_method, str(node.target))
        return self._layer(node).forward if node.op == "call_module" else node.target

    def _add(self, node: fx.Node) -> None:
        layer = self._layer(node)
        kind = self._kind(node)
        if layer is not None and any(each.requires_grad for each in layer.parameters()):
            self._add_layer(node, layer)
        elif any(self._parameter(source) for source in node.all_input_nodes):
            self._add_use_of_parameter(node)
        elif kind in (nn.Dropout, functional.dropout):
            options: Any = vars(layer) if layer else node.kwargs
            share = options["p"] * options["training"]
            dropout = partial(layers.dropout, share=share, axis=self._axis(node))
            self._emit(node, dropout if share else lambda _stack, inputs: inputs, node.args[:1])
        elif node.op == "get_attr":
            self._emit(node, lambda _stack, value=self._few[node]: value, ())
        else:
            self._emit(node, _without_stack(self._function(node)), node.args, node.kwargs)

    def _emit(self, node: fx.Node, function: Callable[..., Any], arguments: Any, options: Any = None) -> None:
        self._steps.append((node, function, arguments, options or {}))

    def _rows_of(self, node: Any) -> int:
        return self._few[node].shape[:-1].numel() // _FEW

    def _add_linear(self, node: fx.Node, names: layers.Names) -> None:
        outputs = self._few[node]
        ends_in_words = node is self._output and outputs.dim() > 2 and outputs.shape[-1] >= WIDE_VOCABULARY
        if ends_in_words and self._errors is losses.of_cross_entropy and self._on_cpu:
            self._errors = partial(losses.of_vocabulary, names=names)
            self.has_loops = True
            self.activations -= 2 * outputs.numel() // _FEW  # it was counted as the output too
            self.used_whole.update(names.values())
            return self._emit(node, lambda _stack, features: features, node.args[:1])
        self.rows[names["weight"]] += self._rows_of(node.args[0])
        self._emit(node, partial(layers.linear, names=names, axis=self._axis(node.args[0])), node.args[:1])

    def _add_layer(self, node: fx.Node, layer: Any) -> None:
        kind = type(layer)
        source = node.args[0]
        names = {own: self._names[id(value)] for own, value in layer.named_parameters(remove_duplicate=False)}
        if kind is nn.Linear:
            return self._add_linear(node, names)
        if kind in (nn.LSTM, nn.GRU, nn.RNN) and not layer.proj_size:
            starts_at_zero = node.all_input_nodes == [source]
            if kind is nn.LSTM and layer.hidden_size >= WIDE_LSTM and starts_at_zero and self._on_cpu:
                self.has_loops = True
                self.used_whole.update(names.values())
                return self._emit(node, partial(layers.lstm_by_device, layer=layer, names=names), (source,))
            self.rows.update({name: self._rows_of(source) for own, name in names.items() if "weight" in own})
            return self._emit(
                node, partial(layers.recurrent, layer=layer, names=names), node.args, node.kwargs
            )
        self.used_whole.update(names.values())
        if kind is nn.Embedding and layer.max_norm is None and not layer.scale_grad_by_freq:
            function = partial(layers.embedding, layer=layer, names=names, axis=self._axis(source))
            self._emit(node, function, node.args)
        elif kind in (nn.LayerNorm, nn.GroupNorm):
            self._emit(node, partial(layers.norm, layer=layer, names=names), node.args)
        elif self._is_convolution(node):
            self._add_convolution(node, layer, names)
        else:
            raise NotStackable(f"it has a layer {layer._get_name()}({layer.extra_repr()})")

    def _is_convolution(self, node: fx.Node) -> bool:
        layer = self._layer(node)
        return (
            type(layer) in (nn.Conv1d, nn.Conv2d)
            and layer.padding_mode == "zeros"
            and layer.weight.requires_grad
        )

    def _add_convolution(self, node: fx.Node, layer: Any, names: layers.Names) -> None:
        then: list[fx.Node] = []
        end = node
        while len(end.users) == 1:
            user = next(iter(end.users))
            if self._kind(user) not in _BY_CHANNEL or user.all_input_nodes != [end] or not self._axes(user):
                break
            # ReLU after pooling gives the same values and gradients, from a quarter of the work.
            earlier = bool(then) and self._kind(user) in _MAX_POOL and self._kind(then[-1]) in _RELU
            then.insert(len(then) - earlier, user)
            end = user
        self._done.update(then)
        if len(end.users) == 1 and self._is_convolution(next(iter(end.users))):
            self._grouped.add(end)
        functions = [partial(_call_on, self._function(each), each.args[1:], each.kwargs) for each in then]
        grouping: Any = {
            "comes_grouped": node.args[0] in self._grouped,
            "stays_grouped": end in self._grouped,
        }
        self._emit(
            end, partial(layers.convolution, layer=layer, names=names, then=functions, **grouping), node.args
        )

    def _add_use_of_parameter(self, node: fx.Node) -> None:
        arguments = [*node.args, *node.kwargs.values()]
        found = [self._parameter(each) for each in arguments]
        if node.target is functional.linear and not found[0] and found[1] and not found[1][1]:
            bias = found[2] if len(found) == 3 else None
            if bias or arguments[2:] in ([], [None]):
                return self._add_linear(node, {"weight": found[1][0]} | ({"bias": bias[0]} if bias else {}))
        elif node.target in (operator.matmul, torch.matmul) and not found[0] and found[1] and found[1][1]:
            return self._add_linear(node, {"weight": found[1][0]})
        elif node.target in _BY_ELEMENT and self._axis(node) == 0 and not all(found):
            place = 0 if found[0] else 1
            name, transposed = found[place] or ("", True)
            if not transposed:
                self.used_whole.add(name)
                shape = ((1,) * self._few[node].dim() + self.parameters[name].shape)[-self._few[node].dim() :]
                spread = partial(layers.for_each_example, name=name, shape=shape[1:])
                self._emit(arguments[place], spread, ())  # type: ignore[arg-type]
                return self._emit(node, _without_stack(self._function(node)), node.args)
        raise NotStackable(f"`{node.name}` uses a parameter outside a layer")
