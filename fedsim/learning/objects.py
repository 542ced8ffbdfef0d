"""The user's own objects: passed to `fedsim.run`, or named in a scenario as `module:Object`.

A failure in the user's code becomes one message that names its key. Nothing here imports torch.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedsim.errors import InputError
from fedsim.learning.flower import FlowerClients
from fedsim.learning.training.client import Client
from fedsim.scenario.learning.dataset import Passed
from fedsim.scenario.passed import is_factory
from fedsim.scenario.plugins import find_plugin
from fedsim.scenario.scenario import Scenario
from fedsim.scenario.tables import Plugin


@dataclass(frozen=True)
class Data:
    """Your own examples, for `fedsim.run(data=...)` or as what a `module:function` dataset returns.

    `train` and `test` are each a pair (inputs, labels), a torch Dataset or DataLoader of such pairs, a dict
    of either by user, a pandas DataFrame, a Hugging Face dataset or a partitioner of flwr-datasets. A Dataset
    may also give dicts, which the model takes as `model(**batch)`. Without `test`, some are held out.
    """

    train: Any
    """The examples that devices train on."""
    test: Any = None
    """The examples on which the server scores each version."""
    users: Any = None
    """Whose each training example is: a sequence, or the name of a column."""
    label: str = "label"
    """In a table, the column to predict."""
    features: list[str] | None = None
    """In a table, the input columns. By default, all but the label and the user."""
    regression: bool | None = None
    """Whether a table's label is a quantity and not a class. By default, it is if it has fractions."""
    collate: Any = None
    """A function from a list of items to a batch. By default, dicts are padded on the right."""
    validation: Any = None
    """Further examples, whose scores have names such as `validation_loss`."""


@dataclass(frozen=True)
class Objects:
    """By the key of the `task` table that each stands for."""

    model: Any = None
    dataset: Any = None
    loss: Any = None
    metrics: Any = None

    def overrides(self) -> dict[str, Any]:
        """What a run folder records in their place."""
        return {
            f"task.{key}": {"kind": "passed", "name": getattr(value, "__name__", type(value).__name__)}
            for key, value in vars(self).items()
            if value is not None
        }

    def find(self, key: str, choice: Passed | Plugin) -> tuple[Any, dict[str, Any]]:
        """The object, and the keyword arguments that the scenario gives it."""
        if isinstance(choice, Plugin):
            return find_plugin(choice, f"task.{key}"), choice.model_extra or {}
        if getattr(self, key) is None:
            raise InputError(
                f"task.{key}: {choice.name or 'it'} was passed to fedsim.run; pass it again, or name it as "
                "module:Object"
            )
        return getattr(self, key), {}

    def function(self, key: str, choice: Passed | Plugin) -> Any:
        """A loss or metrics: a function, or a class whose instances are functions."""
        found, options = self.find(key, choice)
        if isinstance(found, type):
            found = call_users(f"task.{key}: cannot build it", found, **options)
            options = {}
        if not callable(found):
            raise InputError(f"task.{key}: should be a function of outputs and labels, not {found!r}")
        return partial(found, **options) if options else found


def call_users(problem: str, function: Any, /, *arguments: Any, **options: Any) -> Any:
    """Call the user's code, and turn its failure into one message."""
    try:
        return function(*arguments, **options)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{problem}: {type(error).__name__}: {error}") from error


def first_line(error: Exception) -> str:
    """A library's error, short enough for a note."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200].rstrip(".")


def client_of(scenario: Scenario) -> Client | FlowerClients | None:
    """None for the built-in training."""
    if (choice := scenario.training.client) is None:
        return None
    found = find_plugin(choice, "training.client")
    if is_factory(found):
        found = call_users("training.client: cannot build it", found, **choice.model_extra or {})
    elif choice.model_extra:
        arguments = ", ".join(choice.model_extra)
        raise InputError(f"training.client: is built already, so it takes no {arguments}; give its class")
    if not isinstance(found, Client | FlowerClients):
        raise InputError(
            f"training.client: should be a fedsim.Client or fedsim.flower(client_fn), "
            f"not a {type(found).__name__}"
        )
    is_built_in = (
        isinstance(found, Client) and type(found).train is Client.train and not found.flops_per_example
    )
    if is_built_in and any(map(callable, vars(type(found)).values())) and type(found) is not Client:
        raise InputError(
            f"training.client: {type(found).__name__} has no train(self, model, batches, device)"
        )
    return None if is_built_in else found


def with_client(overrides: Mapping[str, Any], client: Any, data: Any) -> dict[str, Any]:
    """The keys with a client that is passed from Python. Flower's needs no dataset, having its own."""
    if client is None:
        return dict(overrides)
    # Keys are set in their order, and the client would replace arguments that came before it.
    arguments = {key: value for key, value in overrides.items() if key.startswith("training.client.")}
    others = {key: value for key, value in overrides.items() if key not in arguments}
    keys = others | {"training.client": client} | arguments
    if isinstance(client, FlowerClients) and data is None:
        keys["task.dataset"] = {"kind": "passed", "name": "the client's own"}
    return keys
