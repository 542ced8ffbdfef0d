"""Runs functions, and trains chunks, on a Ray cluster.

A call depends on its arguments alone, so it gives the same result when it is repeated after a node has
died.
"""

import logging
import os
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from threading import Lock
from typing import TYPE_CHECKING, Any, Self, TypeVar

from fedsim.errors import FedsimError, InputError
from fedsim.runtime.workers.determinism import repeatable_torch
from fedsim.scenario.run import RunTable
from fedsim.scenario.scenario import Scenario
from fedsim.updates.update import Job, Update, Vector

if TYPE_CHECKING:
    from fedsim.learning.task import Task
    from fedsim.learning.training.trainer import Trainer

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
try:
    import ray
except ImportError:
    raise InputError("run.cluster needs Ray: in fedsim's folder, run `pip install '.[ray]'`") from None

RETRIES = 5
VERSIONS_KEPT = 16
Result = TypeVar("Result")


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


class Cluster(ExitStack):
    def __init__(self, settings: RunTable) -> None:
        super().__init__()
        self._settings = settings
        self._running: set[Any] = set()

    def __enter__(self) -> Self:
        address = self._settings.cluster
        on_gpu = self._settings.device != "cpu"
        if not ray.is_initialized():  # else the user's script has connected, and stays so
            try:
                ray.init(address, logging_level=logging.ERROR, include_dashboard=False)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise InputError(f"run.cluster: cannot join {address}: {str(error).strip()}") from None
            self.callback(ray.shutdown)
        resource = "GPU" if on_gpu else "CPU"
        self.slots = int(ray.cluster_resources().get(resource, 0))
        """How many calls it can run at once."""
        if not self.slots:
            self.close()
            raise InputError(f"run.cluster: {address} has no {resource}")
        self._call = ray.remote(num_cpus=1, num_gpus=int(on_gpu), max_retries=RETRIES)(_call)
        return self

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Waits for the result. If the worker or its node dies, another starts again."""
        call = self._call.remote(function, *arguments)
        self._running.add(call)
        try:
            result: Result = ray.get(call)
        except ray.exceptions.RayError as error:
            cause: Any = getattr(error, "cause", None) or error
            if isinstance(cause, FedsimError):
                raise cause from None
            last_line = str(cause).strip().rpartition("\n")[2]
            raise FedsimError(f"the cluster failed: {type(cause).__name__}: {last_line}") from error
        finally:
            self._running.discard(call)
        return result

    def cancel(self) -> None:
        for call in list(self._running):
            ray.cancel(call, force=True)


@lru_cache(maxsize=1)
def _trainer(spec: Any) -> "Trainer":
    from fedsim.learning.training.paths import compiled

    return compiled(ray.get(spec)())


def _train(references: list[Any], weights: Vector, jobs: Sequence[Job]) -> list[Update]:
    """The spec's reference comes in a list, or Ray would unpack it for every chunk."""
    with repeatable_torch():
        return _trainer(references[0]).train(weights, jobs)


class RemoteTrainer:
    """The model, the data and each version go into Ray's store once, and from there once to each node."""

    def __init__(self, cluster: Cluster, scenario: Scenario, task: "Task") -> None:
        from fedsim.learning.training.trainer import is_users_file

        for module in list(sys.modules.values()):
            file = vars(module).get("__file__") or ""
            if file.endswith(".py") and not module.__package__ and is_users_file(file):
                ray.cloudpickle.register_pickle_by_value(module)  # the nodes do not have the user's files
        on_node = scenario.model_copy(update={"run": RunTable(device=scenario.run.device.partition(":")[0])})
        try:
            self._spec = ray.put(partial(task.training.build, scenario=on_node))
        except TypeError as error:
            cause = error.__cause__ or error
            raise InputError(
                f"run.cluster: the model, loss, client or data cannot be sent: {cause}"
            ) from None
        self._cluster = cluster
        self._lock = Lock()
        self._versions: OrderedDict[int, tuple[Vector, Any]] = OrderedDict()
        """By identity, which holding the vector keeps unique."""

    def train(self, weights: Vector, jobs: Sequence[Job]) -> list[Update]:
        with self._lock:
            _, stored = self._versions.pop(id(weights), None) or (weights, ray.put(weights))
            self._versions[id(weights)] = weights, stored
            if len(self._versions) > VERSIONS_KEPT:
                self._versions.popitem(last=False)
        updates = self._cluster.run(_train, [self._spec], stored, jobs)
        for update in updates:  # Ray's arrays are read-only
            update.delta = update.delta.copy()
        return updates
