"""Makes a model's random draws depend on its job's seed alone, whichever thread runs it."""

import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedsim.draws import Draws
from fedsim.learning.data.pool import Array
from fedsim.updates.update import Job

_DRAWS = Draws(0, "draws of a model")
_SHARED_GENERATORS = threading.RLock()


def generator_of(job: Job) -> np.random.Generator:
    return _DRAWS.generator(job.seed)


def dropout_factors(generator: np.random.Generator, shape: Sequence[int], share: float) -> Array:
    return (generator.random(shape, np.float32) >= share) * np.float32(1 / (1 - share) if share < 1 else 0)


class OwnDropout(TorchFunctionMode):
    """On this thread, dropout draws from the given generator, so it need not wait for other threads."""

    def __init__(self, generator: np.random.Generator) -> None:
        super().__init__()
        self._generator = generator
        self.was_used = False

    def _dropout(self, inputs: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
        if not (training and p):
            return inputs
        self.was_used = True
        factors = torch.as_tensor(dropout_factors(self._generator, inputs.shape, p)).to(inputs)
        return inputs.mul_(factors) if inplace else inputs * factors

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (self._dropout if func is nn.functional.dropout else func)(*args, **kwargs or {})


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[Callable[[], bool]]:
    """Lends the global generators of torch, numpy and Python to one thread, seeded, and puts them back.

    What it gives tells whether any has been drawn from.
    """
    ours = [torch.default_generator]
    if device.type == "cuda":
        ours.append(torch.cuda.default_generators[device.index or 0])

    def next_draws() -> tuple[float, ...]:
        from_torch = [torch.rand((), generator=each, device=each.device).item() for each in ours]
        return random.random(), np.random.random(), *from_torch

    def reseed() -> None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        for generator in ours:
            generator.manual_seed(seed)

    def was_used() -> bool:
        draws = next_draws()
        reseed()
        return draws != next_draws()

    with _SHARED_GENERATORS:
        python = random.getstate()
        numpy = np.random.get_state()
        states = [each.get_state() for each in ours]
        reseed()
        try:
            yield was_used
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            for generator, state in zip(ours, states, strict=True):
                generator.set_state(state)
